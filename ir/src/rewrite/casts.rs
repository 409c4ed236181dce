//! Rules on casts. One that rounds is never removed.

use egg::Id;

use super::egraph::{Form, Rewriter, Rule};
use crate::DType;
use crate::graph::Op;

pub(super) const RULES: &[Rule] = &[drop_idle_cast, skip_widening, narrow_before_view];

/// How many views a round trip is followed through.
const MOST_VIEWS: usize = 6;

fn drop_idle_cast(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let input = node.inputs[0];
    (node.op == Op::Cast && rewriter.form(input).dtype == node.dtype).then_some(input)
}

/// Whether every element of `from` is one of `to`.
fn is_exact(from: DType, to: DType) -> bool {
    match (from, to) {
        (DType::Bool, _) | (DType::BF16 | DType::F16, DType::F32) => true,
        _ => from.is_integer() && to.is_integer() && from.size() < to.size(),
    }
}

/// A cast of an exact cast starts from the original.
fn skip_widening(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let wide = (node.op == Op::Cast).then(|| rewriter.form(node.inputs[0]))?;
    let original = rewriter.operand_of(node.inputs[0], &Op::Cast)?;
    let is_lossless = is_exact(rewriter.form(original).dtype, wide.dtype);
    is_lossless.then(|| rewriter.like(node, Op::Cast, &[original]))
}

/// Narrowing goes before a reshape or a permutation, where whatever makes the value can do it, and
/// before other views if it then meets the widening that it undoes.
fn narrow_before_view(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let view = (node.op == Op::Cast).then(|| rewriter.form(node.inputs[0]))?;
    let moves = match view.op {
        Op::Reshape | Op::Permute(_) => node.dtype.size() < view.dtype.size(),
        ref op => op.is_view() && was_widened(rewriter, &view, node.dtype, MOST_VIEWS),
    };
    if !moves {
        return None;
    }
    let narrowed = |&part: &Id| {
        let shape = rewriter.form(part).shape.clone();
        rewriter.add(Op::Cast, &[part], node.dtype, &shape)
    };
    let parts: Vec<Id> = view.inputs.iter().map(narrowed).collect();
    Some(rewriter.like(node, view.op.clone(), &parts))
}

/// Whether all of the node's elements are constants or were `dtype` before an exact cast.
fn was_widened(rewriter: &Rewriter, node: &Form, dtype: DType, views: usize) -> bool {
    match &node.op {
        Op::Const(_) => true,
        Op::Cast => rewriter.form(node.inputs[0]).dtype == dtype && is_exact(dtype, node.dtype),
        op if op.is_view() && views > 0 => node
            .inputs
            .iter()
            .all(|&part| was_widened(rewriter, &rewriter.form(part), dtype, views - 1)),
        _ => false,
    }
}
