//! Splits reductions that have too few lines to fill the device.
//!
//! Each result has the right elements, in any shape.

use crate::analysis::Lines;
use crate::graph::{Op, Window};
use crate::record::{Outcome, emit, emit_results};
use crate::target::{Problem, Target};
use crate::window::Domain;
use crate::{DType, Expr, Literal, ReduceOp, Tensor};

/// A reduction across at most this many slices is written out, and so fuses like arithmetic.
const MOST_UNROLLED: i64 = 9;

/// Shorter stretches of memory waste too much of what is fetched for them.
const SHORTEST_RUN: i64 = 64;

pub(super) fn over_axes(op: ReduceOp, x: Tensor, axes: &[usize], target: &dyn Target) -> Outcome {
    let shape = x.sizes()?;
    let (first, last) = (axes[0], axes[axes.len() - 1]);
    let is_kept = |axis: &usize| !axes.contains(axis) && shape[*axis] != Expr::ONE;
    if !(first..last).any(|axis| is_kept(&axis)) {
        return along_lines(op, x, Lines::of(&shape, first, last + 1), target);
    }
    // Bring the reduced axes together, leaving the innermost axis innermost.
    let reduces_innermost = !(last..shape.len()).any(|axis| is_kept(&axis));
    let run = (first..last).rfind(is_kept).map_or(first, |kept| kept + 1);
    if reduces_innermost && Expr::product(&shape[run..]).at_bounds() < SHORTEST_RUN {
        // As in a group norm of channels-last pixels: whole rows are added up first.
        let (outer, inner) = axes.split_at(axes.partition_point(|&axis| axis < run));
        let rest = Vec::from_iter(
            (0..shape.len())
                .map(|axis| if outer.contains(&axis) { Expr::ONE } else { shape[axis] }),
        );
        return over_axes(op, over_axes(op, x, outer, target)?.reshaped(&rest), inner, target);
    }
    let mut order: Vec<usize> = (0..shape.len()).collect();
    order.sort_by_key(|axis| axes.contains(axis) == reduces_innermost);
    let first = if reduces_innermost { shape.len() - axes.len() } else { 0 };
    let x = x.permuted(&order);
    along_lines(op, x, Lines::of(&x.sizes()?, first, first + axes.len()), target)
}

pub(super) fn along_lines(op: ReduceOp, x: Tensor, lines: Lines, target: &dyn Target) -> Outcome {
    let (Lines { outer, length, inner }, dtype) = (lines, x.dtype());
    let whole = |x: Tensor, lines: Lines| {
        let shape = [lines.outer, Expr::ONE, lines.inner];
        emit(Op::Reduce { op, axes: vec![1] }, &[x.reshaped(&lines.shape())], dtype, &shape)
    };
    match length.as_const() {
        Some(0) => return Ok(emit(Op::Const(op.identity(dtype)), &[], dtype, &[outer, inner])),
        Some(count) if count == 1 || (lines.is_across() && count <= MOST_UNROLLED) => {
            return Ok(unrolled(op, x, lines, count));
        }
        _ => {}
    }
    // Fusion has a kernel that walks the matrix anyway make the partial sums of its columns.
    let by_rows = Problem::Rows { rows: outer * length, cols: inner, reach: 0 };
    let splits = target.parts(&Problem::Reduce(lines.at_bounds()));
    if splits <= 1 || (lines.is_column_sum(op, dtype) && target.best(&by_rows).is_some()) {
        return Ok(whole(x, lines));
    }
    let piece = length.div_ceil(splits);
    let pieces = in_pieces(x.reshaped(&lines.shape()), splits.into(), piece, op.identity(dtype))?;
    let partial = whole(pieces, Lines { outer: outer * splits, length: piece, inner });
    Ok(whole(partial, Lines { outer, length: splits.into(), inner }))
}

pub(super) fn unrolled(op: ReduceOp, x: Tensor, lines: Lines, count: i64) -> Tensor {
    if count == 1 {
        return x;
    }
    let (dtype, x) = (x.dtype(), x.reshaped(&lines.shape()));
    let slice = |at: i64| x.sliced(1, at.into(), Expr::ONE);
    let shape = [lines.outer, Expr::ONE, lines.inner];
    (1..count)
        .fold(slice(0), |sum, at| emit(Op::Binary(op.combiner()), &[sum, slice(at)], dtype, &shape))
}

/// `[outer, length, inner]` as `[outer * count, piece, inner]`, filled up with `padding`.
pub(super) fn in_pieces(x: Tensor, count: Expr, piece: Expr, padding: Literal) -> Outcome {
    let (dtype, shape) = x.layout()?;
    let (outer, length, inner) = (shape[0], shape[1], shape[2]);
    let padded = if piece * count == length {
        x
    } else {
        let tail = emit(Op::Const(padding), &[], dtype, &[outer, piece * count - length, inner]);
        emit(Op::Concat { axis: 1 }, &[x, tail], dtype, &[outer, piece * count, inner])
    };
    Ok(padded.reshaped(&[outer * count, piece, inner]))
}

/// A filter's gradient as partial sums, if the target wants those.
pub(super) fn window(
    window: &Window,
    operands: &[Tensor],
    shape: &[Expr],
    target: &dyn Target,
) -> Outcome<Option<Tensor>> {
    let splits = target.parts(&Problem::Window { window, channels: shape[shape.len() - 1] });
    if window.result != Domain::Taps || splits <= 1 {
        return Ok(None);
    }
    let layout = (DType::F32, [&[splits.into()], &shape[1..]].concat());
    let (_, parts) =
        emit_results(Op::Window(Window { splits, ..window.clone() }.into()), operands, &[layout])?;
    let lines = Lines { outer: Expr::ONE, length: splits.into(), inner: Expr::product(shape) };
    along_lines(ReduceOp::Sum, parts[0], lines, target).map(Some)
}
