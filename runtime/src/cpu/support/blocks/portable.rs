//! The products in loops that the compiler vectorises for any processor.

use std::array;

use tensorweld_ir::{Encoding, Scales};

use super::super::from_f16;
use super::{CODES, FACTORS, GROUP, Group, HIGH, Matrix, SCALES, Vectors, unit_for};

const HALF: usize = GROUP / 2;

/// A group of a row: `step * scale - minimum`, with a scale for each half.
struct Weights {
    steps: [[i8; HALF]; 2],
    scales: [f32; 2],
    minimum: f32,
}

pub(super) fn round(values: &[[f32; GROUP]], groups: &mut [Group], encoding: Encoding) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    for (values, group) in values.iter().zip(groups) {
        let [unit, inverse] =
            unit_for(values.iter().fold(0, |most, x| most.max(x.abs().to_bits())));
        let (codes, mut sums) =
            (values.map(|x| (x * inverse + ROUNDER).to_bits() as i8), [[0; 2]; 2]);
        for (at, &code) in codes.iter().enumerate() {
            sums[at / HALF][at / 2 % 2] += i16::from(code);
        }
        *group = Group::new(codes, unit, sums, encoding);
    }
}

/// # Safety
/// See [`Vectors::multiply`].
pub(super) unsafe fn multiply(vectors: &Vectors, matrix: &Matrix, rows: &[u32], out: &mut [f32]) {
    let (encoding, all) = (vectors.format.encoding(), vectors.all);
    out.fill(0.0);
    for (place, &row) in rows.iter().enumerate() {
        for at in 0..vectors.groups {
            // SAFETY: the group is in the matrix.
            let Weights { steps, scales, minimum } = unsafe { weights(matrix, encoding, row, at) };
            for vector in 0..vectors.count {
                let group = &all[vector * vectors.groups + at];
                let [first, second] = [0, 1].map(|half| {
                    let pairs = steps[half].iter().zip(&group.codes[half * HALF..]);
                    scales[half]
                        * pairs.map(|(&w, &x)| i32::from(w) * i32::from(x)).sum::<i32>() as f32
                });
                out[vector * rows.len() + place] +=
                    (first + second) * group.unit - minimum * group.total;
            }
        }
    }
}

#[inline(always)]
unsafe fn weights(matrix: &Matrix, encoding: Encoding, row: u32, group: usize) -> Weights {
    let start = |part, offset| matrix.row(part, row).wrapping_add(offset);
    // SAFETY: each part has what its format says for this group.
    unsafe {
        let half = |part, at: usize| from_f16(start(part, 2 * at).cast::<u16>().read_unaligned());
        let word = |at: usize| start(HIGH, 4 * at).cast::<u32>().read_unaligned();
        let mut codes: [[u8; HALF]; 2] = match encoding.bits {
            8 => start(CODES, group * GROUP).cast::<[_; 2]>().read(),
            _ => {
                let bytes = start(CODES, group * HALF).cast::<[u8; HALF]>().read();
                [bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)]
            }
        };
        for (half, codes) in codes.iter_mut().enumerate() {
            let high: [u32; 4] = match encoding.bits {
                5 => array::from_fn(|four| word(group) >> (4 * half + four) & 0x0101_0101),
                6 => array::from_fn(|four| word(2 * group + half) >> (2 * four) & 0x0303_0303),
                _ => break,
            };
            let high = high.map(|fields| (fields << 4).to_le_bytes());
            *codes = array::from_fn(|at| codes[at] | high.as_flattened()[at]);
        }
        let pair = || start(SCALES, 2 * group).cast::<[u8; 2]>().read();
        let (scales, minimum) = match encoding.scales {
            Scales::Signed => {
                (pair().map(|own| f32::from(own as i8) * half(FACTORS, group / 8)), 0.0)
            }
            Scales::WithMinimum => {
                let [scale, minimum] =
                    [0, 1].map(|at| f32::from(pair()[at]) * half(FACTORS, group / 8 * 2 + at));
                ([scale; 2], minimum)
            }
            Scales::Half | Scales::Row => ([half(SCALES, group); 2], 0.0),
        };
        let steps = codes.map(|half| half.map(|code| code.wrapping_sub(encoding.offset) as i8));
        Weights { steps, scales, minimum }
    }
}
