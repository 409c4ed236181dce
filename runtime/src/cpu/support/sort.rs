//! Sorting, selecting and searching within one row.

use std::hint::select_unpredictable;

use super::{BASELINE_FMA, exp, prefetch};

/// How many keys are tested at once, in a loop that vectorises.
const STRETCH: usize = 32;
/// Up to this many first keys are kept in order as they are met.
const MOST_INSERTED: usize = 8;
/// Shorter rows are sorted by comparisons.
const SHORTEST_COUNTED: usize = 512;
const DIGIT_BITS: u32 = 11;

pub(super) trait Key: Copy + PartialOrd {
    /// An integer that orders keys as a sort does.
    fn rank(self) -> u64;
}

impl Key for f32 {
    #[inline(always)]
    fn rank(self) -> u64 {
        // Adding zero makes both zeros one key.
        let bits = (self + 0.0).to_bits();
        let flipped = bits ^ ((bits.cast_signed() >> 31).cast_unsigned() | 1 << 31);
        u64::from(if self.is_nan() { u32::MAX } else { flipped })
    }
}

impl Key for i32 {
    #[inline(always)]
    fn rank(self) -> u64 {
        u64::from(self.cast_unsigned() ^ 1 << 31)
    }
}

impl Key for i64 {
    #[inline(always)]
    fn rank(self) -> u64 {
        self.cast_unsigned() ^ 1 << 63
    }
}

pub(super) trait Position {
    fn of(position: usize) -> Self;
}

impl Position for i32 {
    fn of(position: usize) -> i32 {
        position as i32
    }
}

impl Position for i64 {
    fn of(position: usize) -> i64 {
        position as i64
    }
}

/// Room that is kept from one row to the next. An entry is a rank above a 32-bit position, so no two
/// are equal and any sort of them is stable.
#[derive(Default)]
pub(super) struct Sorter {
    wide: Vec<u128>,
    narrow: Vec<u64>,
}

impl Sorter {
    /// Fills `first` with the positions of as many keys, from the start of their order. `room` has
    /// two words for each key, and spares a long row the faults of fresh pages.
    pub fn sort<K: Key, P: Position>(
        &mut self,
        keys: &[K],
        descending: bool,
        room: Option<&mut [u64]>,
        first: &mut [P],
    ) {
        if descending && first.len() <= MOST_INSERTED.max(keys.len() / 16) {
            self.select_largest(keys, first.len());
            return write(first, self.wide.iter().map(|&entry| entry as u32));
        }
        let room = room.unwrap_or_else(|| {
            self.narrow.resize(2 * keys.len(), 0);
            &mut self.narrow
        });
        let flip = if descending { u64::MAX } else { 0 };
        let rank = |key: K| key.rank() ^ flip;
        let ranks = || keys.iter().map(|&key| rank(key));
        let (low, high) = ranks().fold((u64::MAX, 0), |(a, b), own| (a.min(own), b.max(own)));
        let bits = u64::BITS - high.saturating_sub(low).leading_zeros();
        let dropped = bits.saturating_sub(32);
        let unsorted = ranks().zip(0..).map(|(rank, at)| (rank - low) >> dropped << 32 | at);
        let entries = sort_entries(unsorted, room, bits - dropped);
        if dropped > 0 {
            for alike in entries.chunk_by_mut(|a, b| a >> 32 == b >> 32) {
                alike.sort_unstable_by_key(|&entry| (rank(keys[entry as u32 as usize]), entry));
            }
        }
        write(first, entries.iter().map(|&entry| entry as u32));
    }

    /// Leaves the entries of the `count` largest keys at the start of `wide`, in order. Once a few
    /// have been seen, most stretches hold nothing above the bar.
    fn select_largest<K: Key>(&mut self, keys: &[K], count: usize) {
        let (best, entry) =
            (&mut self.wide, |at: usize| u128::from(!keys[at].rank()) << 32 | at as u128);
        best.clear();
        best.extend((0..count).map(entry));
        best.sort_unstable();
        let mut bar = keys[best[count - 1] as u32 as usize];
        // NaN is not comparable, and so gets a closer look.
        let may_win = |key: K, bar: K| !key.le(&bar);
        for (stretch, start) in keys[count..].chunks(STRETCH).zip((count..).step_by(STRETCH)) {
            if !stretch.iter().fold(false, |any, &key| any | may_win(key, bar)) {
                continue;
            }
            for (&key, at) in stretch.iter().zip(start..) {
                if !may_win(key, bar) {
                    continue;
                }
                if count <= MOST_INSERTED {
                    let mut moving = entry(at);
                    for kept in best.iter_mut() {
                        (*kept, moving) = (moving.min(*kept), moving.max(*kept));
                    }
                } else {
                    best.push(entry(at));
                    if best.len() < 2 * count {
                        continue;
                    }
                    best.select_nth_unstable(count - 1);
                    best.truncate(count);
                }
                bar = keys[best[count - 1] as u32 as usize];
            }
        }
        best.sort_unstable();
    }
}

fn write<P: Position>(first: &mut [P], positions: impl Iterator<Item = u32>) {
    first.iter_mut().zip(positions).for_each(|(place, at)| *place = P::of(at as usize));
}

/// Sorts entries whose ranks have `bits` bits into one half of `room`, by radix if there are many.
fn sort_entries(
    unsorted: impl Iterator<Item = u64> + Clone,
    room: &mut [u64],
    bits: u32,
) -> &mut [u64] {
    let (mut entries, mut spare) = room.split_at_mut(room.len() / 2);
    if entries.len() < SHORTEST_COUNTED {
        entries.iter_mut().zip(unsorted).for_each(|(place, entry)| *place = entry);
        entries.sort_unstable();
        return entries;
    }
    let passes = bits.div_ceil(DIGIT_BITS).max(1);
    let width = bits.div_ceil(passes);
    let digit =
        |pass: u32| move |entry: u64| (entry >> (32 + pass * width)) as usize % (1 << width);
    deal(unsorted, digit(0), 1 << width, entries);
    for pass in 1..passes {
        deal(entries.iter().copied(), digit(pass), 1 << width, spare);
        std::mem::swap(&mut entries, &mut spare);
    }
    entries
}

/// One pass of a radix sort, by a digit that is below `base`.
fn deal(
    entries: impl Iterator<Item = u64> + Clone,
    digit: impl Fn(u64) -> usize,
    base: usize,
    into: &mut [u64],
) {
    let (mut starts, mut total) = (vec![0_u32; base], 0);
    entries.clone().for_each(|entry| starts[digit(entry)] += 1);
    starts.iter_mut().for_each(|start| (*start, total) = (total, total + *start));
    entries.for_each(|entry| {
        let start = &mut starts[digit(entry)];
        // There are more streams of stores than the processor follows by itself.
        prefetch::line(into.as_ptr().wrapping_add(*start as usize + 8).cast());
        into[*start as usize] = entry;
        *start += 1;
    });
}

/// Fills `places` with how many of the ascending `keys` are below each that is `sought`, or with `right`
/// not above it. Several searches take their steps together, so that their loads overlap.
pub(super) fn search<K: Key, P: Position>(keys: &[K], sought: &[K], right: bool, places: &mut [P]) {
    const TOGETHER: usize = 16;
    for (places, sought) in places.chunks_mut(TOGETHER).zip(sought.chunks(TOGETHER)) {
        let ranks: [u64; TOGETHER] =
            std::array::from_fn(|at| sought[at.min(sought.len() - 1)].rank());
        // Each place is one of `open` from its lowest on.
        let (mut lowest, mut open) = ([0; TOGETHER], keys.len() + 1);
        while open > 1 {
            let half = open / 2;
            for (low, &rank) in lowest.iter_mut().zip(&ranks) {
                let other = keys[*low + half - 1].rank();
                *low += select_unpredictable((other < rank) | (right & (other == rank)), half, 0);
            }
            open -= half;
        }
        places.iter_mut().zip(lowest).for_each(|(place, low)| *place = P::of(low));
    }
}

/// The key at which the weights of the largest reach what is `wanted`. It sums the weights by their
/// keys' first digit, and sorts only the keys with the digit that decides.
pub(super) fn threshold(keys: &[f32], wanted: f32, by_mass: bool) -> f32 {
    let weight = |key: f32| {
        if by_mass { exp::<BASELINE_FMA>(if key < 0.0 { key } else { 0.0 }) } else { 1.0 }
    };
    let digit = |key: f32| (!key.rank() as u32 >> (32 - DIGIT_BITS)) as usize;
    let mut left = f64::from(wanted);
    let mut candidates = if keys.len() < SHORTEST_COUNTED {
        left *= if by_mass { keys.iter().map(|&key| f64::from(weight(key))).sum() } else { 1.0 };
        keys.to_vec()
    } else {
        let mut sums = vec![0.0; 1 << DIGIT_BITS];
        for stretch in keys.chunks(STRETCH) {
            let (mut digits, mut weights) = ([0; STRETCH], [0.0; STRETCH]);
            for (at, &key) in stretch.iter().enumerate() {
                (digits[at], weights[at]) = (digit(key) as u32, weight(key));
            }
            (0..stretch.len()).for_each(|at| sums[digits[at] as usize] += f64::from(weights[at]));
        }
        left *= if by_mass { sums.iter().sum() } else { 1.0 };
        let last = sums.iter().rposition(|&sum| sum > 0.0).unwrap_or(0);
        let chosen = (0..last).find(|&own| sums[own] > 0.0 && is_reached(&mut left, sums[own]));
        let chosen = chosen.unwrap_or(last);
        keys.iter().copied().filter(|&key| digit(key) == chosen).collect()
    };
    candidates.sort_unstable_by_key(|key| !key.rank());
    let found = candidates.iter().find(|&&key| is_reached(&mut left, weight(key).into()));
    found.or(candidates.last()).copied().unwrap_or(f32::NAN)
}

/// Whether `weight` makes up what is `left`. If not, it is taken off that.
fn is_reached(left: &mut f64, weight: f64) -> bool {
    let is_enough = weight >= *left;
    *left -= if is_enough { 0.0 } else { weight };
    is_enough
}
