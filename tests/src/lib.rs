//! What the test binaries share: running a test on each device, and compiling a module that was
//! recorded as the test runs, which needs no macro expansion.

mod backend;
mod cases;
mod process;
mod recorded;
mod rust_library;

pub use backend::Backend;
pub use cases::{Cases, Inputs, assert_close};
pub use process::is_alone;
pub use recorded::{Recorded, Value, cuda_code, program};
