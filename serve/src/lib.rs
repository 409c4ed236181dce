//! Serves language models that Tensorweld compiled.

// The macros name this crate as their users do.
extern crate self as tensorweld_serve;

mod network;
#[path = "step.rs"]
mod step_library;

pub use network::{Network, Split, Whole};
pub use step_library::step;

/// Any failure, with a message for people.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
/// A value, or an [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// What the macros' code uses. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::network::{Drawn, Ends, Layer, Rows, Sampler, load};
}
