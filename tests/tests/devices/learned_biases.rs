//! The gradients of attention's learned biases, which are made for a strip of queries at a time.

use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::Precision;
use tensorweld_ir::legalize::in_strips;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_tests::{Backend, Cases, Inputs, on_each_device};

use crate::kernels::with_gradients;

on_each_device!(strips_add_up);

/// Gives attention's result, and what was learned.
type Biased = fn(&mut Inputs, [Tensor; 3]) -> (Tensor, Tensor);

fn age(q: Tensor, k: Tensor) -> Tensor {
    Tensor::arange(q.size(2)).unsqueeze(1) - Tensor::arange(k.size(2))
}

const BIASES: [(&str, Biased); 5] = [
    ("T5's table, for two layers", |inputs, [q, k, v]| {
        let (table, distance) = (inputs.floats((32, 2)), age(q, k).abs());
        let far = (distance.to_dtype(DType::F32) / 8.0).log() / 16_f64.ln() * 7.99;
        let bucket =
            distance.lt(8).where_cond(distance, (far.to_dtype(DType::I64) + 8).minimum(15));
        let bucket = bucket + age(q, k).lt(0).to_dtype(DType::I64) * 16;
        let rows = table.index_select(0, bucket.flatten(0, 1));
        let bias = rows.reshape((q.size(2), k.size(2), 2)).permute([2, 0, 1]);
        (q.biased_attention(k, v, bias).biased_attention(k, v, bias), table)
    }),
    ("slopes", |inputs, [q, k, v]| {
        let (slopes, age) = (inputs.floats((2, 1, 1)), age(q, k));
        let score = |s: Tensor| (s - slopes * 0.01 * age).masked_fill(age.lt(0), f64::NEG_INFINITY);
        (q.attention_with(k, v, None, 0.1, score), slopes)
    }),
    ("gates for each position", |inputs, [q, k, v]| {
        let gates = inputs.floats((q.size(0), 2, q.size(2), 1));
        (q.biased_attention(k, v, gates * gates.t() * 0.5), gates)
    }),
    ("a temperature", |inputs, [q, k, v]| {
        let scales = inputs.floats((2, 1, 1));
        (q.attention_with(k, v, None, 0.0, |s| s * scales), scales)
    }),
    ("each query's own table", |inputs, [q, k, v]| {
        let offsets = inputs.floats((8, 9));
        let index = (age(q, k).clamp(-4, 4) + 4).expand((q.size(0), 2, q.size(2), k.size(2)));
        (q.biased_attention(k, v, q.matmul(offsets).gather(3, index)), offsets)
    }),
];

fn trained(inputs: &mut Inputs, length: Dim, biased: Biased) -> Vec<Tensor> {
    let [q, k, v] = [2, 1, 1].map(|heads| inputs.floats((2, heads, length, 8)) * 0.5);
    let (result, learned) = biased(inputs, [q, k, v]);
    with_gradients(result, [q, learned])
}

fn strips_add_up(backend: Backend) {
    let mut cases = Cases::new(Precision::F32).after(|module| {
        let mut module = rewrite(module);
        module.entries.iter_mut().for_each(|graph| *graph = in_strips(graph, 1).unwrap());
        module
    });
    for (name, biased) in BIASES {
        cases.add(name, |inputs| trained(inputs, Dim::up_to(140).named("T") + 10, biased));
    }
    cases.check(backend);
}

#[test]
fn memory_grows_as_the_length_does() {
    for (name, biased) in BIASES {
        let arenas = [8192, 81920].map(|length| {
            let mut cases = Cases::new(Precision::Bf16);
            cases.add(name, |inputs| trained(inputs, length.into(), biased));
            let module = rewrite(&cases.module());
            let on_cpu = tensorweld_codegen_cpu::compile(&module).plan.entries[0].arena_bytes;
            [on_cpu, compile(&module, Tier::ALL[0]).plan.entries[0].arena_bytes]
                .map(|own| own.at_bounds())
        });
        assert!((0..2).all(|at| arenas[1][at] < 11 * arenas[0][at]), "{name}: {arenas:?}");
    }
}

#[test]
fn a_short_call_has_a_short_strip() {
    let [tight, generous] = [100, 16384].map(|bound| {
        let mut cases = Cases::new(Precision::F32);
        cases.add("slopes", |inputs| trained(inputs, Dim::up_to(bound).named("T"), BIASES[1].1));
        let routine = compile(&rewrite(&cases.module()), Tier::Sm90a).plan.entries.remove(0);
        routine.steps.iter().map(|launch| launch.cost.flops.eval_sizes(&|_| 10)).sum::<i64>()
    });
    assert!(generous < 3 * tight, "{generous} against {tight}");
}
