//! Products of one vector with row after row of a matrix, whose weights are widened as they are read.

use tensorweld_ir::INT4_GROUP;

use super::matvec::Weight;
use super::reduce::Spare;
use super::vector::{Vector, vectorised};
use super::{Call, prefetch};
use crate::cpu::Isa;

/// How many bytes ahead four-bit codes are fetched. Wider weights go by fast enough for the
/// processor to fetch them itself.
const AHEAD: usize = 512;

/// Four-bit codes are read as words of eight. A vector of words makes a block, and for each block
/// the factor has a vector for each place in a word, and then one that starts the sums.
const PLACES: usize = 8;
const WORDS_PER_GROUP: usize = INT4_GROUP / PLACES;
const MOST_LANES: usize = 16;

/// The vector that each row is multiplied by.
pub struct Factor {
    isa: Isa,
    length: usize,
    values: Spare,
}

impl Factor {
    pub fn new(call: &Call, length: i64) -> Factor {
        Factor { isa: call.isa, length: length as usize, values: Spare::new(length as usize) }
    }

    #[inline(always)]
    pub fn keep(&mut self, at: i64, values: &[f32]) {
        self.values[at as usize..][..values.len()].copy_from_slice(values);
    }

    /// # Safety
    /// The row must be as long as the factor, here and in the other products.
    pub unsafe fn dot_f32(&self, row: *const f32) -> f32 {
        // SAFETY: the contract is the same.
        unsafe { dot_f32(self.isa, row, &self.values) }
    }

    /// # Safety
    /// See [`dot_f32`](Self::dot_f32).
    pub unsafe fn dot_bf16(&self, row: *const u16) -> f32 {
        // SAFETY: the contract is the same.
        unsafe { dot_bf16(self.isa, row, &self.values) }
    }

    /// # Safety
    /// See [`dot_f32`](Self::dot_f32).
    pub unsafe fn dot_i8(&self, row: *const i8) -> f32 {
        // SAFETY: the contract is the same.
        unsafe { dot_i8(self.isa, row, &self.values) }
    }

    /// The factor in the order in which four-bit codes are read. It must be whole groups.
    pub fn for_int4(&self) -> Int4Factor {
        let padded = self.length.next_multiple_of(PLACES * MOST_LANES);
        let mut values = Spare::new(padded / PLACES * (PLACES + 1));
        // SAFETY: it only works on slices.
        unsafe { arrange(self.isa, &self.values, &mut values) };
        Int4Factor(Factor { isa: self.isa, length: self.length, values })
    }
}

pub struct Int4Factor(Factor);

impl Int4Factor {
    /// # Safety
    /// The codes and the f16 scales must be those of a row as long as the factor.
    pub unsafe fn dot_int4(&self, codes: *const u8, scales: *const u16) -> f32 {
        let Factor { isa, length, ref values } = self.0;
        // SAFETY: the values were arranged for this instruction set.
        unsafe { dot_int4(isa, codes, scales, length / INT4_GROUP, values.as_ptr()) }
    }
}

macro_rules! dots {
    ($($name:ident: $weight:ty),*) => {$(
        vectorised! {
            unsafe fn $name(row: *const $weight, factor: &[f32]) -> f32 {
                // SAFETY: the row is as long as the factor.
                unsafe { dot::<V, $weight>(row, factor) }
            }
        }
    )*};
}

dots!(dot_f32: f32, dot_bf16: u16, dot_i8: i8);

#[inline(always)]
unsafe fn dot<V: Vector, W: Weight>(row: *const W, factor: &[f32]) -> f32 {
    const SUMS: usize = 8;
    let (step, mut at) = (SUMS * V::LANES, 0);
    // SAFETY: every element that is read is below the factor's length.
    unsafe {
        let mut sums = [V::splat(0.0); SUMS];
        while at + step <= factor.len() {
            for sum in &mut sums {
                *sum = sum.add_product(W::load(row.add(at)), V::load(factor.as_ptr().add(at)));
                at += V::LANES;
            }
        }
        let [a, b, c, d, e, f, g, h] = sums;
        let mut sum = a.add(b).add(c.add(d)).add(e.add(f).add(g.add(h)));
        while at + V::LANES <= factor.len() {
            sum = sum.add_product(W::load(row.add(at)), V::load(factor.as_ptr().add(at)));
            at += V::LANES;
        }
        (at..factor.len()).fold(sum.sum(), |total, at| total + (*row.add(at)).value() * factor[at])
    }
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
    unsafe fn dot_int4(codes: *const u8, scales: *const u16, groups: usize, factor: *const f32) -> f32 {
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
    use super::super::{to_bf16, to_f16};
    use super::*;

    /// Small integers, whose products and sums are exact.
    fn integers(count: usize, modulus: usize) -> Vec<i8> {
        (0..count).map(|i| ((i * i + i / 5) % modulus) as i8 - 8).collect()
    }

    fn factor_of(isa: Isa, values: &[i8]) -> Factor {
        let mut factor = Factor { isa, length: values.len(), values: Spare::new(values.len()) };
        factor.keep(0, &values.iter().map(|&x| f32::from(x)).collect::<Vec<_>>());
        factor
    }

    #[test]
    fn every_kind_of_weight_is_exact_on_every_instruction_set() {
        for (&isa, length) in Isa::available().iter().flat_map(|i| (0..300).map(move |n| (i, n))) {
            let (row, x) = (integers(length, 16), integers(length, 13));
            let (factor, floats) = (factor_of(isa, &x), row.iter().map(|&w| f32::from(w)));
            let narrow: Vec<u16> = floats.clone().map(to_bf16).collect();
            let wide: Vec<f32> = floats.collect();
            let term = |i: usize| wide[i] * f32::from(x[i]);
            // SAFETY: each row is as long as the factor.
            let got = unsafe {
                [
                    factor.dot_f32(wide.as_ptr()),
                    factor.dot_bf16(narrow.as_ptr()),
                    factor.dot_i8(row.as_ptr()),
                ]
            };
            assert_eq!(got, [(0..length).map(term).sum::<f32>(); 3], "{isa:?} {length}");
            if length % INT4_GROUP == 0 {
                let scale = |group: usize| group as f32 - 2.5;
                let byte =
                    |group: &[i8], i: usize| (group[i] + 8) as u8 + 16 * (group[i + 16] + 8) as u8;
                let groups = row.chunks(INT4_GROUP);
                let codes: Vec<u8> =
                    groups.flat_map(|g| (0..16).map(move |i| byte(g, i))).collect();
                let scales: Vec<u16> = (0..length / INT4_GROUP).map(scale).map(to_f16).collect();
                // SAFETY: so is this one.
                let got = unsafe { factor.for_int4().dot_int4(codes.as_ptr(), scales.as_ptr()) };
                let wanted: f32 = (0..length).map(|i| term(i) * scale(i / INT4_GROUP)).sum();
                assert_eq!(got, wanted, "{isa:?} {length}");
            }
        }
    }
}
