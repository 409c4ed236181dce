//! The code for a heavy operation does not grow with its operands, and so neither does the build.

use tensorweld::__private::named_slots;
use tensorweld::optim::AdamW;
use tensorweld::prelude::*;
use tensorweld_ir::{Module, Precision, Recording};

use crate::{compile_everywhere, module};

#[track_caller]
fn keeps_its_size(small: usize, large: usize, model: impl Fn(usize) -> Module) {
    let [small, large] = [small, large].map(|size| compile_everywhere(&model(size)));
    assert!(large < 2 * small, "{small} bytes of source became {large}");
}

#[test]
fn a_running_sum_of_any_length() {
    keeps_its_size(1 << 14, 1 << 22, |length| {
        module(Precision::F32, |inputs| {
            let x = inputs.floats((32, Dim::up_to(length).named("T")));
            [x.cumsum(1), grad(x.cumsum(1).sin().sum_all(), x)]
        })
    });
}

#[test]
fn a_product_of_many_elements() {
    keeps_its_size(100_000, 10_000_000, |count| {
        module(Precision::F32, |inputs| {
            let x = inputs.floats(count);
            [x.prod(0), grad(x.prod(0), x)]
        })
    });
}

#[test]
fn a_long_table() {
    keeps_its_size(100, 100_000, |count| {
        let table = || Tensor::from_values((0..count).map(|at| (at as f64).sin()));
        module(Precision::F32, |inputs| [table().index_select(0, inputs.indices(8, 100))])
    });
}

#[test]
fn a_wide_pool_over_two_run_time_sizes() {
    keeps_its_size(2, 9, |size| {
        module(Precision::F32, |inputs| {
            let x = inputs.floats((2, 16, Dim::up_to(64).named("H"), Dim::up_to(64).named("W")));
            [grad(x.max_pool2d_with(size, 2, 1, 1, true).square().sum_all(), x)]
        })
    });
}

#[test]
fn the_gradient_of_a_large_embedding_through_a_view() {
    keeps_its_size(1000, 100_000, |rows| {
        module(Precision::Tf32, |inputs| {
            let (table, ids) = (inputs.floats((rows, 64)), inputs.indices((8192, 2, 4), 100));
            [grad(table.embedding(ids.select(1, 0)).mean(1).relu().sum_all(), table)]
        })
    });
}

#[test]
fn no_kernel_grows_with_the_number_of_parameters() {
    keeps_its_size(20, 400, |count| {
        let mut recording = Recording::begin(Precision::F32);
        let params = Vec::from_iter((0..count).map(|_| Param::new(Tensor::zeros(8))));
        let optimizer = AdamW::new(params.clone());
        recording
            .name_state(vec![named_slots(0, "Net", &params), named_slots(1, "AdamW", &optimizer)]);
        recording.begin_entry("step", true);
        let loss = Tensor::stack(params.iter().map(|param| param.get().sin()), 0).sum_all();
        optimizer.step(loss.backward(), 1e-3);
        recording.end_entry(&[]);
        recording.finish(Vec::new()).unwrap()
    });
}

#[test]
fn channels_that_are_split_and_shuffled_again_and_again() {
    keeps_its_size(4, 16, |blocks| {
        module(Precision::F32, |inputs| {
            let block = |x: Tensor, filter: Tensor| {
                let halves = x.chunk(2, 1);
                let joined =
                    Tensor::cat([halves[0], halves[1].conv2d(filter, None, 1, 0, 1, 1)], 1);
                joined.unflatten(1, (2, 24)).transpose(1, 2).flatten(1, 2)
            };
            let x = inputs.floats((2, 48, 14, 14));
            [(0..blocks).map(|_| inputs.floats((24, 24, 1, 1))).fold(x, block)]
        })
    });
}
