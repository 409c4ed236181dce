//! Counts copies of values, so that work on long lists is paid for wherever it happens.

use std::cell::Cell;

use super::MAX_STEPS;

/// An ordinary expression makes this many, which its own step pays for.
const FREE: usize = 4;
/// Keeps what an endless loop can hoard to about a gigabyte.
const PER_STEP: usize = 2;

thread_local!(static UNPAID: Cell<usize> = const { Cell::new(0) });

/// Notes this many copies, or as much work.
pub fn note(copies: usize) {
    UNPAID.set(UNPAID.get().saturating_add(copies));
}

/// The steps that the copies since the last call are worth.
pub fn take_steps() -> usize {
    UNPAID.replace(0).saturating_sub(FREE) / PER_STEP
}

/// Whether one operation has outgrown every allowance, and should give up.
pub fn are_too_many() -> bool {
    UNPAID.get() / PER_STEP > MAX_STEPS
}
