//! Keys and values that a model repeats for each group of query heads are read once, where they lie.

use crate::graph::{Graph, NodeId, Op};
use crate::record::rebuild;
use crate::tensor::attention::Attending;
use crate::{Expr, Tensor};

pub(super) fn share_repeated(graph: &Graph) -> Graph {
    let repeated = |id: NodeId| {
        let Op::Attention(op) = &graph.nodes[id].op else { return None };
        let operands = op.operands(&graph.nodes[id].inputs);
        let ((k, heads), (v, same)) = (source(graph, operands.k)?, source(graph, operands.v)?);
        (heads == same).then_some((op, [k, v], heads))
    };
    if graph.ids().all(|id| repeated(id).is_none()) {
        return graph.clone();
    }
    let replace = |id: NodeId, moved: &[Tensor]| {
        let (op, sources, heads) = repeated(id)?;
        let inputs = Vec::from_iter(graph.nodes[id].inputs.iter().map(|&input| moved[input]));
        let mut attention = Attending::of(op, &inputs);
        let operands = [&mut attention.operands.k, &mut attention.operands.v];
        for (operand, source) in operands.into_iter().zip(sources) {
            let (dtype, mut shape) = operand.layout().ok()?;
            shape[1] = heads;
            *operand = moved[source].to_dtype(dtype).reshaped(&shape);
        }
        let results = attention.record(1).ok()?;
        // Nothing but its results reads the operation itself.
        Some([&results[..1], &results].concat())
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// If `[batch, heads, positions, width]` has each head of another node several times in a row, perhaps
/// in another type: that node, and its heads.
fn source(graph: &Graph, operand: NodeId) -> Option<(NodeId, Expr)> {
    let (shape, mut node) = (&graph.nodes[operand].shape, &graph.nodes[operand]);
    let mut casts = 0;
    while matches!(node.op, Op::Reshape | Op::Cast) {
        casts += usize::from(node.op == Op::Cast);
        node = &graph.nodes[node.inputs[0]];
    }
    let source = *node.inputs.first().filter(|_| node.op == Op::Broadcast && casts <= 1)?;
    let own = &graph.nodes[source].shape;
    let stretched = (0..own.len()).filter(|&axis| own[axis] != node.shape[axis]);
    let [axis] = Vec::from_iter(stretched)[..] else { return None };
    let is_of_heads = Expr::product(&own[axis + 1..]) == shape[2] * shape[3];
    let group = node.shape[axis].as_const().filter(|&group| group > 0 && is_of_heads)?;
    Some((source, shape[1].exact_div(group)?))
}
