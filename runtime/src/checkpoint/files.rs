//! Finding and opening the files of a checkpoint. Errors continue the sentence "cannot load PATH:".

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::shard::Shard;
use super::stored::{Stored, Tensor};
use super::{refusal, torch};
use crate::Result;

const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// One file of a checkpoint.
pub(super) struct Part {
    #[cfg_attr(not(feature = "gguf"), expect(dead_code))]
    path: PathBuf,
    shard: Shard,
    /// The keys that an index assigns to it.
    assigned: Option<Vec<String>>,
}

#[cfg(feature = "gguf")]
impl Part {
    /// Its path, if it is a GGUF file. Some programs keep those under names without the extension.
    pub fn gguf(&self) -> Result<Option<&Path>> {
        Ok(self.shard.opening()?.starts_with(b"GGUF").then_some(&self.path))
    }
}

#[derive(Deserialize)]
struct Index {
    weight_map: Option<BTreeMap<String, String>>,
}

/// Opens a file, an index of shards, or a folder that holds one of those.
pub(super) fn open(path: &Path) -> Result<Vec<Part>> {
    let file = if path.is_dir() { choose_in(path).map_err(refusal)? } else { path.to_owned() };
    if !file_name(&file).ends_with(".index.json") {
        let name = (file != path).then(|| file_name(&file));
        return Ok(vec![Part { shard: Shard::open(&file, name)?, path: file, assigned: None }]);
    }
    let part = |(name, keys): (String, _)| {
        let path = file.with_file_name(&name);
        Ok(Part { shard: Shard::open(&path, Some(name))?, path, assigned: Some(keys) })
    };
    read_index(&file).map_err(refusal)?.into_iter().map(part).collect()
}

/// Reads the headers.
pub(super) fn read(parts: &[Part]) -> Result<Stored<'_>> {
    let mut stored = Stored::default();
    for Part { shard, assigned, .. } in parts {
        let mut tensors = if torch::is_own(&shard.opening()?) {
            torch::read(shard)?
        } else {
            let (header, data) = shard.header()?;
            stored.metadata = header.metadata().clone().into_iter().flatten().collect();
            let tensors = header.tensors().into_iter();
            tensors.map(|(key, info)| (key, Tensor::in_file(shard, data, info))).collect()
        };
        for key in assigned.clone().unwrap_or_else(|| tensors.keys().cloned().collect()) {
            let absent =
                || shard.refusal(format!("it lacks `{key}`, which the index assigns to it"));
            let tensor = tensors.remove(&key).ok_or_else(absent)?;
            stored.tensors.insert(key, tensor);
        }
    }
    Ok(stored)
}

fn choose_in(folder: &Path) -> Result<PathBuf, String> {
    let entries = fs::read_dir(folder).map_err(|error| error.to_string())?;
    let mut names = Vec::from_iter(entries.flatten().map(|entry| file_name(&entry.path())));
    names.sort_unstable();
    // Where a file system has no attributes, macOS keeps those of `NAME` in `._NAME`.
    names.retain(|name| !name.starts_with("._"));
    // As in transformers, a whole file wins over an index that an earlier save has left beside it.
    let usual = [".safetensors", INDEX_SUFFIX].map(|suffix| format!("model{suffix}"));
    if let Some(name) = usual.iter().find(|&name| names.contains(name)) {
        return Ok(folder.join(name));
    }
    // The first part of a split GGUF file stands for the rest.
    names.retain(|name| {
        !(name.ends_with(".gguf") && name.contains("-of-0")) || name.contains("-00001-of-")
    });
    let suffixes = ["pytorch_model.bin", ".bin.index.json", ".bin", ".pt", ".pth", ".gguf"];
    for suffix in [INDEX_SUFFIX, ".safetensors"].into_iter().chain(suffixes) {
        let found: Vec<&str> =
            names.iter().map(String::as_str).filter(|n| n.ends_with(suffix)).collect();
        match found[..] {
            [] => {}
            [_, _, ..] => {
                return Err(format!(
                    "the folder holds {} and no index; name one",
                    found.join(", ")
                ));
            }
            [only] => return Ok(folder.join(only)),
        }
    }
    Err("the folder holds no safetensors file, no GGUF file and none of PyTorch's".to_owned())
}

/// The keys of each shard.
fn read_index(path: &Path) -> Result<BTreeMap<String, Vec<String>>, String> {
    let unreadable = |why: &dyn std::fmt::Display| {
        format!("{} is not an index of shards: {why}", file_name(path))
    };
    let text = fs::read_to_string(path).map_err(|error| unreadable(&error))?;
    let Index { weight_map } =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|e| unreadable(&e))?;
    let map = weight_map.ok_or_else(|| unreadable(&"it has no `weight_map`"))?;
    let mut shards: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (key, shard) in map {
        if !Path::new(&shard)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(unreadable(&format_args!("`{shard}` is outside its folder")));
        }
        shards.entry(shard).or_default().push(key);
    }
    Ok(shards)
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
