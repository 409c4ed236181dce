//! The product of two blocks that fit in cache.
//!
//! The right operand is packed into panels a cache line wide. The left one is read where it lies,
//! six rows at a time, and against two vectors of columns makes twelve vectors of sums. Each sum is made in the order of the
//! inner axis, so how a product is cut into rows and columns never changes a bit of it.

use std::cell::RefCell;
use std::slice;

use super::DType;
use super::matrix::{View, sized};
use super::matvec::{Rows, add_rows, dots};
use super::prefetch::{self, Sweep, Wanted};
use super::vector::{Vector, vectorised};
use crate::cpu::Isa;

pub(super) const ROWS: usize = 6;

pub(super) const PANEL: usize = 16;

/// How many columns the widest instruction set reads at once. Panels are padded to this.
pub(super) const PAIR: usize = 2 * PANEL;

/// A left operand, ready to be multiplied.
#[derive(Clone, Copy)]
pub(super) struct Strips {
    /// Its strides hold within each strip of [`ROWS`] rows.
    view: View,
    /// The distance from one strip to the next.
    step: isize,
}

impl Strips {
    /// The operand as it is, unless its columns lie so far apart that each would take a cache line
    /// to itself.
    ///
    /// # Safety
    /// The view must be readable, and `scratch` must outlive the result's last use.
    pub unsafe fn of(a: View, scratch: &mut Vec<f32>) -> Strips {
        let View { shape: [m, k], strides: [down, across], .. } = a;
        if down != 1 || across.unsigned_abs() <= ROWS {
            return Strips { view: a, step: down * ROWS as isize };
        }
        let packed = sized(scratch, m.next_multiple_of(ROWS) * k).as_mut_ptr();
        let whole = m / ROWS * ROWS;
        for col in 0..k {
            // SAFETY: each copy is of rows that the view has, into their strip's place.
            unsafe {
                let (from, to) = (a.start.offset(col as isize * across), packed.add(col * ROWS));
                for row in (0..whole).step_by(ROWS) {
                    from.add(row).copy_to_nonoverlapping(to.add(row * k), ROWS);
                }
                for row in whole..m {
                    *to.add(whole * k + row - whole) = *from.add(row);
                }
            }
        }
        let view = View { start: packed, shape: [m, k], strides: [1, ROWS as isize] };
        Strips { view, step: (ROWS * k) as isize }
    }
}

/// A right operand, ready to be multiplied.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    start: *const f32,
    cols: usize,
    /// The distances from one row of a panel to the next, and from one panel to the next.
    pitch: isize,
    step: isize,
}

impl Panels {
    /// # Safety
    /// The view must be readable, and `scratch` must outlive the result's last use.
    pub unsafe fn pack(isa: Isa, b: View, scratch: &mut Vec<f32>) -> Panels {
        let [k, cols] = b.shape;
        let packed = sized(scratch, k * cols.next_multiple_of(PAIR));
        // SAFETY: the view is readable, and there is room for whole pairs of panels.
        unsafe { pack(isa, b, packed.as_mut_ptr()) };
        Panels::packed(View::dense(packed, [cols.div_ceil(PANEL), k * PANEL]), cols)
    }

    /// Panels that were packed earlier, each as one row of `view`.
    pub fn packed(view: View, cols: usize) -> Panels {
        Panels { start: view.start, cols, pitch: PANEL as isize, step: view.strides[0] }
    }

    /// Its first columns. Its first rows need no such method: the left operand says how many.
    pub fn narrowed(self, cols: usize) -> Panels {
        Panels { cols: cols.min(self.cols), ..self }
    }

    /// The operand as it is, if it consists of whole pairs. That pays if it is read only once.
    pub fn in_place(b: View) -> Option<Panels> {
        let View { start, shape: [_, cols], strides: [pitch, across] } = b;
        let fits = across == 1 && cols.is_multiple_of(PAIR);
        fits.then_some(Panels { start, cols, pitch, step: PANEL as isize })
    }
}

/// Sets the dense `c` to `a × b`, or adds that to it.
///
/// # Safety
/// Both views must be readable.
pub(super) unsafe fn multiply(isa: Isa, a: View, b: View, c: &mut [f32], add: bool) {
    if let ([1, k @ (1..)], 1, [1, pitch], false) = (a.shape, a.strides[1], b.strides, add) {
        let rows = Rows { start: b.start.cast(), dtype: DType::F32, count: b.shape[1], pitch };
        // SAFETY: `a` is one row of adjacent elements, and so is each column of `b`.
        return unsafe { dots(isa, rows, slice::from_raw_parts(a.start, k), k, c, [1, 0]) };
    }
    if let ([1, k], 1, [pitch, 1], true) = (a.shape, a.strides[1], b.strides, add) {
        // SAFETY: `a` is one row of adjacent elements, and so is each row of `b`.
        return unsafe {
            add_rows(isa, b.start, pitch, slice::from_raw_parts(a.start, k), &mut c[..b.shape[1]])
        };
    }
    thread_local!(static PACKED: RefCell<[Vec<f32>; 2]> = RefCell::default());
    // SAFETY: the views are readable, and what is packed is used while its scratch is held.
    PACKED.with_borrow_mut(|[left, right]| unsafe {
        let in_place = Panels::in_place(b).filter(|_| a.shape[0] <= ROWS);
        let b = in_place.unwrap_or_else(|| Panels::pack(isa, b, right));
        multiply_panels(isa, Strips::of(a, left), b, c, add, &mut Wanted::default())
    });
}

vectorised! {
    /// Like [`multiply`]. Meanwhile it fetches `next`, a little at a time.
    ///
    /// # Safety
    /// Both operands must be readable, and `b` must have as many rows as `a` has columns.
    pub(super) unsafe fn multiply_panels(a: Strips, b: Panels, c: &mut [f32], add: bool, next: &mut Wanted) {
        let Strips { view: a, step } = a;
        let c = c[..a.shape[0] * b.cols].as_mut_ptr();
        for row in (0..a.shape[0]).step_by(ROWS) {
            // SAFETY: the rows are within `a` and `c`.
            unsafe {
                let a = View { start: a.start.wrapping_offset((row / ROWS) as isize * step), ..a };
                let c = c.add(row * b.cols);
                match a.shape[0] - row {
                    1 => strip::<V, 1>(a, b, c, add, next),
                    2 => strip::<V, 2>(a, b, c, add, next),
                    3 => strip::<V, 3>(a, b, c, add, next),
                    4 => strip::<V, 4>(a, b, c, add, next),
                    5 => strip::<V, 5>(a, b, c, add, next),
                    _ => strip::<V, ROWS>(a, b, c, add, next),
                }
            }
        }
    }
}

/// The first `M` rows of the product.
#[inline(always)]
unsafe fn strip<V: Vector, const M: usize>(
    a: View,
    b: Panels,
    c: *mut f32,
    add: bool,
    next: &mut Wanted,
) {
    let width = 2 * V::LANES;
    for col in (0..b.cols).step_by(width) {
        // SAFETY: a panel is whole even where it overhangs `c`, and only what does not is stored.
        unsafe {
            let start = b.start.offset((col / PANEL) as isize * b.step).add(col % PANEL);
            if M == ROWS && b.cols - col == V::LANES && a.strides[1] == 1 {
                let a = View { strides: [a.strides[0], 1], ..a };
                let sums = walk::<V, M, 1, 4>(a, Panels { start, ..b }, next.sweep());
                for (row, [sum]) in sums.into_iter().enumerate() {
                    let c = c.add(row * b.cols + col);
                    (if add { sum.add(V::load(c)) } else { sum }).store(c);
                }
                return;
            }
            let sums = sums::<V, M>(a, Panels { start, ..b }, next.sweep());
            if col + width <= b.cols {
                for (row, halves) in sums.into_iter().enumerate() {
                    for (half, sum) in halves.into_iter().enumerate() {
                        let c = c.add(row * b.cols + col + half * V::LANES);
                        (if add { sum.add(V::load(c)) } else { sum }).store(c);
                    }
                }
                continue;
            }
            let mut spilled = [[0.0; PAIR]; M];
            for (row, [low, high]) in spilled.iter_mut().zip(sums) {
                low.store(row.as_mut_ptr());
                high.store(row.as_mut_ptr().add(V::LANES));
            }
            store_edge(&spilled, c.add(col), b.cols, b.cols - col, add);
        }
    }
}

/// The first `count` of each row of sums. Inlined, its addresses would be kept up all through the
/// loop over whole panels.
#[inline(never)]
unsafe fn store_edge(sums: &[[f32; PAIR]], c: *mut f32, pitch: usize, count: usize, add: bool) {
    for (row, sums) in sums.iter().enumerate() {
        // SAFETY: that much of the row is within the product.
        let c = unsafe { slice::from_raw_parts_mut(c.add(row * pitch), count) };
        for (c, &sum) in c.iter_mut().zip(sums) {
            *c = if add { sum + *c } else { sum };
        }
    }
}

#[inline(always)]
unsafe fn sums<V: Vector, const M: usize>(a: View, b: Panels, next: &mut Sweep) -> [[V; 2]; M] {
    let packed = Panels { pitch: PANEL as isize, ..b };
    // SAFETY: the contract is the same. A stride that is spelled out needs no arithmetic.
    unsafe {
        match a.strides {
            _ if b.pitch != packed.pitch => walk::<V, M, 2, 1>(a, b, next),
            [down, 1] => walk::<V, M, 2, 4>(View { strides: [down, 1], ..a }, packed, next),
            [1, across] if M == ROWS && across == ROWS as isize => {
                walk::<V, M, 2, 4>(View { strides: [1, ROWS as isize], ..a }, packed, next)
            }
            _ => walk::<V, M, 2, 1>(a, b, next),
        }
    }
}

/// Walks the inner axis `STEPS` at a time, for one or two vectors of columns.
#[inline(always)]
unsafe fn walk<V: Vector, const M: usize, const WIDE: usize, const STEPS: usize>(
    a: View,
    b: Panels,
    next: &mut Sweep,
) -> [[V; WIDE]; M] {
    let (pitch, second) = (b.pitch, if V::LANES == PANEL { b.step } else { V::LANES as isize });
    // SAFETY: each step reads one column of `a` and one row of the panel.
    unsafe {
        let mut sums = [[V::splat(0.0); WIDE]; M];
        let (mut column, mut row, mut sweep) = (a.start, b.start, *next);
        macro_rules! step {
            () => {{
                let columns = [V::load(row), V::load(row.offset((WIDE as isize - 1) * second))];
                for (i, sums) in sums.iter_mut().enumerate() {
                    let factor = V::splat(*column.offset(i as isize * a.strides[0]));
                    for half in 0..WIDE {
                        sums[half] = sums[half].add_product(factor, columns[half]);
                    }
                }
                (column, row) = (column.wrapping_offset(a.strides[1]), row.wrapping_offset(pitch));
            }};
        }
        for _ in 0..a.shape[1] / STEPS {
            sweep.advance();
            for _ in 0..STEPS {
                step!();
            }
        }
        for _ in 0..a.shape[1] % STEPS {
            step!();
        }
        *next = sweep;
        sums
    }
}

vectorised! {
    /// # Safety
    /// The view must be readable, and `packed` must have room for whole pairs of panels of it.
    pub(super) unsafe fn pack(b: View, packed: *mut f32) {
        let View { shape: [k, cols], strides: [down, across], .. } = b;
        let from = |row: usize, col: usize| b.start.wrapping_offset(row as isize * down + col as isize * across);
        let to = |row: usize, col: usize| packed.wrapping_add(col / PANEL * PANEL * k + row * PANEL + col % PANEL);
        // SAFETY: every row and column that is read is the view's.
        unsafe {
            let done = if across == 1 {
                let whole = cols / PANEL * PANEL;
                for first in (0..k).step_by(8) {
                    for col in (0..whole).step_by(PANEL) {
                        for row in first..k.min(first + 8) {
                            prefetch::line(from(row + 8, col).cast());
                            for lane in (0..PANEL).step_by(V::LANES) {
                                V::load(from(row, col).add(lane)).store(to(row, col).add(lane));
                            }
                        }
                    }
                }
                [k, whole]
            } else if down == 1 {
                for col in (0..cols / 8).map(|square| square * 8) {
                    for row in (0..k / 8).map(|square| square * 8) {
                        for ahead in [0, 1, 2, 3].map(|i| col + 8 + row / 8 % 2 * 4 + i) {
                            prefetch::line(from(row, ahead).cast());
                        }
                        V::transpose(from(row, col), across, to(row, col), PANEL);
                    }
                }
                [k / 8 * 8, cols / 8 * 8]
            } else {
                [0, 0]
            };
            for col in 0..cols.next_multiple_of(2 * V::LANES) {
                for row in if col < done[1] { done[0] } else { 0 }..k {
                    *to(row, col) = if col < cols { *from(row, col) } else { 0.0 };
                }
            }
        }
    }
}

vectorised! {
    /// Writes the dense `from`, whose rows are `length` long, as columns of `to`.
    pub(super) unsafe fn transpose(from: &[f32], length: usize, to: &mut [f32], pitch: usize) {
        let rows = from.len() / length;
        let to = &mut to[..(length - 1) * pitch + rows];
        let whole = [rows / 8 * 8, length / 8 * 8];
        for row in (0..whole[0]).step_by(8) {
            for col in (0..whole[1]).step_by(8) {
                // SAFETY: both squares are within their slices.
                unsafe {
                    let square = from.as_ptr().add(row * length + col);
                    V::transpose(square, length as isize, to.as_mut_ptr().add(col * pitch + row), pitch);
                }
            }
        }
        for row in 0..rows {
            for col in if row < whole[0] { whole[1] } else { 0 }..length {
                to[col * pitch + row] = from[row * length + col];
            }
        }
    }
}

vectorised! {
    /// How many columns are multiplied at once, so that fewer take as long.
    pub(super) unsafe fn columns_at_once() -> usize {
        2 * V::LANES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small integers, whose products and sums are exact.
    fn matrix(count: usize, seed: usize) -> Vec<f32> {
        (0..count).map(|i| ((i * i + seed) % 11) as f32 - 5.0).collect()
    }

    #[test]
    fn every_layout_and_edge_is_exact_on_every_instruction_set() {
        for (&isa, [m, k, n]) in Isa::available().iter().flat_map(|isa| {
            (1..=13).flat_map(move |m| {
                [[m, 0, 3], [m, 1, 1], [m, 19, 64], [m, 16, 77], [m, 9, 24], [m, 5, 48]]
                    .map(|shape| (isa, shape))
            })
        }) {
            let (left, right) = (matrix(2 * m * k, 1), matrix(2 * k * n, 2));
            let layouts = |values: &[f32], [rows, cols]: [usize; 2]| {
                let dense = View::dense(values, [rows, cols]);
                let spaced = View { strides: dense.strides.map(|stride| 2 * stride), ..dense };
                [dense, View::dense(values, [cols, rows]).transposed(), spaced]
            };
            for (a, b) in layouts(&left, [m, k])
                .into_iter()
                .flat_map(|a| layouts(&right, [k, n]).map(|b| (a, b)))
            {
                let at = |view: View, row, col| {
                    row * view.strides[0] as usize + col * view.strides[1] as usize
                };
                let product = |i: usize| {
                    (0..k).map(|p| left[at(a, i / n, p)] * right[at(b, p, i % n)]).sum::<f32>()
                };
                let mut c = vec![f32::NAN; m * n];
                for add in [false, true] {
                    // SAFETY: the views are of live vectors.
                    unsafe { multiply(isa, a, b, &mut c, add) };
                }
                assert_eq!(
                    c,
                    (0..m * n).map(|i| 2.0 * product(i)).collect::<Vec<_>>(),
                    "{isa:?} {m} {k} {n}"
                );
            }
        }
    }
}
