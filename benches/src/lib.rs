//! The benchmark workloads, and what runs them.
//!
//! This crate holds only their definitions. They are compiled into models by `benches/workloads.rs`,
//! which tests never build.

mod data;
mod definitions;
mod workload;

pub use data::Data;
pub use definitions::definitions as model;
pub use workload::{Outcome, Running, Series, Workload};
