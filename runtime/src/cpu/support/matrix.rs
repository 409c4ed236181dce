//! Strided matrices of any floating type.

use std::cell::RefCell;
use std::ops::Range;

use super::matvec::Rows;
use super::prefetch::{self, Wanted};
use super::{Call, DType, ceil_div, from_bf16, from_f16, piece, span, to_bf16, to_f16};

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

// SAFETY: it is only an address. Its unsafe methods say which threads may use the elements.
unsafe impl Sync for Stored {}

/// A matrix of f32s that is readable for as long as it is used.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub start: *const f32,
    pub shape: [usize; 2],
    pub strides: [isize; 2],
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
    /// A problem's first element, which is a `T`.
    pub(super) fn first<T>(&self, call: &Call, problem: i64) -> *const T {
        self.of(call, problem).at(0, 0)
    }

    pub(super) fn of(&self, call: &Call, problem: i64) -> Stored {
        self.operand.matrix(call, (self.offset)(problem), self.strides)
    }
}

impl Stored {
    pub fn floats(start: *mut f32, strides: [i64; 2]) -> Stored {
        Stored { start: start.cast(), dtype: DType::F32, strides }
    }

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
        // SAFETY: the elements are within the buffer, and have the type that is read.
        unsafe {
            match self.dtype {
                DType::BF16 => self.zip(row, first_col, targets, |t, x| visit(t, from_bf16(x))),
                DType::F16 => self.zip(row, first_col, targets, |t, x| visit(t, from_f16(x))),
                _ => self.zip(row, first_col, targets, visit),
            }
        }
    }

    #[inline(always)]
    unsafe fn zip<T: Copy>(
        self,
        row: i64,
        first_col: i64,
        targets: &mut [f32],
        visit: impl Fn(&mut f32, T),
    ) {
        let first = self.at::<T>(row, first_col);
        // SAFETY: the contract is that of `zip_row`.
        unsafe {
            // The usual stride is spelled out so that its loop vectorises.
            match self.strides[1] as isize {
                1 => (0..).zip(targets).for_each(|(col, t)| visit(t, *first.add(col))),
                stride => {
                    (0..).zip(targets).for_each(|(col, t)| visit(t, *first.offset(col * stride)))
                }
            }
        }
    }

    pub fn transposed(self) -> Stored {
        Stored { strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// A block as it lies, if it has the form that [`dots`](super::matvec::dots) reads.
    pub fn rows(self, rows: &Range<i64>, cols: &Range<i64>) -> Option<Rows> {
        let start = match self.dtype {
            _ if self.strides[1] != 1 => return None,
            DType::F32 => self.at::<f32>(rows.start, cols.start).cast(),
            DType::BF16 => self.at::<u16>(rows.start, cols.start).cast(),
            _ => return None,
        };
        Some(Rows { start, dtype: self.dtype, count: span(rows), pitch: self.strides[0] as isize })
    }

    /// Fetches the start of part of a row whose elements are adjacent. The processor then follows on.
    pub fn prefetch_row(self, row: i64, cols: &Range<i64>) {
        const MOST_BYTES: usize = 512;
        let size = self.dtype.size();
        let first = self
            .start
            .wrapping_offset((row * self.strides[0] + cols.start) as isize * size as isize);
        let lines = (0..(span(cols) * size).min(MOST_BYTES)).step_by(prefetch::LINE);
        lines.for_each(|at| prefetch::line(first.wrapping_add(at)));
    }

    /// Asks for one of `count` shares of a block.
    pub fn want(self, block: [Range<i64>; 2], [share, count]: [i64; 2], wanted: &mut Wanted) {
        let (matrix, lines, along) = match (self.strides, block) {
            ([_, 1], [rows, cols]) => (self, rows, cols),
            ([1, _], [rows, cols]) => (self.transposed(), cols, rows),
            _ => return,
        };
        let (size, all) = (self.dtype.size(), span(&lines) as i64);
        let own = piece(share, ceil_div(all, count).max(1), all);
        let (pitch, first) = (matrix.strides[0], lines.start + own.start);
        let start =
            self.start.wrapping_offset((first * pitch + along.start) as isize * size as isize);
        wanted.add(start, span(&own), pitch as isize * size as isize, span(&along) * size);
    }

    /// A dense, row-major copy of a block.
    ///
    /// # Safety
    /// The block must be within the buffer.
    pub unsafe fn copy<'s>(
        self,
        rows: &Range<i64>,
        cols: &Range<i64>,
        scratch: &'s mut Vec<f32>,
    ) -> &'s [f32] {
        let values = sized(scratch, span(rows) * span(cols));
        for (row, targets) in rows.clone().zip(values.chunks_mut(span(cols).max(1))) {
            // SAFETY: the row is part of the block.
            unsafe { self.zip_row(row, cols.start, targets, |target, value| *target = value) };
        }
        values
    }

    /// A block as f32s: in place if it is f32, or else converted into `scratch`.
    ///
    /// # Safety
    /// The block must be within the buffer, and `scratch` must outlive the view's last use.
    pub unsafe fn block(self, rows: Range<i64>, cols: Range<i64>, scratch: &mut Vec<f32>) -> View {
        if self.dtype != DType::F32 {
            // SAFETY: the contract is the same.
            return unsafe { self.converted(rows, cols, scratch) };
        }
        let (shape, strides) = ([span(&rows), span(&cols)], self.strides.map(|s| s as isize));
        View { start: self.at(rows.start, cols.start), shape, strides }
    }

    /// A copy that is made in the order of memory.
    unsafe fn converted(self, rows: Range<i64>, cols: Range<i64>, scratch: &mut Vec<f32>) -> View {
        let (height, width) = (span(&rows), span(&cols));
        // SAFETY: either way it is the same block.
        unsafe {
            match self.strides {
                [1, across] if across != 1 => {
                    View::dense(self.transposed().copy(&cols, &rows, scratch), [width, height])
                        .transposed()
                }
                _ => View::dense(self.copy(&rows, &cols, scratch), [height, width]),
            }
        }
    }

    /// Writes dense rows of `width` values, from `first_row` on.
    ///
    /// # Safety
    /// The rows must be within the buffer, have adjacent elements, and be no other thread's.
    pub unsafe fn store(self, first_row: i64, width: usize, values: &[f32]) {
        for (row, values) in (first_row..).zip(values.chunks(width.max(1))) {
            let (narrow, each) = (self.at::<u16>(row, 0), values.iter().copied().enumerate());
            // SAFETY: the elements are this thread's to write, and have the type that is written.
            unsafe {
                match self.dtype {
                    DType::BF16 => each.for_each(|(col, x)| *narrow.add(col) = to_bf16(x)),
                    DType::F16 => each.for_each(|(col, x)| *narrow.add(col) = to_f16(x)),
                    _ => values.as_ptr().copy_to_nonoverlapping(self.at(row, 0), width),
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

/// `length` values of `scratch`, which grows if it must. They start a cache line, and are stale.
pub(super) fn sized(scratch: &mut Vec<f32>, length: usize) -> &mut [f32] {
    const LINE: usize = 16;
    if scratch.len() < length + LINE {
        scratch.resize(length + LINE, 0.0);
    }
    let skipped = (scratch.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE;
    &mut scratch[skipped..][..length]
}

/// Lends this thread's scratch vectors, which keep their memory from one task to the next.
pub(super) fn with_scratch(task: impl FnOnce(&mut [Vec<f32>; 12])) {
    thread_local!(static SCRATCH: RefCell<[Vec<f32>; 12]> = RefCell::default());
    SCRATCH.with_borrow_mut(task);
}
