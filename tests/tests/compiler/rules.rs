//! Each group of rewrite rules pays for itself, and rules that choose do so by cost.

use tensorweld_benches::program_for;
use tensorweld_codegen_cuda::{Gpu, Tier, Tuning};
use tensorweld_ir::rewrite::{Rules, choose, rewrite_with};
use tensorweld_ir::schedule::schedule;
use tensorweld_ir::{Module, Precision};
use tensorweld_tests::Cases;

use crate::module;

/// The bytes moved, the products' operations, and the scalar operations of each kernel's points.
fn work(module: &Module, rules: &[Rules]) -> [i64; 3] {
    let tuning = Tuning::default();
    let gpu = Gpu::new(Tier::Sm90a, &tuning);
    let scheduled = schedule(&choose(&rewrite_with(module, rules), &gpu, rules), &gpu);
    let calls = scheduled.plan.entries[0].steps.iter().flatten();
    calls.fold([0; 3], |[bytes, flops, scalars], call| {
        let kernel = &scheduled.kernels[call.kernel];
        let dear = kernel
            .body
            .iter()
            .filter(|value| ["pow", "div"].iter().any(|op| value.op.to_string().starts_with(op)));
        let own = (kernel.rows * kernel.cols).at_bounds() * dear.count() as i64;
        [bytes + call.cost.bytes.at_bounds(), flops + call.cost.flops.at_bounds(), scalars + own]
    })
}

#[test]
fn each_group_saves_work() {
    let idle = Rules::ALL.into_iter().filter_map(|group| {
        let ((shapes, program), mut cases) = (program_for(group), Cases::new(Precision::Bf16));
        cases.add("run", |inputs| {
            program(&Vec::from_iter(shapes.iter().map(|shape| inputs.floats(shape.to_vec()))))
        });
        let (module, others) =
            (cases.module(), Vec::from_iter(Rules::ALL.into_iter().filter(|&own| own != group)));
        let (with, without) = (work(&module, &Rules::ALL), work(&module, &others));
        (!(0..3).any(|kind| with[kind] * 11 < without[kind] * 10)).then_some((group, with, without))
    });
    assert_eq!(Vec::from_iter(idle), []);
}

#[test]
fn a_product_that_is_used_whole_is_not_computed_again_for_a_slice() {
    let flops = |is_sliced: bool| {
        let module = module(Precision::F32, |inputs| {
            let logits = inputs.floats((1, 384)).linear(inputs.floats((51865, 384)), None);
            [if is_sliced { logits.narrow(1, 0, 50257) } else { logits }.argmax(-1), logits]
        });
        work(&module, &Rules::ALL)[1]
    };
    assert_eq!([flops(true), flops(false)], [2 * 384 * 51865; 2]);
}

#[test]
fn a_chain_of_products_is_taken_in_its_cheapest_order() {
    let module = module(Precision::F32, |inputs| {
        let [a, b, c, d] =
            [(1000, 8), (8, 1000), (1000, 1000), (1000, 16)].map(|shape| inputs.floats(shape));
        [a.matmul(b).matmul(c).matmul(d)]
    });
    assert!(work(&module, &Rules::ALL)[1] <= 2 * (1000 * 1000 * 16 + 2 * 1000 * 8 * 16));
}
