//! Four-bit codes times a vector with AVX2's products of bytes, which spare converting each code.
//!
//! Each group of the vector becomes 24-bit integers, in units that its largest element sets, and
//! each integer three signed bytes. A group's sum is then exact, so the one rounding is about what
//! adding its terms as f32s would have lost.

use std::arch::x86_64::*;
use std::array;

use tensorweld_ir::INT4_GROUP;

use super::matvec::AHEAD;
use super::prefetch;
use super::reduce::Spare;
use super::vector::Vector;

/// How many groups make a block. Each has a lane, the even ones first.
pub(super) const GROUPS: usize = 8;

const DIGITS: usize = 3;

/// A group's codes are four words, of which the low halves of the bytes are read and then the high.
const PLACES: usize = 8;

/// A block of the vector.
#[repr(C)]
struct Block {
    digits: [[[[i8; 4]; GROUPS]; DIGITS]; PLACES],
    /// What the codes' offset of eight adds to each sum, negated.
    offsets: [i32; GROUPS],
    units: [f32; GROUPS],
}

/// The first group of each block. The last block overlaps the one before, rather than overhanging.
fn first_of(block: usize, groups: usize) -> usize {
    (block * GROUPS).min(groups - GROUPS)
}

/// The blocks of a finite vector that has at least [`GROUPS`] groups.
#[target_feature(enable = "avx2")]
pub(super) fn arrange(factor: &[f32]) -> Spare {
    let groups = factor.as_chunks::<INT4_GROUP>().0;
    let mut memory = Spare::new(groups.len().div_ceil(GROUPS) * size_of::<Block>() / 4);
    memory.fill(0.0);
    for (number, group) in groups.iter().enumerate() {
        // SAFETY: the block is within the memory, and any bits are a valid one.
        let block = unsafe { &mut *memory.as_mut_ptr().cast::<Block>().add(number / GROUPS) };
        let own = number - first_of(number / GROUPS, groups.len());
        let (lane, unit) = (own % 2 * 4 + own / 2, unit_for(group));
        let (mut sum, mut digits) = (0, [[0; INT4_GROUP]; DIGITS]);
        for (at, x) in group.iter().enumerate() {
            // SAFETY: the unit leaves less than 2^23.
            let whole: i32 = unsafe { (x / unit).round_ties_even().to_int_unchecked() };
            sum += whole;
            // Half is carried up from each digit, which leaves that one signed.
            [digits[0][at], digits[1][at], digits[2][at]] =
                [whole as i8, ((whole + 0x80) >> 8) as i8, ((whole + 0x8080) >> 16) as i8];
        }
        for (place, words) in block.digits.iter_mut().enumerate() {
            for (words, digits) in words.iter_mut().zip(&digits) {
                words[lane] = digits.as_chunks().0[place % 2 * 4 + place / 2];
            }
        }
        (block.offsets[lane], block.units[lane]) = (-8 * sum, unit);
    }
    memory
}

/// The least power of two that leaves each element within what three signed bytes can hold.
#[inline(always)]
fn unit_for(group: &[f32; INT4_GROUP]) -> f32 {
    let largest = f32::from_bits(group.iter().fold(0, |most, x| most.max(x.abs().to_bits())));
    let power = f32::from_bits((largest * (129.0 / 128.0)).to_bits() & f32::INFINITY.to_bits());
    if largest == 0.0 { 1.0 } else { (power / (1 << 22) as f32).max(f32::from_bits(1)) }
}

/// # Safety
/// The processor must have these instructions, and `factor` be what [`arrange`] made of a vector
/// with as many groups as the row.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) unsafe fn dot(
    codes: *const u8,
    scales: *const u16,
    groups: usize,
    factor: *const f32,
) -> f32 {
    let evens_first = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    let mut total = _mm256_setzero_ps();
    // SAFETY: each block's groups are within the row.
    unsafe {
        for number in 0..groups.div_ceil(GROUPS) {
            let (first, block) = (first_of(number, groups), &*factor.cast::<Block>().add(number));
            let (codes, scales) = (codes.add(first * INT4_GROUP / 2), scales.add(first));
            prefetch::line(codes.wrapping_add(AHEAD));
            prefetch::line(codes.wrapping_add(AHEAD + prefetch::LINE));
            prefetch::line(scales.cast::<u8>().wrapping_add(AHEAD / 4));
            let codes = array::from_fn(|at| _mm256_loadu_si256(codes.cast::<__m256i>().add(at)));
            let sums = _mm256_cvtepi32_ps(sums(codes, block));
            let scales = _mm_shuffle_epi8(_mm_loadu_si128(scales.cast()), evens_first);
            let units = _mm256_loadu_ps(block.units.as_ptr());
            total = total.add_product(_mm256_mul_ps(sums, units), _mm256_cvtph_ps(scales));
        }
        total.sum()
    }
}

/// Each group's sum, in its units. No partial sum of sixteen products overflows an i16.
#[inline]
#[target_feature(enable = "avx2")]
fn sums([a, b, c, d]: [__m256i; 4], block: &Block) -> __m256i {
    let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
    let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
    let words = [
        _mm256_unpacklo_epi64(low[0], low[1]),
        _mm256_unpackhi_epi64(low[0], low[1]),
        _mm256_unpacklo_epi64(high[0], high[1]),
        _mm256_unpackhi_epi64(high[0], high[1]),
    ];
    let mut sums = [_mm256_setzero_si256(); DIGITS];
    for (place, digits) in block.digits.iter().enumerate() {
        let word = words[place / 2];
        let moved = if place % 2 == 0 { word } else { _mm256_srli_epi16::<4>(word) };
        let codes = _mm256_and_si256(moved, _mm256_set1_epi8(15));
        for (sum, digits) in sums.iter_mut().zip(digits) {
            // SAFETY: the digits are 32 bytes.
            let digits = unsafe { _mm256_loadu_si256(digits.as_ptr().cast()) };
            *sum = _mm256_add_epi16(*sum, _mm256_maddubs_epi16(codes, digits));
        }
    }
    let times = |digit: usize, weight| _mm256_madd_epi16(sums[digit], _mm256_set1_epi16(weight));
    let upper = _mm256_add_epi32(times(1, 256), _mm256_slli_epi32::<8>(times(2, 256)));
    // SAFETY: the offsets are 32 bytes.
    let offsets = unsafe { _mm256_loadu_si256(block.offsets.as_ptr().cast()) };
    _mm256_add_epi32(_mm256_add_epi32(times(0, 1), offsets), upper)
}
