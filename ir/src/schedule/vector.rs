//! Products with a vector, or with a few, as reductions along whichever way the matrix lies in memory.
//!
//! A slice of such a product becomes a product with part of the matrix. Results that a rotation or
//! a gate pairs up then come from one row of one kernel.

use rustc_hash::FxHashMap;

use super::Target;
use super::index::{Lines, holds_still, is_from_state, product};
use super::lower::{reduce, replacing};
use super::unpacking::unrounded;
use crate::graph::{Graph, NodeId, Op};
use crate::record::{Outcome, emit};
use crate::{DType, Expr, ReduceOp, Tensor};

/// A product that has not been summed: its shape with one more axis, and the casts that follow.
#[derive(Clone)]
struct Terms {
    tensor: Tensor,
    casts: Vec<DType>,
    /// It is of several vectors, whose results must stay one after another.
    is_batch: bool,
}

/// Whether the product becomes a reduction.
pub(super) fn is_streamed(graph: &Graph, id: NodeId, target: &dyn Target) -> bool {
    let (product, inputs) = (product(graph, id), &graph.nodes[id].inputs);
    let is_weight = || {
        is_transposed(graph, inputs[1])
            && is_from_state(graph, inputs[1], &|state| holds_still(graph, state))
    };
    product.m == Expr::ONE
        || product.n == Expr::ONE
        || (product.batch == Expr::ONE
            && product.splits == 1
            && target.streams_matrix(&product)
            && is_weight())
}

pub(super) fn lower_vector_products(graph: &Graph, target: &dyn Target) -> Graph {
    let mut pending: FxHashMap<NodeId, Terms> = FxHashMap::default();
    replacing(graph, |id, inputs| {
        let node = &graph.nodes[id];
        if let Op::Matmul { .. } = node.op {
            let is_lowered = inputs.len() == 2 && is_streamed(graph, id, target);
            let Some((tensor, lines)) = is_lowered.then(|| terms(graph, id, inputs)).flatten()
            else {
                return Ok(None);
            };
            if !lines.is_across() {
                let tensor = tensor.reshaped(&[&node.shape[..], &[lines.length]].concat());
                let is_batch = !node.shape[1..].contains(&Expr::ONE);
                pending.insert(id, Terms { tensor, casts: Vec::new(), is_batch });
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
            Op::Permute(order) if !terms.is_batch => {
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

/// The products to be summed and the lines to sum them along.
fn terms(graph: &Graph, id: NodeId, inputs: &[Tensor]) -> Option<(Tensor, Lines)> {
    let (product, one) = (product(graph, id), Expr::ONE);
    let (batch, k) = (product.batch, product.k);
    let (side, outputs) = match (product.m, product.n) {
        _ if k == one || k * graph.nodes[id].count() == Expr::ZERO => return None,
        (m, Expr::ONE) => (0, m),
        (Expr::ONE, n) => (1, n),
        (m, n) => {
            let [vectors, matrix] = [inputs[0], inputs[1].permuted(&[0, 2, 1])];
            let vectors = vectors.to_dtype(DType::F32).reshaped(&[m, one, k]);
            return Some((matrix.to_dtype(DType::F32) * vectors, Lines::rows(m * n, k)));
        }
    };
    let transposed = is_transposed(graph, graph.nodes[id].inputs[side]);
    let matrix = unrounded(graph, graph.nodes[id].inputs[side]).unwrap_or(inputs[side]);
    let matrix = if transposed { matrix.permuted(&[0, 2, 1]) } else { matrix };
    let (shape, lines) = if transposed == (side == 1) {
        ([batch, one, k], Lines::rows(batch * outputs, k))
    } else {
        ([batch, k, one], Lines { outer: batch, length: k, inner: outputs })
    };
    let vector = inputs[1 - side].to_dtype(DType::F32).reshaped(&shape);
    Some((matrix.to_dtype(DType::F32) * vector, lines))
}

/// Whether the operand's last axis is not the last of what it is made from.
pub(super) fn is_transposed(graph: &Graph, mut id: NodeId) -> bool {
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
