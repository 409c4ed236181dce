//! The loop form: the last one before text.
//!
//! It is a small imperative language of typed variables and arrays, loops, guards, vector loads and
//! stores, and reductions. A target lowers a kernel description to it, choosing how the points are
//! dealt out to threads and lanes, and then prints it in its own language. What the form cannot say,
//! such as a tensor core instruction, is a call to the target's hand-written skeleton.

mod block;
mod scalar;
mod term;
mod text;
mod verify;
pub mod window;

pub use block::{Block, Loop, Statement, Unroll};
pub use scalar::{Point, evaluate, is_rounded};
pub use term::{Kind, Place, Term, Type};
pub use text::{Binds, Phrase, Text};
