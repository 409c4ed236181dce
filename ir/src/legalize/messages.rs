//! Where a scatter's sorted rows are gathered from a table, as a graph network's messages are, sorts
//! the gather's indices in their place. That is done once for all layers, and spares each row a load.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, NodeId, Op};
use crate::record::{Outcome, attempt, emit, rebuild};
use crate::{Expr, Tensor};

/// How many operations may lie between the gather and the scatter.
const DEEPEST: usize = 8;

pub(super) fn sort_indices(graph: Graph) -> Graph {
    let uses = graph.uses();
    let is_sorted = |id: NodeId| {
        let node = &graph.nodes[id];
        matches!(node.op, Op::Scatter { .. }) && node.inputs.len() > 2 && {
            let rows = &graph.nodes[node.inputs[0]];
            rows.op == Op::Gather && is_message(&graph, rows.inputs[0], &uses, 0)
        }
    };
    if !graph.ids().any(is_sorted) {
        return graph;
    }
    let mut sorter = Sorter { graph: &graph, indices: FxHashMap::default() };
    let replace = |id: NodeId, moved: &[Tensor]| {
        let node = Some(&graph.nodes[id]).filter(|_| is_sorted(id))?;
        let rows = &graph.nodes[node.inputs[0]];
        let sorted = || sorter.sorted(rows.inputs[0], rows.inputs[1], &rows.shape, moved);
        let operands = [attempt("scatter", sorted), moved[node.inputs[1]], moved[node.inputs[2]]];
        Some(vec![emit(node.op.clone(), &operands, node.dtype, &node.shape)])
    };
    rebuild(&graph, replace, |_| Vec::new())
}

/// Whether the node is arithmetic, for no other reader, on what is gathered, given or broadcast.
fn is_message(graph: &Graph, id: NodeId, uses: &[usize], depth: usize) -> bool {
    let node = &graph.nodes[id];
    match node.op {
        Op::Const(_) | Op::Gather | Op::Input(_) | Op::Broadcast => true,
        Op::Reshape => is_message(graph, node.inputs[0], uses, depth),
        ref op if op.is_elementwise() && uses[id] == 1 && depth < DEEPEST => {
            node.inputs.iter().all(|&input| is_message(graph, input, uses, depth + 1))
        }
        _ => false,
    }
}

struct Sorter<'g> {
    graph: &'g Graph,
    /// Each gather's indices in each order.
    indices: FxHashMap<[NodeId; 2], Tensor>,
}

impl Sorter<'_> {
    /// The node's elements as rows of `shape`, in `order`.
    fn sorted(&mut self, id: NodeId, order: NodeId, shape: &[Expr], moved: &[Tensor]) -> Outcome {
        let node = &self.graph.nodes[id];
        match node.op {
            Op::Const(_) => Ok(emit(node.op.clone(), &[], node.dtype, shape)),
            Op::Gather if node.shape == shape => {
                let index = moved[node.inputs[1]].unsqueeze(2).gathered(moved[order])?.squeeze(2);
                let index = *self.indices.entry([node.inputs[1], order]).or_insert(index);
                moved[node.inputs[0]].gathered(index)
            }
            Op::Reshape => self.sorted(node.inputs[0], order, shape, moved),
            ref op if op.is_elementwise() => {
                let each = node.inputs.iter().map(|&own| self.sorted(own, order, shape, moved));
                Ok(emit(op.clone(), &each.collect::<Outcome<Vec<_>>>()?, node.dtype, shape))
            }
            _ => moved[id].reshaped(shape).gathered(moved[order]),
        }
    }
}
