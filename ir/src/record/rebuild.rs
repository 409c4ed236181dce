//! Passes that copy a graph through the tensor API, replacing some of its nodes.

use rustc_hash::FxHashMap;

use super::{Outcome, emit, set_site, with};
use crate::Tensor;
use crate::graph::{Graph, Node, NodeId, Op};

/// Copies `graph`. Where `replace` has an answer for a node, that stands for the node and then for
/// its results; it is not asked about those. `finish` may then add state writes. Both are given what
/// each node so far has become.
pub(crate) fn rebuild(
    graph: &Graph,
    mut replace: impl FnMut(NodeId, &[Tensor]) -> Option<Vec<Tensor>>,
    finish: impl FnOnce(&[Tensor]) -> Vec<(usize, Tensor)>,
) -> Graph {
    let outer = with(std::mem::take);
    let mut moved: Vec<Tensor> = Vec::with_capacity(graph.nodes.len());
    while let Some(node) = graph.nodes.get(moved.len()) {
        set_site(node.site);
        let is_result = matches!(node.op, Op::Result(_));
        match if is_result { None } else { replace(moved.len(), &moved) } {
            Some(replacements) => moved.extend(replacements),
            None => {
                moved.push(emit(node.op.clone(), &inputs_of(node, &moved), node.dtype, &node.shape))
            }
        }
    }
    let writes = finish(&moved);
    let inner = with(|recorder| std::mem::replace(recorder, outer));
    assert!(inner.diagnostics.is_empty(), "a pass built a bad graph: {:?}", inner.diagnostics);
    let mut rebuilt = graph.with_nodes(inner.graph.nodes, |id| moved[id].node as NodeId);
    rebuilt.writes.extend(writes.into_iter().map(|(state, value)| (state, value.node as NodeId)));
    rebuilt.pruned()
}

fn inputs_of(node: &Node, moved: &[Tensor]) -> Vec<Tensor> {
    node.inputs.iter().map(|&input| moved[input]).collect()
}

/// [`expanding`] for a pass that replaces only nodes that have a value.
pub(crate) fn replacing(
    graph: &Graph,
    mut replace: impl FnMut(NodeId, &[Tensor]) -> Outcome<Option<Tensor>>,
) -> Graph {
    expanding(graph, |id, inputs| Ok(replace(id, inputs)?.map(|value| vec![value])))
}

/// [`rebuild`] for a pass that gives a node's value, or all of its results, from its new inputs.
pub(crate) fn expanding(
    graph: &Graph,
    mut replace: impl FnMut(NodeId, &[Tensor]) -> Outcome<Option<Vec<Tensor>>>,
) -> Graph {
    let replace = |id: NodeId, moved: &[Tensor]| {
        let node = &graph.nodes[id];
        let Ok(replacements) = replace(id, &inputs_of(node, moved)) else {
            panic!("`{}` was rebuilt badly", node.op)
        };
        // Nothing but its results reads an operation that has them.
        replacements
            .map(|own| if node.op.results().is_some() { [&own[..1], &own].concat() } else { own })
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// A value that is computed from state, which may come later in the graph than where it is wanted.
pub(crate) fn copied(graph: &Graph, id: NodeId, made: &mut FxHashMap<NodeId, Tensor>) -> Tensor {
    if let Some(&known) = made.get(&id) {
        return known;
    }
    let node = &graph.nodes[id];
    let inputs: Vec<Tensor> = node.inputs.iter().map(|&input| copied(graph, input, made)).collect();
    *made.entry(id).or_insert(emit(node.op.clone(), &inputs, node.dtype, &node.shape))
}
