//! Drivers for the map and row skeletons. `cost` is about how many operations a point takes.

use super::{Body, Call, RUN, Tile, ceil_div, piece};

/// More tasks than threads even out threads that start late or run slowly.
const TASKS_PER_THREAD: i64 = 4;

/// Cuts between rows and, if there are few of those, between whole runs of columns.
///
/// # Safety
/// See the [module](super).
pub unsafe fn map(call: &Call, rows: i64, cols: i64, cost: i64, body: Body) {
    if rows <= 0 || cols <= 0 {
        return;
    }
    let work = (rows * cols).saturating_mul(cost);
    let tasks = tasks_for(call, work);
    let height = ceil_div(rows, tasks);
    let width = ceil_div(ceil_div(cols, ceil_div(tasks, rows)), RUN as i64) * RUN as i64;
    let across = ceil_div(cols, width);
    call.for_each(ceil_div(rows, height) * across, work, &|task| {
        let (rows, cols) = (piece(task / across, height, rows), piece(task % across, width, cols));
        // SAFETY: the tile is within the iteration space, and no other task has its points.
        unsafe { body(call, &Tile::new(rows, cols, 0)) }
    });
}

/// Deals out whole rows, in multiples of `together`.
///
/// # Safety
/// See the [module](super).
pub unsafe fn rows(call: &Call, rows: i64, cols: i64, together: i64, cost: i64, body: Body) {
    let tasks = tasks_for(call, (rows * cols.max(1)).saturating_mul(cost));
    // SAFETY: the contract is the same.
    unsafe { partials(call, rows, cols, [1, tasks.min(ceil_div(rows, together))], cost, body) }
}

/// Deals the rows of each of `segments` out to exactly `each` tiles, some of which may be empty.
///
/// # Safety
/// See the [module](super).
pub unsafe fn partials(
    call: &Call,
    rows: i64,
    cols: i64,
    [segments, each]: [i64; 2],
    cost: i64,
    body: Body,
) {
    call.for_each(segments * each, (rows * cols.max(1)).saturating_mul(cost), &|partial| {
        let (length, first) = (rows / segments, rows / segments * (partial / each));
        let own = piece(partial % each, ceil_div(length, each), length);
        let rows = first + own.start..first + own.end;
        // SAFETY: the tile is within the iteration space, and no other task has its rows or partial.
        unsafe { body(call, &Tile::new(rows, 0..cols, partial)) }
    });
}

fn tasks_for(call: &Call, work: i64) -> i64 {
    match call.threads_for(work) {
        1 => 1,
        threads => threads * TASKS_PER_THREAD,
    }
}
