//! Moves work on a concatenation into its parts, where it fuses.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, NodeId, Op};
use crate::record::{emit, replacing};
use crate::{BinaryOp, Tensor};

/// Narrows the parts of a concatenation rather than the whole, so that each can be stored by the
/// kernel that computes it.
pub(super) fn narrow_parts(graph: &Graph) -> Graph {
    let (uses, mut parts) = (graph.uses(), FxHashMap::default());
    replacing(graph, |id, inputs| {
        let node = &graph.nodes[id];
        if matches!(node.op, Op::Concat { .. }) && uses[id] == 1 {
            parts.insert(id, inputs.to_vec());
        }
        let (Op::Cast, Some(own)) =
            (&node.op, node.inputs.first().and_then(|input| parts.get(input)))
        else {
            return Ok(None);
        };
        let whole = &graph.nodes[node.inputs[0]];
        let narrowed: Vec<Tensor> = own.iter().map(|part| part.to_dtype(node.dtype)).collect();
        Ok((node.dtype.size() < whole.dtype.size())
            .then(|| emit(whole.op.clone(), &narrowed, node.dtype, &node.shape)))
    })
}

/// Takes a slice of a sum of paddings term by term. That is the gradient of a sliding window,
/// which then has the shape of its neighbours and fuses with them.
pub(super) fn slice_paddings(graph: &Graph) -> Graph {
    let uses = graph.uses();
    // For each concatenation and each running sum of them, the terms in order.
    let mut terms: FxHashMap<NodeId, Vec<Tensor>> = FxHashMap::default();
    replacing(graph, |id, inputs| {
        let node = &graph.nodes[id];
        let mut own = |number: usize| terms.remove(&node.inputs[number]);
        let found = match node.op {
            Op::Concat { .. } => {
                let padded = emit(node.op.clone(), inputs, node.dtype, &node.shape);
                terms.extend((uses[id] == 1).then(|| (id, vec![padded])));
                return Ok(Some(padded));
            }
            Op::Binary(BinaryOp::Add) => match (own(0), own(1)) {
                (Some(many), Some(one)) | (Some(one), Some(many)) if one.len() == 1 => {
                    [many, one].concat()
                }
                _ => return Ok(None),
            },
            Op::Slice { .. } => {
                let slice = |term| emit(node.op.clone(), &[term], node.dtype, &node.shape);
                let add = |a, b| emit(Op::Binary(BinaryOp::Add), &[a, b], node.dtype, &node.shape);
                return Ok(own(0).and_then(|terms| terms.into_iter().map(slice).reduce(add)));
            }
            _ => return Ok(None),
        };
        terms.extend((uses[id] == 1).then_some((id, found)));
        Ok(None)
    })
}
