//! Finding and opening the files of a checkpoint. Errors continue the sentence "cannot load PATH:".

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::VERSION_KEY;

const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// One mapped safetensors file.
pub(super) struct Shard {
    /// What to call it, unless it is the very path that the user gave.
    name: Option<String>,
    bytes: Mmap,
    /// The keys that an index assigns to it.
    assigned: Option<BTreeSet<String>>,
}

/// What a checkpoint holds.
#[derive(Default)]
pub(super) struct Stored<'a> {
    pub tensors: BTreeMap<String, TensorView<'a>>,
    pub state_version: Option<String>,
}

/// Opens a file, an index of shards, or a folder that holds one of those.
pub(super) fn open(path: &Path) -> Result<Vec<Shard>, String> {
    let file = if path.is_dir() { choose_in(path)? } else { path.to_owned() };
    if !file_name(&file).ends_with(".index.json") {
        let name = (file != path).then(|| file_name(&file));
        return Ok(vec![Shard::open(&file, name, None)?]);
    }
    let shard = |(name, keys): (String, _)| {
        Shard::open(&file.with_file_name(&name), Some(name), Some(keys))
    };
    read_index(&file)?.into_iter().map(shard).collect()
}

pub(super) fn read(shards: &[Shard]) -> Result<Stored<'_>, String> {
    let mut stored = Stored::default();
    for shard in shards {
        let damaged = |error| about(&shard.name, diagnose(&shard.bytes, error));
        let (_, header) = SafeTensors::read_metadata(&shard.bytes).map_err(damaged)?;
        stored.state_version =
            header.metadata().as_ref().and_then(|all| all.get(VERSION_KEY).cloned());
        let file = SafeTensors::deserialize(&shard.bytes).map_err(damaged)?;
        let Some(assigned) = &shard.assigned else {
            stored.tensors.extend(file.tensors());
            continue;
        };
        for key in assigned {
            let absent =
                |_| about(&shard.name, format!("it lacks `{key}`, which the index assigns to it"));
            stored.tensors.insert(key.clone(), file.tensor(key).map_err(absent)?);
        }
    }
    Ok(stored)
}

impl Shard {
    fn open(
        path: &Path,
        name: Option<String>,
        assigned: Option<BTreeSet<String>>,
    ) -> Result<Shard, String> {
        // SAFETY: the map is only read, and only during one load. Checkpoints are replaced by
        // renaming, which leaves a mapped file as it is.
        let map = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        Ok(Shard { bytes: map.map_err(|error| about(&name, error.to_string()))?, name, assigned })
    }
}

fn choose_in(folder: &Path) -> Result<PathBuf, String> {
    let entries = fs::read_dir(folder).map_err(|error| error.to_string())?;
    let names: BTreeSet<String> = entries.flatten().map(|entry| file_name(&entry.path())).collect();
    let usual = [INDEX_SUFFIX, ".safetensors"].map(|suffix| format!("model{suffix}"));
    if let Some(name) = usual.iter().find(|&name| names.contains(name)) {
        return Ok(folder.join(name));
    }
    // The last three are never read, but `diagnose` says what to do about them.
    for suffix in [INDEX_SUFFIX, ".safetensors", ".bin", ".pt", ".gguf"] {
        let found: Vec<&str> =
            names.iter().map(String::as_str).filter(|n| n.ends_with(suffix)).collect();
        match found[..] {
            [] => {}
            [_, _, ..] if suffix.contains("safetensors") => {
                return Err(format!(
                    "the folder holds {} and no index; name one",
                    found.join(", ")
                ));
            }
            [first, ..] => return Ok(folder.join(first)),
        }
    }
    Err("the folder holds no safetensors file".to_owned())
}

/// The keys of each shard.
fn read_index(path: &Path) -> Result<BTreeMap<String, BTreeSet<String>>, String> {
    let unreadable = |why: &dyn std::fmt::Display| {
        format!("{} is not an index of shards: {why}", file_name(path))
    };
    let text = fs::read_to_string(path).map_err(|error| unreadable(&error))?;
    let mut index: BTreeMap<String, serde_json::Value> =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|e| unreadable(&e))?;
    let map = index.remove("weight_map").ok_or_else(|| unreadable(&"it has no `weight_map`"))?;
    let map: BTreeMap<String, String> = serde_json::from_value(map).map_err(|e| unreadable(&e))?;
    let mut shards: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (key, shard) in map {
        if !Path::new(&shard)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(unreadable(&format_args!("`{shard}` is outside its folder")));
        }
        shards.entry(shard).or_default().insert(key);
    }
    Ok(shards)
}

/// What a file that is not valid safetensors is instead.
fn diagnose(bytes: &[u8], error: safetensors::SafeTensorError) -> String {
    let advice = match bytes {
        [] => "it is empty",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            return format!("it is damaged or cut short ({error})");
        }
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "it is a PyTorch pickle, which can run code when it is read; use the model's \
             safetensors files, or convert it with `safetensors.torch.save_file`"
        }
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file; use the model's safetensors files",
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the weights; run `git lfs pull` in its repository"
        }
        _ => return format!("it is damaged, or not a safetensors file ({error})"),
    };
    advice.to_owned()
}

fn about(name: &Option<String>, why: String) -> String {
    name.as_ref().map_or_else(|| why.clone(), |name| format!("{name}: {why}"))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
