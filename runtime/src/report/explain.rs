//! Each entry point's kernels, without running them.

use std::collections::BTreeSet;
use std::fmt::Write;

use tensorweld_ir::{Expr, TensorSpec};

use super::{Summary, metric, source_lines};
use crate::backend::Sizes;
use crate::machine::Machine;

pub(crate) fn explain(machine: &Machine) -> String {
    let (schema, plan) = (&*machine.schema, &*machine.outline);
    let bounds: Vec<i64> = schema.sizes.iter().map(|size| size.max).collect();
    let sizes = Sizes { schema, values: &bounds };
    let bytes = |spec: &TensorSpec| {
        (sizes.eval(Expr::product(&spec.shape)) * spec.dtype.size() as i64) as f64
    };
    let states: Vec<&TensorSpec> =
        schema.states.iter().map(|state| &state.tensor).chain(&plan.derived).collect();

    let mut text = format!("On {:?}", machine.device);
    for size in &schema.sizes {
        let _ = write!(text, ", with {} at {}", size.name, size.max);
    }
    for (signature, routine) in schema.entries.iter().zip(&plan.entries) {
        let used: BTreeSet<usize> = routine.reads.iter().chain(&routine.writes).copied().collect();
        let state: f64 = used.into_iter().map(|state| bytes(states[state])).sum();
        let passed: f64 = signature.inputs.iter().chain(&signature.outputs).map(bytes).sum();
        let arena = sizes.eval(routine.arena_bytes) as f64;
        let [peak, state, arena] =
            [state + arena + passed, state, arena].map(|n| metric(n.abs(), "B"));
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
