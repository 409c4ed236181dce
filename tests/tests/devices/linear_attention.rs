//! Linear attention's passes against their bodies, and those against the plain recurrence.

use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::Precision;
use tensorweld_tests::{Backend, Cases, Inputs, on_each_device};

use crate::kernels::with_gradients;

on_each_device!(
    chunks_follow_the_recurrence,
    odd_heads_in_f32,
    odd_heads_in_bf16,
    wide_heads,
    chunks_nest
);

const B: Dim = Dim::up_to(2).named("B");
const T: Dim = Dim::up_to(140).named("T");

/// Queries, keys, values, log-decays, rates and a state. Keys have about unit length.
fn operands(inputs: &mut Inputs, (batch, length): (Dim, Dim), sizes: [usize; 4]) -> [Tensor; 6] {
    let [groups, heads, width, values] = sizes;
    let [q, k] = [(); 2]
        .map(|()| inputs.floats((batch, length, groups, width)) * (0.75 / width as f64).sqrt());
    let v = inputs.floats((batch, length, heads, values));
    let [steps, rates] = [(); 2].map(|()| inputs.floats((batch, length, heads)).sigmoid());
    let [q, k, v, log_decays, rates] = [q, k, v, steps * -0.05, rates].map(|x| x.transpose(1, 2));
    [q, k, v, log_decays, rates, inputs.floats((batch, heads, values, width))]
}

fn attend(given: [Tensor; 6], corrects: bool) -> Tensor {
    let [q, k, v, log_decays, rates, state] = given;
    joined(q.linear_attention(k, v, log_decays, corrects.then_some(rates), Some(state)))
}

fn joined((out, last): (Tensor, Tensor)) -> Tensor {
    Tensor::cat([out.to_dtype(DType::F32), last.t()], 2)
}

fn position_by_position(given: [Tensor; 6], corrects: bool) -> Tensor {
    let [q, k, v, log_decays, rates, state] = given;
    let copies = v.size(1).bound() / k.size(1).bound();
    let [q, k] = [q, k].map(|x| x.repeat_interleave(copies, 1).unsqueeze(3));
    let sequences = [q, k, v, log_decays.unsqueeze(3), rates.unsqueeze(3)].map(|x| x.movedim(2, 0));
    let (last, all) = scan(state, sequences, |state, [q, k, v, log_decay, rate]| {
        let state = state * log_decay.exp().unsqueeze(3);
        let update = if corrects { rate * (v - (state * k).sum(3)) } else { v };
        let state = state + update.unsqueeze(3) * k;
        (state, (state * q).sum(3))
    });
    joined((all.movedim(0, 2), last))
}

/// The interpreter runs the passes' own bodies, so the model itself compares them with the recurrence.
fn chunks_follow_the_recurrence(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    for (name, length) in [("chunks", T), ("one position", Dim::from(1))] {
        for corrects in [false, true] {
            cases.add(&format!("{name}, corrects: {corrects}"), |inputs| {
                let mut given = operands(inputs, (B, length), [1, 2, 8, 4]);
                let is_reset = (Tensor::arange(length) % 125).eq(124);
                given[3] = given[3].masked_fill(is_reset, f64::NEG_INFINITY);
                let [ours, plain] = [attend, position_by_position]
                    .map(|way| with_gradients(way(given, corrects), given));
                let is_wrong = |(ours, plain): (&Tensor, Tensor)| {
                    !(*ours - plain).abs().le(plain.abs() * 1e-4 + 2e-4)
                };
                let faults = ours
                    .iter()
                    .zip(plain)
                    .map(|pair| is_wrong(pair).to_dtype(DType::I64).sum_all());
                // Looking up any count but zero fails the call.
                [Tensor::ones(1).index_select(0, Tensor::stack(faults, 0))]
            });
        }
    }
    cases.check(backend);
}

/// Each shape is the groups, the heads and the two widths, and whether it follows the delta rule.
fn check_shapes(backend: Backend, precision: Precision, shapes: &[([usize; 4], bool)]) {
    let mut cases = Cases::new(precision);
    for &(sizes, corrects) in shapes {
        cases.add(&format!("{sizes:?}, corrects: {corrects}"), |inputs| {
            let given = operands(inputs, (B, T), sizes);
            with_gradients(attend(given, corrects), given)
        });
    }
    cases.check(backend);
}

fn odd_heads_in_f32(backend: Backend) {
    check_shapes(backend, Precision::F32, &[([1, 2, 24, 72], true)]);
    check_shapes(backend, Precision::Tf32, &[([2, 4, 40, 72], false)]);
}

fn odd_heads_in_bf16(backend: Backend) {
    let shapes = [([1, 2, 24, 72], true), ([2, 4, 40, 72], false), ([1, 1, 5, 3], false)];
    check_shapes(backend, Precision::Bf16, &shapes);
}

fn wide_heads(backend: Backend) {
    check_shapes(backend, Precision::Bf16, &[([1, 1, 128, 128], true), ([1, 1, 144, 16], true)]);
}

fn chunks_nest(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    cases.add("in a checkpoint, with no state", |inputs| {
        // With one position, the decay's gradient would be nothing but rounding errors.
        let [q, k, v, log_decays, rates, _] = operands(inputs, (1.into(), T + 2), [1, 1, 4, 4]);
        let out =
            checkpoint((q, k), |(q, k)| q.linear_attention(k, v, log_decays, Some(rates), None).0);
        with_gradients(out, [q, k, v, log_decays, rates])
    });
    cases.add("a second derivative", |inputs| {
        let given = operands(inputs, (1.into(), 70.into()), [1, 1, 4, 4]);
        let first = grad(attend(given, false).square().sum_all(), given[1]);
        with_gradients(first, [given[0], given[2]])
    });
    cases.check(backend);
}

#[test]
fn explain_says_which_widths_have_no_kernel() {
    let cliffs = |precision, tier, width, values| {
        let mut cases = Cases::new(precision);
        cases.add("train", |inputs| {
            let given = operands(inputs, (1.into(), 128.into()), [1, 1, width, values]);
            with_gradients(attend(given, true), given)
        });
        compile(&cases.module(), tier).plan.entries.swap_remove(0).cliffs
    };
    for tier in Tier::ALL {
        assert_eq!(cliffs(Precision::Bf16, tier, 256, 512), []);
        assert!(cliffs(Precision::Bf16, tier, 20, 64)[0].message.contains("keys of width 20"));
    }
    assert_eq!(cliffs(Precision::F32, Tier::Sm90a, 128, 128), []);
}

#[test]
#[should_panic(expected = "the convolution's state is [1, 4, 8], not [1, 3, 8]")]
fn a_state_of_the_wrong_length_is_refused() {
    let mut cases = Cases::new(Precision::F32);
    let mixer = tensorweld::nn::Mamba2::new(2, 2, 2, 2, 1);
    cases.weights(mixer.params().iter().map(|own| own.slot()));
    cases.add("resume", |inputs| {
        [mixer.resume(inputs.floats((1, 3, 2)), (Tensor::zeros((1, 4, 8)), mixer.blank(1).1)).0]
    });
}
