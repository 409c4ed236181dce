//! Adam and AdamW.

#[tensorweld::model]
pub mod adam {
    use tensorweld::prelude::*;

    use crate::library::optim::groups::groups::{Groups, zeros};

    /// Adam with decoupled weight decay.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct AdamW {
        /// The parameters and their moments.
        pub groups: Groups<Moments>,
        /// How many steps have been taken, an i64. As in PyTorch, the bias correction of a
        /// parameter counts only those in which it had a gradient.
        pub steps: Buffer,
        /// How slowly the mean and the mean square forget.
        pub betas: (f64, f64),
        /// Added to the root mean square.
        pub eps: f64,
    }

    /// Running averages of one parameter's gradient, in f32.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Moments {
        /// The average of its gradient.
        pub mean: Buffer,
        /// The average of its gradient's square.
        pub square: Buffer,
        /// How many of the optimizer's steps had no gradient for it. Counting these, and not the
        /// steps that it took, leaves nothing to write while all parameters step together. It is an
        /// f32, like the rest of a parameter's state, and so exact up to 2²⁴.
        skipped: Buffer,
    }

    fn with_moments(params: impl IntoIterator<Item = Param>) -> Vec<(Param, Moments)> {
        let start = |param| {
            let (mean, square) = (zeros(param), zeros(param));
            (param, Moments { mean, square, skipped: Buffer::optional((), DType::F32) })
        };
        params.into_iter().map(start).collect()
    }

    impl AdamW {
        /// An optimizer with betas of (0.9, 0.999), an `eps` of 1e-8 and a weight decay of 0.01.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            Self {
                groups: Groups::new(with_moments(params), 0.01),
                steps: Buffer::new(Tensor::full((), 0)),
                betas: (0.9, 0.999),
                eps: 1e-8,
            }
        }

        /// Sets how slowly the mean and the mean square forget.
        pub fn betas(self, first: f64, second: f64) -> Self {
            for beta in [first, second] {
                assert!(beta.floor() == 0.0, "beta {beta} is not in [0, 1)");
            }
            Self { betas: (first, second), ..self }
        }

        /// Sets what is added to the root mean square.
        pub fn eps(self, eps: f64) -> Self {
            assert!(eps >= 0.0, "eps {eps} is negative");
            Self { eps, ..self }
        }

        /// Adds a group of parameters, to which the next `weight_decay` and `lr_scale` apply.
        pub fn group(self, params: impl IntoIterator<Item = Param>) -> Self {
            Self { groups: self.groups.and(with_moments(params)), ..self }
        }

        /// Sets the weight decay of the latest group.
        pub fn weight_decay(self, weight_decay: f64) -> Self {
            Self { groups: self.groups.weight_decay(weight_decay), ..self }
        }

        /// Sets what multiplies the learning rate of the latest group.
        pub fn lr_scale(self, lr_scale: f64) -> Self {
            Self { groups: self.groups.lr_scale(lr_scale), ..self }
        }

        /// Updates the parameters. The learning rate is a number or a scalar tensor.
        pub fn step(&self, grads: Grads, lr: impl Into<Operand>) {
            self.advance(&grads, lr, true);
        }

        fn advance(&self, grads: &Grads, lr: impl Into<Operand>, decoupled: bool) {
            let (beta1, beta2) = self.betas;
            self.steps.set(self.steps.get() + 1);
            for (param, Moments { skipped, .. }) in self.groups.0.iter().flat_map(|it| &it.members)
            {
                grads.when(*param, false, || skipped.set(skipped.get() + 1));
            }
            self.groups.descend(
                grads,
                lr,
                decoupled,
                |gradient, Moments { mean, square, skipped }| {
                    let steps = self.steps.get() - skipped.get().to_dtype(DType::I64);
                    let steps = steps.to_dtype(DType::F32);
                    let unbias_mean = bias_correction(beta1, steps).reciprocal();
                    let unbias_root = bias_correction(beta2, steps).rsqrt();
                    mean.set(mean.get() * beta1 + gradient * (1.0 - beta1));
                    square.set(square.get() * beta2 + gradient.square() * (1.0 - beta2));
                    mean.get() * unbias_mean / (square.get().sqrt() * unbias_root + self.eps)
                },
            );
        }
    }

    /// `1 - beta^steps`. Subtracting in f32 would lose most of its digits in the first steps.
    fn bias_correction(beta: f64, steps: Tensor) -> Tensor {
        let half = (steps * (-0.5 * beta.ln())).tanh();
        2.0 * half / (1.0 + half)
    }

    /// Adam, whose weight decay is added to the gradient. It keeps what an [`AdamW`] does.
    #[derive(Clone, Debug)]
    pub struct Adam(pub AdamW);

    impl Adam {
        /// An optimizer with betas of (0.9, 0.999), an `eps` of 1e-8 and no weight decay.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            Self(AdamW::new(params).weight_decay(0.0))
        }

        /// As [`AdamW::betas`].
        pub fn betas(self, first: f64, second: f64) -> Self {
            Self(self.0.betas(first, second))
        }

        /// As [`AdamW::eps`].
        pub fn eps(self, eps: f64) -> Self {
            Self(self.0.eps(eps))
        }

        /// As [`AdamW::group`].
        pub fn group(self, params: impl IntoIterator<Item = Param>) -> Self {
            Self(self.0.group(params))
        }

        /// As [`AdamW::weight_decay`].
        pub fn weight_decay(self, weight_decay: f64) -> Self {
            Self(self.0.weight_decay(weight_decay))
        }

        /// As [`AdamW::lr_scale`].
        pub fn lr_scale(self, lr_scale: f64) -> Self {
            Self(self.0.lr_scale(lr_scale))
        }

        /// Updates the parameters. The learning rate is a number or a scalar tensor.
        pub fn step(&self, grads: Grads, lr: impl Into<Operand>) {
            self.0.advance(&grads, lr, false);
        }
    }
}
