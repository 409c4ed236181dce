//! Describes the kernel of each group that stores anything, and orders their accesses to state.
//!
//! A state is updated in place, after its readers and after every index check. Where that cannot
//! be, its new value goes to a temporary, and a copy commits it.

mod body;
mod describe;
mod form;
mod hazards;
mod modifiers;
mod skeletons;
mod work;

pub use form::{Task, Tasks};

use std::collections::BTreeSet;

use crate::fuse::Fused;
use crate::verify::verified;

pub fn bufferize(fused: &Fused) -> Tasks {
    let in_place = describe::describe(fused, &BTreeSet::new());
    let staged = hazards::conflicts(&in_place);
    let tasks = if staged.is_empty() {
        in_place
    } else {
        hazards::with_commits(describe::describe(fused, &staged), &staged, &fused.laid.graph)
    };
    verified("bufferize", hazards::ordered(tasks), Tasks::verify)
}
