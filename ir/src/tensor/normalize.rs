//! Softmax and the norms. Each gradient is written as row sums that one pass can share.

use crate::record::{Outcome, mistake};
use crate::{ReduceOp, Tensor};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along `axis`.
    pub fn softmax(self, axis: i64) -> Tensor {
        self.in_f32("softmax", |x| {
            let weights = x.below_peak(axis)?.exp();
            let y = weights * weights.sum_keepdim(axis).reciprocal();
            y.with_gradient(&[x], move |gradient| {
                vec![y * (gradient - (gradient * y).sum_keepdim(axis))]
            })
        })
    }

    /// The logarithm of [`softmax`](Self::softmax).
    pub fn log_softmax(self, axis: i64) -> Tensor {
        self.in_f32("log_softmax", |x| {
            let shifted = x.below_peak(axis)?;
            let y = shifted - shifted.exp().sum_keepdim(axis).log();
            y.with_gradient(&[x], move |gradient| {
                vec![gradient - y.exp() * gradient.sum_keepdim(axis)]
            })
        })
    }

    /// Gives the last axis zero mean and unit variance, then scales and shifts it.
    pub fn layer_norm(self, weight: Option<Tensor>, bias: Option<Tensor>, eps: f64) -> Tensor {
        self.in_f32("layer_norm", |x| {
            let centred = x - x.mean_keepdim(-1);
            let scale = (centred.square().mean_keepdim(-1) + eps).rsqrt();
            let y = centred * scale;
            let rule = move |g: Tensor| {
                vec![(g - g.mean_keepdim(-1) - y * (g * y).mean_keepdim(-1)) * scale]
            };
            y.with_gradient(&[x], rule)?.affine(weight, bias)
        })
    }

    /// Divides the last axis by its root mean square, then scales it.
    pub fn rms_norm(self, weight: Option<Tensor>, eps: f64) -> Tensor {
        self.in_f32("rms_norm", |x| {
            let scale = (x.square().mean_keepdim(-1) + eps).rsqrt();
            let y = x * scale;
            y.with_gradient(&[x], move |g| vec![(g - y * (g * y).mean_keepdim(-1)) * scale])?
                .affine(weight, None)
        })
    }

    /// The tensor less its maximum along `axis`, which has no bearing on a softmax's gradient.
    fn below_peak(self, axis: i64) -> Outcome {
        Ok(self - self.reduced(ReduceOp::Max, &[self.axis(axis)?])?.detach())
    }

    fn affine(self, weight: Option<Tensor>, bias: Option<Tensor>) -> Outcome {
        let shape = self.sizes()?;
        for (name, factor) in [("weight", weight), ("bias", bias)] {
            let Some(own) = factor.map(Tensor::sizes).transpose()? else { continue };
            if own.len() != 1 || own.last() != shape.last() {
                return Err(mistake(format!("the input is {shape:?} but the {name} is {own:?}"))
                    .help(format!("the {name} must have the size of the input's last axis")));
            }
        }
        let scaled = weight.map_or(self, |weight| self * weight);
        Ok(bias.map_or(scaled, |bias| scaled + bias))
    }
}
