//! Feeding a training loop.

mod batches;
mod permutation;
mod prefetch;

pub use batches::{Batch, Batches};
pub use prefetch::{Prefetch, prefetch};
