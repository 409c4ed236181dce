//! A kernel's scalar values as terms, which is the same for every target.

use super::block::Block;
use super::term::{Kind, Term, Type};
use crate::kernel::{Function, Guard, Scalar, Value, ValueId};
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

impl Function {
    /// Gives each of its values a variable whose name starts with `prefix`, and gives the results.
    pub fn inline(&self, block: &mut Block, prefix: &str, arguments: &[Term]) -> Vec<Term> {
        let mut made = Values(Vec::new());
        for (id, value) in self.values.iter().enumerate() {
            let term = made.next(value, arguments);
            made.0.push(block.define(format!("{prefix}{id}"), term));
        }
        self.results.iter().map(|&id| made.value(id)).collect()
    }
}

/// The values of a region so far.
pub(super) struct Values(pub Vec<Term>);

impl Values {
    pub fn next(&self, value: &Value, arguments: &[Term]) -> Term {
        let exact = match value.op {
            Scalar::Argument(number) => arguments[number].clone(),
            _ => evaluate(value, self).expect("a region is scalar arithmetic"),
        };
        if is_rounded(value) { exact.rounded(value.dtype) } else { exact }
    }
}

impl Point for Values {
    fn value(&self, id: ValueId) -> Term {
        self.0[id as usize].clone()
    }

    fn coordinate(&self, var: Var) -> Term {
        unreachable!("a region does not have {var:?}")
    }
}
