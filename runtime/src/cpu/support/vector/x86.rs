//! AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::Vector;

/// Combines eight lanes by halves.
macro_rules! across {
    ($combine:ident, $eight:ident) => {{
        let four = $combine(_mm256_castps256_ps128($eight), _mm256_extractf128_ps::<1>($eight));
        let two = $combine(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($combine(two, _mm_movehdup_ps(two)))
    }};
}

impl Vector for __m256 {
    const LANES: usize = 8;

    methods! {
        fn splat(value: f32) -> Self = _mm256_set1_ps(value);
        fn load(from: *const f32) -> Self = _mm256_loadu_ps(from);
        fn load_bf16(from: *const u16) -> Self = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(
            _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))
        ));
        fn load_i8(from: *const i8) -> Self =
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())));
        fn load_scales(from: *const u16) -> Self = _mm256_cvtph_ps(_mm_shuffle_epi8(
            _mm_loadu_si32(from.cast()),
            _mm_set_epi64x(0x0302_0302_0302_0302, 0x0100_0100_0100_0100),
        ));
        fn masked(self, mask: i32) -> Self =
            _mm256_cvtepi32_ps(_mm256_and_si256(_mm256_castps_si256(self), _mm256_set1_epi32(mask)));
        fn high_halves(self) -> Self =
            _mm256_castsi256_ps(_mm256_srli_epi32::<16>(_mm256_castps_si256(self)));
        fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
        fn add(self, other: Self) -> Self = _mm256_add_ps(self, other);
        fn max(self, other: Self) -> Self = _mm256_max_ps(self, other);
        fn sum(self) -> f32 = across!(_mm_add_ps, self);
        fn largest(self) -> f32 = across!(_mm_max_ps, self);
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
        fn load_i8(from: *const i8) -> Self =
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())));
        fn load_scales(from: *const u16) -> Self = _mm512_permutexvar_ps(
            _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3),
            _mm512_castps128_ps512(_mm_cvtph_ps(_mm_loadl_epi64(from.cast()))),
        );
        fn masked(self, mask: i32) -> Self =
            _mm512_cvtepi32_ps(_mm512_and_si512(_mm512_castps_si512(self), _mm512_set1_epi32(mask)));
        fn high_halves(self) -> Self =
            _mm512_castsi512_ps(_mm512_srli_epi32::<16>(_mm512_castps_si512(self)));
        fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
        fn add(self, other: Self) -> Self = _mm512_add_ps(self, other);
        fn max(self, other: Self) -> Self = _mm512_max_ps(self, other);
        fn sum(self) -> f32 = _mm512_reduce_add_ps(self);
        fn largest(self) -> f32 = _mm512_reduce_max_ps(self);
        fn add_product(self, a: Self, b: Self) -> Self = _mm512_fmadd_ps(a, b, self);
        fn transpose(from: *const f32, from_pitch: isize, to: *mut f32, to_pitch: usize) =
            __m256::transpose(from, from_pitch, to, to_pitch);
    }
}
