//! Specialises `short_product.cuh`, for a product with few rows in a loop's body, such as a
//! recurrent layer's step. Its tiles are small enough for every multiprocessor to have one.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{Kernel, Matmul, Product};
use tensorweld_ir::loops::{Block, Statement};
use tensorweld_ir::target::Candidate;

use crate::epilogue;
use crate::gpu::Gpu;
use crate::names::{address, by_number, skeleton};
use crate::operand::{Operand, has_invariant_rights};
use crate::piece::{Family, Geometry, Piece};
use crate::print::stored_type;
use crate::table::precision;
use crate::tile::count_of;
use crate::tile_time::{CLOCK, LAUNCH};
use crate::tiling::{shares, suffix, suits_tensor_cores};

const WARPS: i64 = 8;
const CHUNK_BYTES: i64 = 64;
const MOST_ROWS: i64 = 256;
/// A block that loads more than this is better off with the larger tiles of the other kernels.
const MOST_BYTES: i64 = 256 << 10;
/// The bytes that a multiprocessor gets from L2 in a cycle, and the cycles that a block takes besides.
const L2_RATE: f64 = 45.0;
const LATENCY: f64 = 1200.0;
/// The cycles that partial sums add: their trip through memory, and the launch that is then needed.
const JOINING: f64 = 2.0 * LAUNCH;
/// How many registers of operands a thread has on their way at once. With fewer, two blocks fit on a
/// multiprocessor, and launches that start early then deal a turn's blocks out unevenly.
const LOADED_REGISTERS: i64 = 128;

#[derive(Clone, Copy)]
pub struct Tile {
    m: i64,
    n: i64,
}

const TILES: [Tile; 4] =
    [Tile { m: 16, n: 16 }, Tile { m: 16, n: 32 }, Tile { m: 32, n: 16 }, Tile { m: 32, n: 32 }];

/// The best tile for `count` such products of one left operand and its cycles, if there is one.
fn best(product: &Product, count: i64, gpu: Gpu) -> Option<(Tile, f64)> {
    let [batch, m, n, k] =
        [product.batch, product.m, product.n, product.k].map(|size| size.at_bounds().max(1));
    let (size, sizes) = (product.dtype.size() as i64, [batch, m, n * count, k]);
    let measured =
        gpu.measured(|known| (known.key.sizes, known.key.precision) == (sizes, precision(product)));
    // In 16 bits, sm_90a's tiled kernel measures faster.
    let is_short = gpu.repeats
        && (size == 4 || !gpu.is_hopper())
        && suits_tensor_cores(product)
        && m <= MOST_ROWS
        && product.k.is_multiple_of(16 / size)
        && product.n.is_multiple_of(4)
        && (measured.is_none() && gpu.tuning.tile.is_none())
        && gpu.tuning.constant("short", 1) == 1;
    let timed = |tile: Tile| {
        let cols = Some(tile.n / shares(count)).filter(|&cols| cols >= 8)?;
        let blocks = batch * product.splits * count_of(m, tile.m) * count_of(n, cols);
        let bytes = (tile.m + tile.n) * count_of(k, product.splits) * size;
        (blocks <= gpu.processors() && bytes <= MOST_BYTES)
            .then_some((tile, LATENCY + bytes as f64 / L2_RATE))
    };
    TILES.into_iter().filter(|_| is_short).filter_map(timed).min_by(|a, b| a.1.total_cmp(&b.1))
}

/// Whether one kernel can do this many products of one left operand.
pub fn has_room_for(each: &Product, count: i64, gpu: Gpu) -> bool {
    best(each, count, gpu).is_some()
}

/// The ways to split k, if the product is short.
pub fn splits(product: &Product, gpu: Gpu) -> Vec<Candidate> {
    let candidate = |splits: i64| {
        let (_, cycles) = best(&Product { splits, ..*product }, 1, gpu)?;
        let joining = if splits > 1 { JOINING } else { 0.0 };
        Some(Candidate { parts: splits.into(), time: (cycles + joining) / CLOCK })
    };
    let allowed = |splits: &i64| gpu.tuning.splits.is_none_or(|forced| forced == *splits);
    [1, 2, 4, 8].into_iter().filter(allowed).filter_map(candidate).collect()
}

/// The product's tile, if this kernel is the one for it.
pub fn tile(kernel: &Kernel, matmul: &Matmul, gpu: Gpu) -> Option<Tile> {
    let fits =
        matmul.is_plain() && Operand::pair(matmul)[0].is_k_major && kernel.column_sums().is_empty();
    best(&matmul.product, matmul.accumulators(), gpu).filter(|_| fits).map(|(tile, _)| tile)
}

pub fn piece(kernel: &Kernel, matmul: &Matmul, tile: Tile) -> Piece {
    let Product { batch, m, n, k, dtype, splits, .. } = matmul.product;
    let mut members = epilogue::write(kernel, [batch, m, n, k, splits.into()]);
    let [a, b] = Operand::pair(matmul);
    members.alias("Element", stored_type(dtype));
    members.function(
        "const Element* a(Index batch)",
        address(kernel, matmul.a.buffer, matmul.a.offset),
    );
    let each = matmul.rights().map(|own| address(kernel, own.buffer, own.offset)).collect();
    members.function("const Element* b(Index batch, int number)", by_number("number", each));
    members.function("Index a_pitch()", a.pitch);
    members.function("Index b_pitch()", b.pitch);

    let chunks = count_of(k.upper_bound() * dtype.size() as i64, CHUNK_BYTES * WARPS * splits);
    let registers = (tile.m + tile.n) * CHUNK_BYTES / 128;
    let ahead = (LOADED_REGISTERS / registers).clamp(1, chunks.max(1));
    let shares = shares(matmul.accumulators());
    members.constants(&[("TILE_M", tile.m), ("TILE_N", tile.n), ("SHARES", shares)]);
    members.constants(&[
        ("B_K_MAJOR", b.is_k_major.into()),
        ("IS_EXACT", matmul.product.is_exact_f32().into()),
        ("AHEAD", ahead),
        ("RELOADS", (ahead < chunks).into()),
        ("LOADS_EARLY", has_invariant_rights(kernel, matmul).into()),
    ]);
    let run = Block::of(|run| run.push(Statement::Call(skeleton("short_product", true))));
    members.template("class Begin").procedure("run(int block, Begin begin)", &[], &run);
    let blocks: Expr = batch * splits * m.div_ceil(tile.m) * n.div_ceil(tile.n / shares);
    let geometry = Geometry {
        shared_bytes: 4 * WARPS * tile.m * (tile.n + 4),
        starts_early: true,
        resident: if ahead * registers < LOADED_REGISTERS / 2 { 2 } else { 1 },
        ..Geometry::light(blocks)
    };
    let mut piece = members.finish(Family::Matmul, geometry);
    piece.name += &suffix([m, n * matmul.accumulators(), k].map(|size| size.at_bounds()), splits);
    piece
}
