//! Products with quantised weights, which every kernel widens as it reads them.

use tensorweld::__private::named_slots;
use tensorweld::models::llama;
use tensorweld::nn::Routing;
use tensorweld::prelude::*;
use tensorweld_codegen_cuda::{Tier, compile};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_ir::{Literal, Precision};
use tensorweld_tests::{Backend, Cases, Recorded, Value, on_each_device, program};

use crate::kernels::with_gradients;

on_each_device!(products, partial_runs, gguf_formats, long_rows_and_stacks, few_rows);

const FEW: Dim = Dim::up_to(5).named("FEW");
const T: Dim = Dim::up_to(30).named("T");

/// A matrix whose codes come out the same on every device.
fn quantised(rows: usize, cols: usize, dtype: DType, how: Quantization) -> Param {
    let steps = (Tensor::arange(rows * cols) * 37 % 101 - 50).reshape((rows, cols));
    let values = steps * (Tensor::arange(rows).unsqueeze(1) % 5 + 1);
    Param::new((values.to_dtype(DType::F32) / 1024.0).to_dtype(dtype)).quantize(how)
}

/// Values that rounding to eight bits leaves as they are: whole steps, of which each 32 has one of 127.
fn in_eight_bits(x: Tensor) -> Tensor {
    let place = Tensor::arange(x.size(1));
    let steps = (x * 60.0).round().masked_fill((place % 32).eq(5), -127.0);
    steps / (place % 96).lt(32).where_cond(64.0, 256.0).to_dtype(x.dtype())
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
            let [one, few, many] = [one, few, many]
                .map(|x| if how.encoding().rounds_operand { in_eight_bits(x) } else { x });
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

/// A product that is split along its rows, and one for each of a few experts.
fn long_rows_and_stacks(backend: Backend) {
    let mut cases = Cases::new(Precision::F32);
    let long = quantised(9, 8192, DType::F32, Quantization::Q5_0);
    let values = (Tensor::arange(3 * 20 * 256) * 37 % 101 - 50).reshape((3, 20, 256)) / 64.0;
    let stack = Param::new(values).quantize(Quantization::Q4_K);
    cases.weights(named_slots(0, "w", &[long, stack]).into_iter().map(|(_, slot)| slot));
    cases.add("long", |inputs| [in_eight_bits(inputs.floats((3, 8192))).linear(long.get(), None)]);
    for tokens in [1, 11] {
        cases.add(&format!("{tokens} tokens"), |inputs| {
            let (x, chosen) = (inputs.floats((tokens, 256)), inputs.indices((tokens, 2), 3));
            let routing = Routing::new(chosen, 3);
            let rows = routing.matmul(routing.dispatch(in_eight_bits(x)), stack.get().t());
            [routing.combine(rows, Tensor::ones((tokens, 2)))]
        });
    }
    cases.check(backend);
}

/// A GPU widens these in registers. Some rows are long enough to be split, and most end within a span.
fn few_rows(backend: Backend) {
    use Quantization::*;
    let mut cases = Cases::new(Precision::F32);
    let shapes = [
        (Int8, 192, T + 9, DType::BF16),
        (Int4, 5184, FEW, DType::BF16),
        (Q8_0, 1088, FEW, DType::F16),
        (Q5_0, 576, T, DType::BF16),
        (Q6_K, 1280, FEW, DType::BF16),
        (Q5_K, 256, FEW + 8, DType::F16),
        (Q4_K, 2304, FEW, DType::BF16),
    ];
    let weights = shapes.map(|(how, cols, _, dtype)| quantised(35, cols, dtype, how));
    cases.weights(named_slots(0, "w", &weights).into_iter().map(|(_, slot)| slot));
    for (weight, (how, cols, rows, dtype)) in weights.iter().zip(shapes) {
        cases.add(&format!("{how:?}"), |inputs| {
            let (x, bias) = (inputs.of(dtype, (rows, cols)), inputs.of(dtype, 33));
            [x.linear(weight.get().narrow(0, 2, 33), Some(bias))]
        });
    }
    cases.check(backend);
}

#[test]
fn the_cpu_rounds_the_other_operand_only_for_ggufs_formats() {
    for how in Quantization::ALL {
        let mut cases = Cases::new(Precision::F32);
        let weight = quantised(16, 256, DType::F32, how);
        cases.weights(named_slots(0, "w", &weight).into_iter().map(|(_, slot)| slot));
        for rows in [1, 5, 40] {
            cases.add(&format!("{rows} rows"), |inputs| {
                // The small elements are less than half a step of the large ones.
                let x = (inputs.floats((rows, 256)) / 1024.0)
                    .masked_fill((Tensor::arange(256) % 32).eq(0), 1.0);
                let large = x.masked_fill(x.lt(1.0), 0.0);
                let is_same = x.linear(weight.get(), None).eq(large.linear(weight.get(), None));
                [is_same.to_dtype(DType::F32).mean_all()]
            });
        }
        let module = cases.module();
        let mut model = Backend::Cpu.build(Recorded::builder(program(&module, Backend::Cpu)));
        for (entry, rows) in [1, 5, 40].into_iter().enumerate() {
            let elements = vec![Literal::Float(1.5); rows * 256];
            let x = Value { dtype: DType::F32, shape: vec![rows, 256], elements };
            let share = model.call(&module.schema, entry, &[x]).unwrap()[0].elements[0].as_f32();
            let is_exact = [Quantization::Int8, Quantization::Int4].contains(&how);
            assert!(if is_exact { share < 0.2 } else { share == 1.0 }, "{how:?} by {rows} rows");
        }
    }
}

#[test]
fn a_gpu_has_a_kernel_for_few_rows() {
    for (rows, is_own) in [(1, true), (8, true), (64, true), (65, false)] {
        let mut cases = Cases::new(Precision::F32);
        let weight = quantised(2048, 2048, DType::BF16, Quantization::Q4_K);
        cases.weights(named_slots(0, "w", &weight).into_iter().map(|(_, slot)| slot));
        cases.add("linear", |inputs| {
            [inputs.of(DType::BF16, (rows, 2048)).linear(weight.get(), None)]
        });
        let units = compile(&rewrite(&cases.module()), Tier::Sm90a).units;
        assert_eq!(
            units.iter().any(|unit| unit.contains("quantised_product(")),
            is_own,
            "{rows} rows"
        );
    }
}

#[test]
fn a_mixture_gives_more_bits_where_they_matter_or_rows_do_not_divide() {
    use Quantization::*;
    // The embedding, attention's four matrices, the feed-forward network's three, and the output layer.
    for (width, wanted) in [
        (256, [Q6_K, Q4_K, Q4_K, Q5_K, Q4_K, Q4_K, Q4_K, Q5_K, Q6_K]),
        (96, [Q8_0, Q5_0, Q5_0, Q8_0, Q5_0, Q5_0, Q5_0, Q5_K, Q8_0]),
    ] {
        let mut cases = Cases::new(Precision::F32);
        let net = llama::Llama::new(llama::Config::from_json(&Json::parse(&format!(
            r#"{{"model_type": "llama", "vocab_size": 8, "hidden_size": {width}, "intermediate_size": 256,
            "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8}}"#
        ))));
        net.quantize_mixed(Q4_K);
        let (names, slots): (Vec<_>, Vec<_>) = named_slots(0, "net", &net).into_iter().unzip();
        cases.weights(slots);
        let states = cases.module().schema.states;
        let formats = (0..names.len()).filter_map(|at| {
            states.iter().find(|own| own.tensor.name == format!("w{at}"))?.quantized
        });
        assert_eq!(Vec::from_iter(formats.map(|own| own.0)), wanted, "{names:?}");
    }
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
