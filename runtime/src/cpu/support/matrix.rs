//! Strided matrices of any floating type, and the one product that all drivers use.

use std::cell::RefCell;
use std::ops::Range;

use super::{Call, DType, from_bf16, from_f16, span, to_bf16, to_f16};

/// One of a kernel's bindings.
#[derive(Clone, Copy)]
pub struct Operand {
    pub buffer: usize,
    pub dtype: DType,
}

/// A matrix for each problem of a batch.
pub struct Matrices<'a> {
    pub operand: Operand,
    /// Where a problem's matrix starts.
    pub offset: &'a (dyn Fn(i64) -> i64 + Sync),
    pub strides: [i64; 2],
}

/// A matrix in a kernel's buffer.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    start: *mut u8,
    dtype: DType,
    strides: [i64; 2],
}

/// A matrix of f32s that is readable for as long as it is used.
#[derive(Clone, Copy)]
pub(super) struct View {
    start: *const f32,
    shape: [usize; 2],
    strides: [isize; 2],
}

impl Operand {
    pub(super) fn matrix(self, call: &Call, offset: i64, strides: [i64; 2]) -> Stored {
        let start = call
            .buffer::<u8>(self.buffer)
            .wrapping_offset(offset as isize * self.dtype.size() as isize);
        Stored { start, dtype: self.dtype, strides }
    }
}

impl Matrices<'_> {
    pub(super) fn of(&self, call: &Call, problem: i64) -> Stored {
        self.operand.matrix(call, (self.offset)(problem), self.strides)
    }
}

impl Stored {
    fn at<T>(self, row: i64, col: i64) -> *mut T {
        self.start
            .cast::<T>()
            .wrapping_offset((row * self.strides[0] + col * self.strides[1]) as isize)
    }

    /// Calls `visit` with each of `targets` and the element of the row that goes with it.
    ///
    /// # Safety
    /// The elements must be within the buffer.
    #[inline(always)]
    pub unsafe fn zip_row(
        self,
        row: i64,
        first_col: i64,
        targets: &mut [f32],
        visit: impl Fn(&mut f32, f32),
    ) {
        let targets = (first_col..).zip(targets);
        // SAFETY: the elements are within the buffer, and have the type that is read.
        unsafe {
            match self.dtype {
                DType::BF16 => targets.for_each(|(col, t)| visit(t, from_bf16(*self.at(row, col)))),
                DType::F16 => targets.for_each(|(col, t)| visit(t, from_f16(*self.at(row, col)))),
                _ => targets.for_each(|(col, t)| visit(t, *self.at(row, col))),
            }
        }
    }

    /// A block as f32s: in place if it is f32, or else converted into `scratch`.
    ///
    /// # Safety
    /// The block must be within the buffer, and `scratch` must outlive the view's last use.
    pub unsafe fn block(self, rows: Range<i64>, cols: Range<i64>, scratch: &mut Vec<f32>) -> View {
        let shape = [span(&rows), span(&cols)];
        if self.dtype == DType::F32 {
            return View {
                start: self.at(rows.start, cols.start),
                shape,
                strides: self.strides.map(|s| s as isize),
            };
        }
        let [row_stride, col_stride] = self.strides;
        if row_stride == 1 && col_stride != 1 {
            // SAFETY: it is the same block, read in the order of memory.
            return unsafe {
                Stored { strides: [col_stride, row_stride], ..self }.block(cols, rows, scratch)
            }
            .transposed();
        }
        let values = sized(scratch, shape[0] * shape[1]);
        for (row, targets) in rows.zip(values.chunks_mut(shape[1].max(1))) {
            // SAFETY: the row is part of the block.
            unsafe { self.zip_row(row, cols.start, targets, |target, value| *target = value) };
        }
        View::dense(values, shape)
    }

    /// Writes dense rows of `width` values, from `first_row` on.
    ///
    /// # Safety
    /// The rows must be within the buffer, and no other thread's.
    pub unsafe fn store(self, first_row: i64, width: usize, values: &[f32]) {
        for (row, values) in (first_row..).zip(values.chunks(width.max(1))) {
            let values = (0..).zip(values.iter().copied());
            // SAFETY: the elements are this thread's to write, and have the type that is written.
            unsafe {
                match self.dtype {
                    DType::BF16 => values.for_each(|(col, x)| *self.at(row, col) = to_bf16(x)),
                    DType::F16 => values.for_each(|(col, x)| *self.at(row, col) = to_f16(x)),
                    _ => values.for_each(|(col, x)| *self.at(row, col) = x),
                }
            }
        }
    }
}

impl View {
    pub fn dense(values: &[f32], shape: [usize; 2]) -> View {
        View {
            start: values[..shape[0] * shape[1]].as_ptr(),
            shape,
            strides: [shape[1] as isize, 1],
        }
    }

    pub fn transposed(self) -> View {
        let (View { shape: [rows, cols], .. }, [down, across]) = (self, self.strides);
        View { shape: [cols, rows], strides: [across, down], ..self }
    }
}

/// Sets the dense `c` to `a × b`, or adds that to it.
///
/// # Safety
/// Both views must be readable, and neither may overlap `c`.
pub(super) unsafe fn multiply(a: View, b: View, c: &mut [f32], add: bool) {
    let ([m, k], n) = (a.shape, b.shape[1]);
    debug_assert_eq!(k, b.shape[0]);
    let (c, keep) = (c[..m * n].as_mut_ptr(), f32::from(add));
    let ([a_down, a_across], [b_down, b_across]) = (a.strides, b.strides);
    // SAFETY: the caller vouches for the views, and `c` has room for the product.
    unsafe {
        matrixmultiply::sgemm(
            m, k, n, 1.0, a.start, a_down, a_across, b.start, b_down, b_across, keep, c,
            n as isize, 1,
        )
    }
}

/// The first `length` values of `scratch`, which grows if it must. Their contents are stale.
pub(super) fn sized(scratch: &mut Vec<f32>, length: usize) -> &mut [f32] {
    if scratch.len() < length {
        scratch.resize(length, 0.0);
    }
    &mut scratch[..length]
}

/// Lends this thread's scratch vectors, which keep their memory from one task to the next.
pub(super) fn with_scratch(task: impl FnOnce(&mut [Vec<f32>; 10])) {
    thread_local!(static SCRATCH: RefCell<[Vec<f32>; 10]> = RefCell::default());
    SCRATCH.with_borrow_mut(task);
}
