//! Integers, floats and booleans.

use std::f64::consts;

use tensorweld_ir::Dim;

use super::convert::FromValue;
use crate::ast::IntType;
use crate::eval::operators::needs_int_type;
use crate::eval::value::Value;
use crate::eval::{Flow, fail};

#[derive(Clone, Copy)]
struct Int {
    value: i128,
    ty: Option<IntType>,
}

impl FromValue for Int {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Int(value, ty) => Ok(Self { value, ty }),
            other => other.mismatch("an integer"),
        }
    }
}

impl Int {
    /// A result of this integer's type, `None` if it overflowed.
    fn with(self, value: impl Into<Option<i128>>) -> Flow<Value> {
        Value::int(value.into(), self.ty)
    }

    fn known_type(self, method: &str) -> Flow<IntType> {
        self.ty.map_or_else(|| needs_int_type(method), Ok)
    }

    fn wrapped(self, value: i128) -> Flow<Value> {
        self.with(self.known_type("wrapping")?.wrap(value))
    }

    fn saturated(self, value: i128) -> Flow<Value> {
        let ty = self.known_type("saturating")?;
        self.with(value.clamp(ty.min, ty.max))
    }

    fn div_ceil(self, divisor: i128) -> Flow<i128> {
        if divisor <= 0 {
            fail!("attempt to divide {} by {divisor}", self.value);
        }
        Ok((self.value + divisor - 1).div_euclid(divisor))
    }
}

table!(INT for Int, |evaluator, n| {
    abs() => n.with(n.value.abs())?;
    abs_diff(other: i128) => Value::int(Some((n.value - other).abs()), n.ty.and_then(unsigned))?;
    checked_sub(other: i128) => {
        n.known_type("`checked_sub`")?;
        n.with(n.value - other).ok()
    };
    clamp(low: i128, high: i128) => n.with(clamp(n.value, low, high)?)?;
    div_ceil(divisor: i128) => n.with(n.div_ceil(divisor)?)?;
    div_euclid(divisor: i128) => n.with(n.value.checked_div_euclid(divisor))?;
    ilog2() => match n.value.checked_ilog2() {
        Some(log) => log,
        None => fail!("{} has no logarithm", n.value),
    };
    is_multiple_of(other: i128) => n.value.checked_rem(other).unwrap_or(n.value) == 0;
    is_power_of_two() => n.value > 0 && n.value.count_ones() == 1;
    isqrt() => n.with(n.value.checked_isqrt())?;
    max(other: i128) => n.with(n.value.max(other))?;
    min(other: Value) => match other.load() {
        // Only a size that has not yet met its declared type can get here.
        Value::Dim(dim) => Dim::from(n.with(n.value)?.get::<i64>()?).min(dim).into(),
        other => n.with(n.value.min(other.get()?))?,
    };
    next_multiple_of(other: i128) => n.with(n.div_ceil(other)? * other)?;
    next_power_of_two() => n.with(n.value.unsigned_abs().next_power_of_two() as i128)?;
    pow(exponent: u32) => n.with(n.value.checked_pow(exponent))?;
    rem_euclid(divisor: i128) => n.with(n.value.checked_rem_euclid(divisor))?;
    saturating_add(other: i128) => n.saturated(n.value + other)?;
    saturating_sub(other: i128) => n.saturated(n.value - other)?;
    signum() => n.with(n.value.signum())?;
    wrapping_add(other: i128) => n.wrapped(n.value + other)?;
    wrapping_mul(other: i128) => n.wrapped(n.value.wrapping_mul(other))?;
    wrapping_sub(other: i128) => n.wrapped(n.value - other)?;
});

table!(FLOAT for f64, |evaluator, x| {
    abs(); atan(); atan2(y: f64); cbrt(); ceil(); cos(); exp(); exp2(); exp_m1(); floor();
    fract(); is_finite(); is_infinite(); is_nan(); ln(); ln_1p(); log(base: f64); log10(); log2();
    max(other: f64); min(other: f64); mul_add(a: f64, b: f64); powf(exponent: f64);
    powi(exponent: i32); recip(); round(); signum(); sin(); sqrt(); tan(); tanh(); trunc();
    clamp(low: f64, high: f64) => clamp(x, low, high)?;
});

table!(BOOL for bool, |evaluator, holds| {
    then(make: Value) => holds.then(|| evaluator.call(&make, vec![])).transpose()?;
    then_some(value: Value);
});

table!(NEW_FLOAT in f64, |evaluator| {
    from(value: Value) => widen(value)?.get::<f64>()?;
});

table!(NEW_INT in i64, |evaluator| {
    from(value: Value) => widen(value)?;
});

fn unsigned(ty: IntType) -> Option<IntType> {
    IntType::named(&format!("u{}", &ty.name[1..]))
}

fn clamp<T: PartialOrd + std::fmt::Debug>(value: T, low: T, high: T) -> Flow<T> {
    if low.partial_cmp(&high).is_none_or(|order| order.is_gt()) {
        fail!("the bounds of `clamp` are {low:?} and {high:?}, and the lower must come first");
    }
    Ok(if value < low {
        low
    } else if value > high {
        high
    } else {
        value
    })
}

/// A number or a `bool` as a number, without its integer type.
fn widen(value: Value) -> Flow<Value> {
    match value.load() {
        Value::Bool(value) => Ok(Value::Int(value.into(), None)),
        Value::Int(value, _) => Ok(Value::Int(value, None)),
        float @ Value::Float(_) => Ok(float),
        other => other.mismatch("a number"),
    }
}

pub fn constant(owner: &str, name: &str) -> Option<Value> {
    macro_rules! find {
        ($scope:ident: $($name:ident)*) => {
            match name {
                $(stringify!($name) => Some(Value::Float($scope::$name)),)*
                _ => None,
            }
        };
    }
    match (owner, name) {
        ("f64", _) => find!(f64: EPSILON INFINITY MAX MIN MIN_POSITIVE NAN NEG_INFINITY),
        ("consts", _) => find!(consts:
            E FRAC_1_PI FRAC_1_SQRT_2 FRAC_2_PI FRAC_2_SQRT_PI FRAC_PI_2 FRAC_PI_4 LN_2 LN_10
            LOG2_E LOG10_E PI SQRT_2 TAU
        ),
        (_, "MIN") => IntType::named(owner).map(|ty| Value::Int(ty.min, Some(ty))),
        (_, "MAX") => IntType::named(owner).map(|ty| Value::Int(ty.max, Some(ty))),
        _ => None,
    }
}
