//! Sorts, searches and tallies: each gets its kernel's scratch space, or is written out if it is
//! small enough to fuse with what is around it.

use crate::analysis::largest_natural;
use crate::graph::{Graph, NodeId, Op, Sparse};
use crate::kernel::SparseShape;
use crate::record::{Outcome, emit, emit_results};
use crate::target::{Problem, Target};
use crate::{DType, Expr, ReduceOp, Tensor};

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
            let largest = largest_natural(graph, graph.nodes[id].inputs[0]);
            let bits = largest.filter(|&largest| largest <= i32::MAX.into()).map(bits_for);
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

impl Tensor {
    /// The positions of the `count` largest keys of each row, found one after another.
    fn peeled(self, count: i64) -> Tensor {
        // Floats hold the positions of such short rows, and are the quickest to reduce.
        let positions = Tensor::arange(self.size(1)).to_dtype(DType::F32);
        let lowest = emit(Op::Const(ReduceOp::Max.identity(self.dtype())), &[], self.dtype(), &[]);
        let (mut is_left, mut found) = (positions.ge(0), Vec::new());
        for _ in 0..count {
            let peak = is_left.where_cond(self, lowest).amax_keepdim(1);
            let is_peak = is_left & (self.eq(peak) | self.isnan());
            let first = is_peak.where_cond(positions, f64::INFINITY).amin_keepdim(1);
            is_left &= positions.ne(first);
            found.push(first.to_dtype(DType::I64));
        }
        Tensor::cat(found, 1)
    }
}
