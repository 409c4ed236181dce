//! The matvec skeleton for two to eight 16-bit vectors, on tensor cores.
//!
//! Each thread loads runs of one vector and of one matrix row, which are already what `mma` takes
//! from it: the order of k does not matter so long as both sides have the same. As with
//! [one vector](crate::matvec), the matrix starts loading early and the prologue is computed on the
//! way.

use tensorweld_ir::kernel::{Kernel, Product, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Term, Type};
use tensorweld_ir::{Expr, Var};

use crate::gpu::Gpu;
use crate::matvec::{RUN, declare_rows, dots, in_row};
use crate::names::{block_number, rank, team, thread_number};
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::reduce;
use crate::thread::Thread;
use crate::tile::count_of;
use crate::vectors::Vectors;

/// As many as one `mma` has on each side.
const MOST_VECTORS: i64 = 8;
const MOST_MATRICES: i64 = 4;
const LANES: i64 = 8;
/// The threads that share a vector, or a row of the matrix.
const TEAM: i64 = THREADS / MOST_VECTORS;

/// Every block reads the vectors again for a norm. For longer ones than this, a launch takes less.
const LONGEST_REDUCED: i64 = 2048;

/// About how many blocks compute the prologue, if such a product is better streamed than tiled.
pub fn repeats(product: &Product, matrices: i64, reduces: bool) -> Option<i64> {
    let is_long = |size: Expr| size.as_const().is_some_and(|size| size >= 64);
    let fits = product.dtype.size() == 2
        && product.m.upper_bound() <= MOST_VECTORS
        && matrices <= MOST_MATRICES
        && (!reduces || product.k.at_bounds() <= LONGEST_REDUCED);
    (fits && is_long(product.n) && is_long(product.k) && product.k.is_multiple_of(LANES))
        .then_some(64)
}

pub fn piece(kernel: &Kernel, count: Expr, gpu: Gpu) -> Piece {
    let (vectors, dots) = (Vectors::new(kernel, LANES, Var::Col), dots(kernel));
    let (matrices, operands): (Vec<ValueId>, Vec<ValueId>) =
        dots.iter().map(|dot| (dot.matrix, dot.vector)).unzip();
    let mut streams = vectors.invariant_loads(&matrices);
    streams.retain(|&id| vectors.varies(id).row);

    // One walk saves loading the vectors twice; of several, short ones let two blocks be resident.
    let groups = kernel.cols.at_bounds() / LANES;
    let most_items = gpu.tuning.constant("batched_items", if groups <= 6 * TEAM { 6 } else { 4 });
    let walks = count_of(groups, TEAM * most_items);
    let items = count_of(groups, TEAM * walks);
    let registers = streams.iter().map(|&id| vectors.registers(id, items)).sum::<i64>().max(1);
    let enough =
        kernel.rows.at_bounds() / (8 * gpu.processors() * gpu.tuning.constant("batched_blocks", 1));
    let each = (gpu.tuning.constant("batched_registers", 48) / registers).min(enough).clamp(1, 4);

    let item = Block::of(|item| {
        item.define("group", Term::named("base") + Term::named("i") * TEAM + rank());
        item.define("count", vectors.count());
    });
    let (fresh, mut run) = (Thread::new(&vectors, items, item), Block::default());
    let first = run.define("first", block_number() * (8 * each));
    run.define("base", 0);
    let each_row = |block: &mut Block, fill: &mut dyn FnMut(&mut Block)| {
        block.repeat(Loop::unrolled("r", each), |block, r| {
            let row = block.define("row", &first + r * 8 + team());
            block.define("has_row", row.lt(kernel.rows));
            fill(block);
        });
    };
    let rooms = declare_rows(&fresh, &mut run, &streams, each);
    let load_rows = |block: &mut Block| {
        each_row(block, &mut |block| in_row(&fresh, &rooms, false).fetch(block, &streams, false))
    };
    load_rows(&mut run);
    run.call("begin", []);

    // The epilogue has a thread for each vector and row.
    let mut last = fresh.clone();
    last.read_fault(&mut run);
    let (batch, own_row) = (
        run.define("batch", thread_number() / (8 * each)),
        run.define("own_row", thread_number() % (8 * each)),
    );
    let row = run.define("row", &first + &own_row);
    let has_batch = run.define("has_batch", batch.clone().lt(count));
    run.define("has_row", Term::all([has_batch, row.lt(kernel.rows)]));
    let mut early = kernel.needed_for(kernel.row_roots(), |id| kernel.op(id).is_reduction());
    early.retain(|&id| vectors.is_load(id));
    last.fetch(&mut run, &early, false);
    let sums = Place::array("sums", Type::F32, [dots.len() as i64, each, 4].map(Term::from));
    run.declare_zeroed(&sums);

    // A row too long for registers is walked once for each pass.
    let walk = |thread: &mut Thread, block: &mut Block, fill: &dyn Fn(&mut Thread, &mut Block)| {
        match walks {
            1 => fill(thread, block),
            _ => block.repeat(Loop::new("base", 0, groups).step_by(items * TEAM), |block, _| {
                fill(&mut thread.clone(), block)
            }),
        }
    };
    let passes = reduce::passes(kernel);
    run.scoped(|block| {
        let mut thread = fresh.clone();
        let batch = block.define("batch", team());
        block.define("has_batch", batch.lt(count));
        if walks == 1 {
            thread.fetch(block, &operands, true);
        }
        for pass in &passes {
            reduce::reduce(&mut thread, block, pass, |thread, block, roots, then| {
                walk(thread, block, &|thread, block| {
                    thread.fetch(block, roots, false);
                    thread.for_items(block, roots, |thread, block| then(thread, block));
                });
            });
        }
        walk(&mut thread, block, &|thread, block| {
            if walks > 1 {
                block.when(Term::from(0).lt(Term::named("base")), load_rows);
            }
            thread.fetch(block, &operands, true);
            let run_type = Type::Vector(kernel.dtype(operands[0]), LANES);
            let runs = Place::array("runs", run_type, [dots.len() as i64, items].map(Term::from));
            let own_run = |number: i64| runs.at(number).at(Term::named("i"));
            block.declare(&runs);
            thread.for_items(block, &operands, |thread, block| {
                (0..)
                    .zip(&operands)
                    .for_each(|(number, &id)| fragment(thread, block, &own_run(number), id));
            });
            each_row(block, &mut |block| {
                in_row(&fresh, &rooms, true).for_items(block, &matrices, |inner, block| {
                    for (number, &id) in (0..).zip(&matrices) {
                        let weights = Place::new(format!("weights{number}"), run_type);
                        block.declare(&weights);
                        fragment(inner, block, &weights, id);
                        let sum = sums.at(number).at(Term::named("r"));
                        block.call(
                            "Threads::multiply",
                            [sum.get(), own_run(number).get(), weights.get()],
                        );
                    }
                });
            });
        });
    });

    run.call("Threads::share", [sums.get()]);
    for (number, dot) in (0..).zip(&dots) {
        let total = Term::call(
            "Threads::total",
            [sums.get(), Term::from(number), batch.clone(), own_row.clone()],
            Type::F32,
        );
        last.define(&mut run, dot.id, total);
    }
    last.compute(&mut run, &kernel.row_roots());
    last.store_rows(&mut run, Term::all([]));

    let mut members = Members::new(kernel);
    members.alias("Threads", format_args!("FragmentTeam<{THREADS}>"));
    members.template("class Begin").procedure(RUN, &[], &run);
    let geometry = Geometry {
        shared_bytes: THREADS * reduce::shared_bytes(&passes).max(8 * each * dots.len() as i64),
        resident: if each * registers + 8 * items > 100 { 1 } else { 2 },
        starts_early: true,
        ..Geometry::light(kernel.rows.div_ceil(8 * each))
    };
    members.finish(Family::Light, geometry)
}

/// Sets `zeroed` to an item of a 16-bit value, where the item exists.
fn fragment(thread: &Thread, block: &mut Block, zeroed: &Place, id: ValueId) {
    let vectors = thread.vectors;
    block.when(Term::from(0).lt(Term::named("count")), |block| {
        let run = match thread.pack(id).filter(|_| vectors.varies(id).lane) {
            Some(pack) => pack.get(),
            None => thread.packed(block, vectors.dtype(id), thread.value(vectors.unrounded(id))),
        };
        block.assign(zeroed, run);
    });
}
