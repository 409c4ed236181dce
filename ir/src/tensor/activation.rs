//! Activations.
//!
//! A smooth activation's gradient is the upstream gradient times one slope, so that the scheduler
//! can choose between keeping the input and keeping the slope.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::Tensor;
use crate::record::{Outcome, attempt};

impl Tensor {
    /// `max(x, 0)`.
    pub fn relu(self) -> Tensor {
        attempt("relu", || Ok(self.le(0).where_cond(0, self)))
    }

    /// `x` where it is positive, and `slope * x` elsewhere.
    pub fn leaky_relu(self, slope: f64) -> Tensor {
        attempt("leaky_relu", || Ok(self.gt(0).where_cond(self, self * slope)))
    }

    /// `x * Φ(x)`, where `Φ` is the standard normal distribution function.
    pub fn gelu(self) -> Tensor {
        self.in_f32("gelu", |x| {
            let below = (x * FRAC_1_SQRT_2).erf() * 0.5 + 0.5;
            let density =
                move || (x.square() * -0.5).exp() * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            (x * below).with_slope(x, move || x * density() + below)
        })
    }

    /// [`gelu`](Self::gelu) with the tanh approximation, as in GPT-2.
    pub fn gelu_tanh(self) -> Tensor {
        // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
        const LINEAR: f64 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        const CUBIC: f64 = 0.044715 * LINEAR;
        self.in_f32("gelu_tanh", |x| {
            let square = x.square();
            let gate = (x * (square * CUBIC + LINEAR)).sigmoid();
            let y = x * gate;
            y.with_slope(x, move || y * (1.0 - gate) * (square * (3.0 * CUBIC) + LINEAR) + gate)
        })
    }

    /// `x * sigmoid(x)`.
    pub fn silu(self) -> Tensor {
        self.in_f32("silu", |x| {
            let gate = x.sigmoid();
            let y = x * gate;
            y.with_slope(x, move || y * (1.0 - gate) + gate)
        })
    }

    /// `log(1 + exp(x))`, without overflow.
    pub fn softplus(self) -> Tensor {
        self.in_f32("softplus", |x| {
            (x.relu() + (-x.abs()).exp().log1p()).with_slope(x, move || x.sigmoid())
        })
    }

    /// `log(sigmoid(x))`, without underflow.
    pub fn logsigmoid(self) -> Tensor {
        attempt("logsigmoid", || Ok(-(-self).softplus()))
    }

    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    pub fn elu(self, alpha: f64) -> Tensor {
        self.in_f32("elu", |x| Ok(x.gt(0).where_cond(x, x.clamp_max(0).expm1() * alpha)))
    }

    /// `x * tanh(softplus(x))`.
    pub fn mish(self) -> Tensor {
        self.in_f32("mish", |x| {
            let gate = x.softplus().tanh();
            (x * gate).with_slope(x, move || gate + x * x.sigmoid() * (1.0 - gate.square()))
        })
    }

    /// `clamp(x / 6 + 1 / 2, 0, 1)`.
    pub fn hardsigmoid(self) -> Tensor {
        self.in_f32("hardsigmoid", |x| {
            Ok(x.le(-3).where_cond(0, x.ge(3).where_cond(1, (x + 3.0) * (1.0 / 6.0))))
        })
    }

    /// `x * hardsigmoid(x)`.
    pub fn hardswish(self) -> Tensor {
        self.in_f32("hardswish", |x| Ok(x * x.hardsigmoid()))
    }

    /// The first half of `axis` times the sigmoid of the second.
    pub fn glu(self, axis: i64) -> Tensor {
        self.in_f32("glu", |x| {
            let halves = x.chunk(2, axis);
            let (value, gate) = (halves[0], halves[1].sigmoid());
            let y = value * gate;
            y.with_rule(&halves, move |g| vec![g * gate, g * (y * (1.0 - gate))])
        })
    }

    pub(super) fn with_slope(self, x: Tensor, slope: impl Fn() -> Tensor + 'static) -> Outcome {
        self.with_rule(&[x], move |gradient| vec![gradient * slope()])
    }
}
