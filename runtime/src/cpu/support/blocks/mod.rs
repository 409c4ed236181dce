//! Products with matrices in GGUF's formats, as sums of products of bytes. The vectors are first rounded
//! to eight bits, with a scale for each 32, so each group's sum is an exact integer.
//!
//! A result is the same whatever other rows and vectors it is computed with.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod driver;
mod portable;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::ptr;

use tensorweld_ir::{Encoding, Quantization, QuantizedParts, Scales};

pub use driver::{Blocks, PerRow, matvec_of_blocks};

use super::reduce::Spare;
use crate::cpu::Isa;

/// How many of a vector's elements share a scale.
const GROUP: usize = 32;

/// A group whose elements are all smaller than this counts as zeros.
const TINY: f32 = 1e-30;

/// Vectors that are ready to be multiplied by matrices of one format.
pub struct Rounded {
    isa: Isa,
    format: Quantization,
    /// In each vector.
    groups: usize,
    all: *mut [Group],
    _memory: Spare,
}

// SAFETY: `set` says which threads may use the groups.
unsafe impl Sync for Rounded {}

/// Some of those.
struct Vectors<'a> {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    isa: Isa,
    format: Quantization,
    count: usize,
    groups: usize,
    all: &'a [Group],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Group {
    codes: [i8; GROUP],
    /// What centring the weights' codes adds to the sums. Each half of the group has two, for the
    /// first and the second pair of every four elements. Unless the halves have scales of their
    /// own, the first two are for both.
    starts: [[i16; 2]; 2],
    /// What a code of one stands for. It is NaN if an element is not finite.
    unit: f32,
    /// The sum of the rounded elements.
    total: f32,
}

struct Matrix {
    /// Where each part starts, and the bytes in each of its rows.
    parts: [(*const u8, usize); 4],
}

// SAFETY: it is only addresses, of weights that no kernel writes while they are read.
unsafe impl Sync for Matrix {}

const CODES: usize = 0;
const SCALES: usize = 1;
const HIGH: usize = 2;
const FACTORS: usize = 3;

impl Matrix {
    /// `starts` are in the order of [`QuantizedParts::list`].
    fn new(
        format: Quantization,
        mut starts: impl Iterator<Item = *const u8>,
        cols: usize,
    ) -> Matrix {
        let QuantizedParts { codes, scales, high, factors } =
            format.encoding().parts(cols).map(|(dtype, count)| {
                (starts.next().expect("there is one for each part"), count * dtype.size())
            });
        Matrix { parts: [codes, scales, high.unwrap_or(codes), factors.unwrap_or(codes)] }
    }

    #[inline(always)]
    fn row(&self, part: usize, row: u32) -> *const u8 {
        let (start, pitch) = self.parts[part];
        start.wrapping_add(row as usize * pitch)
    }
}

/// What is taken off the codes, so that sixteen of their products fit in an i16.
const fn centre(encoding: Encoding) -> i16 {
    if encoding.bits == 5 { 16 } else { encoding.offset as i16 }
}

/// The unit of a group whose largest magnitude has these bits, and its inverse.
#[inline(always)]
fn unit_for(largest: u32) -> [f32; 2] {
    match f32::from_bits(largest) {
        ..TINY => [0.0; 2],
        largest @ ..=f32::MAX => [largest / 127.0, 127.0 / largest],
        _ => [f32::NAN, 0.0],
    }
}

impl Group {
    /// `sums` are of the codes, laid out as `starts` is for halves.
    #[inline(always)]
    fn new(codes: [i8; GROUP], unit: f32, sums: [[i16; 2]; 2], encoding: Encoding) -> Group {
        let both = [sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]];
        let starts = if encoding.scales == Scales::Signed { sums } else { [both; 2] };
        let starts = starts.map(|pair| pair.map(|sum| sum.wrapping_mul(-centre(encoding))));
        Group { codes, starts, unit, total: unit * f32::from(both[0] + both[1]) }
    }
}

impl Rounded {
    /// Room for `count` vectors of this `length`, a multiple of the format's block.
    pub(super) fn new(isa: Isa, format: Quantization, count: usize, length: usize) -> Rounded {
        let groups = length / GROUP;
        let mut memory = Spare::new(count * groups * size_of::<Group>() / size_of::<f32>());
        let all = ptr::slice_from_raw_parts_mut(memory.as_mut_ptr().cast(), count * groups);
        Rounded { isa, format, groups, all, _memory: memory }
    }

    /// Where these vectors' groups are. Any bits are a valid one.
    fn place_of(&self, vectors: Range<usize>) -> *mut [Group] {
        assert!(vectors.end * self.groups <= self.all.len());
        let first = self.all.cast::<Group>().wrapping_add(vectors.start * self.groups);
        ptr::slice_from_raw_parts_mut(first, vectors.len() * self.groups)
    }

    /// # Safety
    /// Nothing else may use that vector meanwhile.
    pub(super) unsafe fn set(&self, vector: usize, values: &[f32]) {
        // SAFETY: the groups are this call's alone.
        let (groups, values) =
            (unsafe { &mut *self.place_of(vector..vector + 1) }, values.as_chunks().0);
        #[cfg(target_arch = "x86_64")]
        if self.isa >= Isa::Avx2 {
            // SAFETY: the processor has AVX2.
            return unsafe { avx2::round(values, groups, self.format.encoding()) };
        }
        portable::round(values, groups, self.format.encoding());
    }

    fn vectors(&self, range: Range<usize>) -> Vectors<'_> {
        let Rounded { isa, format, groups, .. } = *self;
        // SAFETY: no vector is set while it is in use.
        Vectors { isa, format, count: range.len(), groups, all: unsafe { &*self.place_of(range) } }
    }

    fn without_last_zeros(&self, mut range: Range<usize>) -> Vectors<'_> {
        let is_zero = |at: usize| self.vectors(at..at + 1).all.iter().all(|own| own.unit == 0.0);
        while !range.is_empty() && is_zero(range.end - 1) {
            range.end -= 1;
        }
        self.vectors(range)
    }
}

impl Vectors<'_> {
    /// Gives `out` a dense row for each vector: its products with these `rows` of the matrix.
    ///
    /// # Safety
    /// The matrix must have this format, those rows, and as many columns as a vector.
    unsafe fn multiply(&self, matrix: &Matrix, rows: &[u32], out: &mut [f32]) {
        let out = &mut out[..self.count * rows.len()];
        if out.is_empty() {
            return;
        }
        #[cfg(target_arch = "x86_64")]
        if self.isa >= Isa::Avx2 && self.groups >= avx2::SPAN {
            // SAFETY: the processor has AVX2, and the contract is the same.
            return unsafe { avx2::multiply(self, matrix, rows, out) };
        }
        // SAFETY: the contract is the same.
        unsafe { portable::multiply(self, matrix, rows, out) }
    }
}
