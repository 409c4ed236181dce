//! Converting elements by value. The bytes may have any alignment.

use std::borrow::Cow;

use half::{bf16, f16};
use safetensors::Dtype;
use tensorweld_ir::DType;

use crate::Result;
use crate::memory::{host_bytes, host_vec};

/// How elements of this type are marked in a file.
pub(crate) fn stored(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::BF16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
        _ => unreachable!("{dtype} has no stored form"),
    }
}

/// Whether `apply` keeps every value, but for rounding. The error continues a sentence.
pub(crate) fn check(from: Dtype, to: DType, bytes: &[u8]) -> Result<(), String> {
    let range = match to {
        _ if to.is_float() && floats(from, bytes).is_some() => return Ok(()),
        DType::Bool => Some(0..=1),
        DType::U8 => Some(0..=u8::MAX.into()),
        DType::I8 => Some(i8::MIN.into()..=i8::MAX.into()),
        DType::I32 => Some(i32::MIN.into()..=i32::MAX.into()),
        DType::I64 => Some(i64::MIN..=i64::MAX),
        _ => None,
    };
    let Some((range, mut values)) = range.zip(integers(from, bytes)) else {
        return Err(format!(
            "is {}, which cannot be converted to {to}",
            format!("{from:?}").to_lowercase()
        ));
    };
    match values.find(|value| !range.contains(value)) {
        Some(value) => Err(format!("holds {value}, which does not fit in {to}")),
        None => Ok(()),
    }
}

/// Whether `check` depends on the values, and not only on the types.
pub(crate) fn can_overflow(from: Dtype, to: DType) -> bool {
    !to.is_float() && (from != stored(to) || to == DType::Bool)
}

/// The elements as `to`, once `check` has passed.
pub(crate) fn apply(from: Dtype, to: DType, bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    if from == stored(to) {
        return Ok(Cow::Borrowed(bytes));
    }
    let mut converted = host_vec(bytes.len() / from.bitsize().div_ceil(8) * to.size())?;
    for value in floats(from, bytes).into_iter().flatten() {
        match to {
            DType::BF16 => converted.extend(bf16::from_f32(value).to_le_bytes()),
            DType::F16 => converted.extend(f16::from_f32(value).to_le_bytes()),
            _ => converted.extend(value.to_le_bytes()),
        }
    }
    for value in integers(from, bytes).into_iter().flatten() {
        converted.extend(&value.to_le_bytes()[..to.size()]);
    }
    Ok(Cow::Owned(converted))
}

/// The transpose of a matrix of this shape.
pub(crate) fn transpose(bytes: &[u8], shape: &[usize]) -> Result<Vec<u8>> {
    const BLOCK: usize = 32;
    let (rows, cols) = (shape[0], shape[1]);
    let size = bytes.len().checked_div(rows * cols).unwrap_or(0);
    let mut turned = host_bytes(bytes.len())?;
    for first in (0..rows).step_by(BLOCK) {
        for col in 0..cols {
            for row in first..rows.min(first + BLOCK) {
                let element = &bytes[(row * cols + col) * size..][..size];
                turned[(col * rows + row) * size..][..size].copy_from_slice(element);
            }
        }
    }
    Ok(turned)
}

pub(crate) type Values<'a, T> = Box<dyn Iterator<Item = T> + 'a>;

fn each<const N: usize, T: 'static>(bytes: &[u8], decode: fn([u8; N]) -> T) -> Values<'_, T> {
    Box::new(bytes.as_chunks().0.iter().copied().map(decode))
}

pub(crate) fn floats(dtype: Dtype, bytes: &[u8]) -> Option<Values<'_, f32>> {
    Some(match dtype {
        Dtype::F64 => each(bytes, |b| f64::from_le_bytes(b) as f32),
        Dtype::F32 => each(bytes, f32::from_le_bytes),
        Dtype::BF16 => each(bytes, |b| bf16::from_le_bytes(b).to_f32()),
        Dtype::F16 => each(bytes, |b| f16::from_le_bytes(b).to_f32()),
        _ => return None,
    })
}

fn integers(dtype: Dtype, bytes: &[u8]) -> Option<Values<'_, i64>> {
    Some(match dtype {
        Dtype::I64 => each(bytes, i64::from_le_bytes),
        Dtype::U32 => each(bytes, |b| u32::from_le_bytes(b).into()),
        Dtype::I32 => each(bytes, |b| i32::from_le_bytes(b).into()),
        Dtype::U16 => each(bytes, |b| u16::from_le_bytes(b).into()),
        Dtype::I16 => each(bytes, |b| i16::from_le_bytes(b).into()),
        Dtype::I8 => each(bytes, |b| i8::from_le_bytes(b).into()),
        Dtype::U8 | Dtype::BOOL => each(bytes, |[byte]| byte.into()),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::bytes_of;

    #[test]
    fn integers_convert_only_if_they_fit() {
        let bytes = bytes_of(&[-3i64, 100]);
        assert_eq!(check(Dtype::I64, DType::I8, bytes), Ok(()));
        assert_eq!(apply(Dtype::I64, DType::I8, bytes).unwrap(), bytes_of(&[-3i8, 100]));
        assert_eq!(
            check(Dtype::I64, DType::U8, bytes).unwrap_err(),
            "holds -3, which does not fit in u8"
        );
    }

    #[test]
    fn floats_and_integers_do_not_mix() {
        assert!(check(Dtype::I32, DType::F32, &[0; 4]).is_err());
        assert!(check(Dtype::F32, DType::I32, &[0; 4]).is_err());
    }
}
