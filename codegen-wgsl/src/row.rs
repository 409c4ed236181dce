//! The row and matvec skeletons: a team of threads walks a row once for each stage of reductions.

use std::collections::HashSet;

use tensorweld_ir::kernel::{Kernel, Product, Scalar, Store, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Statement, Term, Type};
use tensorweld_ir::target::Reduction;
use tensorweld_ir::{Expr, ReduceOp, Var};

use crate::draft::{Draft, given};
use crate::points::{At, Points, dividing, lanes};
use crate::target::{BUSY_THREADS, power_of_two};

const MOST_THREADS: i64 = 256;
/// With more terms, a thread's sum loses accuracy.
const LONGEST_SUM: i64 = 256;
/// Each vector reads the matrix again, so more of them are a tiled product.
const MOST_VECTORS: i64 = 8;

/// The threads that share one unit of work.
pub struct Team {
    pub size: i64,
    /// The unit, which is the last one for a team that has none of its own.
    pub unit: Term,
    pub has_unit: Term,
    pub rank: Term,
}

/// For `units` that each have `steps` to share. With `across`, neighbouring threads are of neighbouring units.
fn team_size(units: i64, steps: i64, across: bool) -> i64 {
    let (least, most) =
        if across { (1, MOST_THREADS / power_of_two(units, 16)) } else { (32, MOST_THREADS) };
    let wanted = (BUSY_THREADS / units.max(1)).max(steps / LONGEST_SUM).max(least);
    power_of_two(wanted.min(steps), most)
}

/// A draft with a team for each unit, and the start of its `run`.
pub fn teams(kernel: &Kernel, units: Expr, steps: i64, across: bool) -> (Draft<'_>, Block, Team) {
    let size = team_size(units.at_bounds(), steps, across);
    let threads = (size * power_of_two(units.at_bounds(), MOST_THREADS)).min(MOST_THREADS);
    let (count, mut run) = (threads / size, Block::default());
    let draft = Draft::sharing(kernel, threads, units, count);
    draft.constant("TEAM", size);
    draft.constant("TEAM_STRIDE", if across { count } else { 1 });
    let (own, rank) = if across {
        (given("thread") % count, given("thread") / count)
    } else {
        (given("thread") / size, given("thread") % size)
    };
    let number = run.define("number", given("group") * count + own);
    let unit = run.define("unit", number.clone().min(units - 1));
    let team = Team { size, unit, has_unit: number.lt(units), rank: run.define("rank", rank) };
    (draft, run, team)
}

impl Team {
    /// Gives each of its threads the reduction of all their totals.
    pub fn reduce(&self, block: &mut Block, op: ReduceOp, total: &Place) {
        if self.size > 1 {
            let workers = Term::given("TEAM", Type::Opaque);
            block.push(Statement::Reduce { op, totals: total.clone(), workers });
        }
    }

    pub fn leads(&self) -> Term {
        Term::all([self.has_unit.clone(), self.rank.clone().equals(0)])
    }
}

/// Into how many pieces to cut each line, for accuracy or to have enough threads.
pub fn pieces(Reduction { lines, length, across }: Reduction) -> i64 {
    let size = team_size(lines, length, across);
    let shortest = if across { 16 * size } else { 1 << 14 };
    let for_threads = (BUSY_THREADS / (lines.max(1).saturating_mul(size))).min(length / shortest);
    for_threads.max(length / (4 * LONGEST_SUM * size)).max(1)
}

/// About how many teams would repeat the prologue, if this should be a matvec.
pub fn matvec_teams(product: &Product) -> Option<i64> {
    let lines =
        Reduction { lines: product.n.at_bounds(), length: product.k.at_bounds(), across: false };
    (product.m.at_bounds() <= MOST_VECTORS && pieces(lines) == 1).then_some(256)
}

pub fn rows(kernel: &Kernel, across: bool) -> Draft<'_> {
    let lanes = if across { 1 } else { lanes(kernel, kernel.rows * kernel.cols) };
    walk(kernel, Expr::ONE, 1, lanes, across)
}

/// A team takes several rows, which share the vector and the words that their results are stored in.
pub fn matvec(kernel: &Kernel, vectors: Expr) -> Draft<'_> {
    let (rows, cols) = (kernel.rows.at_bounds(), kernel.cols.at_bounds());
    let each = dividing(kernel.rows, if rows >= 4096 { 4 } else { 2 });
    walk(kernel, vectors, each, dividing(kernel.cols, if cols >= 256 { 8 } else { 4 }), false)
}

fn walk(kernel: &Kernel, vectors: Expr, each: i64, lanes: i64, across: bool) -> Draft<'_> {
    let (lines, runs) = (kernel.rows / each, kernel.cols / lanes);
    let (draft, mut run, team) = teams(kernel, lines * vectors, runs.at_bounds(), across);
    let batch = draft.coordinate(&mut run, "batch", &team.unit % vectors, vectors);
    let line = draft.coordinate(&mut run, "line", &team.unit / vectors, lines);
    let rows =
        Vec::from_iter((0..each).map(|r| At { batch, row: line * each + r, col: Expr::ZERO }));
    let mut walk =
        Walk { draft: &draft, points: Points::new(&draft, kernel), team, rows, runs, lanes };

    let stages = kernel.stages();
    let used = kernel.needed_for([kernel.point_roots(), kernel.row_roots()].concat(), |_| false);
    for stage in 1..=stages.iter().copied().max().unwrap_or(0) {
        let is_due = |&id: &ValueId| kernel.op(id).is_reduction() && stages[id as usize] == stage;
        walk.reduce(&mut run, &Vec::from_iter(used.iter().copied().filter(is_due)));
    }
    // A row's own values may come from memory that its points are about to store to.
    let is_in_place =
        kernel.body.iter().zip(kernel.varies_with(Var::Col)).any(|(value, varies)| {
            let is_stored = |buffer| kernel.stores.iter().any(|own| own.buffer() == Some(buffer));
            matches!(value.op, Scalar::Load { buffer, .. } if !varies && is_stored(buffer))
        });
    if is_in_place {
        walk.rows.iter().for_each(|&at| walk.points.hoist(&mut run, &used, at));
        run.call("storageBarrier", []);
    }
    if !kernel.point_roots().is_empty() {
        run.when(walk.team.has_unit.clone(), |block| {
            let mut inner = walk.points.clone();
            walk.each_run(block, &mut inner, &kernel.point_roots(), |block, points, all| {
                points.store(block, all, |store| !store.is_per_row())
            })
        });
    }
    if !kernel.row_roots().is_empty() {
        run.when(walk.team.leads(), |block| {
            walk.points.store(block, &walk.rows, Store::is_per_row)
        });
    }
    draft.run(&run)
}

struct Walk<'d> {
    draft: &'d Draft<'d>,
    points: Points<'d>,
    team: Team,
    rows: Vec<At>,
    runs: Expr,
    lanes: i64,
}

impl<'d> Walk<'d> {
    /// Loops over this thread's runs. `visit` is given their points in all of the rows.
    fn each_run(
        &self,
        block: &mut Block,
        points: &mut Points<'d>,
        roots: &[ValueId],
        visit: impl FnOnce(&mut Block, &mut Points<'d>, &[At]),
    ) {
        self.rows.iter().for_each(|&at| points.hoist(block, roots, at));
        let header = Loop::new("own", &self.team.rank, self.runs).step_by(self.team.size);
        block.repeat(header, |block, own| {
            let own = self.draft.variable(own, self.runs);
            let all = Vec::from_iter(self.rows.iter().flat_map(|at| at.run(own, self.lanes)));
            visit(block, &mut points.clone(), &all);
        });
    }

    fn reduce(&mut self, block: &mut Block, reductions: &[ValueId]) {
        let (kernel, mut points) = (self.draft.kernel, self.points.clone());
        let op_of =
            |id| if let Scalar::RowReduce(op, _) = *kernel.op(id) { op } else { ReduceOp::Sum };
        let (mut totals, mut seen) = (Vec::new(), HashSet::new());
        for (&id, &at) in reductions.iter().flat_map(|id| self.rows.iter().map(move |at| (id, at)))
        {
            if seen.insert(points.key(id, at)) {
                let dtype = kernel.dtype(id);
                let total = Place::new(self.draft.fresh("total"), Type::holding(dtype));
                block.declare(&total);
                block.assign(&total, Term::literal(op_of(id).identity(dtype), dtype));
                totals.push((id, at, total));
            }
        }
        let roots = Vec::from_iter(reductions.iter().flat_map(|&id| kernel.op(id).operands()));
        self.each_run(block, &mut points, &roots, |block, points, all| {
            for (id, row, total) in &totals {
                for &at in all.iter().filter(|at| at.row == row.row) {
                    let next = match &points.values(block, &kernel.op(*id).operands(), at)[..] {
                        [matrix, vector] => matrix.clone().mul_add(vector.clone(), total.get()),
                        terms => total.get().binary(op_of(*id).combiner(), &terms[0]),
                    };
                    block.assign(total, next);
                }
            }
        });
        for (id, at, total) in totals {
            self.team.reduce(block, op_of(id), &total);
            points.give(id, at, total.get());
        }
        self.points = points;
    }
}
