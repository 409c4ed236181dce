//! Store or recompute: for each kernel, last to first, a minimum cut between what only it can
//! make and what later kernels need. Costs are in bytes moved.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::algo::dinics;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::Target;
use super::group::{GroupId, Groups, Kind};
use super::index::{Lines, bases};
use super::layout::Layout;
use super::prologue::is_read_by_rows;
use super::unpacking::is_unpacked;
use crate::graph::{Node, NodeId, Op};
use crate::{BinaryOp, Expr, UnaryOp};

const UNCUTTABLE: u64 = 1 << 60;
/// The cost of reading a state after it is overwritten, which forces a copy of it.
const STALE_READ: u64 = 1 << 44;
/// The cost of storing unpacked weights, which are kept narrow to save memory.
const WIDE_COPY: u64 = 1 << 44;
/// However small the tensor, this many operations in a row take as long as a launch.
const OPERATIONS_PER_LAUNCH: i64 = 256;
/// About how many times a row kernel computes what all its rows share.
const SHARING_TEAMS: i64 = 256;
/// The same for one of several vectors, which a whole block shares.
const SHARING_BLOCKS: i64 = 64;
/// The fewest rows that must share one of several vectors.
const SHARING_ROWS: i64 = 16;
/// Shorter rows are not worth padding for aligned access.
const SHORTEST_PADDED_ROW: i64 = 64;

/// How many elements of a value each kernel evaluates, for each path of views that it takes.
type Readers = BTreeMap<(GroupId, u64), i64>;

/// Gives a place to each value that is better stored.
pub(super) fn choose_stores(layout: &mut Layout, groups: &Groups, target: &dyn Target) {
    let mut overwritten_at = FxHashMap::default();
    for (placement, home) in layout.placements.iter().zip(&groups.homes) {
        if let (Some(placement), Some(home)) = (placement, home) {
            overwritten_at.insert(placement.buffer, groups.all[*home].level);
        }
    }
    let readers = vec![Readers::new(); layout.graph.nodes.len()];
    let mut chooser = Chooser { layout, groups, target, readers, overwritten_at };
    let mut order: Vec<GroupId> = (0..groups.all.len()).collect();
    order.sort_by_key(|&group| Reverse(groups.all[group].level));
    for group in order {
        chooser.settle(group);
    }
}

struct Chooser<'a> {
    layout: &'a mut Layout,
    groups: &'a Groups<'a>,
    target: &'a dyn Target,
    /// For each value, the kernels other than its home that need it.
    readers: Vec<Readers>,
    /// For each buffer, the level of the kernel that writes it.
    overwritten_at: FxHashMap<usize, usize>,
}

impl Chooser<'_> {
    fn settle(&mut self, group: GroupId) {
        let own = &self.groups.all[group];
        let cols = match own.space.kind {
            Kind::Row(lines) if !lines.is_across() => Some(lines.length),
            Kind::Epilogue(anchor) => Some(self.node(anchor).shape[2]),
            _ => None,
        };
        for id in self.cheapest_stores(group) {
            let is_point = self.node(id).count() == own.space.points;
            let padded = cols.filter(|cols| is_point && cols.typical() >= SHORTEST_PADDED_ROW);
            self.layout.store(id, padded);
        }
        for (id, readers) in self.wanted(group) {
            if self.groups.homes[id] != Some(group) {
                self.readers[id].extend(readers);
            }
        }
        let mut live = FxHashSet::default();
        for &id in own.members.iter().rev() {
            let is_check = matches!(self.node(id).op, Op::Check { .. });
            if !(is_check || self.is_stored(id) || live.contains(&id)) {
                continue;
            }
            let count = match self.node(id).op {
                Op::Reduce { .. } | Op::StripSums => own.space.points,
                _ => self.node(id).count(),
            };
            for (base, path) in self.operands(id) {
                if self.groups.homes[base] == Some(group) {
                    live.insert(base);
                } else {
                    let most = self.most_evaluations(group, base);
                    self.readers[base].insert((group, path), count.typical().min(most));
                }
            }
        }
    }

    fn node(&self, id: NodeId) -> &Node {
        &self.layout.graph.nodes[id]
    }

    fn is_stored(&self, id: NodeId) -> bool {
        self.layout.placements[id].is_some()
    }

    /// Whether the cast only makes a float larger, which is never worth storing.
    fn is_widening(&self, id: NodeId) -> bool {
        let (from, to) = (self.node(self.node(id).inputs[0]).dtype, self.node(id).dtype);
        from.is_float() && to.is_float() && from.size() < to.size()
    }

    /// The length of the group's rows, unless it has none or reads across them.
    fn row_length(&self, group: GroupId) -> Option<Expr> {
        let Kind::Row(lines) = self.groups.all[group].space.kind else { return None };
        (!lines.is_across()).then_some(lines.length)
    }

    /// Whether a value of `count` elements is so few of the group's rows that it is computed once
    /// for the several that share each.
    fn shares(&self, group: GroupId, count: Expr) -> bool {
        let points = self.groups.all[group].space.points;
        let vectors = self.row_length(group).and_then(|length| count.exact_div(length));
        vectors.is_some_and(|vectors| {
            vectors.typical() <= self.target.shared_vectors()
                && (vectors == Expr::ONE || points.typical() >= SHARING_ROWS * count.typical())
        })
    }

    /// How many elements of the value the group evaluates at most.
    fn most_evaluations(&self, group: GroupId, id: NodeId) -> i64 {
        let count = self.node(id).count();
        let Some(length) = self.row_length(group) else { return i64::MAX };
        match count {
            _ if count == length && self.shares(group, count) => count.typical() * SHARING_TEAMS,
            _ if self.shares(group, count) => count.typical() * SHARING_BLOCKS,
            _ => i64::MAX,
        }
    }

    /// The operations that recomputing an element takes, if that is allowed.
    fn operations(&self, id: NodeId, readers: &Readers) -> Option<i64> {
        Some(match self.node(id).op {
            _ if self.is_stored(id) => return None,
            Op::Cast if self.is_widening(id) => 0,
            // Comparing mere indices, as choosing a byte's half does, is cheaper than any load.
            Op::Binary(BinaryOp::Eq) if self.operands(id).is_empty() => 0,
            Op::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Not) => 1,
            Op::Unary(UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Erf | UnaryOp::Log1p) => 24,
            Op::Binary(BinaryOp::Pow) | Op::Random { .. } => 32,
            Op::Unary(_) | Op::Binary(BinaryOp::Div | BinaryOp::Rem) | Op::Gather => 8,
            Op::Reduce { first, end, .. } => {
                let source = self.node(self.node(id).inputs[0]);
                let lines = Lines::of(&source.shape, first, end);
                let can_repeat = |&(reader, _): &(GroupId, u64)| {
                    self.row_length(reader) == Some(lines.length)
                        && self.shares(reader, source.count())
                        && is_read_by_rows(self.layout, self.groups, reader, id)
                };
                (!lines.is_across() && readers.keys().all(can_repeat)).then_some(4)?
            }
            Op::Binary(_) | Op::Cast | Op::Select | Op::Copy => 1,
            _ => return None,
        })
    }

    /// The values behind the node's inputs, each with a mark for the views in between.
    fn operands(&self, id: NodeId) -> Vec<(NodeId, u64)> {
        let mut operands = Vec::new();
        for &(mut input) in &self.node(id).inputs {
            while self.node(input).op == Op::Reshape {
                input = self.node(input).inputs[0];
            }
            let path = match self.node(id).op {
                Op::Gather => id as u64 + 1,
                _ if self.node(input).op.is_view() => input as u64 + 1,
                _ => 0,
            };
            let held = bases(&self.layout.graph, input).into_iter();
            let held =
                held.filter(|&base| self.is_stored(base) || self.groups.homes[base].is_some());
            operands.extend(held.map(|base| (base, path)));
        }
        operands
    }

    /// Who needs each member, and each value from elsewhere, if nothing more is stored.
    fn wanted(&self, group: GroupId) -> BTreeMap<NodeId, Readers> {
        let mut wanted: BTreeMap<NodeId, Readers> = BTreeMap::new();
        for &id in self.groups.all[group].members.iter().rev() {
            let mut readers = wanted.remove(&id).unwrap_or_default();
            readers.extend(&self.readers[id]);
            if readers.is_empty() {
                continue;
            }
            for (base, path) in
                self.operations(id, &readers).map_or(Vec::new(), |_| self.operands(id))
            {
                let is_level = self.groups.reach[id] == self.groups.reach[base];
                let is_direct = path == 0 || (self.groups.homes[base] == Some(group) && is_level);
                let onward = readers.iter().map(|(&(reader, own), &count)| {
                    let path = if is_direct { own } else { FxBuildHasher.hash_one((own, path)) };
                    ((reader, path), count)
                });
                wanted.entry(base).or_default().extend(onward);
            }
            wanted.insert(id, readers);
        }
        wanted
    }

    fn bytes(&self, id: NodeId, most: i64) -> u64 {
        // A size such as `3 - B` is negative with `B` at its bound.
        (self.node(id).count().typical().min(most).max(0) * self.node(id).dtype.size() as i64)
            as u64
    }

    fn compute_cost(&self, operations: i64, count: i64) -> u64 {
        let at_least = self.target.launch_bytes() / OPERATIONS_PER_LAUNCH;
        (operations * (count / self.target.operations_per_byte()).max(at_least).max(1)) as u64
    }

    /// What it costs `readers` to load the value. One from elsewhere is free to a kernel that
    /// reads it anyway.
    fn load_cost(&self, id: NodeId, readers: &Readers, is_member: bool) -> u64 {
        let mut counts: BTreeMap<GroupId, i64> = BTreeMap::new();
        for (&(reader, _), &count) in readers {
            *counts.entry(reader).or_default() += count;
        }
        let overwritten_at = match (&self.node(id).op, &self.layout.placements[id]) {
            (Op::Read(_), Some(placement)) => self.overwritten_at.get(&placement.buffer),
            _ => None,
        };
        let cost = |(reader, count): (GroupId, i64)| {
            let reads_anyway =
                self.readers[id].range((reader, 0)..(reader + 1, 0)).next().is_some();
            match overwritten_at {
                _ if reads_anyway && !is_member => 0,
                Some(&level) if self.groups.all[reader].level > level => STALE_READ,
                _ => self.bytes(id, count),
            }
        };
        counts.into_iter().map(cost).sum()
    }

    fn cheapest_stores(&self, group: GroupId) -> Vec<NodeId> {
        let wanted = self.wanted(group);
        let is_member = |id: NodeId| self.groups.homes[id] == Some(group);
        let mut network: DiGraph<(), u64> = DiGraph::new();
        let (source, sink) = (network.add_node(()), network.add_node(()));
        // A value is computed before its first node and read after its second.
        let ends: FxHashMap<NodeId, [NodeIndex; 2]> =
            wanted.keys().map(|&id| (id, [(); 2].map(|()| network.add_node(())))).collect();
        // What it costs to have no such kernel, and to run it, stores aside.
        let (mut without, mut running) = (Some(0), self.target.launch_bytes() as u64);
        for (&id, readers) in &wanted {
            let [made, read] = ends[&id];
            let load = self.load_cost(id, readers, is_member(id));
            let store = match id {
                _ if !is_member(id) || self.is_stored(id) => 0,
                _ if is_unpacked(&self.layout.graph, id) => WIDE_COPY,
                _ => self.bytes(id, i64::MAX),
            };
            network.add_edge(made, read, load + store);
            if is_member(id) && !self.readers[id].is_empty() {
                network.add_edge(read, sink, UNCUTTABLE);
            }
            let Some(operations) = self.operations(id, readers).filter(|_| is_member(id)) else {
                network.add_edge(source, made, UNCUTTABLE);
                without = without.filter(|_| !is_member(id)).map(|cost| cost + load);
                running += self.bytes(id, self.groups.all[group].space.points.typical());
                continue;
            };
            let compute = readers.values().map(|&count| self.compute_cost(operations, count)).sum();
            network.add_edge(source, made, compute);
            without = without.map(|cost| cost + compute);
            running += self.compute_cost(operations, self.node(id).count().typical());
            for (base, _) in self.operands(id) {
                network.add_edge(ends[&base][1], made, UNCUTTABLE);
            }
        }

        let (cost, flows) = dinics(&network, source, sink);
        let runs_anyway = self.groups.all[group].members.iter().any(|&id| self.is_stored(id));
        if !runs_anyway && without.is_some_and(|without| without <= cost + running) {
            return Vec::new();
        }
        let before = source_side(&network, &flows, source);
        let is_cut = |id: &NodeId| before[ends[id][0].index()] && !before[ends[id][1].index()];
        wanted.keys().copied().filter(|id| is_member(*id) && is_cut(id)).collect()
    }
}

/// The nodes that more flow could still reach.
fn source_side(network: &DiGraph<(), u64>, flows: &[u64], source: NodeIndex) -> Vec<bool> {
    let (mut reached, mut stack) = (vec![false; network.node_count()], vec![source]);
    while let Some(node) = stack.pop() {
        if !std::mem::replace(&mut reached[node.index()], true) {
            let onward = network.edges_directed(node, Outgoing);
            stack
                .extend(onward.filter(|e| flows[e.id().index()] < *e.weight()).map(|e| e.target()));
            let back = network.edges_directed(node, Incoming);
            stack.extend(back.filter(|e| flows[e.id().index()] > 0).map(|e| e.source()));
        }
    }
    reached
}
