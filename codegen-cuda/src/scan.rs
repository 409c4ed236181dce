//! The scan skeleton: each thread walks one row, and loads a few points ahead of their use.

use tensorweld_ir::Var;
use tensorweld_ir::kernel::{Kernel, Scan};
use tensorweld_ir::loops::{Block, Loop, Place, Term};
use tensorweld_ir::target::Reduction;

use crate::gpu::Gpu;
use crate::names::{block_number, thread_number};
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::thread::Thread;
use crate::vectors::Vectors;

const ITEMS: i64 = 8;
const SHORTEST_PIECE: i64 = 64;

/// Into how many pieces to cut each line, to fill the GPU with threads.
pub fn pieces(Reduction { lines, length, .. }: Reduction, gpu: Gpu) -> i64 {
    (THREADS * gpu.processors() / lines.max(1)).min(length / SHORTEST_PIECE).max(1)
}

pub fn piece(kernel: &Kernel, scan: &Scan) -> Piece {
    let vectors = Vectors::new(kernel, 1, Var::Col);
    let item = Block::of(|item| {
        item.define("group", Term::named("base") + Term::named("i"));
        item.define("count", vectors.count());
    });
    let mut thread = Thread::new(&vectors, ITEMS, item);
    let mut run = Block::default();
    let row = run.define("row", block_number() * THREADS + thread_number());
    run.return_unless(row.lt(kernel.rows));
    run.define("has_row", Term::all([]));
    thread.read_fault(&mut run);
    let carries = Vec::from_iter(scan.carries.iter().enumerate().map(|(number, carry)| {
        let initial = Term::literal(carry.initial, kernel.dtype(carry.next));
        let variable = Place::new(format!("carry{number}"), initial.ty);
        run.declare(&variable);
        run.assign(&variable, initial);
        (variable, carry.next)
    }));
    let roots = Vec::from_iter(
        kernel.point_roots().into_iter().chain(carries.iter().map(|(_, next)| *next)),
    );
    run.repeat(Loop::new("base", 0, kernel.cols).step_by(ITEMS), |step, _| {
        thread.fetch(step, &roots, false);
        thread.for_items(step, &roots, |thread, item| {
            thread.store_item(item, &|_| true, &|_| None);
            carries.iter().for_each(|(variable, next)| item.assign(variable, thread.value(*next)));
        });
    });
    let mut members = Members::new(kernel);
    members.procedure("run(int block)", &[], &run);
    members.finish(Family::Light, Geometry::light(kernel.rows.div_ceil(THREADS)))
}
