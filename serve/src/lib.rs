//! Serves language models that Tensorweld compiled: continuous batching over a paged cache, the OpenAI
//! protocol and a chat page.
//!
//! `tensorweld new DIR --model NAME` writes a crate that uses this one. There, [`network!`] compiles
//! the model, and [`Program`] is the command line. For a program of your own, give the network to an
//! [`Engine`] or to a [`Server`].

#![warn(missing_docs)]

// The macros name this crate as their users do.
extern crate self as tensorweld_serve;

mod engine;
#[expect(missing_docs, reason = "only the macros' code uses the rest")]
mod network;
mod program;
mod server;
mod settings;
#[path = "step.rs"]
mod step_library;
mod terminal;
mod text;

pub use engine::{Answer, Engine, Finish, Refusal, Request, Sampling, Scores, Token};
pub use network::{Network, Split, Whole};
pub use program::{Divided, Program};
pub use server::{Server, ServerOptions};
pub use step_library::step;
pub use tensorweld_hub::Result;
pub use text::Vocabulary;

/// What the macros' code uses. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::network::{Drawn, Ends, Layer, Rows, Sampler, is_gpu, load};
}
