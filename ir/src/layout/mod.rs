//! Decides where values lie in memory: results, state, and the operands of heavy operations.
//!
//! A value is put where its first reader wants it, even through reshapes, permutations and
//! concatenations. Only a reader that cannot use that place gets a copy. What is not placed here is
//! left for fusion to store or to recompute.

mod access;
mod form;
mod operands;
mod place;
mod placer;

pub use form::{Buffer, LaidOut, Operand, Placement, Start, Storage};

use crate::legalize::Legal;
use crate::target::Device;
use crate::verify::verified;

pub fn lay_out(legal: &Legal, device: &Device) -> LaidOut {
    verified("lay out", place::place(&legal.graph, device), LaidOut::verify)
}
