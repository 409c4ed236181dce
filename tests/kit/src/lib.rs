//! Random models, and the means to hold a compiled one to the reference interpreter.

mod compare;
mod executor;
mod networks;
mod random;
mod recurrences;
mod targets;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use compare::{Sizes, Subject, assert_close, compare, random_inputs};
pub use executor::Executor;
pub use networks::{Scale, random_network};
pub use random::{random_module, random_smooth_module};
pub use recurrences::random_recurrence;
pub use targets::{TARGETS, ToyTarget};

/// Checks the seeds `0..usual`, or those of `TENSORWELD_SEEDS=first..end` for a longer search, and
/// then names those for which `check` panicked.
pub fn for_seeds(usual: u64, check: impl Fn(u64)) {
    let setting = std::env::var("TENSORWELD_SEEDS").unwrap_or(format!("0..{usual}"));
    let seeds = setting.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    let fails = |&seed: &u64| {
        let outcome = catch_unwind(AssertUnwindSafe(|| check(seed)));
        outcome.inspect_err(|_| eprintln!("at seed {seed}")).is_err()
    };
    let seeds = seeds.expect("TENSORWELD_SEEDS is a range, such as 100..200");
    let failed: Vec<u64> = seeds.filter(fails).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
