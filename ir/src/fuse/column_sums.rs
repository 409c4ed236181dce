//! The sums of a matrix's columns, such as a bias's gradient, ride on a kernel that walks the matrix
//! anyway. That leaves partial sums, which a small reduction then adds up.

use super::form::{Fused, GroupId, Kind, Space};
use crate::Expr;
use crate::analysis::{Lines, lines_of};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::target::{Problem, Target};

/// A second round of partial sums pays if it leaves this many times fewer.
const SHRINKAGE: i64 = 4;

pub(super) fn column_sum(graph: &Graph, id: NodeId) -> Option<Lines> {
    let node = &graph.nodes[id];
    let Op::Reduce { op, .. } = node.op else { return None };
    Some(lines_of(graph, id)).filter(|lines| lines.is_column_sum(op, node.dtype))
}

/// Adds a node for the partial sums of `sum`, if that pays, and gives the node that finishes it.
pub(super) fn sum_by_parts(
    fused: &mut Fused,
    sum: Node,
    lines: Lines,
    target: &dyn Target,
) -> Option<Node> {
    let (rows, cols) = (lines.outer * lines.length, lines.inner);
    let by_rows = Space::of_lines(Lines::rows(rows, cols));
    let id = fused.laid.push(Node { op: Op::PartialSums, ..sum.clone() }, None);
    fused.make_room();

    let mut hosts = Vec::new();
    if let Some(&deepest) = fused.producers(id).first() {
        let near = [deepest].into_iter().chain(fused.groups[deepest].users.iter().copied());
        hosts.extend(near.filter(|&group| fused.groups[group].space == by_rows));
        hosts.push(deepest);
    }
    let hosted = hosts.into_iter().find_map(|group| {
        let (space, partials) = offer(fused, group, lines, target)?;
        fused.host(id, group, space, target).then_some(partials)
    });
    let partials = hosted.or_else(|| {
        let is_long =
            lines.outer != Expr::ONE || target.parts(&Problem::Reduce(lines.at_bounds())) > 1;
        let own = target.best(&Problem::Rows { rows, cols, reach: 0 }).filter(|_| is_long)?;
        fused.found(id, by_rows);
        Some(per_segment(own.parts, lines.outer))
    });
    let Some(partials) = partials else {
        fused.laid.graph.nodes.pop();
        fused.laid.placements.pop();
        return None;
    };
    fused.laid.graph.nodes[id].shape[1] = partials;
    fused.laid.store(id, None);
    let op = if partials == Expr::ONE { Op::Copy } else { sum.op };
    let (rest, lines) = (Node { op, inputs: vec![id], ..sum }, Lines { length: partials, ..lines });
    // A tall product leaves more than the few blocks of one small reduction should add up.
    let own = target.best(&Problem::Rows { rows: lines.outer * partials, cols, reach: 0 });
    let is_tall = own.is_some_and(|own| partials.at_bounds() > SHRINKAGE * own.parts.at_bounds())
        && target.parts(&Problem::Reduce(lines.at_bounds())) > SHRINKAGE;
    is_tall.then(|| sum_by_parts(fused, rest.clone(), lines, target)).flatten().or(Some(rest))
}

fn per_segment(partials: Expr, segments: Expr) -> Expr {
    if segments == Expr::ONE {
        partials
    } else {
        (partials.at_bounds() / segments.at_bounds().max(1)).max(1).into()
    }
}

impl Fused {
    /// Into how many segments the group's rows fall, and how many partial sums it leaves for each.
    pub(crate) fn partial_sums(&self, group: GroupId) -> Option<[Expr; 2]> {
        let nodes = self.groups[group].members.iter().map(|&id| self.node(id));
        let sums = nodes.filter(|node| node.op == Op::PartialSums);
        sums.map(|node| [node.shape[0], node.shape[1]])
            .max_by_key(|&[segments, _]| segments != Expr::ONE)
    }
}

/// The space in which the group could sum the columns, and how many partial sums it would leave.
fn offer(
    fused: &Fused,
    group: GroupId,
    lines: Lines,
    target: &dyn Target,
) -> Option<(Space, Expr)> {
    let (rows, cols, is_segmented) =
        (lines.outer * lines.length, lines.inner, lines.outer != Expr::ONE);
    let own = &fused.groups[group];
    if let Kind::Epilogue(anchor) = own.space.kind {
        let node = fused.node(anchor);
        let is_plain = matches!(node.op, Op::Matmul { .. }) && !fused.laid.unpacks(anchor);
        if !is_plain || is_segmented || node.shape != [Expr::ONE, rows, cols] {
            return None;
        }
        let matmul = fused.laid.matmul(anchor, &fused.paired(group), &mut |_| 0);
        return Some((own.space, target.best(&Problem::MatmulWithSums(&matmul))?.parts));
    }
    let by_rows = Space::of_lines(Lines::rows(rows, cols));
    let space = own.space.joined(by_rows).filter(|_| own.space.points == by_rows.points)?;
    let reach = own.members.iter().map(|&id| fused.reach[id]).max().unwrap_or(0);
    let partials = match fused.partial_sums(group) {
        Some([segments, each]) if segments == lines.outer => each,
        Some([segments, each]) if !is_segmented => segments * each,
        None if reach == 0 || !is_segmented => {
            per_segment(target.best(&Problem::Rows { rows, cols, reach })?.parts, lines.outer)
        }
        _ => return None,
    };
    Some((space, partials))
}
