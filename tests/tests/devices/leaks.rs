//! Steps and models give back the host memory that they take.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tensorweld::Device;
use tensorweld_tests::{Backend, on_each_device};

use crate::models::{examples, mlp};

on_each_device!(steps_and_models_leak_nothing);

/// Counts each thread's bytes apart, since tests run side by side.
struct Counting;

thread_local!(static HELD: Cell<isize> = const { Cell::new(0) });

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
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
    HELD.get() - before
}

fn steps_and_models_leak_nothing(backend: Backend) {
    // Devices of their own keep other tests' allocations out of the count.
    let (device, steps, models) = match backend {
        Backend::Cpu => (Device::cpu_with(1, ""), 1_000_000, 1000),
        Backend::Emulated => (Device::emulated_cuda(usize::MAX).unwrap(), 500, 100),
        _ => (backend.device(), 1_000_000, 1000),
    };
    let (mut model, (x, _)) = (mlp::Model::new(&device).unwrap(), examples(1));
    let step = || assert_eq!(model.double(&x).unwrap().shape(), [1, 12]);
    assert_eq!(growth(steps, step), 0);
    let use_once =
        || assert!(mlp::Model::new(&device).unwrap().double(&x).unwrap().to_vec().is_ok());
    assert_eq!(growth(models, use_once), 0);
}
