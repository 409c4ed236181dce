//! Whether a row kernel can repeat another's reduction for itself, as a matvec does its norm.

use rustc_hash::FxHashSet;

use super::group::{GroupId, Groups};
use super::index::{bases, follow};
use super::layout::Layout;
use crate::graph::{NodeId, Op};
use crate::{Expr, Var};

const MOST_STEPS: usize = 512;

/// Whether each of the reader's rows would want just one element of the reduction, were nothing
/// more stored.
pub(super) fn is_read_by_rows(
    layout: &Layout,
    groups: &Groups,
    reader: GroupId,
    reduction: NodeId,
) -> bool {
    let (graph, space) = (&layout.graph, groups.all[reader].space);
    if graph.nodes[reduction].count() == Expr::ONE {
        return true;
    }
    // Without a position, an element could be any.
    let members = groups.all[reader].members.iter();
    let mut pending: Vec<(NodeId, Option<Expr>)> =
        members.map(|&id| (id, space.position(graph.nodes[id].count()))).collect();
    let mut seen = FxHashSet::default();
    while let Some((id, flat)) = pending.pop() {
        let (node, is_member) = (&graph.nodes[id], groups.homes[id] == Some(reader));
        if seen.len() > MOST_STEPS || (id == reduction && flat.is_none_or(|e| e.uses(Var::Col))) {
            return false;
        }
        let is_earlier = id <= reduction && node.op != Op::Copy;
        if !seen.insert((id, flat))
            || (!is_member && (is_earlier || layout.placements[id].is_some()))
        {
            continue;
        }
        let wanted = match node.op {
            Op::Unary(_) | Op::Binary(_) | Op::Cast | Op::Select | Op::Copy => flat,
            Op::Reduce { .. } if is_member => space.position(space.points),
            Op::Reduce { .. } => {
                let length = graph.nodes[node.inputs[0]].shape[1];
                flat.map(|line| line * length + Expr::var(Var::Col, length))
            }
            _ => None,
        };
        for &input in &node.inputs {
            match wanted.map(|flat| follow(graph, input, flat)) {
                Some((base, flat)) => pending.push((base, Some(flat))),
                None => pending.extend(bases(graph, input).into_iter().map(|base| (base, None))),
            }
        }
    }
    true
}
