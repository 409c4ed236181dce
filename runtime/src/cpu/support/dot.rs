//! Products of one vector with row after row of a matrix, whose weights are widened as they are read.

use tensorweld_ir::Quantization;

use super::Call;
use super::blocks::Rounded;
use super::int4::Int4Factor;
use super::matvec::{TOGETHER, dot};
use super::reduce::Spare;
use super::vector::vectorised;
use crate::cpu::Isa;

/// The vector that each row is multiplied by.
pub struct Factor {
    isa: Isa,
    values: Spare,
}

impl Factor {
    pub fn new(call: &Call, length: i64) -> Factor {
        Factor { isa: call.isa, values: Spare::new(length as usize) }
    }

    #[inline(always)]
    pub fn keep(&mut self, at: i64, values: &[f32]) {
        self.values[at as usize..][..values.len()].copy_from_slice(values);
    }

    /// # Safety
    /// The rows must be as long as the factor, here and in the other products.
    pub unsafe fn dot_f32(&self, rows: [*const f32; TOGETHER]) -> [f32; TOGETHER] {
        // SAFETY: the contract is the same.
        unsafe { dot_f32(self.isa, rows, &self.values) }
    }

    /// # Safety
    /// See [`dot_f32`](Self::dot_f32).
    pub unsafe fn dot_bf16(&self, rows: [*const u16; TOGETHER]) -> [f32; TOGETHER] {
        // SAFETY: the contract is the same.
        unsafe { dot_bf16(self.isa, rows, &self.values) }
    }

    /// # Safety
    /// See [`dot_f32`](Self::dot_f32).
    pub unsafe fn dot_i8(&self, rows: [*const i8; TOGETHER]) -> [f32; TOGETHER] {
        // SAFETY: the contract is the same.
        unsafe { dot_i8(self.isa, rows, &self.values) }
    }

    /// The factor in the form in which four-bit codes are multiplied. It must be whole groups.
    pub fn for_int4(&self) -> Int4Factor {
        Int4Factor::new(self.isa, &self.values)
    }

    /// The factor in eight bits, for matrices in one of GGUF's formats.
    pub fn rounded(&self, format: Quantization) -> Rounded {
        let rounded = Rounded::new(self.isa, format, 1, self.values.len());
        // SAFETY: nothing else has it yet.
        unsafe { rounded.set(0, &self.values) };
        rounded
    }
}

macro_rules! dots {
    ($($name:ident: $weight:ty),*) => {$(
        vectorised! {
            unsafe fn $name(rows: [*const $weight; TOGETHER], factor: &[f32]) -> [f32; TOGETHER] {
                // SAFETY: the rows are as long as the factor.
                unsafe { dot::<V, $weight>(rows, factor) }
            }
        }
    )*};
}

dots!(dot_f32: f32, dot_bf16: u16, dot_i8: i8);

#[cfg(test)]
mod tests {
    use std::array;

    use super::super::{spread, to_bf16};
    use super::*;

    /// Small integers, whose products and sums are exact.
    fn integers(count: usize, modulus: usize) -> Vec<i8> {
        (0..count).map(|i| ((i * i + i / 5) % modulus) as i8 - 8).collect()
    }

    /// Rows that start one element apart.
    fn rows<W>(weights: &[W]) -> [*const W; TOGETHER] {
        array::from_fn(|row| weights[row..].as_ptr())
    }

    #[test]
    fn every_kind_of_weight_is_exact_on_every_instruction_set() {
        let lengths = || (0..200).chain([512, 1100]);
        for (&isa, length) in Isa::available().iter().flat_map(|i| lengths().map(move |n| (i, n))) {
            let codes = integers(length + TOGETHER, 16);
            let wide: Vec<f32> = codes.iter().map(|&w| f32::from(w)).collect();
            let narrow: Vec<u16> = wide.iter().copied().map(to_bf16).collect();
            let x: Vec<f32> = integers(length, 13).into_iter().map(f32::from).collect();
            let mut factor = Factor { isa, values: Spare::new(length) };
            factor.keep(0, &x);
            // SAFETY: each row is as long as the factor.
            let got = unsafe {
                [
                    factor.dot_f32(rows(&wide)),
                    factor.dot_bf16(rows(&narrow)),
                    factor.dot_i8(rows(&codes)),
                ]
            };
            let product = |row: usize| x.iter().zip(&wide[row..]).map(|(x, w)| x * w).sum::<f32>();
            assert_eq!(got, [array::from_fn(product); 3], "{isa:?} {length}");
        }
    }

    #[test]
    fn spreading_gives_each_row_once_and_none_beyond() {
        for rows in (5..40).map(|end| 5..end) {
            assert!(spread(&rows).all(|(group, _)| group.iter().all(|row| rows.contains(row))));
            let real = spread(&rows).flat_map(|(group, count)| group.into_iter().take(count));
            let mut real: Vec<i64> = real.collect();
            real.sort_unstable();
            assert_eq!(real, Vec::from_iter(rows));
        }
    }
}
