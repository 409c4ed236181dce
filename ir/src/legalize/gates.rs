//! A short product whose columns are cut into gates that then meet, as in an LSTM, as one product for
//! each gate. Fusion gives those one kernel, whose epilogue has all of a unit's gates at hand.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::{can_unpack_operand, product};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::kernel::Product;
use crate::record::{emit, rebuild};
use crate::target::{Problem, Target};
use crate::{Expr, Tensor};

/// A product, and then each node that follows from the one before alone, up to the one that is cut.
struct Cut {
    chain: Vec<NodeId>,
    /// The slices, in order.
    gates: Vec<NodeId>,
}

pub(super) fn separate(graph: &Graph, target: &dyn Target) -> Graph {
    let (users, uses) = (graph.users(), graph.uses());
    let cuts = graph.ids().filter_map(|id| Cut::of(graph, id, &users, &uses, target));
    let cuts = BTreeMap::from_iter(cuts.map(|cut| (cut.chain[cut.chain.len() - 1], cut)));
    if cuts.is_empty() {
        return graph.clone();
    }
    let mut made = BTreeMap::new();
    let replace = |id: NodeId, moved: &[Tensor]| {
        let Some(cut) = cuts.get(&id) else { return made.remove(&id).map(|gate| vec![gate]) };
        let gates = Vec::from_iter(cut.gates.iter().map(|&gate| cut.gate(graph, gate, moved)));
        made.extend(cut.gates.iter().copied().zip(gates.iter().copied()));
        Some(vec![Tensor::cat(gates, -1)])
    };
    rebuild(graph, replace, |_| Vec::new())
}

impl Cut {
    fn of(
        graph: &Graph,
        id: NodeId,
        users: &[Vec<NodeId>],
        uses: &[usize],
        target: &dyn Target,
    ) -> Option<Cut> {
        let node = &graph.nodes[id];
        let is_plain = matches!(node.op, Op::Matmul { splits: 1, .. }) && node.inputs.len() == 2;
        let whole = is_plain.then(|| product(graph, id)).filter(|own| own.batch == Expr::ONE)?;
        let onward = |&id: &NodeId| {
            let user = *users[id].first().filter(|_| uses[id] == 1)?;
            let Node { op, shape, .. } = &graph.nodes[user];
            (op.is_elementwise() || (*op == Op::Reshape && shape.last() == Some(&whole.n)))
                .then_some(user)
        };
        let chain = Vec::from_iter(std::iter::successors(Some(id), onward));
        let last = chain[chain.len() - 1];
        let start = |&id: &NodeId| match graph.nodes[id].op {
            Op::Slice { axis, start } if axis + 1 == graph.nodes[id].shape.len() => {
                Some((start.as_const()?, id))
            }
            _ => None,
        };
        let slices = BTreeSet::from_iter(users[last].iter().filter_map(start));
        let count = slices.len() as i64;
        let n = (count > 1).then(|| whole.n.exact_div(count))??;
        let are_even = slices.iter().zip(0..).all(|(&(start, id), number)| {
            Expr::from(start) == n * number && graph.nodes[id].shape.last() == Some(&n)
        });
        let gates = Vec::from_iter(slices.into_iter().map(|(_, id)| id));
        let problem = Problem::Gates { each: Product { n, ..whole }, count };
        let pays = are_even
            && !can_unpack_operand(graph, id)
            && target.best(&problem).is_some()
            && meet(graph, &gates, users);
        pays.then_some(Cut { chain, gates })
    }

    /// One of the slices, from a product of its own.
    fn gate(&self, graph: &Graph, slice: NodeId, moved: &[Tensor]) -> Tensor {
        let Node { op: Op::Slice { start, .. }, shape, .. } = &graph.nodes[slice] else {
            unreachable!("a gate is a slice")
        };
        let width = shape[shape.len() - 1];
        let part = |id: NodeId| moved[id].sliced(graph.nodes[id].shape.len() - 1, *start, width);
        let narrowed = |id: NodeId, inputs: &[Tensor]| {
            let Node { op, dtype, shape, .. } = &graph.nodes[id];
            emit(op.clone(), inputs, *dtype, &[&shape[..shape.len() - 1], &[width]].concat())
        };
        let operands = &graph.nodes[self.chain[0]].inputs;
        let product = narrowed(self.chain[0], &[moved[operands[0]], part(operands[1])]);
        self.chain.windows(2).fold(product, |value, pair| {
            let input = |&input: &NodeId| if input == pair[0] { value } else { part(input) };
            narrowed(pair[1], &Vec::from_iter(graph.nodes[pair[1]].inputs.iter().map(input)))
        })
    }
}

/// Whether pointwise operations lead from all of these nodes to one.
fn meet(graph: &Graph, nodes: &[NodeId], users: &[Vec<NodeId>]) -> bool {
    let reached = |&id: &NodeId| {
        let (mut found, mut pending) = (BTreeSet::new(), vec![id]);
        while let Some(id) = pending.pop() {
            let own = users[id].iter().filter(|&&user| graph.nodes[user].op.is_elementwise());
            pending.extend(own.filter(|&&user| found.insert(user)));
        }
        found
    };
    nodes.iter().map(reached).reduce(|all, own| &all & &own).is_some_and(|all| !all.is_empty())
}
