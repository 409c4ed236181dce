//! Weights that are kept narrower than they are used, such as quantised ones. Storing their wide form
//! would undo the saving, so the kernels that read them widen them, products included.

use rustc_hash::FxHashMap;

use super::Target;
use super::index::{follow, holds_still, is_simple_view, steps_from_state};
use super::lower::copied;
use crate::graph::{Graph, Node, NodeId, Op};
use crate::record::emit;
use crate::{BinaryOp, DType, Expr, Tensor};

/// Whether the node is a few cheap operations, element by element, away from fewer bytes of state
/// that holds still.
pub(super) fn is_unpacked(graph: &Graph, id: NodeId) -> bool {
    let Some(steps) = steps_from_state(graph, id, &|state| holds_still(graph, state)) else {
        return false;
    };
    let nodes = || steps.iter().map(|&step| &graph.nodes[step]);
    let states = || nodes().filter(|node| matches!(node.op, Op::Read(_)));
    let bytes = |node: &Node| node.count().typical() * node.dtype.size() as i64;
    let own = &graph.nodes[id];
    !matches!(graph.nodes[follow(graph, id, Expr::ZERO).0].op, Op::Read(_) | Op::Concat { .. })
        && !nodes().any(|node| matches!(node.op, Op::Unary(_) | Op::Binary(BinaryOp::Pow)))
        && states().map(bytes).sum::<i64>() < bytes(own)
        && states().any(|state| 2 * state.count().typical() >= own.count().typical())
}

/// Whether the product computes its right operand as it goes.
pub(super) fn unpacks_operand(graph: &Graph, id: NodeId, target: &dyn Target) -> bool {
    let &[_, right] = &graph.nodes[id].inputs[..] else { return false };
    target.unpacks_operands()
        && graph.nodes[right].shape[0] == Expr::ONE
        && is_unpacked(graph, follow(graph, right, Expr::ZERO).0)
}

/// An unpacked matrix in f32, without the rounding to 16 bits that only tensor cores need. For a
/// product with one vector, that rounding would take as long as the rest of the unpacking.
pub(super) fn unrounded(graph: &Graph, id: NodeId) -> Option<Tensor> {
    let node = &graph.nodes[id];
    let &[source] = &node.inputs[..] else { return None };
    if is_simple_view(&node.op) {
        return Some(emit(node.op.clone(), &[unrounded(graph, source)?], DType::F32, &node.shape));
    }
    (node.op == Op::Cast && graph.nodes[source].dtype == DType::F32 && is_unpacked(graph, id))
        .then(|| copied(graph, source, &mut FxHashMap::default()))
}
