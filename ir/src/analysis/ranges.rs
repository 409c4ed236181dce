//! The range that an integer tensor's elements provably lie in, by interval arithmetic.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, NodeId, Op, Sparse};
use crate::{BinaryOp, DType, Literal};

/// The least and the greatest value. No operation on two of them overflows.
type Range = [i128; 2];

/// The greatest value of an integer node, if none is negative. It holds for calls whose index checks
/// pass, since the others have no results.
pub(crate) fn largest_natural(graph: &Graph, id: NodeId) -> Option<i64> {
    let checked = FxHashMap::from_iter(graph.checks.iter().filter_map(|&check| {
        let Op::Check { bound, .. } = graph.nodes[check].op else { return None };
        Some((graph.nodes[check].inputs[0], i128::from(bound.upper_bound().max(1)) - 1))
    }));
    let mut ranges: Vec<Range> = Vec::with_capacity(id + 1);
    for (own, node) in graph.nodes[..=id].iter().enumerate() {
        let whole = of_type(node.dtype);
        // A result beyond its type has wrapped.
        let fits = |[low, high]: &Range| whole[0] <= *low && *high <= whole[1];
        let is_exact = !node.dtype.is_float();
        let range = is_exact.then(|| of_node(graph, own, &ranges)).flatten().filter(fits);
        let range = range.unwrap_or(whole);
        ranges.push(checked.get(&own).map_or(range, |&last| range.map(|end| end.clamp(0, last))));
    }
    (ranges[id][0] >= 0).then_some(ranges[id][1] as i64)
}

fn of_type(dtype: DType) -> Range {
    let half = 1 << (8 * dtype.size() - 1);
    match dtype {
        DType::Bool => [0, 1],
        DType::U8 => [0, 255],
        DType::I8 | DType::I32 => [-half, half - 1],
        _ => [i64::MIN, i64::MAX].map(i128::from),
    }
}

fn union(a: Range, b: Range) -> Range {
    [a[0].min(b[0]), a[1].max(b[1])]
}

fn of_node(graph: &Graph, id: NodeId, ranges: &[Range]) -> Option<Range> {
    let node = &graph.nodes[id];
    let input = |number: usize| ranges[node.inputs[number]];
    Some(match node.op {
        _ if node.dtype == DType::Bool => [0, 1],
        Op::Const(Literal::Int(value)) => [value.into(); 2],
        Op::Size(size) => <[i64; 2]>::from(size.range()).map(i128::from),
        Op::Iota => [0, i128::from(node.count().upper_bound().max(1)) - 1],
        Op::Concat { .. } => node.inputs.iter().map(|&part| ranges[part]).reduce(union)?,
        // An empty table gives zeros.
        Op::Gather => union(input(0), [0, 0]),
        Op::Select => union(branch(graph, id, true, ranges), branch(graph, id, false, ranges)),
        Op::Binary(op) => match (op, input(0), input(1)) {
            (BinaryOp::Add, a, b) => [a[0] + b[0], a[1] + b[1]],
            (BinaryOp::Sub, a, b) => [a[0] - b[1], a[1] - b[0]],
            (BinaryOp::Mul, a, b) if a[0] >= 0 && b[0] >= 0 => [a[0] * b[0], a[1] * b[1]],
            (BinaryOp::Max, a, b) => [a[0].max(b[0]), a[1].max(b[1])],
            (BinaryOp::Min, a, b) => [a[0].min(b[0]), a[1].min(b[1])],
            (BinaryOp::Rem, a, b) if a[0] >= 0 && b[0] > 0 => [0, b[1] - 1],
            _ => return None,
        },
        Op::Result(_) => {
            let source = &graph.nodes[node.inputs[0]];
            let Op::Sparse { op, .. } = source.op else { return None };
            let length = i128::from(graph.nodes[source.inputs[0]].shape[1].upper_bound().max(1));
            match op {
                Sparse::Sort { .. } => [0, length - 1],
                Sparse::Search { .. } | Sparse::Count | Sparse::Last => [0, length],
                Sparse::Threshold { .. } | Sparse::Overwrite => return None,
            }
        }
        ref op if op.is_simple_view() || *op == Op::Cast => input(0),
        _ => return None,
    })
}

/// The range of a selection's branch where it is taken, which is narrower if the condition compares
/// it, as a clamp's does.
fn branch(graph: &Graph, select: NodeId, holds: bool, ranges: &[Range]) -> Range {
    let inputs = &graph.nodes[select].inputs;
    let (condition, own) = (&graph.nodes[inputs[0]], inputs[if holds { 1 } else { 2 }]);
    let [low, high] = ranges[own];
    let (Op::Binary(BinaryOp::Lt | BinaryOp::Le), &[a, b]) = (&condition.op, &condition.inputs[..])
    else {
        return [low, high];
    };
    match if holds { [a, b] } else { [b, a] } {
        [lesser, greater] if lesser == own => [low, ranges[greater][1].clamp(low, high)],
        [lesser, greater] if greater == own => [ranges[lesser][0].clamp(low, high), high],
        _ => [low, high],
    }
}
