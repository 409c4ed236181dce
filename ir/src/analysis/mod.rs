//! Questions about a graph that several stages ask.

mod modifiers;
mod order;
mod positions;
mod ranges;
mod sizes;
mod strides;
mod weights;

pub(crate) use modifiers::*;
pub(crate) use order::Order;
pub(crate) use positions::*;
pub(crate) use ranges::largest_natural;
pub(crate) use sizes::*;
pub(crate) use strides::*;
pub(crate) use weights::*;
