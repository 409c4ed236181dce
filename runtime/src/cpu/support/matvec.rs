//! Products of a matrix with a few vectors. The matrix is read once, where it lies, so their speed
//! is that of memory.

use std::ops::Range;
use std::{array, slice};

use super::matrix::sized;
use super::vector::{Vector, vectorised};
use super::{DType, ceil_div, from_bf16, mul_add, prefetch};

/// Up to this many vectors, packing the matrix would cost more than it gains.
pub(super) const FEW: i64 = 4;

/// How many of the matrix's rows are read side by side.
pub(super) const TOGETHER: usize = 4;

/// As many for several vectors, whose sums or factors then fill the registers.
const SHARED: usize = 3;

/// With several vectors, a sum starts afresh after this many terms, which keeps it accurate.
const LONGEST_SUM: usize = 192;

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

/// Calls a function for this many vectors, from two to [`FEW`], and for the type of the rows.
macro_rules! for_few {
    ($count:expr, $rows:expr, $function:ident $arguments:tt) => {
        match ($rows.dtype, $count) {
            (DType::BF16, 2) => $function::<V, u16, 2> $arguments,
            (DType::BF16, 3) => $function::<V, u16, 3> $arguments,
            (DType::BF16, _) => $function::<V, u16, 4> $arguments,
            (_, 2) => $function::<V, f32, 2> $arguments,
            (_, 3) => $function::<V, f32, 3> $arguments,
            _ => $function::<V, f32, 4> $arguments,
        }
    };
}

vectorised! {
    /// Sets `out[row * steps[0] + vector * steps[1]]` to the product of that row with that one of
    /// the dense `vectors`, which are `length` long. There are at most [`FEW`].
    ///
    /// # Safety
    /// The rows must be readable, and `length` long.
    pub(super) unsafe fn dots(rows: Rows, vectors: &[f32], length: usize, out: &mut [f32], steps: [usize; 2]) {
        if vectors.len() > length {
            // SAFETY: the contract is the same.
            return unsafe { for_few!(vectors.len() / length, rows, dots_together(rows, vectors, out, steps)) };
        }
        for (group, count) in spread(&(0..rows.count as i64)) {
            let offsets = group.map(|row| row as isize * rows.pitch);
            // SAFETY: the rows are readable.
            let totals = unsafe {
                match rows.dtype {
                    DType::BF16 => dot::<V, u16>(offsets.map(|at| rows.start.cast::<u16>().offset(at)), vectors),
                    _ => dot::<V, f32>(offsets.map(|at| rows.start.cast::<f32>().offset(at)), vectors),
                }
            };
            for (&row, total) in group[..count].iter().zip(totals) {
                out[row as usize * steps[0]] = total;
            }
        }
    }
}

/// [`dots`] for `N` vectors, which share each load of the matrix.
#[inline(always)]
unsafe fn dots_together<V: Vector, W: Weight, const N: usize>(
    rows: Rows,
    vectors: &[f32],
    out: &mut [f32],
    steps: [usize; 2],
) {
    let (length, gap) = (vectors.len() / N, rows.count.div_ceil(SHARED));
    let whole = length / V::LANES * V::LANES;
    for first in 0..gap {
        let group: [usize; SHARED] = array::from_fn(|at| (first + at * gap).min(rows.count - 1));
        // SAFETY: every element that is read is within a row or a vector.
        unsafe {
            let starts = group.map(|row| rows.start.cast::<W>().offset(row as isize * rows.pitch));
            let mut totals = [[0.0; N]; SHARED];
            for stretch in (0..whole).step_by(LONGEST_SUM * V::LANES) {
                let mut sums = [[V::splat(0.0); N]; SHARED];
                let (mut at, end) = (stretch, whole.min(stretch + LONGEST_SUM * V::LANES));
                while at < end {
                    let mut weights = [V::splat(0.0); SHARED];
                    for (weight, start) in weights.iter_mut().zip(starts) {
                        prefetch::line(start.add(at).cast::<u8>().wrapping_add(AHEAD));
                        *weight = W::load(start.add(at));
                    }
                    for number in 0..N {
                        let factor = V::load(vectors.as_ptr().add(number * length + at));
                        for (sums, weight) in sums.iter_mut().zip(weights) {
                            sums[number] = sums[number].add_product(weight, factor);
                        }
                    }
                    at += V::LANES;
                }
                for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                    *total += sum.sum();
                }
            }
            for ((totals, start), row) in totals.into_iter().zip(starts).zip(group) {
                for (number, mut total) in totals.into_iter().enumerate() {
                    for at in whole..length {
                        total += (*start.add(at)).value() * vectors[number * length + at];
                    }
                    out[row * steps[0] + number * steps[1]] = total;
                }
            }
        }
    }
}

vectorised! {
    /// Sets the dense `out` to the product of two to [`FEW`] dense `vectors` with the matrix.
    ///
    /// # Safety
    /// The rows must be readable, and as long as those of `out`.
    pub(super) unsafe fn weigh_rows(rows: Rows, vectors: &[f32], out: &mut [f32], scratch: &mut Vec<f32>) {
        // SAFETY: the contract is the same.
        unsafe { for_few!(vectors.len() / rows.count, rows, weigh_together(rows, vectors, out, scratch)) }
    }
}

#[inline(always)]
unsafe fn weigh_together<V: Vector, W: Weight, const N: usize>(
    rows: Rows,
    vectors: &[f32],
    out: &mut [f32],
    scratch: &mut Vec<f32>,
) {
    // The sums' rows must not lie whole pages apart, or loads would wait for unrelated stores.
    let width = out.len() / N;
    let pitch = width.next_multiple_of(32) + 16;
    let sums = sized(scratch, N * pitch);
    out.fill(0.0);
    for stretch in (0..rows.count).step_by(LONGEST_SUM) {
        sums.fill(0.0);
        let end = rows.count.min(stretch + LONGEST_SUM);
        let grouped = end - (end - stretch) % SHARED;
        // SAFETY: the rows are the matrix's, and there is room for `N` rows of sums.
        unsafe {
            for row in (stretch..grouped).step_by(SHARED) {
                add_weighted::<V, W, N, SHARED>(rows, row, vectors, sums, width);
            }
            for row in grouped..end {
                add_weighted::<V, W, N, 1>(rows, row, vectors, sums, width);
            }
        }
        for (out, sums) in out.chunks_mut(width).zip(sums.chunks(pitch)) {
            out.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        }
    }
}

/// Adds `R` rows from `first` on to each vector's sums, times its elements for them.
#[inline(always)]
unsafe fn add_weighted<V: Vector, W: Weight, const N: usize, const R: usize>(
    rows: Rows,
    first: usize,
    vectors: &[f32],
    sums: &mut [f32],
    width: usize,
) {
    let (pitch, sums) = (sums.len() / N, sums.as_mut_ptr());
    // SAFETY: whole vectors of a row are read up to its width, and the sums have room for one more.
    unsafe {
        let start = rows.start.cast::<W>().offset(first as isize * rows.pitch);
        let mut factors = [[V::splat(0.0); R]; N];
        for (number, factors) in factors.iter_mut().enumerate() {
            for (row, factor) in factors.iter_mut().enumerate() {
                *factor = V::splat(vectors[number * rows.count + first + row]);
            }
        }
        macro_rules! add {
            ($at:expr, $weights:expr) => {
                for (number, factors) in factors.iter().enumerate() {
                    let place = sums.add(number * pitch + $at);
                    let mut sum = V::load(place);
                    for (&factor, weight) in factors.iter().zip($weights) {
                        sum = sum.add_product(factor, weight);
                    }
                    sum.store(place);
                }
            };
        }
        let (mut weights, mut at) = ([V::splat(0.0); R], 0);
        while at + V::LANES <= width {
            for (row, weight) in weights.iter_mut().enumerate() {
                let own = start.offset(row as isize * rows.pitch).add(at);
                prefetch::line(own.wrapping_offset(R as isize * rows.pitch).cast());
                *weight = W::load(own);
            }
            add!(at, weights);
            at += V::LANES;
        }
        if at < width {
            for (row, weight) in weights.iter_mut().enumerate() {
                let mut rest = [0.0; 16];
                for (col, value) in (at..width).zip(&mut rest) {
                    *value = (*start.offset(row as isize * rows.pitch).add(col)).value();
                }
                *weight = V::load(rest.as_ptr());
            }
            add!(at, weights);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Isa;

    #[test]
    fn a_few_vectors_are_exact_on_every_instruction_set() {
        let integers = |count: usize| Vec::from_iter((0..count).map(|i| (i * i % 11) as f32 - 5.0));
        let shapes = [[1, 1], [7, 19], [401, 64], [5, 3200]];
        for (&isa, [count, length]) in Isa::available().iter().flat_map(|i| shapes.map(|s| (i, s)))
        {
            let matrix = integers(count * length);
            let start = matrix.as_ptr().cast();
            let rows = Rows { start, dtype: DType::F32, count, pitch: length as isize };
            for few in 2..=FEW as usize {
                let (along, down) = (integers(few * length), integers(few * count));
                let (mut dotted, mut weighed) = (down.clone(), along.clone());
                // SAFETY: the rows are those of a live vector.
                unsafe {
                    dots(isa, rows, &along, length, &mut dotted, [1, count]);
                    weigh_rows(isa, rows, &down, &mut weighed, &mut Vec::new());
                }
                let dot = |at: usize| {
                    let term = |k| matrix[at % count * length + k] * along[at / count * length + k];
                    (0..length).map(term).sum::<f32>()
                };
                let weigh = |at: usize| {
                    let term = |k| matrix[k * length + at % length] * down[at / length * count + k];
                    (0..count).map(term).sum::<f32>()
                };
                assert_eq!(dotted, Vec::from_iter((0..few * count).map(dot)), "{isa:?}");
                assert_eq!(weighed, Vec::from_iter((0..few * length).map(weigh)), "{isa:?}");
            }
        }
    }
}
