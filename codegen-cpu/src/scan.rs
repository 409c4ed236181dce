//! A scan's loops. For each run, one computes the operands, one takes the steps and one uses their
//! results, so that the first and the last vectorise even where the steps cannot.

use tensorweld_ir::kernel::{Join, Scan, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Point, Term, Type};

use crate::names::{over_tile, run_of};
use crate::passes::{self, Scope};
use crate::runs::{Level, Runs, each_lane};

/// Running totals start afresh this often. Processors overlap such short chains, and little rounding
/// builds up along them.
const STRETCH: i64 = 16;

/// Lines that lie side by side take each step together, in vectors.
pub fn across(runs: &Runs, block: &mut Block, scan: &Scan, rows: [Term; 2], mut scope: Scope) {
    runs.each_run(block, rows, |block| {
        let carries = stage(runs, block, "carry", &scan.first, &mut scope);
        let at_lane = |arrays: &[Place]| Vec::from_iter(arrays.iter().map(lane_of));
        block.repeat(Loop::new("col", 0, runs.kernel.cols), |block, _| {
            let (results, mut scope) = (declare_results(block, scan), scope.clone());
            runs.define(block, &scan.operands, Level::Middle, &mut scope);
            runs.lanes(block, &scan.operands, &scope, |block, _| {
                let operands = scan.operands.iter().map(|&id| runs.variables.value(id));
                let all = step(block, scan, &at_lane(&carries), operands);
                assign(block, &at_lane(&results), all);
            });
            finish(runs, block, &results, false, &mut scope);
        });
        finish(runs, block, &carries, true, &mut scope);
    });
}

pub fn along(runs: &Runs, block: &mut Block, scan: &Scan, mut scope: Scope) {
    let kernel = runs.kernel;
    block.repeat(over_tile("row", "rows"), |block, _| {
        let roots = [&scan.first[..], &scan.operands, &kernel.point_roots()].concat();
        runs.define(block, &roots, Level::Outer, &mut scope);
        let first = scan.first.iter().map(|&id| runs.variables.value(id));
        let carries = variables(block, "carry", first);
        runs.each_run(block, [0.into(), kernel.cols.into()], |block| {
            let mut scope = scope.clone();
            let operands = stage(runs, block, "operand", &scan.operands, &mut scope);
            let operands = operands.iter().map(|run| lane_of(run).get());
            let results = declare_results(block, scan);
            match scan.join.as_ref().zip(scan.totals()) {
                Some((join, totals)) => {
                    in_stretches(block, scan, join, &totals, &carries, operands, &results)
                }
                None => each_lane(block, |block, _| {
                    let all = step(block, scan, &carries, operands);
                    assign(block, &Vec::from_iter(results.iter().map(lane_of)), all);
                }),
            }
            finish(runs, block, &results, false, &mut scope);
        });
        for sink in passes::stores(kernel, true) {
            runs.finish_point(block, &sink, carries[kernel.last_carry(sink.value)].get());
        }
    });
}

/// The steps of a run, for a scan whose results are these running `totals`.
fn in_stretches(
    block: &mut Block,
    scan: &Scan,
    join: &Join,
    totals: &[usize],
    carries: &[Place],
    operands: impl Iterator<Item = Term>,
    results: &[Place],
) {
    let dtype = scan.step.values[scan.step.results[0] as usize].dtype;
    let identity = || join.identity.iter().map(|&value| Term::literal(value, dtype));
    let joined = |block: &mut Block, earlier: &[Place], later: &[Place]| {
        let arguments = Vec::from_iter(earlier.iter().chain(later).map(Place::get));
        join.combine.inline(block, "j", &arguments)
    };
    let at_lane = Vec::from_iter(results.iter().map(lane_of));
    let (count, of_run) = (Term::named("n"), variables(block, "of_run", identity()));
    block.repeat(Loop::new("start", 0, &count).step_by(STRETCH), |block, start| {
        let of_stretch = variables(block, "of_stretch", identity());
        block.repeat(Loop::new("i", &start, (&start + STRETCH).min(count)), |block, _| {
            step(block, scan, &of_stretch, operands);
            let so_far = joined(block, &of_run, &of_stretch);
            assign(block, &at_lane, so_far);
        });
        let so_far = joined(block, &of_run, &of_stretch);
        assign(block, &of_run, so_far);
    });
    each_lane(block, |block, _| {
        let whole = joined(block, carries, &at_lane[..carries.len()]);
        assign(block, &at_lane[carries.len()..], totals.iter().map(|&own| whole[own].clone()));
    });
    let whole = joined(block, carries, &of_run);
    assign(block, carries, whole);
}

/// Moves the carries past a point, and gives all of the step's results.
fn step(
    block: &mut Block,
    scan: &Scan,
    carries: &[Place],
    operands: impl Iterator<Item = Term>,
) -> Vec<Term> {
    let arguments = Vec::from_iter(carries.iter().map(Place::get).chain(operands));
    let results = scan.step.inline(block, "t", &arguments);
    assign(block, carries, results.clone());
    results
}

/// Leaves each of some values in a run of its own.
fn stage(
    runs: &Runs,
    block: &mut Block,
    name: &str,
    values: &[ValueId],
    scope: &mut Scope,
) -> Vec<Place> {
    let terms = Vec::from_iter(values.iter().map(|&id| runs.variables.value(id)));
    let arrays = declare_runs(block, name, terms.iter().map(|term| term.ty));
    runs.define(block, values, Level::Middle, scope);
    runs.lanes(block, values, scope, |block, _| {
        assign(block, &Vec::from_iter(arrays.iter().map(lane_of)), terms)
    });
    arrays
}

/// Makes the stores of each line, or else those of each point.
fn finish(runs: &Runs, block: &mut Block, results: &[Place], is_per_row: bool, scope: &mut Scope) {
    let accumulators = results.iter().map(|run| lane_of(run).get()).collect();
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

fn variables(block: &mut Block, name: &str, values: impl Iterator<Item = Term>) -> Vec<Place> {
    let variable = |(number, value): (usize, Term)| {
        let variable = Place::new(format!("{name}{number}"), value.ty);
        block.declare(&variable);
        block.assign(&variable, value);
        variable
    };
    values.enumerate().map(variable).collect()
}

fn assign(block: &mut Block, places: &[Place], values: impl IntoIterator<Item = Term>) {
    places.iter().zip(values).for_each(|(place, value)| block.assign(place, value));
}

fn lane_of(run: &Place) -> Place {
    run.at(Term::named("i"))
}
