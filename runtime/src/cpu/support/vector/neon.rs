//! NEON, which is part of AArch64's baseline.

use std::arch::aarch64::*;

use super::Vector;
use crate::cpu::support::from_f16;

/// NEON has twice as many registers as AVX2, so a pair of them makes one vector.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pair(float32x4_t, float32x4_t);

/// The pair whose halves are `$value` of the others' halves.
macro_rules! halves {
    ($($name:ident = $pair:expr),* => $value:expr) => {
        Pair({ $(let $name = $pair.0;)* $value }, { $(let $name = $pair.1;)* $value })
    };
}

impl Vector for Pair {
    const LANES: usize = 8;

    methods! {
        fn splat(value: f32) -> Self = Pair(vdupq_n_f32(value), vdupq_n_f32(value));
        fn load(from: *const f32) -> Self = from.cast::<Pair>().read_unaligned();
        fn load_bf16(from: *const u16) -> Self = {
            let bits = (vld1_u16(from), vld1_u16(from.add(4)));
            halves!(x = bits => vreinterpretq_f32_u32(vshll_n_u16::<16>(x)))
        };
        fn load_i8(from: *const i8) -> Self = {
            let wide = vmovl_s8(vld1_s8(from));
            Pair(vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), vcvtq_f32_s32(vmovl_high_s16(wide)))
        };
        fn load_scales(from: *const u16) -> Self =
            Pair(vdupq_n_f32(from_f16(*from)), vdupq_n_f32(from_f16(*from.add(1))));
        fn masked(self, mask: i32) -> Self =
            halves!(x = self => vcvtq_f32_s32(vandq_s32(vreinterpretq_s32_f32(x), vdupq_n_s32(mask))));
        fn high_halves(self) -> Self =
            halves!(x = self => vreinterpretq_f32_u32(vshrq_n_u32::<16>(vreinterpretq_u32_f32(x))));
        fn store(self, to: *mut f32) = to.cast::<Pair>().write_unaligned(self);
        fn add(self, other: Self) -> Self = halves!(x = self, y = other => vaddq_f32(x, y));
        fn add_product(self, a: Self, b: Self) -> Self =
            halves!(sum = self, x = a, y = b => vfmaq_f32(sum, x, y));
        fn max(self, other: Self) -> Self = halves!(x = self, y = other => vmaxq_f32(x, y));
        fn largest(self) -> f32 = vmaxvq_f32(vmaxq_f32(self.0, self.1));
        fn sum(self) -> f32 = vaddvq_f32(vaddq_f32(self.0, self.1));
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_pitch: isize, to: *mut f32, to_pitch: usize) {
        for (row, col) in [(0, 0), (0, 4), (4, 0), (4, 4)] {
            // SAFETY: both squares are valid.
            unsafe {
                let load =
                    |i: usize| vld1q_f32(from.offset((row + i) as isize * from_pitch).add(col));
                let (ac, bd) = (vzipq_f32(load(0), load(2)), vzipq_f32(load(1), load(3)));
                let (first, last) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
                for (i, column) in [first.0, first.1, last.0, last.1].into_iter().enumerate() {
                    vst1q_f32(to.add((col + i) * to_pitch + row), column);
                }
            }
        }
    }
}
