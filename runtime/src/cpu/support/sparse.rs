//! The sparse operations, whose rows are dealt out to threads.

use std::slice;

pub use tensorweld_ir::graph::Sparse;

use super::scatter::update_slots;
use super::sort::{Key, Position, Sorter, search, threshold};
use super::{Call, DType, Operand, ceil_div, piece};

/// The first operand is `[rows, length]`, and the result is `[rows, count]`.
pub struct SparseCall<'a> {
    pub op: Sparse,
    pub rows: i64,
    pub length: i64,
    pub count: i64,
    pub operands: &'a [Operand],
    pub result: Operand,
    /// For a sort of long rows: `[rows, 2 * length]` words of 64 bits.
    pub scratch: Option<Operand>,
    /// The check that it makes of its first operand, whose elements then name results.
    pub check: Option<u32>,
}

/// # Safety
/// See the [module](super).
pub unsafe fn sparse(call: &Call, own: &SparseCall) {
    const ELEMENTS_PER_TASK: i64 = 1 << 13;
    const SEARCHES_PER_TASK: i64 = 1 << 11;
    if own.count <= 0 {
        let rows = (0..own.rows).map(|number| Row { call, own, number, results: [0, 0] });
        // SAFETY: only indices are checked.
        return rows.for_each(|row| unsafe { row.check() });
    }
    let (each, dtype) = (own.length + own.count, own.operands[0].dtype);
    let height = ceil_div(ELEMENTS_PER_TASK, each);
    // Only a search's results do not depend on each other.
    let width = if let Sparse::Search { .. } = own.op { SEARCHES_PER_TASK } else { own.count };
    let across = ceil_div(own.count, width);
    call.for_each(ceil_div(own.rows, height) * across, 8 * own.rows * each, &|task| {
        let (first, length) = (task % across * width, width.min(own.count - task % across * width));
        let rows = piece(task / across, height, own.rows);
        let rows = rows.map(|number| Row { call, own, number, results: [first, length] });
        // SAFETY: each type is that of the operand that it is used for, and a result has one task.
        unsafe {
            match (own.op, dtype, own.result.dtype.size()) {
                (Sparse::Overwrite, _, 1) => rows.for_each(|row| row.overwrite::<u8>()),
                (Sparse::Overwrite, _, 2) => rows.for_each(|row| row.overwrite::<u16>()),
                (Sparse::Overwrite, _, 4) => rows.for_each(|row| row.overwrite::<u32>()),
                (Sparse::Overwrite, ..) => rows.for_each(|row| row.overwrite::<u64>()),
                (Sparse::Count, ..) => rows.for_each(|row| row.tally(|count, _| count + 1)),
                (Sparse::Last, ..) => rows.for_each(|row| row.tally(|_, position| position + 1)),
                (Sparse::Threshold { by_mass }, ..) => rows.for_each(|row| {
                    row.result()[0] = threshold(row.first(), row.operand(1, 1)[0], by_mass);
                }),
                (_, DType::F32, 4) => order::<f32, i32>(rows),
                (_, DType::F32, _) => order::<f32, i64>(rows),
                (_, DType::I32, 4) => order::<i32, i32>(rows),
                (_, DType::I32, _) => order::<i32, i64>(rows),
                (_, _, 4) => order::<i64, i32>(rows),
                _ => order::<i64, i64>(rows),
            }
        }
    });
}

/// Sorts or searches each row.
///
/// # Safety
/// The keys are `K`s and the results `P`s.
unsafe fn order<'a, K: Key, P: Position>(rows: impl Iterator<Item = Row<'a>>) {
    let mut sorter = Sorter::default();
    for row in rows {
        // SAFETY: the types are right.
        let (keys, result) = unsafe { (row.first::<K>(), row.result::<P>()) };
        if let Sparse::Sort { descending, .. } = row.own.op {
            // SAFETY: each row has that much of the scratch space to itself.
            let room = row.own.scratch.map(|scratch| unsafe {
                slice::from_raw_parts_mut(row.start(scratch, 2 * row.own.length), 2 * keys.len())
            });
            sorter.sort(keys, descending, room, result);
            continue;
        }
        // SAFETY: a search's second operand has a key for each result.
        let sought = &unsafe { row.operand::<K>(1, row.own.count) }[row.results[0] as usize..];
        search(keys, sought, row.own.op == Sparse::Search { right: true }, result);
    }
}

/// Its unsafe methods need the types and lengths that the operation's matrices have, and the
/// results to be no other thread's.
#[derive(Clone, Copy)]
struct Row<'a> {
    call: &'a Call<'a>,
    own: &'a SparseCall<'a>,
    number: i64,
    /// The first of its results that the task makes, and how many.
    results: [i64; 2],
}

impl<'a> Row<'a> {
    fn start<T>(self, matrix: Operand, length: i64) -> *mut T {
        self.call.buffer::<T>(matrix.buffer).wrapping_add((self.number * length) as usize)
    }

    unsafe fn operand<T>(self, number: usize, length: i64) -> &'a [T] {
        let start = self.start(self.own.operands[number], length);
        // SAFETY: the row is within the buffer, which nothing writes meanwhile.
        if length == 0 { &[] } else { unsafe { slice::from_raw_parts(start, length as usize) } }
    }

    unsafe fn first<T>(self) -> &'a [T] {
        // SAFETY: that is its length.
        unsafe { self.operand(0, self.own.length) }
    }

    unsafe fn result<T>(self) -> &'a mut [T] {
        let (start, [first, length]) =
            (self.start::<T>(self.own.result, self.own.count), self.results);
        // SAFETY: they are within the buffer, are at least one, and are this thread's.
        unsafe { slice::from_raw_parts_mut(start.add(first as usize), length as usize) }
    }

    unsafe fn check(self) {
        if let Some(check) = self.own.check {
            // SAFETY: indices are i64s.
            self.call.check(check, unsafe { self.first() }, self.own.count);
        }
    }

    /// Updates the slot that each index names, given the index's position.
    #[inline(always)]
    unsafe fn update<T>(self, slots: &mut [T], update: impl FnMut(&mut T, usize)) {
        // SAFETY: indices are i64s.
        unsafe {
            let indices = self.first::<i64>();
            if !update_slots(slots, indices.len(), |at| indices[at] as usize, update) {
                self.check();
            }
        }
    }

    /// `next` is given a slot's tally so far, and the position of an index that names it.
    unsafe fn tally(self, next: impl Fn(i32, i32) -> i32) {
        // SAFETY: those are a tally's types.
        unsafe {
            let tallies = self.result::<i32>();
            tallies.fill(0);
            self.update(tallies, |tally, at| *tally = next(*tally, at as i32));
        }
    }

    unsafe fn overwrite<T: Copy>(self) {
        // SAFETY: those are its operands' lengths, and a `T` is as large as their elements.
        unsafe {
            let (values, result) = (self.operand::<T>(1, self.own.length), self.result());
            result.copy_from_slice(self.operand(2, self.own.count));
            self.update(result, |slot, at| *slot = *values.get_unchecked(at));
        }
    }
}
