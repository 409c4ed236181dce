//! The map skeleton: each thread does one vector.

use tensorweld_ir::kernel::Kernel;
use tensorweld_ir::loops::{Block, Term};
use tensorweld_ir::{Expr, Var};

use crate::names::{block_number, is_reversed, thread_number};
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::thread::Thread;
use crate::vectors::{Vectors, choose_lanes};

pub fn piece(kernel: &Kernel) -> Piece {
    let vectors = Vectors::new(kernel, choose_lanes(kernel, 1), Var::Col);
    let mut run = Block::default();
    let (row, blocks) = deal_out(&mut run, &vectors, kernel.rows);
    run.define("row", row);
    run.define("has_row", Term::all([]));
    let mut thread = Thread::new(&vectors, 1, Block::default());
    thread.read_fault(&mut run);
    thread.store_points(&mut run, &|_| None);
    let mut members = Members::new(kernel);
    members.procedure("run(int block)", &[], &run);
    members.finish(Family::Light, Geometry::light(blocks))
}

/// Gives each thread one vector of one of `lines`, and defines its `group` and `count`. Gives that
/// line, and how many blocks there are.
pub fn deal_out(run: &mut Block, vectors: &Vectors, lines: Expr) -> (Term, Expr) {
    let groups = vectors.kernel.cols.div_ceil(vectors.lanes);
    let blocks = (lines * groups).div_ceil(THREADS);
    let own = is_reversed().select(Term::from(blocks - 1) - block_number(), block_number());
    let vector = run.define("vector", own * THREADS + thread_number());
    run.return_unless(vector.clone().lt(lines * groups));
    let line = if lines == Expr::ONE { 0.into() } else { run.define("line", &vector / groups) };
    run.define("group", vector - &line * groups);
    run.define("count", if vectors.is_ragged() { vectors.count() } else { vectors.lanes.into() });
    (line, blocks)
}

/// Stands for an average over ranks, which the runtime makes in its place.
pub fn placeholder(kernel: &Kernel) -> Piece {
    let mut members = Members::new(kernel);
    members.procedure("run(int block)", &[], &Block::default());
    members.finish(Family::Light, Geometry::light(kernel.cols.least(Expr::ONE)))
}
