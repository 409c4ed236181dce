//! A shuffle that takes no memory, and any place of which is known at once.
//!
//! A resumed run depends on its results, so they must never change.

use tensorweld_ir::scalar::{GOLDEN_GAMMA, mix};

const ROUNDS: u64 = 12;
/// Narrower halves would leave the orders of a few samples unequally likely.
const FEWEST_HALF_BITS: u32 = 4;

/// A well-mixed number for each pair.
pub(super) fn derive(key: u64, number: u64) -> u64 {
    mix(mix(key.wrapping_add(GOLDEN_GAMMA)).wrapping_add(number))
}

/// What the order that `key` chooses of `0..length` has at `place`.
///
/// A Feistel network permutes the numbers of twice `half` bits. Applying it until the result is in
/// range again, which is called cycle walking, permutes those in range.
pub(super) fn permuted(place: usize, length: usize, key: u64) -> usize {
    let half = (usize::BITS - (length - 1).leading_zeros()).div_ceil(2).max(FEWEST_HALF_BITS);
    let (mask, mut value) = ((1u64 << half) - 1, place as u64);
    loop {
        let (mut left, mut right) = (value >> half, value & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (derive(key, round << 32 | right) & mask));
        }
        value = left << half | right;
        if value < length as u64 {
            return value as usize;
        }
    }
}
