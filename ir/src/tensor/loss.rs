//! Losses. They are computed, and returned, in f32.

use crate::record::{Outcome, attempt, check_range, mistake};
use crate::{DType, Expr, ReduceOp, Tensor};

/// The label that marks an item to be left out, as in PyTorch.
const IGNORED: i64 = -100;

impl Tensor {
    /// The mean cross-entropy of logits `[items, classes]` against integer labels `[items]`.
    /// Items labelled -100 are left out. As in PyTorch, further axes come after the classes.
    pub fn cross_entropy(self, labels: Tensor) -> Tensor {
        attempt("cross_entropy", || {
            let counted = labels.as_indices("labels")?.ne(IGNORED).to_dtype(DType::F32).sum_all();
            Ok(self.cross_entropy_per_item(labels).sum_all() / counted)
        })
    }

    /// [`cross_entropy`](Self::cross_entropy) for each item, and zero for those left out.
    pub fn cross_entropy_per_item(self, labels: Tensor) -> Tensor {
        attempt("cross_entropy_per_item", || {
            let (shape, label_shape) = (self.sizes()?, labels.sizes()?);
            let class_axis = shape.len().min(2).saturating_sub(1);
            let mut order: Vec<usize> =
                (0..shape.len()).filter(|&axis| axis != class_axis).collect();
            if shape.is_empty()
                || !order.iter().map(|&axis| shape[axis]).eq(label_shape.iter().copied())
            {
                let help = if shape.len() > 2 {
                    "the classes are axis 1; for sequences, `flatten(0, 1)` both tensors"
                } else {
                    "logits are [items, classes] and labels are [items]"
                };
                return Err(mistake(format!(
                    "the logits are {shape:?} but the labels are {label_shape:?}"
                ))
                .help(help));
            }
            order.push(class_axis);
            let (items, classes) = (Expr::product(&label_shape), shape[class_axis]);
            let logits = self.to_dtype(DType::F32).permuted(&order).reshaped(&[items, classes]);
            let labels = labels.as_indices("labels")?.reshaped(&[items, Expr::ONE]);
            let ignored = labels.eq(IGNORED);
            check_range(labels.masked_fill(ignored, 0), classes, "label")?;

            let peak = logits.reduced(ReduceOp::Max, &[1])?.detach();
            let weights = (logits - peak).exp();
            let total = weights.sum_keepdim(1);
            let chosen = logits.unsqueeze(2).gathered(labels)?.squeeze(2);
            let loss = ((peak - chosen) + total.log()).masked_fill(ignored, 0.0);
            let rule = move |gradient: Tensor| {
                let gradient = gradient.masked_fill(ignored, 0.0);
                vec![
                    weights * (gradient / total)
                        - Tensor::arange(classes).eq(labels).where_cond(gradient, 0.0),
                ]
            };
            Ok(loss.with_gradient(&[logits], rule)?.reshaped(&label_shape))
        })
    }

    /// The mean squared difference from a target of the same shape.
    pub fn mse_loss(self, target: Tensor) -> Tensor {
        attempt("mse_loss", || Ok(self.error_from(target)?.square().mean_all()))
    }

    /// The mean absolute difference from a target of the same shape.
    pub fn l1_loss(self, target: Tensor) -> Tensor {
        attempt("l1_loss", || Ok(self.error_from(target)?.abs().mean_all()))
    }

    fn error_from(self, target: Tensor) -> Outcome {
        let (own, wanted) = (self.sizes()?, target.sizes()?);
        if own != wanted {
            return Err(mistake(format!("the prediction is {own:?} but the target is {wanted:?}"))
                .help("a loss does not broadcast; `reshape` or `expand` one of them"));
        }
        Ok(self.to_dtype(DType::F32) - target.to_dtype(DType::F32))
    }
}
