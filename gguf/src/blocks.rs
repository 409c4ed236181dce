//! GGUF's types, whose blocks mix codes and scales, taken apart.

use std::array;

use half::{bf16, f16};
use tensorweld_ir::{DType, Quantization, SUPER_BLOCK, Scales};

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Floats(DType),
    Quantized(Quantization),
}

/// What can be taken from blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The values, as floats of this type: f32, or the one that they have.
    Floats(DType),
    /// A byte for each element.
    Codes,
    /// These two are as in [`tensorweld_ir::QuantizedParts`].
    Scales,
    Factors,
}

/// The names of the types, by their numbers.
const NAMES: &str = "F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K \
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 \
    Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3";

pub(crate) const READABLE: &str = "F32, F16, BF16, Q8_0, Q6_K, Q5_K, Q5_0, Q4_K and Q4_0";

impl Kind {
    /// The error is the name of a type that cannot be read.
    pub(crate) fn numbered(number: u32) -> Result<Kind, String> {
        match NAMES.split(' ').nth(number as usize) {
            Some("F32") => Ok(Kind::Floats(DType::F32)),
            Some("F16") => Ok(Kind::Floats(DType::F16)),
            Some("BF16") => Ok(Kind::Floats(DType::BF16)),
            Some(name) => Quantization::named(name).map(Kind::Quantized).ok_or(name.to_owned()),
            None => Err(format!("type {number}")),
        }
    }

    pub(crate) fn name(self) -> String {
        match self {
            Kind::Floats(dtype) => format!("{dtype:?}"),
            Kind::Quantized(format) => format!("{format:?}"),
        }
    }

    /// A block's elements, and its bytes.
    pub(crate) fn block(self) -> (usize, usize) {
        match self {
            Kind::Floats(dtype) => (1, dtype.size()),
            Kind::Quantized(format) => {
                let encoding = format.encoding();
                let scales = match encoding.scales {
                    Scales::Signed => 18,
                    Scales::WithMinimum => 16,
                    Scales::Half | Scales::Row => 2,
                };
                (encoding.block(), encoding.block() * encoding.bits / 8 + scales)
            }
        }
    }

    pub(crate) fn bytes(self, elements: usize) -> usize {
        elements / self.block().0 * self.block().1
    }

    /// Appends this form of whole blocks.
    pub(crate) fn convert(self, bytes: &[u8], form: Form, out: &mut Vec<u8>) {
        let halves = bytes.as_chunks().0.iter().copied();
        let mut widened = |value: f32| out.extend(value.to_le_bytes());
        match self {
            Kind::Floats(dtype) if form == Form::Floats(dtype) => out.extend(bytes),
            Kind::Floats(DType::F16) => {
                halves.for_each(|own| widened(f16::from_le_bytes(own).into()))
            }
            Kind::Floats(_) => halves.for_each(|own| widened(bf16::from_le_bytes(own).into())),
            Kind::Quantized(format) => {
                for bytes in bytes.chunks_exact(self.block().1) {
                    let block = Block { format, bytes };
                    match form {
                        Form::Floats(_) => block.values(out),
                        Form::Codes => block.codes(|group| out.extend(group)),
                        Form::Scales => out.extend(&block.scales()[..block.scale_bytes()]),
                        Form::Factors => out.extend(block.factors()),
                    }
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Block<'a> {
    format: Quantization,
    bytes: &'a [u8],
}

impl<'a> Block<'a> {
    fn run<const N: usize>(self, start: usize) -> &'a [u8; N] {
        self.bytes[start..].first_chunk().expect("the block is whole")
    }

    /// Gives `take` each 32 in turn.
    #[inline(always)]
    fn codes(self, mut take: impl FnMut(&[u8; 32])) {
        let nibbles = |start: usize| -> [u8; 32] {
            let bytes = self.run::<16>(start);
            let halves = [bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)];
            *halves.as_flattened().first_chunk().expect("there are 32")
        };
        // Of 32 bytes, the same field of each.
        let fields =
            |start, shift: usize, mask: u8| self.run::<32>(start).map(|byte| byte >> shift & mask);
        let joined = |low: [u8; 32], high: [u8; 32]| array::from_fn(|at| low[at] | high[at] << 4);
        let groups = 0..SUPER_BLOCK / 32;
        match self.format {
            Quantization::Q8_0 => take(self.run(2)),
            Quantization::Q5_0 => {
                let high = u32::from_le_bytes(*self.run(2));
                take(&joined(nibbles(6), array::from_fn(|at| u8::from(high & 1 << at != 0))));
            }
            Quantization::Q4_K => {
                groups.for_each(|at| take(&fields(16 + at / 2 * 32, at % 2 * 4, 15)))
            }
            Quantization::Q5_K => groups.for_each(|at| {
                take(&joined(fields(48 + at / 2 * 32, at % 2 * 4, 15), fields(16, at, 1)))
            }),
            Quantization::Q6_K => groups.for_each(|at| {
                let low = fields(at / 4 * 64 + at % 2 * 32, at / 2 % 2 * 4, 15);
                take(&joined(low, fields(128 + at / 4 * 32, at % 4 * 2, 3)))
            }),
            _ => take(&nibbles(2)),
        }
    }

    fn scale_bytes(self) -> usize {
        if self.format.encoding().scales == Scales::Half { 2 } else { 16 }
    }

    fn scales(self) -> [u8; 16] {
        match self.format.encoding().scales {
            Scales::Signed => *self.run(192),
            // Four scales and four minimums have the low six bits of a byte each. The others have
            // half of a further byte, and those bytes' top two bits.
            Scales::WithMinimum => array::from_fn(|at| {
                let (bytes, group, which) = (self.run::<12>(4), at / 2, at % 2);
                let own = bytes[group % 4 + 4 * which];
                if group < 4 {
                    own & 63
                } else {
                    bytes[4 + group] >> (4 * which) & 15 | own >> 6 << 4
                }
            }),
            Scales::Half | Scales::Row => *self.run(0),
        }
    }

    fn factors(self) -> &'a [u8] {
        match self.format.encoding().scales {
            Scales::Signed => self.run::<2>(208),
            Scales::WithMinimum => self.run::<4>(0),
            Scales::Half | Scales::Row => &[],
        }
    }

    fn values(self, out: &mut Vec<u8>) {
        let (encoding, scales, factors) = (self.format.encoding(), self.scales(), self.factors());
        let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
        let mut sixteens = 0;
        self.codes(|group| {
            for codes in group.as_chunks::<16>().0 {
                let (scale, minimum) = match encoding.scales {
                    Scales::Signed => (half(factors) * f32::from(scales[sixteens] as i8), 0.0),
                    Scales::WithMinimum => (
                        half(factors) * f32::from(scales[sixteens & !1]),
                        half(&factors[2..]) * f32::from(scales[sixteens | 1]),
                    ),
                    Scales::Half | Scales::Row => (half(&scales), 0.0),
                };
                let step = |code: u8| f32::from(code.wrapping_sub(encoding.offset) as i8);
                out.extend(
                    codes.map(|code| (step(code) * scale - minimum).to_le_bytes()).as_flattened(),
                );
                sixteens += 1;
            }
        });
    }
}
