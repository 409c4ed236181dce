//! The weights of an ONNX file. Errors continue the sentence "cannot load PATH:".

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorInfo;
use tensorweld_ir::DType;
use tensorweld_onnx::file::{Bytes, Extent, File};
use tensorweld_onnx::{proto, weights};

use super::shard::Shard;
use super::stored::{Stored, Tensor};
use super::{convert, refusal};
use crate::Result;

pub(super) struct Weights {
    weights: BTreeMap<String, Weight>,
    /// The files of external data.
    shards: BTreeMap<PathBuf, Shard>,
}

struct Weight {
    dtype: DType,
    shape: Vec<usize>,
    data: Data,
}

enum Data {
    Inline(Bytes),
    External(Extent),
}

impl Weights {
    pub fn open(path: &Path) -> Result<Weights> {
        let file = File::read(path).map_err(refusal)?;
        let (names, mut weights, mut shards) =
            (weights::weights(&file.graph), BTreeMap::new(), BTreeMap::new());
        for (name, tensor) in file.tensors().filter(|(name, _)| names.contains_key(name)) {
            let weight = Weight::find(&file, tensor);
            let weight = weight.map_err(|why| refusal(format!("the tensor `{name}`: {why}")))?;
            if let Data::External(Extent { path, .. }) = &weight.data
                && let Entry::Vacant(entry) = shards.entry(path.clone())
            {
                entry.insert(Shard::open(path, Some(path.display().to_string()))?);
            }
            weights.insert(name.to_owned(), weight);
        }
        Ok(Weights { weights, shards })
    }

    pub fn stored(&self) -> Stored<'_> {
        let tensors = self.weights.iter().map(|(name, Weight { dtype, shape, data })| {
            let tensor = match data {
                Data::Inline(bytes) => Tensor::in_memory(*dtype, shape, bytes),
                Data::External(Extent { path, offset, length }) => {
                    let (dtype, shape) = (convert::stored(*dtype), shape.clone());
                    let info = TensorInfo { dtype, shape, data_offsets: (0, *length) };
                    Tensor::in_file(&self.shards[path], *offset, &info)
                }
            };
            (name.clone(), tensor)
        });
        Stored { tensors: tensors.collect(), ..Stored::default() }
    }
}

impl Weight {
    fn find(file: &File, tensor: &proto::Tensor) -> Result<Weight, String> {
        let data = match tensor.is_external {
            true => Data::External(file.extent(tensor)?),
            false => Data::Inline(tensor.bytes()?),
        };
        Ok(Weight { dtype: tensor.dtype()?, shape: tensor.shape()?, data })
    }
}
