//! Random models, and the means to hold a compiled one to the reference interpreter.

mod compare;
mod executor;
mod random;
mod targets;
#[cfg(test)]
mod tests;

pub use compare::{Sizes, Subject, assert_close, compare, random_inputs};
pub use executor::Executor;
pub use random::{random_module, random_smooth_module};
pub use targets::{TARGETS, ToyTarget};

/// The seeds to try: `0..usual`, or the range `TENSORWELD_SEEDS=first..end` for a longer search.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    let Ok(setting) = std::env::var("TENSORWELD_SEEDS") else { return 0..usual };
    let bounds = setting.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    bounds.expect("TENSORWELD_SEEDS is a range, such as 100..200")
}
