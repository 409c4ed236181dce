//! Attention's modifiers and widths, over several tiles, against the reference interpreter.

use tensorweld::prelude::*;
use tensorweld_ir::Precision;
use tensorweld_tests::{Backend, Cases, Inputs, on_each_device};

on_each_device!(masks, scores, widths, steps);

const T: Dim = Dim::up_to(70).named("T");
const FEW: Dim = Dim::up_to(3).named("FEW");
const HIDDEN: f64 = f64::NEG_INFINITY;

/// Small enough that rounding a probability to 16 bits disturbs the gradients little.
fn heads(inputs: &mut Inputs, shape: impl Into<Shape>) -> Tensor {
    inputs.floats(shape) * 0.5
}

/// The value, and each operand's gradient for a random one of its own.
fn with_gradients<const N: usize>(
    inputs: &mut Inputs,
    value: Tensor,
    operands: [Tensor; N],
) -> Vec<Tensor> {
    let loss = (value * inputs.floats(value.shape())).sum_all();
    [value].into_iter().chain(grad(loss, operands)).collect()
}

/// How far each key is behind each query.
fn age(scores: Tensor) -> Tensor {
    Tensor::arange(scores.size(2)).unsqueeze(1) - Tensor::arange(scores.size(3))
}

fn masks(backend: Backend) {
    for precision in [Precision::F32, Precision::Bf16] {
        let mut cases = Cases::new(precision);
        cases.add("window", |inputs| {
            let q = heads(inputs, (1, 2, T + 140, 16));
            let [k, v] = [(); 2].map(|()| heads(inputs, (1, 1, T + 140, 16)));
            let mut results = with_gradients(inputs, q.sliding_attention(k, v, 130), [q, k, v]);
            // The first causal queries' own gradients are differences of nearly equal bf16 values.
            if precision == Precision::Bf16 {
                results[1] = results[1].narrow(2, 16, T + 124);
            }
            results
        });
        cases.add("documents, some of which see nothing", |inputs| {
            let [q, k, v] = [(); 3].map(|()| heads(inputs, (2, 1, 256, 32)));
            let document = inputs.indices((2, 1, 256), 100).eq(0).cumsum(2);
            let keep =
                document.unsqueeze(2).eq(document.unsqueeze(3)) & document.unsqueeze(3).ne(1);
            with_gradients(inputs, q.masked_attention(k, v, keep), [q, k, v])
        });
        cases.add("a stored mask for each head", |inputs| {
            let q = heads(inputs, (1, 2, T, 16));
            let [k, v] = [(); 2].map(|()| heads(inputs, (1, 1, T + 70, 16)));
            let last = Tensor::arange(2).reshape((2, 1, 1)) * 70 + 60;
            let keep = inputs.of(DType::Bool, (2, T, T + 70)) & Tensor::arange(T + 70).lt(last);
            with_gradients(inputs, q.masked_attention(k, v, keep), [q, k, v])
        });
        cases.add("made outside a checkpoint", |inputs| {
            let [q, k, v] = [(); 3].map(|()| heads(inputs, (1, 1, 150, 16)));
            let is_near = Tensor::arange(150)
                .unsqueeze(1)
                .gt(Tensor::arange(150) - inputs.indices((), 30) - 40);
            let mask = is_near.where_cond(0.0, HIDDEN);
            let result = checkpoint(q, |q| (q.matmul(k.t()) * 0.25 + mask).softmax(-1).matmul(v));
            with_gradients(inputs, result, [q, k, v])
        });
        cases.check(backend);
    }
}

fn scores(backend: Backend) {
    for precision in [Precision::F32, Precision::Bf16] {
        let mut cases = Cases::new(precision);
        cases.add("a learned bias under a cap", |inputs| {
            let [q, k, v] = [(); 3].map(|()| heads(inputs, (1, 2, T + 30, 16)));
            let bias = inputs.floats((2, T + 30, T + 30));
            let score =
                |s: Tensor| ((s * 0.25 + bias).tanh() * 2.0).masked_fill(age(s).lt(-9), HIDDEN);
            with_gradients(inputs, q.attention_with(k, v, None, 0.0, score), [q, k, v, bias])
        });
        cases.add("a score that is NaN where it is hidden", |inputs| {
            let [q, k, v] = [(); 3].map(|()| heads(inputs, (1, 1, 150, 16)));
            let score = |s: Tensor| (s / (age(s) + 4).sqrt()).masked_fill(age(s).lt(-3), HIDDEN);
            with_gradients(inputs, q.attention_with(k, v, None, 0.0, score), [q, k, v])
        });
        cases.add("dropout and sinks", |inputs| {
            let (q, sinks) = (heads(inputs, (2, 2, T, 16)), inputs.floats(2) + 3.0);
            let [k, v] = [(); 2].map(|()| heads(inputs, (2, 1, 70, 16)));
            let result = q.attention_with(k, v, Some(sinks), 0.25, |s| s * 0.25);
            // With a random gradient, the sinks' would be a sum that cancels.
            let mut results = with_gradients(inputs, result, [q, k, v]);
            results.push(grad(result.to_dtype(DType::F32).square().sum_all(), sinks));
            results
        });
        cases.check(backend);
    }
}

fn widths(backend: Backend) {
    for (precision, all) in [
        (Precision::Bf16, &[(8, 8), (40, 72), (192, 128), (256, 256)][..]),
        (Precision::Tf32, &[(64, 64), (20, 44)]),
        (Precision::F32, &[(136, 128)]),
    ] {
        let mut cases = Cases::new(precision);
        for &(width, value_width) in all {
            cases.add(&format!("{width} and {value_width}"), |inputs| {
                let [q, k] = [37, 83].map(|length| heads(inputs, (1, 1, length, width)));
                let v = heads(inputs, (1, 1, 83, value_width));
                with_gradients(inputs, q.attention(k, v), [q, k, v])
            });
        }
        cases.check(backend);
    }
}

fn steps(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    cases.add("a biased window over slots that hold NaN", |inputs| {
        let (q, sinks) = (heads(inputs, (2, 2, FEW, 32)), inputs.floats(2));
        let start = inputs.indices((2, 1, 1, 1), 290);
        let is_stale = Tensor::arange(300).unsqueeze(1).ge(start + FEW);
        let k = heads(inputs, (2, 1, 300, 32)).masked_fill(is_stale, f64::NAN);
        let score = |s: Tensor| {
            let age = age(s) + start;
            (s * 0.2 - age * 0.01).masked_fill(age.lt(0) | age.ge(100), HIDDEN)
        };
        [q.attention_with(k, heads(inputs, (2, 1, 300, 32)), Some(sinks), 0.0, score)]
    });
    cases.add("enough heads to share their keys", |inputs| {
        let q = heads(inputs, (50, 16, 1, 8));
        let [k, v] = [(); 2].map(|()| heads(inputs, (50, 4, 21, 8)));
        let keep = inputs.of(DType::Bool, (16, 1, 21));
        [q.attention(k, v), q.masked_attention(k, v, keep)]
    });
    cases.add("with gradients", |inputs| {
        let (q, bias) = (heads(inputs, (1, 2, FEW, 16)), inputs.floats((2, 1, 90)));
        let [k, v] = [(); 2].map(|()| heads(inputs, (1, 2, 90, 16)));
        with_gradients(inputs, q.biased_attention(k, v, bias), [q, k, v, bias])
    });
    cases.check(backend);
}

/// These fill an H100, and so get sm_90a's large tiles, and more tasks than it has blocks.
#[test]
#[ignore = "needs a GPU"]
fn the_gpu_tiers_agree_on_many_tasks() {
    let mut cases = Cases::new(Precision::Bf16);
    for (count, length, width) in [(200, 197, 16), (24, 2200, 16), (52, 500, 72), (52, 500, 136)] {
        cases.add(&format!("{count} heads of {length} by {width}"), |inputs| {
            let q = heads(inputs, (2, count / 2, length, width));
            let [k, v] = [(); 2].map(|()| heads(inputs, (2, count / 2, length, width)));
            let mut results = with_gradients(inputs, q.attention(k, v), [q, k, v]);
            // The first causal queries' own results are large, and so are their roundings.
            let causal = with_gradients(inputs, q.causal_attention(k, v), [q, k, v]);
            results.extend(causal.iter().map(|own| own.narrow(2, 100, length - 100)));
            results
        });
    }
    cases.add("groups under a mask that hides whole tasks", |inputs| {
        let q = heads(inputs, (6, 16, 700, 16));
        let [k, v] = [(); 2].map(|()| heads(inputs, (6, 8, 700, 16)));
        let part = Tensor::arange(700).unsqueeze(1);
        let keep = (part / 300).floor().eq((part.t() / 300).floor()) & part.lt(600);
        with_gradients(inputs, q.masked_attention(k, v, keep), [q, k, v])
    });
    cases.compare([Backend::Gpu, Backend::GpuPortable]);
}
