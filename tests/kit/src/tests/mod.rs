//! The passes of `tensorweld_ir`, each against the reference interpreter.

mod gradients;
mod rewrite;
mod schedule;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Tries every seed, and then names those that failed.
fn for_seeds(usual: u64, check: impl Fn(u64)) {
    let fails = |&seed: &u64| {
        catch_unwind(AssertUnwindSafe(|| check(seed)))
            .inspect_err(|_| eprintln!("at seed {seed}"))
            .is_err()
    };
    let failed: Vec<u64> = crate::seeds(usual).filter(fails).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
