//! Rewrites a graph into the operations, and the sizes of operation, that a target runs well.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Target;
use super::buckets::fill_buckets;
use super::index::{Lines, attention_shape, product, uses};
use super::sums::sum_products;
use super::vector::{is_streamed, lower_vector_products};
use crate::graph::{Graph, NodeId, Op};
use crate::kernel::Skeleton;
use crate::record::{Outcome, emit, rebuild};
use crate::tensor::attention::Attention;
use crate::{BinaryOp, DType, Expr, Literal, ReduceOp, Tensor};

/// A reduction across at most this many slices is written out, and so fuses like arithmetic.
const MOST_UNROLLED: i64 = 9;

/// The `staged` states cannot be changed in place.
pub(super) fn lower(graph: &Graph, staged: &BTreeSet<usize>, target: &dyn Target) -> Graph {
    let graph = &slice_paddings(&narrow_parts(&sum_products(&fill_buckets(graph), target)));
    let uses = uses(graph);
    let mut extras: FxHashMap<(NodeId, usize), Tensor> = FxHashMap::default();
    let graph = replacing(graph, |id, inputs| {
        let node = &graph.nodes[id];
        let (causal, scale) = match node.op {
            Op::Attention { causal, scale } | Op::AttentionGrad { causal, scale } => {
                (causal, scale)
            }
            Op::Update { axis } => {
                let is_kept = target.stores_at_positions() && is_in_place(graph, id, &uses, staged);
                return (!is_kept)
                    .then(|| inputs[0].updated(axis, inputs[2], inputs[1]))
                    .transpose();
            }
            // A kernel writes each of its results once, however often it is asked for.
            Op::Extra(number) => {
                let spread = attention_shape(graph, node.inputs[0])
                    .filter(|shape| shape.is_gradient && target.spreads_gradients(shape));
                let fresh = || {
                    let Some(shape) = spread else {
                        return emit(node.op.clone(), inputs, node.dtype, &node.shape);
                    };
                    let sizes = [shape.batch, shape.heads.into(), shape.keys, shape.width.into()];
                    let each = emit(node.op.clone(), inputs, node.dtype, &sizes);
                    each.unflatten(1, (shape.kv_heads, shape.heads / shape.kv_heads))
                        .sum(2)
                        .to_dtype(node.dtype)
                };
                return Ok(Some(*extras.entry((node.inputs[0], number)).or_insert_with(fresh)));
            }
            _ => return Ok(None),
        };
        let is_empty = node.inputs.iter().any(|&input| graph.nodes[input].count() == Expr::ZERO);
        if !is_empty && attention_shape(graph, id).is_some_and(|s| target.fuses_attention(&s)) {
            return Ok(None);
        }
        let limit = inputs.get(inputs.len() / 3 * 3).copied();
        let attention =
            Attention { q: inputs[0], k: inputs[1], v: inputs[2], causal, scale, limit };
        let results = match *inputs {
            [_, _, _, out, lse, g, ..] => attention.decomposed_gradients(out, lse, g)?.to_vec(),
            _ => <[Tensor; 2]>::from(attention.decomposed(None)?).to_vec(),
        };
        extras.extend((0..).map(|number| (id, number)).zip(results[1..].iter().copied()));
        Ok(Some(results[0]))
    });
    let graph = replacing(&graph, |id, inputs| {
        let node = &graph.nodes[id];
        let lowered = match node.op {
            Op::Check { .. } => return Ok(None),
            _ if node.count() == Expr::ZERO => Tensor::splat(0.0, node.dtype, &node.shape),
            Op::Matmul { .. } if inputs.len() == 2 => {
                matmul(&graph, id, inputs[0], inputs[1], target)?
            }
            Op::ScatterAdd => scatter(inputs[0], inputs[1], node.shape[1], target)?,
            Op::Reduce { op, first, end } => {
                let lines = Lines::of(&graph.nodes[node.inputs[0]].shape, first, end);
                reduce(op, inputs[0], lines, target)?
            }
            _ => return Ok(None),
        };
        Ok(Some(lowered.reshaped(&node.shape)))
    });
    lower_vector_products(&graph, target)
}

/// Whether the update can be made where its state lies: nothing else wants the old value, and any
/// kernel can work out the start.
fn is_in_place(graph: &Graph, id: NodeId, uses: &[usize], staged: &BTreeSet<usize>) -> bool {
    const MOST_STEPS: usize = 16;
    let inputs = &graph.nodes[id].inputs;
    let Op::Read(state) = graph.nodes[inputs[0]].op else { return false };
    let mut steps = vec![inputs[2]];
    for next in 0..MOST_STEPS {
        let Some(node) = steps.get(next).map(|&step| &graph.nodes[step]) else {
            let is_only = |&(own, node): &(usize, NodeId)| (own == state) == (node == id);
            return uses[inputs[0]] == 1
                && graph.writes.contains(&(state, id))
                && graph.writes.iter().all(is_only)
                && !staged.contains(&state);
        };
        if !(node.inputs.is_empty()
            || node.op.is_view()
            || matches!(node.op, Op::Binary(_) | Op::Cast | Op::Select))
        {
            break;
        }
        steps.extend(&node.inputs);
    }
    false
}

/// Narrows the parts of a concatenation rather than the whole, so that each can be stored by the
/// kernel that computes it.
fn narrow_parts(graph: &Graph) -> Graph {
    let (uses, mut parts) = (uses(graph), FxHashMap::default());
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
fn slice_paddings(graph: &Graph) -> Graph {
    let uses = uses(graph);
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

pub(super) fn replacing(
    graph: &Graph,
    mut replace: impl FnMut(NodeId, &[Tensor]) -> Outcome<Option<Tensor>>,
) -> Graph {
    rebuild(graph, |id, inputs| replace(id, inputs).unwrap_or(Some(Tensor::POISON)), |_| Vec::new())
}

/// A value that is computed from state, which may come later in the graph than where it is wanted.
pub(super) fn copied(graph: &Graph, id: NodeId, made: &mut FxHashMap<NodeId, Tensor>) -> Tensor {
    if let Some(&known) = made.get(&id) {
        return known;
    }
    let node = &graph.nodes[id];
    let inputs: Vec<Tensor> = node.inputs.iter().map(|&input| copied(graph, input, made)).collect();
    *made.entry(id).or_insert(emit(node.op.clone(), &inputs, node.dtype, &node.shape))
}

fn matmul(graph: &Graph, id: NodeId, a: Tensor, b: Tensor, target: &dyn Target) -> Outcome {
    let product = product(graph, id);
    let (batch, m, n, k) = (product.batch, product.m, product.n, product.k);
    let one = Expr::ONE;
    if k == Expr::ZERO {
        return Ok(Tensor::splat(0.0, DType::F32, &[batch, m, n]));
    }
    let widened = |x: Tensor| x.to_dtype(DType::F32);
    if k == one {
        return Ok(widened(a) * widened(b));
    }
    let splits = if is_streamed(graph, id, target) { 1 } else { target.matmul_splits(&product) };
    let op = Op::Matmul { tf32: product.tf32, splits };
    let parts = emit(op, &[a, b], DType::F32, &[batch * splits, m, n]);
    let lines = Lines { outer: one, length: splits.into(), inner: batch * m * n };
    Ok(unrolled(ReduceOp::Sum, parts, lines, splits))
}

pub(super) fn reduce(op: ReduceOp, x: Tensor, lines: Lines, target: &dyn Target) -> Outcome {
    let Lines { outer, length, inner } = lines;
    let (dtype, across) = (x.dtype(), lines.is_across());
    let whole = |x: Tensor, lines: Lines| {
        let shape = [lines.outer, Expr::ONE, lines.inner];
        emit(Op::Reduce { op, first: 1, end: 2 }, &[x.reshaped(&lines.shape())], dtype, &shape)
    };
    match length.as_const() {
        Some(0) => return Ok(emit(Op::Const(op.identity(dtype)), &[], dtype, &[outer, inner])),
        Some(count) if count == 1 || (across && count <= MOST_UNROLLED) => {
            return Ok(unrolled(op, x, lines, count));
        }
        _ => {}
    }
    let has_strips = lines.is_column_sum(op, dtype)
        && target.strips(&Skeleton::Row { across: false }, length, inner).is_some();
    let splits = target.reduction_splits(lines.count().typical(), length.typical(), across);
    if has_strips || splits <= 1 {
        return Ok(whole(x, lines));
    }
    let (pieces, piece) = in_pieces(x.reshaped(&lines.shape()), splits, op.identity(dtype))?;
    let partial = whole(pieces, Lines { outer: outer * splits, length: piece, inner });
    Ok(whole(partial, Lines { outer, length: splits.into(), inner }))
}

fn unrolled(op: ReduceOp, x: Tensor, lines: Lines, count: i64) -> Tensor {
    if count == 1 {
        return x;
    }
    let (dtype, x) = (x.dtype(), x.reshaped(&lines.shape()));
    let slice = |at: i64| x.sliced(1, at.into(), Expr::ONE);
    let shape = [lines.outer, Expr::ONE, lines.inner];
    (1..count)
        .fold(slice(0), |sum, at| emit(Op::Binary(op.combiner()), &[sum, slice(at)], dtype, &shape))
}

/// `[outer, length, inner]` as `[outer * splits, piece, inner]`, filled up with `padding`.
fn in_pieces(x: Tensor, splits: i64, padding: Literal) -> Outcome<(Tensor, Expr)> {
    let (dtype, shape) = x.layout()?;
    let (outer, length, inner) = (shape[0], shape[1], shape[2]);
    let piece = length.div_ceil(splits);
    let padded = if piece * splits == length {
        x
    } else {
        let tail = emit(Op::Const(padding), &[], dtype, &[outer, piece * splits - length, inner]);
        emit(Op::Concat { axis: 1 }, &[x, tail], dtype, &[outer, piece * splits, inner])
    };
    Ok((padded.reshaped(&[outer * splits, piece, inner]), piece))
}

fn scatter(source: Tensor, index: Tensor, slots: Expr, target: &dyn Target) -> Outcome {
    let shape = source.sizes()?;
    let (batch, count, cols) = (shape[0], shape[1], shape[2]);
    if count == Expr::ZERO {
        return Ok(Tensor::splat(0.0, DType::F32, &[batch, slots, cols]));
    }
    let splits = target.scatter_splits((batch * slots * cols).typical(), count.typical());
    let (source, piece) = in_pieces(source, splits, Literal::Float(0.0))?;
    let (index, _) = in_pieces(index.unsqueeze(2), splits, Literal::Int(-1))?;
    let index = index.reshaped(&[batch * splits, piece]);
    let parts = emit(Op::ScatterAdd, &[source, index], DType::F32, &[batch * splits, slots, cols]);
    let lines = Lines { outer: batch, length: splits.into(), inner: slots * cols };
    reduce(ReduceOp::Sum, parts, lines, target)
}
