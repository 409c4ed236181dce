//! Rules on elementwise operations. `x + 0.0`, `x * 0.0` and `x - x` stay: they are not what they
//! seem for a negative zero, an infinity or NaN.

use egg::Id;

use super::egraph::{Form, Rewriter, Rule};
use crate::BinaryOp::{Add, And, Div, Mul, Or, Pow, Sub};
use crate::graph::Op;
use crate::{DType, Literal, UnaryOp};

pub(super) const RULES: &[Rule] = &[
    fold_constants,
    drop_neutral_operand,
    absorb_operand,
    cancel_inversions,
    subtract_negation,
    divide_by_power_of_two,
    expand_simple_power,
    decide_selection,
];

const NEG: Op = Op::Unary(UnaryOp::Neg);
const NOT: Op = Op::Unary(UnaryOp::Not);

fn fold_constants(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let first = rewriter.constant(node.inputs[0])?;
    let value = match node.op {
        Op::Unary(op) => op.apply(first, node.dtype),
        Op::Binary(op) => op.apply(first, rewriter.constant(node.inputs[1])?, node.dtype),
        Op::Cast => first.cast(node.dtype),
        Op::Gather => first,
        ref op
            if op.is_view() && node.inputs.iter().all(|&x| rewriter.constant(x) == Some(first)) =>
        {
            first
        }
        _ => return None,
    };
    Some(rewriter.like(node, Op::Const(value), &[]))
}

/// A binary node's other operand and its constant one, which is on the right unless `commutes`.
fn with_constant(rewriter: &Rewriter, node: &Form, commutes: bool) -> Option<(Id, Literal)> {
    let [left, right] = *node.inputs else { return None };
    let swapped = || Some((right, rewriter.constant(left).filter(|_| commutes)?));
    rewriter.constant(right).map(|constant| (left, constant)).or_else(swapped)
}

fn drop_neutral_operand(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let (neutral, commutes) = match node.op {
        Op::Binary(Add) => (-0.0, true),
        Op::Binary(Sub) => (0.0, false),
        Op::Binary(Mul) => (1.0, true),
        Op::Binary(Div | Pow) => (1.0, false),
        Op::Binary(Or) => (0.0, true),
        Op::Binary(And) => (-1.0, true),
        _ => return None,
    };
    let (other, constant) = with_constant(rewriter, node, commutes)?;
    (constant == Literal::of(neutral, node.dtype)).then_some(other)
}

fn absorb_operand(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let absorbing = match node.op {
        Op::Binary(Mul | And) if !node.dtype.is_float() => Literal::Int(0),
        Op::Binary(Or) if node.dtype == DType::Bool => Literal::Int(1),
        _ => return None,
    };
    node.inputs.iter().copied().find(|&input| rewriter.constant(input) == Some(absorbing))
}

fn cancel_inversions(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let is_inversion = node.op == NEG || node.op == NOT;
    is_inversion.then(|| rewriter.operand_of(node.inputs[0], &node.op))?
}

fn subtract_negation(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let opposite = match node.op {
        Op::Binary(Add) => Sub,
        Op::Binary(Sub) => Add,
        _ => return None,
    };
    let negated = rewriter.operand_of(node.inputs[1], &NEG)?;
    Some(rewriter.like(node, Op::Binary(opposite), &[node.inputs[0], negated]))
}

fn divide_by_power_of_two(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    if node.op != Op::Binary(Div) || node.dtype != DType::F32 {
        return None;
    }
    let divisor = rewriter.constant(node.inputs[1])?.as_f32();
    let has_no_fraction = divisor.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - 1;
    if !(has_no_fraction && divisor.is_normal() && divisor.recip().is_normal()) {
        return None;
    }
    let factor = rewriter.like(node, Op::Const(Literal::Float(divisor.recip())), &[]);
    Some(rewriter.like(node, Op::Binary(Mul), &[node.inputs[0], factor]))
}

fn expand_simple_power(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let (Op::Binary(Pow), &[base, exponent]) = (&node.op, &*node.inputs) else { return None };
    let one = Op::Const(Literal::of(1.0, node.dtype));
    match rewriter.constant(exponent)?.as_f32() {
        0.0 => Some(rewriter.like(node, one, &[])),
        2.0 => Some(rewriter.like(node, Op::Binary(Mul), &[base, base])),
        -1.0 => {
            let one = rewriter.like(node, one, &[]);
            Some(rewriter.like(node, Op::Binary(Div), &[one, base]))
        }
        _ => None,
    }
}

fn decide_selection(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let (Op::Select, &[condition, yes, no]) = (&node.op, &*node.inputs) else { return None };
    match rewriter.constant(condition) {
        Some(holds) => Some(if holds.as_i64() != 0 { yes } else { no }),
        None if yes == no => Some(yes),
        None => {
            let opposite = rewriter.operand_of(condition, &NOT)?;
            Some(rewriter.like(node, Op::Select, &[opposite, no, yes]))
        }
    }
}
