//! Tensorweld's intermediate forms and the passes between them.
//!
//! [`Tensor`] operations [`record`] a [`Module`] of graphs, with gradients as ordinary nodes. The
//! stages behind the `compiler` feature each have a folder, and [`schedule`] runs them in order for
//! one [`target`]. They end in [`kernel`] descriptions and a [`plan`], and a code generator lowers
//! those to [`loops`].

mod autodiff;
mod dim;
mod dtype;
pub mod eager;
mod expr;
pub mod graph;
pub mod interpret;
mod json;
mod mixer;
mod nested;
pub mod plan;
mod quantize;
mod ranks;
pub mod record;
pub mod scalar;
mod schema;
mod size_class;
mod state;
mod tensor;
pub mod window;

#[cfg(feature = "compiler")]
mod analysis;
#[cfg(feature = "compiler")]
pub mod bufferize;
#[cfg(feature = "compiler")]
pub mod classes;
#[cfg(feature = "compiler")]
pub mod fuse;
#[cfg(feature = "compiler")]
pub mod hoist;
#[cfg(feature = "compiler")]
pub mod kernel;
#[cfg(feature = "compiler")]
pub mod layout;
#[cfg(feature = "compiler")]
pub mod legalize;
#[cfg(feature = "compiler")]
pub mod loops;
#[cfg(feature = "compiler")]
pub mod rewrite;
#[cfg(feature = "compiler")]
pub mod schedule;
#[cfg(feature = "compiler")]
pub mod select;
#[cfg(feature = "compiler")]
pub mod target;
#[cfg(feature = "compiler")]
pub mod verify;

pub use autodiff::{Grads, grad};
pub use dim::{Axes, Dim, Shape};
pub use dtype::{DType, Precision};
pub use expr::{Atom, Expr, Name, SharedBound, Term, Var};
pub use graph::{Module, Site};
pub use json::Json;
pub use nested::{checkpoint, cuda_kernel, scan};
pub use quantize::{Encoding, INT4_GROUP, Quantization, QuantizedParts, SUPER_BLOCK, Scales};
pub use record::{Diagnostic, Recording, is_training};
pub use scalar::{BinaryOp, Literal, ReduceOp, UnaryOp};
pub use schema::*;
pub use size_class::SizeClass;
pub use state::{Buffer, Param, Slot};
pub use tensor::{Operand, Tensor, Tensors};
