//! Rules on views. Each leaves fewer of them between a value and its reader.

use egg::Id;

use super::egraph::{Form, Rewriter, Rule};
use crate::Expr;
use crate::graph::Op;

pub(super) const RULES: &[Rule] = &[
    drop_idle_view,
    compose_views,
    permute_unit_axes,
    slice_broadcast,
    slice_concatenation,
    rejoin_slices,
];

fn drop_idle_view(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let is_idle = match &node.op {
        Op::Reshape | Op::Broadcast | Op::Concat { .. } => true,
        Op::Slice { start, .. } => *start == Expr::ZERO,
        Op::Flip { axis } => node.shape[*axis] == Expr::ONE,
        _ => false,
    };
    let [input] = *node.inputs else { return None };
    (is_idle && rewriter.form(input).shape == node.shape).then_some(input)
}

fn compose_views(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let inner = node.op.is_view().then(|| rewriter.form(node.inputs[0]))?;
    let op = match (&node.op, &inner.op) {
        (Op::Reshape, Op::Reshape) | (Op::Broadcast, Op::Broadcast) => node.op.clone(),
        (Op::Permute(second), Op::Permute(first)) => {
            Op::Permute(second.iter().map(|&axis| first[axis]).collect())
        }
        (&Op::Slice { axis, start }, &Op::Slice { axis: own, start: earlier }) if axis == own => {
            Op::Slice { axis, start: earlier + start }
        }
        (Op::Flip { .. }, own) if *own == node.op => return Some(inner.inputs[0]),
        _ => return None,
    };
    Some(rewriter.like(node, op, &inner.inputs))
}

/// A permutation that moves only axes of size one moves no element.
fn permute_unit_axes(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let Op::Permute(order) = &node.op else { return None };
    let long = order.iter().zip(&node.shape).filter(|&(_, &size)| size != Expr::ONE);
    long.map(|(axis, _)| axis).is_sorted().then(|| rewriter.like(node, Op::Reshape, &node.inputs))
}

fn slice_broadcast(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let (Op::Slice { axis, .. } | Op::Flip { axis }) = node.op else { return None };
    let source = rewriter.operand_of(node.inputs[0], &Op::Broadcast)?;
    let is_stretched = rewriter.form(source).shape[axis] == Expr::ONE;
    is_stretched.then(|| rewriter.like(node, Op::Broadcast, &[source]))
}

/// A slice that lies within one part of a concatenation is a slice of that part.
fn slice_concatenation(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let Op::Slice { axis, mut start } = node.op else { return None };
    let whole = Some(rewriter.form(node.inputs[0])).filter(|x| x.op == Op::Concat { axis })?;
    for &part in whole.inputs.iter() {
        let length = rewriter.form(part).shape[axis];
        if start.is_non_negative() && (length - start - node.shape[axis]).is_non_negative() {
            return Some(rewriter.like(node, Op::Slice { axis, start }, &[part]));
        }
        start = start - length;
    }
    None
}

/// Consecutive slices of one tensor, joined again, are one slice of it.
fn rejoin_slices(rewriter: &mut Rewriter, node: &Form) -> Option<Id> {
    let Op::Concat { axis } = node.op else { return None };
    let first = rewriter.form(node.inputs[0]);
    let Op::Slice { mut start, .. } = first.op else { return None };
    for &part in node.inputs.iter() {
        if rewriter.operand_of(part, &Op::Slice { axis, start }) != Some(first.inputs[0]) {
            return None;
        }
        start = start + rewriter.form(part).shape[axis];
    }
    Some(rewriter.like(node, first.op.clone(), &first.inputs))
}
