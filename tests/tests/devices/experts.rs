//! Routed products and mixtures of experts, against the reference interpreter.

use tensorweld::__private::named_slots;
use tensorweld::nn::{MixtureOfExperts, Routing};
use tensorweld::prelude::*;
use tensorweld_ir::Precision;
use tensorweld_tests::{Backend, Cases, on_each_device};

use crate::kernels::with_gradients;

on_each_device!(routed_products, quantised_stacks, a_layer);

const T: Dim = Dim::up_to(70).named("T");

fn routed(x: Tensor, matrices: Tensor, chosen: Tensor, gates: Tensor) -> Tensor {
    let routing = Routing::new(chosen, matrices.size(0).bound());
    routing.combine(routing.matmul(routing.dispatch(x), matrices), gates)
}

fn routed_products(backend: Backend) {
    for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
        let mut cases = Cases::new(precision);
        // Blocks of a size that changes, of whole tiles, and of one row. The last experts get nothing.
        for (tokens, experts, used, [k, n]) in
            [(T, 5, 4, [21, 40]), (400.into(), 3, 2, [136, 136]), (2.into(), 6, 5, [40, 24])]
        {
            cases.add(&format!("{tokens} tokens"), |inputs| {
                let (x, matrices) = (inputs.floats((tokens, k)), inputs.floats((experts, n, k)));
                let gates = inputs.floats((tokens, 2));
                let y = routed(x, matrices.t(), inputs.indices((tokens, 2), used), gates);
                with_gradients(y, [x, matrices])
            });
        }
        cases.check(backend);
    }
}

fn quantised_stacks(backend: Backend) {
    for dtype in [DType::F32, DType::BF16] {
        let mut cases = Cases::new(Precision::F32);
        let values = (Tensor::arange(3 * 72 * 96) * 37 % 101 - 50).reshape((3, 72, 96)) / 64.0;
        let stacks = [Quantization::Int8, Quantization::Int4]
            .map(|how| Param::new(values.to_dtype(dtype)).quantize(how));
        cases.weights(named_slots(0, "w", &stacks).into_iter().map(|(_, slot)| slot));
        for (stack, tokens) in stacks.iter().flat_map(|stack| [(stack, 1), (stack, 300)]) {
            cases.add(&format!("{tokens} tokens"), |inputs| {
                let (x, chosen) = (inputs.of(dtype, (tokens, 96)), inputs.indices((tokens, 2), 3));
                with_gradients(
                    routed(x, stack.get().t(), chosen, chosen.ones_like().to_dtype(dtype)),
                    [x],
                )
            });
        }
        cases.check(backend);
    }
}

fn a_layer(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let layer = MixtureOfExperts::new(16, 12, 6, 2).with_shared(8);
    cases.weights(named_slots(0, "layer", &layer).into_iter().map(|(_, slot)| slot));
    cases.add("with its loss", |inputs| {
        let x = inputs.floats((2, T + 1, 16));
        let weights = [layer.gate.weight, layer.experts.gate_up_proj].map(Param::get);
        with_gradients(layer.forward(x) + layer.balancing_loss(x), [x, weights[0], weights[1]])
    });
    cases.add("in a loop", |inputs| {
        let xs = inputs.floats((3, 5, 16));
        let (last, _) = scan(Tensor::zeros((5, 16)), xs, |h, x| (layer.forward(h + x), ()));
        with_gradients(last, [xs, layer.experts.down_proj.get()])
    });
    cases.check(backend);
}
