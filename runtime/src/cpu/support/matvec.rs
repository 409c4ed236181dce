//! Products of a matrix with a few vectors. The matrix is read once, where it lies, so their speed
//! is that of memory.

use std::{array, slice};

use super::vector::{Vector, vectorised};
use super::{DType, from_bf16, mul_add};

/// Up to this many vectors, packing the matrix would cost more than it gains.
pub(super) const FEW: i64 = 4;

/// How many of the matrix's rows are read side by side.
const TOGETHER: usize = 4;

/// Rows of f32 or bf16 whose elements are adjacent.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub start: *const u8,
    pub dtype: DType,
    pub count: usize,
    pub pitch: isize,
}

pub(super) trait Weight: Copy {
    fn value(self) -> f32;
    unsafe fn load<V: Vector>(from: *const Self) -> V;
}

impl Weight for f32 {
    #[inline(always)]
    fn value(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const f32) -> V {
        // SAFETY: the contract is that of `Vector`.
        unsafe { V::load(from) }
    }
}

impl Weight for u16 {
    #[inline(always)]
    fn value(self) -> f32 {
        from_bf16(self)
    }

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const u16) -> V {
        // SAFETY: the contract is that of `Vector`.
        unsafe { V::load_bf16(from) }
    }
}

impl Weight for i8 {
    #[inline(always)]
    fn value(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const i8) -> V {
        // SAFETY: the contract is that of `Vector`.
        unsafe { V::load_i8(from) }
    }
}

vectorised! {
    /// Sets `out[row * steps[0] + vector * steps[1]]` to the product of that row with that one of
    /// the dense `vectors`, which are `length` long.
    ///
    /// # Safety
    /// The rows must be readable, and `length` long.
    pub(super) unsafe fn dots(rows: Rows, vectors: &[f32], length: usize, out: &mut [f32], steps: [usize; 2]) {
        for first in (0..rows.count).step_by(TOGETHER) {
            for (number, vector) in vectors.chunks(length).enumerate() {
                // SAFETY: the rows are readable.
                let totals = unsafe {
                    match rows.dtype {
                        DType::BF16 => dot::<V, u16>(rows, first, vector),
                        _ => dot::<V, f32>(rows, first, vector),
                    }
                };
                for (row, total) in (first..rows.count).zip(totals) {
                    out[row * steps[0] + number * steps[1]] = total;
                }
            }
        }
    }
}

vectorised! {
    /// Adds to `out` each of the matrix's rows, which are as long as it, times its weight.
    ///
    /// # Safety
    /// There must be a readable row for each weight.
    pub(super) unsafe fn add_rows(start: *const f32, pitch: isize, weights: &[f32], out: &mut [f32]) {
        let length = out.len();
        // SAFETY: the row is readable.
        let row = |number: usize| unsafe { slice::from_raw_parts(start.offset(number as isize * pitch), length) };
        let (groups, rest) = weights.as_chunks::<TOGETHER>();
        for (group, weights) in groups.iter().enumerate() {
            let rows: [&[f32]; TOGETHER] = array::from_fn(|at| row(group * TOGETHER + at));
            for (col, sum) in out.iter_mut().enumerate() {
                *sum = (0..TOGETHER).fold(*sum, |sum, at| mul_add::<FMA>(weights[at], rows[at][col], sum));
            }
        }
        for (number, &weight) in (groups.len() * TOGETHER..).zip(rest) {
            for (sum, &value) in out.iter_mut().zip(row(number)) {
                *sum = mul_add::<FMA>(weight, value, *sum);
            }
        }
    }
}

/// Past the last row, that row is used again.
#[inline(always)]
unsafe fn dot<V: Vector, W: Weight>(rows: Rows, first: usize, vector: &[f32]) -> [f32; TOGETHER] {
    let start = |row: usize| {
        rows.start.cast::<W>().wrapping_offset(row.min(rows.count - 1) as isize * rows.pitch)
    };
    let starts: [*const W; TOGETHER] = array::from_fn(|row| start(first + row));
    let whole = vector.len() / (2 * V::LANES) * (2 * V::LANES);
    // SAFETY: every element that is read is below the vector's length.
    unsafe {
        let mut sums = [[V::splat(0.0); 2]; TOGETHER];
        for at in (0..whole).step_by(2 * V::LANES) {
            let low = V::load(vector.as_ptr().add(at));
            let high = V::load(vector.as_ptr().add(at + V::LANES));
            for (sums, row) in sums.iter_mut().zip(starts) {
                sums[0] = sums[0].add_product(W::load(row.add(at)), low);
                sums[1] = sums[1].add_product(W::load(row.add(at + V::LANES)), high);
            }
        }
        let mut totals = [0.0; TOGETHER];
        for ((total, [low, high]), row) in totals.iter_mut().zip(sums).zip(starts) {
            *total = low.add(high).sum();
            for (at, factor) in vector.iter().enumerate().skip(whole) {
                *total += (*row.add(at)).value() * factor;
            }
        }
        totals
    }
}
