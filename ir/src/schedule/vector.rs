//! Products with a vector, as reductions along whichever way the matrix lies in memory.
//!
//! A slice of such a product becomes a product with part of the matrix. Results that a rotation or
//! a gate pairs up then come from one row of one kernel.

use rustc_hash::FxHashMap;

use super::Target;
use super::index::{Lines, product};
use super::lower::{reduce, replacing};
use crate::graph::{Graph, NodeId, Op};
use crate::record::{Outcome, emit};
use crate::{DType, Expr, ReduceOp, Tensor};

/// A product that has not been summed: its shape with one more axis, and the casts that follow.
#[derive(Clone)]
struct Terms {
    tensor: Tensor,
    casts: Vec<DType>,
}

pub(super) fn lower_vector_products(graph: &Graph, target: &dyn Target) -> Graph {
    let mut pending: FxHashMap<NodeId, Terms> = FxHashMap::default();
    replacing(graph, |id, inputs| {
        let node = &graph.nodes[id];
        if let Op::Matmul { .. } = node.op {
            let Some((tensor, lines)) = terms(graph, id, inputs) else { return Ok(None) };
            if !lines.is_across() {
                let tensor = tensor.reshaped(&[&node.shape[..], &[lines.length]].concat());
                pending.insert(id, Terms { tensor, casts: Vec::new() });
            }
            return Ok(Some(reduce(ReduceOp::Sum, tensor, lines, target)?.reshaped(&node.shape)));
        }
        let Some(mut terms) = node.inputs.first().and_then(|input| pending.get(input)).cloned()
        else {
            return Ok(None);
        };
        let length = terms.tensor.size(-1).expr();
        let shape = [&node.shape[..], &[length]].concat();
        match &node.op {
            Op::Cast => terms.casts.push(node.dtype),
            Op::Permute(order) => {
                terms.tensor = terms.tensor.permuted(&[&order[..], &[order.len()]].concat())
            }
            Op::Reshape | Op::Slice { .. } => {
                terms.tensor = emit(node.op.clone(), &[terms.tensor], DType::F32, &shape)
            }
            _ => return Ok(None),
        }
        pending.insert(id, terms.clone());
        if !matches!(node.op, Op::Slice { .. }) || node.count() == Expr::ZERO {
            return Ok(None);
        }
        sum(terms, Lines::rows(node.count(), length), target)
            .map(|sum| Some(sum.reshaped(&node.shape)))
    })
}

fn sum(terms: Terms, lines: Lines, target: &dyn Target) -> Outcome {
    let sum = reduce(ReduceOp::Sum, terms.tensor, lines, target)?;
    Ok(terms.casts.into_iter().fold(sum, Tensor::to_dtype))
}

/// The products to be summed and the lines to sum them along, if an operand is a vector.
fn terms(graph: &Graph, id: NodeId, inputs: &[Tensor]) -> Option<(Tensor, Lines)> {
    let (product, one) = (product(graph, id), Expr::ONE);
    let (batch, k) = (product.batch, product.k);
    let (side, outputs) = match (product.m, product.n) {
        _ if k == one || k * graph.nodes[id].count() == Expr::ZERO => return None,
        (m, Expr::ONE) => (0, m),
        (Expr::ONE, n) => (1, n),
        _ => return None,
    };
    let transposed = is_transposed(graph, graph.nodes[id].inputs[side]);
    let matrix = if transposed { inputs[side].permuted(&[0, 2, 1]) } else { inputs[side] };
    let (shape, lines) = if transposed == (side == 1) {
        ([batch, one, k], Lines::rows(batch * outputs, k))
    } else {
        ([batch, k, one], Lines { outer: batch, length: k, inner: outputs })
    };
    let vector = inputs[1 - side].to_dtype(DType::F32).reshaped(&shape);
    Some((matrix.to_dtype(DType::F32) * vector, lines))
}

fn is_transposed(graph: &Graph, mut id: NodeId) -> bool {
    let mut transposed = false;
    loop {
        let node = &graph.nodes[id];
        match &node.op {
            Op::Reshape | Op::Cast | Op::Broadcast => {}
            Op::Permute(order) => transposed ^= order.last() != Some(&(order.len() - 1)),
            _ => return transposed,
        }
        id = node.inputs[0];
    }
}
