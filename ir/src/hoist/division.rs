//! Decides which of a body's nodes stay in the loop.

use std::collections::BTreeSet;

use petgraph::graph::DiGraph;

use super::lift::{can_lift, is_heavy, summands};
use super::parts::Parts;
use crate::analysis::behind_views;
use crate::graph::{Graph, NodeId, Op};

/// What is done for all turns at once is stored for all of them. That may take this many times the
/// memory of the loop's own sequences and results, and so many bytes more.
const MOST_GROWTH: i64 = 3;
const SPARE_BYTES: i64 = 64 << 20;

pub(super) struct Division {
    /// The sets of nodes that depend on each other through carries, and all other nodes on their
    /// own. Each comes after those that it reads.
    pub components: Vec<Vec<NodeId>>,
    /// The nodes that the loop still computes or carries.
    pub is_inside: Vec<bool>,
    /// The nodes that need no carry, and can be computed for all turns at once.
    pub is_free: Vec<bool>,
    /// Those of them that the loop is given as sequences.
    pub hoisted: BTreeSet<NodeId>,
    /// The nodes whose values the loop leaves for every turn.
    pub stacked: BTreeSet<NodeId>,
}

impl Division {
    /// The one that takes most out of the loop, unless even the most modest takes too much memory.
    pub fn of(parts: &Parts) -> Option<Division> {
        let components = components(parts);
        let divisions = [true, false].into_iter();
        let mut divisions = divisions.map(|products| Division::new(parts, &components, products));
        divisions.find(|own| own.fits(parts))
    }

    fn new(parts: &Parts, components: &[Vec<NodeId>], lifts_products: bool) -> Division {
        let (body, varies, uses) = (&parts.body, parts.varies(), &parts.uses);
        let is_liftable = |id: NodeId| {
            let is_product = matches!(body.nodes[id].op, Op::Matmul { .. });
            !varies[id] || (can_lift(parts, id) && (lifts_products || !is_product))
        };
        let (mut is_free, mut is_early) = (Vec::<bool>::new(), Vec::<bool>::new());
        for (id, node) in body.nodes.iter().enumerate() {
            let has_free_inputs = node.inputs.iter().all(|&input| is_free[input]);
            is_free.push(id >= parts.carries && is_liftable(id) && has_free_inputs);
            // Light work is cheaper inside, unless it takes the place of a value that is hoisted.
            let follows = |&input: &NodeId| {
                is_early[input]
                    && uses[input] == 1
                    && body.nodes[input].dtype.size() >= node.dtype.size()
            };
            let is_light = node.op.is_elementwise() || node.op == Op::Reshape;
            let pays = is_heavy(&node.op) || (is_light && node.inputs.iter().any(follows));
            is_early.push(is_free[id] && varies[id] && pays);
        }
        let mut own = Division {
            components: components.to_vec(),
            is_inside: vec![false; body.nodes.len()],
            is_free,
            hoisted: BTreeSet::new(),
            stacked: BTreeSet::new(),
        };
        // A sum of what only the loop can compute is not worth storing term by term.
        let can_leave = |cycle: &[NodeId]| {
            is_pointwise(body, cycle)
                && summands(parts, cycle).into_iter().flatten().all(is_liftable)
        };
        let cycles = components.iter().filter(|nodes| nodes.len() > 1 && !can_leave(nodes));
        let bound = cycles.flatten().copied().chain(body.ids().filter(|&id| !is_liftable(id)));
        own.keep(parts, &is_early, bound.chain(body.checks.iter().copied()).collect());

        // Light work on what the loop has at hand is also done there.
        let mut is_late: Vec<bool> = Vec::new();
        for (id, node) in body.nodes.iter().enumerate() {
            let waits = id < parts.carries
                || is_heavy(&node.op)
                || node.inputs.iter().any(|&input| is_late[input]);
            is_late.push(waits && !own.is_inside[id] && !own.is_free[id]);
        }
        let late = body.ids().filter(|&id| is_late[id]);
        let read = late.flat_map(|id| sources(parts, id));
        let read = read.chain(body.outputs[parts.carries..].iter().copied());
        let read = read.filter(|&id| !is_late[id] && !own.is_free[id]);
        own.stacked = read.map(|id| narrowest(parts, id)).collect();
        own.keep(parts, &is_early, own.stacked.iter().copied().collect());
        own
    }

    /// Has the loop compute these nodes, and what they need.
    fn keep(&mut self, parts: &Parts, is_early: &[bool], mut pending: Vec<NodeId>) {
        while let Some(id) = pending.pop() {
            if is_early[id] {
                self.hoisted.insert(id);
            } else if !std::mem::replace(&mut self.is_inside[id], true) {
                pending.extend(sources(parts, id));
            }
        }
    }

    /// The nodes of a cycle that others read.
    pub fn read_from(parts: &Parts, cycle: &[NodeId]) -> Vec<NodeId> {
        let others = parts.body.ids().filter(|id| !cycle.contains(id));
        let read = others.flat_map(|id| sources(parts, id));
        let read = read.chain(parts.body.outputs[parts.carries..].iter().copied());
        Vec::from_iter(BTreeSet::from_iter(read.filter(|id| cycle.contains(id))))
    }

    fn fits(&self, parts: &Parts) -> bool {
        let (body, varies) = (&parts.body, parts.varies());
        let outside = || self.components.iter().filter(|nodes| !self.is_inside[nodes[0]]);
        let summed =
            BTreeSet::from_iter(outside().flat_map(|nodes| summands(parts, nodes)).flatten());
        let mut stored = BTreeSet::from_iter(self.stacked.iter().chain(&self.hoisted).copied());
        for nodes in outside() {
            let (id, node) = (nodes[0], &body.nodes[nodes[0]]);
            if nodes.len() > 1 {
                stored.extend(Division::read_from(parts, nodes));
            } else if is_heavy(&node.op) && varies[id] {
                stored.extend((!summed.contains(&id)).then_some(id));
                let operands = node.inputs.iter().filter(|_| matches!(node.op, Op::Matmul { .. }));
                stored.extend(operands.filter(|&&x| varies[x]).map(|&x| behind_views(body, x)));
            }
        }
        let sequences = parts.carries..parts.carries + parts.sequences;
        let results = body.outputs[parts.carries..].iter().map(|&id| behind_views(body, id));
        let given = BTreeSet::from_iter(sequences.chain(results));
        let bytes = |ids: &mut dyn Iterator<Item = &NodeId>| {
            let each = ids.map(|&id| (body.nodes[id].bytes() * parts.length).at_bounds());
            each.fold(0, i64::saturating_add)
        };
        let room = bytes(&mut given.iter()).saturating_mul(MOST_GROWTH);
        bytes(&mut stored.difference(&given)) - SPARE_BYTES <= room
    }
}

/// What a node reads. A carry reads its next value.
fn sources(parts: &Parts, id: NodeId) -> impl Iterator<Item = NodeId> {
    let next = parts.body.outputs[..parts.carries].get(id);
    parts.body.nodes[id].inputs.iter().chain(next).copied()
}

fn components(parts: &Parts) -> Vec<Vec<NodeId>> {
    let edges = parts.body.ids().flat_map(|id| sources(parts, id).map(move |source| (id, source)));
    // An edge from each node to itself brings in those that have no other.
    let edges = edges.chain(parts.body.ids().map(|id| (id, id)));
    let found = petgraph::algo::kosaraju_scc(&DiGraph::<(), (), usize>::from_edges(edges));
    let in_order = |nodes: Vec<petgraph::graph::NodeIndex<usize>>| {
        Vec::from_iter(BTreeSet::from_iter(nodes.into_iter().map(|node| node.index())))
    };
    found.into_iter().map(in_order).collect()
}

/// Whether each element of a cycle's carries depends on no other of their elements.
fn is_pointwise(body: &Graph, cycle: &[NodeId]) -> bool {
    let mut ops = cycle.iter().map(|&id| &body.nodes[id].op);
    ops.all(|op| op.is_elementwise() || matches!(op, Op::Input(_) | Op::Reshape))
}

/// The node behind views and behind casts that only make it larger.
fn narrowest(parts: &Parts, id: NodeId) -> NodeId {
    let (nodes, node) = (&parts.body.nodes, &parts.body.nodes[id]);
    let &[source] = &node.inputs[..] else { return id };
    let widens = node.op == Op::Cast && nodes[source].dtype.size() < node.dtype.size();
    let is_free = (widens || node.op.is_simple_view()) && can_lift(parts, id);
    if is_free { narrowest(parts, source) } else { id }
}
