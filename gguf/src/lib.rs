//! Reads a language model's GGUF file in Hugging Face's terms: its settings as a `config.json`, its
//! tokenizer as a `tokenizer.json`, and its weights under transformers' names.

#[doc(hidden)]
pub mod blocks;
mod config;
mod family;
mod header;
mod metadata;
mod names;
mod tokenizer;
#[doc(hidden)]
pub mod weight;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use header::{Header, Stored};
use metadata::Metadata;

/// A GGUF file's header. The weights stay in the file until a model loads them.
pub struct Gguf {
    files: Vec<PathBuf>,
    metadata: Metadata,
    tensors: BTreeMap<String, Stored>,
}

/// Why a file cannot be read. It continues a sentence such as "cannot read PATH:".
#[derive(Clone, Debug)]
pub struct Error(String);

type Result<T, E = Error> = std::result::Result<T, E>;

impl Gguf {
    /// Reads the header. Given one part of a split file, it finds the others beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Gguf> {
        let path = path.as_ref();
        let Header { metadata, tensors } = Header::read(path, 0)?;
        let count = metadata.size("split.count")?.unwrap_or(1);
        if count <= 1 {
            return Ok(Gguf { files: vec![path.to_owned()], metadata, tensors });
        }
        let name = path.file_name().and_then(|name| name.to_str());
        let Some(stem) = name.and_then(split_stem) else {
            return Err(Error(format!(
                "it is one of {count} parts, but its name does not end as in `-00001-of-{count:05}.gguf`"
            )));
        };
        let mut whole = Gguf { files: Vec::new(), metadata, tensors: BTreeMap::new() };
        for number in 0..count {
            let name = format!("{stem}-{:05}-of-{count:05}.gguf", number + 1);
            let added = whole.add_part(path.with_file_name(&name));
            added.map_err(|why| Error(format!("{name}: {why}")))?;
        }
        Ok(whole)
    }

    fn add_part(&mut self, path: PathBuf) -> Result<()> {
        let number = self.files.len();
        let Header { metadata, tensors } = Header::read(&path, number)?;
        if metadata.size("split.no")? != Some(number) {
            return Err(Error(format!("it is not part {}", number + 1)));
        }
        for (name, tensor) in tensors {
            if self.tensors.insert(name.clone(), tensor).is_some() {
                return Err(Error(format!("an earlier part also has `{name}`")));
            }
        }
        if number == 0 {
            self.metadata = metadata;
        }
        self.files.push(path);
        Ok(())
    }

    #[doc(hidden)]
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }
}

/// What comes before `-00002-of-00003.gguf`.
fn split_stem(name: &str) -> Option<&str> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    [count, number].iter().all(|own| own.parse::<u32>().is_ok()).then_some(stem)
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Gguf").field("files", &self.files).finish_non_exhaustive()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

fn unreadable(error: std::io::Error) -> Error {
    Error(error.to_string())
}
