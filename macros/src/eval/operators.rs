//! Operators and casts.

use std::cmp::Ordering;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Rem, Sub};

use tensorweld_ir::{Dim, Operand};

use super::place::Place;
use super::value::{Kind, Value};
use super::{Evaluator, Flow, fail};
use crate::ast::{IntType, Operator, Type};

impl Evaluator<'_> {
    pub(super) fn unary(&mut self, negate: bool, operand: Value) -> Flow<Value> {
        self.stamp();
        Ok(match (negate, operand) {
            (true, Value::Int(value, ty)) => Value::int(Some(-value), ty)?,
            (true, Value::Float(value)) => Value::Float(-value),
            (true, Value::Tensor(tensor)) => Value::Tensor(-tensor),
            (false, Value::Tensor(tensor)) => Value::Tensor(!tensor),
            (false, Value::Bool(value)) => Value::Bool(!value),
            (false, Value::Int(value, Some(ty))) => Value::Int(ty.wrap(!value), Some(ty)),
            (false, Value::Int(_, None)) => return needs_int_type("`!`"),
            (_, operand) => {
                let method = if negate { "neg" } else { "not" };
                self.call_operator(Place::new(operand), method, Vec::new())?
            }
        })
    }

    pub(super) fn binary(&mut self, operator: Operator, left: Value, right: Value) -> Flow<Value> {
        let (left, right) = (left.load(), right.load());
        if let Some(holds) = comparison(operator) {
            return Ok(Value::Bool(holds(left.compare(&right)?)));
        }
        let result = match (&left, &right) {
            (Value::Int(a, ty), Value::Int(b, other)) => {
                Some(integer(operator, *a, *ty, *b, *other)?)
            }
            (Value::Float(a), Value::Float(b)) => arithmetic(operator, *a, *b),
            (Value::Bool(a), Value::Bool(b)) => logic(operator, *a, *b),
            (Value::Str(a), Value::Str(b)) if operator == Operator::Add => {
                self.spend(a.len() + b.len())?;
                Some(Value::Str(format!("{a}{b}").into()))
            }
            (Value::Compound(Kind::Adt(..), _), _) | (_, Value::Compound(Kind::Adt(..), _)) => {
                return self.call_operator(Place::new(left), operator.spelling().1, vec![right]);
            }
            _ => self.recording(|_| Self::recorded(operator, &left, &right))?,
        };
        match result {
            Some(value) => Ok(value),
            None => {
                let (left, right) = (left.type_name(), right.type_name());
                let help = match (&*left, &*right) {
                    ("Param" | "Buffer", _) | (_, "Param" | "Buffer") => {
                        "\nhelp: read it with `get()`"
                    }
                    ("f64", "{integer}") | ("{integer}", "f64") => "\nhelp: convert with `as f64`",
                    _ => "",
                };
                fail!("cannot apply `{}` to `{left}` and `{right}`{help}", operator.spelling().0)
            }
        }
    }

    /// Operators on tensors and sizes.
    fn recorded(operator: Operator, left: &Value, right: &Value) -> Flow<Option<Value>> {
        Ok(match (left, right) {
            (
                Value::Tensor(a),
                Value::Tensor(_) | Value::Float(_) | Value::Int(..) | Value::Dim(_),
            ) => {
                let b = right.clone().get::<Operand>()?;
                arithmetic(operator, *a, b).or_else(|| logic(operator, *a, b))
            }
            (Value::Float(a), Value::Tensor(b)) => arithmetic(operator, *a, *b),
            (Value::Int(..), Value::Tensor(b)) => {
                arithmetic(operator, left.clone().get::<i64>()?, *b)
            }
            (Value::Dim(_) | Value::Int(..), Value::Dim(_) | Value::Int(..)) => {
                let (a, b): (Dim, Dim) = (left.clone().get()?, right.clone().get()?);
                match operator {
                    Operator::Add => Some((a + b).into()),
                    Operator::Sub => Some((a - b).into()),
                    Operator::Mul => Some((a * b).into()),
                    Operator::Div if b == Dim::from(0) => fail!("attempt to divide {a} by zero"),
                    Operator::Div => Some((a / b).into()),
                    _ => None,
                }
            }
            _ => None,
        })
    }
}

fn comparison(operator: Operator) -> Option<fn(Option<Ordering>) -> bool> {
    Some(match operator {
        Operator::Eq => |order| order.is_some_and(Ordering::is_eq),
        Operator::Ne => |order| order.is_none_or(Ordering::is_ne),
        Operator::Lt => |order| order.is_some_and(Ordering::is_lt),
        Operator::Le => |order| order.is_some_and(Ordering::is_le),
        Operator::Gt => |order| order.is_some_and(Ordering::is_gt),
        Operator::Ge => |order| order.is_some_and(Ordering::is_ge),
        _ => return None,
    })
}

fn arithmetic<A, B, R: Into<Value>>(operator: Operator, a: A, b: B) -> Option<Value>
where
    A: Add<B, Output = R> + Sub<B, Output = R> + Mul<B, Output = R>,
    A: Div<B, Output = R> + Rem<B, Output = R>,
{
    match operator {
        Operator::Add => Some((a + b).into()),
        Operator::Sub => Some((a - b).into()),
        Operator::Mul => Some((a * b).into()),
        Operator::Div => Some((a / b).into()),
        Operator::Rem => Some((a % b).into()),
        _ => None,
    }
}

fn logic<A, B>(operator: Operator, a: A, b: B) -> Option<Value>
where
    A: Into<Value> + BitAnd<B, Output = A> + BitOr<B, Output = A> + BitXor<B, Output = A>,
{
    match operator {
        Operator::BitAnd => Some((a & b).into()),
        Operator::BitOr => Some((a | b).into()),
        Operator::BitXor => Some((a ^ b).into()),
        _ => None,
    }
}

fn integer(
    operator: Operator,
    a: i128,
    ty: Option<IntType>,
    b: i128,
    other: Option<IntType>,
) -> Flow<Value> {
    let width = ty.map_or(64, |ty| (ty.max - ty.min).count_ones());
    let distance = u32::try_from(b).ok().filter(|bits| *bits < width);
    let result = match operator {
        Operator::Shl | Operator::Shr if distance.is_none() => {
            fail!("attempt to shift an integer of {width} bits by {b}")
        }
        Operator::Shl => {
            let shifted = distance.map(|bits| a << bits);
            return Value::int(shifted.map(|value| ty.map_or(value, |ty| ty.wrap(value))), ty);
        }
        Operator::Shr => return Value::int(distance.map(|bits| a >> bits), ty),
        Operator::Div | Operator::Rem if b == 0 => fail!("attempt to divide {a} by zero"),
        Operator::Div => a.checked_div(b),
        Operator::Rem => a.checked_rem(b),
        Operator::Add => a.checked_add(b),
        Operator::Sub => a.checked_sub(b),
        Operator::Mul => a.checked_mul(b),
        Operator::BitAnd => Some(a & b),
        Operator::BitOr => Some(a | b),
        _ => Some(a ^ b),
    };
    Value::int(result, ty.or(other))
}

pub(super) fn needs_int_type<T>(what: &str) -> Flow<T> {
    fail!("{what} depends on this integer's type\nhelp: declare it, or add a suffix as in `1_u32`")
}

impl Value {
    /// An integer result, `None` if it overflowed.
    pub(super) fn int(value: Option<i128>, ty: Option<IntType>) -> Flow<Self> {
        let widest = IntType { name: "64 bits", min: IntType::I64.min, max: IntType::USIZE.max };
        let IntType { name, min, max } = ty.unwrap_or(widest);
        match value {
            Some(value) if (min..=max).contains(&value) => Ok(Self::Int(value, ty)),
            Some(value) => fail!("{value} does not fit in {name}"),
            None => fail!("the result does not fit in {name}"),
        }
    }

    pub(super) fn cast(self, ty: &Type) -> Flow<Self> {
        Ok(match (self.load(), ty) {
            (Self::Int(value, _), Type::Int(ty)) => Self::Int(ty.wrap(value), Some(*ty)),
            (Self::Int(value, _), Type::Float) => Self::Float(value as f64),
            (Self::Float(value), Type::Float) => Self::Float(value),
            (Self::Float(value), Type::Int(ty)) => {
                Self::Int((value as i128).clamp(ty.min, ty.max), Some(*ty))
            }
            (Self::Bool(value), Type::Int(ty)) => Self::Int(value.into(), Some(*ty)),
            (Self::Compound(Kind::Adt(_, index), _), Type::Int(ty)) => {
                Self::Int(ty.wrap(index as i128), Some(*ty))
            }
            (Self::Int(..) | Self::Float(_) | Self::Bool(_), _) => {
                fail!("this cast needs its type spelt out\nhelp: write `as f64` or `as usize`")
            }
            (value, Type::Int(_) | Type::Float) => return value.mismatch("a number"),
            // Unsizing, as in `as Box<dyn Layer>`.
            (value, _) => value,
        })
    }
}
