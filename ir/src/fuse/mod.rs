//! Decides which kernel computes each value, and which values are stored.
//!
//! [`group`] gives every computed value a home: the earliest kernel that has its operands at hand.
//! [`cut`] stores the values that are cheaper to load than to recompute, and [`rematerialize`] stores
//! some a second time so that the first copy can be freed. A group that stores nothing never becomes
//! a kernel.

mod column_sums;
mod cut;
mod form;
mod group;
mod hosting;
mod min_cut;
mod pairs;
mod prologue;
mod quadratic;
mod rematerialize;

pub use cut::cut;
pub(crate) use form::matvec_operands;
pub use form::{Fused, Group, GroupId, Kind, Space};
pub use group::group;
pub(crate) use quadratic::never_stored;
pub use rematerialize::rematerialize;

use crate::layout::LaidOut;
use crate::target::Target;
use crate::verify::verified;

pub fn fuse(laid: &LaidOut, target: &dyn Target) -> Fused {
    let grouped = verified("group", group(laid, target), Fused::verify);
    let cut = verified("cut", cut(grouped, target), Fused::verify);
    verified("rematerialize", rematerialize(cut, target.device()), Fused::verify)
}
