//! Softmax and the norms. Each gradient is written as row sums that one pass can share.

use crate::record::{Outcome, mistake, with};
use crate::{DType, Expr, ReduceOp, Tensor};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along `axis`.
    pub fn softmax(self, axis: i64) -> Tensor {
        self.in_f32("softmax", |x| {
            let weights = x.below_peak(axis)?.exp();
            let y = weights * weights.sum_keepdim(axis).reciprocal();
            let ruled = y.with_rule(&[x], move |gradient| {
                vec![y * (gradient - (gradient * y).sum_keepdim(axis))]
            })?;
            if x.sizes()?[x.axis(axis)? + 1..].is_empty() {
                with(|recorder| recorder.softmaxes.push(recorder.rules.len() - 1));
            }
            Ok(ruled)
        })
    }

    /// The logarithm of [`softmax`](Self::softmax).
    pub fn log_softmax(self, axis: i64) -> Tensor {
        self.in_f32("log_softmax", |x| {
            let shifted = x.below_peak(axis)?;
            let y = shifted - shifted.exp().sum_keepdim(axis).log();
            y.with_rule(&[x], move |gradient| vec![gradient - y.exp() * gradient.sum_keepdim(axis)])
        })
    }

    /// Gives the last axis zero mean and unit variance, then scales and shifts it.
    pub fn layer_norm(self, weight: Option<Tensor>, bias: Option<Tensor>, eps: f64) -> Tensor {
        self.in_f32("layer_norm", |x| {
            let (mean, squares) = x.moments(&[x.axis(-1)?])?;
            // A variance that overflows gives NaN, as in PyTorch, and not a row of zeros.
            let scale = (squares / x.size(-1) + eps).rsqrt() + squares * 0.0;
            let y = (x - mean) * scale;
            let rule = move |g: Tensor| {
                vec![(g - g.mean_keepdim(-1) - y * (g * y).mean_keepdim(-1)) * scale]
            };
            y.with_rule(&[x], rule)?.affine(weight, bias)
        })
    }

    /// Divides the last axis by its root mean square, then scales it.
    pub fn rms_norm(self, weight: Option<Tensor>, eps: f64) -> Tensor {
        self.in_f32("rms_norm", |x| {
            let scale = (x.square().mean_keepdim(-1) + eps).rsqrt();
            let y = x * scale;
            y.with_rule(&[x], move |g| vec![(g - y * (g * y).mean_keepdim(-1)) * scale])?
                .affine(weight, None)
        })
    }

    /// [`layer_norm`](Self::layer_norm) over each of `groups` sets of the channels of
    /// `[batch, channels, ..]`, with a weight and a bias for each channel.
    pub fn group_norm(
        self,
        groups: usize,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        eps: f64,
    ) -> Tensor {
        self.in_f32("group_norm", |x| {
            let grouped = x.unflatten(1, (groups, -1));
            let (shape, parts) = (x.sizes()?, grouped.sizes()?);
            let (by_channel, by_group) =
                ([&parts[..3], &[Expr::ONE]].concat(), [parts[0], parts[1], Expr::ONE, Expr::ONE]);
            let grouped = grouped.reshaped(&[&parts[..3], &[Expr::product(&parts[3..])]].concat());
            // Only the sums for each channel touch every element, going forward and going back.
            let mean = |x: Tensor| x.sum_keepdim(3).sum_keepdim(2) / (x.size(2) * x.size(3));
            // bf16 has too few digits for a variance in f32 to cancel any that matter.
            let centred = if self.dtype() == DType::BF16 {
                grouped
            } else {
                grouped - mean(grouped).detach()
            };
            let (offset, square) = (mean(centred).reshaped(&by_group), mean(centred.square()));
            let variance = square - offset.square();
            // A variance that overflows gives NaN, as in PyTorch.
            let scale = (variance.masked_fill(variance.lt(0), 0.0) + eps).rsqrt() + variance * 0.0;
            let each = |name, values: Option<Tensor>, otherwise: f64| {
                let own = values.map(|values| x.per_channel(name, values)).transpose()?;
                Ok(own.map_or(Tensor::full((), otherwise), |own| own.reshaped(&by_channel[1..])))
            };
            let scale = (scale * each("weight", weight, 1.0)?).broadcast(&by_channel);
            Ok((centred * scale + (each("bias", bias, 0.0)? - offset * scale)).reshaped(&shape))
        })
    }

    /// Normalises each channel of `[batch, channels, ..]` by a given mean and variance, then
    /// scales and shifts it. `nn::BatchNorm` measures those.
    pub fn batch_norm(
        self,
        mean: Tensor,
        variance: Tensor,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        eps: f64,
    ) -> Tensor {
        self.in_f32("batch_norm", |x| {
            let scale = (x.per_channel("variance", variance)? + eps).rsqrt();
            let scale =
                weight.map_or(Ok(scale), |weight| Ok(scale * x.per_channel("weight", weight)?))?;
            let mean = x.per_channel("mean", mean)?;
            if self.dtype() != DType::BF16 {
                return ((x - mean) * scale).channel_affine(None, bias);
            }
            // With so few digits nothing that matters cancels, and the gradient takes one sum fewer.
            let bias = bias.map(|bias| x.per_channel("bias", bias)).transpose()?;
            Ok(x * scale + bias.map_or(-mean * scale, |bias| bias - mean * scale))
        })
    }

    /// Divides by the Euclidean norm along `axis`, or by 1e-12 if that is larger.
    pub fn normalize(self, axis: i64) -> Tensor {
        self.in_f32("normalize", |x| Ok(x / x.norm_keepdim(axis).clamp_min(1e-12)))
    }

    /// The cosine of the angle between the vectors along `axis`.
    pub fn cosine_similarity(self, other: Tensor, axis: i64) -> Tensor {
        let unit = |x: Tensor| x / x.norm_keepdim(axis).clamp_min(1e-8);
        self.in_f32("cosine_similarity", |x| {
            Ok((unit(x) * unit(other.to_dtype(DType::F32))).sum(axis))
        })
    }

    /// `values` in f32, shaped to broadcast along the channels of this `[batch, channels, ..]`.
    pub(super) fn per_channel(self, name: &str, values: Tensor) -> Outcome {
        let (shape, own) = (self.sizes()?, values.sizes()?);
        if shape.get(1..2) != Some(&own) {
            return Err(mistake(format!("the {name} is {own:?}, for a tensor of {shape:?}"))
                .help(format!("the {name} needs a value for each channel, which is axis 1")));
        }
        values.to_dtype(DType::F32).along(1, shape.len())
    }

    pub(super) fn channel_affine(self, weight: Option<Tensor>, bias: Option<Tensor>) -> Outcome {
        let weight = weight.map(|weight| self.per_channel("weight", weight)).transpose()?;
        let bias = bias.map(|bias| self.per_channel("bias", bias)).transpose()?;
        let scaled = weight.map_or(self, |weight| self * weight);
        Ok(bias.map_or(scaled, |bias| scaled + bias))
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
