//! Whether a kernel has a node's operands where it would compute the node.

use super::form::{Fused, GroupId, Kind, Space};
use crate::Expr;
use crate::analysis::{bases, follow, parts};
use crate::graph::{NodeId, Op};
use crate::target::{Problem, Target};

impl Fused {
    /// Admits the node to the group, whose space becomes `space`, if that can be done.
    pub(super) fn host(
        &mut self,
        id: NodeId,
        group: GroupId,
        space: Space,
        target: &dyn Target,
    ) -> bool {
        let Some(reach) = self.reach_in(id, group, space, target) else { return false };
        if self.producers(id).iter().any(|&other| self.feeds(group, other, false)) {
            return false;
        }
        self.groups[group].space = space;
        self.admit(id, group, reach);
        true
    }

    /// If each operand that lives in `group` is wanted where a kernel over `space` has it, or a few
    /// rows from there: how many rows the node then reaches over.
    pub(super) fn reach_in(
        &self,
        id: NodeId,
        group: GroupId,
        space: Space,
        target: &dyn Target,
    ) -> Option<i64> {
        let (graph, node) = (&self.laid.graph, self.node(id));
        let own = || space.position(node.count());
        let is_inside = |id| bases(graph, id).iter().any(|&base| self.homes[base] == Some(group));
        let mut pending = Vec::new();
        for (number, &input) in node.inputs.iter().enumerate().filter(|&(_, &id)| is_inside(id)) {
            let wanted = match (&node.op, number) {
                (Op::Gather, 1) => own().map(|flat| flat / node.shape[2]),
                (Op::Random { .. }, _) => Some(Expr::ZERO),
                (Op::PrefixScan(scan), _) if number < scan.carries => None,
                (Op::Reduce { .. } | Op::PartialSums | Op::PrefixScan(_), _) => {
                    space.position(space.points)
                }
                (op, _) if op.is_elementwise() || *op == Op::Copy => own(),
                _ => None,
            };
            pending.push(follow(graph, input, wanted?));
        }
        let mut reach = 0;
        while let Some((base, flat)) = pending.pop() {
            match graph.nodes[base].op {
                Op::PartialSums | Op::Update { .. } => return None,
                Op::Concat { .. } if self.is_stored(base) => return None,
                Op::Concat { .. } => {
                    let inside =
                        parts(graph, base, flat).into_iter().filter(|part| is_inside(part.0));
                    pending.extend(inside.map(|(part, flat, _)| follow(graph, part, flat)));
                }
                _ => {
                    reach = reach
                        .max(self.reach[base] + space.rows_away(&graph.nodes[base], flat)?.abs())
                }
            }
        }
        match space.kind {
            _ if reach == 0 => Some(0),
            _ if self.partial_sums(group).is_some_and(|[segments, _]| segments != Expr::ONE) => {
                None
            }
            Kind::Row(lines) => target
                .best(&Problem::Rows { rows: lines.count(), cols: lines.length, reach })
                .map(|_| reach),
            _ => None,
        }
    }
}
