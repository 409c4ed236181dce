//! Which stores can be made by the loop that computes their values, with no copy in between.
//!
//! The compiler vectorises such a loop only if it can check beforehand that nothing overlaps, for
//! which each address must move along with the lane.

use std::collections::BTreeSet;

use tensorweld_ir::kernel::{Access, Kernel, Scalar, ValueId, values_named_in};
use tensorweld_ir::{Atom, Expr, UnaryOp, Var};

/// There is a check for each pair of a store and another address.
const MOST_ADDRESSES: usize = 12;

/// Whether a loop over these values loads nothing but a few runs of adjacent elements.
pub fn is_plain(kernel: &Kernel, values: &BTreeSet<ValueId>) -> bool {
    let ops = || values.iter().map(|&id| &kernel.body[id as usize].op);
    let loads = ops().filter(|op| matches!(op, Scalar::Load { .. })).count();
    loads + kernel.stores.len() <= MOST_ADDRESSES
        && ops().all(|op| match *op {
            Scalar::Load { offset, ref guard, .. } => is_adjacent(offset) && guard.is_empty(),
            // These look up a table.
            Scalar::Unary(UnaryOp::Sin | UnaryOp::Cos, _) => false,
            _ => true,
        })
}

/// Whether the store is unconditional, to adjacent elements, and the only one to its buffer.
pub fn can_store(kernel: &Kernel, buffer: usize, offset: Expr) -> bool {
    is_adjacent(offset)
        && kernel.stores.iter().filter(|store| store.buffer() == Some(buffer)).count() == 1
        && (kernel.bindings[buffer].access != Access::WriteState || writes_only_state(kernel))
}

/// Such a kernel has nothing to do after a failed check, so its stores need no condition each.
pub fn writes_only_state(kernel: &Kernel) -> bool {
    let is_state = |buffer: usize| kernel.bindings[buffer].access == Access::WriteState;
    !kernel.stores.is_empty()
        && kernel.stores.iter().all(|store| store.buffer().is_some_and(is_state))
}

/// Whether the offset goes up by one from lane to lane, and names no value.
pub fn is_adjacent(offset: Expr) -> bool {
    let distance = offset - offset.with(Var::Lane, Expr::ZERO);
    matches!(distance.as_atom(), Some(Atom::Var(Var::Lane, _)))
        && values_named_in(offset).is_empty()
}
