//! Elementwise functions that are built from the primitive ones.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, LOG10_E, PI, SQRT_2};

use crate::record::attempt;
use crate::{DType, Operand, Tensor};

impl Tensor {
    /// Raises what is below `low` to it. NaN, also as the limit, gives NaN.
    pub fn clamp_min(self, low: impl Into<Operand>) -> Tensor {
        let low = low.into();
        attempt("clamp_min", || Ok(self.limited(low, self.ge(low), self.lt(low))))
    }

    /// Lowers what is above `high` to it. NaN, also as the limit, gives NaN.
    pub fn clamp_max(self, high: impl Into<Operand>) -> Tensor {
        let high = high.into();
        attempt("clamp_max", || Ok(self.limited(high, self.le(high), self.gt(high))))
    }

    /// An element that is neither within the limit nor beyond it is NaN, and has no gradient.
    fn limited(self, limit: Operand, is_within: Tensor, is_beyond: Tensor) -> Tensor {
        let limited = is_beyond.where_cond(limit, self);
        match limited.dtype().is_float() {
            true => (is_within | is_beyond).where_cond(limited, f64::NAN),
            false => limited,
        }
    }

    /// Where it is NaN.
    pub fn isnan(self) -> Tensor {
        attempt("isnan", || Ok(self.ne(self)))
    }

    /// Where it is infinite, with either sign.
    pub fn isinf(self) -> Tensor {
        attempt("isinf", || Ok(self.to_dtype(DType::F32).abs().eq(f64::INFINITY)))
    }

    /// Where it is neither NaN nor infinite.
    pub fn isfinite(self) -> Tensor {
        attempt("isfinite", || Ok(self.to_dtype(DType::F32).abs().lt(f64::INFINITY)))
    }

    /// Replaces NaN with `nan`, and infinities with the type's largest and smallest numbers.
    pub fn nan_to_num(self, nan: f64) -> Tensor {
        let largest = match self.dtype() {
            DType::F32 => f32::MAX.into(),
            DType::BF16 => half::bf16::MAX.to_f64(),
            DType::F16 => half::f16::MAX.to_f64(),
            _ => return self,
        };
        attempt("nan_to_num", || Ok(self.clamp(-largest, largest).masked_fill(self.isnan(), nan)))
    }

    /// `self + weight * (end - self)`.
    pub fn lerp(self, end: Tensor, weight: impl Into<Operand>) -> Tensor {
        self.in_f32("lerp", |start| {
            // Starting from the nearer end makes both ends exact.
            let weight = weight.into().as_tensor(DType::F32);
            let is_early = weight.abs().lt(0.5);
            let step = is_early.where_cond(weight, weight - 1.0);
            Ok(is_early.where_cond(start, end) + (end - start) * step)
        })
    }

    /// `exp(x) - 1`, accurate for small `x`.
    pub fn expm1(self) -> Tensor {
        self.in_f32("expm1", |x| {
            let series =
                (2..=9).rev().fold(x.ones_like(), |tail, n| tail * x * f64::from(n).recip() + 1.0);
            let y = x.abs().lt(0.5).where_cond(x * series, x.exp() - 1.0);
            y.with_slope(x, move || x.exp())
        })
    }

    /// Two to this power.
    pub fn exp2(self) -> Tensor {
        self.in_f32("exp2", |x| {
            let y = Tensor::full((), 2.0).pow(x);
            y.with_slope(x, move || y * LN_2)
        })
    }

    /// The logarithm to base two.
    pub fn log2(self) -> Tensor {
        self.in_f32("log2", |x| Ok(x.log() * LOG2_E))
    }

    /// The logarithm to base ten.
    pub fn log10(self) -> Tensor {
        self.in_f32("log10", |x| Ok(x.log() * LOG10_E))
    }

    /// `log(exp(self) + exp(other))`, without overflow.
    pub fn logaddexp(self, other: Tensor) -> Tensor {
        self.in_f32("logaddexp", |x| {
            let gap = (x - other).masked_fill(x.isinf() & x.eq(other), 0.0);
            Ok(x.maximum(other) + (-gap.abs()).exp().log1p())
        })
    }

    /// The tangent.
    pub fn tan(self) -> Tensor {
        self.in_f32("tan", |x| Ok(x.sin() / x.cos()))
    }

    /// The hyperbolic sine.
    pub fn sinh(self) -> Tensor {
        self.in_f32("sinh", |x| {
            let far = x.half_exp() * x.sign();
            let y = x.abs().gt(20).where_cond(far, (x.expm1() - (-x).expm1()) * 0.5);
            y.with_slope(x, move || x.cosh())
        })
    }

    /// The hyperbolic cosine.
    pub fn cosh(self) -> Tensor {
        self.in_f32("cosh", |x| {
            let y = x.abs().gt(20).where_cond(x.half_exp(), (x.exp() + (-x).exp()) * 0.5);
            y.with_slope(x, move || x.sinh())
        })
    }

    /// `exp(|x|) / 2`, which is finite for a little longer than `exp(|x|)` is.
    fn half_exp(self) -> Tensor {
        let root = (self.abs() * 0.5).exp();
        root * 0.5 * root
    }

    /// The inverse tangent.
    pub fn atan(self) -> Tensor {
        self.in_f32("atan", |x| {
            // Bring the argument within tan(π/8), where nine terms of the series are exact in f32.
            let size = x.abs();
            let (is_far, is_near) = (size.gt(SQRT_2 + 1.0), size.le(SQRT_2 - 1.0));
            let middle = is_near.where_cond(size, (size - 1.0) / (size + 1.0));
            let t = is_far.where_cond(-1.0 / size, middle);
            let base = is_far.where_cond(FRAC_PI_2, is_near.where_cond(0.0, FRAC_PI_4));
            let term = |tail: Tensor, n: i32| f64::from(2 * n + 1).recip() - tail * t.square();
            let angle = base + t * (0..9).rev().fold(t.zeros_like(), term);
            x.lt(0).where_cond(-angle, angle).with_slope(x, move || (x.square() + 1.0).reciprocal())
        })
    }

    /// The angle of the point whose height is `self` and whose abscissa is `x`, from -π to π.
    pub fn atan2(self, x: Tensor) -> Tensor {
        self.in_f32("atan2", |y| {
            let (y, x) = (y * x.ones_like(), x * y.ones_like());
            let is_negative = |t: Tensor| t.lt(0) | t.reciprocal().lt(0);
            let slope = (y / x).abs().masked_fill(y.eq(0) & x.eq(0), 0.0);
            let acute = slope.masked_fill(y.isinf() & x.isinf(), 1.0).atan();
            let angle = is_negative(x).where_cond(PI - acute, acute);
            is_negative(y).where_cond(-angle, angle).with_rule(&[y, x], move |gradient| {
                let square = x.square() + y.square();
                let share = square.masked_fill(square.eq(0), f64::INFINITY).reciprocal();
                vec![gradient * (x * share), -gradient * (y * share)]
            })
        })
    }

    /// The inverse sine.
    pub fn asin(self) -> Tensor {
        self.in_f32("asin", |x| {
            let cosine = ((1.0 - x) * (1.0 + x)).sqrt();
            x.atan2(cosine).with_slope(x, move || cosine.reciprocal())
        })
    }

    /// The inverse cosine.
    pub fn acos(self) -> Tensor {
        self.in_f32("acos", |x| {
            let sine = ((1.0 - x) * (1.0 + x)).sqrt();
            sine.atan2(x).with_slope(x, move || -sine.reciprocal())
        })
    }
}
