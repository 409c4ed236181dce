//! The four norms.

#[tensorweld::model]
pub mod norm {
    use tensorweld::prelude::*;

    /// Gives the last axis zero mean and unit variance, then scales and shifts it.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct LayerNorm {
        /// The scale, `[width]`.
        pub weight: Param,
        /// The shift, `[width]`.
        pub bias: Option<Param>,
        /// Added to the variance.
        pub eps: f64,
    }

    impl LayerNorm {
        /// A norm with a scale of one, a shift of zero and an `eps` of 1e-5.
        pub fn new(width: usize) -> Self {
            let plain = Self::without_bias(width);
            Self { bias: Some(Param::new(Tensor::zeros(width))), ..plain }
        }

        /// Like [`new`](Self::new), with no shift.
        pub fn without_bias(width: usize) -> Self {
            Self { weight: Param::new(Tensor::ones(width)), bias: None, eps: 1e-5 }
        }

        /// Sets what is added to the variance.
        pub fn eps(self, eps: f64) -> Self {
            Self { eps, ..self }
        }

        /// Normalises `[.., width]`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            x.layer_norm(Some(self.weight.get()), self.bias.map(Param::get), self.eps)
        }
    }

    /// Divides the last axis by its root mean square, then scales it.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct RmsNorm {
        /// The scale, `[width]`.
        pub weight: Param,
        /// Added to the mean square.
        pub eps: f64,
    }

    impl RmsNorm {
        /// A norm with a scale of one, and f32's machine epsilon as `eps`.
        pub fn new(width: usize) -> Self {
            Self { weight: Param::new(Tensor::ones(width)), eps: 2_f64.powi(-23) }
        }

        /// Sets what is added to the mean square.
        pub fn eps(self, eps: f64) -> Self {
            Self { eps, ..self }
        }

        /// Normalises `[.., width]`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            x.rms_norm(Some(self.weight.get()), self.eps)
        }
    }

    /// A [`LayerNorm`] over each of some groups of channels.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct GroupNorm {
        /// The scale, `[channels]`.
        pub weight: Param,
        /// The shift, `[channels]`.
        pub bias: Param,
        /// How many groups there are.
        pub groups: usize,
        /// Added to the variance.
        pub eps: f64,
    }

    impl GroupNorm {
        /// A norm with a scale of one, a shift of zero and an `eps` of 1e-5.
        pub fn new(groups: usize, channels: usize) -> Self {
            let (weight, bias) = (Tensor::ones(channels), Tensor::zeros(channels));
            Self { weight: Param::new(weight), bias: Param::new(bias), groups, eps: 1e-5 }
        }

        /// Normalises `[batch, channels, ..]`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            x.group_norm(self.groups, Some(self.weight.get()), Some(self.bias.get()), self.eps)
        }
    }

    /// Normalises each channel: by the batch's statistics in a `#[train]` entry point, and by
    /// their running averages elsewhere.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct BatchNorm {
        /// The scale, `[channels]`.
        pub weight: Param,
        /// The shift, `[channels]`.
        pub bias: Param,
        /// The average of the batches' means.
        pub running_mean: Buffer,
        /// The average of the batches' unbiased variances.
        pub running_var: Buffer,
        /// How many batches those have seen, an i64.
        pub num_batches_tracked: Buffer,
        /// The share of each new batch in the averages.
        pub momentum: f64,
        /// Added to the variance.
        pub eps: f64,
    }

    impl BatchNorm {
        /// A norm with a momentum of 0.1 and an `eps` of 1e-5.
        pub fn new(channels: usize) -> Self {
            Self {
                weight: Param::new(Tensor::ones(channels)),
                bias: Param::new(Tensor::zeros(channels)),
                running_mean: Buffer::new(Tensor::zeros(channels)),
                running_var: Buffer::new(Tensor::ones(channels)),
                num_batches_tracked: Buffer::new(Tensor::full((), 0)),
                momentum: 0.1,
                eps: 1e-5,
            }
        }

        /// Normalises `[batch, channels, ..]`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let (mean, variance) = match is_training() {
                true => self.measure(x),
                false => (self.running_mean.get(), self.running_var.get()),
            };
            x.batch_norm(mean, variance, Some(self.weight.get()), Some(self.bias.get()), self.eps)
        }

        fn measure(&self, x: Tensor) -> (Tensor, Tensor) {
            let samples = x.to_dtype(DType::F32).movedim(1, -1).flatten(0, -2);
            // bf16 has too few digits for a variance in f32 to cancel any that matter, so one pass will do.
            let rough =
                if x.dtype() == DType::BF16 { Tensor::zeros(()) } else { samples.mean(0).detach() };
            let (offset, square) = ((samples - rough).mean(0), (samples - rough).square().mean(0));
            let (mean, variance) = (rough + offset, square - offset.square());
            let variance = variance.masked_fill(variance.lt(0), 0.0);
            let count = Tensor::full((), samples.size(0));
            // One sample has no variance to learn from.
            let (is_sound, unbiased) = (count.gt(1), variance * (count / (count - 1)));
            for (average, new) in [(self.running_mean, mean), (self.running_var, unbiased)] {
                let old = average.get();
                average.set(is_sound.where_cond(old.lerp(new, self.momentum), old));
            }
            self.num_batches_tracked.set(self.num_batches_tracked.get() + 1);
            (mean, variance)
        }
    }
}
