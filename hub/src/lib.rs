//! Finds a model's files on the Hugging Face hub, in a folder or in a GGUF file.

mod download;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use download::Hub;
use serde_json::Value;

/// A value, or a message for people.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// In the order in which transformers looks for them.
const WEIGHTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

/// Where a model's files are.
pub struct Source {
    name: String,
    place: Place,
}

enum Place {
    Folder,
    Hub(Hub),
}

impl Source {
    /// A folder or a GGUF file, or else a name on the hub: `owner/model` or `owner/model/file.gguf`.
    pub fn open(name: &str) -> Result<Source> {
        Source::among(name, Hub::from_environment())
    }

    fn among(name: &str, hub: Hub) -> Result<Source> {
        let (path, parts) = (Path::new(name), Vec::from_iter(name.split('/')));
        let is_on_hub = parts.iter().all(|part| is_plain(part));
        let place = if path.is_dir() {
            Place::Folder
        } else if is_on_hub && parts.len() <= 2 && !name.ends_with(".gguf") {
            Place::Hub(hub)
        } else {
            return Err(
                format!("`{name}` is no folder, no GGUF file and no name on the hub").into()
            );
        };
        Ok(Source { name: name.to_owned(), place })
    }

    /// The path of one of its files, if it has that. It is downloaded unless it has been before.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let name = &self.name;
        match &self.place {
            Place::Folder => Ok(Some(Path::new(name).join(file)).filter(|path| path.exists())),
            Place::Hub(hub) => Ok(hub.file(name, file).map_err(|error| {
                format!("`{name}` is no folder, and the hub gave no {file}: {error}")
            })?),
        }
    }

    /// [`find`](Self::find) for a file that it must have.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| self.lacks(file).into())
    }

    /// The text of one of its files, if it has that. A GGUF file stands for a `config.json`, a
    /// `tokenizer.json` and a `tokenizer_config.json`.
    pub fn read(&self, file: &str) -> Result<Option<String>> {
        self.find(file)?.as_deref().map(read).transpose()
    }

    /// The text of its `config.json`.
    pub fn config(&self) -> Result<String> {
        self.read("config.json")?.ok_or_else(|| self.lacks("config.json").into())
    }

    /// What to load the weights from, with all its shards downloaded.
    pub fn weights(&self) -> Result<PathBuf> {
        if !matches!(self.place, Place::Hub(_)) {
            return Ok(self.name.clone().into());
        }
        let found = WEIGHTS.iter().find_map(|file| self.find(file).transpose());
        let path = found.unwrap_or_else(|| Err(self.lacks(WEIGHTS[0]).into()))?;
        if path.extension().is_some_and(|extension| extension == "json") {
            let index: Value = serde_json::from_str(&read(&path)?)
                .map_err(|error| format!("{}: {error}", path.display()))?;
            let shards = index["weight_map"].as_object().into_iter().flatten();
            for shard in BTreeSet::from_iter(shards.filter_map(|(_, shard)| shard.as_str())) {
                if !is_plain(shard) {
                    return Err(format!(
                        "{} names the shard {shard:?}, which is not beside it",
                        path.display()
                    )
                    .into());
                }
                self.file(shard)?;
            }
        }
        Ok(path)
    }

    fn lacks(&self, file: &str) -> String {
        let name = &self.name;
        match &self.place {
            Place::Hub(hub) if hub.is_offline => {
                format!(
                    "`{name}` is no folder, HF_HUB_OFFLINE is set, and {} has no {file} of it",
                    hub.cache.display()
                )
            }
            Place::Hub(_) => format!("`{name}` is no folder, and the hub has no {file} of it"),
            _ => format!("`{name}` has no {file}"),
        }
    }
}

/// Whether this is a name within a folder, which a URL can hold as it is.
fn is_plain(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.+".contains(letter);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

fn read(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
