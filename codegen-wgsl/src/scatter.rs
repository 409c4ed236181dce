//! The scatter skeleton: a team owns one element of a slot, and looks for the rows that go to it.

use tensorweld_ir::kernel::{Kernel, Scatter, ScatterShape, Strided};
use tensorweld_ir::loops::{Loop, Place, Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::draft::Draft;
use crate::memory::load;
use crate::points::{At, Points};
use crate::row::teams;

/// Up to this many comparisons of an index with a slot take less time than a sort's dispatches.
const MOST_COMPARISONS: i64 = 1 << 24;
/// The rows that a team looks through, unless that would make too many partial results. A short call has them too.
const PIECE: i64 = 1 << 12;
const MOST_PARTIALS: i64 = 1 << 20;

pub fn sorts_first(ScatterShape { batch, slots, count, cols }: ScatterShape) -> bool {
    let comparisons = Expr::product(&[batch, slots, count, cols]).at_bounds();
    comparisons > MOST_COMPARISONS && slots.at_bounds() > 32 && count.at_bounds() > 32
}

pub fn splits(ScatterShape { batch, slots, count, cols }: ScatterShape) -> i64 {
    let results = Expr::product(&[batch, slots, cols]).at_bounds().max(1);
    (count.at_bounds() / PIECE).min(MOST_PARTIALS / results).max(1)
}

pub fn draft<'k>(kernel: &'k Kernel, scatter: &Scatter) -> Draft<'k> {
    let ScatterShape { batch, slots, count, cols } = scatter.shape;
    // Some segments are far longer than the mean.
    let sharers = if scatter.starts.is_some() { (slots.at_bounds() / 8).max(1) } else { 1 };
    let (draft, mut run, team) =
        teams(kernel, kernel.rows * cols, count.at_bounds() / sharers, true);
    let line = run.define("line", &team.unit / cols);
    let col = draft.coordinate(&mut run, "col", &team.unit % cols, cols);
    let batch = draft.coordinate(&mut run, "batch", &line / slots, batch);
    let slot = run.define("slot", &line % slots);
    let element = |list: &Strided, at: Term| {
        let first = draft.index(list.offset.with(Var::Batch, batch));
        load(kernel, list.buffer, first + at * list.strides[0])
    };
    let [first, end] = match &scatter.starts {
        Some(starts) => [0, 1].map(|next| element(starts, &slot + next).cast(Type::Index)),
        None => [0.into(), count.into()],
    };
    let (total, source) =
        (Place::new("total", Type::F32), kernel.source().expect("it is a scatter"));
    run.declare(&total);
    run.assign(&total, Term::literal(scatter.op.identity(DType::F32), DType::F32));
    let end = run.define("end", end);
    run.repeat(Loop::new("row", first + &team.rank, end).step_by(team.size), |block, row| {
        let is_own = scatter.starts.is_none().then(|| {
            let index = element(&scatter.index, row.clone());
            slot.clone().cast(index.ty).equals(index)
        });
        block.when(Term::all(is_own), |block| {
            let at = At { batch, row: draft.variable(row, count), col };
            let value = Points::new(&draft, &source).result(block, at);
            block.assign(&total, total.get().binary(scatter.op.combiner(), value));
        });
    });
    team.reduce(&mut run, scatter.op, &total);
    run.when(team.leads(), |block| {
        let at = At::new(draft.variable(line, kernel.rows), col);
        let mut points = Points::new(&draft, kernel);
        points.give_accumulators(at, &[total.get()]);
        points.store(block, &[at], |_| true);
    });
    draft.run(&run)
}
