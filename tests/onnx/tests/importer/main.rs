//! The importer on the reference interpreter.

#[path = "../../case.rs"]
mod case;
mod graphs;
mod node_tests;
mod refusals;
mod sizes;
mod spelt_out;
mod weights;
