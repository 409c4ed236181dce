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
            let label_shape = labels.sizes()?;
            let (logits, labels) = self.items_and_labels(labels)?;
            let (classes, labels) = (logits.size(1), labels.unsqueeze(1));
            let ignored = labels.eq(IGNORED);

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
            Ok(loss.with_rule(&[logits], rule)?.reshaped(&label_shape))
        })
    }

    /// [`cross_entropy`](Self::cross_entropy) with a weight for each class, and with the share
    /// `smoothing` of each label spread evenly over all classes.
    pub fn cross_entropy_with(
        self,
        labels: Tensor,
        weight: Option<Tensor>,
        smoothing: f64,
    ) -> Tensor {
        attempt("cross_entropy_with", || {
            if !(0.0..=1.0).contains(&smoothing) {
                return Err(mistake(format!("the smoothing {smoothing} is not between 0 and 1")));
            }
            let (logits, labels) = self.items_and_labels(labels)?;
            let classes = logits.size(1);
            let weight = logits.per_channel("weight", weight.unwrap_or(Tensor::ones(classes)))?;
            let ignored = labels.eq(IGNORED);
            let own = weight.taken(0, labels)?.masked_fill(ignored, 0.0);
            let mut losses = logits.cross_entropy_per_item(labels) * own * (1.0 - smoothing);
            if smoothing > 0.0 {
                let spread = (logits.log_softmax(1) * weight).sum(1).masked_fill(ignored, 0.0);
                losses -= spread * smoothing / classes;
            }
            Ok(losses.sum_all() / own.sum_all())
        })
    }

    /// The mean of minus the log-probabilities `[items, classes]` that `labels` choose, with the
    /// conventions of [`cross_entropy`](Self::cross_entropy).
    pub fn nll_loss(self, labels: Tensor) -> Tensor {
        attempt("nll_loss", || {
            let (scores, labels) = self.items_and_labels(labels)?;
            let chosen = scores.picked(1, labels.unsqueeze(1))?.squeeze(1);
            let counted = labels.ne(IGNORED);
            Ok(-counted.where_cond(chosen, 0.0).sum_all() / counted.sum_all())
        })
    }

    /// The mean cross-entropy of logits against probabilities of the same shape.
    pub fn binary_cross_entropy_with_logits(self, target: Tensor) -> Tensor {
        attempt("binary_cross_entropy_with_logits", || {
            Ok(self.binary_cross_entropy_with_logits_per_item(target).mean_all())
        })
    }

    /// [`binary_cross_entropy_with_logits`](Self::binary_cross_entropy_with_logits) for each element.
    pub fn binary_cross_entropy_with_logits_per_item(self, target: Tensor) -> Tensor {
        attempt("binary_cross_entropy_with_logits_per_item", || {
            let (x, target) = self.paired_with(target)?;
            Ok(target * (-x).softplus() + (1.0 - target) * x.softplus())
        })
    }

    /// The Kullback-Leibler divergence of these log-probabilities from the probabilities `target`,
    /// summed and divided by the size of the first axis: PyTorch's `batchmean`.
    pub fn kl_div(self, target: Tensor) -> Tensor {
        attempt("kl_div", || {
            let (x, target) = self.paired_with(target)?;
            let logs = target.masked_fill(target.eq(0), 1).log();
            Ok((target * (logs - x)).sum_all() / self.size(0))
        })
    }

    /// The mean of half the squared difference, growing only linearly beyond `delta`.
    pub fn huber_loss(self, target: Tensor, delta: f64) -> Tensor {
        attempt("huber_loss", || {
            let error = self.error_from(target)?;
            let (is_far, far) = (error.abs().ge(delta), (error.abs() - 0.5 * delta) * delta);
            let near = error.masked_fill(is_far, 0).square() * 0.5;
            Ok(is_far.where_cond(far, near).mean_all())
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

    /// f32 `[items, classes]`, and checked i64 `[items]`.
    fn items_and_labels(self, labels: Tensor) -> Outcome<(Tensor, Tensor)> {
        let (shape, label_shape) = (self.sizes()?, labels.sizes()?);
        let class_axis = shape.len().min(2).saturating_sub(1);
        let mut order: Vec<usize> = (0..shape.len()).filter(|&axis| axis != class_axis).collect();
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
        let labels = labels.as_indices("labels")?.reshaped(&[items]);
        check_range(labels.masked_fill(labels.eq(IGNORED), 0), classes, "label")?;
        Ok((logits, labels))
    }

    fn error_from(self, target: Tensor) -> Outcome {
        self.paired_with(target).map(|(prediction, target)| prediction - target)
    }

    fn paired_with(self, target: Tensor) -> Outcome<(Tensor, Tensor)> {
        let (own, wanted) = (self.sizes()?, target.sizes()?);
        if own != wanted {
            return Err(mistake(format!("the prediction is {own:?} but the target is {wanted:?}"))
                .help("a loss does not broadcast; `reshape` or `expand` one of them"));
        }
        Ok((self.to_dtype(DType::F32), target.to_dtype(DType::F32)))
    }
}
