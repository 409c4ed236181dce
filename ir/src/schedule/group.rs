//! Fusion: gives each computed value a home, the earliest kernel that has its operands at hand.
//!
//! A kernel computes a member at the member's own row-major position: that of the kernel's point,
//! or that of its row. A home only says where a value could be stored from. One whose values are
//! all recomputed by their readers never becomes a kernel.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Target;
use super::index::{Lines, bases, follow, parts};
use super::layout::Layout;
use super::task::matmul_skeleton;
use super::twins::{are_twins, twin};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::kernel::Skeleton;
use crate::{Expr, Var};

pub(super) type GroupId = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Map,
    Row(Lines),
    /// The epilogue of this matmul or scatter.
    Epilogue(NodeId),
    /// This node takes no others along.
    Alone(NodeId),
}

/// A kernel's iteration space.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Space {
    pub kind: Kind,
    pub points: Expr,
}

pub(super) struct Group {
    pub space: Space,
    /// Empty once the group has been merged into another.
    pub members: Vec<NodeId>,
    /// Greater than that of every group that this one reads.
    pub level: usize,
    producers: BTreeSet<GroupId>,
    users: BTreeSet<GroupId>,
}

pub(super) struct Groups<'t> {
    pub all: Vec<Group>,
    pub homes: Vec<Option<GroupId>>,
    /// For each node, over how many rows of its home's other members it is computed.
    pub reach: Vec<i64>,
    in_memory: Vec<bool>,
    target: &'t dyn Target,
}

impl Space {
    fn of_lines(lines: Lines) -> Space {
        Space { kind: Kind::Row(lines), points: lines.count() * lines.length }
    }

    /// Where a member of `count` elements is computed, if there can be such a member.
    pub fn position(self, count: Expr) -> Option<Expr> {
        match self.kind {
            Kind::Alone(_) => None,
            Kind::Row(lines) if count == self.points => Some(lines.point()),
            Kind::Row(lines) => (count == lines.count()).then(|| lines.row()),
            _ => (count == self.points).then(|| Expr::var(Var::Col, count)),
        }
    }

    /// How many rows `flat` is beyond where the member is computed, if it is in the same column.
    pub fn rows_away(self, member: &Node, flat: Expr) -> Option<i64> {
        let distance = flat - self.position(member.count())?;
        match self.kind {
            _ if distance == Expr::ZERO => Some(0),
            Kind::Row(lines) if !lines.is_across() && member.count() == self.points => {
                distance.exact_div(lines.length)?.as_const()
            }
            _ => None,
        }
    }

    /// The space that holds the members of both.
    fn joined(self, other: Space) -> Option<Space> {
        match (self.kind, other.kind) {
            (_, Kind::Map) => self.position(other.points).map(|_| self),
            (Kind::Map, _) => other.joined(self),
            (Kind::Row(_), _) => (self == other).then_some(self),
            _ => None,
        }
    }
}

impl<'t> Groups<'t> {
    pub fn new(layout: &mut Layout, target: &'t dyn Target) -> Groups<'t> {
        let in_memory = layout.placements.iter().map(Option::is_some).collect();
        let mut groups =
            Groups { all: Vec::new(), homes: Vec::new(), reach: Vec::new(), in_memory, target };
        groups.make_room(&layout.graph);
        for id in visiting_order(&layout.graph) {
            if let Some(lines) = column_sum(&layout.graph, id) {
                groups.sum_by_strips(layout, id, lines);
            }
            let (graph, node) = (&layout.graph, &layout.graph.nodes[id]);
            let own = |kind| Space { kind, points: node.count() };
            match node.op {
                Op::Input(_)
                | Op::Read(_)
                | Op::Const(_)
                | Op::Size(_)
                | Op::Iota
                | Op::Update { .. } => {}
                ref op if op.is_view() => {}
                Op::Matmul { .. } | Op::ScatterAdd => {
                    groups.found(graph, id, own(Kind::Epilogue(id)))
                }
                Op::Attention { .. }
                | Op::AttentionGrad { .. }
                | Op::Check { .. }
                | Op::AllReduce => {
                    groups.found(graph, id, own(Kind::Alone(id)));
                }
                Op::Copy if layout.commits.contains(&id) => {
                    groups.found(graph, id, own(Kind::Alone(id)))
                }
                Op::Extra(_) => groups.admit(graph, id, groups.producers(graph, id)[0]),
                Op::Reduce { first, end, .. } => {
                    let lines = Lines::of(&graph.nodes[node.inputs[0]].shape, first, end);
                    groups.fuse(layout, id, Space::of_lines(lines));
                }
                _ => groups.fuse(layout, id, own(Kind::Map)),
            }
        }
        groups
    }

    /// Takes note of nodes that have been added.
    pub fn make_room(&mut self, graph: &Graph) {
        self.homes.resize(graph.nodes.len(), None);
        self.reach.resize(graph.nodes.len(), 0);
    }

    /// The homes of the node's operands, deepest first.
    fn producers(&self, graph: &Graph, id: NodeId) -> Vec<GroupId> {
        let operands = graph.nodes[id].inputs.iter().flat_map(|&input| bases(graph, input));
        let mut homes: Vec<GroupId> = operands.filter_map(|base| self.homes[base]).collect();
        homes.sort_by_key(|&home| {
            let group = &self.all[home];
            Reverse((group.level, group.space.kind != Kind::Map, home))
        });
        homes.dedup();
        homes
    }

    /// Puts the node with its deepest producer that can take it, and brings the others along.
    fn fuse(&mut self, layout: &Layout, id: NodeId, own: Space) {
        let graph = &layout.graph;
        let producers = self.producers(graph, id);
        let host = producers.iter().find_map(|&group| {
            let space = self.all[group].space.joined(own)?;
            self.can_host(graph, id, group, space).then_some((group, space))
        });
        let Some((host, space)) = host else { return self.found(graph, id, own) };
        self.all[host].space = space;
        self.admit(graph, id, host);
        for other in producers.into_iter().filter(|&other| other != host) {
            self.merge(layout, other, host);
        }
    }

    fn can_host(&self, graph: &Graph, id: NodeId, group: GroupId, space: Space) -> bool {
        self.reach_in(graph, id, group, space).is_some()
            && self.producers(graph, id).iter().all(|&other| !self.feeds(group, other, false))
    }

    /// If each operand that lives in `group` is wanted where a kernel over `space` has it, or a
    /// few rows from there: how many rows the node then reaches over.
    fn reach_in(&self, graph: &Graph, id: NodeId, group: GroupId, space: Space) -> Option<i64> {
        let node = &graph.nodes[id];
        let own = || space.position(node.count());
        let is_inside = |id| bases(graph, id).iter().any(|&base| self.homes[base] == Some(group));
        let mut pending = Vec::new();
        for (number, &input) in node.inputs.iter().enumerate().filter(|&(_, &id)| is_inside(id)) {
            let wanted = match (&node.op, number) {
                (Op::Gather, 0) | (Op::Matmul { .. } | Op::ScatterAdd, _) => None,
                (Op::Gather, _) => own().map(|flat| flat / node.shape[2]),
                (Op::Random { .. }, _) => Some(Expr::ZERO),
                (Op::Reduce { .. } | Op::StripSums, _) => space.position(space.points),
                _ => own(),
            };
            pending.push(follow(graph, input, wanted?));
        }
        let mut reach = 0;
        while let Some((base, flat)) = pending.pop() {
            match graph.nodes[base].op {
                Op::StripSums | Op::Update { .. } => return None,
                Op::Concat { .. } if self.in_memory[base] => return None,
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
        let window = if let Kind::Row(lines) = space.kind {
            self.target.window_rows(lines.length)
        } else {
            0
        };
        (reach <= window).then_some(reach)
    }

    /// Whether `to` must wait for `from`; with `indirectly`, by way of a third group.
    pub fn feeds(&self, from: GroupId, to: GroupId, indirectly: bool) -> bool {
        let (mut seen, mut stack) = (BTreeSet::new(), vec![from]);
        while let Some(group) = stack.pop() {
            for &user in &self.all[group].users {
                if user == to && !(indirectly && group == from) {
                    return true;
                }
                if self.all[user].level < self.all[to].level && seen.insert(user) {
                    stack.push(user);
                }
            }
        }
        false
    }

    fn found(&mut self, graph: &Graph, id: NodeId, space: Space) {
        let (members, producers, users) = Default::default();
        self.all.push(Group { space, members, level: 0, producers, users });
        self.admit(graph, id, self.all.len() - 1);
    }

    pub fn admit(&mut self, graph: &Graph, id: NodeId, group: GroupId) {
        for producer in self.producers(graph, id) {
            self.connect(producer, group);
        }
        self.reach[id] = self.reach_in(graph, id, group, self.all[group].space).unwrap_or(0);
        self.homes[id] = Some(group);
        self.all[group].members.push(id);
    }

    pub fn connect(&mut self, producer: GroupId, user: GroupId) {
        if producer == user {
            return;
        }
        self.all[producer].users.insert(user);
        self.all[user].producers.insert(producer);
        let mut raised = vec![(user, self.all[producer].level + 1)];
        while let Some((group, level)) = raised.pop() {
            if self.all[group].level < level {
                self.all[group].level = level;
                raised.extend(self.all[group].users.iter().map(|&user| (user, level + 1)));
            }
        }
    }

    /// Moves the members of `other`, which `host` reads, into `host` if one kernel can do both.
    fn merge(&mut self, layout: &Layout, other: GroupId, host: GroupId) {
        let (graph, both) = (&layout.graph, [&self.all[host], &self.all[other]]);
        let paired = || are_twins(layout, both, self.target).then_some(both[0].space);
        let Some(space) = both[0].space.joined(both[1].space).or_else(paired) else { return };
        // A reduction cannot be recomputed, so its other users must not be made to wait.
        let is_later =
            |&group: &GroupId| group != other && self.all[group].level >= self.all[other].level;
        if (self.all[other].space.kind != Kind::Map
            && self.all[host].producers.iter().any(is_later))
            || !self.all[host]
                .members
                .iter()
                .all(|&id| self.reach_in(graph, id, other, space) == Some(0))
            || self.feeds(other, host, true)
        {
            return;
        }
        let mut members = std::mem::take(&mut self.all[other].members);
        members.iter().for_each(|&id| self.homes[id] = Some(host));
        members.append(&mut self.all[host].members);
        (self.all[host].members, self.all[host].space) = (members, space);
        for producer in std::mem::take(&mut self.all[other].producers) {
            self.all[producer].users.remove(&other);
            self.connect(producer, host);
        }
        for user in std::mem::take(&mut self.all[other].users) {
            self.all[user].producers.remove(&other);
            self.connect(host, user);
        }
    }

    /// Has a kernel that walks the matrix anyway sum strips of its rows, and leaves the node the
    /// strips to add up.
    fn sum_by_strips(&mut self, layout: &mut Layout, id: NodeId, lines: Lines) {
        let target = self.target;
        let (rows, cols) = (lines.length, lines.inner);
        let by_rows = Space::of_lines(Lines::rows(rows, cols));
        let row_strips = target.strips(&Skeleton::Row { across: false }, rows, cols);
        let node = layout.graph.nodes[id].clone();
        let sums = layout.add(Node { op: Op::StripSums, ..node });
        self.make_room(&layout.graph);

        let graph = &layout.graph;
        let mut candidates = Vec::new();
        if let Some(&deepest) = self.producers(graph, sums).first() {
            let near = [deepest].into_iter().chain(self.all[deepest].users.iter().copied());
            candidates.extend(near.filter(|&group| self.all[group].space == by_rows));
            candidates.push(deepest);
        }
        let host = candidates.into_iter().find_map(|group| {
            let own = self.all[group].space;
            let (space, strips) = match own.kind {
                Kind::Epilogue(anchor) if graph.nodes[anchor].shape == [Expr::ONE, rows, cols] => {
                    let twin = twin(graph, &self.all[group]);
                    let matmul = matmul_skeleton(layout, anchor, twin, &mut |_| 0);
                    let skeleton = Skeleton::Matmul(matmul.filter(|_| !layout.unpacks(anchor))?);
                    (own, target.strips(&skeleton, rows, cols)?)
                }
                _ => {
                    let slides = self.all[group].members.iter().any(|&id| self.reach[id] > 0);
                    let strips =
                        if slides { target.sliding_strips(rows, cols) } else { row_strips };
                    (own.joined(by_rows).filter(|_| own.points == by_rows.points)?, strips?)
                }
            };
            self.can_host(graph, sums, group, space).then_some((group, space, strips))
        });
        let is_long = target.reduction_splits(cols.typical(), rows.typical(), true) > 1;
        let strips = match (host, row_strips) {
            (Some((group, space, strips)), _) => {
                self.all[group].space = space;
                self.admit(graph, sums, group);
                strips
            }
            (None, Some(strips)) if is_long => {
                self.found(graph, sums, by_rows);
                strips
            }
            _ => return,
        };
        layout.graph.nodes[sums].shape = vec![strips, cols];
        layout.store(sums, None);
        let node = &mut layout.graph.nodes[id];
        node.inputs = vec![sums];
        node.op = match node.op {
            Op::Reduce { op, .. } if strips != Expr::ONE => Op::Reduce { op, first: 0, end: 1 },
            _ => Op::Copy,
        };
    }
}

fn column_sum(graph: &Graph, id: NodeId) -> Option<Lines> {
    let node = &graph.nodes[id];
    let Op::Reduce { op, first, end } = node.op else { return None };
    let lines = Lines::of(&graph.nodes[node.inputs[0]].shape, first, end);
    lines.is_column_sum(op, node.dtype).then_some(lines)
}

/// A topological order in which column sums come as late as they can, so that the kernels which
/// could make them exist by then.
fn visiting_order(graph: &Graph) -> Vec<NodeId> {
    let mut order: Vec<NodeId> = (0..graph.nodes.len()).collect();
    let original = |mut id: NodeId| {
        while graph.nodes[id].op == Op::Copy {
            id = graph.nodes[id].inputs[0];
        }
        id
    };
    order.sort_by_key(|&id| original(id));
    let mut phases = vec![0; order.len()];
    for &id in &order {
        let latest = graph.nodes[id].inputs.iter().map(|&input| phases[input]).max();
        phases[id] = latest.unwrap_or(0) + usize::from(column_sum(graph, id).is_some());
    }
    order.sort_by_key(|&id| phases[id]);
    order
}
