//! The tensor graph: operations in topological order, with state as explicit reads and writes.

mod chunked;
mod heavy;
mod op;
mod sparse;
mod text;
#[cfg(feature = "compiler")]
mod verify;

use std::ops::Range;

pub use chunked::*;
pub use heavy::*;
pub use op::Op;
pub(crate) use op::inverse;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
pub use sparse::Sparse;

use crate::{DType, Expr, Schema};

/// A place in the model's source: an index into [`Schema::sites`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Site(pub u32);

/// A place in [`Graph::nodes`].
pub type NodeId = usize;

/// A recorded model.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    pub schema: Schema,
    /// For each state group, the graph that fills it.
    pub inits: Vec<Graph>,
    /// One for each of the schema's entries.
    pub entries: Vec<Graph>,
}

/// A pure function from inputs and state to outputs and new state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Graph {
    /// Inputs come before their users.
    pub nodes: Vec<Node>,
    pub outputs: Vec<NodeId>,
    /// Each changed state and its final value.
    pub writes: Vec<(usize, NodeId)>,
    /// The [`Op::Check`] nodes, and the loops and calls that hold some.
    pub checks: Vec<NodeId>,
}

/// An operation that [has results](Op::results) has no value of its own, and so no axes. An
/// [`Op::Result`] for each of them comes straight after it, whether or not that is used.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<NodeId>,
    pub dtype: DType,
    pub shape: Vec<Expr>,
    pub site: Site,
}

impl Node {
    pub fn count(&self) -> Expr {
        Expr::product(&self.shape)
    }

    pub fn bytes(&self) -> Expr {
        self.count() * self.dtype.size() as i64
    }

    /// Whether only autodiff tells it from its first input.
    pub fn is_mark(&self) -> bool {
        matches!(self.op, Op::Detach | Op::Rule(_))
    }

    /// The same node in a graph where its inputs have `moved`.
    pub fn renumbered(&self, moved: impl Fn(NodeId) -> NodeId) -> Node {
        let inputs = self.inputs.iter().map(|&input| moved(input)).collect();
        Node { op: self.op.clone(), inputs, shape: self.shape.clone(), ..*self }
    }
}

impl Graph {
    pub fn ids(&self) -> Range<NodeId> {
        0..self.nodes.len()
    }

    pub fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// The [`Op::Result`] nodes of an operation.
    pub fn results(&self, id: NodeId) -> Range<NodeId> {
        id + 1..id + 1 + self.nodes[id].op.results().unwrap_or(0)
    }

    /// The nodes whose values or effects leave the graph.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        let written = self.writes.iter().map(|(_, node)| node);
        self.outputs.iter().chain(written).chain(&self.checks).copied()
    }

    /// This graph, and the bodies of its loops and calls at any depth.
    pub fn with_bodies(&self) -> Vec<&Graph> {
        let bodies = self.nodes.iter().filter_map(|node| node.op.body());
        [self].into_iter().chain(bodies.flat_map(Graph::with_bodies)).collect()
    }

    /// How many nodes, results and writes use each node.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.nodes.len()];
        let inputs = self.nodes.iter().flat_map(|node| node.inputs.iter().copied());
        inputs.chain(self.roots()).for_each(|id| uses[id] += 1);
        uses
    }

    /// The nodes that read each node, in order.
    pub fn users(&self) -> Vec<Vec<NodeId>> {
        let mut users = vec![Vec::new(); self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&input| users[input].push(id));
        }
        users
    }

    pub fn writes_to(&self, state: usize) -> bool {
        self.writes.iter().any(|&(own, _)| own == state)
    }

    /// `nodes` with this graph's roots, found there through `moved`.
    pub fn with_nodes(&self, nodes: Vec<Node>, moved: impl Fn(NodeId) -> NodeId) -> Graph {
        Graph {
            nodes,
            outputs: self.outputs.iter().map(|&node| moved(node)).collect(),
            writes: self.writes.iter().map(|&(state, node)| (state, moved(node))).collect(),
            checks: self.checks.iter().map(|&node| moved(node)).collect(),
        }
    }

    /// The part of this graph that computes the roots of `wanted`. It stops at the nodes that
    /// `is_given`, which become inputs: `number` is asked for theirs, in the graph's order.
    pub fn part(
        &self,
        wanted: &Graph,
        is_given: impl Fn(NodeId) -> bool,
        mut number: impl FnMut(NodeId) -> usize,
    ) -> Graph {
        let (mut used, mut pending) = (FxHashSet::default(), Vec::from_iter(wanted.roots()));
        while let Some(id) = pending.pop() {
            if used.insert(id) && !is_given(id) {
                pending.extend(self.nodes[id].inputs.iter().copied().chain(self.results(id)));
            }
        }
        let mut used = Vec::from_iter(used);
        used.sort_unstable();
        let places: FxHashMap<NodeId, NodeId> = used.iter().copied().zip(0..).collect();
        let copy = |id: NodeId| match &self.nodes[id] {
            node if is_given(id) => {
                Node { op: Op::Input(number(id)), inputs: Vec::new(), ..node.clone() }
            }
            node => node.renumbered(|input| places[&input]),
        };
        wanted.with_nodes(used.into_iter().map(copy).collect(), |id| places[&id])
    }

    /// For each node, whether a root's value depends on it.
    pub fn live(&self) -> Vec<bool> {
        let mut live = vec![false; self.nodes.len()];
        self.roots().for_each(|root| live[root] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if live[id] {
                let used = if node.is_mark() { &node.inputs[..1] } else { &node.inputs };
                used.iter().for_each(|&input| live[input] = true);
                live[self.results(id)].fill(true);
            }
        }
        live
    }

    /// The graph without dead nodes and without marks.
    pub fn pruned(&self) -> Graph {
        let live = self.live();
        let (mut nodes, mut moved) = (Vec::new(), vec![0; self.nodes.len()]);
        for (id, node) in self.nodes.iter().enumerate().filter(|&(id, _)| live[id]) {
            if node.is_mark() {
                moved[id] = moved[node.inputs[0]];
            } else {
                nodes.push(node.renumbered(|input| moved[input]));
                moved[id] = nodes.len() - 1;
            }
        }
        self.with_nodes(nodes, |id| moved[id])
    }
}
