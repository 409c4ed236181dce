//! What generated kernels call: a driver for each skeleton, and scalar functions that vectorise.
//!
//! A driver deals tiles of the iteration space out to threads and hands each to the kernel's
//! generated [`Body`]. How the work is dealt never changes a result.
//!
//! # Safety
//! Every unsafe function here needs the [`Call`]'s buffers to be those that the plan gives the
//! kernel, and its other arguments to be those that were generated for that kernel.

mod attention;
mod blocks;
#[cfg(target_arch = "x86_64")]
mod digits;
mod dot;
mod gemm;
mod int4;
mod math;
mod matmul;
mod matrix;
mod matvec;
mod modifiers;
mod precise;
mod prefetch;
mod quantised;
mod reduce;
mod scatter;
mod softmax;
mod sort;
mod sparse;
mod tiles;
mod turns;
mod vector;

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use attention::{Attention, AttentionGradients, Heads, Limit, attention, attention_backward};
pub use blocks::{Blocks, PerRow, matvec_of_blocks};
pub use dot::Factor;
pub use math::*;
pub use matmul::{Gather, Groups, Matmul, matmul};
pub use matrix::{Matrices, Operand};
use matvec::spread;
pub use matvec::together;
pub use modifiers::Modifiers;
pub use precise::{cos, pow, sin};
pub use quantised::Quantised;
pub use reduce::{RowScratch, Run, fold, or_zeros};
pub use scatter::{Scatter, Source, scatter};
pub use sparse::{Sparse, SparseCall, sparse};
pub use std::hint::select_unpredictable;
pub use tensorweld_ir::scalar::uniform;
pub use tensorweld_ir::{DType, Quantization};
pub use tiles::{map, partials, rows};
pub(super) use turns::Turn;
pub use vector::BASELINE_FMA;

use super::Isa;
use super::pool::Pool;
pub use crate::__cpu_body as body;

/// The most points that a body evaluates between two rounds of stores.
pub const RUN: usize = 256;

/// A generated kernel.
pub struct Kernel {
    pub name: &'static str,
    pub run: unsafe fn(&Call),
}

/// One use of a kernel.
pub struct Call<'a> {
    buffers: &'a [usize],
    pub immediates: &'a [i64],
    /// In the schema's order.
    pub sizes: &'a [i64],
    /// No check had failed when the kernel began, so it may write state.
    pub healthy: bool,
    fault: &'a AtomicU64,
    pool: &'a Pool,
    isa: Isa,
    pub(super) turn: Option<Turn<'a>>,
}

/// A rectangle of a kernel's points.
pub struct Tile {
    pub rows: Range<i64>,
    pub cols: Range<i64>,
    /// Which partial column sums these rows go to.
    pub partial: i64,
    /// Which of a batch of products is being gathered for, or which head attention is at.
    pub batch: i64,
    /// A matmul's or scatter's results for the tile, or room for what is gathered: dense and
    /// row-major.
    accumulator: *const f32,
}

impl Tile {
    fn new(rows: Range<i64>, cols: Range<i64>, partial: i64) -> Tile {
        Tile { rows, cols, partial, batch: 0, accumulator: ptr::null() }
    }

    fn with_results(rows: Range<i64>, cols: Range<i64>, results: &[f32]) -> Tile {
        Tile { accumulator: results.as_ptr(), ..Tile::new(rows, cols, 0) }
    }

    fn with_room(rows: Range<i64>, cols: Range<i64>, batch: i64, room: &mut [f32]) -> Tile {
        Tile { batch, accumulator: room.as_mut_ptr(), ..Tile::new(rows, cols, 0) }
    }

    /// Where a run of `length` gathered elements goes.
    #[inline(always)]
    pub fn room_at(&self, row: i64, col: i64, length: usize) -> *mut f32 {
        self.accumulator.cast_mut().wrapping_add(self.place_of(row, col) * length)
    }

    #[inline(always)]
    pub fn accumulator_at(&self, row: i64, col: i64) -> *const f32 {
        self.accumulator.wrapping_add(self.place_of(row, col))
    }

    #[inline(always)]
    fn place_of(&self, row: i64, col: i64) -> usize {
        (row - self.rows.start) as usize * span(&self.cols) + (col - self.cols.start) as usize
    }
}

/// Evaluates a kernel's values, and does its stores, over a tile.
pub type Body = unsafe fn(&Call, &Tile);

impl<'a> Call<'a> {
    pub(super) fn new(
        buffers: &'a [usize],
        immediates: &'a [i64],
        sizes: &'a [i64],
        fault: &'a AtomicU64,
        pool: &'a Pool,
        isa: Isa,
    ) -> Self {
        let healthy = fault.load(Relaxed) == 0;
        Call { buffers, immediates, sizes, healthy, fault, pool, isa, turn: None }
    }

    #[inline(always)]
    pub fn buffer<T>(&self, binding: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.buffers[binding])
    }

    /// Whether bodies may use AVX2 and fused multiply-adds.
    #[cfg(target_arch = "x86_64")]
    pub fn has_avx2(&self) -> bool {
        self.isa >= Isa::Avx2
    }

    #[cfg(target_arch = "x86_64")]
    pub fn has_avx512(&self) -> bool {
        self.isa >= Isa::Avx512
    }

    /// Sets the fault word, unless it is set already, if an index is outside `0..bound`.
    #[inline(always)]
    pub fn check(&self, check: u32, indices: &[i64], bound: i64) {
        // This loop vectorises, and one that stops at a bad index would not.
        let signs = |all: i64, &index: &i64| all | index | (bound - 1).wrapping_sub(index);
        if indices.iter().fold(0, signs) < 0 {
            self.raise(check, indices, bound);
        }
    }

    #[cold]
    fn raise(&self, check: u32, indices: &[i64], bound: i64) {
        if let Some(&index) = indices.iter().find(|index| !(0..bound).contains(index)) {
            let _ = self.fault.compare_exchange(
                0,
                tensorweld_ir::encode_fault(check, index),
                Relaxed,
                Relaxed,
            );
        }
    }

    /// Runs tasks that take about `work` simple operations in all, on threads if that pays.
    fn for_each(&self, count: i64, work: i64, task: &(dyn Fn(i64) + Sync)) {
        if self.threads_for(work) == 1 {
            (0..count).for_each(task);
        } else {
            self.pool.for_each(count as usize, &|index| task(index as i64));
        }
    }

    fn threads_for(&self, work: i64) -> i64 {
        const WORK_PER_THREAD: i64 = 1 << 15;
        (work / WORK_PER_THREAD).clamp(1, self.pool.threads() as i64)
    }
}

/// The [`Body`] that suits this processor, made from a function that is generic over whether
/// multiply-adds are fused. A `wide` one is compiled for AVX-512 too, which gives the same bits as AVX2.
#[doc(hidden)]
#[macro_export]
macro_rules! __cpu_body {
    ($call:ident, $generic:ident) => {{
        let body: Body = $generic::<BASELINE_FMA>;
        #[cfg(target_arch = "x86_64")]
        let body = {
            #[target_feature(enable = "avx2,fma")]
            unsafe fn avx2(call: &Call, tile: &Tile) {
                // SAFETY: the contract is the generic function's.
                unsafe { $generic::<true>(call, tile) }
            }
            if $call.has_avx2() { avx2 as Body } else { body }
        };
        body
    }};
    ($call:ident, $generic:ident, wide) => {{
        let body = $crate::__cpu_body!($call, $generic);
        #[cfg(target_arch = "x86_64")]
        let body = {
            #[target_feature(enable = "avx512f")]
            unsafe fn avx512(call: &Call, tile: &Tile) {
                // SAFETY: the contract is the generic function's.
                unsafe { $generic::<true>(call, tile) }
            }
            if $call.has_avx512() { avx512 as Body } else { body }
        };
        body
    }};
}

/// The range of number `index` among those of `step` elements that make up `0..length`.
fn piece(index: i64, step: i64, length: i64) -> Range<i64> {
    (index * step).min(length)..((index + 1) * step).min(length)
}

fn ceil_div(a: i64, b: i64) -> i64 {
    (a + b - 1) / b
}

#[inline(always)]
fn span(range: &Range<i64>) -> usize {
    (range.end - range.start) as usize
}
