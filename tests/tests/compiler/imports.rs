//! The compiler's files import each other in one direction.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each stage may import those before it.
const STAGES: [&str; 12] = [
    "kernel",
    "target",
    "analysis",
    "rewrite",
    "hoist",
    "classes",
    "legalize",
    "layout",
    "fuse",
    "bufferize",
    "select",
    "schedule",
];

/// The text of each Rust file of a folder, by its module's name, without comments.
fn sources(folder: &str) -> BTreeMap<String, String> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder));
    let files = entries.into_iter().flatten().map(|entry| entry.unwrap().path());
    let source = |path: std::path::PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let code = Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//")));
        (path.file_stem().unwrap().to_string_lossy().into_owned(), code.join("\n"))
    };
    files.filter(|path| path.extension().is_some_and(|own| own == "rs")).map(source).collect()
}

/// The first name of each path that starts with `root`, as in `root::a::X` and `root::{b, c::Y}`.
fn imported(text: &str, root: &str) -> BTreeSet<String> {
    let word = |text: &str| {
        text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let names = |rest: &str| match rest.strip_prefix('{') {
        Some(list) => list[..list.find(';').unwrap()].split(',').map(word).collect(),
        None => vec![word(rest)],
    };
    text.split(&format!("{root}::")).skip(1).flat_map(names).collect()
}

/// The files that are on a cycle, or import one that is.
fn tangled(sources: &BTreeMap<String, String>, root: &str) -> Vec<String> {
    let mut left = BTreeMap::from_iter(
        sources.iter().map(|(name, text)| (name.clone(), imported(text, root))),
    );
    while let Some(free) = left
        .keys()
        .find(|&name| left[name].iter().all(|own| own == name || !left.contains_key(own)))
    {
        left.remove(&free.clone());
    }
    left.into_keys().collect()
}

#[test]
fn a_cycle_is_found() {
    let files = [("a", "use crate::b::B;"), ("b", "use crate::{a, c};"), ("c", "")];
    assert_eq!(
        tangled(&files.map(|(name, text)| (name.into(), text.into())).into(), "crate"),
        ["a", "b"]
    );
}

#[test]
fn no_files_import_each_other() {
    let stages = STAGES
        .into_iter()
        .filter(|&stage| stage != "target")
        .chain(["loops"])
        .map(|stage| (format!("ir/src/{stage}"), "super"));
    for (folder, root) in
        stages.chain(["codegen-cpu/src", "codegen-cuda/src"].map(|folder| (folder.into(), "crate")))
    {
        let sources = sources(&folder);
        assert!(sources.len() > 1, "{folder} has moved");
        assert_eq!(tangled(&sources, root), [""; 0], "in {folder}");
    }
}

#[test]
fn a_stage_imports_only_earlier_ones() {
    for (place, stage) in STAGES.iter().enumerate() {
        for (file, text) in sources(&format!("ir/src/{stage}")) {
            let later =
                STAGES[place + 1..].iter().find(|&&later| imported(&text, "crate").contains(later));
            assert_eq!(later, None, "in {stage}/{file}.rs");
        }
    }
}
