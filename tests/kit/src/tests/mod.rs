//! The passes of `tensorweld_ir`, each against the reference interpreter.

mod gradients;
mod rewrite;
mod schedule;
