//! Arithmetic, comparisons and casts.

use std::ops;

use super::broadcast_shapes;
use crate::graph::Op;
use crate::record::{Outcome, attempt, emit, mistake};
use crate::{BinaryOp, DType, Dim, Expr, Literal, Tensor, UnaryOp};

/// A [`Tensor`], an `f64`, an `i64` or a [`Dim`].
#[derive(Clone, Copy, Debug)]
pub struct Operand(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Tensor(Tensor),
    Float(f64),
    Int(Expr),
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Operand {
        Operand(Kind::Tensor(tensor))
    }
}

impl From<f64> for Operand {
    fn from(value: f64) -> Operand {
        Operand(Kind::Float(value))
    }
}

impl From<i64> for Operand {
    fn from(value: i64) -> Operand {
        Operand(Kind::Int(value.into()))
    }
}

impl From<Dim> for Operand {
    fn from(size: Dim) -> Operand {
        Operand(Kind::Int(size.expr()))
    }
}

impl Operand {
    pub(super) fn natural_dtype(self) -> Outcome<DType> {
        match self.0 {
            Kind::Tensor(tensor) => Ok(tensor.layout()?.0),
            Kind::Float(_) => Ok(DType::F32),
            Kind::Int(_) => Ok(DType::I64),
        }
    }

    pub(super) fn constant(self) -> Option<Literal> {
        match self.0 {
            Kind::Tensor(_) => None,
            Kind::Float(value) => Some(Literal::Float(value as f32)),
            Kind::Int(value) => value.as_const().map(Literal::Int),
        }
    }

    fn sizes(self) -> Outcome<Vec<Expr>> {
        if let Kind::Tensor(tensor) = self.0 { tensor.sizes() } else { Ok(Vec::new()) }
    }

    pub(super) fn as_tensor(self, dtype: DType) -> Tensor {
        match self.0 {
            Kind::Tensor(tensor) => tensor.to_dtype(dtype),
            Kind::Float(value) => Tensor::splat(value, dtype, &[]),
            Kind::Int(value) => match value.as_const() {
                Some(value) => emit(Op::Const(Literal::Int(value).cast(dtype)), &[], dtype, &[]),
                None => emit(Op::Size(value), &[], DType::I64, &[]).to_dtype(dtype),
            },
        }
    }

    /// The type of a result from both. Numbers, and then tensors with no axes, decide it only
    /// when they are of a higher category.
    fn promote(self, other: Operand) -> Outcome<DType> {
        let standing = |operand: Operand| match operand.0 {
            Kind::Tensor(tensor) => tensor.sizes().map(|shape| 1 + shape.len().min(1)),
            _ => Ok(0),
        };
        let category = |dtype: DType| (dtype.is_float(), dtype != DType::Bool);
        let (a, b) =
            ((standing(self)?, self.natural_dtype()?), (standing(other)?, other.natural_dtype()?));
        let (weak, strong) = (a.min(b), a.max(b));
        Ok(if a.0 == b.0 || category(weak.1) > category(strong.1) {
            a.1.promote(b.1)
        } else {
            strong.1
        })
    }
}

fn binary(
    name: &'static str,
    op: BinaryOp,
    left: impl Into<Operand>,
    right: impl Into<Operand>,
) -> Tensor {
    let (left, right) = (left.into(), right.into());
    attempt(name, || binary_as(op, left, right, left.promote(right)?))
}

/// `op` on operands promoted to `dtype`. Half precision is computed in f32 and rounded.
fn binary_as(op: BinaryOp, left: Operand, right: Operand, dtype: DType) -> Outcome {
    let is_logic = matches!(op, BinaryOp::And | BinaryOp::Or | BinaryOp::Xor);
    if is_logic && dtype.is_float() {
        return Err(mistake(format!("needs bools or integers, not {dtype}"))
            .help("compare first, as in `x.gt(0.0)`"));
    }
    if dtype == DType::Bool && !is_logic && !op.is_comparison() {
        return Err(mistake("cannot do arithmetic on two bool tensors")
            .help("use `&` and `|`, or `to_dtype`"));
    }
    let shape = broadcast_shapes(&left.sizes()?, &right.sizes()?)?;
    let wide = if dtype.is_float() { DType::F32 } else { dtype };
    // A comparison sees a number as the tensor's type holds it.
    let prepare = |operand: Operand| {
        operand
            .as_tensor(if op.is_comparison() { dtype } else { wide })
            .to_dtype(wide)
            .broadcast(&shape)
    };
    let operands = [prepare(left), prepare(right)];
    Ok(if op.is_comparison() {
        emit(Op::Binary(op), &operands, DType::Bool, &shape)
    } else {
        emit(Op::Binary(op), &operands, wide, &shape).to_dtype(dtype)
    })
}

fn divide(name: &'static str, left: impl Into<Operand>, right: impl Into<Operand>) -> Tensor {
    let (left, right) = (left.into(), right.into());
    attempt(name, || binary_as(BinaryOp::Div, left, right, floating(left.promote(right)?)))
}

/// The type of a result from both, and both in the shape and the type in which it is computed.
fn widened(left: Operand, right: Operand) -> Outcome<(DType, [Tensor; 2])> {
    let (dtype, shape) = (left.promote(right)?, broadcast_shapes(&left.sizes()?, &right.sizes()?)?);
    let wide = if dtype.is_float() { DType::F32 } else { dtype };
    Ok((dtype, [left, right].map(|operand| operand.as_tensor(wide).broadcast(&shape))))
}

fn floating(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

macro_rules! float_functions {
    ($($(#[$doc:meta])* $name:ident $op:ident)*) => {$(
        $(#[$doc])*
        pub fn $name(self) -> Tensor {
            self.in_f32(stringify!($name), |x| x.unary(UnaryOp::$op))
        }
    )*};
}

macro_rules! roundings {
    ($($(#[$doc:meta])* $name:ident $op:ident)*) => {$(
        $(#[$doc])*
        pub fn $name(self) -> Tensor {
            if self.dtype().is_float() { self.in_f32(stringify!($name), |x| x.unary(UnaryOp::$op)) } else { self }
        }
    )*};
}

macro_rules! binary_functions {
    ($($(#[$doc:meta])* $name:ident($a:ident, $b:ident) = $op:ident($left:ident, $right:ident))*) => {$(
        $(#[$doc])*
        pub fn $name(self, other: impl Into<Operand>) -> Tensor {
            let ($a, $b) = (Operand::from(self), other.into());
            binary(stringify!($name), BinaryOp::$op, $left, $right)
        }
    )*};
}

impl Tensor {
    float_functions! {
        /// `e` to this power.
        exp Exp
        /// The natural logarithm.
        log Log
        /// `log(1 + x)`, accurate for small `x`.
        log1p Log1p
        /// The square root.
        sqrt Sqrt
        /// `1 / sqrt(x)`.
        rsqrt Rsqrt
        /// The sine.
        sin Sin
        /// The cosine.
        cos Cos
        /// The hyperbolic tangent.
        tanh Tanh
        /// `1 / (1 + exp(-x))`.
        sigmoid Sigmoid
        /// The error function.
        erf Erf
    }

    roundings! {
        /// Rounds down.
        floor Floor
        /// Rounds up.
        ceil Ceil
        /// Rounds to the nearest whole number, and halves to the even one.
        round Round
        /// Rounds towards zero.
        trunc Trunc
    }

    binary_functions! {
        /// The larger of each pair, or NaN if either is.
        maximum(a, b) = Max(a, b)
        /// The smaller of each pair, or NaN if either is.
        minimum(a, b) = Min(a, b)
        /// The remainder with the sign of `self`.
        fmod(a, b) = Rem(a, b)
        /// Elementwise `==`.
        eq(a, b) = Eq(a, b)
        /// Elementwise `!=`.
        ne(a, b) = Ne(a, b)
        /// Elementwise `<`.
        lt(a, b) = Lt(a, b)
        /// Elementwise `<=`.
        le(a, b) = Le(a, b)
        /// Elementwise `>`.
        gt(a, b) = Lt(b, a)
        /// Elementwise `>=`.
        ge(a, b) = Le(b, a)
    }

    /// Converts each element. Floats round to nearest, and are truncated to become integers.
    pub fn to_dtype(self, dtype: DType) -> Tensor {
        attempt("to_dtype", || {
            let (own, shape) = self.layout()?;
            Ok(if own == dtype { self } else { emit(Op::Cast, &[self], dtype, &shape) })
        })
    }

    /// The magnitude.
    pub fn abs(self) -> Tensor {
        self.signed("abs", UnaryOp::Abs)
    }

    /// -1, 0 or 1.
    pub fn sign(self) -> Tensor {
        let dtype = self.dtype();
        attempt("sign", || Ok(self.gt(0).to_dtype(dtype) - self.lt(0).to_dtype(dtype)))
    }

    /// `x * x`.
    pub fn square(self) -> Tensor {
        attempt("square", || Ok(self * self))
    }

    /// `1 / x`.
    pub fn reciprocal(self) -> Tensor {
        divide("reciprocal", 1.0, self)
    }

    /// Raises to a power. Integers take only constant powers that are not negative.
    pub fn pow(self, exponent: impl Into<Operand>) -> Tensor {
        let exponent = exponent.into();
        attempt("pow", || {
            let dtype = Operand::from(self).promote(exponent)?;
            let constant = match exponent.0 {
                Kind::Float(value) => Some(value),
                Kind::Int(value) => value.as_const().map(|value| value as f64),
                Kind::Tensor(_) => None,
            };
            match constant {
                Some(2.0) => Ok(self.to_dtype(dtype).square()),
                Some(power) if dtype.is_float() => {
                    Ok(self.to_dtype(dtype).in_f32("pow", |x| x.constant_power(power)))
                }
                _ if dtype.is_float() => binary_as(BinaryOp::Pow, self.into(), exponent, dtype),
                Some(power @ 0.0..=64.0) => {
                    Ok((0..power as u32).fold(self.ones_like(), |product, _| product * self))
                }
                _ => Err(mistake(format!("{dtype} takes only a constant power from 0 to 64"))
                    .help("convert it to f32")),
            }
        })
    }

    /// The quotient rounded towards zero.
    pub fn trunc_divide(self, other: impl Into<Operand>) -> Tensor {
        self.quotient("trunc_divide", other.into(), |a, b| {
            binary("trunc_divide", BinaryOp::Div, a, b).trunc()
        })
    }

    /// The quotient rounded down.
    pub fn floor_divide(self, other: impl Into<Operand>) -> Tensor {
        self.quotient("floor_divide", other.into(), |a, b| {
            let rest = a.fmod(b);
            let is_above = rest.ne(0) & (rest.lt(0) ^ b.lt(0));
            if !a.dtype().is_float() {
                return a.trunc_divide(b) - is_above.to_dtype(a.dtype());
            }
            // `(a / b).floor()` would be one too high wherever the division rounds up.
            b.eq(0).where_cond(a / b, ((a - rest) / b - is_above).round())
        })
    }

    /// A rounded quotient, which is flat also where `self / other` has no gradient.
    fn quotient(
        self,
        name: &'static str,
        other: Operand,
        divide: fn(Tensor, Tensor) -> Tensor,
    ) -> Tensor {
        attempt(name, || {
            let (dtype, [a, b]) = widened(self.into(), other)?;
            if !dtype.is_float() {
                return Ok(divide(a, b));
            }
            let flat = divide(a, b).with_rule(&[a, b], |g| vec![g.zeros_like(); 2])?;
            Ok(flat.to_dtype(dtype))
        })
    }

    /// As in PyTorch, the powers ±1/2 are roots, which have no value at minus infinity.
    fn constant_power(self, power: f64) -> Outcome {
        let y = match power {
            0.5 => self.sqrt(),
            -0.5 => self.rsqrt(),
            1.0 => return Ok(self),
            _ => binary_as(BinaryOp::Pow, self.into(), power.into(), DType::F32)?,
        };
        y.with_rule(&[self], move |g| {
            vec![if power == 0.0 { g.zeros_like() } else { g * (self.pow(power - 1.0) * power) }]
        })
    }

    /// Limits each element to `low..=high`. NaN, also as a limit, gives NaN.
    pub fn clamp(self, low: impl Into<Operand>, high: impl Into<Operand>) -> Tensor {
        attempt("clamp", || Ok(self.clamp_min(low).clamp_max(high)))
    }

    /// `torch.where`: `if_true` where this bool tensor holds, and `if_false` elsewhere.
    pub fn where_cond(self, if_true: impl Into<Operand>, if_false: impl Into<Operand>) -> Tensor {
        let (if_true, if_false) = (if_true.into(), if_false.into());
        attempt("where_cond", || {
            let (own, shape) = self.layout()?;
            if own != DType::Bool {
                return Err(mistake(format!("the condition is {own}, not bool"))
                    .help("compare first, as in `x.ne(0)`"));
            }
            let dtype = if_true.promote(if_false)?;
            let shape = broadcast_shapes(
                &broadcast_shapes(&if_true.sizes()?, &if_false.sizes()?)?,
                &shape,
            )?;
            let operands = [self, if_true.as_tensor(dtype), if_false.as_tensor(dtype)];
            Ok(emit(Op::Select, &operands.map(|operand| operand.broadcast(&shape)), dtype, &shape))
        })
    }

    /// `value` where `mask` holds, and this tensor elsewhere.
    pub fn masked_fill(self, mask: Tensor, value: impl Into<Operand>) -> Tensor {
        attempt("masked_fill", || {
            let (dtype, shape) = self.layout()?;
            Ok(mask.expand(shape).where_cond(value.into().as_tensor(dtype), self))
        })
    }

    fn unary(self, op: UnaryOp) -> Outcome {
        let (dtype, shape) = self.layout()?;
        Ok(emit(Op::Unary(op), &[self], dtype, &shape))
    }

    fn signed(self, name: &'static str, op: UnaryOp) -> Tensor {
        attempt(name, || match self.layout()?.0 {
            DType::Bool => Err(mistake("needs numbers, not bools").help("`!mask` inverts a mask")),
            dtype if dtype.is_float() => Ok(self.in_f32(name, |x| x.unary(op))),
            _ => self.unary(op),
        })
    }
}

/// The remainder with the divisor's sign.
fn remainder(left: impl Into<Operand>, right: impl Into<Operand>) -> Tensor {
    let (left, right) = (left.into(), right.into());
    attempt("`%`", || {
        let (dtype, [a, b]) = widened(left, right)?;
        let rest = a.fmod(b);
        let rest = (rest.ne(0) & (rest.lt(0) ^ b.lt(0))).where_cond(rest + b, rest);
        if !dtype.is_float() {
            return Ok(rest);
        }
        Ok(rest.with_rule(&[a, b], move |g| vec![g, -g * a.floor_divide(b)])?.to_dtype(dtype))
    })
}

macro_rules! operators {
    ($($operator:ident $method:ident $assign:ident $assign_method:ident $(for $($scalar:ty)+)? = |$a:ident, $b:ident| $result:expr;)*) => {$(
        impl<T: Into<Operand>> ops::$operator<T> for Tensor {
            type Output = Tensor;
            fn $method(self, other: T) -> Tensor {
                let ($a, $b) = (self, other);
                $result
            }
        }

        impl<T: Into<Operand>> ops::$assign<T> for Tensor {
            fn $assign_method(&mut self, other: T) {
                *self = ops::$operator::$method(*self, other);
            }
        }

        $($(impl ops::$operator<Tensor> for $scalar {
            type Output = Tensor;
            fn $method(self, other: Tensor) -> Tensor {
                let ($a, $b) = (self, other);
                $result
            }
        })+)?
    )*};
}

operators! {
    Add add AddAssign add_assign for f64 i64 = |a, b| binary("`+`", BinaryOp::Add, a, b);
    Sub sub SubAssign sub_assign for f64 i64 = |a, b| binary("`-`", BinaryOp::Sub, a, b);
    Mul mul MulAssign mul_assign for f64 i64 = |a, b| binary("`*`", BinaryOp::Mul, a, b);
    Div div DivAssign div_assign for f64 i64 = |a, b| divide("`/`", a, b);
    Rem rem RemAssign rem_assign for f64 i64 = |a, b| remainder(a, b);
    BitAnd bitand BitAndAssign bitand_assign = |a, b| binary("`&`", BinaryOp::And, a, b);
    BitOr bitor BitOrAssign bitor_assign = |a, b| binary("`|`", BinaryOp::Or, a, b);
    BitXor bitxor BitXorAssign bitxor_assign = |a, b| binary("`^`", BinaryOp::Xor, a, b);
}

impl std::iter::Sum for Tensor {
    fn sum<I: Iterator<Item = Tensor>>(terms: I) -> Tensor {
        terms.reduce(ops::Add::add).unwrap_or_else(|| Tensor::full((), 0))
    }
}

impl ops::Neg for Tensor {
    type Output = Tensor;
    fn neg(self) -> Tensor {
        self.signed("`-`", UnaryOp::Neg)
    }
}

impl ops::Not for Tensor {
    type Output = Tensor;
    fn not(self) -> Tensor {
        attempt("`!`", || match self.layout()?.0 {
            dtype if dtype.is_float() => {
                Err(mistake(format!("needs bools or integers, not {dtype}")))
            }
            _ => self.unary(UnaryOp::Not),
        })
    }
}
