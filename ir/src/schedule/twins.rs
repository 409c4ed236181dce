//! Two products of one operand whose results meet point by point, such as a gate and what it gates,
//! as one kernel. Each of its tiles holds the same columns of both, so neither result need be stored
//! for the other to use, and the weights stay where they are.

use super::Target;
use super::group::{Group, Kind};
use super::index::product;
use super::layout::{Demand, Layout};
use crate::Expr;
use crate::graph::{Graph, NodeId, Op};

/// The product that the group computes beside its own.
pub(super) fn twin(graph: &Graph, group: &Group) -> Option<NodeId> {
    let is_twin = |&id: &NodeId| {
        matches!(graph.nodes[id].op, Op::Matmul { .. }) && group.space.kind != Kind::Epilogue(id)
    };
    group.members.iter().copied().find(is_twin)
}

/// Whether one kernel can compute the products of both groups.
pub(super) fn are_twins(layout: &Layout, groups: [&Group; 2], target: &dyn Target) -> bool {
    let graph = &layout.graph;
    let [first, second] = groups.map(|group| {
        let Kind::Epilogue(id) = group.space.kind else { return None };
        let node = &graph.nodes[id];
        let (Op::Matmul { splits: 1, .. }, &[left, right]) = (&node.op, &node.inputs[..]) else {
            return None;
        };
        // Column sums have fixed the tile.
        let has_sums = group.members.iter().any(|&id| graph.nodes[id].op == Op::StripSums);
        let is_plain = !has_sums
            && node.shape[0] == Expr::ONE
            && twin(graph, group).is_none()
            && layout.strided(left, Demand::Matrices).is_some();
        let (.., strides) = layout.strided(right, Demand::Matrices).filter(|_| is_plain)?;
        Some((product(graph, id), left, strides))
    });
    target.pairs_products() && first.is_some() && first == second
}
