//! Shortens the lives of large operands by having the epilogue of a later product or window make them again.
//!
//! An activation feeds one product going forward and another going back. The backward kernel that
//! loads its input anyway can store it a second time, behind its own products, and the first copy
//! is then free as soon as the forward pass has used it.

use std::collections::BTreeSet;

use super::form::{Fused, GroupId, Kind};
use crate::analysis::{bases, shown};
use crate::graph::{NodeId, Op};
use crate::layout::{Placement, Storage};
use crate::target::Device;

/// The fewest kernels, one after another, that the first copy must no longer outlive.
const SHORTEST_SAVING: usize = 4;

pub fn rematerialize(mut fused: Fused, device: &Device) -> Fused {
    let count = fused.homes.len();
    let products =
        fused.groups.iter().enumerate().filter_map(|(group, own)| match own.space.kind {
            Kind::Epilogue(anchor)
                if matches!(
                    fused.node(anchor).op,
                    Op::Matmul { .. } | Op::GroupedMatmul { .. } | Op::Window(_)
                ) =>
            {
                (!own.members.is_empty()).then_some((group, anchor))
            }
            _ => None,
        });
    let products: Vec<(GroupId, NodeId)> = products.collect();
    let loads_of = |&(group, _): &(GroupId, NodeId)| {
        let stored = fused.groups[group].members.iter().filter(|&&id| fused.is_stored(id));
        stored
            .flat_map(|&id| leaves(&fused, id))
            .filter(|&id| fused.homes[id] != Some(group))
            .collect()
    };
    let loads: Vec<BTreeSet<NodeId>> = products.iter().map(loads_of).collect();

    for (user, anchor, side) in
        products.iter().flat_map(|&(user, anchor)| [0, 1].map(|side| (user, anchor, side)))
    {
        let Some(&operand) = fused.node(anchor).inputs.get(side) else { continue };
        let mut views =
            std::iter::successors(Some(operand), |&view| shown(&fused.laid.graph, view));
        let Some(base) = views.find(|&id| fused.is_stored(id)) else { continue };
        let (Some(home), Some(placement)) =
            (fused.homes[base], fused.laid.placements[base].clone())
        else {
            continue;
        };
        let buffer = fused.laid.buffers[placement.buffer].clone();
        let is_large = buffer.storage == Storage::Temporary
            && buffer.bytes.at_bounds() >= device.launch_bytes();
        if !is_large || !is_pointwise(&fused.node(base).op) {
            continue;
        }
        let needed = leaves(&fused, base);
        let host = products.iter().zip(&loads).find(|&(&(host, _), loads)| {
            let own = &fused.groups[host];
            host != user
                && own.space.points == fused.node(base).count()
                && (fused.groups[home].level + SHORTEST_SAVING..=fused.groups[user].level)
                    .contains(&own.level)
                && needed.is_subset(loads)
                && !fused.feeds(user, host, false)
        });
        let Some((&(host, _), _)) = host else { continue };
        fused.laid.buffers.push(buffer);
        let placement = Placement { buffer: fused.laid.buffers.len() - 1, ..placement };
        let again = fused.laid.push(fused.node(base).clone(), Some(placement));
        fused.laid.graph.nodes[anchor].inputs[side] = same_view(&mut fused, operand, base, again);
        fused.make_room();
        fused.admit(again, host, 0);
        fused.connect(host, user);
    }
    if fused.homes.len() > count { sorted(fused, count) } else { fused }
}

fn is_pointwise(op: &Op) -> bool {
    op.is_elementwise() || matches!(op, Op::Random { .. })
}

/// What computing the node starts from: values in memory, and others that are not pointwise.
fn leaves(fused: &Fused, id: NodeId) -> BTreeSet<NodeId> {
    let (mut found, mut seen, mut stack) = (BTreeSet::new(), BTreeSet::new(), vec![id]);
    while let Some(next) = stack.pop() {
        let node = fused.node(next);
        if matches!(node.op, Op::Const(_) | Op::Size(_) | Op::Iota) || !seen.insert(next) {
            continue;
        }
        let is_computed = is_pointwise(&node.op) || node.op == Op::PartialSums;
        if is_computed && (next == id || !fused.is_stored(next)) {
            stack.extend(node.inputs.iter().flat_map(|&input| bases(&fused.laid.graph, input)));
        } else {
            found.insert(next);
        }
    }
    found
}

/// What `view` shows of `old`, of `new`.
fn same_view(fused: &mut Fused, view: NodeId, old: NodeId, new: NodeId) -> NodeId {
    if view == old {
        return new;
    }
    let source = shown(&fused.laid.graph, view).expect("`old` lies behind it");
    let own = same_view(fused, source, old, new);
    fused.laid.push(fused.node(view).renumbered(|id| if id == source { own } else { id }), None)
}

/// The same in topological order, with each node from `count` on just ahead of its one user.
fn sorted(fused: Fused, count: usize) -> Fused {
    let Fused { laid: old, mut groups, homes, reach } = fused;
    let mut order = Vec::with_capacity(homes.len());
    for id in 0..count {
        let (start, mut pending) = (order.len(), vec![id]);
        while let Some(next) = pending.pop() {
            order.insert(start, next);
            pending.extend(old.graph.nodes[next].inputs.iter().filter(|&&input| input >= count));
        }
    }
    let (mut laid, mut moved) = (old.emptied(), vec![0; homes.len()]);
    order.iter().for_each(|&id| moved[id] = laid.copy_node(&old, id, &moved));
    laid.finish_copy(&old, &moved);
    for group in &mut groups {
        group.members.iter_mut().for_each(|member| *member = moved[*member]);
        if let Kind::Scan(anchor, _) | Kind::Epilogue(anchor) | Kind::Alone(anchor) =
            &mut group.space.kind
        {
            *anchor = moved[*anchor];
        }
    }
    let (homes, reach) = order.iter().map(|&id| (homes[id], reach[id])).unzip();
    Fused { laid, groups, homes, reach }
}
