//! Specialises `quantised_product.cuh`, for up to a few dozen 16-bit rows and a quantised weight.

use tensorweld_ir::kernel::{Kernel, Matmul, Product, RowStart, StoredRows};
use tensorweld_ir::loops::{Block, Statement, Term};
use tensorweld_ir::target::Candidate;
use tensorweld_ir::{Expr, Quantization, QuantizedParts, Scales, Var};

use crate::epilogue;
use crate::gpu::Gpu;
use crate::names::{address, binding, given, skeleton};
use crate::operand::Operand;
use crate::piece::{Family, Geometry, Piece};
use crate::print::stored_type;
use crate::tile::count_of;
use crate::tile_time::CLOCK;
use crate::tiling::suffix;

const CELL: i64 = 64;
const SPAN: i64 = 4 * CELL;
/// What a span of one row of the left operand takes in shared memory.
const SPAN_BYTES: i64 = 4 * 2 * (CELL + 8);
/// Two blocks then leave the cache room for the weights that are on their way.
const MOST_SHARED_BYTES: i64 = 92 << 10;
const WARPS: i64 = 8;
const TILE_ROWS: i64 = 32;
/// Each tile of rows widens the codes again. Past this, the tiled kernels are faster.
const MOST_ROWS: i64 = 2 * TILE_ROWS;
/// The weights that a multiprocessor widens in a cycle, and the bytes that it gets from L2.
const WIDENING_RATE: f64 = 28.0;
const L2_RATE: f64 = 25.0;
/// The cycles that each block takes besides, and that adding up partial sums does.
const LATENCY: f64 = 500.0;
const JOINING: f64 = 2000.0;

/// How the blocks divide a product.
#[derive(Clone, Copy)]
struct Tile {
    /// The rows of the left operand, and of the weight.
    held: i64,
    n: i64,
    /// Of k, in each split.
    spans: i64,
}

impl Tile {
    fn m(self) -> i64 {
        8 * count_of(self.held, 8)
    }

    /// The warps that divide k.
    fn sharers(self) -> i64 {
        WARPS / (self.n / 16)
    }

    fn steps(self) -> i64 {
        count_of(self.spans, self.sharers())
    }

    fn shared_bytes(self) -> i64 {
        (self.held * (self.spans | 1) * SPAN_BYTES)
            .max(4 * self.sharers() * self.m() * (self.n + 4))
    }
}

/// The best tile and its cycles, if this kernel suits the product in its splits.
fn best(product: &Product, gpu: Gpu) -> Option<(Tile, f64)> {
    let Product { batch, m, n, k, dtype, splits, .. } = *product;
    let (m, n, k) = (m.upper_bound().max(1), n.as_const()?, k.as_const()?);
    let spans = count_of(count_of(k, SPAN), splits);
    // For one row a matvec widens more slowly, but spares the launches of the norms around it.
    let least = if m == 1 { gpu.tuning.constant("quantised_alone", 2) << 20 } else { 0 };
    let suits = (batch, dtype.size()) == (Expr::ONE, 2)
        && m <= gpu.tuning.constant("quantised_rows", MOST_ROWS)
        && k % CELL == 0
        && (splits - 1) * spans * SPAN < k
        && n > 1
        && n * k >= least;
    let timed = |tile: Tile| {
        let blocks = count_of(m, tile.held) * count_of(n, tile.n) * splits;
        let widening = (16 * WARPS * tile.steps() * SPAN) as f64 / WIDENING_RATE;
        let each = LATENCY + widening + (2 * tile.held * spans * SPAN) as f64 / L2_RATE;
        // Blocks run two at a time, and one alone hides less of its waiting.
        let pairs = count_of(blocks, 2 * gpu.processors());
        let turns = if blocks <= gpu.processors() { 1.5 } else { 2.0 * pairs as f64 };
        let partials = (8 * splits * m * n / gpu.processors()) as f64 / L2_RATE;
        (tile, turns * each + if splits > 1 { JOINING + partials } else { 0.0 })
    };
    let tiles = [16, 32, 64, 128].map(|n| Tile { held: m.min(TILE_ROWS), n, spans });
    let is_allowed = |tile: &Tile| {
        let is_chosen = gpu.tuning.constant("quantised_tile", tile.n) == tile.n;
        suits && is_chosen && tile.shared_bytes() <= MOST_SHARED_BYTES
    };
    tiles.into_iter().filter(is_allowed).map(timed).min_by(|a, b| a.1.total_cmp(&b.1))
}

/// The ways to split k, if this kernel is the fastest for the product.
pub fn splits(product: &Product, gpu: Gpu) -> Vec<Candidate> {
    let candidate = |splits: i64| {
        let (_, cycles) = best(&Product { splits, ..*product }, gpu)?;
        Some(Candidate { parts: splits.into(), time: cycles / CLOCK })
    };
    let most = count_of(product.k.at_bounds(), SPAN).min(32);
    let all = (gpu.tuning.splits.unwrap_or(1)..=most).filter_map(candidate);
    if gpu.tuning.splits.is_some() { all.take(1).collect() } else { all.collect() }
}

/// What the kernel needs of a product.
pub struct Reading {
    format: Quantization,
    parts: QuantizedParts<RowStart>,
    tile: Tile,
}

impl Reading {
    /// The product's, if this kernel is the one for it.
    pub fn of(kernel: &Kernel, matmul: &Matmul, gpu: Gpu) -> Option<Reading> {
        let StoredRows::Quantized { format, parts } = matmul.unpacked.as_ref()?.rounded? else {
            return None;
        };
        let fits = Operand::pair(matmul)[0].is_k_major
            && kernel.column_sums().is_empty()
            && parts.list().iter().all(|part| kernel.bindings[part.buffer].is_invariant);
        best(&matmul.product, gpu).filter(|_| fits).map(|(tile, _)| Reading { format, parts, tile })
    }
}

pub fn piece(kernel: &Kernel, matmul: &Matmul, reading: Reading, gpu: Gpu) -> Piece {
    let (Reading { format, parts, tile }, Product { batch, m, n, k, dtype, splits, .. }) =
        (reading, matmul.product);
    let mut members = epilogue::write(kernel, [batch, m, n, k, splits.into()]);
    members.alias("Element", stored_type(dtype));
    let start = matmul.a.offset.with(Var::Batch, Expr::ZERO);
    members.function("const Element* a()", address(kernel, matmul.a.buffer, start));
    members.function("Index a_pitch()", Operand::pair(matmul)[0].pitch);
    let QuantizedParts { codes, scales, high, factors } = parts;
    let named =
        [("codes", Some(codes)), ("scales", Some(scales)), ("high", high), ("factors", factors)];
    for (name, part) in named {
        let Some(RowStart { buffer, offset }) = part else { continue };
        let start = binding(kernel, buffer).offset(Term::index(offset, &|_| given("row")));
        members.function(format_args!("const void* {name}(Index row)"), start);
    }

    let encoding = format.encoding();
    let kinds = [Scales::Row, Scales::Half, Scales::Signed, Scales::WithMinimum];
    members.constants(&[
        ("BITS", encoding.bits as i64),
        ("OFFSET", encoding.offset.into()),
        ("SCALES", kinds.iter().take_while(|&&kind| kind != encoding.scales).count() as i64),
    ]);
    members.constants(&[("TILE_M", tile.m()), ("TILE_N", tile.n), ("HELD_ROWS", tile.held)]);
    members.constants(&[
        ("SPANS", tile.spans),
        ("AHEAD", gpu.tuning.constant("quantised_ahead", 2).min(tile.steps())),
    ]);
    let run = Block::of(|run| run.push(Statement::Call(skeleton("quantised_product", true))));
    members.template("class Begin").procedure("run(int block, Begin begin)", &[], &run);
    let geometry = Geometry {
        shared_bytes: tile.shared_bytes(),
        starts_early: true,
        ..Geometry::light(m.div_ceil(tile.m()) * n.div_ceil(tile.n) * splits)
    };
    let mut piece = members.finish(Family::Quantised, geometry);
    piece.name += &suffix([m, n, k].map(|size| size.at_bounds()), splits);
    piece
}
