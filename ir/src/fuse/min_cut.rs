//! The cheapest set of edges that parts a source from a sink.

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::algo::dinics;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

pub(super) type Network = DiGraph<(), u64>;

/// The cut's capacity, and for each node whether it lies on the source's side.
pub(super) fn min_cut(network: &Network, source: NodeIndex, sink: NodeIndex) -> (u64, Vec<bool>) {
    let (capacity, flows) = dinics(network, source, sink);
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
    (capacity, reached)
}
