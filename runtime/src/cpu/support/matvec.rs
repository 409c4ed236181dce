//! Products of a matrix with a few vectors. The matrix is read once, where it lies, so their speed
//! is that of memory.

use std::ops::Range;
use std::{array, slice};

use super::vector::{Vector, vectorised};
use super::{DType, ceil_div, from_bf16, mul_add, prefetch};

/// Up to this many vectors, packing the matrix would cost more than it gains.
pub(super) const FEW: i64 = 4;

/// How many of the matrix's rows are read side by side.
pub(super) const TOGETHER: usize = 4;

/// How many bytes ahead of its use a matrix is fetched.
pub(super) const AHEAD: usize = 1024;

/// The rows in groups, each with how many of it are real: the rest repeat the last row. Those of a
/// group lie far apart, since a core reads several streams of memory faster than it does one.
#[inline(always)]
pub(super) fn spread(rows: &Range<i64>) -> impl Iterator<Item = ([i64; TOGETHER], usize)> {
    let (end, gap) = (rows.end, ceil_div(rows.end - rows.start, TOGETHER as i64));
    (rows.start..rows.start + gap).map(move |first| {
        let group = array::from_fn(|place| first + place as i64 * gap);
        (group.map(|row| row.min(end - 1)), group.iter().filter(|&&row| row < end).count())
    })
}

/// The starts of a group of rows, as the products take them.
#[inline(always)]
pub fn together<T>(a: *mut T, b: *mut T, c: *mut T, d: *mut T) -> [*const T; TOGETHER] {
    [a, b, c, d]
}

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
        for (group, count) in spread(&(0..rows.count as i64)) {
            let offsets = group.map(|row| row as isize * rows.pitch);
            for (number, vector) in vectors.chunks(length).enumerate() {
                // SAFETY: the rows are readable.
                let totals = unsafe {
                    match rows.dtype {
                        DType::BF16 => dot::<V, u16>(offsets.map(|at| rows.start.cast::<u16>().offset(at)), vector),
                        _ => dot::<V, f32>(offsets.map(|at| rows.start.cast::<f32>().offset(at)), vector),
                    }
                };
                for (&row, total) in group[..count].iter().zip(totals) {
                    out[row as usize * steps[0] + number * steps[1]] = total;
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

/// The product of each row with the vector.
///
/// # Safety
/// The rows must be as long as the vector, and the processor must have `V`'s instructions.
#[inline(always)]
pub(super) unsafe fn dot<V: Vector, W: Weight>(
    rows: [*const W; TOGETHER],
    vector: &[f32],
) -> [f32; TOGETHER] {
    /// Whole cache lines of any kind of weight.
    const STEP: usize = prefetch::LINE;
    /// Sums start afresh after this many elements, which keeps long rows accurate.
    const STRETCH: usize = 8 * STEP;
    let (whole, mut at) = (vector.len() / STEP * STEP, 0);
    // SAFETY: every element that is read is below the vector's length.
    unsafe {
        let mut totals = [V::splat(0.0); TOGETHER];
        while at < whole {
            let (mut sums, end) = ([[V::splat(0.0); TOGETHER]; 2], whole.min(at + STRETCH));
            while at < end {
                for row in rows {
                    for line in 0..size_of::<W>() {
                        prefetch::line(row.add(at).cast::<u8>().wrapping_add(AHEAD + line * STEP));
                    }
                }
                for _ in 0..STEP / (2 * V::LANES) {
                    for sums in &mut sums {
                        add_products(sums, rows, vector, at);
                        at += V::LANES;
                    }
                }
            }
            for (place, total) in totals.iter_mut().enumerate() {
                *total = total.add(sums[0][place].add(sums[1][place]));
            }
        }
        while at + V::LANES <= vector.len() {
            add_products(&mut totals, rows, vector, at);
            at += V::LANES;
        }
        let mut results = [0.0; TOGETHER];
        for ((result, total), row) in results.iter_mut().zip(totals).zip(rows) {
            *result = total.sum();
            for (at, factor) in vector.iter().enumerate().skip(at) {
                *result += (*row.add(at)).value() * factor;
            }
        }
        results
    }
}

#[inline(always)]
unsafe fn add_products<V: Vector, W: Weight>(
    sums: &mut [V; TOGETHER],
    rows: [*const W; TOGETHER],
    vector: &[f32],
    at: usize,
) {
    // SAFETY: a whole `V` from `at` is within the rows and the vector.
    unsafe {
        let factor = V::load(vector.as_ptr().add(at));
        for (sum, row) in sums.iter_mut().zip(rows) {
            *sum = sum.add_product(W::load(row.add(at)), factor);
        }
    }
}
