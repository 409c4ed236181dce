//! Products of one operand with several frozen weights, such as attention's three projections, as
//! one product with the weights side by side. Those then become derived state.
//!
//! The copy costs memory, and saves only what a short launch wastes at its edges, about a
//! microsecond on a GPU. So it may be as large as what could be moved in a launch's time. Products whose
//! results are computed with are left to their epilogues, where fusion may pair them.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::analysis::{is_from_state, is_streamed, product};
use crate::graph::{Graph, NodeId, Op};
use crate::record::{copied, emit, replacing};
use crate::target::Target;
use crate::{Expr, Tensor};

/// Many more would not be recognised as derived from state, and be joined on every call.
const MOST_SIBLINGS: usize = 8;

/// A product, and then each node that follows from the one before alone.
type Chain = Vec<NodeId>;

pub(super) fn merge_siblings(
    graph: &Graph,
    is_invariant: &dyn Fn(usize) -> bool,
    target: &dyn Target,
) -> Graph {
    let families = families(graph, is_invariant, target);
    if families.is_empty() {
        return graph.clone();
    }
    // For the first product of each family, the family; for each chain's end, its part.
    let firsts: FxHashMap<NodeId, &[Chain]> =
        families.iter().map(|chains| (chains[0][0], &chains[..])).collect();
    let mut parts: FxHashMap<NodeId, Tensor> = FxHashMap::default();
    replacing(graph, |id, inputs| {
        if let Some(chains) = firsts.get(&id) {
            let (whole, mut start) = (merged(graph, chains, inputs[0]), Expr::ZERO);
            for end in chains.iter().map(|chain| chain[chain.len() - 1]) {
                let (axis, width) = (graph.nodes[end].shape.len() - 1, width(graph, end));
                parts.insert(end, whole.sliced(axis, start, width));
                start = start + width;
            }
        }
        Ok(parts.remove(&id))
    })
}

fn width(graph: &Graph, id: NodeId) -> Expr {
    graph.nodes[id].shape.last().copied().unwrap_or(Expr::ONE)
}

fn families(
    graph: &Graph,
    is_invariant: &dyn Fn(usize) -> bool,
    target: &dyn Target,
) -> Vec<Vec<Chain>> {
    let mut users = graph.users();
    // A root is its own user, which ends its chain.
    graph.roots().for_each(|root| users[root].push(root));
    let follows = |id: NodeId| {
        let [user] = users[id][..] else { return None };
        let node = &graph.nodes[user];
        let is_alike = match node.op {
            Op::Reshape | Op::Cast => true,
            Op::Binary(_) => {
                columns(graph, user).is_some_and(|v| is_from_state(graph, v, is_invariant))
            }
            _ => false,
        };
        (is_alike && user != id && width(graph, user) == width(graph, id)).then_some(user)
    };

    let mut families: BTreeMap<_, Vec<Chain>> = BTreeMap::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        let Op::Matmul { .. } = node.op else { continue };
        if node.shape[0] != Expr::ONE
            || !is_from_state(graph, node.inputs[1], is_invariant)
            || is_streamed(graph, id, target)
        {
            continue;
        }
        let chain: Chain = std::iter::successors(Some(id), |&id| follows(id)).collect();
        let step = |&id: &NodeId| {
            let own = &graph.nodes[id];
            (own.op.clone(), own.dtype, own.shape[..own.shape.len().max(1) - 1].to_vec())
        };
        if users[chain[chain.len() - 1]].iter().all(|&user| graph.nodes[user].op.is_view()) {
            let steps: Vec<_> = chain.iter().map(step).collect();
            families.entry((node.inputs[0], steps)).or_default().push(chain);
        }
    }
    let bytes = |chain: &Chain| {
        let product = product(graph, chain[0]);
        (product.n * product.k).at_bounds() * product.dtype.size() as i64
    };
    let is_worthwhile = |chains: &Vec<Chain>| {
        (2..=MOST_SIBLINGS).contains(&chains.len())
            && chains.iter().map(bytes).sum::<i64>() <= target.device().launch_bytes()
    };
    families.into_values().filter(is_worthwhile).collect()
}

/// The vector that is a binary node's second operand in every row, such as a bias.
fn columns(graph: &Graph, id: NodeId) -> Option<NodeId> {
    let spread = &graph.nodes[graph.nodes[id].inputs[1]];
    let vector = *spread.inputs.first().filter(|_| spread.op == Op::Broadcast)?;
    let count = graph.nodes[vector].count();
    (count == width(graph, id) && count == width(graph, vector)).then_some(vector)
}

/// The chains as one, starting from their common operand.
fn merged(graph: &Graph, chains: &[Chain], left: Tensor) -> Tensor {
    let total = chains.iter().fold(Expr::ZERO, |sum, chain| sum + width(graph, chain[0]));
    (0..chains[0].len()).fold(left, |before, step| {
        let node = &graph.nodes[chains[0][step]];
        let shape = [&node.shape[..node.shape.len() - 1], &[total]].concat();
        let side_by_side = |part: &dyn Fn(NodeId) -> Option<NodeId>| {
            let parts = chains.iter().filter_map(|chain| part(chain[step]));
            Tensor::cat(parts.map(|part| copied(graph, part, &mut FxHashMap::default())), -1)
        };
        let second = match node.op {
            Op::Matmul { .. } => Some(side_by_side(&|id| Some(graph.nodes[id].inputs[1]))),
            Op::Binary(_) => Some(side_by_side(&|id| columns(graph, id)).broadcast(&shape)),
            _ => None,
        };
        let inputs: Vec<Tensor> = [before].into_iter().chain(second).collect();
        emit(node.op.clone(), &inputs, node.dtype, &shape)
    })
}
