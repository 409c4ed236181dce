//! The matvec skeleton for one vector.
//!
//! A team takes several rows. It starts loading them before the kernel ahead of it has ended,
//! computes the prologue (a norm of the vector, say) once, and reduces the rows together. Then one
//! thread for each row does the epilogue.

use tensorweld_ir::kernel::{Kernel, Product, Scalar, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Statement, Term, Type};
use tensorweld_ir::{ReduceOp, Var};

use crate::gpu::Gpu;
use crate::names::{block_number, rank, team};
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::reduce;
use crate::thread::Thread;
use crate::tile::count_of;
use crate::vectors::{Vectors, choose_lanes};

pub const RUN: &str = "run(int block, Begin begin)";

/// A product of the kernel's.
pub struct Dot {
    pub id: ValueId,
    pub matrix: ValueId,
    pub vector: ValueId,
}

pub fn dots(kernel: &Kernel) -> Vec<Dot> {
    let dot = |id| {
        if let &Scalar::Dot { matrix, vector, .. } = kernel.op(id) {
            Some(Dot { id, matrix, vector })
        } else {
            None
        }
    };
    kernel.ids().filter_map(dot).collect()
}

/// About how many teams compute the prologue, if a block can hold the vector and a row of each matrix.
pub fn repeats(product: &Product, matrices: i64) -> Option<i64> {
    let length = product.k.upper_bound();
    (length <= 64 * THREADS && matrices * length * product.dtype.size() as i64 <= 512 * THREADS)
        .then_some(256)
}

/// Declares room for `rows` rows of each of these loads.
pub fn declare_rows(
    thread: &Thread,
    run: &mut Block,
    loads: &[ValueId],
    rows: i64,
) -> Vec<(ValueId, Place)> {
    let rooms = Vec::from_iter(
        loads.iter().map(|&id| (id, thread.room_for(id, format!("matrix{id}"), Some(rows)))),
    );
    rooms.iter().for_each(|(_, room)| run.declare(room));
    rooms
}

/// A thread for row `r` of those in `rooms`, which has none of another row's values.
pub fn in_row<'v>(
    thread: &Thread<'v>,
    rooms: &[(ValueId, Place)],
    are_fetched: bool,
) -> Thread<'v> {
    let mut inner = thread.forgetting(|id| thread.vectors.varies(id).row);
    rooms.iter().for_each(|(id, room)| inner.keep_in(*id, room.at(Term::named("r")), are_fetched));
    inner
}

pub fn piece(kernel: &Kernel, gpu: Gpu) -> Piece {
    let (vectors, dots) = (Vectors::new(kernel, choose_lanes(kernel, 1), Var::Col), dots(kernel));
    let factors = Vec::from_iter(dots.iter().flat_map(|dot| [dot.matrix, dot.vector]));
    // The matrices, and what else of state their elements come from, such as scales.
    let mut streams = vectors.invariant_loads(&factors);
    streams.retain(|&id| vectors.varies(id).row);
    let groups = kernel.cols.div_ceil(vectors.lanes).upper_bound().max(1);
    let most_items = gpu.tuning.constant("matvec_items", 2);
    let size =
        [32, 64, 128].into_iter().find(|size| size * most_items >= groups).unwrap_or(THREADS);
    let (items, teams) = (count_of(groups, size), THREADS / size);
    let row_registers = streams.iter().map(|&id| vectors.registers(id, items)).sum::<i64>().max(1);
    let enough = kernel.rows.at_bounds()
        / (teams * gpu.processors() * gpu.tuning.constant("matvec_blocks", 1));
    let each = (gpu.tuning.constant("matvec_registers", 64) / row_registers)
        .min(enough)
        .clamp(1, gpu.tuning.constant("matvec_rows", 16));

    let item = Block::of(|item| {
        item.define("group", Term::named("i") * size + rank());
        item.define("count", vectors.count());
    });
    let (mut thread, mut run) = (Thread::new(&vectors, items, item), Block::default());
    let first = run.define("first", (block_number() * teams + team()) * each);
    let each_row = |block: &mut Block, fill: &mut dyn FnMut(&mut Block)| {
        block.repeat(Loop::unrolled("r", each), |block, r| {
            let row = block.define("row", &first + r);
            block.define("has_row", row.lt(kernel.rows));
            fill(block);
        });
    };
    let rooms = declare_rows(&thread, &mut run, &streams, each);
    each_row(&mut run, &mut |block| in_row(&thread, &rooms, false).fetch(block, &streams, false));
    run.call("begin", []);

    thread.read_fault(&mut run);
    let row = run.define("row", &first + rank());
    run.define("has_row", Term::all([rank().lt(each), row.lt(kernel.rows)]));
    let mut early = thread.needed(&kernel.row_roots());
    early.retain(|&id| {
        vectors.is_load(id)
            && !(vectors.varies(id).row && vectors.varies(id).col)
            && !streams.contains(&id)
    });
    thread.fetch(&mut run, &early, false);
    let passes = reduce::passes(kernel);
    for pass in &passes {
        reduce::reduce(&mut thread, &mut run, pass, |thread, block, roots, then| {
            thread.for_items(block, roots, |thread, block| then(thread, block));
        });
    }
    let mut shared = thread.needed(&factors);
    shared.retain(|&id| !vectors.varies(id).row);
    thread.compute(&mut run, &shared);

    let sums = Place::array("sums", Type::F32, [(each * dots.len() as i64).into()]);
    run.declare_zeroed(&sums);
    each_row(&mut run, &mut |block| {
        in_row(&thread, &rooms, true).for_items(block, &factors, |inner, block| {
            for (number, dot) in (0..).zip(&dots) {
                let sum = sums.at(Term::named("r") + number * each);
                reduce::accumulate(
                    inner,
                    block,
                    &sum,
                    inner.value(dot.matrix).mul_add(inner.value(dot.vector), sum.get()),
                );
            }
        });
    });
    run.push(Statement::Reduce {
        op: ReduceOp::Sum,
        totals: sums.clone(),
        workers: Term::given("Threads", Type::Opaque),
    });
    for (number, dot) in (0..).zip(&dots) {
        thread.define(
            &mut run,
            dot.id,
            Term::call(
                format!("pick<{each}>"),
                [sums.get(), (number * each).into(), rank()],
                Type::F32,
            ),
        );
    }
    thread.compute(&mut run, &kernel.row_roots());
    thread.store_rows(&mut run, Term::all([]));

    let mut members = Members::new(kernel);
    members.alias("Threads", format_args!("Team<{THREADS}, {size}, false>"));
    members.template("class Begin").procedure(RUN, &[], &run);
    let shared_bytes = reduce::shared_bytes(&passes).max(4 * each * dots.len() as i64);
    let geometry = Geometry {
        shared_bytes: if size > 32 { THREADS * shared_bytes } else { 0 },
        resident: if each * row_registers + items * vectors.lanes > 100 { 1 } else { 2 },
        starts_early: true,
        ..Geometry::light(kernel.rows.div_ceil(teams * each))
    };
    members.finish(Family::Light, geometry)
}
