//! The tensors of a checkpoint, whose bytes are read only when they are needed.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use tensorweld_ir::DType;

use super::convert;
use super::shard::Shard;
use crate::Result;
use crate::memory::PIECE;

/// What a checkpoint holds.
#[derive(Default)]
pub(super) struct Stored<'a> {
    pub tensors: BTreeMap<String, Tensor<'a>>,
    pub metadata: HashMap<String, String>,
}

#[derive(Clone)]
pub(super) struct Tensor<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    length: usize,
    place: Place<'a>,
}

#[derive(Clone, Copy)]
enum Place<'a> {
    Memory(&'a [u8]),
    File { shard: &'a Shard, offset: u64 },
}

impl<'a> Tensor<'a> {
    pub fn in_memory(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Self {
        let (dtype, shape) = (convert::stored(dtype), shape.to_vec());
        Tensor { dtype, shape, length: bytes.len(), place: Place::Memory(bytes) }
    }

    /// `data` is where the shard's header ends.
    pub fn in_file(shard: &'a Shard, data: u64, info: &TensorInfo) -> Self {
        let (start, end) = info.data_offsets;
        let place = Place::File { shard, offset: data + start as u64 };
        Tensor { dtype: info.dtype, shape: info.shape.clone(), length: end - start, place }
    }

    pub fn bytes(&self) -> Result<Cow<'a, [u8]>> {
        self.read(0, self.length)
    }

    /// The bytes in order, a few whole elements at a time.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Cow<'a, [u8]>>> {
        let piece = |start| self.read(start, PIECE.min(self.length - start));
        (0..self.length).step_by(PIECE).map(piece)
    }

    pub fn equals(&self, other: &Tensor) -> Result<bool> {
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        for (own, other) in self.pieces().zip(other.pieces()) {
            if own? != other? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn read(&self, start: usize, length: usize) -> Result<Cow<'a, [u8]>> {
        Ok(match self.place {
            Place::Memory(bytes) => bytes[start..][..length].into(),
            Place::File { shard, offset } => shard.read(offset + start as u64, length)?.into(),
        })
    }
}
