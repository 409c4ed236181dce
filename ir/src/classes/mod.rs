//! Decides which size classes an entry point has on a target, and makes their graphs.
//!
//! Kernels are chosen for the bounds of run-time sizes, and suit a much smaller call badly. The
//! candidates are a ladder of bounds on the number of rows. Each costs build time, so one is taken
//! only if it makes some call much faster than those already taken do.

mod estimate;
mod restrict;

use estimate::Estimator;
use restrict::Restriction;

use crate::graph::Graph;
use crate::rewrite::rewrite_graph;
use crate::target::Target;
use crate::{Expr, Name, Schema, SizeClass, SizeSpec};

const MOST_CLASSES: usize = 5;
/// An entry point with many distinct operations has fewer classes, so that together they have about
/// this many at most.
const MOST_OPERATIONS: usize = 64;
/// A class must make some call this many times as fast,
const LEAST_SPEEDUP: f64 = 1.25;
/// and save it this many microseconds, which is about what the host spends on any call.
const LEAST_SAVING: f64 = 10.0;

/// The classes of the entry point with this number and graph, each with its own graph. A call
/// belongs to the first that contains it.
pub fn classes(
    schema: &Schema,
    entry: usize,
    graph: &Graph,
    target: &dyn Target,
) -> Vec<(SizeClass, Graph)> {
    let signature = &schema.entries[entry];
    let mut shapes = signature.inputs.iter().flat_map(|input| &input.shape);
    if shapes.all(|size| size.as_const().is_some()) {
        return Vec::new();
    }
    let mut estimator = Estimator::new(graph, target);
    let mut candidates =
        candidates(&widest(estimator.row_sizes()), &estimator.unit_sizes(), &schema.sizes);
    let nodes = graph.with_bodies().into_iter().flat_map(|graph| &graph.nodes);
    let mut needs = Vec::from_iter(nodes.flat_map(|node| &node.shape).copied());
    needs.extend(signature.requirements.iter().map(|requirement| requirement.value));
    needs.retain(|need| !need.is_non_negative());
    needs.sort_unstable();
    needs.dedup();
    candidates.retain(|class| {
        let restriction = Restriction::to(class);
        needs.iter().all(|&need| restriction.expr(need).at_bounds() >= 0)
    });
    let with_graph = |class: SizeClass| {
        let graph = rewrite_graph(&Restriction::to(&class).graph(graph), target);
        (class, graph)
    };
    worthwhile(candidates, &schema.sizes, &mut estimator).into_iter().map(with_graph).collect()
}

/// The distinct sets that are not part of another.
fn widest(mut sets: Vec<Vec<Name>>) -> Vec<Vec<Name>> {
    sets.sort();
    sets.dedup();
    let is_part = |set: &Vec<Name>| {
        sets.iter().any(|other| other != set && set.iter().all(|name| other.contains(name)))
    };
    sets.iter().filter(|set| !is_part(set)).cloned().collect()
}

/// Smallest first. For each number of rows there is a class of any shape, and before it one for
/// each of the `units` being one.
fn candidates(products: &[Vec<Name>], units: &[Name], sizes: &[SizeSpec]) -> Vec<SizeClass> {
    let bound = |name: &Name| sizes.iter().find(|size| size.name == name.0).map_or(1, |s| s.max);
    let most_rows = |products: &[Vec<Name>]| {
        let rows = |names: &Vec<Name>| names.iter().map(bound).fold(1, i64::saturating_mul);
        products.iter().map(rows).max().unwrap_or(0)
    };
    let mut names = products.concat();
    names.sort();
    names.dedup();
    if most_rows(products) <= 1 || names.iter().any(|name| bound(name) < 1) {
        return Vec::new();
    }
    let mut all = vec![SizeClass { ones: names.clone(), products: Vec::new(), rows: 1 }];
    let ladder = std::iter::successors(Some(8), |rows: &i64| rows.checked_mul(4));
    for rows in ladder.take_while(|rows| rows / 4 < most_rows(products)) {
        for &one in names.iter().filter(|name| names.len() > 1 && units.contains(name)) {
            let others = |names: &Vec<Name>| names.iter().copied().filter(|&n| n != one).collect();
            let products = widest(products.iter().map(others).collect());
            if rows == 8 || rows / 4 < most_rows(&products) {
                all.push(SizeClass { ones: vec![one], products, rows });
            }
        }
        if rows < most_rows(products) {
            all.push(SizeClass { ones: Vec::new(), products: products.to_vec(), rows });
        }
    }
    all
}

/// A call that stands for those around it.
struct Sample {
    /// The samples of one rung of the ladder share a weight of one.
    weight: f64,
    /// Its time in each candidate that contains it, and last with no class.
    times: Vec<Option<f64>>,
}

impl Sample {
    /// In the first of the `taken` candidates that contains it.
    fn time(&self, taken: &[bool]) -> f64 {
        let times = self.times.iter().zip(taken.iter().chain([&true]));
        times.filter(|(_, taken)| **taken).find_map(|(time, _)| *time).unwrap_or(0.0)
    }
}

/// Takes one candidate after another, each time that which speeds the samples up most.
fn worthwhile(
    candidates: Vec<SizeClass>,
    sizes: &[SizeSpec],
    estimator: &mut Estimator,
) -> Vec<SizeClass> {
    let samples = samples(&candidates, sizes, estimator);
    let mut taken = vec![false; candidates.len()];
    let affordable = MOST_OPERATIONS / estimator.distinct_operations().max(1);
    for _ in 0..affordable.clamp(1, MOST_CLASSES) {
        let gain = |candidate: usize| {
            let mut with_it = taken.clone();
            with_it[candidate] = true;
            let times =
                || samples.iter().map(|sample| (sample.time(&taken), sample.time(&with_it)));
            let pays = |(old, new)| old >= new * LEAST_SPEEDUP && old >= new + LEAST_SAVING;
            let total: f64 = times()
                .zip(&samples)
                .map(|((old, new), own)| own.weight * f64::ln(old / new))
                .sum();
            (total > 0.0 && times().any(pays)).then_some((candidate, total))
        };
        // Of equals this gives the last, which holds more calls.
        let best = (0..taken.len()).filter_map(gain).max_by(|a, b| a.1.total_cmp(&b.1));
        let Some((best, _)) = best else { break };
        taken[best] = true;
    }
    candidates.into_iter().zip(taken).filter(|(_, taken)| *taken).map(|(class, _)| class).collect()
}

/// The largest calls of each candidate, with the first size as large as can be, and with the last.
fn samples(candidates: &[SizeClass], sizes: &[SizeSpec], estimator: &mut Estimator) -> Vec<Sample> {
    let mut calls: Vec<(i64, Vec<SizeSpec>)> = Vec::new();
    for class in candidates {
        let mut backwards = class.largest_call(sizes.iter().rev());
        backwards.reverse();
        for call in [class.largest_call(sizes), backwards] {
            let is_new = calls.iter().all(|(_, known)| *known != call);
            calls.extend(is_new.then_some((class.rows, call)));
        }
    }
    let planned = |class: &SizeClass| {
        let restriction = Restriction::to(class);
        estimator.choices(&|size| restriction.expr(size).at_bounds())
    };
    let mut plans = Vec::from_iter(candidates.iter().map(planned));
    plans.push(estimator.choices(&Expr::at_bounds));
    let sample = |(rows, call): &(i64, Vec<SizeSpec>)| {
        let size = |name: &str| call.iter().find(|own| own.name == name).map_or(0, |own| own.max);
        let work = estimator.call(&|expr| expr.eval_sizes(&size));
        let contains = candidates.iter().map(|class| class.contains(&size)).chain([true]);
        let times =
            contains.zip(&plans).map(|(is_in, plan)| is_in.then(|| estimator.time(&work, plan)));
        let weight = 1.0 / calls.iter().filter(|(own, _)| own == rows).count() as f64;
        Sample { weight, times: times.collect() }
    };
    calls.iter().map(sample).collect()
}
