//! The benchmark workloads, and what runs them.
//!
//! This crate holds only their definitions. They are compiled into models by `benches/workloads`,
//! which tests never build.

mod data;
mod definitions;
mod rewritten;
mod served;
mod workload;
pub mod zoo;

pub use data::Data;
pub use definitions::definitions as model;
pub use rewritten::program_for;
pub use served::serving;
pub use workload::{Outcome, Running, Series, Workload, sample};
