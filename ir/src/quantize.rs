//! Weights that are stored in fewer bits, and are widened by the kernels that read them.

use serde::{Deserialize, Serialize};

use crate::graph::Op;
use crate::record::{Outcome, emit, mistake};
use crate::{DType, Expr, Tensor};

/// How the rows of a quantised matrix are stored. See [`Param::quantize`](crate::Param::quantize).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Quantization {
    /// An i8 for each element, and an f32 scale for each row.
    Int8,
    /// Four bits for each element, and an f16 scale for each 32 of a row.
    Int4,
}

/// How many elements share a scale in [`Quantization::Int4`]. The first half of a group lies in the
/// low halves of its bytes, and the second in the high halves.
pub const INT4_GROUP: usize = 32;

impl Quantization {
    /// The codes and the scales for a matrix, or for a stack of them. The runtime does the same when it loads one.
    pub(crate) fn pack(self, matrix: Tensor) -> Outcome<[Tensor; 2]> {
        let (shape, x) = (matrix.sizes()?, matrix.to_dtype(DType::F32));
        let unit = if self == Quantization::Int4 { INT4_GROUP as i64 } else { 1 };
        let cols = shape.last().copied().unwrap_or(Expr::ZERO);
        if shape.len() < 2 || !cols.is_multiple_of(unit) || cols == Expr::ZERO {
            return Err(mistake(format!(
                "{shape:?} is not a matrix whose rows divide into {unit}s"
            )));
        }
        let steps = |x: Tensor, scales: Tensor| (x / scales).masked_fill(scales.eq(0), 0).round();
        Ok(match self {
            Quantization::Int8 => {
                let scales = x.abs().amax_keepdim(-1) / 127.0;
                [steps(x, scales).to_dtype(DType::I8), scales]
            }
            Quantization::Int4 => {
                // The element of largest magnitude gets the one code, -8, that has no opposite.
                let groups = x.unflatten(-1, (-1, INT4_GROUP));
                let (low, high) = (groups.amin_keepdim(-1), groups.amax_keepdim(-1));
                let scales = (high.gt(-low).where_cond(high, low) / -8.0).to_dtype(DType::F16);
                let halves = (steps(groups, scales).clamp(-8, 7) + 8).chunk(2, -1);
                [
                    (halves[0] + halves[1] * 16).to_dtype(DType::U8).flatten(-2, -1),
                    scales.squeeze(-1),
                ]
            }
        })
    }

    /// The f32 tensor of this shape that the codes and the scales stand for.
    pub(crate) fn unpack(self, codes: Tensor, scales: Tensor, shape: &[Expr]) -> Tensor {
        let (rows, cols) = (Expr::product(&shape[..shape.len() - 1]), shape[shape.len() - 1]);
        let parts = [codes, scales].map(|part| part.flatten(0, -2));
        emit(Op::Decode(self), &parts, DType::F32, &[rows, cols]).reshaped(shape)
    }
}
