//! The matmul skeleton: each tile is multiplied and then, while it is in cache, given to the body.

use std::ops::Range;

use super::gemm::{PANEL, Panels, ROWS, Strips, multiply_panels};
use super::matrix::{Stored, sized, with_scratch};
use super::matvec::{FEW, dots};
use super::{Body, Call, Matrices, Tile, ceil_div, piece, span};

/// The most rows and columns of a tile, and how much of the inner axis is multiplied at once. A
/// packed block of the right operand then takes half of a small second-level cache.
const HEIGHT: i64 = 512;
const WIDTH: i64 = 192;
const DEPTH: i64 = 256;

/// A right operand that is read where it lies is walked in this many streams.
const STREAMS: i64 = 32;

/// How many rows of a tile are finished, and given to the body, at a time.
const STRIP: i64 = 8 * ROWS as i64;

pub struct Matmul<'a> {
    pub batch: i64,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub splits: i64,
    pub a: Matrices<'a>,
    pub b: Matrices<'a>,
}

/// One tile of one problem.
struct Task<'a> {
    call: &'a Call<'a>,
    body: Body,
    a: Stored,
    b: Stored,
    /// The kernel's row for the problem's first.
    first_row: i64,
    rows: Range<i64>,
    cols: Range<i64>,
    inner: Range<i64>,
}

/// # Safety
/// See the [module](super).
pub unsafe fn matmul(call: &Call, product: &Matmul, body: Body) {
    let &Matmul { batch, m, n, k, splits, ref a, ref b } = product;
    if batch <= 0 || m <= 0 || n <= 0 {
        return;
    }
    // With few rows, the time goes on reading the other operand.
    let (problems, work) =
        (splits * batch, (batch * m.max(8) * n.max(8)).saturating_mul(k / 2 + 1));
    let (height, width) = tile_shape(m, n, ceil_div(call.threads_for(work), problems));
    let (down, across) = (ceil_div(m, height), ceil_div(n, width));
    call.for_each(problems * down * across, work, &|number| {
        let problem = number / (down * across);
        let task = Task {
            call,
            body,
            a: a.of(call, problem % batch),
            b: b.of(call, problem % batch),
            first_row: problem * m,
            rows: piece(number / across % down, height, m),
            cols: piece(number % across, width, n),
            inner: piece(problem / batch, ceil_div(k, splits), k),
        };
        // SAFETY: the tile is within the operands, and no other task has its points.
        unsafe { task.run(m, n) };
    });
}

impl Task<'_> {
    /// The method depends on the whole problem's size and not the tile's, which threads change.
    unsafe fn run(&self, m: i64, n: i64) {
        let Task { call, a, b, ref rows, ref cols, ref inner, .. } = *self;
        let (width, length) = (span(cols), span(inner));
        // SAFETY: every block is within the tile's part of its operand.
        with_scratch(|[sums, left, right, strips, panels, ..]| unsafe {
            let sums = sized(sums, span(rows) * width);
            if length == 0 {
                sums.fill(0.0);
            } else if let Some(matrix) = b.transposed().rows(cols, inner).filter(|_| m <= FEW) {
                dots(call.isa, matrix, a.copy(rows, inner, left), length, sums, [1, width]);
            } else if let Some(matrix) = a.rows(rows, inner).filter(|_| n <= FEW) {
                let vectors = b.transposed().copy(cols, inner, right);
                dots(call.isa, matrix, vectors, length, sums, [width, 1]);
            } else {
                return self.run_blocked(m <= ROWS as i64, sums, [left, right, strips, panels]);
            }
            self.finish(rows.clone(), sums);
        });
    }

    unsafe fn run_blocked(
        &self,
        is_flat: bool,
        sums: &mut [f32],
        [left, right, packed_left, packed_right]: [&mut Vec<f32>; 4],
    ) {
        let Task { call, a, b, ref rows, ref cols, ref inner, .. } = *self;
        let length = span(inner) as i64;
        let depth =
            if is_flat { STREAMS } else { ceil_div(length, ceil_div(length, DEPTH) * 8) * 8 };
        for start in inner.clone().step_by(depth as usize) {
            let part = start..inner.end.min(start + depth);
            // SAFETY: every block is within its operand, and is used before its scratch is reused.
            unsafe {
                let block = b.block(part.clone(), cols.clone(), right);
                let in_place = Panels::in_place(block).filter(|_| is_flat);
                let panels =
                    in_place.unwrap_or_else(|| Panels::pack(call.isa, block, packed_right));
                let strips = sums.chunks_mut(STRIP as usize * span(cols));
                for (first, sums) in rows.clone().step_by(STRIP as usize).zip(strips) {
                    let strip = first..rows.end.min(first + STRIP);
                    let block = Strips::of(a.block(strip.clone(), part.clone(), left), packed_left);
                    let next =
                        &mut a.prefetch(&(strip.end..rows.end.min(strip.end + STRIP)), &part);
                    multiply_panels(call.isa, block, panels, sums, start != inner.start, next);
                    if part.end == inner.end {
                        self.finish(strip, sums);
                    }
                }
            }
        }
    }

    unsafe fn finish(&self, rows: Range<i64>, sums: &[f32]) {
        let rows = self.first_row + rows.start..self.first_row + rows.end;
        // SAFETY: the points are this task's.
        unsafe { (self.body)(self.call, &Tile::with_results(rows, self.cols.clone(), sums)) }
    }
}

/// Tiles as large as will keep `threads` evenly busy. Cutting between rows comes last, since each
/// part then packs the same columns.
fn tile_shape(m: i64, n: i64, threads: i64) -> (i64, i64) {
    let side = |length, pieces, unit: usize| ceil_div(length, pieces * unit as i64) * unit as i64;
    let widest = if m <= FEW { 8 * WIDTH } else { WIDTH };
    let (mut down, mut across) = (ceil_div(m, HEIGHT), ceil_div(n, widest));
    loop {
        let (height, width) = (side(m, down, ROWS), side(n, across, PANEL));
        let tiles = ceil_div(m, height) * ceil_div(n, width);
        let (is_short, is_narrow) = (height <= STRIP / 2, width <= PANEL as i64);
        if tiles % threads == 0 || tiles >= 4 * threads || is_short && is_narrow {
            return (height, width);
        }
        *(if is_short || !is_narrow && 2 * width > height { &mut across } else { &mut down }) += 1;
    }
}
