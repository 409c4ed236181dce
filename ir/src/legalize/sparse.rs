//! Sorts, searches and tallies: each gets its kernel's scratch space, or is written out if it is
//! small enough to fuse with what is around it.

use crate::graph::{Graph, NodeId, Op, Sparse};
use crate::kernel::SparseShape;
use crate::record::{Outcome, emit_results};
use crate::target::{Problem, Target};
use crate::{BinaryOp, DType, Expr, Literal, Tensor};

/// Up to this many indices in a line are compared with each slot in turn.
pub(super) const MOST_COMPARED: i64 = 8;

/// What can be done with other operations, some of which may be sparse ones, if that is better.
pub(super) fn decomposed(
    graph: &Graph,
    id: NodeId,
    operands: &[Tensor],
    target: &dyn Target,
) -> Outcome<Option<Tensor>> {
    let Op::Sparse { op, .. } = graph.nodes[id].op else { unreachable!("%{id} is sparse") };
    let result = &graph.nodes[id + 1];
    let (first, count) = (operands[0], result.shape[1]);
    let is_offered = target.best(&Problem::Sparse(shape_of(op, first, count)?)).is_some();
    let few = first.sizes()?[1].as_const().filter(|length| (1..=MOST_COMPARED).contains(length));
    let column = |x: Tensor, at: i64| x.sliced(1, at.into(), Expr::ONE);
    let names = |at: i64| Tensor::arange(count).eq(column(first, at));
    let zeros = Tensor::splat(0.0, result.dtype, &result.shape);
    Ok(Some(match (op, few) {
        _ if result.count() == Expr::ZERO => zeros,
        (Sparse::Sort { .. }, _) if !is_offered => first.peeled(count.at_bounds()),
        (Sparse::Count, Some(length)) => {
            (0..length).fold(zeros, |sum, at| sum + names(at).to_dtype(result.dtype))
        }
        (Sparse::Last, Some(length)) => {
            (0..length).fold(zeros, |last, at| last.masked_fill(names(at), at + 1))
        }
        (Sparse::Overwrite, Some(length)) => (0..length)
            .fold(operands[2], |all, at| names(at).where_cond(column(operands[1], at), all)),
        (Sparse::Overwrite, _) if !is_offered => operands[2]
            .unsqueeze(2)
            .overwritten_by_choice(first, operands[1].unsqueeze(2))?
            .squeeze(2),
        (Sparse::Sort { descending, .. }, _) => {
            let bits = largest(graph, graph.nodes[id].inputs[0], 0).map(bits_for);
            Tensor::sparse(Sparse::Sort { descending, bits }, operands, result.dtype, count)?
        }
        _ => return Ok(None),
    }))
}

/// The operation with the scratch space that the target wants for it.
pub(super) fn legal(
    op: Sparse,
    operands: &[Tensor],
    dtype: DType,
    count: Expr,
    target: &dyn Target,
) -> Outcome {
    let shape = shape_of(op, operands[0], count)?;
    let scratch = target.best(&Problem::Sparse(shape)).expect("it was not decomposed").parts;
    let layout = (dtype, vec![shape.rows, count]);
    Ok(emit_results(Op::Sparse { op, scratch }, operands, &[layout])?.1[0])
}

fn shape_of(op: Sparse, first: Tensor, count: Expr) -> Outcome<SparseShape> {
    let (dtype, shape) = first.layout()?;
    Ok(SparseShape { op, dtype, rows: shape[0], length: shape[1], count })
}

/// How many bits hold the integers from zero to `largest`.
pub(super) fn bits_for(largest: i64) -> u32 {
    largest.max(1).ilog2() + 1
}

/// A bound on the node's elements, if they are provably integers that are not negative.
fn largest(graph: &Graph, id: NodeId, depth: usize) -> Option<i64> {
    const DEEPEST: usize = 24;
    let node = &graph.nodes[id];
    let of = |input: usize| largest(graph, node.inputs[input], depth + 1);
    // Where paths multiply, they are not followed far.
    let of_all = |inputs: &[NodeId]| {
        let mut each = inputs.iter().map(|&input| largest(graph, input, depth + DEEPEST / 4));
        each.try_fold(0, |most, own| Some(own?.max(most)))
    };
    let bound = match node.op {
        _ if node.dtype.is_float() || depth > DEEPEST => None,
        _ if node.dtype == DType::Bool => Some(1),
        Op::Const(Literal::Int(value @ 0..)) => Some(value),
        Op::Iota => Some(node.count().upper_bound() - 1),
        Op::Cast if node.dtype.size() >= 4 => of(0),
        Op::Concat { .. } => of_all(&node.inputs),
        Op::Select => of_all(&node.inputs[1..]),
        Op::Binary(BinaryOp::Rem) => of_all(&node.inputs).and_then(|_| of_all(&node.inputs[1..])),
        Op::Result(_) => {
            let source = &graph.nodes[node.inputs[0]];
            let length = || graph.nodes[source.inputs[0]].shape[1].upper_bound();
            match source.op {
                Op::Sparse { op: Sparse::Sort { .. }, .. } => Some(length() - 1),
                Op::Sparse { op: Sparse::Search { .. } | Sparse::Count, .. } => Some(length()),
                _ => None,
            }
        }
        ref op if op.is_simple_view() || *op == Op::Gather => of(0),
        _ => None,
    };
    // A call whose check fails has no results, so the order of what it sorts does not matter.
    let checked = graph.checks.iter().find_map(|&check| match graph.nodes[check].op {
        Op::Check { bound, .. } if graph.nodes[check].inputs == [id] => {
            Some(bound.upper_bound() - 1)
        }
        _ => None,
    });
    bound.into_iter().chain(checked).min().filter(|&bound| bound <= i64::from(i32::MAX))
}

impl Tensor {
    /// The positions of the `count` largest keys of each row, found one after another.
    fn peeled(self, count: i64) -> Tensor {
        // Floats hold the positions of such short rows, and are the quickest to reduce.
        let positions = Tensor::arange(self.size(1)).to_dtype(DType::F32);
        let (mut is_left, mut found) = (positions.ge(0), Vec::new());
        for _ in 0..count {
            let lowest = Tensor::splat(f64::NEG_INFINITY, self.dtype(), &[]);
            let peak = is_left.where_cond(self, lowest).amax_keepdim(1);
            let is_peak = is_left & (self.eq(peak) | self.isnan());
            let first = is_peak.where_cond(positions, f64::INFINITY).amin_keepdim(1);
            is_left &= positions.ne(first);
            found.push(first.to_dtype(DType::I64));
        }
        Tensor::cat(found, 1)
    }
}
