//! A scan's loops. For each run, one computes the operands, one takes the steps and one uses their
//! results, so that the first and the last vectorise even where the steps cannot.

use tensorweld_ir::BinaryOp::Or;
use tensorweld_ir::kernel::{Join, Scan, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Point, Term, Type};

use crate::names::{over_tile, run_of};
use crate::passes::{self, Scope};
use crate::runs::{Level, Runs, each_lane};

/// Running totals along a row are taken in stretches of this many, which do not wait for each other.
const STRETCH: i64 = 16;
/// After about this many terms, a running total is set aside and begun again, lest rounding build up.
const MOST_TERMS: i64 = 1 << 10;

/// A scan whose results are running totals, which can be taken in parts.
struct Totals<'s> {
    join: &'s Join,
    /// Which carry each of a point's results is.
    carries: Vec<usize>,
    identity: Vec<Term>,
}

impl Totals<'_> {
    fn of(scan: &Scan) -> Option<Totals<'_>> {
        let (join, carries) = scan.join.as_ref().zip(scan.totals())?;
        let dtype = scan.step.values[scan.step.results[0] as usize].dtype;
        let identity = join.identity.iter().map(|&value| Term::literal(value, dtype)).collect();
        Some(Totals { join, carries, identity })
    }

    fn joined(&self, block: &mut Block, earlier: &[Place], later: Vec<Term>) -> Vec<Term> {
        self.join.combine.inline(block, "j", &[values(earlier), later].concat())
    }

    /// Moves `recent` into `settled`.
    fn settle(&self, block: &mut Block, settled: &[Place], recent: &[Place]) {
        let whole = self.joined(block, settled, values(recent));
        assign(block, settled, whole);
        assign(block, recent, self.identity.clone());
    }

    /// Sets a point's results, from what is settled and the total since then.
    fn give(&self, block: &mut Block, results: &[Place], settled: &[Place], recent: Vec<Term>) {
        let whole = self.joined(block, settled, recent);
        let own = self.carries.iter().map(|&carry| whole[carry].clone());
        assign(block, &results[settled.len()..], own);
    }
}

/// Lines that lie side by side take each step together, in vectors.
pub fn across(runs: &Runs, block: &mut Block, scan: &Scan, rows: [Term; 2], mut scope: Scope) {
    let cols = runs.kernel.cols;
    let totals = Totals::of(scan).filter(|_| cols.upper_bound() > MOST_TERMS);
    runs.each_run(block, rows, |block| {
        let carry_runs = stage(runs, block, "carry", &scan.first, &mut scope);
        let carries = at(&carry_runs, "i");
        let recent = totals.as_ref().map(|totals| {
            let recent = at(&declare_runs(block, "recent", carries.iter().map(|own| own.ty)), "i");
            each_lane(block, |block, _| assign(block, &recent, totals.identity.clone()));
            (totals, recent)
        });
        block.repeat(Loop::new("col", 0, cols), |block, col| {
            let (results, mut scope) = (declare_results(block, scan), scope.clone());
            runs.define(block, &scan.operands, Level::Middle, &mut scope);
            runs.lanes(block, &scan.operands, &scope, |block, _| {
                let operands = scan.operands.iter().map(|&id| runs.variables.value(id)).collect();
                let own = recent.as_ref().map_or(&carries, |(_, recent)| recent);
                let all = step(block, scan, own, operands);
                match &totals {
                    Some(totals) => totals.give(block, &at(&results, "i"), &carries, values(own)),
                    None => assign(block, &at(&results, "i"), all),
                }
            });
            finish(runs, block, &results, false, &mut scope);
            let Some((totals, recent)) = &recent else { return };
            let is_due = ((&col + 1) % MOST_TERMS).equals(0).binary(Or, (col + 1).equals(cols));
            block.when(is_due, |block| {
                each_lane(block, |block, _| totals.settle(block, &carries, recent))
            });
        });
        finish(runs, block, &carry_runs, true, &mut scope);
    });
}

pub fn along(runs: &Runs, block: &mut Block, scan: &Scan, mut scope: Scope) {
    let (kernel, totals) = (runs.kernel, Totals::of(scan));
    block.repeat(over_tile("row", "rows"), |block, _| {
        let roots = [&scan.first[..], &scan.operands, &kernel.point_roots()].concat();
        runs.define(block, &roots, Level::Outer, &mut scope);
        let first = scan.first.iter().map(|&id| runs.variables.value(id));
        let carries = variables(block, "carry", first.collect());
        let recent =
            totals.as_ref().map(|own| (own, variables(block, "recent", own.identity.clone())));
        runs.each_run(block, [0.into(), kernel.cols.into()], |block| {
            let mut scope = scope.clone();
            let operands = stage(runs, block, "operand", &scan.operands, &mut scope);
            let (operands, results) = (values(&at(&operands, "i")), declare_results(block, scan));
            match &recent {
                Some((totals, recent)) => {
                    in_stretches(block, scan, totals, [&carries, recent], operands, &results)
                }
                None => each_lane(block, |block, _| {
                    let all = step(block, scan, &carries, operands);
                    assign(block, &at(&results, "i"), all);
                }),
            }
            finish(runs, block, &results, false, &mut scope);
        });
        recent.iter().for_each(|(totals, recent)| totals.settle(block, &carries, recent));
        for sink in passes::stores(kernel, true) {
            runs.finish_point(block, &sink, carries[kernel.last_carry(sink.value)].get());
        }
    });
}

/// The steps of a run. Totals are joined from the shortest outwards, so that those of terms that are
/// not negative never fall.
fn in_stretches(
    block: &mut Block,
    scan: &Scan,
    totals: &Totals,
    [settled, recent]: [&[Place]; 2],
    operands: Vec<Term>,
    results: &[Place],
) {
    let (count, results) = (Term::named("n"), at(results, "i"));
    let within = &results[..settled.len()];
    let [own, before] = ["of_stretch", "before"]
        .map(|name| declare_runs(block, name, settled.iter().map(|carry| carry.ty)));
    let (own, before) = (at(&own, "stretch"), at(&before, "i"));
    let reaching = |turn: Term| Loop::new("stretch", 0, (&count - turn + (STRETCH - 1)) / STRETCH);
    block.repeat(reaching(0.into()), |block, _| assign(block, &own, totals.identity.clone()));
    block.repeat(Loop::new("turn", 0, STRETCH), |block, turn| {
        block.repeat(reaching(turn.clone()), |block, stretch| {
            block.define("i", stretch * STRETCH + turn);
            let all = step(block, scan, &own, operands);
            assign(block, within, all);
        });
    });
    block.repeat(reaching(0.into()), |block, stretch| {
        let start = stretch * STRETCH;
        // A run has room for whole stretches.
        block.repeat(Loop::new("turn", 0, STRETCH), |block, turn| {
            block.define("i", start + turn);
            assign(block, &before, values(recent));
        });
        let after = totals.joined(block, recent, values(&own));
        assign(block, recent, after);
    });
    each_lane(block, |block, _| {
        let since = totals.joined(block, &before, values(within));
        totals.give(block, &results, settled, since);
    });
    let period = |at: Term| at / (MOST_TERMS * STRETCH);
    let is_due = period(Term::named("at")).lt(period(Term::named("at") + count));
    block.when(is_due, |block| totals.settle(block, settled, recent));
}

/// Moves the carries past a point, and gives all of the step's results.
fn step(block: &mut Block, scan: &Scan, carries: &[Place], operands: Vec<Term>) -> Vec<Term> {
    let arguments = [values(carries), operands].concat();
    let results = scan.step.inline(block, "t", &arguments);
    assign(block, carries, results.clone());
    results
}

/// Leaves each of some values in a run of its own.
fn stage(
    runs: &Runs,
    block: &mut Block,
    name: &str,
    ids: &[ValueId],
    scope: &mut Scope,
) -> Vec<Place> {
    let terms = Vec::from_iter(ids.iter().map(|&id| runs.variables.value(id)));
    let arrays = declare_runs(block, name, terms.iter().map(|term| term.ty));
    runs.define(block, ids, Level::Middle, scope);
    runs.lanes(block, ids, scope, |block, _| assign(block, &at(&arrays, "i"), terms));
    arrays
}

/// Makes the stores of each line, or else those of each point.
fn finish(runs: &Runs, block: &mut Block, results: &[Place], is_per_row: bool, scope: &mut Scope) {
    let accumulators = values(&at(results, "i"));
    let sinks = passes::stores(runs.kernel, is_per_row);
    Runs { accumulators, ..runs.clone() }.run(block, &sinks, scope);
}

fn declare_results(block: &mut Block, scan: &Scan) -> Vec<Place> {
    let dtypes = scan.step.results.iter().map(|&id| scan.step.values[id as usize].dtype);
    declare_runs(block, "result", dtypes.map(Type::holding))
}

fn declare_runs(block: &mut Block, name: &str, types: impl Iterator<Item = Type>) -> Vec<Place> {
    let run = |(number, ty)| run_of(format!("{name}{number}"), ty);
    types.enumerate().map(run).inspect(|run| block.declare(run)).collect()
}

fn variables(block: &mut Block, name: &str, values: Vec<Term>) -> Vec<Place> {
    let variable = |(number, value): (usize, Term)| {
        let variable = Place::new(format!("{name}{number}"), value.ty);
        block.declare(&variable);
        block.assign(&variable, value);
        variable
    };
    values.into_iter().enumerate().map(variable).collect()
}

fn assign(block: &mut Block, places: &[Place], values: impl IntoIterator<Item = Term>) {
    places.iter().zip(values).for_each(|(place, value)| block.assign(place, value));
}

fn values(places: &[Place]) -> Vec<Term> {
    places.iter().map(Place::get).collect()
}

/// The element of each run that a variable numbers.
fn at(runs: &[Place], counter: &str) -> Vec<Place> {
    runs.iter().map(|run| run.at(Term::named(counter))).collect()
}
