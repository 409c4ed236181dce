//! Arguments, results and memory, and the errors that a call can meet.

use std::thread;

use tensorweld::{Array, Device, ErrorKind, model};
use tensorweld_ir::{Precision, Tensor};
use tensorweld_tests::{Backend, Cases, Recorded, on_each_cuda_device, on_each_device, program};

use crate::models::{CLASSES, INPUTS, assert_mentions, examples, mlp, snapshot};

on_each_device!(
    bad_arguments_change_nothing,
    a_bad_label_changes_nothing,
    results_are_never_overwritten,
    results_feed_other_calls_and_models,
    any_size_runs,
    more_problems_than_a_second_grid_axis_holds,
    an_empty_axis_has_no_maximum,
    steady_calls_allocate_nothing,
    forks_serve_from_threads,
);
on_each_cuda_device!(an_array_on_another_device_is_refused, queued_calls_keep_their_inputs);

#[model]
mod extremes {
    use tensorweld::prelude::*;

    const B: Dim = Dim::up_to(70_000);

    #[forward]
    fn squares(x: Tensor![f32; B, 2, 2]) -> Tensor {
        x.matmul(x)
    }

    #[forward]
    fn largest(x: Tensor![f32; B]) -> Tensor {
        x.argmax(0)
    }
}

fn scaled(values: &[f32], factor: f32) -> Vec<f32> {
    values.iter().map(|value| value * factor).collect()
}

fn bad_arguments_change_nothing(backend: Backend) {
    let (mut model, (x, y)) = (backend.build(mlp::Model::builder()), examples(8));
    model.learn(&x, &y, 1e-2).unwrap();
    let before = snapshot(&mut model);
    let (large_x, large_y) = examples(30_001);
    for (x, y, parts) in [
        (&x[1..], &y[..], ["`learn`", "`x`", "95 elements"]),
        (&x, &y[1..], ["`y`", "7 elements", "`x` makes B 8"]),
        (&large_x, &large_y, ["`x`", "makes B 30001", "bound of 30000"]),
    ] {
        assert_mentions(model.learn(x, y, 1e-2).unwrap_err(), ErrorKind::Input, &parts);
    }
    assert!(snapshot(&mut model) == before);
}

fn a_bad_label_changes_nothing(backend: Backend) {
    let (x, y) = examples(8);
    let [mut model, mut unharmed] = [(); 2].map(|()| {
        let mut model = backend.build(mlp::Model::builder());
        model.learn(&x, &y, 1e-2).unwrap().item().unwrap();
        model
    });
    for label in [CLASSES, -1, 1 << 40] {
        let mut labels = y.clone();
        labels[5] = label;
        // A GPU finds out later, and must not apply the good step that was queued meanwhile.
        let error = model
            .learn(&x, &labels, 1e-2)
            .and_then(|_| model.learn(&x, &y, 1e-2)?.item())
            .unwrap_err();
        assert_mentions(
            error,
            ErrorKind::Index,
            &[&format!("{label} is out of range 0..5"), "models.rs:"],
        );
    }
    for model in [&mut model, &mut unharmed] {
        model.learn(&x, &y, 1e-2).unwrap();
    }
    assert!(snapshot(&mut model) == snapshot(&mut unharmed));
}

fn results_are_never_overwritten(backend: Backend) {
    let (mut model, (x, _)) = (backend.build(mlp::Model::builder()), examples(3));
    let results: Vec<_> =
        (0..8).map(|call| model.double(scaled(&x, call as f32)).unwrap()).collect();
    drop(model);
    for (call, result) in results.iter().enumerate() {
        assert_eq!(result.to_vec().unwrap(), scaled(&x, 2.0 * call as f32));
    }
}

fn results_feed_other_calls_and_models(backend: Backend) {
    let (mut models, (x, _)) =
        ([(); 2].map(|()| backend.build(mlp::Model::builder())), examples(50));
    let mut value = Array::new(&backend.device(), (&x, [50, INPUTS])).unwrap();
    for call in 0..12 {
        value = models[call / 3 % 2].double(&value).unwrap();
    }
    assert_eq!(value.to_vec().unwrap(), scaled(&x, 4096.0));
}

/// More sizes than there are graphs in the cache, twice over.
fn any_size_runs(backend: Backend) {
    let mut model = backend.build(mlp::Model::builder());
    for rows in (0..40).chain([30_000]).chain(0..40) {
        let (x, _) = examples(rows);
        let result = model.double(&x).unwrap();
        assert_eq!(
            (result.shape(), result.to_vec().unwrap()),
            (&[rows, INPUTS][..], scaled(&x, 2.0))
        );
    }
    // The arena moves as it grows, under the graphs of the smaller sizes.
    let (x, _) = examples(300);
    let small = model.logits(&x[..INPUTS]).unwrap().to_vec().unwrap();
    assert_eq!(model.logits(&x).unwrap().shape(), [300, 5]);
    assert_eq!(model.logits(&x[..INPUTS]).unwrap().to_vec().unwrap(), small);
}

/// A grid's second and third axes end at 65,535 blocks.
fn more_problems_than_a_second_grid_axis_holds(backend: Backend) {
    // The emulator has one axis too, and takes minutes over so many blocks.
    let count = if backend == Backend::Emulated { 50 } else { 70_000 };
    let matrices = |corner: f32| (0..count).flat_map(move |at| [1.0, at as f32 * corner, 0.0, 1.0]);
    let squares = backend.build(extremes::Model::builder()).squares(Vec::from_iter(matrices(1.0)));
    assert!(squares.unwrap().to_vec().unwrap().into_iter().eq(matrices(2.0)));
}

/// Too long for the emulator.
fn count_past_2_to_the_32(backend: Backend) {
    const LENGTH: i64 = (1 << 32) + 4096;
    let mut cases = Cases::new(Precision::F32);
    cases.add("count", |_| [Tensor::arange(LENGTH).ge(5).sum(0)]);
    let module = cases.module();
    let mut model = backend.build(Recorded::builder(program(&module, backend)));
    assert_eq!(model.call(&module.schema, 0, &[]).unwrap()[0].elements[0].as_i64(), LENGTH - 5);
}

#[test]
fn huge_counts_on_the_cpu() {
    count_past_2_to_the_32(Backend::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn huge_counts_on_a_gpu() {
    count_past_2_to_the_32(Backend::Gpu);
}

fn an_empty_axis_has_no_maximum(backend: Backend) {
    let mut model = backend.build(extremes::Model::builder());
    let error = model.largest(Vec::<f32>::new()).unwrap_err();
    assert_mentions(error, ErrorKind::Input, &["argmax", "B is 0", "calls.rs:"]);
    assert_eq!(model.largest([f32::NEG_INFINITY; 2]).unwrap().item().unwrap(), 0);
}

fn steady_calls_allocate_nothing(backend: Backend) {
    let (mut model, (x, y)) = (backend.build(mlp::Model::builder()), examples(4));
    let peaks = [(); 6].map(|()| model.learn(&x, &y, 1e-2).map(|_| model.peak_bytes()).unwrap());
    assert_eq!(peaks, [peaks[0]; 6]);
}

fn forks_serve_from_threads(backend: Backend) {
    let (mut model, (x, y)) = (backend.build(mlp::Model::builder()), examples(9));
    let alone: Vec<_> =
        (1..=4).map(|rows| model.logits(&x[..rows * INPUTS]).unwrap().to_vec().unwrap()).collect();
    let forks: Vec<_> = alone.iter().map(|_| model.fork().unwrap()).collect();
    assert_mentions(model.learn(&x, &y, 1e-2).unwrap_err(), ErrorKind::Shared, &["fork"]);
    thread::scope(|scope| {
        for ((rows, mut fork), wanted) in (1..).zip(forks).zip(&alone) {
            let x = &x[..rows * INPUTS];
            scope.spawn(move || {
                for _ in 0..10 {
                    assert_eq!(&fork.logits(x).unwrap().to_vec().unwrap(), wanted);
                }
            });
        }
    });
    model.learn(&x, &y, 1e-2).unwrap();
}

fn an_array_on_another_device_is_refused(backend: Backend) {
    let x = Array::new(&Device::cpu(), (examples(2).0, [2, INPUTS])).unwrap();
    let error = backend.build(mlp::Model::builder()).double(&x).unwrap_err();
    assert_mentions(error, ErrorKind::Input, &["`x` is on cpu", "Array::new"]);
}

/// Together they are several times the size of the pinned memory that they pass through.
fn queued_calls_keep_their_inputs(backend: Backend) {
    let (mut model, (x, _)) = (backend.build(mlp::Model::builder()), examples(5000));
    let results: Vec<_> =
        (0..20).map(|call| model.double(scaled(&x, call as f32)).unwrap()).collect();
    for (call, result) in results.iter().enumerate() {
        assert!(result.to_vec().unwrap() == scaled(&x, 2.0 * call as f32));
    }
}

#[test]
#[cfg_attr(not(emulator), ignore = "needs Linux and g++")]
fn a_model_outlives_running_out_of_memory() {
    let mut model = mlp::Model::new(&Device::emulated_cuda(1 << 20).unwrap()).unwrap();
    let ((x, y), (large_x, large_y)) = (examples(4), examples(10_000));
    let before = snapshot(&mut model);
    let error = model.learn(&large_x, &large_y, 1e-2).unwrap_err();
    assert_mentions(error, ErrorKind::OutOfMemory, &["allocating", "bytes"]);
    assert!(snapshot(&mut model) == before);
    assert!(model.learn(&x, &y, 1e-2).unwrap().item().unwrap().is_finite());
}

/// The device has room for only a few at once.
#[test]
#[cfg_attr(not(emulator), ignore = "needs Linux and g++")]
fn dropped_models_give_their_memory_back() {
    let (device, (x, _)) = (Device::emulated_cuda(16 << 10).unwrap(), examples(20));
    for _ in 0..1000 {
        let result = mlp::Model::new(&device).unwrap().double(&x).unwrap();
        assert_eq!(result.shape(), [20, INPUTS]);
    }
}

#[test]
fn a_missing_gpu_is_an_error() {
    assert_mentions(Device::cuda(4096).unwrap_err(), ErrorKind::Device, &["cuda:4096", "driver"]);
    assert_mentions("gpu".parse::<Device>().unwrap_err(), ErrorKind::Input, &["`gpu`", "cuda:1"]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_code_can_be_compiled_at_run_time() {
    let results = [false, true].map(|compile| {
        let mut model = Backend::Gpu.build(mlp::Model::builder().compile_at_run_time(compile));
        model.logits(examples(3).0).unwrap().to_vec().unwrap()
    });
    tensorweld_tests::assert_close("logits", &results[1], &results[0], 1e-6);
}
