//! Weights stored in eight and in four bits.

use tensorweld::{ErrorKind, Mapping, model};
use tensorweld_tests::{Backend, assert_close, on_each_device};

on_each_device!(
    floats_are_quantised_on_load,
    loading_loses_less_than_plain_rounding,
    stacks_of_experts_are_quantised_on_load
);

macro_rules! tied_model {
    ($name:ident $(, $quantization:ident)?) => {
        #[model]
        mod $name {
            use tensorweld::nn::{Embedding, Linear};
            use tensorweld::prelude::*;

            const T: Dim = Dim::up_to(5);

            struct Net {
                table: Embedding,
                mix: Linear,
                head: Linear,
            }

            #[init]
            fn init() -> Net {
                let (table, mix) = (Embedding::new(7, 64), Linear::new(64, 64));
                table.weight.set(table.weight.get() * Tensor::arange(7).unsqueeze(1));
                let net = Net { head: Linear::from_params(table.weight, None), table, mix };
                $(net.quantize(Quantization::$quantization);)?
                net
            }

            /// The logits for the first id by products with vectors, and for all by matrix products.
            #[forward]
            fn run(net: &Net, ids: Tensor![i64; T]) -> (Tensor, Tensor) {
                let logits = |ids| net.head.forward(net.mix.forward(net.table.forward(ids)));
                (logits(ids.narrow(0, 0, 1)), logits(ids))
            }

            #[forward]
            fn table(net: &Net) -> Tensor {
                net.table.weight.get()
            }
        }
    };
}

tied_model!(floats);
tied_model!(bytes, Int8);
tied_model!(nibbles, Int4);

fn floats_are_quantised_on_load(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let (plain, packed) = (folder.path().join("plain"), folder.path().join("packed"));
    let turned = Mapping::new().transpose(|name| name == "table.weight");
    let mut original = backend.build(floats::Model::builder());
    original.save_with(&plain, &turned).unwrap();
    let (ids, exact) = ([3_i64, 0, 6], original.table().unwrap().to_vec().unwrap());
    let wanted = original.run(ids).unwrap().1.to_vec().unwrap();

    macro_rules! check {
        ($name:ident, $group:expr, $steps:expr, $tolerance:expr) => {
            let mut model =
                backend.build($name::Model::builder().seed(9).checkpoint_with(&plain, &turned));
            let table = model.table().unwrap().to_vec().unwrap();
            assert_rounded(&table, &exact, $group, $steps);
            let (first, all) = model.run(ids).unwrap();
            assert_close("the logits", &all.to_vec().unwrap(), &wanted, $tolerance);
            assert_close("a vector's", &first.to_vec().unwrap(), &all.to_vec().unwrap()[..7], 1e-5);

            // `#[init]` quantises as loading does, and what is saved loads unchanged.
            let mut fresh = backend.build($name::Model::builder());
            assert_eq!(fresh.table().unwrap().to_vec().unwrap(), table);
            model.save(&packed).unwrap();
            assert!(packed.metadata().unwrap().len() * 3 < plain.metadata().unwrap().len());
            let mut copy = backend.build($name::Model::builder().seed(9).checkpoint(&packed));
            assert_eq!(copy.table().unwrap().to_vec().unwrap(), table);
            let error = copy.load(&plain).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Checkpoint && error.to_string().contains("[64, 7]"),
                "{error}"
            );
        };
    }
    check!(bytes, 64, 254.0, 0.03);
    check!(nibbles, 32, 8.0, 0.5);

    original.set::<f32>("mix.weight", vec![f32::NAN; 64 * 64]).unwrap();
    original.save(&plain).unwrap();
    let error = backend.build(bytes::Model::builder()).load(&plain).unwrap_err().to_string();
    assert!(error.contains("`mix.weight`") && error.contains("NaN"), "{error}");
}

macro_rules! tables_model {
    ($name:ident $(, $quantization:ident)*) => {
        #[model]
        mod $name {
            use tensorweld::prelude::*;

            #[init]
            fn init() -> Vec<Param> {
                let formats: Vec<Quantization> = vec![$(Quantization::$quantization),*];
                // A stack, whose groups differ in size. Two rows are constant, and one is all positive.
                let sizes = (Tensor::arange(512) / 40 % 3 + 1).floor() / 50.0;
                let row = Tensor::arange(12).reshape((2, 6, 1));
                let values = (Tensor::randn((2, 6, 512)) * sizes).masked_fill(row.eq(2), 0.0);
                let values = row.eq(7).where_cond(values.abs() + 0.01, values);
                let values = values.masked_fill(row.eq(9), -0.03);
                let tables: Vec<Param> = (0..6).map(|_| Param::new(values)).collect();
                for (table, format) in tables.iter().copied().zip(formats) {
                    table.quantize(format);
                }
                tables
            }

            #[forward]
            fn values(tables: &Vec<Param>) -> Tensor {
                Tensor::stack(tables.iter().map(|table| table.get()), 0)
            }
        }
    };
}

tables_model!(float_tables);
tables_model!(gguf_tables, Q8_0, Q6_K, Q5_K, Q5_0, Q4_K, Q4_0);

fn loading_loses_less_than_plain_rounding(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let (plain, packed) = (folder.path().join("plain"), folder.path().join("packed"));
    let mut floats = backend.build(float_tables::Model::builder());
    floats.save(&plain).unwrap();
    let exact = floats.values().unwrap().to_vec().unwrap();
    let errors = |model: &mut gguf_tables::Model| {
        let (got, size) = (model.values().unwrap().to_vec().unwrap(), exact.len() / 6);
        let error = |(got, exact): (&[f32], &[f32])| {
            let lost: f32 = got.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum();
            (lost / exact.iter().map(|x| x * x).sum::<f32>()).sqrt()
        };
        Vec::from_iter(got.chunks(size).zip(exact.chunks(size)).map(error))
    };
    let mut model = backend.build(gguf_tables::Model::builder());
    let rounded = errors(&mut model);
    model.load(&plain).unwrap();
    let searched = errors(&mut model);
    for (at, bits) in [8, 6, 5, 5, 4, 4].into_iter().enumerate() {
        assert!(rounded[at] < 1.7 / (1 << bits) as f32, "{rounded:?}");
        let gain = if bits == 8 { 1.001 } else { 0.97 };
        assert!(searched[at] < rounded[at] * gain, "{searched:?} against {rounded:?}");
    }
    model.save(&packed).unwrap();
    let mut copy = backend.build(gguf_tables::Model::builder().seed(3).checkpoint(&packed));
    assert_eq!(errors(&mut copy), searched);

    for (table, bad) in ["0", "1", "2"].into_iter().zip([f32::INFINITY, 1e12, -1e12]) {
        floats.load(&plain).unwrap();
        floats.set::<f32>(table, vec![bad; 12 * 512]).unwrap();
        floats.save(&packed).unwrap();
        let error = copy.load(&packed).unwrap_err().to_string();
        assert!(error.contains(&format!("`{table}` has values that are too large")), "{error}");
    }
}

macro_rules! experts_model {
    ($name:ident $(, $quantization:ident)?) => {
        #[model]
        mod $name {
            use tensorweld::nn::MixtureOfExperts;
            use tensorweld::prelude::*;

            const T: Dim = Dim::up_to(9);

            #[init]
            fn init() -> MixtureOfExperts {
                let layer = MixtureOfExperts::new(64, 32, 4, 2);
                // Each expert needs scales of its own.
                let (down, sizes) = (layer.experts.down_proj, Tensor::arange(4) * 3 + 1);
                down.set(down.get() * sizes.reshape((4, 1, 1)));
                $(layer.experts.gate_up_proj.quantize(Quantization::$quantization);
                down.quantize(Quantization::$quantization);)?
                layer
            }

            #[forward]
            fn run(layer: &MixtureOfExperts, x: Tensor![f32; T, 64]) -> (Tensor, Tensor, Tensor) {
                (layer.forward(x), layer.experts.gate_up_proj.get(), layer.experts.down_proj.get())
            }
        }
    };
}

experts_model!(float_experts);
experts_model!(byte_experts, Int8);
experts_model!(nibble_experts, Int4);

fn stacks_of_experts_are_quantised_on_load(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let (plain, packed) = (folder.path().join("plain"), folder.path().join("packed"));
    let x = Vec::from_iter((0..9 * 64).map(|at| (at as f32 * 0.7).sin()));
    macro_rules! run {
        ($model:expr) => {{
            let (y, up, down) = $model.run((&x, [9, 64])).unwrap();
            [y, up, down].map(|own| own.to_vec().unwrap())
        }};
    }
    let mut floats = backend.build(float_experts::Model::builder());
    let [_, exact_up, exact_down] = run!(floats);
    floats.save(&plain).unwrap();

    macro_rules! check {
        ($name:ident, $up_group:expr, $steps:expr) => {
            let mut model = backend.build($name::Model::builder().seed(9).checkpoint(&plain));
            let [y, up, down] = run!(model);
            assert_rounded(&up, &exact_up, $up_group, $steps);
            assert_rounded(&down, &exact_down, 32, $steps);
            floats.set::<f32>("experts.gate_up_proj", &up).unwrap();
            floats.set::<f32>("experts.down_proj", &down).unwrap();
            assert_close("the result", &y, &run!(floats)[0], 1e-4);

            model.save(&packed).unwrap();
            assert!(packed.metadata().unwrap().len() * 3 < plain.metadata().unwrap().len());
            let mut reloaded = backend.build($name::Model::builder().seed(5).checkpoint(&packed));
            assert_eq!(run!(reloaded)[0], y);
        };
    }
    check!(byte_experts, 64, 254.0);
    check!(nibble_experts, 32, 8.0);
}

/// Each element is within one of `steps` steps of its group's largest.
fn assert_rounded(got: &[f32], exact: &[f32], group: usize, steps: f32) {
    assert_eq!(got.len(), exact.len());
    for (got, exact) in got.chunks(group).zip(exact.chunks(group)) {
        let step = exact.iter().fold(0.0, |largest, x| x.abs().max(largest)) / steps;
        assert!(got.iter().zip(exact).all(|(a, b)| (a - b).abs() <= step * 1.01), "{got:?}");
    }
}

#[expect(deprecated, reason = "the build warns of the stack")]
mod warned {
    #[tensorweld::model]
    pub mod stacked {
        use tensorweld::{nn::normal, prelude::*};

        #[init]
        fn init() -> [Param; 2] {
            let weights = [normal((2, 4, 32), 0.1), normal((32, 32), 0.1)];
            weights.quantize(Quantization::Int8);
            weights
        }

        #[forward]
        fn run(weights: &[Param; 2]) -> Tensor {
            weights[0].get().linear(weights[1].get(), None)
        }
    }
}

#[test]
fn a_stack_that_stays_floats_is_reported() {
    let report = warned::stacked::Model::new(&tensorweld::Device::cpu()).unwrap().explain();
    assert!(report.contains("leaves `0` [2, 4, 32] as floats"), "{report}");
}

#[model(only = cpu)]
mod pointed {
    use tensorweld::{nn::normal, prelude::*};

    fn shrink(state: &impl State) {
        state.quantize(Quantization::Int8);
    }

    #[init]
    fn init() -> [Param; 4] {
        let stacks = [0; 4].map(|_| normal((2, 4, 32), 0.1));
        let (borrowed, boxed) = (&stacks[0], Box::new(stacks[1]));
        borrowed.quantize(Quantization::Int8);
        boxed.quantize(Quantization::Int8);
        shrink(&stacks[2]);
        shrink(&&stacks[3]);
        stacks
    }

    #[forward]
    fn run(stacks: &[Param; 4]) -> Tensor {
        stacks[0].get() + stacks[1].get() + stacks[2].get() + stacks[3].get()
    }
}

#[test]
fn a_stack_is_quantised_through_any_pointer() {
    let model = pointed::Model::new(&tensorweld::Device::cpu()).unwrap();
    assert_eq!(model.names().filter(|name| name.ends_with(".scale")).count(), 4);
}
