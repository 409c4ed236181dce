//! Finds a model's files on the Hugging Face hub, in a folder or in a GGUF file.

mod download;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use download::Hub;
use serde_json::{Value, json};
use tensorweld_gguf::Gguf;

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
    Gguf(PathBuf, Gguf),
}

impl Place {
    /// One without settings of its own stands for the GGUF file in it.
    fn folder(path: &Path) -> Result<Place> {
        if path.join("config.json").exists() {
            return Ok(Place::Folder);
        }
        let entries = fs::read_dir(path).map_err(|error| format!("{}: {error}", path.display()))?;
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let files = names.filter(|name| name.ends_with(".gguf") && !name.starts_with('.'));
        let firsts = BTreeSet::from_iter(files.filter_map(|name| split_parts(&name).next()));
        match Vec::from_iter(firsts).as_slice() {
            [] => Ok(Place::Folder),
            [one] => Place::gguf(path.join(one)),
            several => {
                Err(format!("{} has several models; name one of {several:?}", path.display())
                    .into())
            }
        }
    }

    fn gguf(path: PathBuf) -> Result<Place> {
        let file = Gguf::open(&path).map_err(|why| unreadable(&path, why))?;
        Ok(Place::Gguf(path, file))
    }
}

impl Source {
    /// A folder or a GGUF file, or else a name on the hub: `owner/model` or `owner/model/file.gguf`.
    pub fn open(name: &str) -> Result<Source> {
        Source::among(name, Hub::from_environment()?)
    }

    fn among(name: &str, hub: Hub) -> Result<Source> {
        let (path, parts) = (Path::new(name), Vec::from_iter(name.split('/')));
        let is_on_hub = parts.iter().all(|part| is_plain(part));
        let place = if path.is_dir() {
            Place::folder(path)?
        } else if path.is_file() {
            Place::gguf(path.to_owned())?
        } else if is_on_hub && parts.len() <= 2 && !name.ends_with(".gguf") {
            Place::Hub(hub)
        } else if is_on_hub
            && parts.len() > 2
            && name.ends_with(".gguf")
            && !Path::new(parts[0]).exists()
        {
            let model = Source { name: parts[..2].join("/"), place: Place::Hub(hub) };
            let file = parts[2..].join("/");
            let paths = split_parts(&file).map(|part| model.file(&part));
            Place::gguf(paths.collect::<Result<Vec<_>>>()?.remove(0))?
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
            Place::Gguf(..) => Ok(None),
            Place::Hub(hub) => Ok(hub.file(name, file).map_err(|why| self.gave_no(file, why))?),
        }
    }

    /// [`find`](Self::find) for a file that it must have.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| self.lacks(file).into())
    }

    /// The text of one of its files, if it has that. A GGUF file stands for a `config.json`, a
    /// `tokenizer.json` and a `tokenizer_config.json`.
    pub fn read(&self, file: &str) -> Result<Option<String>> {
        let Place::Gguf(path, gguf) = &self.place else {
            return self.find(file)?.as_deref().map(read).transpose();
        };
        let text = match file {
            "config.json" => gguf.config(),
            "tokenizer.json" => gguf.tokenizer(),
            "tokenizer_config.json" => {
                let (template, start, end) =
                    (gguf.chat_template(), gguf.start_token(), gguf.end_token());
                Ok(json!({"chat_template": template, "bos_token": start, "eos_token": end})
                    .to_string())
            }
            _ => return Ok(None),
        };
        Ok(Some(text.map_err(|why| unreadable(path, why))?))
    }

    /// The text of its `config.json`.
    pub fn config(&self) -> Result<String> {
        self.read("config.json")?.ok_or_else(|| self.lacks("config.json").into())
    }

    /// Fails unless it has a tokenizer that can be read.
    pub fn check_tokenizer(&self) -> Result<()> {
        self.read("tokenizer.json")?.map(drop).ok_or_else(|| self.lacks("tokenizer.json").into())
    }

    /// What to load the weights from, with all its shards downloaded.
    pub fn weights(&self) -> Result<PathBuf> {
        match &self.place {
            Place::Folder => return Ok(self.name.clone().into()),
            Place::Gguf(path, _) => return Ok(path.clone()),
            Place::Hub(_) => {}
        }
        let found = WEIGHTS.iter().find_map(|file| self.find(file).transpose());
        let path = found.unwrap_or_else(|| Err(self.lacks(WEIGHTS[0]).into()))?;
        if path.extension().is_some_and(|extension| extension == "json") {
            shards(&path)?.iter().try_for_each(|shard| self.file(shard).map(drop))?;
        }
        Ok(path)
    }

    /// Fails if it is on the hub, and that lacks its weights. At most their index is downloaded.
    pub fn check_weights(&self) -> Result<()> {
        let Place::Hub(hub) = &self.place else { return Ok(()) };
        let has = |file: &str| hub.has(&self.name, file).map_err(|why| self.gave_no(file, why));
        for file in WEIGHTS {
            if !has(file)? {
                continue;
            }
            let is_index = file.ends_with(".json");
            for shard in if is_index { shards(&self.file(file)?)? } else { BTreeSet::new() } {
                if !has(&shard)? {
                    return Err(self.lacks(&shard).into());
                }
            }
            return Ok(());
        }
        Err(self.lacks(WEIGHTS[0]).into())
    }

    fn gave_no(&self, file: &str, why: impl Display) -> String {
        format!("`{}` is no folder, and the hub gave no {file}: {why}", self.name)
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
            Place::Hub(hub) => {
                WEIGHTS.iter().chain([&file]).for_each(|own| hub.forget_absence(name, own));
                format!("`{name}` is no folder, and the hub has no {file} of it")
            }
            _ => format!("`{name}` has no {file}"),
        }
    }
}

/// The files that an index of shards names.
fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let blame = |why: &dyn Display| format!("{}: {why}", index.display());
    let json: Value = serde_json::from_str(&read(index)?).map_err(|why| blame(&why))?;
    let map = json["weight_map"].as_object().ok_or_else(|| blame(&"it has no `weight_map`"))?;
    let name = |shard: &Value| match shard.as_str() {
        Some(name) if is_plain(name) => Ok(name.to_owned()),
        _ => Err(blame(&format!("it names the shard {shard}, which is not beside it")).into()),
    };
    map.values().map(name).collect()
}

fn unreadable(path: &Path, why: tensorweld_gguf::Error) -> String {
    format!("cannot read {}: {why}", path.display())
}

/// The parts of a file such as `big-00001-of-00003.gguf`, or else the file itself. There is at least one.
fn split_parts(file: &str) -> impl Iterator<Item = String> {
    let split = || {
        let (rest, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        Some((rest.rsplit_once('-')?.0, count.parse::<u16>().ok().filter(|&count| count > 0)?))
    };
    let split = split();
    (1..=split.map_or(1, |own| own.1)).map(move |at| match split {
        Some((stem, count)) => format!("{stem}-{at:05}-of-{count:05}.gguf"),
        None => file.to_owned(),
    })
}

/// Whether this is a name within a folder, which a URL can hold as it is.
fn is_plain(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.+".contains(letter);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

fn read(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let text = String::from_utf8(bytes)
        .map_err(|_| format!("{} is not UTF-8 text; save it in that encoding", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
