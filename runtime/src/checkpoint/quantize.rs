//! Quantising a file's floating-point matrices for a model that stores them so.
//! `Quantization::pack` does the same in a graph.

use std::collections::BTreeMap;

use half::f16;
use tensorweld_ir::{DType, INT4_GROUP, Quantization, Schema};

use super::stored::Tensor;
use super::{Mapping, Member, convert, refusal};
use crate::Result;
use crate::input::byte_count;
use crate::memory::host_vec;

/// A tensor that the file is treated as having under this key.
pub(super) struct Made {
    pub key: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// The codes and the scales for each quantised member that the file holds as floats.
pub(super) fn quantized(
    stored: &BTreeMap<String, Tensor>,
    members: &mut [Member],
    schema: &Schema,
    mapping: &Mapping,
) -> Result<Vec<Made>> {
    let mut made = Vec::new();
    for place in 0..members.len() {
        let member = &members[place];
        let Some((quantization, scales)) = schema.states[member.state].quantized else { continue };
        let Some(scales) = members.iter().find(|other| other.state == scales) else { continue };
        let spec = &schema.states[member.state].tensor;
        let shape = crate::state::shape_of(spec);
        let (mut wanted, last) = (shape.clone(), shape.len() - 1);
        wanted[last] *= if quantization == Quantization::Int4 { 2 } else { 1 };
        let cols = wanted[last];
        if member.transposed {
            wanted.reverse();
        }

        let is_own = |key: &str| {
            member.keys.iter().any(|own| mapping.stripped(own) == mapping.stripped(key))
        };
        let is_float = |source: &Tensor| convert::check(source.dtype, DType::F32, &[]).is_ok();
        let before = made.len();
        for (key, source) in stored.iter().filter(|(key, source)| is_own(key) && is_float(source)) {
            if source.shape != wanted {
                let given = &source.shape;
                return Err(refusal(format!(
                    "`{key}` is {given:?} in the file, where {wanted:?} is needed"
                )));
            }
            let mut bytes = source.bytes()?;
            if member.transposed {
                bytes = convert::transpose(&bytes, &source.shape)?.into();
            }
            let floats = convert::apply(source.dtype, DType::F32, &bytes)?;
            let mut codes = host_vec(byte_count(spec.dtype, &shape))?;
            let mut factors = host_vec(byte_count(scales.dtype, &scales.shape))?;
            if !pack(quantization, floats.as_chunks().0, cols, &mut codes, &mut factors) {
                return Err(refusal(format!(
                    "`{key}` has values that are too large, or NaN, to be quantised"
                )));
            }
            if made.len() == before {
                let (key, shape) = (scales.keys[0].clone(), scales.shape.clone());
                made.push(Made { key, dtype: scales.dtype, shape, bytes: factors });
            }
            made.push(Made {
                key: key.clone(),
                dtype: spec.dtype,
                shape: shape.clone(),
                bytes: codes,
            });
        }
        if made.len() > before {
            (members[place].shape, members[place].transposed) = (shape, false);
        }
    }
    Ok(made)
}

/// Appends the bytes of the codes and of the scales. False if a value or a scale is not finite.
fn pack(
    quantization: Quantization,
    elements: &[[u8; 4]],
    cols: usize,
    codes: &mut Vec<u8>,
    scales: &mut Vec<u8>,
) -> bool {
    let is_int4 = quantization == Quantization::Int4;
    let mut group = Vec::new();
    for bytes in elements.chunks(if is_int4 { INT4_GROUP } else { cols }) {
        group.clear();
        group.extend(bytes.iter().copied().map(f32::from_le_bytes));
        let (low, high) =
            group.iter().fold((f32::MAX, f32::MIN), |(a, b), &x| (a.min(x), b.max(x)));
        let scale = if is_int4 {
            let scale = f16::from_f32(if high > -low { high } else { low } / -8.0);
            scales.extend(scale.to_le_bytes());
            scale.to_f32()
        } else {
            let scale = high.max(-low) / 127.0;
            scales.extend(scale.to_le_bytes());
            scale
        };
        if !scale.is_finite() || group.iter().any(|x| x.is_nan()) {
            return false;
        }
        let steps = |x: &f32| if scale == 0.0 { 0 } else { (x / scale).round_ties_even() as i8 };
        if is_int4 {
            let nibble = |x: &f32| (steps(x).clamp(-8, 7) + 8) as u8;
            let (first, second) = group.split_at(INT4_GROUP / 2);
            codes.extend(first.iter().zip(second).map(|(a, b)| nibble(a) | nibble(b) << 4));
        } else {
            codes.extend(group.iter().map(|x| steps(x) as u8));
        }
    }
    true
}
