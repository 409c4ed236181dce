//! Gradient descent with momentum, plain and orthogonalised.

#[tensorweld::model]
pub mod momentum {
    use tensorweld::prelude::*;

    use crate::library::optim::groups::groups::{Groups, zeros};

    /// Stochastic gradient descent, with optional momentum.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Sgd {
        /// The parameters, and with momentum their velocities in f32.
        pub groups: Groups<Option<Buffer>>,
        /// How much of the velocity each step keeps.
        pub momentum: f64,
        /// Whether a step looks ahead along the velocity.
        pub nesterov: bool,
    }

    fn at_rest(
        params: impl IntoIterator<Item = Param>,
        momentum: f64,
    ) -> Vec<(Param, Option<Buffer>)> {
        params.into_iter().map(|param| (param, (momentum > 0.0).then(|| zeros(param)))).collect()
    }

    impl Sgd {
        /// An optimizer with no momentum and no weight decay.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            Self { groups: Groups::new(at_rest(params, 0.0), 0.0), momentum: 0.0, nesterov: false }
        }

        /// Sets how much of the velocity each step keeps.
        pub fn momentum(mut self, momentum: f64) -> Self {
            assert!(momentum >= 0.0, "the momentum {momentum} is negative");
            for group in &mut self.groups.0 {
                group.members = at_rest(group.members.iter().map(|member| member.0), momentum);
            }
            Self { momentum, ..self }
        }

        /// Sets the momentum, and makes it Nesterov's.
        pub fn nesterov(self, momentum: f64) -> Self {
            Self { nesterov: true, ..self.momentum(momentum) }
        }

        /// Adds a group of parameters, to which the next `weight_decay` and `lr_scale` apply.
        pub fn group(self, params: impl IntoIterator<Item = Param>) -> Self {
            Self { groups: self.groups.and(at_rest(params, self.momentum)), ..self }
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
            self.groups.descend(&grads, lr, false, |gradient, velocity| {
                let Some(velocity) = velocity else { return gradient };
                velocity.set(velocity.get() * self.momentum + gradient);
                if self.nesterov {
                    gradient + velocity.get() * self.momentum
                } else {
                    velocity.get()
                }
            });
        }
    }

    /// Nesterov momentum whose steps are made nearly orthogonal. It is for the weights of hidden
    /// layers; give embeddings, biases and norms to another optimizer.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Muon {
        /// The parameters, and the running average of each one's gradient in f32.
        pub groups: Groups<Buffer>,
        /// How slowly the averages forget.
        pub momentum: f64,
    }

    fn matrices(params: impl IntoIterator<Item = Param>) -> Vec<(Param, Buffer)> {
        let start = |param: Param| {
            let shape = param.shape();
            assert!(
                shape.len() >= 2,
                "Muon is for matrices and filters, not a parameter of {shape:?}"
            );
            (param, zeros(param))
        };
        params.into_iter().map(start).collect()
    }

    impl Muon {
        /// An optimizer with a momentum of 0.95 and a decoupled weight decay of 0.1.
        pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
            Self { groups: Groups::new(matrices(params), 0.1), momentum: 0.95 }
        }

        /// Sets how slowly the averages forget.
        pub fn momentum(self, momentum: f64) -> Self {
            assert!(momentum.floor() == 0.0, "the momentum {momentum} is not in [0, 1)");
            Self { momentum, ..self }
        }

        /// Adds a group of parameters, to which the next `weight_decay` and `lr_scale` apply.
        pub fn group(self, params: impl IntoIterator<Item = Param>) -> Self {
            Self { groups: self.groups.and(matrices(params)), ..self }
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
            self.groups.descend(&grads, lr, true, |gradient, average| {
                average.set(average.get().lerp(gradient, 1.0 - self.momentum));
                let ahead = gradient.lerp(average.get(), self.momentum).flatten(1, -1);
                let aspect = ahead.size(0).bound() as f64 / ahead.size(1).bound() as f64;
                let step = match aspect > 1.0 {
                    true => orthogonalised(ahead.t()).t() * aspect.sqrt(),
                    false => orthogonalised(ahead),
                };
                step.reshape(gradient.shape())
            });
        }
    }

    /// Five Newton-Schulz steps in bf16, which bring a wide matrix's singular values near one.
    fn orthogonalised(matrix: Tensor) -> Tensor {
        let half = |x: Tensor| x.to_dtype(DType::BF16);
        let full = |x: Tensor| x.to_dtype(DType::F32);
        let mut x = half(matrix / matrix.norm([0, 1]).clamp_min(1e-7));
        for _ in 0..5 {
            let gram = x.matmul(x.t());
            let polynomial = half(full(gram) * -4.7750 + full(gram.matmul(gram)) * 2.0315);
            x = half(full(x) * 3.4445 + polynomial.matmul(x));
        }
        full(x)
    }
}
