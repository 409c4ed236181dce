//! The CPU's own ways of reading weights and patches: that they are chosen, and that they are right.

use tensorweld::prelude::*;
use tensorweld::{Device, model};
use tensorweld_ir::Precision;
use tensorweld_ir::rewrite::rewrite;
use tensorweld_tests::{Backend, Cases};

use crate::kernels::with_gradients;

const B: Dim = Dim::up_to(37).named("B");

/// Checks the cases against the interpreter, and gives their code.
fn checked(cases: impl Fn() -> Cases) -> tensorweld_codegen_cpu::Compiled {
    cases().check(Backend::Cpu);
    tensorweld_codegen_cpu::compile(&rewrite(&cases().module()))
}

#[test]
fn weights_that_nothing_writes_are_packed() {
    let compiled = checked(|| {
        let mut cases = Cases::new(Precision::F32);
        let [plain, narrow, moving] = [DType::F32, DType::BF16, DType::F32]
            .map(|dtype| Buffer::new(Tensor::randn((420, 530)).to_dtype(dtype)));
        cases.weights([plain.slot(), narrow.slot(), moving.slot()]);
        cases.add("both ways round", |inputs| {
            let (x, y) = (inputs.floats((B, 530)), inputs.floats((7, 420)));
            [x.linear(plain.get(), None), y.matmul(plain.get().narrow(1, 3, 41))]
        });
        cases.add("bf16", |inputs| [inputs.of(DType::BF16, (9, 530)).linear(narrow.get(), None)]);
        cases.add("halve", |_| {
            moving.set(moving.get() * 0.5);
            []
        });
        cases.add("moving", |inputs| [inputs.floats((9, 530)).linear(moving.get(), None)]);
        cases
    });
    let names: Vec<_> = compiled.plan.derived.iter().map(|state| state.name.as_str()).collect();
    assert_eq!(names, ["w0 packed", "w0 packed", "w1 packed"]);
}

#[test]
fn a_loop_packs_its_weights_anew_in_each_call() {
    let mut cases = Cases::new(Precision::F32);
    let weight = Buffer::new(Tensor::randn((397, 45)) * 0.1);
    cases.weights([weight.slot()]);
    for rows in [3, 11] {
        cases.add(&format!("{rows} rows"), |inputs| {
            let step = |h: Tensor, x: Tensor| {
                let wide = (h.linear(weight.get(), None) + x).tanh();
                (wide.matmul(weight.get()) * 0.1, wide)
            };
            let (_, all) = scan(inputs.floats((rows, 45)), inputs.floats((B, rows, 397)), step);
            weight.set(weight.get() * -0.9);
            [all]
        });
    }
    cases.check(Backend::Cpu);
}

#[test]
fn threads_share_a_long_scatter_and_a_long_search() {
    const SLOTS: i64 = 1_100_000;
    let mut cases = Cases::new(Precision::F32);
    cases.add("both", |inputs| {
        let (x, to) = (inputs.floats(5000), inputs.indices(5000, SLOTS));
        let sums = Tensor::zeros(SLOTS).scatter_add(0, to, x);
        [sums.index_select(0, to), (Tensor::arange(1001) * 1000).searchsorted(to, true)]
    });
    cases.check(Backend::Cpu);
}

#[model]
mod scatters {
    use tensorweld::prelude::*;

    const N: Dim = Dim::up_to(5000);
    const SLOTS: Dim = Dim::up_to(1_100_000);

    #[forward]
    fn add(slots: Tensor![f32; SLOTS], to: Tensor![i64; N], x: Tensor![f32; N]) -> Tensor {
        slots.scatter_add(0, to, x)
    }

    #[forward]
    fn write(slots: Tensor![f32; SLOTS], to: Tensor![i64; N], x: Tensor![f32; N]) -> Tensor {
        slots.scatter(0, to, x)
    }

    #[forward]
    fn count(slots: Tensor![f32; SLOTS], to: Tensor![i64; N]) -> Tensor {
        to.bincount(slots.size(0))
    }
}

#[test]
fn a_scatter_checks_its_indices_as_it_goes() {
    let mut cases = Cases::new(Precision::F32);
    cases.add("each", |inputs| {
        let (x, [to, other, counted]) =
            (inputs.floats((B, 9)), [(); 3].map(|()| inputs.indices((B, 9), 9)));
        [x.scatter_add(1, to, x), x.scatter(1, other, x), counted.bincount(900)]
    });
    let source = tensorweld_codegen_cpu::compile(&rewrite(&cases.module())).source;
    assert_eq!((source.matches("check: Some").count(), source.contains("call.check")), (3, false));

    let mut model = scatters::Model::new(&Device::cpu()).unwrap();
    for (count, stray) in [(9, 9), (9, -1), (1_100_000, 1 << 40), (0, 0)] {
        let (slots, x, mut to) = (&vec![0.0_f32; count][..], &[1.0_f32; 5000][..], [0_i64; 5000]);
        to[4321] = stray;
        let errors = [
            model.add(slots, &to[..], x).and_then(|y| y.to_vec()).unwrap_err(),
            model.write(slots, &to[..], x).and_then(|y| y.to_vec()).unwrap_err(),
            model.count(slots, &to[..]).and_then(|y| y.to_vec()).unwrap_err(),
        ];
        for error in errors.map(|error| error.to_string()) {
            assert!(error.contains(&format!("{stray} is out of range")), "{error}");
        }
    }
}

#[model]
mod layer {
    use tensorweld::nn::Linear;
    use tensorweld::prelude::*;

    #[init]
    fn init() -> Linear {
        Linear::without_bias(3, 5)
    }

    #[forward]
    fn run(layer: &Linear, x: Tensor![f32; 8, 3]) -> Tensor {
        layer.forward(x)
    }
}

#[test]
fn packed_weights_follow_their_source() {
    let mut model = layer::Model::new(&Device::cpu()).unwrap();
    let run = |model: &mut layer::Model| model.run([1.0; 24]).unwrap().to_vec().unwrap();
    for weight in [1.0_f32, 2.0] {
        model.set("weight", [weight; 15]).unwrap();
        assert_eq!(run(&mut model), [3.0 * weight; 40]);
        assert_eq!(run(&mut model.fork().unwrap()), [3.0 * weight; 40]);
    }
}

#[test]
fn convolutions_store_no_patches() {
    let compiled = checked(|| {
        let mut cases = Cases::new(Precision::F32);
        for (channels, size, is_last) in
            [(3, 7, true), (5, 3, false), (70, 3, true), (1000, 3, true)]
        {
            cases.add(&format!("{channels} channels"), |inputs| {
                let side = if channels < 1000 { 17 } else { 3 };
                let x = match is_last {
                    true => inputs.floats((2, side, side, channels)).permute([0, 3, 1, 2]),
                    false => inputs.floats((2, channels, side, side)),
                };
                let filter = inputs.floats((6, size, size, channels)).permute([0, 3, 1, 2]);
                [x.conv2d(filter, None, 2, size / 2, 1, 1)]
            });
        }
        cases
    });
    // Only the last one's inner axis is split, which leaves a few partial results.
    let arenas: Vec<_> = compiled.plan.entries.iter().map(|e| e.arena_bytes.at_bounds()).collect();
    assert!(arenas.iter().all(|&bytes| bytes <= 1024), "{arenas:?}");
}

/// Channels in and out, groups, the filter's sides, the stride and the dilation.
type Filter = (i64, i64, usize, [i64; 2], usize, usize);

#[test]
fn grouped_convolutions_and_gradients_store_no_patches() {
    const FILTERS: [Filter; 9] = [
        (64, 20, 1, [3, 3], 1, 1),
        (7, 5, 1, [5, 4], 1, 2),
        (12, 18, 3, [3, 3], 1, 1),
        (10, 4, 2, [7, 7], 2, 1),
        (6, 6, 2, [9, 1], 2, 1),
        (4, 8, 4, [3, 3], 1, 1),
        (6, 6, 6, [3, 3], 1, 1),
        (6, 6, 6, [4, 3], 2, 1),
        (3, 3, 3, [9, 9], 1, 1),
    ];
    const IMAGES: Dim = Dim::up_to(2).named("N");
    const SIDES: [i64; 2] = [15, 14];
    let layouts = || FILTERS.into_iter().flat_map(|filter| [(filter, true), (filter, false)]);
    let compiled = checked(|| {
        let mut cases = Cases::new(Precision::F32);
        for (filter @ (from, to, groups, [rows, cols], stride, dilation), is_last) in layouts() {
            cases.add(&format!("{filter:?}, channels last: {is_last}"), |inputs| {
                let x = match is_last {
                    true => inputs.floats((IMAGES, SIDES[0], SIDES[1], from)),
                    false => inputs.floats((2, from, SIDES[0], SIDES[1])),
                };
                let image = if is_last { x.permute([0, 3, 1, 2]) } else { x };
                let weight = inputs.floats((to, from / groups as i64, rows, cols));
                let padding = (rows / 2 * dilation as i64, cols / 2 * dilation as i64);
                let y = image.conv2d(weight * 0.1, None, stride, padding, dilation, groups);
                let loss = y.square().mean_all();
                [y, grad(loss, x), grad(loss, weight)]
            });
        }
        cases
    });
    for (entry, (filter, is_last)) in compiled.plan.entries.iter().zip(layouts()) {
        let (from, _, _, [rows, cols], stride, _) = filter;
        let patches = 2 * SIDES[0] * SIDES[1] / stride.pow(2) as i64 * rows * cols * from;
        let floats = entry.arena_bytes.upper_bound() / 4;
        assert!(floats < patches, "{filter:?}, {is_last}: {floats} floats hold {patches} patches");
    }
}

#[test]
fn a_filter_gradient_over_many_places_is_gathered_in_parts() {
    let compiled = checked(|| {
        let mut cases = Cases::new(Precision::F32);
        for dtype in [DType::F32, DType::BF16] {
            cases.add(&dtype.to_string(), |inputs| {
                let x = inputs.of(dtype, (1, 93, 93, 4)).permute([0, 3, 1, 2]);
                let weight = inputs.of(dtype, (4, 2, 2, 3));
                [grad(x.conv2d(weight, None, 1, 1, 1, 2).square().mean_all(), weight)]
            });
        }
        cases
    });
    assert!(compiled.source.contains("splits: 2") && compiled.source.contains("transposed: true"));
}

/// Sizes that are whole panels for every instruction set, or nearly.
#[test]
fn a_few_dozen_rows_meet_a_weight_where_it_lies() {
    let mut cases = Cases::new(Precision::F32);
    let weight = Param::new(Tensor::randn((70, 416))).quantize(Quantization::Int8);
    cases.weights([weight.slot()]);
    cases.add("quantised", |inputs| [inputs.floats((32, 416)).linear(weight.get(), None)]);
    for (dtype, [batch, m, n], k) in [
        (DType::F32, [1, 64, 131], Dim::up_to(400).named("K")),
        (DType::F32, [1, 29, 531], 9.into()),
        (DType::BF16, [2, 32, 64], 50.into()),
    ] {
        cases.add(&format!("{m} by {n}"), |inputs| {
            let [x, weight] = [m, n].map(|rows| inputs.of(dtype, (batch, rows, k)));
            [x.matmul(weight.t()) + inputs.of(dtype, (batch, m, n))]
        });
    }
    cases.check(Backend::Cpu);
}

#[test]
fn a_padded_row_may_be_made_of_empty_pieces() {
    let mut cases = Cases::new(Precision::F32);
    cases.add("padded", |inputs| {
        let pieces = inputs.floats((5, B)).flip(1).flatten(0, 1);
        [pieces.pad(0, 0, Dim::from(200) - B * 5, 0.5).softmax(0)]
    });
    cases.check(Backend::Cpu);
}

#[test]
fn attention_over_padded_rows_ends_at_each_one_s_last_key() {
    let mut cases = Cases::new(Precision::F32);
    cases.add("padded", |inputs| {
        let [q, k, v] = [9, 290, 290].map(|length| inputs.floats((7, 1, length, 8)));
        let lengths = Tensor::from_values([0, 1, 16, 17, 256, 257, 290]).reshape((7, 1, 1, 1));
        with_gradients(q.masked_attention(k, v, Tensor::arange(290).lt(lengths)), [q, k, v])
    });
    cases.check(Backend::Cpu);
}

#[test]
fn a_product_with_a_vector_reads_weights_as_they_are_stored() {
    let compiled = checked(|| {
        let mut cases = Cases::new(Precision::F32);
        let weight = || Param::new(Tensor::randn((21, 288)));
        let weights = [
            weight(),
            weight().to_dtype(DType::BF16),
            weight().quantize(Quantization::Int8),
            weight().quantize(Quantization::Int4),
        ];
        cases.weights(weights.map(|weight| weight.slot()));
        for (number, weight) in weights.into_iter().enumerate() {
            cases.add(&format!("weight {number}"), |inputs| {
                [inputs.floats((1, 288)).linear(weight.get(), None).silu()]
            });
            cases.add(&format!("weight {number}, a few vectors"), |inputs| {
                [inputs.floats((Dim::up_to(9).named("V"), 288)).linear(weight.get(), None)]
            });
        }
        cases
    });
    for routine in
        ["dot_f32", "dot_bf16", "dot_i8", "dot_int4", "Quantised::Int8", "Quantised::Int4"]
    {
        assert!(compiled.source.contains(routine), "nothing calls {routine}");
    }
    assert!(compiled.plan.entries.iter().all(|entry| entry.steps.concat().len() == 1));
}
