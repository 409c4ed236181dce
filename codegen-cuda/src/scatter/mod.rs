//! Chooses a scatter's kernels, and specialises `scatter.cuh`.

mod members;
mod narrow;

use members::{begin, covering, element, finish};
pub use narrow::Narrow;
use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{Kernel, Scalar, Scatter, ScatterShape, Strided};

use crate::gpu::Gpu;
use crate::piece::{Piece, THREADS};
use crate::vectors::choose_lanes;

/// The most results that a block owns.
const TILE_ELEMENTS: i64 = 8192;
/// The list of rows found, and each warp's count of them.
const LIST_BYTES: i64 = 4 * 4 * THREADS + 4 * THREADS / 32;
/// How many sorted rows, or totals of the level below, make a chunk. `CHUNK` in `scatter.cuh`.
const CHUNK: i64 = 64;
/// No thread adds up more than about this many rows or totals of one level.
const LONGEST_WALK: i64 = 256;
/// The microseconds that one of these kernels takes at least.
const LAUNCH: f64 = 4.0;

/// Into how many pieces to cut the rows, so that there are blocks enough.
pub fn splits(ScatterShape { batch, slots, count, cols }: ScatterShape, gpu: Gpu) -> i64 {
    let tiles = ((batch * slots * cols).at_bounds() / TILE_ELEMENTS).max(1);
    1 << (2 * gpu.processors() / tiles).min(count.at_bounds() / 256).max(1).ilog2()
}

/// The microseconds that a scatter would save if its rows were sorted.
fn saving(shape: ScatterShape, gpu: Gpu) -> f64 {
    /// The microseconds in which a block looks through 1,024 indices, or adds eight rows.
    const ROUND: f64 = 0.7;
    if let Some(narrow) = Narrow::new(shape, gpu) {
        return narrow.overhead();
    }
    let ScatterShape { batch, slots, count, cols } = shape;
    let ((tile_slots, tile_cols), splits) = (tile(shape), splits(shape, gpu));
    let tiles = (batch * slots.div_ceil(tile_slots) * cols.div_ceil(tile_cols)).at_bounds() as f64;
    let rows = count.at_bounds() as f64;
    let looking = tiles * rows / 1024.0 / (4 * gpu.processors()) as f64;
    // Tokens and the like are far from uniform, so a tile may get a quarter of the rows.
    let adding = rows / splits as f64 / 4.0 / 8.0;
    ROUND * (looking + adding) + if splits > 1 { LAUNCH } else { 0.0 }
}

/// The floats of scratch space for a scatter of sorted rows, if one sort pays for all its `sharers`.
pub fn scratch_floats(shape: ScatterShape, sharers: &[ScatterShape], gpu: Gpu) -> Option<Expr> {
    /// The microseconds that an index adds to a pass of the sort.
    const EACH: f64 = 12e-6;
    let ScatterShape { batch, slots, count, cols } = shape;
    // There is a pass for each byte, and finding each slot's rows takes about as long as another.
    let passes = f64::from(slots.upper_bound().max(1).ilog2() / 8 + 2);
    let sorting = passes * (2.0 * LAUNCH + EACH * count.at_bounds() as f64);
    let pays = sharers.iter().map(|&own| saving(own, gpu)).sum::<f64>() > sorting;
    let fits = count.upper_bound().max(slots.upper_bound()) < 1 << 30;
    let chunks = (1..=levels(count)).fold(Expr::ZERO, |all, level| all + count / CHUNK.pow(level));
    (fits && gpu.tuning.constant("sorted_scatter", pays.into()) == 1)
        .then(|| batch * chunks * cols.div_ceil(8) * 8)
}

/// How many levels of chunks there are above the rows.
fn levels(count: Expr) -> u32 {
    (0..).find(|&level| count.at_bounds() / CHUNK.pow(level) <= LONGEST_WALK).unwrap_or(0)
}

/// The slots and columns that a block owns, if the rows are not sorted.
fn tile(shape: ScatterShape) -> (i64, i64) {
    let cols = covering(shape.cols.at_bounds()).clamp(8, THREADS);
    (covering(shape.slots.at_bounds()).min(TILE_ELEMENTS / cols), cols)
}

pub fn pieces(kernel: &Kernel, scatter: &Scatter, gpu: Gpu) -> Vec<Piece> {
    // A piece has fields for the immediates that its body names.
    let immediates = scatter.source.iter().filter(|own| matches!(own.op, Scalar::Immediate(_)));
    let body = kernel.body.iter().chain(immediates).cloned().collect();
    let kernel = &Kernel { body, ..kernel.clone() };
    // The pieces of a scatter that was too long to be narrow have been given no scratch space.
    let narrow = Narrow::new(scatter.shape, gpu)
        .filter(|own| scatter.scratch.is_some() || own.scratch_words() == Expr::ZERO);
    match &scatter.starts {
        Some(starts) => by_segments(kernel, scatter, starts, gpu),
        None if let Some(narrow) = narrow => narrow.pieces(kernel, scatter),
        None => vec![by_tiles(kernel, scatter)],
    }
}

fn by_tiles(kernel: &Kernel, scatter: &Scatter) -> Piece {
    let ScatterShape { batch, slots, cols, .. } = scatter.shape;
    let (tile_slots, tile_cols) = tile(scatter.shape);
    let mut members = begin(kernel, scatter, 1);
    members.constants(&[("TILE_SLOTS", tile_slots), ("TILE_COLS", tile_cols)]);
    let blocks = batch * slots.div_ceil(tile_slots) * cols.div_ceil(tile_cols);
    finish(members, "scatter", blocks, 4 * tile_slots * tile_cols + LIST_BYTES)
}

fn by_segments(kernel: &Kernel, scatter: &Scatter, starts: &Strided, gpu: Gpu) -> Vec<Piece> {
    let ScatterShape { batch, slots, count, cols } = scatter.shape;
    let (lanes, levels) = (choose_lanes(kernel, 4), levels(count));
    let groups = cols.div_ceil(lanes);
    let team = covering(groups.at_bounds()).min(gpu.tuning.constant("segment_team", 16));
    let piece = |level: u32, function: &str, lines: Expr| {
        let mut members = begin(kernel, scatter, lanes);
        members.constants(&[
            ("TEAM", team),
            ("LEVEL", level.into()),
            ("IN_FLIGHT", gpu.tuning.constant("segment_rows", 16 / lanes)),
        ]);
        members.function("int start(Index batch, Index row)", element(kernel, starts));
        let blocks = (batch * lines).div_ceil(THREADS / team) * groups.div_ceil(team);
        finish(members, function, blocks, 0)
    };
    let chunks = (1..=levels).map(|level| Piece {
        name: "scatter_chunks".into(),
        ..piece(level, "total_chunks", count / CHUNK.pow(level))
    });
    chunks.chain([piece(levels, "total_segments", slots)]).collect()
}
