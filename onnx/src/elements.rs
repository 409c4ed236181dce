//! The type, the shape and the elements of a tensor in a file.

use half::{bf16, f16};
use prost::bytes::Bytes;
use tensorweld_ir::{DType, Literal};

use crate::{Result, proto};

/// The element type that ONNX gives this number.
pub fn dtype(number: i64) -> Result<DType> {
    let name = match number {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        16 => return Ok(DType::BF16),
        4 => "u16",
        5 => "i16",
        8 => "string",
        11 => "f64",
        12 => "u32",
        13 => "u64",
        14 | 15 => "complex",
        17..=20 | 24 => "8-bit float",
        21 | 22 => "4-bit integer",
        23 => "4-bit float",
        _ => refuse!("the element type number {number} is not supported"),
    };
    refuse!("the element type {name} is not supported")
}

impl proto::Tensor {
    pub fn dtype(&self) -> Result<DType> {
        dtype(self.data_type.into())
    }

    pub fn shape(&self) -> Result<Vec<usize>> {
        const MOST_ELEMENTS: i64 = 1 << 48;
        let most = self.dims.iter().fold(1, |count: i64, &size| count.saturating_mul(size.max(1)));
        let shape: Option<_> = self.dims.iter().map(|&size| size.try_into().ok()).collect();
        (shape.filter(|_| most <= MOST_ELEMENTS))
            .ok_or_else(|| format!("the shape {:?} is impossible", self.dims))
    }

    pub fn count(&self) -> Result<usize> {
        Ok(self.shape()?.iter().product())
    }

    pub fn byte_count(&self) -> Result<usize> {
        Ok(self.count()? * self.dtype()?.size())
    }

    /// The little-endian bytes of a tensor that is not external.
    pub fn bytes(&self) -> Result<Bytes> {
        let dtype = self.dtype()?;
        let bytes: Bytes = match dtype {
            _ if !self.raw_data.is_empty() => self.raw_data.clone(),
            DType::F32 => self.float_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
            DType::I64 => self.int64_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
            _ => (self.int32_data.iter())
                .flat_map(|x| x.to_le_bytes().into_iter().take(dtype.size()))
                .collect(),
        };
        if bytes.len() != self.byte_count()? {
            refuse!("{} bytes are not a tensor of {dtype} {:?}", bytes.len(), self.dims);
        }
        Ok(bytes)
    }

    /// The elements of a tensor that is not external.
    pub fn elements(&self) -> Result<Vec<Literal>> {
        let dtype = self.dtype()?;
        let element = |bytes: &[u8]| {
            let bits = bytes.iter().rev().fold(0, |bits: i64, &byte| bits << 8 | i64::from(byte));
            match dtype {
                DType::F32 => Literal::Float(f32::from_bits(bits as u32)),
                DType::F16 => Literal::Float(f16::from_bits(bits as u16).into()),
                DType::BF16 => Literal::Float(bf16::from_bits(bits as u16).into()),
                _ => Literal::Int(bits).cast(dtype),
            }
        };
        Ok(self.bytes()?.chunks(dtype.size()).map(element).collect())
    }
}
