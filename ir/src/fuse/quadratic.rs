//! The values that have an element for each query and key of an attention, which its kernels compute.

use rustc_hash::FxHashSet;

use crate::analysis::{MOST_QUADRATIC_BYTES, ingredients, modifier_point};
use crate::graph::{Graph, Modifier, NodeId, Op};
use crate::{Expr, Var};

/// A bias of more operations than this may be stored, if that is faster.
const MOST_OPERATIONS: usize = 12;

/// Those that are not stored whatever it would save, so that memory stays linear in the length.
pub(crate) fn never_stored(graph: &Graph) -> FxHashSet<NodeId> {
    let is_quadratic = |flat: Expr| flat.uses(Var::Row) && flat.uses(Var::Col);
    let mut all = FxHashSet::default();
    for node in &graph.nodes {
        let (Op::Attention(own) | Op::AttentionGrad(own)) = &node.op else { continue };
        for (kind, id) in own.operands(&node.inputs).modifiers {
            let point = modifier_point(&graph.nodes[id].shape);
            let found = ingredients(graph, id, point, &is_quadratic).into_iter();
            let found = Vec::from_iter(found.filter(|own| is_quadratic(own.1)).map(|own| own.0));
            let operations = found.iter().filter(|&&id| !graph.nodes[id].op.costs_nothing());
            let is_light = || operations.count() <= MOST_OPERATIONS;
            if matches!(kind, Modifier::Mask | Modifier::Factor)
                || kind == Modifier::Score && is_light()
            {
                all.extend(found);
            } else if kind == Modifier::Score {
                let is_huge =
                    |&id: &NodeId| graph.nodes[id].bytes().at_bounds() > MOST_QUADRATIC_BYTES;
                all.extend(found.into_iter().filter(is_huge));
            }
        }
    }
    all
}
