//! A laid-out graph whose computed values are grouped into kernels.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;

use crate::analysis::{Lines, bases};
use crate::graph::{Node, NodeId, Op};
use crate::kernel::Product;
use crate::layout::LaidOut;
use crate::verify::{Verdict, ensure};
use crate::{Expr, Var};

pub type GroupId = usize;

/// A kernel computes a member at the member's own row-major position: that of the kernel's point, or
/// that of its row. A value that has no place in memory is recomputed by each kernel that reads it.
#[derive(Clone, Debug)]
pub struct Fused {
    pub laid: LaidOut,
    pub groups: Vec<Group>,
    /// For each computed node, the group that it could be stored from.
    pub homes: Vec<Option<GroupId>>,
    /// For each node, over how many rows of its home's other members it is computed.
    pub reach: Vec<i64>,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub space: Space,
    /// Operands come before their users. Empty once the group has been merged into another.
    pub members: Vec<NodeId>,
    /// Greater than that of every group that this one reads.
    pub level: usize,
    pub producers: BTreeSet<GroupId>,
    pub users: BTreeSet<GroupId>,
}

/// A kernel's iteration space.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub kind: Kind,
    pub points: Expr,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Map,
    /// Reductions along these lines.
    Row(Lines),
    /// The epilogue of one or more matvecs of these sizes.
    Matvec(Product),
    /// This prefix scan, with what comes before and after it at each point.
    Scan(NodeId, Lines),
    /// The epilogue of this matmul, scatter or window.
    Epilogue(NodeId),
    /// This node takes no others along.
    Alone(NodeId),
}

impl Space {
    pub fn of_lines(lines: Lines) -> Space {
        Space { kind: Kind::Row(lines), points: lines.count() * lines.length }
    }

    /// Where a member of `count` elements is computed, if there can be such a member.
    pub fn position(self, count: Expr) -> Option<Expr> {
        match self.kind {
            Kind::Row(lines) if count != self.points => {
                (count == lines.count()).then(|| lines.row())
            }
            _ if count != self.points => None,
            Kind::Row(lines) | Kind::Scan(_, lines) => Some(lines.point()),
            Kind::Matvec(own) => {
                Some(Expr::var(Var::Batch, own.m) * own.n + Expr::var(Var::Row, own.n))
            }
            Kind::Map | Kind::Epilogue(_) => Some(Expr::var(Var::Col, count)),
            Kind::Alone(_) => None,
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
    pub(super) fn joined(self, other: Space) -> Option<Space> {
        match (self.kind, other.kind) {
            (_, Kind::Map) => self.position(other.points).map(|_| self),
            (Kind::Map, _) => other.joined(self),
            (Kind::Row(_) | Kind::Matvec(_), _) => (self == other).then_some(self),
            _ => None,
        }
    }
}

/// The positions of the elements of its vectors and of its matrix that a matvec's point multiplies.
pub(crate) fn matvec_operands(Product { m, n, k, .. }: Product) -> [Expr; 2] {
    [Expr::var(Var::Batch, m), Expr::var(Var::Row, n)].map(|line| line * k + Expr::var(Var::Col, k))
}

impl Fused {
    pub fn node(&self, id: NodeId) -> &Node {
        &self.laid.graph.nodes[id]
    }

    pub fn is_stored(&self, id: NodeId) -> bool {
        self.laid.placements[id].is_some()
    }

    /// Whether its home must run for the node's sake.
    pub fn is_effect(&self, id: NodeId) -> bool {
        self.is_stored(id) || matches!(self.node(id).op, Op::Check { .. } | Op::Foreign(_))
    }

    /// The matmuls that the group computes beside its own.
    pub fn paired(&self, group: GroupId) -> Vec<NodeId> {
        let own = &self.groups[group];
        let is_it = |&id: &NodeId| {
            matches!(self.node(id).op, Op::Matmul { .. }) && own.space.kind != Kind::Epilogue(id)
        };
        own.members.iter().copied().filter(is_it).collect()
    }

    /// The homes of the node's operands, deepest first.
    pub(super) fn producers(&self, id: NodeId) -> Vec<GroupId> {
        let operands =
            self.node(id).inputs.iter().flat_map(|&input| bases(&self.laid.graph, input));
        let mut homes: Vec<GroupId> = operands.filter_map(|base| self.homes[base]).collect();
        homes.sort_by_key(|&home| {
            let group = &self.groups[home];
            Reverse((group.level, group.space.kind != Kind::Map, home))
        });
        homes.dedup();
        homes
    }

    /// Whether `to` must wait for `from`; with `indirectly`, by way of a third group.
    pub(super) fn feeds(&self, from: GroupId, to: GroupId, indirectly: bool) -> bool {
        let (mut seen, mut stack) = (BTreeSet::new(), vec![from]);
        while let Some(group) = stack.pop() {
            for &user in &self.groups[group].users {
                if user == to && !(indirectly && group == from) {
                    return true;
                }
                if self.groups[user].level < self.groups[to].level && seen.insert(user) {
                    stack.push(user);
                }
            }
        }
        false
    }

    /// Takes note of the nodes that have been added or removed at the end.
    pub(super) fn make_room(&mut self) {
        self.homes.resize(self.laid.graph.nodes.len(), None);
        self.reach.resize(self.laid.graph.nodes.len(), 0);
    }

    /// Makes the node the first member of a new group.
    pub(super) fn found(&mut self, id: NodeId, space: Space) {
        let (members, producers, users) = Default::default();
        self.groups.push(Group { space, members, level: 0, producers, users });
        self.admit(id, self.groups.len() - 1, 0);
    }

    pub(super) fn admit(&mut self, id: NodeId, group: GroupId, reach: i64) {
        self.producers(id).into_iter().for_each(|producer| self.connect(producer, group));
        (self.homes[id], self.reach[id]) = (Some(group), reach);
        self.groups[group].members.push(id);
    }

    pub(super) fn connect(&mut self, producer: GroupId, user: GroupId) {
        if producer == user {
            return;
        }
        self.groups[producer].users.insert(user);
        self.groups[user].producers.insert(producer);
        let mut raised = vec![(user, self.groups[producer].level + 1)];
        while let Some((group, level)) = raised.pop() {
            if self.groups[group].level < level {
                self.groups[group].level = level;
                raised.extend(self.groups[group].users.iter().map(|&user| (user, level + 1)));
            }
        }
    }

    pub fn verify(&self) -> Verdict {
        self.laid.verify()?;
        for (id, node) in self.laid.graph.nodes.iter().enumerate() {
            let is_given = node.op.costs_nothing()
                || matches!(node.op, Op::Input(_) | Op::Read(_) | Op::Update { .. });
            ensure!(
                is_given == self.homes[id].is_none(),
                "%{id} has the home {:?}",
                self.homes[id]
            );
            let Some(home) = self.homes[id] else { continue };
            let Group { space, members, level, .. } = &self.groups[home];
            ensure!(members.contains(&id), "%{id} is not a member of its home");
            let has_no_position = node.op.results().is_some()
                || matches!(node.op, Op::PartialSums | Op::Result(_))
                || matches!(space.kind, Kind::Alone(_));
            ensure!(
                has_no_position || space.position(node.count()).is_some(),
                "%{id} does not fit its home"
            );
            let is_earlier = |&other: &GroupId| other == home || self.groups[other].level < *level;
            ensure!(self.producers(id).iter().all(is_earlier), "%{id} reads a later group");
        }
        Ok(())
    }
}

impl fmt::Display for Fused {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut groups =
            Vec::from_iter(self.groups.iter().filter(|group| !group.members.is_empty()));
        groups.sort_by_key(|group| group.level);
        for Group { space, members, .. } in groups {
            match space.kind {
                Kind::Map => write!(f, "map of {}", space.points),
                Kind::Row(lines) => write!(f, "{} rows of {}", lines.count(), lines.length),
                Kind::Matvec(own) => write!(f, "matvec of {} x {} x {}", own.m, own.n, own.k),
                Kind::Scan(anchor, _) | Kind::Epilogue(anchor) => write!(f, "around %{anchor}"),
                Kind::Alone(anchor) => write!(f, "%{anchor} alone"),
            }?;
            let runs = members.iter().any(|&id| self.is_effect(id));
            writeln!(f, "{}:", if runs { "" } else { ", recomputed by its readers" })?;
            for &id in members {
                let text = fmt::from_fn(|f| self.laid.write_node(f, id)).to_string();
                text.lines().try_for_each(|line| writeln!(f, "  {line}"))?;
            }
        }
        Ok(())
    }
}
