//! Tensorweld's intermediate forms and the passes between them.
//!
//! [`Tensor`] operations [`record`] a [`Module`] of graphs, with gradients as ordinary nodes. The
//! passes behind the `compiler` feature simplify it and schedule it, for one target, into
//! [`kernel`] descriptions and a [`plan`].

mod autodiff;
mod dim;
mod dtype;
mod expr;
pub mod graph;
#[cfg(feature = "compiler")]
pub mod interpret;
mod json;
pub mod kernel;
mod mixer;
pub mod plan;
mod quantize;
mod ranks;
pub mod record;
#[cfg(feature = "compiler")]
pub mod rewrite;
pub mod scalar;
mod scan;
#[cfg(feature = "compiler")]
pub mod schedule;
mod schema;
mod state;
mod tensor;

pub use autodiff::{Grads, grad};
pub use dim::{Axes, Dim, Shape};
pub use dtype::{DType, Precision};
pub use expr::{Atom, Expr, Name, Term, Var};
pub use graph::{Module, Site};
pub use json::Json;
pub use quantize::{INT4_GROUP, Quantization};
pub use record::{Diagnostic, Recording, is_training};
pub use scalar::{BinaryOp, Literal, ReduceOp, UnaryOp};
pub use scan::{checkpoint, cuda_kernel, scan};
pub use schema::*;
pub use state::{Buffer, Param, Slot};
pub use tensor::{Operand, Tensor, Tensors};
