//! Loops and calls: operations whose bodies are graphs of their own. They nest.

mod body;
mod call;
mod scan;

pub use call::{checkpoint, cuda_kernel};
pub use scan::scan;
