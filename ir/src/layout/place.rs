//! Gives places, in order of need: arguments and state, results, then the operands of skeletons.

use rustc_hash::{FxHashMap, FxHashSet};

use super::form::{LaidOut, Placement, Start, Storage};
use super::placer::Placer;
use crate::Expr;
use crate::analysis::{bases, follow};
use crate::graph::{Graph, NodeId, Op};
use crate::target::Device;

/// A concatenation of more computed parts than this is assembled in memory rather than selected.
const MOST_SELECTED_PARTS: usize = 2;

pub(super) fn place(graph: &Graph, device: &Device) -> LaidOut {
    let (buffers, operands) = Default::default();
    let placements = vec![None; graph.nodes.len()];
    let laid = LaidOut {
        graph: graph.clone(),
        buffers,
        placements,
        operands,
        alignment: device.alignment,
    };
    let (known, copies, originals) = Default::default();
    let mut placer = Placer { laid, uses: graph.uses(), known, copies, originals };
    for (id, node) in graph.nodes.iter().enumerate() {
        let storage = match &node.op {
            Op::Input(number) => Storage::Input(*number),
            Op::Read(state) => Storage::State(*state),
            Op::Table(values) => Storage::Table(values.clone()),
            _ => continue,
        };
        placer.laid.placements[id] = Some(placer.whole(storage, id));
    }
    for id in graph.ids().filter(|&id| graph.nodes[id].op == Op::AllReduce) {
        // It works in place.
        let placement = placer.laid.temporary(id, None);
        placer.laid.placements[id] = Some(placement.clone());
        placer.place_input(id, 0, placement);
    }
    for &(state, id) in
        graph.writes.iter().filter(|&&(state, id)| graph.nodes[id].op != Op::Read(state))
    {
        let old = placer.whole(Storage::State(state), id).buffer;
        let placement = placer.whole(Storage::NewState { state, old }, id);
        placer.place_or_copy(id, placement);
    }
    for (number, &id) in graph.outputs.iter().enumerate() {
        let placement = placer.whole(Storage::Output(number), id);
        placer.place_or_copy(id, placement);
    }
    let users = graph.users();
    for id in graph.ids().filter(|&id| is_strided_row(graph, id, &users[id])) {
        let row = placer.node(id).inputs[0];
        let placement = placer.laid.temporary(row, None);
        placer.laid.graph.nodes[id].inputs[0] = placer.copy(row, placement);
    }
    graph.ids().for_each(|id| placer.place_operands(id));
    graph.ids().rev().for_each(|id| placer.assemble(id));
    graph.ids().for_each(|id| placer.place_results(id));
    sorted(&placer.laid, &placer.originals)
}

/// Whether the node repeats a row whose elements lie apart, such as one tap of each channel's filter, for a large
/// map. That would load them one by one, for every point.
fn is_strided_row(graph: &Graph, id: NodeId, users: &[NodeId]) -> bool {
    const FEWEST_POINTS: i64 = 1 << 20;
    const FEWEST_REPEATS: i64 = 256;
    let (node, is_pointwise) =
        (&graph.nodes[id], |&user: &NodeId| graph.nodes[user].op.is_elementwise());
    if node.op != Op::Broadcast || !users.iter().all(is_pointwise) {
        return false;
    }
    let (row, points) = (&graph.nodes[node.inputs[0]], node.count().at_bounds());
    let at = |flat: Expr| follow(graph, node.inputs[0], flat).1.at_bounds();
    points >= FEWEST_POINTS.max(FEWEST_REPEATS.saturating_mul(row.count().at_bounds()))
        && row.shape.last().is_some_and(|size| size.at_bounds() >= 8)
        && at(Expr::ONE) - at(Expr::ZERO) > 1
}

/// The same in topological order, with each copy straight after what it copies.
fn sorted(laid: &LaidOut, originals: &FxHashMap<NodeId, NodeId>) -> LaidOut {
    let nodes = &laid.graph.nodes;
    let rank = |mut id: NodeId| {
        let mut copies = 0;
        while nodes[id].op == Op::Copy {
            (id, copies) = (nodes[id].inputs[0], copies + 1);
        }
        id = originals.get(&id).copied().unwrap_or(id);
        let is_result = copies > 0 && matches!(nodes[id].op, Op::Result(_));
        (if is_result { laid.graph.results(nodes[id].inputs[0]).end - 1 } else { id }, copies)
    };
    let mut order = Vec::from_iter(laid.graph.ids());
    order.sort_by_cached_key(|&id| rank(id));
    let (mut sorted, mut moved) = (laid.emptied(), vec![0; order.len()]);
    order.into_iter().for_each(|id| moved[id] = sorted.copy_node(laid, id, &moved));
    sorted.finish_copy(laid, &moved);
    sorted
}

impl Placer {
    /// If the node is a concatenation that belongs in memory, places its parts side by side.
    /// If it is an update, places its new slices.
    fn assemble(&mut self, id: NodeId) {
        if !matches!(self.node(id).op, Op::Update { .. } | Op::Concat { .. }) {
            return;
        }
        let (graph, node) = (&self.laid.graph, self.node(id).clone());
        let mut computed = Vec::from_iter(node.inputs.iter().map(|&part| bases(graph, part)));
        for shown in &mut computed {
            shown.retain(|&base| !matches!(graph.nodes[base].op, Op::Const(_)));
        }
        computed.retain(|shown| !shown.is_empty());
        // A part may select among others in turn, as the halves of shuffled channels do.
        let sources = FxHashSet::from_iter(computed.iter().flatten()).len();
        if computed.len() > 1 && sources.max(computed.len()) > MOST_SELECTED_PARTS {
            self.laid.store(id, None);
        }
        let Some(whole) = &self.laid.placements[id] else { return };
        let mut placement = whole.in_shape(&node.shape).expect("it was placed with strides");
        if let Op::Update { axis } = node.op
            && !self.node(node.inputs[2]).shape.is_empty()
        {
            let [extent, stride] = [&node.shape[..axis], &node.shape[axis..]].map(Expr::product);
            let start = Some(Start { node: node.inputs[2], extent, stride });
            let (shape, strides) = (vec![self.node(node.inputs[1]).count()], vec![Expr::ONE]);
            self.place_input(id, 1, Placement { shape, strides, start, ..placement });
        } else if let Op::Update { axis } = node.op {
            let shape = self.node(node.inputs[1]).shape.clone();
            let (extent, stride) = (node.shape[axis] - shape[axis] + 1, placement.strides[axis]);
            let start = Some(Start { node: node.inputs[2], extent, stride });
            self.place_input(id, 1, Placement { shape, start, ..placement });
        } else if let Op::Concat { axis } = node.op {
            for (number, &part) in node.inputs.iter().enumerate() {
                let length = self.node(part).shape[axis];
                placement.shape[axis] = length;
                self.place_input(id, number, placement.clone());
                placement.offset = placement.offset + length * placement.strides[axis];
            }
        }
    }
}
