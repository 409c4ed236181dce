//! Weights that are stored in fewer bits, and are widened by the kernels that read them.

use std::ops::{Add, Div, Mul, Rem};

use serde::{Deserialize, Serialize};

use crate::graph::Op;
use crate::record::{Outcome, emit, mistake};
use crate::{DType, Expr, Tensor};

/// How the rows of a quantised matrix are stored. See [`Param::quantize`](crate::Param::quantize).
///
/// Those that start with `Q` hold GGUF's types of the same names exactly. A product with one of
/// them may round its other operand: the CPU takes that to eight bits, with a scale for each 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(non_camel_case_types, reason = "they are GGUF's names")]
pub enum Quantization {
    /// An i8 for each element, and an f32 scale for each row.
    Int8,
    /// Four bits for each element, and an f16 scale for each 32 of a row.
    Int4,
    /// An i8 for each element, and an f16 scale for each 32: 8.5 bits in all.
    Q8_0,
    /// Five bits for each element, and an f16 scale for each 32: 5.5 bits.
    Q5_0,
    /// Stored as `Int4` is: 4.5 bits.
    Q4_0,
    /// Six bits for each element, a byte of scale for each 16, and an f16 for each 256: 6.56 bits.
    Q6_K,
    /// Five bits for each element, a scale and a minimum for each 32, and two f16s for each 256: 5.63 bits.
    Q5_K,
    /// As `Q5_K`, with four bits for each element: 4.63 bits.
    Q4_K,
}

/// How many elements' low four bits lie together: the first half of them in the low halves of 16
/// bytes, and the second in the high halves.
pub const INT4_GROUP: usize = 32;

/// How many elements share the factors of scales that are themselves quantised.
pub const SUPER_BLOCK: usize = 256;

/// What a [`Quantization`] stores. An element is `(code - offset) * scale - minimum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// Of a code. Codes of eight bits are signed, and the others are not.
    pub bits: usize,
    pub offset: u8,
    /// How many elements share a scale, unless the whole row does.
    pub group: usize,
    pub scales: Scales,
    /// Whether a product may round its other operand.
    pub rounds_operand: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// An f32 for the row.
    Row,
    /// An f16 for each group.
    Half,
    /// An i8 for each group, times the super-block's f16 factor.
    Signed,
    /// Two u8s below 64 for each group, times the super-block's two f16 factors: a scale and a minimum.
    WithMinimum,
}

/// Something for each of the row-major matrices that a quantised one is stored as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QuantizedParts<T> {
    /// An i8 for each element, or the low four bits of each in groups of [`INT4_GROUP`].
    pub codes: T,
    pub scales: T,
    /// The bits above the fourth, in words of four bytes. A word has 32 elements' fifth bits, or 16
    /// elements' fifth and sixth: element `e` is the field `e / 4` of byte `e % 4`.
    pub high: Option<T>,
    /// The f16s of each [`SUPER_BLOCK`].
    pub factors: Option<T>,
}

impl<T> QuantizedParts<T> {
    /// What each part adds to the matrix's name.
    pub fn suffixes(&self) -> QuantizedParts<&'static str> {
        let (high, factors) = (self.high.as_ref(), self.factors.as_ref());
        let (high, factors) = (high.map(|_| ".high"), factors.map(|_| ".factor"));
        QuantizedParts { codes: "", scales: ".scale", high, factors }
    }

    /// In the order of the fields, which is that of [`Op::Decode`]'s inputs.
    pub fn list(self) -> Vec<T> {
        [self.codes, self.scales].into_iter().chain(self.high).chain(self.factors).collect()
    }

    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> QuantizedParts<U> {
        QuantizedParts {
            codes: change(self.codes),
            scales: change(self.scales),
            high: self.high.map(&mut change),
            factors: self.factors.map(change),
        }
    }

    pub fn try_map<U, E>(
        self,
        mut change: impl FnMut(T) -> Result<U, E>,
    ) -> Result<QuantizedParts<U>, E> {
        Ok(QuantizedParts {
            codes: change(self.codes)?,
            scales: change(self.scales)?,
            high: self.high.map(&mut change).transpose()?,
            factors: self.factors.map(change).transpose()?,
        })
    }
}

/// Where an element lies in a part.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place<I> {
    /// Among [`Op::Decode`]'s inputs.
    pub input: usize,
    /// A minimum, and its factor, are at the next position.
    pub flat: I,
    /// Of a field of bits within its byte.
    pub shift: I,
}

impl Encoding {
    /// Rows are a multiple of this long.
    #[inline]
    pub const fn block(self) -> usize {
        match self.scales {
            Scales::Row | Scales::Half => self.group,
            Scales::Signed | Scales::WithMinimum => SUPER_BLOCK,
        }
    }

    /// How many bits of each code are in [`QuantizedParts::high`].
    #[inline]
    pub const fn high_bits(self) -> usize {
        self.bits % 4
    }

    /// The least and the greatest `code - offset`.
    #[inline]
    pub const fn steps(self) -> [i64; 2] {
        match self.bits {
            8 => [-127, 127],
            bits => [-(self.offset as i64), (1 << bits) - 1 - self.offset as i64],
        }
    }

    /// Each part's type, and the length of its rows, for a matrix with rows of `cols`.
    pub fn parts(self, cols: usize) -> QuantizedParts<(DType, usize)> {
        let (groups, blocks) = (cols / self.group, cols / SUPER_BLOCK);
        let (scales, factors) = match self.scales {
            Scales::Row => ((DType::F32, 1), None),
            Scales::Half => ((DType::F16, groups), None),
            Scales::Signed => ((DType::I8, groups), Some((DType::F16, blocks))),
            Scales::WithMinimum => ((DType::U8, 2 * groups), Some((DType::F16, 2 * blocks))),
        };
        let codes = if self.bits == 8 { (DType::I8, cols) } else { (DType::U8, cols / 2) };
        let high = (self.high_bits() > 0).then(|| (DType::U8, cols * self.high_bits() / 8));
        QuantizedParts { codes, scales, high, factors }
    }

    /// Where the element at `flat`, which is in `row`, lies in each part.
    pub(crate) fn places<I>(self, flat: I, row: I) -> QuantizedParts<Place<I>>
    where
        I: Copy + Add<Output = I> + Mul<i64, Output = I> + Div<i64, Output = I>,
        I: Rem<i64, Output = I> + From<i64>,
    {
        let whole = |input, flat: I| Place { input, flat, shift: 0.into() };
        let (half, bits) = (INT4_GROUP as i64 / 2, self.high_bits() as i64);
        let codes = match self.bits {
            8 => whole(0, flat),
            _ => Place {
                input: 0,
                flat: flat / (2 * half) * half + flat % half,
                shift: flat / half % 2 * 4,
            },
        };
        let high = (bits > 0).then(|| Place {
            input: 2,
            flat: flat / (32 / bits) * 4 + flat % 4,
            shift: flat / 4 % (8 / bits) * bits,
        });
        let each = if self.scales == Scales::WithMinimum { 2 } else { 1 };
        let group = if self.scales == Scales::Row { row } else { flat / self.group as i64 };
        let factors = (self.block() == SUPER_BLOCK)
            .then(|| whole(2 + usize::from(bits > 0), flat / SUPER_BLOCK as i64 * each));
        QuantizedParts { codes, scales: whole(1, group * each), high, factors }
    }

    /// The scales and the factors of `groups`, and then the scale and the minimum that those give each.
    fn scales_for(self, groups: Tensor) -> (Tensor, Option<Tensor>, Tensor, Option<Tensor>) {
        let [least, most] = self.steps();
        let wanted = || match self.bits {
            8 => groups.abs().amax_keepdim(-1) / most as f64,
            // The element of largest magnitude gets the one code that has no opposite.
            _ => extreme(groups) / least as f64,
        };
        let blocks = |x: Tensor| x.squeeze(-1).unflatten(-1, (-1, SUPER_BLOCK / self.group));
        let applied = |x: Tensor, factors: Tensor| (x * factors).flatten(-2, -1).unsqueeze(-1);
        match self.scales {
            Scales::Row => (wanted(), None, wanted(), None),
            Scales::Half => {
                let scales = wanted().to_dtype(DType::F16);
                (scales.squeeze(-1), None, scales, None)
            }
            Scales::Signed => {
                let wanted = blocks(wanted());
                let factors = (extreme(wanted) / -128.0).to_dtype(DType::F16);
                let scales = steps(wanted, factors).clamp(-128, 127);
                let stored = scales.to_dtype(DType::I8).flatten(-2, -1);
                (stored, Some(factors.squeeze(-1)), applied(scales, factors), None)
            }
            Scales::WithMinimum => {
                let minimum = -groups.amin_keepdim(-1).clamp_max(0.0);
                let both = [(groups.amax_keepdim(-1) + minimum) / most as f64, minimum].map(blocks);
                let factors = both.map(|own| (own.amax_keepdim(-1) / 63.0).to_dtype(DType::F16));
                let scales = [0, 1].map(|at| steps(both[at], factors[at]).clamp(0, 63));
                let [stored, factor] =
                    [scales, factors].map(|pair| Tensor::stack(pair, -1).flatten(-3, -1));
                let [scale, minimum] = [0, 1].map(|at| applied(scales[at], factors[at]));
                (stored.to_dtype(DType::U8), Some(factor), scale, Some(minimum))
            }
        }
    }
}

impl Quantization {
    #[doc(hidden)]
    pub const ALL: [Quantization; 8] = {
        use Quantization::*;
        [Int8, Int4, Q8_0, Q5_0, Q4_0, Q6_K, Q5_K, Q4_K]
    };

    #[doc(hidden)]
    #[inline]
    pub const fn encoding(self) -> Encoding {
        let (bits, offset, group, scales) = match self {
            Quantization::Int8 => (8, 0, 1, Scales::Row),
            Quantization::Q8_0 => (8, 0, 32, Scales::Half),
            Quantization::Q5_0 => (5, 16, 32, Scales::Half),
            Quantization::Int4 | Quantization::Q4_0 => (4, 8, 32, Scales::Half),
            Quantization::Q6_K => (6, 32, 16, Scales::Signed),
            Quantization::Q5_K => (5, 0, 32, Scales::WithMinimum),
            Quantization::Q4_K => (4, 0, 32, Scales::WithMinimum),
        };
        let rounds_operand = !matches!(self, Quantization::Int8 | Quantization::Int4);
        Encoding { bits, offset, group, scales, rounds_operand }
    }

    /// The one that is spelt so.
    #[doc(hidden)]
    pub fn named(name: &str) -> Option<Quantization> {
        Quantization::ALL.into_iter().find(|own| format!("{own:?}") == name)
    }

    /// The parts of a matrix, or of a stack of them, by plain rounding. The runtime does the same
    /// when it loads one as `Int8` or `Int4`, and searches for better scales for the others.
    pub(crate) fn pack(self, matrix: Tensor) -> Outcome<QuantizedParts<Tensor>> {
        let (shape, x, encoding) = (matrix.sizes()?, matrix.to_dtype(DType::F32), self.encoding());
        let (cols, unit) = (shape.last().copied().unwrap_or(Expr::ZERO), encoding.block() as i64);
        if shape.len() < 2 || !cols.is_multiple_of(unit) || cols == Expr::ZERO {
            return Err(mistake(format!(
                "{shape:?} is not a matrix whose rows divide into {unit}s"
            )));
        }
        let is_whole = encoding.scales == Scales::Row;
        let groups = if is_whole { x } else { x.unflatten(-1, (-1, encoding.group)) };
        let (scales, factors, scale, minimum) = encoding.scales_for(groups);
        let [least, most] = encoding.steps();
        let codes = steps(minimum.map_or(groups, |minimum| groups + minimum), scale);
        let codes = codes.clamp(least, most).reshaped(&shape);
        if encoding.bits == 8 {
            let codes = codes.to_dtype(DType::I8);
            return Ok(QuantizedParts { codes, scales, high: None, factors });
        }
        let (codes, bits) = (codes + i64::from(encoding.offset), encoding.high_bits());
        let high = (bits > 0).then(|| (codes / 16).floor());
        let low = high.map_or(codes, |high| codes - high * 16);
        let high = high.map(|high| bytes_of_fields(high, bits, 4));
        Ok(QuantizedParts { codes: bytes_of_fields(low, 4, INT4_GROUP / 2), scales, high, factors })
    }

    /// The f32 tensor of this shape that the parts stand for.
    pub(crate) fn unpack(self, parts: QuantizedParts<Tensor>, shape: &[Expr]) -> Tensor {
        let (rows, cols) = (Expr::product(&shape[..shape.len() - 1]), shape[shape.len() - 1]);
        let parts = parts.map(|part| part.flatten(0, -2)).list();
        emit(Op::Decode(self), &parts, DType::F32, &[rows, cols]).reshaped(shape)
    }
}

fn steps(x: Tensor, scales: Tensor) -> Tensor {
    (x / scales).masked_fill(scales.eq(0), 0).round()
}

/// The element of largest magnitude along the last axis.
fn extreme(x: Tensor) -> Tensor {
    let (low, high) = (x.amin_keepdim(-1), x.amax_keepdim(-1));
    high.gt(-low).where_cond(high, low)
}

/// Each `run` of elements fills one field of as many bytes, the lowest field first.
fn bytes_of_fields(x: Tensor, bits: usize, run: usize) -> Tensor {
    let fields = x.unflatten(-1, (-1, 8 / bits * run)).chunk(8 / bits, -1);
    let bytes = fields.into_iter().rev().reduce(|upper, field| field + upper * (1 << bits));
    bytes.unwrap_or(Tensor::POISON).to_dtype(DType::U8).flatten(-2, -1)
}
