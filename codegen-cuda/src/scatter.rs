//! Specialises `scatter.cuh`.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{Kernel, Scatter};

use crate::epilogue;
use crate::gpu::Gpu;
use crate::names::{address, given, skeleton};
use crate::piece::{Family, Geometry, Piece, THREADS};

/// The most results that a block owns.
const TILE_ELEMENTS: i64 = 8192;
/// The list of rows found, and each warp's count of them.
const LIST_BYTES: i64 = 4 * 4 * THREADS + 4 * THREADS / 32;

/// Into how many pieces to cut the rows, so that there are blocks enough.
pub fn pieces(outputs: i64, count: i64, gpu: Gpu) -> i64 {
    let tiles = (outputs / TILE_ELEMENTS).max(1);
    1 << (2 * gpu.processors() / tiles).min(count / 256).max(1).ilog2()
}

pub fn piece(kernel: &Kernel, scatter: &Scatter) -> Piece {
    let Scatter { batch, slots, count, index, source } = scatter;
    let covering = |size: i64| (size.max(1) as u64).next_power_of_two() as i64;
    let tile_cols = covering(kernel.cols.at_bounds()).clamp(8, THREADS);
    let tile_slots = covering(slots.at_bounds()).min(TILE_ELEMENTS / tile_cols);
    let mut members = epilogue::write(kernel, [*batch, *slots, kernel.cols, *count, Expr::ONE]);
    members.constants(&[("TILE_SLOTS", tile_slots), ("TILE_COLS", tile_cols)]);
    let slot = address(kernel, index.buffer, index.offset).offset(given("row") * index.strides[0]);
    members.function("i64 index(Index batch, Index row)", slot.load());
    let steps = given("row") * source.strides[0] + given("col") * source.strides[1];
    members.function(
        "auto source(Index batch, Index row, Index col)",
        address(kernel, source.buffer, source.offset).offset(steps),
    );
    members.function("void run(int block)", skeleton("scatter", false));
    let blocks = *batch * slots.div_ceil(tile_slots) * kernel.cols.div_ceil(tile_cols);
    let shared_bytes = 4 * tile_slots * tile_cols + LIST_BYTES;
    members.finish(
        Family::Matmul,
        Geometry { shared_bytes, resident: 4, is_sociable: false, ..Geometry::light(blocks) },
    )
}
