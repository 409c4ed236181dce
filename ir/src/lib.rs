//! Tensorweld's intermediate forms and the passes between them.

mod dtype;
mod expr;
pub mod kernel;
pub mod plan;
pub mod scalar;
#[cfg(feature = "compiler")]
pub mod schedule;
mod schema;

pub use dtype::{DType, Precision};
pub use expr::{Atom, Expr, Name, Term, Var};
pub use scalar::{BinaryOp, Literal, ReduceOp, UnaryOp};
pub use schema::*;
