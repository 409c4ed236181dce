//! Runs of values, and reductions over them in an order that no instruction set changes.

use std::cell::Cell;
use std::mem::{self, MaybeUninit};

use super::RUN;

const LANES: usize = 16;

/// Where a body's loop leaves one value for each point of a run.
///
/// A loop that stores nowhere else provably overwrites nothing that it loads, which is what lets
/// the compiler vectorise it.
pub struct Run<T>([MaybeUninit<T>; RUN]);

impl<T: Copy> Run<T> {
    #[inline(always)]
    pub const fn empty() -> Self {
        Run([MaybeUninit::uninit(); RUN])
    }

    #[inline(always)]
    pub fn filled(value: T, count: i64) -> Self {
        let mut run = Run::empty();
        run.0[..count as usize].fill(MaybeUninit::new(value));
        run
    }

    /// # Safety
    /// `index` must be below [`RUN`].
    #[inline(always)]
    pub unsafe fn set(&mut self, index: i64, value: T) {
        // SAFETY: the index is in bounds.
        unsafe { *self.0.as_mut_ptr().offset(index as isize) = MaybeUninit::new(value) }
    }

    /// # Safety
    /// That element must have been set.
    #[inline(always)]
    pub unsafe fn get(&self, index: i64) -> T {
        // SAFETY: the element was set, and so is in bounds.
        unsafe { *self.0.as_ptr().cast::<T>().offset(index as isize) }
    }

    /// # Safety
    /// The first `count` elements must have been set.
    #[inline(always)]
    pub unsafe fn first(&self, count: i64) -> &[T] {
        // SAFETY: the elements were set, and so are in bounds.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), count as usize) }
    }
}

/// Rows of values that one pass of a row kernel keeps for the next.
pub struct RowScratch {
    values: Vec<f32>,
    cols: i64,
}

thread_local!(static SPARE: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });

impl RowScratch {
    pub fn new(slots: i64, cols: i64) -> RowScratch {
        let mut values = SPARE.take();
        values.resize(values.len().max((slots * cols) as usize), 0.0);
        RowScratch { values, cols }
    }

    #[inline(always)]
    pub fn keep(&mut self, slot: i64, col: i64, values: &[f32]) {
        self.values[(slot * self.cols + col) as usize..][..values.len()].copy_from_slice(values);
    }

    /// # Safety
    /// The slot and the column must be in range.
    #[inline(always)]
    pub unsafe fn get(&self, slot: i64, col: i64) -> f32 {
        // SAFETY: the element is in range.
        unsafe { *self.values.as_ptr().offset((slot * self.cols + col) as isize) }
    }
}

impl Drop for RowScratch {
    #[inline(always)]
    fn drop(&mut self) {
        SPARE.set(mem::take(&mut self.values));
    }
}

/// Reduces into a fixed number of lanes, and then the lanes by halves.
#[inline(always)]
pub fn fold<T: Copy>(values: &[T], identity: T, combine: impl Fn(T, T) -> T) -> T {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut total = identity;
    if !groups.is_empty() {
        let mut lanes = [identity; LANES];
        for group in groups {
            for lane in 0..LANES {
                lanes[lane] = combine(lanes[lane], group[lane]);
            }
        }
        // Seen through, the halving below makes the compiler shuffle inside the loop above.
        let mut lanes = std::hint::black_box(lanes);
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
        }
        total = lanes[0];
    }
    for &value in rest {
        total = combine(total, value);
    }
    total
}
