//! Products with quantised weights, which every kernel widens as it reads them.

use tensorweld::__private::named_slots;
use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::Precision;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_tests::{Backend, Cases, on_each_device};

use crate::kernels::with_gradients;

on_each_device!(products, partial_runs, gguf_formats);

const FEW: Dim = Dim::up_to(5).named("FEW");
const T: Dim = Dim::up_to(30).named("T");

/// A matrix whose codes come out the same on every device.
fn quantised(rows: usize, cols: usize, dtype: DType, how: Quantization) -> Param {
    let steps = (Tensor::arange(rows * cols) * 37 % 101 - 50).reshape((rows, cols));
    let values = steps * (Tensor::arange(rows).unsqueeze(1) % 5 + 1);
    Param::new((values.to_dtype(DType::F32) / 1024.0).to_dtype(dtype)).quantize(how)
}

fn cases<const N: usize>(
    dtype: DType,
    shapes: [(usize, usize, Quantization); N],
    many: Dim,
) -> Cases {
    let mut cases = Cases::new(Precision::F32);
    let weights = shapes.map(|(rows, cols, how)| quantised(rows, cols, dtype, how));
    cases.weights(named_slots(0, "w", &weights).into_iter().map(|(_, slot)| slot));
    for (weight, (_, cols, how)) in weights.iter().zip(shapes) {
        cases.add(&format!("{how:?} by {cols}"), |inputs| {
            let [one, few, many] = [1.into(), FEW, many].map(|rows| inputs.of(dtype, (rows, cols)));
            let mut results = with_gradients(many.linear(weight.get(), None), [many]);
            results.extend([one, few].map(|x| x.linear(weight.get(), None)));
            results.push(many.linear(weight.get().narrow(0, 8, 16), None));
            results
        });
    }
    cases
}

fn products(backend: Backend) {
    let (int8, int4) = (Quantization::Int8, Quantization::Int4);
    for dtype in [DType::F32, DType::BF16] {
        cases(dtype, [(72, 528, int8), (72, 544, int4), (67, 75, int8)], T + 9).check(backend);
    }
}

fn gguf_formats(backend: Backend) {
    use Quantization::*;
    let shapes = [(Q8_0, 96), (Q5_0, 160), (Q4_0, 96), (Q6_K, 512), (Q5_K, 256), (Q4_K, 512)];
    let shapes = shapes.map(|(how, cols)| (27, cols, how));
    cases(DType::F32, shapes, T + 9).check(backend);
    cases(DType::BF16, [shapes[3], shapes[4]], T + 9).check(backend);
}

/// The rows start aligned but end within a run, and one weight is the same all along them.
fn partial_runs(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let weight = quantised(24, 528, DType::BF16, Quantization::Int8);
    let column = Buffer::new(Tensor::arange(64).unsqueeze(1).to_dtype(DType::BF16) / 64.0);
    cases.weights(named_slots(0, "w", &(weight, column)).into_iter().map(|(_, slot)| slot));
    for (rows, cols) in [(12, 520), (520, 72)] {
        cases.add(&format!("{cols} columns"), |inputs| {
            [inputs.of(DType::BF16, (rows, cols)).linear(weight.get().narrow(1, 0, cols), None)]
        });
    }
    cases.add("repeated", |inputs| {
        [inputs.of(DType::BF16, (4, 128)).linear(column.get().expand((64, 128)), None)]
    });
    cases.check(backend);
}

#[test]
fn the_wide_form_is_never_stored() {
    const SIDE: usize = 2048;
    let shapes =
        [Quantization::Int8, Quantization::Int4, Quantization::Q5_K].map(|how| (SIDE, SIDE, how));
    for dtype in [DType::F32, DType::BF16] {
        let module = rewrite(&cases(dtype, shapes, 12.into()).module());
        let plan = tensorweld_codegen_cpu::compile(&module).plan;
        assert!(plan.derived.is_empty(), "{dtype} weights are copied on the CPU");
        for entry in plan.entries {
            let bytes = entry.arena_bytes.upper_bound() as usize;
            assert!(bytes < SIDE * SIDE, "{bytes} bytes for {dtype} on the CPU");
        }
        for tier in [Tier::Portable, Tier::Sm90a] {
            for entry in compile(&module, tier).plan.entries {
                let bytes = entry.arena_bytes.upper_bound() as usize;
                assert!(bytes < SIDE * SIDE, "{bytes} bytes for {dtype} on {tier:?}");
            }
        }
    }
}
