//! A kernel's scalar values as terms, which is the same for every target.

use super::term::{Kind, Term, Type};
use crate::kernel::{Guard, Scalar, Value, ValueId};
use crate::{BinaryOp, DType, Expr, Literal, Var};

/// What a target has at hand at one point of a kernel.
pub trait Point {
    fn value(&self, id: ValueId) -> Term;

    /// Any variable but [`Var::Value`].
    fn coordinate(&self, var: Var) -> Term;

    fn index(&self, e: Expr) -> Term {
        Term::index(e, &|var| match var {
            Var::Value(id) => self.value(id).cast(Type::Index),
            var => self.coordinate(var),
        })
    }

    fn holds(&self, guard: &Guard) -> Term {
        Term::all(guard.iter().map(|&bound| self.index(bound).is_non_negative()))
    }
}

/// The value before it [is rounded](is_rounded), unless it comes from memory or from the skeleton.
pub fn evaluate(Value { op, dtype }: &Value, at: &(impl Point + ?Sized)) -> Option<Term> {
    const I64: Type = Type::Value(DType::I64);
    let ty = Type::holding(*dtype);
    Some(match *op {
        Scalar::Const(literal) => Term::literal(literal, *dtype),
        Scalar::Immediate(number) => Term::new(I64, Kind::Immediate(number)),
        Scalar::Index(e) => at.index(e).cast(I64),
        Scalar::Holds(ref guard) => at.holds(guard),
        Scalar::Position { index, extent } => {
            at.value(index).min(at.index(extent - 1).cast(I64)).max(Term::zero(I64))
        }
        Scalar::Unary(op, x) => Term::new(ty, Kind::Unary(op, at.value(x))),
        Scalar::Binary(op, a, b) => at.value(a).binary(op, at.value(b)),
        Scalar::MulAdd(a, b, c) => at.value(a).mul_add(at.value(b), at.value(c)),
        Scalar::Select(holds, a, b) => at.value(holds).select(at.value(a), at.value(b)),
        Scalar::Cast(x) if at.value(x).ty == ty => at.value(x),
        Scalar::Cast(x) => at.value(x).cast(ty),
        Scalar::Field { byte, shift, bits, bias } => {
            let shifted = Term::new(
                Type::Value(DType::U8),
                Kind::ShiftRight(at.value(byte), at.index(shift)),
            );
            let mask = Term::literal(Literal::Int((1 << bits) - 1), DType::U8);
            shifted.binary(BinaryOp::And, mask).cast(ty)
                - Term::literal(Literal::Int(bias.into()), *dtype)
        }
        Scalar::Random(a, b, c) => Term::call("uniform", [a, b, c].map(|id| at.value(id)), ty),
        Scalar::Load { .. }
        | Scalar::Accumulator(_)
        | Scalar::Argument(_)
        | Scalar::Carry(_)
        | Scalar::RowReduce(..)
        | Scalar::Dot { .. }
        | Scalar::Shifted(..) => return None,
    })
}

/// Whether what [`evaluate`] gives must still be rounded to a 16-bit type.
pub fn is_rounded(Value { op, dtype }: &Value) -> bool {
    matches!(dtype, DType::BF16 | DType::F16)
        && matches!(op, Scalar::Unary(..) | Scalar::Binary(..) | Scalar::Cast(_))
}
