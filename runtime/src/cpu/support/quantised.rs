//! Products of a few vectors with a quantised matrix, whose codes are read as they are.

use std::array;
use std::ops::Range;

use super::matvec::TOGETHER;
use super::{Call, Factor, Matrices, span, spread};

/// With more vectors than this it pays to widen the matrix, once for all of them.
pub(super) const MOST_VECTORS: usize = 8;

/// Each of the matrix's rows is a problem of its `codes` and of its `scales`.
pub enum Quantised<'a> {
    Int8 { codes: Matrices<'a>, scales: Matrices<'a> },
    Int4 { codes: Matrices<'a>, scales: Matrices<'a> },
}

impl Quantised<'_> {
    /// Gives `out` a dense row for each of the dense `vectors`: its products with these `rows`.
    ///
    /// # Safety
    /// The rows must be the matrix's, and `length` long.
    pub(super) unsafe fn dots(
        &self,
        call: &Call,
        rows: &Range<i64>,
        vectors: &[f32],
        length: usize,
        out: &mut [f32],
    ) {
        let factors = vectors.chunks(length).map(|vector| {
            let mut factor = Factor::new(call, length as i64);
            factor.keep(0, vector);
            factor
        });
        match self {
            Quantised::Int8 { codes, scales } => each(rows, factors, out, |factor, group| {
                // SAFETY: the rows are the matrix's, and as long as the factor.
                unsafe {
                    let sums = factor.dot_i8(group.map(|row| codes.first(call, row)));
                    array::from_fn(|at| sums[at] * *scales.first::<f32>(call, group[at]))
                }
            }),
            Quantised::Int4 { codes, scales } => {
                each(rows, factors.map(|factor| factor.for_int4()), out, |factor, group| {
                    let scales = group.map(|row| scales.first(call, row));
                    // SAFETY: as above.
                    unsafe { factor.dot_int4(group.map(|row| codes.first(call, row)), scales) }
                })
            }
        }
    }
}

/// A group of rows meets every factor while it is in cache.
fn each<F>(
    rows: &Range<i64>,
    mut factors: impl Iterator<Item = F>,
    out: &mut [f32],
    dot: impl Fn(&F, [i64; TOGETHER]) -> [f32; TOGETHER],
) {
    let factors: [Option<F>; MOST_VECTORS] = array::from_fn(|_| factors.next());
    for (group, count) in spread(rows) {
        for (factor, out) in factors.iter().flatten().zip(out.chunks_mut(span(rows))) {
            for (row, sum) in group[..count].iter().zip(dot(factor, group)) {
                out[(row - rows.start) as usize] = sum;
            }
        }
    }
}
