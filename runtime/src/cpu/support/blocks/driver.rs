//! What a matmul and a matvec kernel do with such a matrix.

use std::slice;

use tensorweld_ir::{DType, Quantization};

use super::super::matrix::with_scratch;
use super::super::matvec::Rows;
use super::super::reduce::Spare;
use super::super::{Body, Call, Groups, Matmul, Tile, ceil_div, piece, span};
use super::{Matrix, Rounded};

/// The most vectors in a tile, which then stay in the second-level cache.
const HEIGHT: i64 = 132;

/// A tile's columns are a multiple of the first, and at most the second.
const WIDTHS: [i64; 2] = [16, 256];

/// A matmul's right operand, which has a row for each column of the results.
pub struct Blocks<'a> {
    pub format: Quantization,
    /// The binding of each of its parts.
    pub parts: &'a [usize],
    /// The row of those that each of its own is.
    pub row: &'a (dyn Fn(i64) -> i64 + Sync),
}

impl Blocks<'_> {
    /// Rounds all of the left operand once, and then deals out tiles. The inner axis is never split:
    /// the first partial sum is the whole.
    ///
    /// # Safety
    /// See the [module](super::super).
    pub(in super::super) unsafe fn matmul(&self, call: &Call, product: &Matmul, body: Body) {
        let &Matmul { batch, m, n, k, splits, ref a, groups, .. } = product;
        let owner = |problem: i64| match groups {
            Some(Groups::Rows { owners, matrices }) => {
                // SAFETY: the table has an entry for each problem.
                let owner = unsafe { *call.buffer::<i64>(owners.buffer).add(problem as usize) };
                Some(owner.max(0)).filter(|&owner| owner < matrices)
            }
            _ => (problem < batch).then_some(problem),
        };
        let vectors = Rounded::new(call.isa, self.format, (batch * m) as usize, k as usize);
        let (work, share) =
            (batch * m * k / 2, ceil_div(batch * m, call.threads_for(batch * m * k / 2)));
        call.for_each(ceil_div(batch * m, share), work, &|task| {
            with_scratch(|[row, ..]| {
                for vector in piece(task, share, batch * m).filter(|own| owner(own / m).is_some()) {
                    let (left, own) = (a.of(call, vector / m), vector % m..vector % m + 1);
                    // SAFETY: the row is the operand's, and no other task has this vector.
                    unsafe {
                        let values = match left.rows(&own, &(0..k)) {
                            Some(Rows { start, dtype: DType::F32, .. }) => {
                                slice::from_raw_parts(start.cast(), k as usize)
                            }
                            _ => left.copy(&own, &(0..k), row),
                        };
                        vectors.set(vector as usize, values);
                    }
                }
            })
        });

        let work = (batch * m.max(4) * n).saturating_mul(k / 2);
        let height = ceil_div(m, ceil_div(m, HEIGHT));
        let (down, [unit, widest]) = (ceil_div(m, height), WIDTHS);
        let across = ceil_div(4 * call.threads_for(work), batch * down).max(ceil_div(n, widest));
        let width = ceil_div(ceil_div(n, across), unit) * unit;
        let across = ceil_div(n, width);
        let matrix = Matrix::new(
            self.format,
            self.parts.iter().map(|&part| call.buffer::<u8>(part).cast_const()),
            k as usize,
        );
        call.for_each(splits * batch * down * across, work, &|task| {
            let problem = task / (down * across);
            let (rows, cols) =
                (piece(task / across % down, height, m), piece(task % across, width, n));
            let (rows, mut sums) = (
                problem * m + rows.start..problem * m + rows.end,
                Spare::new(span(&rows) * span(&cols)),
            );
            let mut done = 0;
            if let Some(owner) = owner(problem) {
                let mut lines = [0; WIDTHS[1] as usize];
                for (line, col) in lines.iter_mut().zip(cols.clone()) {
                    *line = (self.row)(owner * n + col) as u32;
                }
                // Routing pads each expert's rows with zeros.
                let own = vectors.without_last_zeros(rows.start as usize..rows.end as usize);
                // SAFETY: the lines are the matrix's, and all the vectors have been set.
                unsafe { own.multiply(&matrix, &lines[..span(&cols)], &mut sums) };
                done = own.count * span(&cols);
            }
            sums[done..].fill(0.0);
            // SAFETY: the points are this task's.
            unsafe { body(call, &Tile::with_results(rows, cols, &sums)) }
        });
    }
}

/// Deals out the rows of a matvec, which has this many `matrices`. Each tile rounds the vector anew
/// and starts its streams cold, so a small kernel has only one for each thread.
///
/// # Safety
/// See the [module](super::super).
pub unsafe fn matvec_of_blocks(call: &Call, rows: i64, cols: i64, matrices: i64, body: Body) {
    const WORK_PER_TILE: i64 = 1 << 19;
    let work = (rows * cols).saturating_mul(matrices);
    let threads = call.threads_for(work);
    let tiles = threads * (work / threads / WORK_PER_TILE).clamp(1, 4);
    let height = ceil_div(ceil_div(rows, tiles), 8).max(1) * 8;
    call.for_each(ceil_div(rows, height), work, &|tile| {
        // SAFETY: the tile is within the iteration space, and no other task has its rows.
        unsafe { body(call, &Tile::new(piece(tile, height, rows), 0..cols, 0)) }
    });
}

/// A number for each row of a matvec's tile: first the matrix's row that it reads, and then its product.
pub struct PerRow {
    first: i64,
    values: Spare,
}

impl PerRow {
    pub fn new(tile: &Tile) -> PerRow {
        PerRow { first: tile.rows.start, values: Spare::new(span(&tile.rows)) }
    }

    #[inline(always)]
    pub fn set(&mut self, row: i64, line: i64) {
        self.values[(row - self.first) as usize] = f32::from_bits(line as u32);
    }

    #[inline(always)]
    pub fn product(&self, row: i64) -> f32 {
        self.values[(row - self.first) as usize]
    }
}

impl Rounded {
    /// The products of the one vector with these `lines` of a matrix, whose `parts` are bindings.
    ///
    /// # Safety
    /// The matrix must have this format, those lines, and as many columns as the vector.
    pub unsafe fn times(&self, call: &Call, parts: &[usize], lines: PerRow) -> PerRow {
        let starts = parts.iter().map(|&part| call.buffer::<u8>(part).cast_const());
        let matrix = Matrix::new(self.format, starts, self.groups * super::GROUP);
        let mut values = Spare::new(lines.values.len());
        // SAFETY: any f32 is a valid u32, and the contract is the same.
        unsafe { self.vectors(0..1).multiply(&matrix, lines.values.align_to().1, &mut values) };
        PerRow { first: lines.first, values }
    }
}
