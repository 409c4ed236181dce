//! Steps and models give back the memory that they take.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tensorweld::nn::{BatchNorm, Linear};
use tensorweld::{Device, ErrorKind, eager, model, optim::AdamW, prelude::*};
use tensorweld_tests::{Backend, is_alone, on_each_device};

on_each_device!(steps_and_models_leak_nothing);

/// A whole training step, small enough to take a million times without optimisation.
#[model]
mod line {
    use tensorweld::{optim::Sgd, prelude::*};

    #[init]
    fn init() -> (Param, Sgd) {
        let weights = Param::new(Tensor::randn(2));
        (weights, Sgd::new(vec![weights]).momentum(0.5))
    }

    #[train]
    fn learn(weights: &Param, optimizer: &Sgd, x: Tensor![f32; 2]) -> Tensor {
        let loss = (weights.get() * x - x).square().sum_all();
        optimizer.step(loss.backward(), 0.02);
        loss
    }
}

/// A few numbers, worked out by way of a megabyte.
#[model]
mod summary {
    use tensorweld::prelude::*;

    #[init]
    fn init() -> Param {
        let large = Tensor::randn((512, 512));
        Param::new(large.matmul(large.narrow(1, 0, 16)).sum(0))
    }

    #[forward]
    fn read(weights: &Param) -> Tensor {
        weights.get()
    }
}

/// Counts each thread's bytes apart, since tests run side by side.
struct Counting;

thread_local! {
    static HELD: Cell<isize> = const { Cell::new(0) };
    /// All that was ever allocated, which grows as the work done does.
    static TAKEN: Cell<usize> = const { Cell::new(0) };
    /// A larger allocation fails.
    static LARGEST: Cell<usize> = const { Cell::new(usize::MAX) };
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST.get() {
            return std::ptr::null_mut();
        }
        HELD.set(HELD.get() + layout.size() as isize);
        TAKEN.set(TAKEN.get() + layout.size());
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes that `work` keeps over this many rounds, once it has run a few times.
fn growth(rounds: usize, mut work: impl FnMut()) -> isize {
    (0..5).for_each(|_| work());
    let before = HELD.get();
    (0..rounds).for_each(|_| work());
    // A GPU is shared, so this thread may be the last to hold what another test allocated.
    (HELD.get() - before).max(0)
}

fn steps_and_models_leak_nothing(backend: Backend) {
    if backend.is_wgpu() {
        return adapters_leak_nothing(backend);
    }
    // Devices of their own keep other tests' allocations out of the count.
    let (device, steps, models) = match backend {
        Backend::Cpu => (Device::cpu_with(1, ""), 1_000_000, 1000),
        Backend::Emulated => (Device::emulated_cuda(usize::MAX).unwrap(), 500, 100),
        _ => (backend.device(), 1_000_000, 1000),
    };
    let new = || line::Model::new(&device).unwrap();
    let mut model = new();
    let (mut peaks, mut count) = ([0; 2], 0);
    let step = || {
        count += 1;
        model.learn([0.5, (count % 7) as f32]).unwrap();
        peaks[usize::from(count > 5)] = model.peak_bytes();
    };
    assert_eq!(growth(steps, step), 0);
    assert_eq!(peaks[0], peaks[1], "device memory grew");
    assert!(model.learn([0.5, 1.0]).unwrap().item().unwrap() < 0.1);
    assert_eq!(growth(models, || assert!(new().learn([0.5, 1.0]).unwrap().item().is_ok())), 0);
}

/// wgpu's own lists grow now and then, so what is ruled out is a byte for each round, time after time.
fn adapters_leak_nothing(backend: Backend) {
    if !is_alone() {
        return;
    }
    let step = |model: &mut line::Model| assert!(model.learn([0.5, 1.0]).unwrap().item().is_ok());
    let mut model = backend.build(line::Model::builder());
    let mut new = || step(&mut backend.build(line::Model::builder()));
    assert!((0..5).any(|_| growth(300, &mut new) < 300));
    growth(100, || step(&mut model));
    let peak = model.peak_bytes();
    assert!((0..5).any(|_| growth(2000, || step(&mut model)) < 2000));
    assert_eq!(model.peak_bytes(), peak);
}

#[test]
fn initialising_gives_its_room_back() {
    let device = Device::cpu_with(1, "");
    let used = || {
        let mut model = summary::Model::new(&device).unwrap();
        model.read().unwrap();
        model
    };
    // The thread keeps the first one's scratch space for products.
    assert!(used().peak_bytes() > 1 << 20);
    let (warm, _model) = (HELD.get(), used());
    assert!(HELD.get() - warm < 1 << 18, "it holds {} bytes", HELD.get() - warm);
}

#[model]
mod wide {
    use tensorweld::prelude::*;

    const N: Dim = Dim::up_to(1 << 12);

    #[init]
    fn init() -> Param {
        Param::new(Tensor::zeros((2, 1 << 20)))
    }

    #[forward]
    fn spread(weights: &Param, x: Tensor![f32; N]) -> Tensor {
        x.unsqueeze(1) + weights.get().narrow(1, 0, 512).flatten(0, 1)
    }
}

#[test]
fn results_of_growing_size_are_given_back() {
    let device = Device::cpu_with(1, "");
    let before = HELD.get();
    let mut model = wide::Model::new(&device).unwrap();
    for rows in (256..=2048).step_by(64) {
        model.spread(vec![1.0; rows]).unwrap();
    }
    assert!(HELD.get() - before < 32 << 20, "it holds {} bytes", HELD.get() - before);
    let kept = model.spread([1.0]).unwrap();
    drop(model);
    assert!(HELD.get() - before < 1 << 20, "it keeps {} bytes", HELD.get() - before);
    assert_eq!(kept.to_vec().unwrap(), [1.0; 1024]);
}

#[test]
fn saving_needs_little_memory_and_says_if_there_is_none() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu_with(1, ""));
    let (path, mut model) = (folder.path().join("weights"), wide::Model::new(&device).unwrap());
    model.spread([1.0]).unwrap();
    let outcomes = [2 << 20, 1 << 16].map(|largest| {
        LARGEST.set(largest);
        model.save(&path).map_err(|error| error.kind())
    });
    LARGEST.set(usize::MAX);
    assert_eq!(outcomes, [Ok(()), Err(ErrorKind::OutOfMemory)]);
    model.load(&path).unwrap();
}

/// For each of three rounds of `steps`, the bytes that it allocates and those that it keeps.
fn rounds(steps: usize, mut step: impl FnMut()) -> [(usize, isize); 3] {
    [(); 3].map(|()| {
        let before = (TAKEN.get(), HELD.get());
        (0..steps).for_each(|_| step());
        (TAKEN.get() - before.0, HELD.get() - before.1)
    })
}

/// A training step outside a model, with state that nothing reads and a weight that never changes.
fn eager_step(rows: usize) -> impl Fn() {
    eager::set_training(true);
    let (fixed, norm, out) = (Linear::new(8, 8), BatchNorm::new(8), Linear::new(8, 8));
    let (adam, x) = (AdamW::new(out.params()), Tensor::randn((rows, 8)));
    move || adam.step(out.forward(norm.forward(fixed.forward(x))).mse_loss(x).backward(), 1e-3)
}

#[test]
fn a_loop_outside_a_model_takes_even_time_and_keeps_no_values() {
    let [_, second, third] = rounds(30, eager_step(256));
    assert!(third.0 < second.0 * 11 / 10, "{second:?} {third:?}");
    assert!(third.1 < third.0 as isize / 10, "{third:?}");
}

#[test]
fn steps_in_scopes_keep_nothing() {
    let step = eager_step(256);
    let [_, _, (_, kept)] = rounds(30, || eager::scope(&step));
    // What is remembered of the latest values varies by one or two of them.
    assert!(kept < 100_000, "{kept}");
}

#[test]
fn a_carried_tensor_larger_than_what_is_remembered_is_not_computed_from_the_start() {
    let mut x = Tensor::zeros(300_000);
    let other = Tensor::ones(300_000);
    let [_, second, third] = rounds(3, || {
        x += other;
        x.select(0, 0).item::<f32>();
        // Pushes `x` out.
        (-(-(-(-(-other))))).select(0, 0).item::<f32>();
    });
    assert!(third.0 < second.0 * 11 / 10, "{second:?} {third:?}");
    assert_eq!(x.select(0, 7).item::<f32>(), 9.0);
}
