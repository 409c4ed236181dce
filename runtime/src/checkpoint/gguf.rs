//! The weights of a GGUF file, as floats or as the parts of their own format. Either is made from
//! the file's blocks a few rows at a time, as it is read.

use std::path::Path;
use std::sync::Arc;

use tensorweld_gguf::Gguf;
use tensorweld_gguf::blocks::{Form, Kind};
use tensorweld_gguf::weight::Weight;
use tensorweld_ir::{DType, Encoding, Quantization, QuantizedParts};

use super::quantize::bits;
use super::shard::Shard;
use super::stored::{Computed, Stored, Tensor};
use super::{convert, refusal};
use crate::Result;

struct Rows {
    shards: Arc<[Shard]>,
    weight: Arc<Weight>,
    part: Part,
    /// The bytes of each.
    length: usize,
}

#[derive(Clone, Copy)]
enum Part {
    Plain(Form),
    Low(Encoding),
    High(Encoding),
}

pub(super) fn read(path: &Path) -> Result<Stored<'static>> {
    let gguf = Gguf::open(path).map_err(refusal)?;
    let name = |file: &Path| (file != path).then(|| file.display().to_string());
    let shards = gguf.files().iter().map(|file| Shard::open(file, name(file)));
    let shards = shards.collect::<Result<Arc<[_]>>>()?;
    let tensor = |(name, weight): (String, Weight)| {
        let dtype = if let Some(Kind::Floats(own)) = weight.kind() { own } else { DType::F32 };
        let (shape, length) = (weight.shape.clone(), weight.cols * dtype.size());
        let (shards, part) = (shards.clone(), Part::Plain(Form::Floats(dtype)));
        let rows = Rows { shards, weight: weight.into(), part, length };
        (name, Tensor::computed(convert::stored(dtype), shape, Arc::new(rows)))
    };
    let tensors = gguf.weights().map_err(refusal)?.into_iter().map(tensor).collect();
    Ok(Stored { tensors, ..Stored::default() })
}

impl Computed for Rows {
    fn read(&self, start: usize, length: usize) -> Result<Vec<u8>> {
        let rows = start / self.length..(start + length).div_ceil(self.length);
        let fetch = |file: usize, offset, length| self.shards[file].read(offset, length);
        let mut bytes = match self.part {
            Part::Plain(form) => self.weight.read(rows, form, fetch)?,
            Part::Low(encoding) => bits::low(encoding, self.weight.read(rows, Form::Codes, fetch)?),
            Part::High(encoding) => {
                bits::high(encoding, &self.weight.read(rows, Form::Codes, fetch)?)
            }
        };
        bytes.drain(..start % self.length);
        bytes.truncate(length);
        Ok(bytes)
    }

    fn parts(&self, format: Quantization, cols: usize) -> Option<Vec<Arc<dyn Computed>>> {
        let same = if format == Quantization::Int4 { Quantization::Q4_0 } else { format };
        if self.weight.kind() != Some(Kind::Quantized(same)) || self.weight.cols != cols {
            return None;
        }
        let (encoding, layouts) = (format.encoding(), format.encoding().parts(cols));
        let parts = QuantizedParts {
            codes: Part::Low(encoding),
            scales: Part::Plain(Form::Scales),
            high: layouts.high.map(|_| Part::High(encoding)),
            factors: layouts.factors.map(|_| Part::Plain(Form::Factors)),
        };
        let rows = |(part, (dtype, cols)): (Part, (DType, usize))| -> Arc<dyn Computed> {
            let (shards, weight) = (self.shards.clone(), self.weight.clone());
            Arc::new(Rows { shards, weight, part, length: cols * dtype.size() })
        };
        Some(parts.list().into_iter().zip(layouts.list()).map(rows).collect())
    }
}
