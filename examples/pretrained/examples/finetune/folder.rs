//! Finds the classes and the pictures in a folder.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indicatif::ProgressBar;
use rayon::prelude::*;
use tensorweld::data::Batches;
use tensorweld_pretrained::Result;
use walkdir::{DirEntry, WalkDir};

use crate::picture;
use crate::tuner::MOST_CLASSES;

/// What operating systems and archivers leave in folders, besides hidden files.
const CLUTTER: [&str; 6] =
    ["Thumbs.db", "ehthumbs.db", "desktop.ini", "__MACOSX", "@eaDir", "Icon\r"];
/// One in so many of each class's pictures is held out.
const HELD_OUT_SHARE: usize = 5;
const LAYOUT: &str = "put each class's pictures in a subfolder of its own";

pub struct Sample {
    pub path: PathBuf,
    pub label: i64,
}

pub struct Folder {
    /// The subfolders' names, in the order of their labels.
    pub classes: Vec<String>,
    pub learnt: Arc<[Sample]>,
    pub held_out: Arc<[Sample]>,
    /// Changes when a picture is added, removed, renamed or changes its length.
    pub digest: u64,
}

impl Folder {
    /// Decodes every picture once, so that none fails hours into a run. Whatever cannot be used goes
    /// to `skip`, with the reason. `output` is no class, even if it is inside `root`.
    pub fn read(root: &Path, output: &Path, mut skip: impl FnMut(String)) -> Result<Folder> {
        root.read_dir().map_err(|error| format!("{root:?}: {error}"))?;
        let (output, mut folders) = (output.canonicalize().ok(), Vec::new());
        for entry in entries(root, 1) {
            match entry {
                Ok(own) if output.is_some() && own.path().canonicalize().ok() == output => {}
                Ok(own) if own.file_type().is_dir() => folders.push(own),
                Ok(own) => skip(format!("{:?}: it is in no class's folder", own.path())),
                Err(error) => skip(error.to_string()),
            }
        }
        if !(2..=MOST_CLASSES).contains(&folders.len()) {
            let (count, wanted) = (folders.len(), format!("2 to {MOST_CLASSES} classes"));
            return Err(format!("{root:?} must have {wanted}, not {count}; {LAYOUT}").into());
        }

        let (mut learnt, mut held_out, mut digest) = (Vec::new(), Vec::new(), DefaultHasher::new());
        for (label, folder) in (0..).zip(&folders) {
            let paths = pictures(folder.path(), &mut skip);
            if paths.len() < 2 {
                let (path, count) = (folder.path(), paths.len());
                return Err(format!(
                    "{path:?} must have a JPEG or PNG picture to learn and one to validate, but has {count}"
                )
                .into());
            }
            for path in &paths {
                (path.strip_prefix(root)?, path.metadata()?.len()).hash(&mut digest);
            }
            // Neighbouring files are often alike, so the first few would be a poor sample.
            let order = Batches::new(paths.len(), 1)?.shuffle(0).take(paths.len());
            let mut samples =
                order.map(|own| Sample { path: paths[own.indices[0]].clone(), label });
            held_out.extend(samples.by_ref().take(paths.len().div_ceil(HELD_OUT_SHARE)));
            learnt.extend(samples);
        }
        let classes = folders.iter().map(|own| own.file_name().to_string_lossy().into()).collect();
        Ok(Folder {
            classes,
            learnt: learnt.into(),
            held_out: held_out.into(),
            digest: digest.finish(),
        })
    }
}

/// What a user sees in a folder, to this depth and in order of name.
fn entries(folder: &Path, depth: usize) -> impl Iterator<Item = walkdir::Result<DirEntry>> {
    let is_shown = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        !name.starts_with('.') && !CLUTTER.iter().any(|own| name.eq_ignore_ascii_case(own))
    };
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth).follow_links(true);
    walk.sort_by_file_name().into_iter().filter_entry(is_shown)
}

/// The files at any depth that decode, whatever their names end in.
fn pictures(folder: &Path, skip: &mut impl FnMut(String)) -> Vec<PathBuf> {
    let is_folder = |entry: &DirEntry| entry.file_type().is_dir();
    let files = Vec::from_iter(
        entries(folder, usize::MAX).filter(|own| !own.as_ref().is_ok_and(is_folder)),
    );
    let bar = ProgressBar::new(files.len() as u64);
    let check = |entry: walkdir::Result<DirEntry>| -> Result<PathBuf> {
        bar.inc(1);
        match entry? {
            own if own.file_type().is_file() => picture::open(own.path()).map(|_| own.into_path()),
            own => Err(format!("{:?}: it is not a plain file", own.path()).into()),
        }
    };
    let checked: Vec<_> = files.into_par_iter().map(check).collect();
    bar.finish_and_clear();
    checked.into_iter().filter_map(|own| own.map_err(|why| skip(why.to_string())).ok()).collect()
}
