//! Shortens the lives of large operands by having a later product's epilogue make them again.
//!
//! An activation feeds one product going forward and another going back. The backward kernel that
//! loads its input anyway can store it a second time, behind its own products, and the first copy
//! is then free as soon as the forward pass has used it.

use std::collections::BTreeSet;

use super::Target;
use super::group::{GroupId, Groups, Kind};
use super::index::{bases, follow};
use super::layout::{Layout, Storage};
use crate::Expr;
use crate::graph::{NodeId, Op};

/// The fewest kernels, one after another, that the first copy must no longer outlive.
const SHORTEST_SAVING: usize = 4;

pub(super) fn remake_operands(layout: &mut Layout, groups: &mut Groups, target: &dyn Target) {
    let is_product = |id: NodeId| matches!(layout.graph.nodes[id].op, Op::Matmul { .. });
    let products = groups.all.iter().enumerate().filter_map(|(group, own)| match own.space.kind {
        Kind::Epilogue(anchor) if is_product(anchor) && !own.members.is_empty() => {
            Some((group, anchor))
        }
        _ => None,
    });
    let products: Vec<(GroupId, NodeId)> = products.collect();
    let loads: Vec<BTreeSet<NodeId>> = (products.iter())
        .map(|&(group, anchor)| {
            let stored =
                groups.all[group].members.iter().filter(|&&id| layout.placements[id].is_some());
            let mut leaves: BTreeSet<_> = stored.flat_map(|&id| leaves(layout, id)).collect();
            leaves.retain(|&id| id != anchor && groups.homes[id] != Some(group));
            leaves
        })
        .collect();

    for &(user, anchor) in &products {
        for side in 0..2 {
            let operand = layout.graph.nodes[anchor].inputs[side];
            let base = follow(&layout.graph, operand, Expr::ZERO).0;
            let (node, Some(home), Some(placement)) =
                (&layout.graph.nodes[base], groups.homes[base], &layout.placements[base])
            else {
                continue;
            };
            let Storage::Temporary(bytes) = layout.storage[placement.buffer] else { continue };
            if !is_pointwise(&node.op) || bytes.typical() < target.launch_bytes() {
                continue;
            }
            let needed = leaves(layout, base);
            let host = products.iter().zip(&loads).find(|&(&(host, _), loads)| {
                host != user
                    && groups.all[host].space.points == node.count()
                    && groups.all[host].level >= groups.all[home].level + SHORTEST_SAVING
                    && groups.all[host].level <= groups.all[user].level
                    && needed.is_subset(loads)
                    && !groups.feeds(user, host, false)
            });
            let Some((&(host, _), _)) = host else { continue };
            let again = layout.duplicate(base);
            groups.make_room(&layout.graph);
            groups.admit(&layout.graph, again, host);
            layout.graph.nodes[anchor].inputs[side] = same_view(layout, operand, base, again);
            groups.make_room(&layout.graph);
            groups.connect(host, user);
        }
    }
}

fn is_pointwise(op: &Op) -> bool {
    matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Cast | Op::Select | Op::Random { .. })
}

/// What computing the node starts from: values in memory, and others that are not pointwise.
fn leaves(layout: &Layout, id: NodeId) -> BTreeSet<NodeId> {
    let graph = &layout.graph;
    let (mut found, mut seen, mut stack) = (BTreeSet::new(), BTreeSet::new(), vec![id]);
    while let Some(next) = stack.pop() {
        let node = &graph.nodes[next];
        if matches!(node.op, Op::Const(_) | Op::Size(_) | Op::Iota) || !seen.insert(next) {
            continue;
        }
        let is_computed = is_pointwise(&node.op) || node.op == Op::StripSums;
        if is_computed && (next == id || layout.placements[next].is_none()) {
            stack.extend(node.inputs.iter().flat_map(|&input| bases(graph, input)));
        } else {
            found.insert(next);
        }
    }
    found
}

/// What `view` shows of `old`, of `new`.
fn same_view(layout: &mut Layout, mut view: NodeId, old: NodeId, new: NodeId) -> NodeId {
    let mut steps = Vec::new();
    while view != old {
        steps.push(layout.graph.nodes[view].clone());
        view = layout.graph.nodes[view].inputs[0];
    }
    steps.into_iter().rev().fold(new, |input, mut step| {
        step.inputs = vec![input];
        layout.add(step)
    })
}
