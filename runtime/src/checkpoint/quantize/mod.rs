//! Quantising a file's floating-point matrices for a model that stores them so.
//! `Quantization::pack` does the same in a graph, by plain rounding.

pub(super) mod bits;
mod search;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::thread;

use half::f16;
use tensorweld_ir::{DType, Encoding, INT4_GROUP, Quantization, QuantizedParts, Schema};

use super::stored::Tensor;
use super::{Mapping, Member, convert, refusal};
use crate::Result;
use crate::memory::{PIECE, host_vec};
use crate::state::shape_of;

/// Rows whose codes still have a byte each.
#[derive(Default)]
struct Rounded {
    codes: Vec<u8>,
    scales: Vec<u8>,
    factors: Vec<u8>,
}

/// Puts its parts in place of each quantised member that the file holds as floats.
pub(super) fn replace_floats(
    stored: &mut BTreeMap<String, Tensor>,
    members: &mut [Member],
    schema: &Schema,
    mapping: &Mapping,
) -> Result<()> {
    for place in 0..members.len() {
        let member = &members[place];
        let Some((quantization, states)) = schema.states[member.state].quantized else { continue };
        let find = |state| members.iter().find(|other| other.state == state).ok_or(());
        let Ok(parts) = states.try_map(find) else { continue };
        let shape = shape_of(&schema.states[member.state].tensor);
        let (mut wanted, last) = (shape.clone(), shape.len() - 1);
        wanted[last] *= if quantization.encoding().bits == 8 { 1 } else { 2 };
        if member.transposed {
            wanted.reverse();
        }

        let is_own = |key: &str| {
            member.keys.iter().any(|own| mapping.stripped(own) == mapping.stripped(key))
        };
        let is_float = |source: &Tensor| convert::check(source.dtype, DType::F32, &[]).is_ok();
        let mut made = Vec::new();
        for (key, source) in stored.iter().filter(|(key, source)| is_own(key) && is_float(source)) {
            if source.shape != wanted {
                let given = &source.shape;
                return Err(refusal(format!(
                    "`{key}` is {given:?} in the file, where {wanted:?} is needed"
                )));
            }
            let source = match member.transposed {
                true => {
                    let turned = convert::transpose(&source.bytes()?, &wanted)?;
                    &Tensor::owning(source.dtype, vec![wanted[1], wanted[0]], turned)
                }
                false => source,
            };
            let Some(tensors) = quantized(source, quantization)? else {
                return Err(refusal(format!(
                    "`{key}` has values that are too large, or NaN, to be quantised"
                )));
            };
            let mut keys = parts.map(|part| part.keys[0].clone());
            keys.codes = key.clone();
            made.extend(keys.list().into_iter().zip(tensors));
        }
        if !made.is_empty() {
            (members[place].shape, members[place].transposed) = (shape, false);
        }
        stored.extend(made);
    }
    Ok(())
}

/// The list of its parts, unless a value or a scale is not finite.
fn quantized<'a>(source: &Tensor<'a>, format: Quantization) -> Result<Option<Vec<Tensor<'a>>>> {
    if let Some(parts) = source.parts(format) {
        return Ok(Some(parts));
    }
    let (&cols, leading) = source.shape.split_last().expect("it is a matrix");
    let (rows, layouts) = (leading.iter().product::<usize>(), format.encoding().parts(cols));
    let mut parts = layouts.try_map(|(dtype, cols)| host_vec(rows * cols * dtype.size()))?.list();
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let (row_bytes, share) = (cols * source.dtype.bitsize() / 8, PIECE.div_ceil(cols));
    for first in (0..rows).step_by(threads * share) {
        let count = (threads * share).min(rows - first);
        let bytes = source.read(first * row_bytes, count * row_bytes)?;
        let round = |bytes| {
            let floats = Vec::from_iter(convert::floats(source.dtype, bytes)?);
            Some(Rounded::new(format, &floats, cols)?.into_parts(format.encoding()))
        };
        let shares = thread::scope(|scope| {
            let shares = bytes.chunks(count.div_ceil(threads) * row_bytes);
            let workers = Vec::from_iter(shares.map(|share| scope.spawn(move || round(share))));
            Vec::from_iter(workers.into_iter().map(|own| own.join().expect("it does not panic")))
        });
        for share in shares {
            let Some(share) = share else { return Ok(None) };
            parts.iter_mut().zip(share.list()).for_each(|(all, own)| all.extend(own));
        }
    }
    let tensor = |(bytes, (dtype, cols))| {
        Tensor::owning(convert::stored(dtype), [leading, &[cols]].concat(), bytes)
    };
    Ok(Some(parts.into_iter().zip(layouts.list()).map(tensor).collect()))
}

impl Rounded {
    /// None if a value or a scale is not finite.
    fn new(format: Quantization, values: &[f32], cols: usize) -> Option<Rounded> {
        let mut own = Rounded::default();
        let is_finite = values.iter().fold(true, |all, x| all & x.is_finite())
            && match format {
                Quantization::Int8 => values.chunks(cols).all(|row| own.push_int8(row)),
                Quantization::Int4 => values.chunks(INT4_GROUP).all(|group| own.push_int4(group)),
                _ => search::round(format.encoding(), values, &mut own),
            };
        is_finite.then_some(own)
    }

    fn push_int8(&mut self, row: &[f32]) -> bool {
        let scale = row.iter().fold(0.0, |most, x| x.abs().max(most)) / 127.0;
        self.scales.extend(scale.to_le_bytes());
        self.codes.extend(row.iter().map(|x| steps(*x, scale) as u8));
        true
    }

    fn push_int4(&mut self, group: &[f32]) -> bool {
        let (low, high) =
            group.iter().fold((f32::MAX, f32::MIN), |(a, b), &x| (a.min(x), b.max(x)));
        let stored = f16::from_f32(if high > -low { high } else { low } / -8.0);
        self.scales.extend(stored.to_le_bytes());
        let scale = stored.to_f32();
        self.codes.extend(group.iter().map(|x| (steps(*x, scale).clamp(-8, 7) + 8) as u8));
        scale.is_finite()
    }

    fn into_parts(self, encoding: Encoding) -> QuantizedParts<Vec<u8>> {
        let Rounded { codes, scales, factors } = self;
        let high = (encoding.high_bits() > 0).then(|| bits::high(encoding, &codes));
        let factors = (!factors.is_empty()).then_some(factors);
        QuantizedParts { codes: bits::low(encoding, codes), scales, high, factors }
    }
}

fn steps(x: f32, scale: f32) -> i8 {
    if scale == 0.0 { 0 } else { (x / scale).round_ties_even() as i8 }
}
