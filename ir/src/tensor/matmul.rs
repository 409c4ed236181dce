//! Matrix products.

use super::attention::as_attention;
use super::broadcast_shapes;
use crate::graph::Op;
use crate::record::{Outcome, attempt, emit, mistake, with};
use crate::{DType, Expr, Precision, Tensor};

impl Tensor {
    /// The matrix product over the last two axes, broadcast over the others. An operand with one
    /// axis is a vector.
    ///
    /// Attention that is written out, as in `f(q.matmul(k.t())).softmax(-1).matmul(v)`, is fused if
    /// `f` works element by element.
    pub fn matmul(self, other: Tensor) -> Tensor {
        attempt("matmul", || {
            let fits = |own: &Tensor| self.rank() > 1 && own.size(-1) == self.size(-1);
            if let Some(weights) = other.transposed_weights().filter(fits) {
                return Ok(weights.matmul(self.t()).t());
            }
            let dtype = product_dtype(&[self, other])?;
            let product = self.to_dtype(dtype).product_with(other.to_dtype(dtype))?;
            as_attention(product.to_dtype(dtype))
        })
    }

    /// `x × weightᵀ + bias`, with the weight `[outputs, inputs]` and the bias `[outputs]`.
    pub fn linear(self, weight: Tensor, bias: Option<Tensor>) -> Tensor {
        attempt("linear", || {
            let (shape, weight_shape) = (self.sizes()?, weight.sizes()?);
            if weight_shape.len() != 2 || shape.last() != weight_shape.last() {
                return Err(mistake(format!("the input is {shape:?} but the weight is {weight_shape:?}"))
                    .help("a weight is [outputs, inputs], and the input's last axis must be `inputs` long"));
            }
            if let Some(bias_shape) = bias.map(Tensor::sizes).transpose()?
                && bias_shape != weight_shape[..1]
            {
                return Err(mistake(format!(
                    "the weight is {weight_shape:?} but the bias is {bias_shape:?}"
                )));
            }
            let dtype = product_dtype(&[self, weight])?;
            let product = self.to_dtype(dtype).product_with(weight.to_dtype(dtype).t())?;
            Ok(bias.map_or(product, |bias| product + bias).to_dtype(dtype))
        })
    }

    /// The f32 product of operands of one type.
    pub(crate) fn product_with(self, other: Tensor) -> Outcome {
        self.product_in(other, allows_tf32(self.dtype()))
    }

    /// The same, whatever the model's precision.
    pub(crate) fn product_in(self, other: Tensor, tf32: bool) -> Outcome {
        let (left, right) = (self.sizes()?, other.sizes()?);
        let mismatch =
            || mistake(format!("the shapes {left:?} and {right:?} cannot be multiplied"));
        let (Some(&k), false) = (left.last(), right.is_empty()) else {
            return Err(mismatch().help("use `*` for a tensor with no axes"));
        };
        let inner = right[right.len().saturating_sub(2)];
        if k != inner {
            let help = format!(
                "the left's last axis ({k}) must equal the right's second to last ({inner})"
            );
            return Err(mismatch().help(help));
        }
        if right.len() == 1 {
            return Ok(self.product_in(other.unsqueeze(1), tf32)?.squeeze(-1));
        }
        if left.len() == 1 {
            return Ok(self.unsqueeze(0).product_in(other, tf32)?.squeeze(-2));
        }
        let (m, n) = (left[left.len() - 2], right[right.len() - 1]);
        let batch = broadcast_shapes(&left[..left.len() - 2], &right[..right.len() - 2])
            .map_err(|_| mismatch().help("the axes before the last two must broadcast"))?;
        let count = Expr::product(&batch);
        let (a, b) = if Expr::product(&right[..right.len() - 2]) == Expr::ONE {
            (self.reshaped(&[Expr::ONE, count * m, k]), other.reshaped(&[Expr::ONE, k, n]))
        } else {
            let batched = |x: Tensor, rows, cols| {
                x.broadcast(&[&batch[..], &[rows, cols]].concat()).reshaped(&[count, rows, cols])
            };
            (batched(self, m, k), batched(other, k, n))
        };
        Ok(a.batched_product(b, tf32)?.reshaped(&[&batch[..], &[m, n]].concat()))
    }

    pub(crate) fn batched_product(self, other: Tensor, tf32: bool) -> Outcome {
        let (left, right) = (self.sizes()?, other.sizes()?);
        Ok(emit(
            Op::Matmul { tf32, splits: 1 },
            &[self, other],
            DType::F32,
            &[left[0], left[1], right[2]],
        ))
    }
}

/// The type in which a product of these operands is taken and returned.
pub(super) fn product_dtype(operands: &[Tensor]) -> Outcome<DType> {
    let mut common = DType::Bool;
    for operand in operands {
        match operand.layout()?.0 {
            dtype if dtype.is_float() => common = common.promote(dtype),
            dtype => {
                return Err(
                    mistake(format!("needs floats, not {dtype}")).help("convert with `to_dtype`")
                );
            }
        }
    }
    let mixed = with(|recorder| recorder.precision == Precision::Bf16 && !recorder.initialising);
    Ok(if mixed && common == DType::F32 { DType::BF16 } else { common })
}

pub(super) fn allows_tf32(dtype: DType) -> bool {
    dtype == DType::F32 && with(|recorder| recorder.precision == Precision::Tf32)
}
