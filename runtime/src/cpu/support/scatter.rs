//! The scatter skeleton. Each task owns a tile of the result and reads every index, so the sums
//! are made in order and need no atomics.

use super::matrix::{sized, with_scratch};
use super::{Body, Call, Matrices, Tile, ceil_div, piece, span};

/// The most sums in a tile.
const TILE: i64 = 1 << 16;

pub struct Scatter<'a> {
    pub batch: i64,
    pub slots: i64,
    pub count: i64,
    pub cols: i64,
    /// One column of i64s.
    pub index: Matrices<'a>,
    pub source: Matrices<'a>,
}

/// # Safety
/// See the [module](super).
pub unsafe fn scatter(call: &Call, scatter: &Scatter, body: Body) {
    let &Scatter { batch, slots, count, cols, ref index, ref source } = scatter;
    if batch <= 0 || slots <= 0 || cols <= 0 {
        return;
    }
    let work = batch * (slots + count) * cols;
    let width = cols.min(TILE);
    let height = (TILE / width).min(ceil_div(slots, call.threads_for(work)));
    let (down, across) = (ceil_div(slots, height), ceil_div(cols, width));
    call.for_each(batch * down * across, work, &|task| {
        let problem = task / (down * across);
        let (rows, cols) =
            (piece(task / across % down, height, slots), piece(task % across, width, cols));
        let indices = index.first::<i64>(call, problem);
        let (source, width) = (source.of(call, problem), span(&cols));
        // SAFETY: both operands have `count` rows, and no other task has the tile's points.
        with_scratch(|[sums, ..]| unsafe {
            let sums = sized(sums, span(&rows) * width);
            sums.fill(0.0);
            for i in 0..count {
                let slot = *indices.offset((i * index.strides[0]) as isize);
                if rows.contains(&slot) {
                    let sums = &mut sums[(slot - rows.start) as usize * width..][..width];
                    source.zip_row(i, cols.start, sums, |sum, value| *sum += value);
                }
            }
            let rows = problem * slots + rows.start..problem * slots + rows.end;
            body(call, &Tile::with_results(rows, cols, sums));
        });
    });
}
