//! The matmul skeleton: each tile is multiplied and then, while it is in cache, given to the body.

use super::matrix::{multiply, sized, with_scratch};
use super::{Body, Call, Matrices, Tile, ceil_div, piece, span};

/// The largest side of a tile, and the smallest that is worth halving.
const TILE: i64 = 256;
const SMALL_TILE: i64 = 32;

/// How much of the inner axis is multiplied at once. It bounds the space for converted operands.
const DEPTH: i64 = 1024;

pub struct Matmul<'a> {
    pub batch: i64,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub splits: i64,
    pub a: Matrices<'a>,
    pub b: Matrices<'a>,
}

/// # Safety
/// See the [module](super).
pub unsafe fn matmul(call: &Call, product: &Matmul, body: Body) {
    let &Matmul { batch, m, n, k, splits, ref a, ref b } = product;
    if batch <= 0 || m <= 0 || n <= 0 {
        return;
    }
    let (problems, work) = (splits * batch, (batch * m * n).saturating_mul(k / 2 + 1));
    let (height, width) = tile_shape(m, n, ceil_div(call.threads_for(work), problems));
    let (down, across) = (ceil_div(m, height), ceil_div(n, width));
    call.for_each(problems * down * across, work, &|task| {
        let problem = task / (down * across);
        let (rows, cols) = (piece(task / across % down, height, m), piece(task % across, width, n));
        let inner = piece(problem / batch, ceil_div(k, splits), k);
        let (a, b) = (a.of(call, problem % batch), b.of(call, problem % batch));
        // SAFETY: the blocks are within the operands, and no other task has the tile's points.
        with_scratch(|[sums, left, right, ..]| unsafe {
            let sums = sized(sums, span(&rows) * span(&cols));
            if inner.is_empty() {
                sums.fill(0.0);
            }
            for start in inner.clone().step_by(DEPTH as usize) {
                let part = start..inner.end.min(start + DEPTH);
                let (a, b) =
                    (a.block(rows.clone(), part.clone(), left), b.block(part, cols.clone(), right));
                multiply(a, b, sums, start != inner.start);
            }
            let rows = problem * m + rows.start..problem * m + rows.end;
            body(call, &Tile::with_results(rows, cols.clone(), sums, span(&cols)));
        });
    });
}

/// Tiles as large as will keep `threads` evenly busy, since each packs its own operands.
fn tile_shape(m: i64, n: i64, threads: i64) -> (i64, i64) {
    let (mut down, mut across) = (ceil_div(m, TILE), ceil_div(n, TILE));
    let is_even = |tiles: i64| tiles % threads == 0 || tiles >= 4 * threads;
    while !is_even(down * across) && (m / down).max(n / across) > SMALL_TILE {
        *(if m / down >= n / across { &mut down } else { &mut across }) += 1;
    }
    let side = |length, pieces| ceil_div(ceil_div(length, pieces), 16) * 16;
    (side(m, down), side(n, across))
}
