//! Specialises `scatter.cuh`.

use tensorweld_ir::kernel::{Kernel, Scalar, Scatter, ScatterShape, Segments, Strided, ValueId};
use tensorweld_ir::loops::{Block, Place, Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::epilogue;
use crate::gpu::Gpu;
use crate::names::{address, binding, given, skeleton};
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::thread::Thread;
use crate::vectors::{Vectors, choose_lanes};

/// The most results that a block owns.
const TILE_ELEMENTS: i64 = 8192;
/// The list of rows found, and each warp's count of them.
const LIST_BYTES: i64 = 4 * 4 * THREADS + 4 * THREADS / 32;
/// How many sorted rows, or totals of the level below, make a chunk. `CHUNK` in `scatter.cuh`.
const CHUNK: i64 = 64;
/// No thread adds up more than about this many rows or totals of one level.
const LONGEST_WALK: i64 = 256;

/// Into how many pieces to cut the rows, so that there are blocks enough.
pub fn splits(ScatterShape { batch, slots, count, cols }: ScatterShape, gpu: Gpu) -> i64 {
    let tiles = ((batch * slots * cols).at_bounds() / TILE_ELEMENTS).max(1);
    1 << (2 * gpu.processors() / tiles).min(count.at_bounds() / 256).max(1).ilog2()
}

/// The floats of scratch space for a scatter of sorted rows, if sorting them pays.
pub fn scratch_floats(shape: ScatterShape, gpu: Gpu) -> Option<Expr> {
    /// The microseconds in which a block looks through 1,024 indices, or adds eight rows.
    const ROUND: f64 = 0.7;
    /// The launches that sort indices and find each slot's.
    const SORTING: f64 = 40.0;
    let ScatterShape { batch, slots, count, cols } = shape;
    let (tile_slots, tile_cols) = tile(shape);
    let tiles = (batch * slots.div_ceil(tile_slots) * cols.div_ceil(tile_cols)).at_bounds() as f64;
    let rows = count.at_bounds() as f64;
    let looking = tiles * rows / 1024.0 / (4 * gpu.processors()) as f64;
    // Tokens and the like are far from uniform, so a tile may get a quarter of the rows.
    let adding = rows / splits(shape, gpu) as f64 / 4.0 / 8.0;
    let pays = ROUND * (looking + adding) > SORTING;
    let fits = count.upper_bound().max(slots.upper_bound()) < 1 << 30;
    let chunks = (1..=levels(count)).fold(Expr::ZERO, |all, level| all + count / CHUNK.pow(level));
    (fits && gpu.tuning.constant("sorted_scatter", pays.into()) == 1)
        .then(|| batch * chunks * cols.div_ceil(8) * 8)
}

/// How many levels of chunks there are above the rows.
fn levels(count: Expr) -> u32 {
    (0..).find(|&level| count.at_bounds() / CHUNK.pow(level) <= LONGEST_WALK).unwrap_or(0)
}

fn covering(size: i64) -> i64 {
    (size.max(1) as u64).next_power_of_two() as i64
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
    match &scatter.segments {
        Some(segments) => by_segments(kernel, scatter, segments, gpu),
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

fn by_segments(kernel: &Kernel, scatter: &Scatter, segments: &Segments, gpu: Gpu) -> Vec<Piece> {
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
        members.function("int start(Index batch, Index row)", element(kernel, &segments.starts));
        if let Some(scratch) = segments.scratch {
            members.function("float* scratch()", binding(kernel, scratch));
        }
        let blocks = (batch * lines).div_ceil(THREADS / team) * groups.div_ceil(team);
        finish(members, function, blocks, 0)
    };
    let chunks = (1..=levels).map(|level| Piece {
        name: "scatter_chunks".into(),
        ..piece(level, "total_chunks", count / CHUNK.pow(level))
    });
    chunks.chain([piece(levels, "total_segments", slots)]).collect()
}

/// Element `row` of a vector for each `batch`.
fn element(kernel: &Kernel, vector: &Strided) -> Term {
    address(kernel, vector.buffer, vector.offset).offset(given("row") * vector.strides[0]).load()
}

/// The epilogue, the index, and the source in vectors of `lanes`.
fn begin<'k>(kernel: &'k Kernel, scatter: &Scatter, lanes: i64) -> Members<'k> {
    let ScatterShape { batch, slots, count, cols } = scatter.shape;
    let mut members = epilogue::write(kernel, [batch, slots, cols, count, Expr::ONE]);
    members.alias("Op", format_args!("{:?}", scatter.op));
    members.function("float nothing()", Term::literal(scatter.op.identity(DType::F32), DType::F32));
    members.function("i64 index(Index batch, Index row)", element(kernel, &scatter.index));

    let source = kernel.source().expect("a scatter has one");
    let (vectors, last) =
        (Vectors::new(&source, lanes, Var::Row), source.body.len() as ValueId - 1);
    let rows = Place::array("rows", Type::Index, [given("ITEMS")]);
    let values = Place::array("values", Type::F32, [given("ITEMS"), lanes.into()]);
    let item = Block::of(|item| {
        let row = item.define("row", rows.at(Term::named("i")).get());
        item.define("has_row", row.is_non_negative());
    });
    let (mut thread, mut body) =
        (Thread::new(&vectors, given("ITEMS"), item), epilogue::counted(&vectors));
    body.define("has_batch", Term::all([]));
    thread.fetch(&mut body, &[last], false);
    thread.for_items(&mut body, &[last], |thread, block| {
        thread.each_lane(block, |block, lane| {
            block.assign(&values.at(Term::named("i")).at(lane), thread.value(last))
        });
    });
    members.template("int ITEMS").procedure(
        format_args!(
            "source(Index batch, const Index (&rows)[ITEMS], Index group, float (&values)[ITEMS][{lanes}])"
        ),
        &[Place::index("batch"), rows, Place::index("group"), values],
        &body,
    );
    members
}

fn finish(mut members: Members, function: &str, blocks: Expr, shared_bytes: i64) -> Piece {
    members.function("void run(int block)", skeleton(function, false));
    members.finish(
        Family::Matmul,
        Geometry { shared_bytes, resident: 4, is_sociable: false, ..Geometry::light(blocks) },
    )
}
