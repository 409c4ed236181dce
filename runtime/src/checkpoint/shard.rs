//! One open file of a checkpoint. It is read, not mapped: touching a map of a file that another process
//! has truncated kills this one with SIGBUS.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::SystemTime;

use safetensors::SafeTensorError;
use safetensors::tensor::Metadata;

use super::refusal;
use crate::memory::host_bytes;
use crate::{Error, Result};

/// The format's limit on the length of a header.
const LONGEST_HEADER: u64 = 100_000_000;

pub(super) struct Shard {
    /// What to call it, unless it is the very path that the user gave.
    name: Option<String>,
    file: File,
    /// As it was when the file was opened.
    stamp: Stamp,
}

/// What a write to a file changes. Renaming another file over it changes neither.
#[derive(PartialEq)]
struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Stamp> {
        file.metadata().map(|own| Stamp { length: own.len(), modified: own.modified().ok() })
    }
}

impl Shard {
    pub fn open(path: &Path, name: Option<String>) -> Result<Shard> {
        let open = || {
            if !fs::metadata(path)?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            let file = File::open(path)?;
            Ok((Stamp::of(&file)?, file))
        };
        let (stamp, file) = open().map_err(|error| about(&name, error))?;
        Ok(Shard { name, file, stamp })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn length(&self) -> u64 {
        self.stamp.length
    }

    /// The first bytes, which show its format.
    pub fn opening(&self) -> Result<Vec<u8>> {
        self.read(0, self.stamp.length.min(64) as usize)
    }

    /// The safetensors header, and the offset at which the tensors' data starts.
    pub fn header(&self) -> Result<(Metadata, u64)> {
        let opening = self.opening()?;
        let damaged = |error| self.refusal(diagnose(&opening, error));
        let length =
            opening.first_chunk().ok_or_else(|| damaged(SafeTensorError::HeaderTooSmall))?;
        let length = u64::from_le_bytes(*length);
        if length > LONGEST_HEADER.min(self.stamp.length - 8) {
            return Err(damaged(SafeTensorError::InvalidHeaderLength));
        }
        let header: Metadata = serde_json::from_slice(&self.read(8, length as usize)?)
            .map_err(|error| damaged(SafeTensorError::InvalidHeaderDeserialization(error)))?;
        if header.data_len() as u64 != self.stamp.length - 8 - length {
            return Err(damaged(SafeTensorError::MetadataIncompleteBuffer));
        }
        Ok((header, 8 + length))
    }

    /// These bytes, as they were when the file was opened.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let (mut bytes, mut file) = (host_bytes(length)?, &self.file);
        let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes));
        if Stamp::of(file).map_err(|error| self.refusal(error))? != self.stamp {
            return Err(self.refusal(
                "it changed while it was being read; load it again once it has been written",
            ));
        }
        read.map(|()| bytes).map_err(|error| self.refusal(error))
    }

    pub fn refusal(&self, why: impl Display) -> Error {
        about(&self.name, why)
    }
}

fn about(name: &Option<String>, why: impl Display) -> Error {
    match name {
        Some(name) => refusal(why).during(name),
        None => refusal(why),
    }
}

/// What a file that starts like this, and is not valid safetensors, is instead.
fn diagnose(opening: &[u8], error: SafeTensorError) -> String {
    let advice = match opening {
        [] => "it is empty",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            return format!("it is damaged or cut short ({error})");
        }
        [b'G', b'G', b'U', b'F', ..] => {
            "reading GGUF files needs the feature `gguf` of `tensorweld`"
        }
        [0, 5, 0x16, 7, ..] => "it holds macOS's attributes of the file without `._` in its name",
        _ if opening.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the weights; run `git lfs pull` in its repository"
        }
        _ => return format!("it is damaged, or not a safetensors file ({error})"),
    };
    advice.to_owned()
}
