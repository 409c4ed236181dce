//! What the elements of attention's modifiers are computed from.

use rustc_hash::FxHashSet;

use super::positions::{follow, parts};
use crate::graph::{Graph, NodeId, Op};
use crate::{Expr, Var};

/// A bias, or the scores' gradient, is stored up to this size if that is faster. Beyond it, memory comes first.
pub(crate) const MOST_QUADRATIC_BYTES: i64 = 256 << 20;

/// The position, in a modifier of this shape, of a kernel's point.
pub(crate) fn modifier_point(shape: &[Expr]) -> Expr {
    let sizes = [shape[0] * shape[1], shape[2], shape[3]];
    let vars = [Var::Batch, Var::Row, Var::Col];
    Expr::flatten(&[0, 1, 2].map(|axis| Expr::var(vars[axis], sizes[axis])), &sizes)
}

/// The elements that element `flat` of `id` is computed from, itself among them and none of a view. It
/// looks behind those that a kernel could compute and whose position `is_open`.
pub(crate) fn ingredients(
    graph: &Graph,
    id: NodeId,
    flat: Expr,
    is_open: &dyn Fn(Expr) -> bool,
) -> FxHashSet<(NodeId, Expr)> {
    let (mut found, mut pending) = (FxHashSet::default(), vec![(id, flat)]);
    while let Some((id, flat)) = pending.pop() {
        let (id, flat) = follow(graph, id, flat);
        let node = &graph.nodes[id];
        match node.op {
            _ if !found.insert((id, flat)) || !is_open(flat) => {}
            Op::Gather => pending.push((node.inputs[1], flat / node.shape[2])),
            Op::Concat { .. } => {
                pending.extend(parts(graph, id, flat).into_iter().map(|own| (own.0, own.1)))
            }
            ref op if op.is_elementwise() => {
                pending.extend(node.inputs.iter().map(|&own| (own, flat)))
            }
            _ => {}
        }
    }
    found
}
