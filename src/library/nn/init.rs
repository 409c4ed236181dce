//! First values for parameters.

#[tensorweld::model]
pub mod init {
    use tensorweld::prelude::*;

    /// A parameter that starts uniform within `±bound`.
    pub fn uniform(shape: impl Into<Shape>, bound: f64) -> Param {
        Param::new(Tensor::rand(shape) * (2.0 * bound) - bound)
    }

    /// A parameter that starts normal, with a mean of zero.
    pub fn normal(shape: impl Into<Shape>, deviation: f64) -> Param {
        Param::new(Tensor::randn(shape) * deviation)
    }

    /// Glorot's uniform start for a weight `[outputs, inputs, ..]`.
    pub fn xavier_uniform(shape: impl Into<Shape> + Clone) -> Param {
        let (fan_in, fan_out) = fans(shape.clone());
        uniform(shape, (6.0 / (fan_in + fan_out)).sqrt())
    }

    /// Glorot's normal start for a weight `[outputs, inputs, ..]`.
    pub fn xavier_normal(shape: impl Into<Shape> + Clone) -> Param {
        let (fan_in, fan_out) = fans(shape.clone());
        normal(shape, (2.0 / (fan_in + fan_out)).sqrt())
    }

    /// He's uniform start for a weight `[outputs, inputs, ..]` before a ReLU.
    pub fn kaiming_uniform(shape: impl Into<Shape> + Clone) -> Param {
        uniform(shape.clone(), (6.0 / fans(shape).0).sqrt())
    }

    /// He's normal start for a weight `[outputs, inputs, ..]` before a ReLU.
    pub fn kaiming_normal(shape: impl Into<Shape> + Clone) -> Param {
        normal(shape.clone(), (2.0 / fans(shape).0).sqrt())
    }

    fn fans(shape: impl Into<Shape>) -> (f64, f64) {
        let shape = Tensor::zeros(shape).shape();
        assert!(shape.len() >= 2, "a weight is [outputs, inputs, ..], not {shape:?}");
        let taps: usize = shape[2..].iter().map(|size| size.bound()).product();
        ((shape[1].bound() * taps) as f64, (shape[0].bound() * taps) as f64)
    }

    /// How PyTorch starts the weights and biases of its layers.
    pub fn fan_in_uniform(shape: impl Into<Shape>, inputs: usize) -> Param {
        uniform(shape, if inputs == 0 { 0.0 } else { (inputs as f64).sqrt().recip() })
    }
}
