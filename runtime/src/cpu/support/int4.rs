//! Products of a vector with rows of four-bit codes.

use std::array;

use tensorweld_ir::INT4_GROUP;

#[cfg(target_arch = "x86_64")]
use super::digits;
use super::matvec::{AHEAD, TOGETHER};
use super::reduce::Spare;
use super::vector::{Vector, vectorised};
use super::{from_f16, prefetch};
use crate::cpu::Isa;

/// Codes are read as words of eight. A vector of words makes a block, and for each block the factor
/// has a vector for each place in a word, and then one that starts the sums.
const PLACES: usize = 8;
const WORDS_PER_GROUP: usize = INT4_GROUP / PLACES;
const MOST_LANES: usize = 16;

/// The quick methods take the codes' offset off afterwards, which near infinity would leave NaN.
const LARGEST: f32 = 1e30;

pub struct Int4Factor {
    isa: Isa,
    groups: usize,
    method: Method,
    values: Spare,
}

/// How the codes are multiplied, and so how the factor's values are kept.
enum Method {
    OneByOne,
    Floats,
    #[cfg(target_arch = "x86_64")]
    Digits,
}

impl Int4Factor {
    pub(super) fn new(isa: Isa, factor: &[f32]) -> Int4Factor {
        let groups = factor.len() / INT4_GROUP;
        let with = |method, values| Int4Factor { isa, groups, method, values };
        if !factor.iter().fold(true, |all, x| all & (x.abs() < LARGEST)) {
            let mut values = Spare::new(factor.len());
            values.copy_from_slice(factor);
            return with(Method::OneByOne, values);
        }
        #[cfg(target_arch = "x86_64")]
        if isa >= Isa::Avx2 && groups >= digits::GROUPS {
            // SAFETY: the processor has AVX2.
            return with(Method::Digits, unsafe { digits::arrange(factor) });
        }
        let padded = factor.len().next_multiple_of(PLACES * MOST_LANES);
        let mut values = Spare::new(padded / PLACES * (PLACES + 1));
        // SAFETY: it only works on slices.
        unsafe { arrange(isa, factor, &mut values) };
        with(Method::Floats, values)
    }

    /// # Safety
    /// The codes and the f16 scales must be those of rows as long as the factor.
    pub unsafe fn dot_int4(
        &self,
        codes: [*const u8; TOGETHER],
        scales: [*const u16; TOGETHER],
    ) -> [f32; TOGETHER] {
        let Int4Factor { isa, groups, ref method, ref values } = *self;
        // SAFETY: the values were arranged for this method and instruction set.
        array::from_fn(|row| unsafe {
            let (codes, scales) = (codes[row], scales[row]);
            match method {
                Method::OneByOne => dot_one_by_one(codes, scales, values),
                Method::Floats => dot_floats(isa, codes, scales, groups, values.as_ptr()),
                #[cfg(target_arch = "x86_64")]
                Method::Digits => digits::dot(codes, scales, groups, values.as_ptr()),
            }
        })
    }
}

unsafe fn dot_one_by_one(codes: *const u8, scales: *const u16, factor: &[f32]) -> f32 {
    const BYTES: usize = INT4_GROUP / 2;
    let term = |(at, x): (usize, &f32)| {
        let (group, half) = (at / INT4_GROUP, at / BYTES % 2);
        // SAFETY: the row is as long as the factor.
        let (byte, scale) = unsafe { (*codes.add(group * BYTES + at % BYTES), *scales.add(group)) };
        (f32::from(byte >> (4 * half) & 15) - 8.0) * from_f16(scale) * x
    };
    factor.iter().enumerate().map(term).sum()
}

vectorised! {
    /// A code is masked out of its half of a word but not shifted, so its factor is scaled down to
    /// match. Each sum starts from the part that the codes' offset of eight contributes.
    unsafe fn arrange(factor: &[f32], arranged: &mut [f32]) {
        arranged.fill(0.0);
        let blocks = factor.chunks(PLACES * V::LANES);
        for (block, arranged) in blocks.zip(arranged.chunks_exact_mut((PLACES + 1) * V::LANES)) {
            for word in 0..block.len() / PLACES {
                let first = word / WORDS_PER_GROUP * INT4_GROUP + word % WORDS_PER_GROUP * 4;
                let mut sum = 0.0;
                for place in 0..PLACES {
                    let value = block[first + place / 2 + place % 2 * INT4_GROUP / 2];
                    arranged[place * V::LANES + word] = value / (1 << (place % 4 * 4)) as f32;
                    sum += value;
                }
                arranged[PLACES * V::LANES + word] = -8.0 * sum;
            }
        }
    }
}

vectorised! {
    unsafe fn dot_floats(codes: *const u8, scales: *const u16, groups: usize, factor: *const f32) -> f32 {
        let (step, mut group) = (V::LANES / WORDS_PER_GROUP, 0);
        let codes_of = |group: usize| codes.wrapping_add(group * INT4_GROUP / 2);
        let factor_of = |group: usize| factor.wrapping_add(group * WORDS_PER_GROUP * (PLACES + 1));
        // SAFETY: whole blocks are within the row, and a partial one is first copied.
        unsafe {
            let mut total = V::splat(0.0);
            while group + step <= groups {
                prefetch::line(codes_of(group).wrapping_add(AHEAD));
                let sums = block::<V>(codes_of(group), factor_of(group));
                total = total.add_product(sums, V::load_scales(scales.add(group)));
                group += step;
            }
            if group < groups {
                let mut last_codes = [[0; INT4_GROUP / 2]; MOST_LANES / WORDS_PER_GROUP];
                let mut last_scales = [0; MOST_LANES / WORDS_PER_GROUP];
                for (at, own) in (group..groups).enumerate() {
                    (last_codes[at], last_scales[at]) = (*codes_of(own).cast(), *scales.add(own));
                }
                let sums = block::<V>(last_codes.as_ptr().cast(), factor_of(group));
                total = total.add_product(sums, V::load_scales(last_scales.as_ptr()));
            }
            total.sum()
        }
    }
}

/// The unscaled sum for each word of a block.
#[inline(always)]
unsafe fn block<V: Vector>(codes: *const u8, factor: *const f32) -> V {
    // SAFETY: both are a whole block's.
    unsafe {
        let low = V::load(codes.cast());
        let halves = [low, low.high_halves()];
        let mut sums = [V::load(factor.add(PLACES * V::LANES)), V::splat(0.0)];
        for place in 0..PLACES {
            let (half, factor) = (place / 4, V::load(factor.add(place * V::LANES)));
            sums[half] = sums[half].add_product(halves[half].masked(15 << (place % 4 * 4)), factor);
        }
        sums[0].add(sums[1])
    }
}

#[cfg(test)]
mod tests {
    use super::super::{to_f16, uniform};
    use super::*;

    fn scale(group: usize) -> f32 {
        (group % 7) as f32 - 2.5
    }

    fn code(at: usize) -> i8 {
        (uniform(1, 0, at as i64) * 16.0) as i8 - 8
    }

    /// The product with each instruction set, and its terms in f64.
    fn products(x: &[f32], code: fn(usize) -> i8) -> (Vec<f32>, Vec<f64>) {
        let nibble = |at: usize| (code(at) + 8) as u8;
        let byte = |i: usize| nibble(i + i / 16 * 16) + 16 * nibble(i + i / 16 * 16 + 16);
        let codes: Vec<u8> = (0..x.len() / 2).map(byte).collect();
        let scales: Vec<u16> = (0..x.len() / INT4_GROUP).map(scale).map(to_f16).collect();
        // SAFETY: the row is as long as the factor.
        let product = |&isa: &Isa| unsafe {
            Int4Factor::new(isa, x).dot_int4([codes.as_ptr(); 4], [scales.as_ptr(); 4])[3]
        };
        let weight = |at: usize| f64::from(code(at)) * f64::from(scale(at / INT4_GROUP));
        let terms = x.iter().enumerate().map(|(at, &x)| weight(at) * f64::from(x));
        (Isa::available().iter().map(product).collect(), terms.collect())
    }

    #[test]
    fn small_integers_are_exact_at_every_length() {
        for groups in 0..27 {
            let x: Vec<f32> = (0..groups * INT4_GROUP).map(|i| (i * i % 13) as f32 - 8.0).collect();
            let (got, terms) = products(&x, code);
            let wanted = terms.iter().sum::<f64>() as f32;
            assert!(got.iter().all(|&got| got == wanted), "{groups}: {got:?}, not {wanted}");
        }
    }

    #[test]
    fn every_magnitude_is_as_accurate_as_a_sum_of_f32s() {
        let extremes: [fn(usize) -> i8; 3] = [code, |_| 7, |_| -8];
        for (seed, size) in (0..).zip([1e-30, 1e-9, 0.7, 1.0, 3e4, 9e29, 1e33]) {
            let random = |at: i64| (uniform(seed, 1, at) - 0.5) * 2.0 * size;
            let with_outliers = |at: i64| random(at) * if at % 50 == 0 { 1.0 } else { 1e-3 };
            let vectors: [&dyn Fn(i64) -> f32; 4] =
                [&random, &with_outliers, &|_| -0.992 * size, &|_| 0.999 * size];
            for (vector, code) in vectors.into_iter().flat_map(|x| extremes.map(|code| (x, code))) {
                let (got, terms) = products(&Vec::from_iter((0..1056).map(vector)), code);
                let (wanted, bulk) =
                    (terms.iter().sum::<f64>(), terms.iter().map(|term| term.abs()).sum::<f64>());
                let roundings = if size < LARGEST { 2.0 } else { 32.0 };
                let is_close = |&got: &f32| {
                    (f64::from(got) - wanted).abs() <= roundings * f64::from(f32::EPSILON) * bulk
                };
                assert!(got.iter().all(is_close), "{size:e}: {got:?}, not {wanted}");
            }
        }
    }

    #[test]
    fn infinities_and_nan_reach_the_result() {
        for (at, special) in (0..320).zip([f32::INFINITY, f32::NAN, f32::NEG_INFINITY].repeat(107))
        {
            let mut x = [1.0; 320];
            x[at] = special;
            let (got, terms) = products(&x, code);
            let wanted = terms.iter().sum::<f64>() as f32;
            let is_same = |&got: &f32| got == wanted || got.is_nan() && wanted.is_nan();
            assert!(got.iter().all(is_same), "{special} at {at}: {got:?}, not {wanted}");
        }
    }
}
