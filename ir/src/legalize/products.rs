//! A product becomes a matvec, a tiled matmul with split-K, or a reduction.

use rustc_hash::FxHashMap;

use super::reductions::{along_lines, unrolled};
use crate::analysis::{Lines, as_matvec, is_quantised, is_transposed, is_unpacked, product};
use crate::graph::{Graph, NodeId, Op};
use crate::kernel::Product;
use crate::record::{Outcome, copied, emit};
use crate::target::{Problem, Target};
use crate::{DType, Expr, ReduceOp, Tensor};

/// The result has the node's elements, in any shape.
pub(super) fn legalize(
    graph: &Graph,
    id: NodeId,
    inputs: &[Tensor],
    target: &dyn Target,
) -> Outcome {
    let product @ Product { batch, m, n, k, tf32, .. } = product(graph, id);
    let (one, widened) = (Expr::ONE, |x: Tensor| x.to_dtype(DType::F32));
    if [batch, m, n, k].iter().any(|size| size.upper_bound() == 0) {
        return Ok(Tensor::splat(0.0, DType::F32, &[batch, m, n]));
    }
    if k == one {
        return Ok(widened(inputs[0]) * widened(inputs[1]));
    }
    let tiled = |problem: Problem| {
        let splits = target.parts(&problem);
        let parts = emit(Op::Matmul { tf32, splits }, inputs, DType::F32, &[batch * splits, m, n]);
        let lines = Lines { outer: one, length: splits.into(), inner: batch * m * n };
        unrolled(ReduceOp::Sum, parts, lines, splits)
    };
    if is_quantised(graph, id, target) {
        return Ok(tiled(Problem::Quantised(product)));
    }
    let matrix = |side: usize| {
        let unrounded =
            (m == one || n == one).then(|| unrounded(graph, graph.nodes[id].inputs[side]));
        unrounded.flatten().unwrap_or(inputs[side])
    };
    if let Some(side) = as_matvec(graph, id, target) {
        let (count, rows, matrix) =
            if side == 0 { (n, m, matrix(0)) } else { (m, n, matrix(1).t()) };
        let operands = [inputs[1 - side].reshaped(&[count, k]), matrix.reshaped(&[rows, k])];
        return Ok(emit(Op::Matvec, &operands, DType::F32, &[count, rows]));
    }
    if m == one || n == one {
        // The sum runs along or across the matrix's rows, whichever way it lies in memory.
        let (side, outputs) = if n == one { (0, m) } else { (1, n) };
        let transposed = is_transposed(graph, graph.nodes[id].inputs[side]);
        let matrix = if transposed { matrix(side).t() } else { matrix(side) };
        let (shape, lines) = if transposed == (side == 1) {
            ([batch, one, k], Lines::rows(batch * outputs, k))
        } else {
            ([batch, k, one], Lines { outer: batch, length: k, inner: outputs })
        };
        let vector = widened(inputs[1 - side]).reshaped(&shape);
        return along_lines(ReduceOp::Sum, widened(matrix) * vector, lines, target);
    }
    Ok(tiled(Problem::Matmul(product)))
}

/// An unpacked matrix in f32, without the rounding to 16 bits that only tensor cores need. For a
/// product with one vector, that rounding would take as long as the rest of the unpacking.
fn unrounded(graph: &Graph, id: NodeId) -> Option<Tensor> {
    let node = &graph.nodes[id];
    let &[source] = &node.inputs[..] else { return None };
    if node.op.is_simple_view() {
        return Some(emit(node.op.clone(), &[unrounded(graph, source)?], DType::F32, &node.shape));
    }
    (node.op == Op::Cast && graph.nodes[source].dtype == DType::F32 && is_unpacked(graph, id))
        .then(|| copied(graph, source, &mut FxHashMap::default()))
}
