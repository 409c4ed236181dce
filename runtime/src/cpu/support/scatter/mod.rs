//! The scatter skeleton. Each task owns a tile of the result and takes that tile's rows in order,
//! so no sum depends on the threads.

mod slots;

use std::hint::select_unpredictable;
use std::ops::Range;
use std::slice;

pub(super) use slots::update_slots;
use slots::{CACHED_BYTES, with_slots};

use super::matrix::{sized, with_scratch};
use super::{Body, Call, Matrices, Tile, ceil_div, piece, span};

/// The most totals in a tile of rows.
const TILE: i64 = 1 << 16;
/// How many elements of a source of one column are computed at a time.
const BATCH: i64 = 2048;
/// How many rows ahead of its use a listed row is fetched.
const LEAD: usize = 8;

pub struct Scatter<'a> {
    pub batch: i64,
    pub slots: i64,
    pub count: i64,
    pub cols: i64,
    /// It keeps the largest, and not the sum.
    pub is_max: bool,
    /// One column of i64s.
    pub index: Matrices<'a>,
    pub source: Source<'a>,
    /// The check that it makes of its indices. Those are then dense, and the source is a column.
    pub check: Option<u32>,
}

pub enum Source<'a> {
    /// Combines a row with the totals in the tile's room. It reads that row of these matrices.
    Rows(Body, &'a [Matrices<'a>]),
    /// Fills the tile's room with a source of one column, whose elements are the tile's columns.
    /// The epilogue's tile is then turned in the same way.
    Column(Body),
}

/// # Safety
/// See the [module](super).
pub unsafe fn scatter(call: &Call, scatter: &Scatter, body: Body) {
    let &Scatter { batch, slots, count, cols, is_max, ref source, .. } = scatter;
    if batch <= 0 || slots <= 0 || cols <= 0 {
        // SAFETY: the index has those rows.
        return (0..batch).for_each(|problem| unsafe { scatter.check(call, problem, 0..count) });
    }
    let work = batch * (slots + count) * cols;
    let (width, shares) = (cols.min(TILE), ceil_div(call.threads_for(work), batch));
    // Sorting single elements by tile would take longer than adding them up.
    // Each of their tiles reads them all, which pays only if the cache misses are shared out.
    let height = match source {
        Source::Column(_) if slots as usize * size_of::<f32>() <= CACHED_BYTES => slots,
        Source::Column(_) => ceil_div(slots, shares),
        Source::Rows(..) => ceil_div(slots, shares).min(1 << (TILE / width).ilog2()),
    };
    let (down, across) = (ceil_div(slots, height), ceil_div(cols, width));
    // SAFETY: the contract is the same.
    let lists = (down > shares).then(|| unsafe { Lists::new(call, scatter, height) });
    call.for_each(batch * down * across, work, &|task| {
        let problem = task / (down * across);
        let (rows, cols) =
            (piece(task / across % down, height, slots), piece(task % across, width, cols));
        let part = Part { call, scatter, problem, slots: rows.clone(), cols: cols.clone() };
        let (size, nothing) =
            (span(&rows) * span(&cols), if is_max { f32::NEG_INFINITY } else { 0.0 });
        let rows = problem * slots + rows.start..problem * slots + rows.end;
        with_scratch(|[scratch, values, ..]| {
            // SAFETY: the bodies are this kernel's, and no other task has the tile's points.
            with_slots(scratch, size, nothing, |totals| unsafe {
                match *source {
                    Source::Rows(combine, read) => {
                        let listed = lists.as_ref().map(|lists| lists.of(task / across));
                        part.take_rows(totals, combine, read, listed);
                        body(call, &Tile::with_results(rows, cols, totals));
                    }
                    Source::Column(fill) => {
                        part.take_column(totals, fill, values);
                        body(call, &Tile::with_results(cols, rows, totals));
                    }
                }
            })
        });
    });
}

/// A task's tile of one problem. Its unsafe methods have the [module's](super) contract.
struct Part<'a> {
    call: &'a Call<'a>,
    scatter: &'a Scatter<'a>,
    problem: i64,
    slots: Range<i64>,
    cols: Range<i64>,
}

impl Part<'_> {
    /// Without a list of the tile's rows, it looks at them all.
    unsafe fn take_rows(
        &self,
        totals: &mut [f32],
        combine: Body,
        read: &[Matrices],
        listed: Option<&[i64]>,
    ) {
        let Part { call, scatter, problem, ref slots, ref cols } = *self;
        let slot_of = scatter.slots_of(call, problem);
        let mut take = |row: i64| {
            let slot = slot_of(row);
            if slots.contains(&slot) {
                let room = &mut totals[(slot - slots.start) as usize * span(cols)..];
                let tile = Tile::with_room(row..row + 1, cols.clone(), problem, room);
                // SAFETY: the source has that row, and the room is as long as the tile is wide.
                unsafe { combine(call, &tile) };
            }
        };
        let Some(listed) = listed else { return (0..scatter.count).for_each(take) };
        let read = Vec::from_iter(read.iter().map(|own| own.of(call, problem)));
        let index = scatter.index.of(call, problem);
        for (number, &row) in listed.iter().enumerate() {
            if let Some(&later) = listed.get(number + LEAD) {
                index.prefetch_row(later, &(0..1));
                read.iter().for_each(|own| own.prefetch_row(later, cols));
            }
            take(row);
        }
    }

    unsafe fn take_column(&self, totals: &mut [f32], fill: Body, values: &mut Vec<f32>) {
        let Part { call, scatter, problem, .. } = *self;
        let (slot_of, lowest) = (scatter.slots_of(call, problem), self.slots.start);
        let mut places = [0; BATCH as usize];
        for number in 0..ceil_div(scatter.count, BATCH) {
            let rows = piece(number, BATCH, scatter.count);
            let (values, first) = (sized(values, span(&rows)), rows.start);
            // SAFETY: the source has those rows, and the room holds them.
            unsafe { fill(call, &Tile::with_room(0..1, rows.clone(), problem, values)) };
            // SAFETY: so has the index.
            let check = || unsafe { scatter.check(call, problem, rows) };
            let place = |at: usize| slot_of(first + at as i64).wrapping_sub(lowest) as usize;
            if totals.len() as i64 == scatter.slots && scatter.index.strides[0] == 1 {
                let index = scatter.index.first::<i64>(call, problem);
                // SAFETY: the index has those rows.
                let place = |at: usize| unsafe { *index.add(first as usize + at) as usize };
                if !scatter.combine(totals, values, place) {
                    check();
                }
                continue;
            }
            if lowest == 0 {
                check();
            }
            // A branch on whether an element is this tile's could not be predicted.
            let mut kept = 0;
            for at in 0..values.len() {
                (places[kept], values[kept]) = (place(at), values[at]);
                kept += usize::from(place(at) < totals.len());
            }
            scatter.combine(totals, &values[..kept], |at| places[at]);
        }
    }
}

impl Scatter<'_> {
    /// # Safety
    /// The index has these rows.
    unsafe fn check(&self, call: &Call, problem: i64, rows: Range<i64>) {
        let Some(check) = self.check.filter(|_| !rows.is_empty()) else { return };
        let first = self.index.first::<i64>(call, problem).wrapping_add(rows.start as usize);
        // SAFETY: they are dense.
        call.check(check, unsafe { slice::from_raw_parts(first, span(&rows)) }, self.slots);
    }

    /// Gives whether every value had a total.
    fn combine(&self, totals: &mut [f32], values: &[f32], place: impl Fn(usize) -> usize) -> bool {
        // SAFETY: it is asked only for those below their count.
        let value = |at: usize| unsafe { *values.get_unchecked(at) };
        if self.is_max {
            update_slots(totals, values.len(), place, |own, at| {
                // Bits are chosen without a branch, where floats are not.
                let keeps = (*own > value(at)) | own.is_nan();
                *own =
                    f32::from_bits(select_unpredictable(keeps, own.to_bits(), value(at).to_bits()));
            })
        } else {
            update_slots(totals, values.len(), place, |own, at| *own += value(at))
        }
    }

    /// The index of each of a problem's rows. It may be asked only for those below `count`.
    fn slots_of(&self, call: &Call, problem: i64) -> impl Fn(i64) -> i64 + Copy + use<> {
        let (first, stride) = (self.index.first::<i64>(call, problem), self.index.strides[0]);
        // SAFETY: the index has that row.
        move |row| unsafe { *first.offset((row * stride) as isize) }
    }
}

/// The rows that land in each tile, so that a task need not read every index.
struct Lists {
    rows: Vec<i64>,
    tiles: Vec<Range<usize>>,
}

impl Lists {
    /// `height` is a power of two.
    ///
    /// # Safety
    /// See the [module](super).
    unsafe fn new(call: &Call, scatter: &Scatter, height: i64) -> Lists {
        let &Scatter { batch, slots, count, .. } = scatter;
        let down = ceil_div(slots, height);
        let hits = || {
            (0..batch).flat_map(|problem| {
                let slot_of = scatter.slots_of(call, problem);
                let tile = move |row| problem * down + (slot_of(row) >> height.trailing_zeros());
                let named = (0..count).filter(move |&row| (0..slots).contains(&slot_of(row)));
                named.map(move |row| (tile(row) as usize, row))
            })
        };
        let (mut tiles, mut total) = (vec![0..0; (batch * down) as usize], 0);
        hits().for_each(|(tile, _)| tiles[tile].end += 1);
        for tile in &mut tiles {
            (*tile, total) = (total..total, total + tile.end);
        }
        let mut rows = vec![0; total];
        hits().for_each(|(tile, row)| {
            rows[tiles[tile].end] = row;
            tiles[tile].end += 1;
        });
        Lists { rows, tiles }
    }

    fn of(&self, tile: i64) -> &[i64] {
        &self.rows[self.tiles[tile as usize].clone()]
    }
}
