//! What is computed from frozen weights alone is computed once.

use tensorweld::prelude::*;
use tensorweld_ir::Precision;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_tests::{Cases, Inputs};

/// The name and the operations of each kernel that a call runs on the CPU.
fn kernels(entry: impl FnOnce(&mut Inputs, Tensor) -> Tensor) -> Vec<(String, i64)> {
    let mut cases = Cases::new(Precision::F32);
    let weights = Param::new(Tensor::randn((2, 256, 256)));
    cases.weights([weights.slot()]);
    cases.add("run", |inputs| [entry(inputs, weights.get())]);
    let schedule =
        tensorweld_ir::schedule::schedule(&rewrite(&cases.module()), &tensorweld_codegen_cpu::Cpu);
    let calls = schedule.plan.entries[0].steps.iter().flatten();
    calls
        .map(|call| (schedule.kernels[call.kernel].name.clone(), call.cost.flops.at_bounds()))
        .collect()
}

#[test]
fn a_product_of_weights() {
    let kernels = kernels(|inputs, weights| {
        let table = weights.select(0, 0).layer_norm(None, None, 1e-5);
        inputs.floats((8, 256)).matmul(table.linear(weights.select(0, 1), None).t())
    });
    assert_eq!(kernels, [("matmul".to_owned(), 2 * 8 * 256 * 256)]);
}

#[test]
fn a_part_of_a_weight_that_a_loop_multiplies_by() {
    let kernels = kernels(|inputs, weights| {
        let weight = weights.select(0, 1);
        let turn = |h: Tensor, x: Tensor| ((h.linear(weight, None) + x).tanh(), ());
        scan(inputs.floats((1, 256)), inputs.floats((9, 1, 256)), turn).0
    });
    assert!(kernels.iter().any(|own| own.0.starts_with("matvec")), "{kernels:?}");
}
