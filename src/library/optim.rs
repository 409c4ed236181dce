/// Optimizers, with PyTorch's defaults.
///
/// An optimizer is state that `#[init]` returns after the weights. Its `step` ignores gradients of
/// parameters that are not its own, so several can share one backward pass. To clip gradients,
/// call [`Grads::clip_norm`](crate::prelude::Grads::clip_norm) first.
#[tensorweld::model]
pub mod optim {
    use tensorweld::prelude::*;

    /// Adam with decoupled weight decay.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct AdamW {
        /// What is kept for each parameter.
        pub moments: Vec<Moments>,
        /// How many steps have been taken, an i64.
        pub steps: Buffer,
        /// How slowly the mean and the mean square forget.
        pub betas: (f64, f64),
        /// Added to the root mean square.
        pub eps: f64,
        /// Each step shrinks the parameters by this times the learning rate.
        pub weight_decay: f64,
    }

    /// Running averages of one parameter's gradient, in f32.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Moments {
        /// The parameter.
        pub param: Param,
        /// The average of its gradient.
        pub mean: Buffer,
        /// The average of its gradient's square.
        pub square: Buffer,
    }

    impl AdamW {
        /// An optimizer with betas of (0.9, 0.999), an `eps` of 1e-8 and a weight decay of 0.01.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            let moments = |param| Moments { param, mean: zeros(param), square: zeros(param) };
            Self {
                moments: params.into_iter().map(moments).collect(),
                steps: Buffer::new(Tensor::full((), 0)),
                betas: (0.9, 0.999),
                eps: 1e-8,
                weight_decay: 0.01,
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

        /// Sets the weight decay.
        pub fn weight_decay(self, weight_decay: f64) -> Self {
            assert!(weight_decay >= 0.0, "weight decay {weight_decay} is negative");
            Self { weight_decay, ..self }
        }

        /// Updates the parameters. The learning rate is a number or a scalar tensor.
        pub fn step(&self, grads: Grads, lr: impl Into<Operand>) {
            let (beta1, beta2) = self.betas;
            self.steps.set(self.steps.get() + 1);
            let steps = self.steps.get().to_dtype(DType::F32);
            let lr = Tensor::full((), lr);
            let decay = 1.0 - lr * self.weight_decay;
            let step_size = lr / bias_correction(beta1, steps);
            let unbias = bias_correction(beta2, steps).rsqrt();

            for Moments { param, mean, square } in &self.moments {
                let Some(gradient) = grads.get(*param) else { continue };
                let gradient = gradient.to_dtype(DType::F32);
                mean.set(mean.get() * beta1 + gradient * (1.0 - beta1));
                square.set(square.get() * beta2 + gradient.square() * (1.0 - beta2));
                let direction = mean.get() / (square.get().sqrt() * unbias + self.eps);
                param.set(param.get().to_dtype(DType::F32) * decay - direction * step_size);
            }
        }
    }

    /// `1 - beta^steps`. Subtracting in f32 would lose most of its digits in the first steps.
    fn bias_correction(beta: f64, steps: Tensor) -> Tensor {
        let half = (steps * (-0.5 * beta.ln())).tanh();
        2.0 * half / (1.0 + half)
    }

    fn zeros(param: Param) -> Buffer {
        Buffer::new(Tensor::zeros(param.shape()))
    }

    /// Stochastic gradient descent, with optional momentum.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Sgd {
        /// Each parameter, and with momentum its velocity in f32.
        pub velocities: Vec<(Param, Option<Buffer>)>,
        /// How much of the velocity each step keeps.
        pub momentum: f64,
        /// Whether a step looks ahead along the velocity.
        pub nesterov: bool,
        /// This times a parameter is added to its gradient.
        pub weight_decay: f64,
    }

    impl Sgd {
        /// An optimizer with no momentum and no weight decay.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            let velocities = params.into_iter().map(|param| (param, None)).collect();
            Self { velocities, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
        }

        /// Sets how much of the velocity each step keeps.
        pub fn momentum(mut self, momentum: f64) -> Self {
            assert!(momentum >= 0.0, "momentum {momentum} is negative");
            for (param, velocity) in &mut self.velocities {
                *velocity = (momentum > 0.0).then(|| zeros(*param));
            }
            Self { momentum, ..self }
        }

        /// Sets the momentum, and makes it Nesterov's.
        pub fn nesterov(self, momentum: f64) -> Self {
            Self { nesterov: true, ..self.momentum(momentum) }
        }

        /// Sets the weight decay.
        pub fn weight_decay(self, weight_decay: f64) -> Self {
            assert!(weight_decay >= 0.0, "weight decay {weight_decay} is negative");
            Self { weight_decay, ..self }
        }

        /// Updates the parameters. The learning rate is a number or a scalar tensor.
        pub fn step(&self, grads: Grads, lr: impl Into<Operand>) {
            let lr = Tensor::full((), lr);
            for &(param, velocity) in &self.velocities {
                let Some(gradient) = grads.get(param) else { continue };
                let value = param.get().to_dtype(DType::F32);
                let mut direction = gradient.to_dtype(DType::F32);
                if self.weight_decay > 0.0 {
                    direction += value * self.weight_decay;
                }
                if let Some(velocity) = velocity {
                    velocity.set(velocity.get() * self.momentum + direction);
                    direction = match self.nesterov {
                        true => direction + velocity.get() * self.momentum,
                        false => velocity.get(),
                    };
                }
                param.set(value - direction * lr);
            }
        }
    }
}
