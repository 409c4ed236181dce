//! The container. Each count is checked against what is left of the file before it sizes anything.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::Path;

use crate::blocks::Kind;
use crate::metadata::{Metadata, Value};
use crate::{Error, Result, unreadable};

/// The largest tokenizers take about a tenth of this.
const LONGEST_HEADER: u64 = 1 << 27;
const MOST_AXES: u32 = 4;

const TEXT: u32 = 8;
const LIST: u32 = 9;

pub(crate) struct Header {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Stored>,
}

/// A tensor under its GGUF name.
#[derive(Clone)]
pub(crate) struct Stored {
    /// The name of its type, if that cannot be read. Its bytes are otherwise within the file.
    pub kind: Result<Kind, String>,
    /// Outermost axis first. It has at least one, and none is empty.
    pub shape: Vec<usize>,
    pub file: usize,
    pub offset: u64,
}

struct Reader {
    file: BufReader<File>,
    position: u64,
    length: u64,
}

impl Header {
    /// `file` is its number among the parts of a split one.
    pub fn read(path: &Path, file: usize) -> Result<Header> {
        let mut reader = Reader::open(path)?;
        let (tensor_count, value_count) = (reader.count(32)?, reader.count(13)?);
        let mut metadata = Metadata::default();
        for _ in 0..value_count {
            let key = reader.text()?;
            let value = reader.value().map_err(|why| Error(format!("{why}, at `{key:.100}`")))?;
            metadata.0.insert(key, value);
        }
        let mut tensors = BTreeMap::new();
        for _ in 0..tensor_count {
            let name = reader.text()?;
            let tensor =
                reader.tensor(file).map_err(|why| Error(format!("{why}, at `{name:.100}`")))?;
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(damaged(format!("it has `{name:.100}` twice")));
            }
        }

        let alignment = metadata.size("general.alignment")?.unwrap_or(32) as u64;
        if !alignment.is_power_of_two() {
            return Err(damaged(format!("its alignment is {alignment}")));
        }
        let data = reader.position.next_multiple_of(alignment);
        for (name, tensor) in &mut tensors {
            tensor.offset = tensor.offset.saturating_add(data);
            let bytes =
                tensor.kind.as_ref().map_or(0, |kind| kind.bytes(tensor.shape.iter().product()));
            let (end, length) = (tensor.offset.saturating_add(bytes as u64), reader.length);
            if end > length {
                return Err(Error(format!(
                    "it is cut short: `{name:.100}` ends at byte {end}, but the file has {length}"
                )));
            }
        }
        Ok(Header { metadata, tensors })
    }
}

fn damaged(why: String) -> Error {
    Error(format!("it is damaged: {why}"))
}

impl Reader {
    /// Reads up to the counts.
    fn open(path: &Path) -> Result<Reader> {
        let about = fs::metadata(path).map_err(unreadable)?;
        if !about.is_file() {
            return Err(Error("it is not a regular file".into()));
        }
        let file = BufReader::new(File::open(path).map_err(unreadable)?);
        let mut reader = Reader { file, position: 0, length: about.len() };
        match &reader.bytes().unwrap_or_default() {
            b"GGUF" => {}
            b"vers" => {
                return Err(Error(
                    "it is a Git LFS pointer; run `git lfs pull` in its repository".into(),
                ));
            }
            _ => return Err(Error("it is not a GGUF file".into())),
        }
        match reader.word()? {
            2 | 3 => Ok(reader),
            other if other.swap_bytes() <= 3 => {
                Err(Error("it is for big-endian processors".into()))
            }
            other => Err(Error(format!("it has GGUF version {other}, but only 2 and 3 are read"))),
        }
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        let end = self.position.saturating_add(bytes);
        if end > self.length {
            return Err(Error("it is damaged or cut short: its header runs past its end".into()));
        } else if end > LONGEST_HEADER {
            return Err(damaged(format!("its header is over {} MiB", LONGEST_HEADER >> 20)));
        }
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.check_room(bytes.len() as u64)?;
        self.position += bytes.len() as u64;
        self.file.read_exact(bytes).map_err(unreadable)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn word(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn long(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// How many items follow, each of at least this many bytes.
    fn count(&mut self, each: u64) -> Result<usize> {
        let count = self.long()?;
        self.check_room(count.saturating_mul(each)).map(|()| count as usize)
    }

    fn text(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.count(1)?];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|own| String::from_utf8_lossy(own.as_bytes()).into()))
    }

    fn number(&mut self, kind: u32) -> Result<f64> {
        Ok(match kind {
            0 | 7 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            10 => self.long()? as f64,
            11 => i64::from_le_bytes(self.bytes()?) as f64,
            12 => f64::from_le_bytes(self.bytes()?),
            _ => return Err(damaged(format!("a value has the type {kind}"))),
        })
    }

    fn value(&mut self) -> Result<Value> {
        Ok(match self.word()? {
            TEXT => Value::Text(self.text()?),
            LIST => match self.word()? {
                TEXT => {
                    Value::Texts((0..self.count(8)?).map(|_| self.text()).collect::<Result<_>>()?)
                }
                kind => {
                    let numbers = (0..self.count(1)?).map(|_| Ok(self.number(kind)? as f32));
                    Value::Numbers(numbers.collect::<Result<_>>()?)
                }
            },
            kind => Value::Number(self.number(kind)?),
        })
    }

    fn tensor(&mut self, file: usize) -> Result<Stored> {
        /// Leaves room to count its bytes, and those of a few together.
        const MOST_ELEMENTS: u64 = (usize::MAX >> 8) as u64;
        let axes = self.word()?;
        if !(1..=MOST_AXES).contains(&axes) {
            return Err(damaged(format!("a tensor has {axes} axes")));
        }
        let mut shape = (0..axes).map(|_| self.long()).collect::<Result<Vec<_>>>()?;
        let (cols, kind, offset) = (shape[0], Kind::numbered(self.word()?), self.long()?);
        shape.reverse();
        let count = shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size));
        let block = kind.as_ref().map_or(1, |kind| kind.block().0);
        if !(1..=MOST_ELEMENTS).contains(&count) || !cols.is_multiple_of(block as u64) {
            return Err(damaged(format!("a tensor has the shape {shape:?}")));
        }
        Ok(Stored {
            kind,
            shape: shape.into_iter().map(|size| size as usize).collect(),
            file,
            offset,
        })
    }
}
