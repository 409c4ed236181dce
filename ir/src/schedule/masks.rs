//! Moves the expressions of attention's masks and biases into the loops and calls that use them. As
//! operands of those, they would be stored.

use rustc_hash::FxHashSet;

use crate::graph::{Graph, NodeId, Op};

/// An expression is moved if it has this many times the elements of anything that it is made from.
const EXPANSION: i64 = 16;
const MOST_NODES: usize = 128;

pub(super) fn moved_into_bodies(graph: &Graph) -> Graph {
    let mut moved = graph.clone();
    let attends = |body: &Graph| {
        let mut nodes = body.with_bodies().into_iter().flat_map(|own| &own.nodes);
        nodes.any(|node| matches!(node.op, Op::Attention(_) | Op::AttentionGrad(_)))
    };
    for node in moved.nodes.iter_mut().filter(|node| node.op.body().is_some_and(attends)) {
        let first = if let Op::Loop(own) = &node.op { own.carries + own.sequences } else { 0 };
        for number in first..node.inputs.len() {
            let Some(inner) = expansion(graph, node.inputs[number]) else { continue };
            let wanted = Graph { outputs: vec![node.inputs[number]], ..Graph::default() };
            let expression = graph.part(
                &wanted,
                |id| !inner.contains(&id),
                |id| {
                    node.inputs.push(id);
                    node.inputs.len() - 1
                },
            );
            node.op = node.op.map_body(|body| in_place_of_input(body, number, expression));
        }
    }
    moved
}

/// The nodes that make `id` element by element from much smaller ones, if they do.
fn expansion(graph: &Graph, id: NodeId) -> Option<FxHashSet<NodeId>> {
    let small = graph.nodes[id].count().at_bounds() / EXPANSION;
    let (mut inner, mut pending) = (FxHashSet::default(), vec![id]);
    while let Some(id) = pending.pop() {
        let node = &graph.nodes[id];
        let is_small = node.count().at_bounds() <= small;
        if node.op.costs_nothing() || node.op.is_elementwise() && !is_small {
            if inner.insert(id) {
                pending.extend(&node.inputs);
            }
        } else if !is_small {
            return None;
        }
        (inner.len() <= MOST_NODES).then_some(())?;
    }
    Some(inner)
}

fn in_place_of_input(body: &Graph, number: usize, mut expression: Graph) -> Graph {
    let mut moved: Vec<NodeId> = Vec::with_capacity(body.nodes.len());
    for node in &body.nodes {
        moved.push(match node.op == Op::Input(number) {
            true => expression.outputs[0],
            false => expression.push(node.renumbered(|input| moved[input])),
        });
    }
    body.with_nodes(expression.nodes, |id| moved[id])
}
