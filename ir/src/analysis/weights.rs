//! Values that are a few steps away from state, as weights are.

use super::positions::behind_views;
use super::sizes::product;
use crate::graph::{Graph, Grouping, Node, NodeId, Op};
use crate::kernel::Product;
use crate::target::{Problem, Target};
use crate::{BinaryOp, Expr, Quantization};

/// Whether the node is a few views and elementwise operations away from states that `accepts`.
pub(crate) fn is_from_state(graph: &Graph, id: NodeId, accepts: &dyn Fn(usize) -> bool) -> bool {
    steps_from_state(graph, id, accepts).is_some()
}

/// The nodes that one which [`is_from_state`] is made of.
fn steps_from_state(
    graph: &Graph,
    id: NodeId,
    accepts: &dyn Fn(usize) -> bool,
) -> Option<Vec<NodeId>> {
    const MOST_STEPS: usize = 64;
    let (mut steps, mut has_state) = (vec![id], false);
    for next in 0..MOST_STEPS {
        let Some(node) = steps.get(next).map(|&step| &graph.nodes[step]) else {
            return has_state.then_some(steps);
        };
        match node.op {
            _ if node.count().as_const().is_none() => break,
            Op::Read(state) if accepts(state) => has_state = true,
            Op::Slice { start, .. } if start.as_const().is_none() => break,
            Op::Const(_) | Op::Iota | Op::Table(_) | Op::Decode(_) => {}
            ref op if op.is_view() || op.is_elementwise() => {}
            _ => break,
        }
        for &input in &node.inputs {
            steps.extend((!steps.contains(&input)).then_some(input));
        }
    }
    None
}

/// Whether the node is a few cheap operations, element by element, away from fewer bytes of state
/// that the graph does not write, as a quantised weight is. Storing it would undo the saving, so the
/// kernels that read it compute it, products included.
pub(crate) fn is_unpacked(graph: &Graph, id: NodeId) -> bool {
    let Some(steps) = steps_from_state(graph, id, &|state| !graph.writes_to(state)) else {
        return false;
    };
    let nodes = || steps.iter().map(|&step| &graph.nodes[step]);
    let states = || nodes().filter(|node| matches!(node.op, Op::Read(_)));
    let (own, bytes) = (&graph.nodes[id], |node: &Node| node.bytes().at_bounds());
    !matches!(graph.nodes[behind_views(graph, id)].op, Op::Read(_) | Op::Concat { .. })
        && !nodes().any(|node| matches!(node.op, Op::Unary(_) | Op::Binary(BinaryOp::Pow)))
        && states().map(bytes).sum::<i64>() < bytes(own)
        && states().any(|state| 2 * state.count().at_bounds() >= own.count().at_bounds())
}

/// Whether the product is one that can compute its right operand as it goes.
pub(crate) fn can_unpack_operand(graph: &Graph, id: NodeId) -> bool {
    let (node, right) = (&graph.nodes[id], graph.nodes[id].inputs[1]);
    let is_one_weight = match node.op {
        Op::GroupedMatmul { grouping, .. } => grouping == Grouping::Rows,
        _ => node.inputs.len() == 2 && graph.nodes[right].shape[0] == Expr::ONE,
    };
    is_one_weight && is_unpacked(graph, behind_views(graph, right))
}

/// Whether the operand's last axis is not the last of what it is made from.
pub(crate) fn is_transposed(graph: &Graph, mut id: NodeId) -> bool {
    let mut transposed = false;
    loop {
        let node = &graph.nodes[id];
        match &node.op {
            Op::Reshape | Op::Cast | Op::Broadcast | Op::Slice { .. } => {}
            Op::Permute(order) => transposed ^= order.last() != Some(&(order.len() - 1)),
            _ => return transposed,
        }
        id = node.inputs[0];
    }
}

/// Whether a matmul's time goes in reading one matrix, so that it is not tiled: it has a vector on
/// one side, or [is a matvec](as_matvec).
pub(crate) fn is_streamed(graph: &Graph, id: NodeId, target: &dyn Target) -> bool {
    let product = product(graph, id);
    let has_vector = product.m == Expr::ONE || product.n == Expr::ONE;
    !is_quantised(graph, id, target) && (has_vector || as_matvec(graph, id, target).is_some())
}

/// If the right operand of a plain product is whole rows of a quantised weight, cast to its type, their format.
fn quantised_rows(graph: &Graph, id: NodeId) -> Option<Quantization> {
    let (node, right) = (&graph.nodes[id], graph.nodes[id].inputs[1]);
    let cast = &graph.nodes[behind_views(graph, right)];
    let codes = (cast.op == Op::Cast).then(|| &graph.nodes[behind_views(graph, cast.inputs[0])])?;
    let Op::Decode(format) = codes.op else { return None };
    let suits = matches!(node.op, Op::Matmul { .. })
        && codes.shape[1] == product(graph, id).k
        && is_transposed(graph, right)
        && can_unpack_operand(graph, id);
    suits.then_some(format)
}

pub(crate) fn has_quantised_rows(graph: &Graph, id: NodeId) -> bool {
    quantised_rows(graph, id).is_some()
}

/// Whether the target takes the product as a [`Problem::Quantised`].
pub(crate) fn is_quantised(graph: &Graph, id: NodeId, target: &dyn Target) -> bool {
    quantised_rows(graph, id).is_some_and(|format| {
        let product = product(graph, id);
        // A matvec widens plain bytes as fast as they arrive, and takes in the norm before it too.
        let is_matvec = format == Quantization::Int8 && product.m == Expr::ONE;
        !is_matvec && target.best(&Problem::Quantised(product)).is_some()
    })
}

/// If the target has a matvec for this matmul, which operand is the matrix: a weight whose rows lie
/// along k.
pub(crate) fn as_matvec(graph: &Graph, id: NodeId, target: &dyn Target) -> Option<usize> {
    let (own, inputs) = (product(graph, id), &graph.nodes[id].inputs);
    let side = usize::from(own.n != Expr::ONE || own.m == Expr::ONE);
    let product = if side == 0 { Product { m: own.n, n: own.m, ..own } } else { own };
    let is_weight = |state| product.m == Expr::ONE || !graph.writes_to(state);
    let is_matvec = product.batch == Expr::ONE
        && inputs.len() == 2
        && target.best(&Problem::Matvec { product, matrices: 1, reduces: false }).is_some()
        && is_transposed(graph, inputs[side]) == (side == 1)
        && is_from_state(graph, inputs[side], &is_weight);
    is_matvec.then_some(side)
}
