//! Loops and calls: operations whose bodies are graphs of their own. They nest.

mod body;
mod call;
mod scan;

pub(crate) use call::call;
pub use call::{checkpoint, cuda_kernel};
#[cfg(feature = "compiler")]
pub(crate) use scan::bare_loop;
pub(crate) use scan::run as scan_in_order;
pub use scan::scan;
