//! Routing gives what running every expert gives, and costs what the chosen ones cost.

use tensorweld::__private::named_slots;
use tensorweld::nn::{MixtureOfExperts, Routing};
use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::interpret::Interpreter;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Literal, Precision};
use tensorweld_tests::{Cases, assert_close};

use crate::module;

fn routed([x, matrices, gates]: [Tensor; 3], chosen: Tensor) -> Tensor {
    let routing = Routing::new(chosen, matrices.size(0).bound());
    routing.combine(routing.matmul(routing.dispatch(x), matrices).tanh(), gates)
}

fn dense([x, matrices, gates]: [Tensor; 3], chosen: Tensor) -> Tensor {
    let shares = (chosen.one_hot(matrices.size(0)) * gates.unsqueeze(2)).sum(1);
    (x.matmul(matrices).tanh() * shares.t().unsqueeze(2)).sum(0)
}

#[test]
fn routing_keeps_values_and_two_derivatives() {
    // Even, all to one expert, and with many left out.
    for (tokens, experts, used) in [(1, 4, 4), (9, 4, 4), (300, 3, 3), (300, 3, 1), (20, 16, 5)] {
        let mut random = fastrand::Rng::with_seed(1);
        let mut values =
            Vec::from([tokens * 3, experts * 3 * 2, tokens * 2].map(|count| {
                Vec::from_iter((0..count).map(|_| Literal::Float(random.f32() - 0.5)))
            }));
        values.push(
            (0..tokens * 2).map(|_| Literal::Int(experts - 1 - random.i64(0..used))).collect(),
        );
        let [got, wanted] = [routed, dense].map(|mix| {
            let module = module(Precision::F32, |inputs| {
                let (x, matrices) = (inputs.floats((tokens, 3)), inputs.floats((experts, 3, 2)));
                let operands = [x, matrices, inputs.floats((tokens, 2))];
                let y = mix(operands, inputs.indices((tokens, 2), experts));
                let [dx, d_matrices, d_gates] = grad(y.square().sum_all(), operands);
                let [second, _, third] = grad(d_matrices.square().sum_all(), operands);
                [y, dx, d_matrices, d_gates, second, third]
            });
            Interpreter::new(&module, 1).unwrap().call(0, &|_| 0, &values).unwrap()
        });
        for (got, wanted) in got.iter().zip(&wanted) {
            let [got, wanted] =
                [got, wanted].map(|all| Vec::from_iter(all.iter().map(|x| x.as_f32())));
            assert_close(&format!("{tokens} tokens"), &got, &wanted, 1e-4);
        }
    }
}

#[test]
fn work_follows_the_choices_and_not_the_experts() {
    let flops = |tokens: i64, experts: i64| {
        let module = module(Precision::Bf16, |inputs| {
            let operands = [
                inputs.floats((tokens, 256)),
                inputs.floats((experts, 256, 256)),
                inputs.floats((tokens, 2)),
            ];
            grad(routed(operands, inputs.indices((tokens, 2), experts)).sum_all(), operands)
        });
        let plan = compile(&rewrite(&module), Tier::Sm90a).plan;
        plan.entries[0].steps.iter().map(|launch| launch.cost.flops.at_bounds()).sum::<i64>()
    };
    for (tokens, experts) in [(1, 64), (16384, 8), (16384, 64)] {
        let needed = 3 * 2 * tokens * 2 * 256 * 256;
        assert!(flops(tokens, experts) <= needed * 3 / 2, "{tokens} tokens, {experts} experts");
    }
}

#[test]
fn one_token_moves_only_its_experts_matrices() {
    let module = module(Precision::F32, |inputs| {
        let routing = Routing::new(inputs.indices((1, 2), 64), 64);
        [routing.matmul(routing.dispatch(inputs.floats((1, 256))), inputs.floats((64, 256, 256)))]
    });
    let plan = compile(&rewrite(&module), Tier::Sm90a).plan;
    let moved: i64 = plan.entries[0].steps.iter().map(|launch| launch.cost.bytes.at_bounds()).sum();
    assert_eq!(moved / (256 * 256 * 4), 2);
}

#[test]
fn choosing_experts_from_a_cache_does_not_copy_it() {
    const POSITIONS: i64 = 1 << 16;
    let mut cases = Cases::new(Precision::F32);
    let state = (MixtureOfExperts::new(16, 8, 4, 2), Buffer::new(Tensor::zeros((POSITIONS, 16))));
    cases.weights(named_slots(0, "state", &state).into_iter().map(|(_, slot)| slot));
    let (layer, cache) = state;
    for tokens in [1, 9] {
        cases.add(&format!("{tokens} tokens"), |inputs| {
            let (x, start) = (inputs.floats((tokens, 16)), inputs.indices((), 9));
            cache.set(cache.get().write_at(0, start, x));
            [layer.forward(cache.get().narrow(0, 0, tokens))]
        });
    }
    for entry in compile(&rewrite(&cases.module()), Tier::Sm90a).plan.entries {
        assert!(entry.arena_bytes.upper_bound() < POSITIONS * 16);
        assert!(
            entry.steps.iter().all(|launch| launch.cost.bytes.at_bounds() < POSITIONS * 16 * 8)
        );
    }
}

#[test]
#[should_panic(expected = "the gates are [3], but the choices are [3, 1]")]
fn gates_must_have_the_shape_of_the_choices() {
    module(Precision::F32, |inputs| {
        let routing = Routing::new(inputs.indices((3, 1), 2), 2);
        [routing.combine(routing.dispatch(inputs.floats((3, 4))), inputs.floats(3))]
    });
}

#[test]
#[should_panic(expected = "`dispatch` takes [5, width], not [1, 6]")]
fn one_token_is_not_dispatched_as_many() {
    module(Precision::F32, |inputs| {
        [Routing::new(inputs.indices((5, 1), 2), 2).dispatch(inputs.floats((1, 6)))]
    });
}
