//! A few products of one operand whose results meet point by point, such as a gate and what it gates,
//! as one kernel. Each of its tiles holds the same columns of all, so no result need be stored
//! for another to use, and the weights stay where they are.

use super::form::{Fused, GroupId, Kind};
use crate::Expr;
use crate::analysis::product;
use crate::graph::Op;
use crate::layout::Operand;
use crate::target::{Problem, Target};

/// Whether one kernel can compute the products of both groups.
pub(super) fn can_pair(fused: &Fused, groups: [GroupId; 2], target: &dyn Target) -> bool {
    let [first, second] = groups.map(|group| {
        let Kind::Epilogue(id) = fused.groups[group].space.kind else { return None };
        let node = fused.node(id);
        let (
            Op::Matmul { splits: 1, .. },
            [Operand::Strided { .. }, Operand::Strided { strides, .. }],
        ) = (&node.op, &fused.laid.operands[&id][..])
        else {
            return None;
        };
        // Column sums have fixed the tile.
        let has_sums =
            fused.groups[group].members.iter().any(|&id| fused.node(id).op == Op::PartialSums);
        (!has_sums && node.shape[0] == Expr::ONE)
            .then(|| (product(&fused.laid.graph, id), node.inputs[0], strides))
    });
    let count = groups.iter().map(|&group| 1 + fused.paired(group).len() as i64).sum();
    let is_offered = |each| {
        let as_pair = count == 2 && target.best(&Problem::PairOfProducts(each)).is_some();
        as_pair || target.best(&Problem::Gates { each, count }).is_some()
    };
    first == second && first.is_some_and(|(product, ..)| is_offered(product))
}
