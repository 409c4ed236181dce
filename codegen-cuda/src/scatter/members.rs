//! What the pieces of every scatter have.

use tensorweld_ir::kernel::{Kernel, Scatter, ScatterShape, Strided, ValueId};
use tensorweld_ir::loops::{Block, Place, Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::epilogue;
use crate::names::{address, binding, given, skeleton};
use crate::piece::{Family, Geometry, Members, Piece};
use crate::thread::Thread;
use crate::vectors::Vectors;

pub fn covering(size: i64) -> i64 {
    (size.max(1) as u64).next_power_of_two() as i64
}

/// Element `row` of a vector for each `batch`.
pub fn element(kernel: &Kernel, vector: &Strided) -> Term {
    address(kernel, vector.buffer, vector.offset).offset(given("row") * vector.strides[0]).load()
}

/// The epilogue, the index, and the source in vectors of `lanes`.
pub fn begin<'k>(kernel: &'k Kernel, scatter: &Scatter, lanes: i64) -> Members<'k> {
    let ScatterShape { batch, slots, count, cols } = scatter.shape;
    let mut members = epilogue::write(kernel, [batch, slots, cols, count, Expr::ONE]);
    members.alias("Op", format_args!("{:?}", scatter.op));
    members.function("float nothing()", Term::literal(scatter.op.identity(DType::F32), DType::F32));
    members.function("i64 index(Index batch, Index row)", element(kernel, &scatter.index));
    if let Some(scratch) = scatter.scratch {
        members.function("float* scratch()", binding(kernel, scratch));
    }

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

pub fn finish(mut members: Members, function: &str, blocks: Expr, shared_bytes: i64) -> Piece {
    members.function("void run(int block)", skeleton(function, false));
    members.finish(
        Family::Matmul,
        Geometry { shared_bytes, resident: 4, is_sociable: false, ..Geometry::light(blocks) },
    )
}
