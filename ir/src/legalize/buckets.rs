//! Averages over ranks, gathered into buckets that are exchanged while the backward pass goes on.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, NodeId, Op};
use crate::record::{emit, rebuild};
use crate::{DType, Expr, Tensor};

/// Large enough to fill a link, and small enough for the first to leave early.
const BUCKET_BYTES: i64 = 25 << 20;

/// The graph with an [`Op::AllReduce`] for each bucket. Its operand is made of copies that nothing
/// else reads, so it can be averaged where it lies.
pub(super) fn fill_buckets(graph: &Graph) -> Graph {
    let buckets = buckets(graph);
    if buckets.is_empty() {
        return graph.clone();
    }
    let mut averages = FxHashMap::default();
    let replace = |id: NodeId, moved: &[Tensor]| {
        if let Some(members) = buckets.get(&id) {
            let part = |&member: &NodeId| {
                let (node, source) = (&graph.nodes[member], graph.nodes[member].inputs[0]);
                emit(Op::Copy, &[moved[source]], DType::F32, &node.shape).reshaped(&[node.count()])
            };
            let all = Tensor::cat(members.iter().map(part), 0);
            let all = emit(Op::AllReduce, &[all], DType::F32, &[all.size(0).expr()]);
            let mut start = Expr::ZERO;
            for &member in members {
                let node = &graph.nodes[member];
                averages.insert(member, all.sliced(0, start, node.count()).reshaped(&node.shape));
                start = start + node.count();
            }
        }
        averages.remove(&id).map(|average| vec![average])
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// Each bucket's members, by the one that comes first in the graph.
fn buckets(graph: &Graph) -> FxHashMap<NodeId, Vec<NodeId>> {
    let source = |id: NodeId| graph.nodes[id].inputs[0];
    // A round's operands are all there before its first average, so none waits for another.
    let mut rounds: Vec<Vec<NodeId>> = Vec::new();
    for id in (0..graph.nodes.len()).filter(|&id| graph.nodes[id].op == Op::AllReduce) {
        match rounds.last_mut() {
            Some(round) if source(id) < round[0] => round.push(id),
            _ => rounds.push(vec![id]),
        }
    }
    let mut buckets: Vec<Vec<NodeId>> = Vec::new();
    for mut round in rounds {
        round.sort_by_key(|&id| source(id));
        let mut bytes = BUCKET_BYTES;
        for id in round {
            if bytes >= BUCKET_BYTES {
                buckets.push(Vec::new());
                bytes = 0;
            }
            bytes += 4 * graph.nodes[id].count().at_bounds();
            buckets.last_mut().into_iter().for_each(|bucket| bucket.push(id));
        }
    }
    let keyed = |mut members: Vec<NodeId>| {
        // Odd sizes go last, so that the others stay aligned for vectors.
        members.sort_by_key(|&id| !graph.nodes[id].count().is_multiple_of(8));
        Some((members.iter().copied().min()?, members))
    };
    buckets.into_iter().filter_map(keyed).collect()
}
