//! A vector of f32s for each instruction set, and functions that are compiled once for each.

use std::array;

use super::{from_bf16, mul_add};

/// Whether the instructions that the program was built for include a fused multiply-add.
pub const BASELINE_FMA: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));

/// # Safety
/// Every method needs the processor to have the vector's instructions, and any pointer to be valid
/// for as many elements as are read or written.
pub(super) trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    /// `self + a * b`.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;

    /// Transposes eight rows of eight.
    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_pitch: isize, to: *mut f32, to_pitch: usize) {
        for row in 0..8 {
            for col in 0..8 {
                // SAFETY: both squares are valid.
                unsafe {
                    *to.add(col * to_pitch + row) = *from.offset(row as isize * from_pitch).add(col)
                };
            }
        }
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        let mut lanes = [0.0; 16];
        // SAFETY: no vector has more lanes.
        unsafe { self.store(lanes.as_mut_ptr()) };
        let mut half = Self::LANES / 2;
        while half > 0 {
            for lane in 0..half {
                lanes[lane] += lanes[lane + half];
            }
            half /= 2;
        }
        lanes[0]
    }
}

/// NEON has twice as many registers as SSE, so a pair of them makes one vector.
const PORTABLE_LANES: usize = if cfg!(target_arch = "aarch64") { 8 } else { 4 };

/// An array, which the compiler keeps in whatever registers the target has.
#[derive(Clone, Copy)]
pub(super) struct Portable([f32; PORTABLE_LANES]);

impl Vector for Portable {
    const LANES: usize = PORTABLE_LANES;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Portable([value; PORTABLE_LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the elements are valid.
        Portable(unsafe { *from.cast() })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the elements are valid.
        Portable(unsafe { *from.cast::<[u16; PORTABLE_LANES]>() }.map(from_bf16))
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
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        Portable(array::from_fn(|lane| mul_add::<BASELINE_FMA>(a.0[lane], b.0[lane], self.0[lane])))
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

    /// Methods that are one expression of intrinsics each.
    macro_rules! methods {
        ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
            #[inline(always)]
            unsafe fn $name($($parameters)*) $(-> $result)? {
                // SAFETY: the trait's contract is that of the intrinsics.
                unsafe { $body }
            }
        )*};
    }

    impl Vector for __m256 {
        const LANES: usize = 8;

        methods! {
            fn splat(value: f32) -> Self = _mm256_set1_ps(value);
            fn load(from: *const f32) -> Self = _mm256_loadu_ps(from);
            fn load_bf16(from: *const u16) -> Self = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(
                _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))
            ));
            fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
            fn add(self, other: Self) -> Self = _mm256_add_ps(self, other);
            fn add_product(self, a: Self, b: Self) -> Self = _mm256_fmadd_ps(a, b, self);
        }

        /// Loading rows `i` and `i + 4` into one register leaves two transposes of four by four.
        #[inline(always)]
        unsafe fn transpose(from: *const f32, from_pitch: isize, to: *mut f32, to_pitch: usize) {
            for col in [0, 4] {
                // SAFETY: both squares are valid, and the processor has AVX.
                unsafe {
                    let mut rows = [_mm256_setzero_ps(); 4];
                    for (i, row) in (0..).zip(&mut rows) {
                        let low = from.offset(i * from_pitch).add(col);
                        *row = _mm256_loadu2_m128(low.offset(4 * from_pitch), low);
                    }
                    let [a, b, c, d] = rows;
                    let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                    let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                    let to = to.add(col * to_pitch);
                    _mm256_shuffle_ps::<0x44>(ab_low, cd_low).store(to);
                    _mm256_shuffle_ps::<0xEE>(ab_low, cd_low).store(to.add(to_pitch));
                    _mm256_shuffle_ps::<0x44>(ab_high, cd_high).store(to.add(2 * to_pitch));
                    _mm256_shuffle_ps::<0xEE>(ab_high, cd_high).store(to.add(3 * to_pitch));
                }
            }
        }
    }

    impl Vector for __m512 {
        const LANES: usize = 16;

        methods! {
            fn splat(value: f32) -> Self = _mm512_set1_ps(value);
            fn load(from: *const f32) -> Self = _mm512_loadu_ps(from);
            fn load_bf16(from: *const u16) -> Self = _mm512_castsi512_ps(_mm512_slli_epi32::<16>(
                _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))
            ));
            fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
            fn add(self, other: Self) -> Self = _mm512_add_ps(self, other);
            fn add_product(self, a: Self, b: Self) -> Self = _mm512_fmadd_ps(a, b, self);
            fn transpose(from: *const f32, from_pitch: isize, to: *mut f32, to_pitch: usize) =
                __m256::transpose(from, from_pitch, to, to_pitch);
        }
    }
}

/// Defines an unsafe function that takes an `Isa` first, and whose body is compiled for each of
/// them with `V` as its [`Vector`] and `FMA` as in [`math`](super::math). Whatever the body calls
/// must be inlined, or it is compiled for the baseline.
macro_rules! vectorised {
    ($(#[$doc:meta])* $visibility:vis unsafe fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block) => {
        $(#[$doc])*
        #[allow(clippy::too_many_arguments)]
        $visibility unsafe fn $name(isa: $crate::cpu::Isa, $($argument: $type),*) {
            use $crate::cpu::Isa;
            use $crate::cpu::support::vector::{BASELINE_FMA, Portable, Vector};

            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters)]
            unsafe fn generic<V: Vector, const FMA: bool>($($argument: $type),*) $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            unsafe fn avx2($($argument: $type),*) {
                // SAFETY: the contract is the same.
                unsafe { generic::<std::arch::x86_64::__m256, true>($($argument),*) }
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f")]
            unsafe fn avx512($($argument: $type),*) {
                // SAFETY: the contract is the same.
                unsafe { generic::<std::arch::x86_64::__m512, true>($($argument),*) }
            }

            // SAFETY: an `Isa` is only ever one that the processor has.
            unsafe {
                match isa {
                    Isa::Baseline => generic::<Portable, BASELINE_FMA>($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 => avx2($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 => avx512($($argument),*),
                }
            }
        }
    };
}

pub(super) use vectorised;
