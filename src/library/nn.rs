/// Layers, with PyTorch's parameter names, shapes and initial values.
#[tensorweld::model]
pub mod nn {
    use tensorweld::prelude::*;

    /// `x × weightᵀ + bias` over the last axis.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Linear {
        /// `[outputs, inputs]`.
        pub weight: Param,
        /// `[outputs]`.
        pub bias: Option<Param>,
    }

    impl Linear {
        /// A layer whose weight and bias start uniform within `±1 / sqrt(inputs)`.
        pub fn new(inputs: usize, outputs: usize) -> Self {
            let weight = fan_in_uniform((outputs, inputs), inputs);
            Self::from_params(weight, Some(fan_in_uniform(outputs, inputs)))
        }

        /// Like [`new`](Self::new), with no bias.
        pub fn without_bias(inputs: usize, outputs: usize) -> Self {
            Self::from_params(fan_in_uniform((outputs, inputs), inputs), None)
        }

        /// A layer over given parameters, which may be shared with others.
        pub fn from_params(weight: Param, bias: Option<Param>) -> Self {
            Self { weight, bias }
        }

        /// Maps `[.., inputs]` to `[.., outputs]`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            x.linear(self.weight.get(), self.bias.map(Param::get))
        }
    }

    fn fan_in_uniform(shape: impl Into<Shape>, inputs: usize) -> Param {
        let bound = if inputs == 0 { 0.0 } else { (inputs as f64).sqrt().recip() };
        Param::new(Tensor::rand(shape) * (2.0 * bound) - bound)
    }

    /// A table with a vector for each id.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Embedding {
        /// `[ids, width]`.
        pub weight: Param,
    }

    impl Embedding {
        /// A table that starts standard normal.
        pub fn new(ids: usize, width: usize) -> Self {
            Self::from_param(Param::new(Tensor::randn((ids, width))))
        }

        /// A table over a given parameter, which may be shared with other layers.
        pub fn from_param(weight: Param) -> Self {
            Self { weight }
        }

        /// Maps integers `[..]` to `[.., width]`. An id outside the table makes the call fail.
        pub fn forward(&self, ids: Tensor) -> Tensor {
            self.weight.get().embedding(ids)
        }
    }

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

    /// [`Tensor::dropout`] as a layer.
    #[derive(Clone, Copy, Debug)]
    #[non_exhaustive]
    pub struct Dropout {
        /// The probability that an element is zeroed.
        pub p: f64,
    }

    impl Dropout {
        /// A layer that zeroes each element with probability `p`.
        pub fn new(p: f64) -> Self {
            Self { p }
        }

        /// Drops elements in a `#[train]` entry point, and changes nothing elsewhere.
        pub fn forward(&self, x: Tensor) -> Tensor {
            x.dropout(self.p)
        }
    }
}
