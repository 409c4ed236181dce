//! Moves the boundary between turns, so that a turn starts with its product.
//!
//! A product's kernel can do the pointwise work that follows it, but not the work before it. Across
//! the boundary the one is the other. So a turn of a recurrent layer's backward pass, which makes the
//! gates' gradients and then multiplies them, carries those gradients instead and multiplies first.

use std::collections::BTreeSet;

use super::parts::{Parts, Ran};
use crate::analysis::behind_views;
use crate::graph::{NodeId, Op};
use crate::record::Outcome;
use crate::{Dim, Expr, Tensor};

pub(super) fn run(parts: Parts) -> Outcome<Ran> {
    let tail = tail(&parts);
    if tail.is_empty() { prepare_operands(parts) } else { postpone(&parts, &tail) }
}

fn is_light(op: &Op) -> bool {
    op.is_elementwise() || op.is_view()
}

/// Each product with a matrix that all turns share, and the node behind its other operand.
fn products(parts: &Parts) -> Vec<(NodeId, NodeId)> {
    let (body, varies) = (&parts.body, parts.varies());
    let operand = |id: NodeId| match body.nodes[id].inputs[..] {
        [a, b] if varies[a] != varies[b] && matches!(body.nodes[id].op, Op::Matmul { .. }) => {
            Some((id, behind_views(body, if varies[a] { a } else { b })))
        }
        _ => None,
    };
    body.ids().filter_map(operand).collect()
}

/// The products of computed operands that only lead to next carries, with the light work on the way.
fn tail(parts: &Parts) -> BTreeSet<NodeId> {
    let (body, is_carried) = (&parts.body, parts.depends_on(parts.carries));
    let mut tail = BTreeSet::new();
    for (product, _) in products(parts).into_iter().filter(|&(_, operand)| is_carried[operand]) {
        let mut own = BTreeSet::from([product]);
        for id in product + 1..body.nodes.len() {
            if body.nodes[id].inputs.iter().any(|input| own.contains(input)) {
                own.insert(id);
            }
        }
        let can_wait = own.iter().skip(1).all(|&id| is_light(&body.nodes[id].op))
            && !body.outputs[parts.carries..].iter().any(|id| own.contains(id))
            && read_by(parts, &own).iter().all(|&id| id >= parts.operands.len());
        tail.extend(own.into_iter().filter(|_| can_wait));
    }
    tail
}

/// The values from the rest of a turn that these nodes read.
fn read_by(parts: &Parts, nodes: &BTreeSet<NodeId>) -> BTreeSet<NodeId> {
    let (body, varies) = (&parts.body, parts.varies());
    let inputs = nodes.iter().flat_map(|&id| &body.nodes[id].inputs);
    let others = inputs.filter(|&&input| varies[input] && !nodes.contains(&input));
    others.map(|&input| behind_views(body, input)).collect()
}

/// Leaves each turn's tail to the next turn, and the last one's to after the loop.
fn postpone(parts: &Parts, tail: &BTreeSet<NodeId>) -> Outcome<Ran> {
    let Parts { ref body, length, .. } = *parts;
    let (postponed, kept): (Vec<NodeId>, Vec<NodeId>) =
        (0..parts.carries).partition(|&carry| tail.contains(&body.outputs[carry]));
    let next = |carries: &[NodeId]| Vec::from_iter(carries.iter().map(|&id| body.outputs[id]));
    let handed = Vec::from_iter(read_by(parts, tail));

    let mut operands = parts.own_operands();
    let blank = |&id: &NodeId| Tensor::splat(0.0, body.nodes[id].dtype, &body.nodes[id].shape);
    let own = kept.iter().map(|&id| (Some(id), parts.operands[id]));
    operands.carries = handed.iter().map(|id| (None, blank(id))).chain(own).collect();
    let start = if parts.reverse { length - 1 } else { Expr::ZERO };
    let is_first = Tensor::arange(length).eq(Tensor::full((), Dim::from(start)));
    operands.sequences.insert(0, (None, is_first));
    operands.captured.extend(postponed.iter().map(|&id| (None, parts.operands[id])));
    let carries = operands.carries.len();
    let rotated = parts.with(operands, |known, inputs| {
        let mut before = known.clone();
        before.extend(handed.iter().copied().zip(inputs.iter().copied()));
        let values = parts.replay(&mut before, &next(&postponed));
        let first = &inputs[inputs.len() - postponed.len()..];
        for ((&carry, value), &first) in postponed.iter().zip(values).zip(first) {
            known.insert(carry, inputs[carries].where_cond(first, value));
        }
        parts.replay(known, &[&handed, &next(&kept), &body.outputs[parts.carries..]].concat())
    })?;

    let Ran { node, mut results } = rotated.emit()?;
    let (stacked, mut known) = (results.split_off(carries), parts.at_start());
    known.extend(handed.iter().copied().zip(results.iter().copied()));
    let mut last = parts.operands[..parts.carries].to_vec();
    let is_idle = Tensor::full((), Dim::from(length)).eq(0);
    for (&carry, value) in postponed.iter().zip(parts.replay(&mut known, &next(&postponed))) {
        last[carry] = is_idle.where_cond(last[carry], value);
    }
    kept.iter().zip(&results[handed.len()..]).for_each(|(&carry, &value)| last[carry] = value);
    Ok(Ran { node, results: [last, stacked].concat() })
}

/// Carries the operands that only take light work to make from carries, such as a cast to bf16.
fn prepare_operands(parts: Parts) -> Outcome<Ran> {
    let (body, varies) = (&parts.body, parts.varies());
    let mut is_of_carries: Vec<bool> = Vec::new();
    for (id, node) in body.nodes.iter().enumerate() {
        let is_made = is_light(&node.op) && node.inputs.iter().all(|&input| is_of_carries[input]);
        is_of_carries.push(id < parts.carries || !varies[id] || is_made);
    }
    let prepared = products(&parts).into_iter().map(|(_, operand)| operand);
    let prepared = prepared.filter(|&id| id >= parts.carries && is_of_carries[id]);
    let prepared = Vec::from_iter(BTreeSet::from_iter(prepared));
    if prepared.is_empty() {
        return parts.emit();
    }
    let mut operands = parts.own_operands();
    let first = parts.replay(&mut parts.at_start(), &prepared);
    operands.carries.extend(prepared.iter().copied().map(Some).zip(first));
    let rotated = parts.with(operands, |known, _| {
        let mut outputs = parts.replay(known, &body.outputs);
        let mut after = known.clone();
        after.retain(|&id, _| !varies[id]);
        after.extend((0..parts.carries).zip(outputs.iter().copied()));
        outputs.splice(parts.carries..parts.carries, parts.replay(&mut after, &prepared));
        outputs
    })?;
    let mut ran = rotated.emit()?;
    ran.results.drain(parts.carries..parts.carries + prepared.len());
    Ok(ran)
}
