//! The baseline of every target but AArch64.

use std::array;

use super::{BASELINE_FMA, Vector};
use crate::cpu::support::{from_bf16, from_f16, mul_add};

const LANES: usize = 4;

/// An array, which the compiler keeps in whatever registers the target has.
#[derive(Clone, Copy)]
pub struct Portable([f32; LANES]);

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

impl Vector for Portable {
    const LANES: usize = LANES;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Portable([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the elements are valid.
        Portable(unsafe { from.cast::<[f32; LANES]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the elements are valid.
        Portable(unsafe { *from.cast::<[u16; LANES]>() }.map(from_bf16))
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> Self {
        // SAFETY: the elements are valid.
        Portable(unsafe { *from.cast::<[i8; LANES]>() }.map(f32::from))
    }

    #[inline(always)]
    unsafe fn load_scales(from: *const u16) -> Self {
        // SAFETY: the element is valid.
        Portable([from_f16(unsafe { *from }); LANES])
    }

    #[inline(always)]
    unsafe fn masked(self, mask: i32) -> Self {
        Portable(self.0.map(|lane| (lane.to_bits() as i32 & mask) as f32))
    }

    #[inline(always)]
    unsafe fn high_halves(self) -> Self {
        Portable(self.0.map(|lane| f32::from_bits(lane.to_bits() >> 16)))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the elements are valid.
        unsafe { *to.cast() = self.0 }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Portable(array::from_fn(|lane| self.0[lane] + other.0[lane]))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Portable(array::from_fn(|lane| larger(self.0[lane], other.0[lane])))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    unsafe fn largest(self) -> f32 {
        larger(larger(self.0[0], self.0[2]), larger(self.0[1], self.0[3]))
    }

    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        Portable(array::from_fn(|lane| mul_add::<BASELINE_FMA>(a.0[lane], b.0[lane], self.0[lane])))
    }
}
