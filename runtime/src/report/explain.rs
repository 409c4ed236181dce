//! Each entry point's kernels, without running them.

use std::collections::HashSet;
use std::fmt::Write;

use tensorweld_ir::TensorSpec;
use tensorweld_ir::plan::{Plan, Routine};

use super::origin::{self, Origin};
use super::{Summary, metric};
use crate::backend::{EntryRoutine, Sizes};
use crate::machine::Machine;

pub(crate) fn explain(machine: &Machine) -> String {
    let (schema, plan) = (&*machine.schema, &*machine.outline);
    let bounds: Vec<i64> = schema.sizes.iter().map(|size| size.max).collect();
    let sizes = Sizes { schema, values: &bounds };

    let mut text = format!("On {:?}", machine.device);
    for size in &schema.sizes {
        let _ = write!(text, ", with {} at {}", size.name, size.max);
    }
    for (kind, messages) in [("warning", &schema.warnings), ("note", &schema.notes)] {
        for (site, message) in messages {
            let _ = write!(text, "\n{kind}: {message}, at {}", schema.sites[*site as usize]);
        }
    }
    for (entry, signature) in schema.entries.iter().enumerate() {
        text += &section(&signature.name, plan, EntryRoutine { entry, class: None }, sizes);
        for (place, own) in plan.classes.iter().enumerate().filter(|(_, own)| own.entry == entry) {
            let largest = own.class.largest_call(schema.sizes.iter().rev());
            let values = Vec::from_iter(largest.iter().rev().map(|size| size.max));
            let name = format!("{} where {}", signature.name, own.class);
            let call = EntryRoutine { entry, class: Some(place) };
            text += &section(&name, plan, call, Sizes { schema, values: &values });
        }
    }
    text
}

fn section(name: &str, plan: &Plan<Summary>, call: EntryRoutine, sizes: Sizes) -> String {
    let routine = call.of(plan);
    let [state, passed] = resident_bytes(plan, call, sizes).map(|bytes| bytes as f64);
    let (arena, count) = (sizes.eval(routine.arena_bytes) as f64, routine.steps.len());
    let [peak, state, arena] = [state + arena + passed, state, arena].map(|n| metric(n, "B"));
    let mut text = format!(
        "\n\n{name}: {count} kernels, {peak} at its peak ({state} of state, {arena} of temporaries)"
    );
    text += &kernels(routine, plan, sizes);
    origin::cliffs(routine, sizes.schema).iter().for_each(|cliff| _ = write!(text, "\n  {cliff}"));
    text
}

/// A line for each kernel. Kernels that come again and again from the same lines, as a stack of
/// layers' do, are listed once.
fn kernels(routine: &Routine<Summary>, plan: &Plan<Summary>, sizes: Sizes) -> String {
    let width = routine.steps.iter().map(|step| step.kernel.len()).max().unwrap_or(0);
    let work = |(place, Summary { kernel, cost, .. }): (usize, &Summary)| {
        let moved = metric(sizes.eval(cost.bytes) as f64, "B");
        let flops = metric(sizes.eval(cost.flops) as f64, "FLOP");
        let turns = match sizes.eval(routine.turns(place)) {
            1 => String::new(),
            turns => format!("{turns} turns  "),
        };
        format!("{kernel:width$} {moved:>8} {flops:>11}  {turns}")
    };
    let lines = Vec::from_iter(routine.steps.iter().enumerate().map(work));
    let alike = Vec::from_iter(lines.iter().zip(routine.steps.iter().map(|step| &step.cost.sites)));
    let (mut text, mut start) = (String::new(), 0);
    while start < lines.len() {
        let (period, times) = longest_repetition(&alike[start..]);
        if times > 1 {
            let _ = write!(text, "\n  {times} times:");
        }
        for (place, line) in lines.iter().enumerate().skip(start).take(period) {
            let mut origin = Origin::default();
            for step in routine.steps[place..].iter().step_by(period).take(times) {
                origin.layers.extend(origin::layers(step, sizes.schema, plan));
                origin.sites.extend(origin::sites(step, sizes.schema));
            }
            let _ = write!(text, "\n  {} {}{origin}", if times > 1 { '|' } else { ' ' }, line);
        }
        start += period * times;
    }
    text
}

/// The length and the count of the repeated stretch that covers most of the start of `items`.
fn longest_repetition(items: &[impl PartialEq]) -> (usize, usize) {
    let times =
        |period: usize| items.chunks(period).take_while(|&next| next == &items[..period]).count();
    let repeated = (1..=items.len() / 2).rev().map(|period| (period, times(period)));
    repeated
        .filter(|&(_, times)| times > 1)
        .max_by_key(|(period, times)| period * times)
        .unwrap_or((1, 1))
}

/// The bytes of the state that an entry point uses, and those of its arguments and results.
pub(crate) fn resident_bytes(plan: &Plan<Summary>, call: EntryRoutine, sizes: Sizes) -> [i64; 2] {
    let (routine, signature) = (call.of(plan), &sizes.schema.entries[call.entry]);
    let states: Vec<&TensorSpec> =
        sizes.schema.states.iter().map(|state| &state.tensor).chain(&plan.derived).collect();
    let used: HashSet<usize> = routine.reads.iter().chain(&routine.writes).copied().collect();
    let passed = signature.inputs.iter().chain(&signature.outputs).chain(&signature.taps);
    let bytes = |spec: &TensorSpec| sizes.eval(spec.bytes());
    [used.into_iter().map(|state| bytes(states[state])).sum(), passed.map(bytes).sum()]
}
