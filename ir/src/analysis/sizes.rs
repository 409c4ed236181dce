//! The sizes of heavy operations, as targets and kernels take them.

use super::positions::Lines;
use crate::Expr;
use crate::graph::{Graph, Grouping, Modifier, NodeId, Op};
use crate::kernel::{AttentionShape, Product};

/// Of a matmul's first term, or of a matvec.
pub(crate) fn product(graph: &Graph, id: NodeId) -> Product {
    let node = &graph.nodes[id];
    let a = &graph.nodes[node.inputs[0]];
    let (batch, m, n, k, tf32, splits) = match node.op {
        Op::Matmul { tf32, splits } => {
            (a.shape[0], a.shape[1], node.shape[2], a.shape[2], tf32, splits)
        }
        Op::GroupedMatmul { tf32, grouping } => {
            let blocks = graph.nodes[node.inputs[2]].shape[0];
            let k = match grouping {
                Grouping::Rows => a.shape[2],
                Grouping::Sums => a.shape[2].exact_div(blocks).unwrap_or(a.shape[2] / blocks),
            };
            (node.shape[0], a.shape[1], node.shape[2], k, tf32, 1)
        }
        _ => (Expr::ONE, a.shape[0], node.shape[1], a.shape[1], false, 1),
    };
    Product { batch, m, n, k, dtype: a.dtype, tf32, splits }
}

/// The lines that a legal reduction or prefix scan runs along.
pub(crate) fn lines_of(graph: &Graph, id: NodeId) -> Lines {
    let inputs = &graph.nodes[id].inputs;
    Lines::of(&graph.nodes[inputs[inputs.len() - 1]].shape, 1, 2)
}

/// Of attention or its gradient, if a kernel can be described for it.
pub(crate) fn attention_shape(graph: &Graph, id: NodeId) -> Option<AttentionShape> {
    let node = &graph.nodes[id];
    let (Op::Attention(own) | Op::AttentionGrad(own)) = &node.op else { return None };
    let operands = own.operands(&node.inputs);
    let [q, k, v] = [operands.q, operands.k, operands.v].map(|id| &graph.nodes[id]);
    let kinds = own.modifiers.iter().copied().chain(own.score.as_ref().map(|_| Modifier::Score));
    let pages = operands.get(Modifier::Page);
    Some(AttentionShape {
        batch: q.shape[0],
        heads: q.shape[1].as_const()?,
        kv_heads: k.shape[1].as_const()?,
        queries: q.shape[2],
        keys: k.shape[2] * pages.map_or(Expr::ONE, |pages| graph.nodes[pages].shape[3]),
        page: if pages.is_some() { k.shape[2].as_const()? } else { 0 },
        width: q.shape[3].as_const()?,
        value_width: v.shape[3].as_const()?,
        dtype: q.dtype,
        tf32: own.tf32,
        causal: own.causal,
        scale: own.scale,
        limit: own.limit,
        modifiers: kinds.fold(0, |bits, kind| bits | 1 << kind as u8),
        is_strict: own.is_strict,
        is_gradient: operands.forward.is_some(),
        gives_keys: own.gives_keys,
    })
}
