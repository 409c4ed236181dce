//! What runs a compiled model: devices, arrays, state and checkpoints.
//!
//! Everything that differs between devices is behind the traits of `backend`.

mod array;
mod backend;
mod builder;
mod checkpoint;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub mod data;
mod device;
mod element;
pub mod embed;
mod engine;
mod error;
mod fault;
mod finite;
mod input;
mod instance;
mod interop;
mod inventory;
mod machine;
mod memory;
mod ranks;
#[cfg(feature = "remote")]
pub mod remote;
mod report;
mod shapes;
mod source;
mod state;
#[cfg(feature = "tune")]
mod tuner;
#[cfg(feature = "wgpu")]
mod webgpu;

pub use array::{Array, Download};
pub use builder::Builder;
pub use checkpoint::Mapping;
pub use device::Device;
pub use element::Element;
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use input::Input;
pub use instance::Instance;
pub use inventory::{DeviceInfo, Inventory};
pub use ranks::Ranks;
pub use report::{LaunchProfile, Profile};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Every mutex here guards data that is valid between any two statements, so poison is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
