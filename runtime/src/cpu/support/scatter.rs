//! The scatter skeleton. Each task owns a tile of the result and takes that tile's rows in order,
//! so no sum depends on the threads.

use std::ops::Range;

use super::matrix::{sized, with_scratch};
use super::{Body, Call, Matrices, Tile, ceil_div, maximum, piece, prefetch, span};

/// The most totals in a tile of rows.
const TILE: i64 = 1 << 16;
/// How many elements of a source of one column are computed at a time.
const BATCH: i64 = 1024;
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
    let &Scatter { batch, slots, count, cols, is_max, ref index, ref source } = scatter;
    if batch <= 0 || slots <= 0 || cols <= 0 {
        return;
    }
    let work = batch * (slots + count) * cols;
    let (width, shares) = (cols.min(TILE), ceil_div(call.threads_for(work), batch));
    // Sorting single elements by tile would take longer than adding them up.
    let tallest = if let Source::Column(_) = source { slots } else { 1 << (TILE / width).ilog2() };
    let height = tallest.min(ceil_div(slots, shares));
    let (down, across) = (ceil_div(slots, height), ceil_div(cols, width));
    // SAFETY: the contract is the same.
    let lists = (down > shares).then(|| unsafe { Lists::new(call, scatter, height) });
    call.for_each(batch * down * across, work, &|task| {
        let problem = task / (down * across);
        let (rows, cols) =
            (piece(task / across % down, height, slots), piece(task % across, width, cols));
        let (slot_of, indices) =
            (scatter.slots_of(call, problem), index.first::<i64>(call, problem));
        // SAFETY: the index and the source have `count` rows, and no other task has the tile's points.
        with_scratch(|[totals, values, ..]| unsafe {
            let totals = sized(totals, span(&rows) * span(&cols));
            totals.fill(if is_max { f32::NEG_INFINITY } else { 0.0 });
            match *source {
                Source::Rows(combine, read) => 'all: {
                    let mut take = |row: i64| {
                        let slot = slot_of(row);
                        if rows.contains(&slot) {
                            let room = &mut totals[(slot - rows.start) as usize * span(&cols)..];
                            combine(
                                call,
                                &Tile::with_room(row..row + 1, cols.clone(), problem, room),
                            );
                        }
                    };
                    let Some(lists) = &lists else { break 'all (0..count).for_each(take) };
                    let (listed, read) = (
                        lists.of(task / across),
                        Vec::from_iter(read.iter().map(|own| own.of(call, problem))),
                    );
                    for (number, &row) in listed.iter().enumerate() {
                        if let Some(&later) = listed.get(number + LEAD) {
                            read.iter().for_each(|own| own.prefetch_row(later, &cols));
                            prefetch::line(
                                indices.wrapping_offset((later * index.strides[0]) as isize).cast(),
                            );
                        }
                        take(row);
                    }
                }
                Source::Column(fill) => {
                    for number in 0..ceil_div(count, BATCH) {
                        let part = piece(number, BATCH, count);
                        let values = sized(values, span(&part));
                        fill(call, &Tile::with_room(0..1, part.clone(), problem, values));
                        let places = part.map(|row| slot_of(row).wrapping_sub(rows.start) as usize);
                        match is_max {
                            true => accumulate(totals, places, values, maximum),
                            false => accumulate(totals, places, values, |sum, value| sum + value),
                        }
                    }
                }
            }
            let rows = problem * slots + rows.start..problem * slots + rows.end;
            let [rows, cols] =
                if let Source::Column(_) = source { [cols, rows] } else { [rows, cols] };
            body(call, &Tile::with_results(rows, cols, totals));
        });
    });
}

fn accumulate(
    totals: &mut [f32],
    places: impl Iterator<Item = usize>,
    values: &[f32],
    combine: impl Fn(f32, f32) -> f32,
) {
    for (place, &value) in places.zip(values) {
        if let Some(total) = totals.get_mut(place) {
            *total = combine(*total, value);
        }
    }
}

impl Scatter<'_> {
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
