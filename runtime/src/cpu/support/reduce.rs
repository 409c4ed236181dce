//! Runs of values, and reductions over them in an order that no instruction set changes.

use std::cell::RefCell;
use std::mem::{self, MaybeUninit};

use std::ops::{Deref, DerefMut, Range};

use super::RUN;
use super::matrix::sized;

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

/// The run from `offset` on if it `exists`, and otherwise a run of zeros.
#[inline(always)]
pub fn or_zeros<T>(exists: bool, buffer: *mut T, offset: i64) -> *const T {
    static ZEROS: [u64; RUN] = [0; RUN];
    if exists { buffer.wrapping_offset(offset as isize) } else { ZEROS.as_ptr().cast() }
}

/// Stale values that start a cache line, in memory that this thread keeps for its next task.
pub(super) struct Spare {
    memory: Vec<f32>,
    used: Range<usize>,
}

thread_local!(static SPARES: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) });

impl Spare {
    pub fn new(length: usize) -> Spare {
        let mut memory = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
        let start = sized(&mut memory, length).as_ptr().addr();
        let first = (start - memory.as_ptr().addr()) / size_of::<f32>();
        Spare { memory, used: first..first + length }
    }
}

impl Deref for Spare {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        // SAFETY: `new` took the range from this memory.
        unsafe { self.memory.get_unchecked(self.used.clone()) }
    }
}

impl DerefMut for Spare {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: `new` took the range from this memory.
        unsafe { self.memory.get_unchecked_mut(self.used.clone()) }
    }
}

impl Drop for Spare {
    #[inline(always)]
    fn drop(&mut self) {
        put_back(mem::take(&mut self.memory));
    }
}

fn put_back(memory: Vec<f32>) {
    SPARES.with_borrow_mut(|spares| spares.push(memory));
}

/// Rows of values that one pass of a row kernel keeps for the next.
pub struct RowScratch {
    values: Spare,
    cols: i64,
}

impl RowScratch {
    pub fn new(slots: i64, cols: i64) -> RowScratch {
        RowScratch { values: Spare::new((slots * cols) as usize), cols }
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
