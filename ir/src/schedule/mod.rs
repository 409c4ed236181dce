//! From graphs to kernels and a plan, once per target.

mod target;

pub use target::Target;

use crate::kernel::Kernel;
use crate::plan::{Plan, Wave};

/// A module's distinct kernels and the plan that calls them.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub kernels: Vec<Kernel>,
    pub plan: Plan<Wave>,
}
