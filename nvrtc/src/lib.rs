//! Compiles CUDA C with NVRTC: during the build, and at run time when nothing embedded loads.

#[cfg(feature = "compiler")]
mod architecture;
mod cache;
#[cfg(feature = "compiler")]
mod compiler;
#[cfg(feature = "compiler")]
mod search;

use std::num::NonZero;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, thread};

#[cfg(feature = "compiler")]
pub use architecture::Architecture;
pub use cache::{Cache, Key};
#[cfg(feature = "compiler")]
pub use compiler::{Compiled, Nvrtc};

/// The environment variables that decide what is compiled, and by which NVRTC.
pub const ENVIRONMENT: [&str; 6] =
    ["CUDA_COMPUTE_CAP", "CUDA_PATH", "CUDA_ROOT", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX"];

/// Why something could not be compiled, in words meant for the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// Applies `work` to every item, on all cores, and returns the results in the items' order.
pub fn on_all_cores<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let results: Vec<OnceLock<R>> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let drain = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { break };
            results[index].get_or_init(|| work(item));
        }
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        // Compilers recurse deeply, and the caller's stack may be small.
        let start = |_| thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, drain).ok();
        if (0..cores.min(items.len())).filter_map(start).count() == 0 {
            drain();
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
