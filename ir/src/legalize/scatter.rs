//! Chooses how a scatter is done: written out, whole, in pieces, or over rows that are sorted by slot.

use rustc_hash::FxHashMap;

use super::reductions::{along_lines, in_pieces};
use super::sparse::{MOST_COMPARED, bits_for, legal};
use crate::analysis::Lines;
use crate::graph::{Graph, Node, NodeId, Op, Sparse};
use crate::kernel::ScatterShape;
use crate::record::{Outcome, emit};
use crate::target::{Problem, Target};
use crate::{DType, Dim, Expr, Literal, ReduceOp, Tensor};

/// The indices that have been sorted, each with its number of slots.
pub(super) type Sorts = FxHashMap<(NodeId, Expr), Sorted>;

#[derive(Clone, Copy)]
pub(super) struct Sorted {
    /// The rows in the order of their slots.
    order: Tensor,
    /// Those slots.
    index: Tensor,
    /// For each slot, and one more, how many rows come before it.
    starts: Tensor,
}

/// The result has the right elements, in any shape.
pub(super) fn legalize(
    graph: &Graph,
    id: NodeId,
    inputs: &[Tensor],
    target: &dyn Target,
    sorts: &mut Sorts,
) -> Outcome {
    let node = &graph.nodes[id];
    let (&Op::Scatter { op, .. }, &[source, index], &[batch, slots, cols]) =
        (&node.op, inputs, &node.shape[..])
    else {
        unreachable!("%{id} is a scatter")
    };
    let count = index.sizes()?[1];
    if let Some(count @ ..=MOST_COMPARED) = count.as_const() {
        return Ok(written_out(op, source, index, count, &node.shape));
    }
    let shape = ScatterShape { batch, slots, count, cols };
    let key = (node.inputs[1], slots);
    let is_sharer =
        |own: &&Node| matches!(own.op, Op::Scatter { .. }) && (own.inputs[1], own.shape[1]) == key;
    let sharers = graph.nodes.iter().filter(is_sharer);
    let sharers = Vec::from_iter(sharers.map(|own| ScatterShape { cols: own.shape[2], ..shape }));
    let Some(segments) = target.best(&Problem::Segments { shape, sharers: &sharers }) else {
        let Some(totals) = target.best(&Problem::Totals(shape)) else {
            return by_pieces(op, source, index, shape, target);
        };
        return Ok(emit(
            Op::Scatter { op, scratch: totals.parts },
            inputs,
            DType::F32,
            &node.shape,
        ));
    };
    let sorted = match sorts.get(&key) {
        Some(&known) => known,
        None => sorted(shared_line(graph, key.0, index), slots, target)?,
    };
    sorts.insert(key, sorted);
    let [order, index] = [sorted.order, sorted.index].map(|x| x.broadcast(&[batch, count]));
    let operands = [source.gathered(order)?, index, sorted.starts.broadcast(&[batch, slots + 1])];
    Ok(emit(Op::Scatter { op, scratch: segments.parts }, &operands, DType::F32, &node.shape))
}

/// The first line of the indices, if all are the same, and otherwise all.
fn shared_line(graph: &Graph, id: NodeId, index: Tensor) -> Tensor {
    let node = &graph.nodes[id];
    let is_shared = node.op == Op::Broadcast
        && graph.nodes[node.inputs[0]].shape[0] == Expr::ONE
        && (node.shape[0] - 1).is_non_negative();
    if is_shared { index.sliced(0, Expr::ZERO, Expr::ONE) } else { index }
}

fn sorted(index: Tensor, slots: Expr, target: &dyn Target) -> Outcome<Sorted> {
    let shape = index.sizes()?;
    // An index that names no slot goes after them all.
    let is_named = index.ge(0) & index.lt(Dim::from(slots));
    let keys = is_named.where_cond(index, Dim::from(slots)).to_dtype(DType::I32);
    let sort = Sparse::Sort { descending: false, bits: Some(bits_for(slots.upper_bound())) };
    let order = legal(sort, &[keys], DType::I32, shape[1], target)?.to_dtype(DType::I64);
    let index = keys.unsqueeze(2).gathered(order)?.squeeze(2);
    let each = Tensor::arange(slots + 1).to_dtype(DType::I32).broadcast(&[shape[0], slots + 1]);
    let search = Sparse::Search { right: false };
    Ok(Sorted {
        order,
        index,
        starts: legal(search, &[index, each], DType::I32, slots + 1, target)?,
    })
}

fn written_out(op: ReduceOp, source: Tensor, index: Tensor, count: i64, shape: &[Expr]) -> Tensor {
    let rows = (0..count).map(|at| {
        let [row, index] = [source, index].map(|x| x.sliced(1, at.into(), Expr::ONE));
        row.in_slot(op, index, shape[1]).broadcast(shape)
    });
    rows.reduce(|all, row| emit(Op::Binary(op.combiner()), &[all, row], DType::F32, shape))
        .unwrap_or_else(|| emit(Op::Const(op.identity(DType::F32)), &[], DType::F32, shape))
}

fn by_pieces(
    op: ReduceOp,
    source: Tensor,
    index: Tensor,
    shape: ScatterShape,
    target: &dyn Target,
) -> Outcome {
    let ScatterShape { batch, slots, count, cols } = shape;
    let splits = Expr::from(target.parts(&Problem::Scatter(shape)));
    let piece = count.div_ceil(splits);
    let source = in_pieces(source, splits, piece, Literal::Float(0.0))?;
    let index = in_pieces(index.unsqueeze(2), splits, piece, Literal::Int(-1))?;
    let operands = [source, index.reshaped(&[batch * splits, piece])];
    let scatter = Op::Scatter { op, scratch: Expr::ZERO };
    let parts = emit(scatter, &operands, DType::F32, &[batch * splits, slots, cols]);
    along_lines(op, parts, Lines { outer: batch, length: splits, inner: slots * cols }, target)
}
