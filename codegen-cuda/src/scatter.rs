//! Specialises `scatter.cuh`.

use tensorweld_ir::kernel::{Kernel, Scatter};

use crate::epilogue;
use crate::piece::{Family, Geometry, Piece, THREADS};

/// The most results that a block owns.
pub const TILE_ELEMENTS: i64 = 8192;
/// The list of rows found, and each warp's count of them.
const LIST_BYTES: i64 = 4 * 4 * THREADS + 4 * THREADS / 32;

pub fn piece(kernel: &Kernel, scatter: &Scatter) -> Piece {
    let Scatter { batch, slots, count, index, source } = scatter;
    let covering = |size: i64| (size.max(1) as u64).next_power_of_two() as i64;
    let tile_cols = covering(kernel.cols.typical()).clamp(8, THREADS);
    let tile_slots = covering(slots.typical()).min(TILE_ELEMENTS / tile_cols);
    let mut out = epilogue::write(kernel, [*batch, *slots, kernel.cols, *count], 1);
    out.constants(&[("TILE_SLOTS", tile_slots), ("TILE_COLS", tile_cols)]);
    let (offset, step) = (out.size(index.offset), out.size(index.strides[0]));
    out.function(
        "i64 index(Index batch, Index row)",
        format!("b{}[{offset} + row * {step}]", index.buffer),
    );
    let [offset, down, across] =
        [source.offset, source.strides[0], source.strides[1]].map(|e| out.size(e));
    let element = format!("b{} + ({offset} + row * {down} + col * {across})", source.buffer);
    out.function("auto source(Index batch, Index row, Index col)", element);
    out.function("void run(int block)", "scatter(*this, block)");
    let blocks = *batch * slots.div_ceil(tile_slots) * kernel.cols.div_ceil(tile_cols);
    let shared_bytes = 4 * tile_slots * tile_cols + LIST_BYTES;
    out.finish(
        Family::Matmul,
        Geometry { shared_bytes, resident: 4, is_sociable: false, ..Geometry::light(blocks) },
    )
}
