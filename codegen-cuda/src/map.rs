//! The map skeleton: each thread does one vector.

use tensorweld_ir::kernel::Kernel;
use tensorweld_ir::loops::{Block, Term};
use tensorweld_ir::{Expr, Var};

use crate::names::{block_number, is_reversed, thread_number};
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::thread::Thread;
use crate::turns::{Turn, turn_of};
use crate::vectors::{Vectors, choose_lanes};

pub fn piece(kernel: &Kernel) -> Piece {
    let vectors = Vectors::new(kernel, choose_lanes(kernel, 1), Var::Col);
    let mut run = Block::default();
    let tiles = turn_of(kernel).and_then(|turn| Tiles::of(turn, &vectors));
    let (row, blocks) = match tiles {
        Some(tiles) => tiles.deal_out(&mut run, &vectors),
        None => deal_out(&mut run, &vectors, kernel.rows),
    };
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
    (take(run, vectors, lines, own_block(blocks) * THREADS + thread_number()), blocks)
}

fn own_block(blocks: Expr) -> Term {
    is_reversed().select(Term::from(blocks - 1) - block_number(), block_number())
}

/// Gives the thread the vector with this number, if there is one, and gives its line.
fn take(run: &mut Block, vectors: &Vectors, lines: Expr, number: Term) -> Term {
    let groups = vectors.kernel.cols.div_ceil(vectors.lanes);
    let vector = run.define("vector", number);
    run.return_unless(vector.clone().lt(lines * groups));
    let line = if lines == Expr::ONE { 0.into() } else { run.define("line", &vector / groups) };
    run.define("group", vector - &line * groups);
    run.define("count", if vectors.is_ragged() { vectors.count() } else { vectors.lanes.into() });
    line
}

/// The vectors as a matrix, down whose columns the transposed accesses are adjacent.
struct Tiles {
    width: Expr,
    /// How many of its rows a warp takes.
    warp_rows: i64,
}

impl Tiles {
    const ROWS: i64 = 32;
    const COLS: i64 = THREADS / Tiles::ROWS;

    fn of(Turn { step, per_sector }: Turn, vectors: &Vectors) -> Option<Tiles> {
        let (cols, lanes) = (vectors.kernel.cols, vectors.lanes);
        let width = match step.exact_div(cols) {
            Some(rows) => rows * cols.div_ceil(lanes),
            None => step.exact_div(lanes).filter(|_| !vectors.is_ragged())?,
        };
        let height = (vectors.kernel.rows * cols).at_bounds() / step.at_bounds().max(1);
        // With fewer columns a warp spans several rows anyway.
        (width.at_bounds() >= Tiles::COLS && height >= Tiles::ROWS)
            .then_some(Tiles { width, warp_rows: per_sector.clamp(4, 16) })
    }

    fn deal_out(&self, run: &mut Block, vectors: &Vectors) -> (Term, Expr) {
        let (lines, across) = (vectors.kernel.rows, self.width.div_ceil(Tiles::COLS));
        let height = (lines * vectors.kernel.cols.div_ceil(vectors.lanes)).div_ceil(self.width);
        let blocks = height.div_ceil(Tiles::ROWS) * across;
        let (tile, band) = (run.define("tile", own_block(blocks)), self.warp_rows * Tiles::COLS);
        let down = &tile / across * Tiles::ROWS
            + thread_number() / band * self.warp_rows
            + thread_number() % self.warp_rows;
        let along = &tile % across * Tiles::COLS + thread_number() % band / self.warp_rows;
        let (down, along) = (run.define("down", down), run.define("along", along));
        run.return_unless(Term::all([down.clone().lt(height), along.clone().lt(self.width)]));
        (take(run, vectors, lines, down * self.width + along), blocks)
    }
}

/// Stands for an average over ranks, which the runtime makes in its place.
pub fn placeholder(kernel: &Kernel) -> Piece {
    let mut members = Members::new(kernel);
    members.procedure("run(int block)", &[], &Block::default());
    members.finish(Family::Light, Geometry::light(kernel.cols.least(Expr::ONE)))
}
