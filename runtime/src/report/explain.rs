//! Each entry point's kernels, without running them.

use std::collections::BTreeSet;
use std::fmt::Write;

use tensorweld_ir::TensorSpec;
use tensorweld_ir::plan::Plan;

use super::{Summary, metric, source_lines};
use crate::backend::Sizes;
use crate::machine::Machine;

pub(crate) fn explain(machine: &Machine) -> String {
    let (schema, plan) = (&*machine.schema, &*machine.outline);
    let bounds: Vec<i64> = schema.sizes.iter().map(|size| size.max).collect();
    let sizes = Sizes { schema, values: &bounds };

    let mut text = format!("On {:?}", machine.device);
    for size in &schema.sizes {
        let _ = write!(text, ", with {} at {}", size.name, size.max);
    }
    for (site, warning) in &schema.warnings {
        let _ = write!(text, "\nwarning: {warning}, at {}", schema.sites[*site as usize]);
    }
    for (entry, (signature, routine)) in schema.entries.iter().zip(&plan.entries).enumerate() {
        let [state, passed] = resident_bytes(plan, entry, sizes).map(|bytes| bytes as f64);
        let arena = sizes.eval(routine.arena_bytes) as f64;
        let [peak, state, arena] = [state + arena + passed, state, arena].map(|n| metric(n, "B"));
        let (name, count) = (&signature.name, routine.steps.len());
        let _ = write!(
            text,
            "\n\n{name}: {count} kernels, {peak} at its peak ({state} of state, {arena} of temporaries)"
        );
        let width = routine.steps.iter().map(|step| step.kernel.len()).max().unwrap_or(0);
        for (place, Summary { kernel, cost }) in routine.steps.iter().enumerate() {
            let moved = metric(sizes.eval(cost.bytes) as f64, "B");
            let flops = metric(sizes.eval(cost.flops) as f64, "FLOP");
            let _ = write!(text, "\n  {kernel:width$} {moved:>8} {flops:>11}  ");
            if let Some(repeat) = routine.repeats.iter().find(|r| r.steps.contains(&place)) {
                let _ = write!(text, "{} times  ", sizes.eval(repeat.count));
            }
            text += &source_lines(cost, sizes).join(", ");
        }
    }
    text
}

/// The bytes of the state that an entry point uses, and those of its arguments and results.
pub(crate) fn resident_bytes(plan: &Plan<Summary>, entry: usize, sizes: Sizes) -> [i64; 2] {
    let (routine, signature) = (&plan.entries[entry], &sizes.schema.entries[entry]);
    let states: Vec<&TensorSpec> =
        sizes.schema.states.iter().map(|state| &state.tensor).chain(&plan.derived).collect();
    let used: BTreeSet<usize> = routine.reads.iter().chain(&routine.writes).copied().collect();
    let passed = signature.inputs.iter().chain(&signature.outputs).chain(&signature.taps);
    let bytes = |spec: &TensorSpec| sizes.eval(spec.bytes());
    [used.into_iter().map(|state| bytes(states[state])).sum(), passed.map(bytes).sum()]
}
