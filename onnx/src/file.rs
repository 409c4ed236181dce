//! Reading a model and its external data. Errors continue the sentence "cannot read PATH:".

use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use prost::Message;
pub use prost::bytes::Bytes;

use crate::Result;
use crate::proto::{self, Graph, Node, OperatorSet};

/// Protobuf's limit. Larger models keep their weights as external data.
const MOST_BYTES: u64 = 1 << 31;

pub struct File {
    path: PathBuf,
    pub graph: Graph,
    pub opsets: Vec<OperatorSet>,
}

/// Where an external tensor's bytes are. They are known to lie within the file.
pub struct Extent {
    pub path: PathBuf,
    pub offset: u64,
    pub length: usize,
}

impl File {
    pub fn read(path: &Path) -> Result<File> {
        if length_of(path)? > MOST_BYTES {
            refuse!("it is larger than 2 GiB; export it with external data");
        }
        let bytes = Bytes::from(fs::read(path).map_err(|why| why.to_string())?);
        if bytes.starts_with(b"version https://git-lfs") {
            refuse!("it is a Git LFS pointer, not the model; run `git lfs pull` in its repository");
        }
        let damaged = |why: &dyn std::fmt::Display| format!("it is damaged, or not ONNX ({why})");
        let model = proto::Model::decode(bytes).map_err(|why| damaged(&why))?;
        let graph = model.graph.ok_or_else(|| damaged(&"it has no graph"))?;
        if model.opset_import.is_empty() {
            return Err(damaged(&"it names no opset"));
        }
        Ok(File { path: path.to_owned(), graph, opsets: model.opset_import })
    }

    /// The initializers and the values of the `Constant` nodes, by the names that nodes use.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &proto::Tensor)> {
        tensors(&self.graph)
    }

    /// Finds an external tensor's bytes.
    pub fn extent(&self, tensor: &proto::Tensor) -> Result<Extent> {
        let entry = |key: &str| {
            tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
        };
        let number = |key: &str| {
            let parse = |text: &String| text.parse().map_err(|_| format!("its {key} is `{text}`"));
            entry(key).map(parse).transpose()
        };
        let location = entry("location").ok_or("it is external, but has no location")?;
        let path = self.locate(location)?;
        let (offset, length): (u64, _) = (number("offset")?.unwrap_or(0), tensor.byte_count()?);
        if let Some(stated) = number("length")?.filter(|&stated| stated != length as u64) {
            refuse!("it takes {length} bytes, but its length is given as {stated}");
        }
        let size = length_of(&path).map_err(|why| format!("`{location}`: {why}"))?;
        if offset.saturating_add(length as u64) > size {
            refuse!("`{location}` is cut short: it has {size} bytes, not {length} from {offset}");
        }
        Ok(Extent { path, offset, length })
    }

    fn locate(&self, location: &str) -> Result<PathBuf> {
        let outside = || format!("the data path `{location}` leaves the model's folder");
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(is_plain) {
            return Err(outside());
        }
        let resolve =
            |path: &Path| path.canonicalize().map_err(|why| format!("`{location}`: {why}"));
        let folder = resolve(&self.path.with_file_name("."))?;
        let target = resolve(&folder.join(location))?;
        // In Hugging Face's cache, the model and its data are both links into one other folder.
        if !target.starts_with(&folder) && target.parent() != resolve(&self.path)?.parent() {
            return Err(outside());
        }
        Ok(folder.join(location))
    }
}

impl Extent {
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        let read = fs::File::open(&self.path).and_then(|mut file| {
            file.seek(SeekFrom::Start(self.offset))?;
            file.read_exact(&mut bytes)
        });
        read.map(|()| bytes).map_err(|why| format!("{}: {why}", self.path.display()))
    }
}

pub(crate) fn tensors(graph: &Graph) -> impl Iterator<Item = (&str, &proto::Tensor)> {
    let initializers = graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor));
    initializers.chain(graph.node.iter().filter_map(constant))
}

fn constant(node: &Node) -> Option<(&str, &proto::Tensor)> {
    let value = node.find("value").filter(|_| node.is("Constant"))?;
    Some((node.output.first()?, value.t.as_ref()?))
}

/// Opening anything but a regular file, such as a pipe, might never return.
fn length_of(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).map_err(|why| why.to_string())?;
    if metadata.is_file() { Ok(metadata.len()) } else { refuse!("it is not a regular file") }
}
