//! Store or recompute: for each kernel, last to first, a minimum cut between what only it can make
//! and what later kernels need. Capacities are times, counted in what one byte takes to move.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;

use petgraph::graph::NodeIndex;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::form::{Fused, GroupId, Kind};
use super::min_cut::{Network, min_cut};
use super::prologue::can_repeat;
use super::quadratic::never_stored;
use crate::analysis::{bases, follow, is_unpacked};
use crate::graph::{Node, NodeId, Op};
use crate::layout::Storage;
use crate::target::{Device, Problem, Target};
use crate::{Atom, BinaryOp, UnaryOp, Var};

const UNCUTTABLE: u64 = 1 << 60;
/// The cost of reading a state after it is overwritten, which forces a copy of it.
const STALE_READ: u64 = 1 << 44;
/// The cost of storing what is computed to save memory: unpacked weights, and attention's masks.
const WIDE_COPY: u64 = 1 << 44;
/// However small the tensor, this many operations in a row take as long as a launch.
const OPERATIONS_PER_LAUNCH: f64 = 256.0;
/// Shorter rows are not worth padding for aligned access.
const SHORTEST_PADDED_ROW: i64 = 64;

/// How each kernel reads a value, for each path of views that it takes.
type Readers = BTreeMap<(GroupId, u64), Reading>;

#[derive(Clone, Copy)]
struct Reading {
    /// How many elements the kernel evaluates.
    count: i64,
    /// How far apart those of neighbouring threads are.
    stride: i64,
}

/// A value behind one of a node's inputs.
struct Source {
    base: NodeId,
    input: usize,
    /// A mark for the views in between; zero if there are none.
    path: u64,
}

/// Gives a place to each value that is better stored.
pub fn cut(fused: Fused, target: &dyn Target) -> Fused {
    let mut overwritten_at = FxHashMap::default();
    for (placement, home) in fused.laid.placements.iter().zip(&fused.homes) {
        if let (Some(placement), Some(home)) = (placement, home)
            && let Storage::NewState { state, .. } = fused.laid.buffers[placement.buffer].storage
        {
            overwritten_at.insert(state, *home);
        }
    }
    let mut order: Vec<GroupId> = (0..fused.groups.len()).collect();
    order.sort_by_key(|&group| Reverse(fused.groups[group].level));
    let readers = vec![Readers::new(); fused.homes.len()];
    let (device, quadratic) = (target.device(), never_stored(&fused.laid.graph));
    let mut chooser = Chooser { fused, target, device, readers, overwritten_at, quadratic };
    order.into_iter().for_each(|group| chooser.settle(group));
    chooser.fused
}

struct Chooser<'a> {
    fused: Fused,
    target: &'a dyn Target,
    device: &'a Device,
    /// For each value, the kernels other than its home that need it.
    readers: Vec<Readers>,
    /// For each state, the kernel that writes it.
    overwritten_at: FxHashMap<usize, GroupId>,
    quadratic: FxHashSet<NodeId>,
}

impl Chooser<'_> {
    fn settle(&mut self, group: GroupId) {
        let space = self.fused.groups[group].space;
        let cols = match space.kind {
            Kind::Row(lines) if !lines.is_across() => Some(lines.length),
            Kind::Epilogue(anchor) => self.node(anchor).shape.last().copied(),
            _ => None,
        };
        for id in self.cheapest_stores(group) {
            let is_point = self.node(id).count() == space.points;
            self.fused
                .laid
                .store(id, cols.filter(|cols| is_point && cols.at_bounds() >= SHORTEST_PADDED_ROW));
        }
        for (id, readers) in self.wanted(group) {
            if self.fused.homes[id] != Some(group) {
                self.readers[id].extend(readers);
            }
        }
        let mut live = FxHashSet::default();
        for &id in self.fused.groups[group].members.iter().rev() {
            if !(self.fused.is_effect(id) || live.contains(&id)) {
                continue;
            }
            for source in self.sources(id) {
                if self.fused.homes[source.base] == Some(group) {
                    live.insert(source.base);
                } else {
                    let reading = Reading {
                        count: self.evaluations(id, source.input),
                        stride: self.stride(id, &source),
                    };
                    self.readers[source.base].insert((group, source.path), reading);
                }
            }
        }
    }

    fn node(&self, id: NodeId) -> &Node {
        self.fused.node(id)
    }

    /// How many elements of an input the node's home evaluates.
    fn evaluations(&self, id: NodeId, input: usize) -> i64 {
        let node = self.node(id);
        let all = self.node(node.inputs[input]).count().at_bounds();
        match (&node.op, self.fused.homes[id].map(|home| self.fused.groups[home].space.kind)) {
            (Op::Matvec, Some(Kind::Matvec(product))) if input == 0 => {
                let repeats =
                    self.target.parts(&Problem::Matvec { product, matrices: 1, reduces: false });
                all * repeats.min(product.n.at_bounds())
            }
            (Op::Gather | Op::Random { .. } | Op::Matmul { .. } | Op::GroupedMatmul { .. }, _) => {
                node.count().at_bounds()
            }
            _ => all,
        }
    }

    /// How far apart in a source the elements lie that neighbouring threads of the node's home read.
    fn stride(&self, id: NodeId, source: &Source) -> i64 {
        let (graph, node) = (&self.fused.laid.graph, self.node(id));
        let (Some(home), input) = (self.fused.homes[id], node.inputs[source.input]) else {
            return 1;
        };
        let mut views = std::iter::successors(Some(&graph.nodes[input]), |view| {
            view.op.is_simple_view().then(|| &graph.nodes[view.inputs[0]])
        });
        let is_plain = node.op.is_elementwise() || matches!(node.op, Op::Copy | Op::Reduce { .. });
        let space = self.fused.groups[home].space;
        let is_turned = is_plain && views.any(|view| matches!(view.op, Op::Permute(_)));
        let Some(position) = is_turned.then(|| space.position(self.node(input).count())).flatten()
        else {
            return 1;
        };
        let (base, flat) = follow(graph, input, position);
        let address =
            self.fused.laid.placements[base].as_ref().map_or(flat, |own| own.offset_of(flat));
        let inner = if matches!(space.kind, Kind::Row(lines) if lines.is_across()) {
            Var::Row
        } else {
            Var::Col
        };
        let [first, second] = [0, 1].map(|step| {
            address.eval(&|atom| match atom {
                Atom::Size { max, .. } => max,
                Atom::Var(var, _) if var == inner => step,
                _ => 0,
            })
        });
        (second - first).abs()
    }

    /// Whether the cast only makes a float larger, which is never worth storing.
    fn is_widening(&self, id: NodeId) -> bool {
        let (from, to) = (self.node(self.node(id).inputs[0]).dtype, self.node(id).dtype);
        from.is_float() && to.is_float() && from.size() < to.size()
    }

    /// The operations that recomputing an element takes, if that is allowed.
    fn operations(&self, id: NodeId, readers: &Readers) -> Option<i64> {
        Some(match self.node(id).op {
            _ if self.fused.is_stored(id) => return None,
            Op::Cast if self.is_widening(id) => 0,
            // Comparing mere indices is cheaper than any load.
            Op::Binary(BinaryOp::Eq) if self.sources(id).is_empty() => 0,
            Op::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Not) => 1,
            Op::Unary(UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Log1p) => 24,
            Op::Unary(UnaryOp::Erf) => 12,
            Op::Binary(BinaryOp::Pow) | Op::Random { .. } => 32,
            Op::Unary(_) | Op::Binary(BinaryOp::Div | BinaryOp::Rem) | Op::Gather => 8,
            Op::Reduce { .. } => readers
                .keys()
                .all(|&(reader, _)| can_repeat(&self.fused, reader, id, self.target))
                .then_some(4)?,
            Op::Decode(_) => 3,
            Op::Binary(_) | Op::Cast | Op::Select | Op::Copy => 1,
            _ => return None,
        })
    }

    /// The values behind the node's inputs that are computed or in memory.
    fn sources(&self, id: NodeId) -> Vec<Source> {
        let mut sources = Vec::new();
        for (input, &(mut view)) in self.node(id).inputs.iter().enumerate() {
            while self.node(view).op == Op::Reshape {
                view = self.node(view).inputs[0];
            }
            let path = match self.node(id).op {
                Op::Gather | Op::Decode(_) => id as u64 + 1,
                _ if self.node(view).op.is_view() => view as u64 + 1,
                _ => 0,
            };
            let held = bases(&self.fused.laid.graph, view).into_iter();
            let held =
                held.filter(|&base| self.fused.is_stored(base) || self.fused.homes[base].is_some());
            sources.extend(held.map(|base| Source { base, input, path }));
        }
        sources
    }

    /// Who needs each member, and each value from elsewhere, if nothing more is stored.
    fn wanted(&self, group: GroupId) -> BTreeMap<NodeId, Readers> {
        let Fused { homes, reach, .. } = &self.fused;
        let mut wanted: BTreeMap<NodeId, Readers> = BTreeMap::new();
        for &id in self.fused.groups[group].members.iter().rev() {
            let mut readers = wanted.remove(&id).unwrap_or_default();
            readers.extend(&self.readers[id]);
            if readers.is_empty() {
                continue;
            }
            for source in self.operations(id, &readers).map_or(Vec::new(), |_| self.sources(id)) {
                let Source { base, path, .. } = source;
                let is_direct =
                    path == 0 || (homes[base] == Some(group) && reach[id] == reach[base]);
                let stride = (!is_direct).then(|| self.stride(id, &source));
                let onward = readers.iter().map(|(&(reader, own), &reading)| match stride {
                    None => ((reader, own), reading),
                    Some(stride) => (
                        (reader, FxBuildHasher.hash_one((own, path))),
                        Reading { stride: stride.max(reading.stride), ..reading },
                    ),
                });
                wanted.entry(base).or_default().extend(onward);
            }
            wanted.insert(id, readers);
        }
        wanted
    }

    fn capacity(&self, time: f64) -> u64 {
        (time * self.device.bandwidth).round() as u64
    }

    /// What it costs to move at most `most` of the value's elements.
    fn moving(&self, id: NodeId, most: i64, stride: i64) -> u64 {
        let node = self.node(id);
        self.capacity(self.device.moving(node.count().at_bounds().min(most), node.dtype, stride))
    }

    fn computing(&self, operations: i64, count: i64) -> u64 {
        let each = (count as f64 / self.device.rates.scalar)
            .max(self.device.launch / OPERATIONS_PER_LAUNCH);
        operations as u64 * self.capacity(each).max(1)
    }

    /// What it costs `readers` to load the value. One from elsewhere is free to a kernel that reads
    /// it anyway.
    fn loading(&self, id: NodeId, readers: &Readers, is_member: bool) -> u64 {
        let mut totals: BTreeMap<GroupId, Reading> = BTreeMap::new();
        for (&(reader, _), reading) in readers {
            let total = totals.entry(reader).or_insert(Reading { count: 0, stride: 1 });
            *total = Reading {
                count: total.count + reading.count,
                stride: total.stride.max(reading.stride),
            };
        }
        let overwritten_at = if let Op::Read(state) = &self.node(id).op {
            self.overwritten_at.get(state)
        } else {
            None
        };
        let graph = &self.fused.laid.graph;
        let is_updated = || {
            let mut written = graph.writes.iter().map(|&(_, value)| &graph.nodes[value]);
            written.any(|node| matches!(node.op, Op::Update { .. }) && node.inputs[0] == id)
        };
        let cost = |(reader, total): (GroupId, Reading)| {
            let reads_anyway =
                self.readers[id].range((reader, 0)..(reader + 1, 0)).next().is_some();
            match overwritten_at {
                Some(&writer)
                    if writer == reader && (is_updated() || self.is_in_source(reader, readers)) =>
                {
                    STALE_READ
                }
                _ if reads_anyway && !is_member => 0,
                Some(&writer)
                    if self.fused.groups[reader].level > self.fused.groups[writer].level =>
                {
                    STALE_READ
                }
                _ => self.moving(id, total.count, total.stride),
            }
        };
        totals.into_iter().map(cost).sum()
    }

    /// Whether the kernel is a scatter that reads the value other than at its own points, as its
    /// source would read the table of an embedding that it is the gradient of.
    fn is_in_source(&self, group: GroupId, readers: &Readers) -> bool {
        let Kind::Epilogue(anchor) = self.fused.groups[group].space.kind else { return false };
        matches!(self.node(anchor).op, Op::Scatter { .. })
            && readers.range((group, 1)..(group + 1, 0)).next().is_some()
    }

    fn cheapest_stores(&self, group: GroupId) -> Vec<NodeId> {
        let (wanted, own) = (self.wanted(group), &self.fused.groups[group]);
        let is_member = |id: NodeId| self.fused.homes[id] == Some(group);
        let mut network = Network::new();
        let (source, sink) = (network.add_node(()), network.add_node(()));
        // A value is computed before its first node and read after its second.
        let ends: FxHashMap<NodeId, [NodeIndex; 2]> =
            wanted.keys().map(|&id| (id, [(); 2].map(|()| network.add_node(())))).collect();
        // What it costs to have no such kernel, and to run it, stores aside.
        let (mut without, mut running) = (Some(0), self.capacity(self.device.launch));
        for (&id, readers) in &wanted {
            let [made, read] = ends[&id];
            let load = self.loading(id, readers, is_member(id));
            let store = match id {
                _ if !is_member(id) || self.fused.is_stored(id) => 0,
                _ if is_unpacked(&self.fused.laid.graph, id) => WIDE_COPY,
                _ if self.quadratic.contains(&id) => WIDE_COPY,
                _ => self.moving(id, i64::MAX, 1),
            };
            network.add_edge(made, read, load + store);
            if is_member(id) && !self.readers[id].is_empty() {
                network.add_edge(read, sink, UNCUTTABLE);
            }
            let Some(operations) = self.operations(id, readers).filter(|_| is_member(id)) else {
                network.add_edge(source, made, UNCUTTABLE);
                without = without.filter(|_| !is_member(id)).map(|cost| cost + load);
                running += self.moving(id, own.space.points.at_bounds(), 1);
                continue;
            };
            let compute =
                readers.values().map(|reading| self.computing(operations, reading.count)).sum();
            network.add_edge(source, made, compute);
            without = without.map(|cost| cost + compute);
            running += self.computing(operations, self.node(id).count().at_bounds());
            for Source { base, .. } in self.sources(id) {
                network.add_edge(ends[&base][1], made, UNCUTTABLE);
            }
        }

        let (cost, before) = min_cut(&network, source, sink);
        let runs_anyway = own.members.iter().any(|&id| self.fused.is_stored(id));
        if !runs_anyway && without.is_some_and(|without| without <= cost + running) {
            return Vec::new();
        }
        let is_cut = |id: &NodeId| before[ends[id][0].index()] && !before[ends[id][1].index()];
        wanted.keys().copied().filter(|id| is_member(*id) && is_cut(id)).collect()
    }
}
