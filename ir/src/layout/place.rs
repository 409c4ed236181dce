//! Gives places, in order of need: arguments and state, results, then the operands of skeletons.

use rustc_hash::FxHashMap;

use super::access::{Demand, demands};
use super::form::{LaidOut, Operand, Placement, Start, Storage};
use crate::Expr;
use crate::analysis::{
    bases, behind_views, can_unpack_operand, is_transposed, shown, under_windows,
};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::target::Device;

/// A concatenation of more computed parts than this is assembled in memory rather than selected.
const MOST_SELECTED_PARTS: usize = 2;

struct Placer {
    /// Copies come last until the end, so this is not in topological order.
    laid: LaidOut,
    uses: Vec<usize>,
    known: FxHashMap<Storage, usize>,
    /// The copies made for products' operands, which a product and its gradient share.
    copies: FxHashMap<NodeId, Vec<NodeId>>,
    /// For each view of a copy, the view of the original that it stands for.
    originals: FxHashMap<NodeId, NodeId>,
}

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
    graph.ids().for_each(|id| placer.place_operands(id));
    graph.ids().rev().for_each(|id| placer.assemble(id));
    graph.ids().for_each(|id| placer.place_results(id));
    sorted(&placer.laid, &placer.originals)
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
    fn node(&self, id: NodeId) -> &Node {
        &self.laid.graph.nodes[id]
    }

    /// All of a buffer that is like the node.
    fn whole(&mut self, storage: Storage, id: NodeId) -> Placement {
        let (dtype, count) = (self.node(id).dtype, self.node(id).count());
        let buffer = *(self.known.entry(storage))
            .or_insert_with_key(|storage| self.laid.add_buffer(storage.clone(), dtype, count));
        Placement {
            buffer,
            offset: Expr::ZERO,
            shape: vec![count],
            strides: vec![Expr::ONE],
            start: None,
        }
    }

    fn copy(&mut self, id: NodeId, placement: Placement) -> NodeId {
        let copy = Node { op: Op::Copy, inputs: vec![id], ..self.node(id).clone() };
        self.laid.push(copy, Some(placement))
    }

    /// The node, or a copy of it, that now lies at `placement`.
    fn place_or_copy(&mut self, id: NodeId, placement: Placement) -> NodeId {
        if self.place(id, placement.clone()).is_some() { id } else { self.copy(id, placement) }
    }

    fn place_input(&mut self, id: NodeId, number: usize, placement: Placement) {
        self.laid.graph.nodes[id].inputs[number] =
            self.place_or_copy(self.node(id).inputs[number], placement);
    }

    /// Has whatever computes the node's elements put them at `placement`, and gives that node.
    fn place(&mut self, mut id: NodeId, mut placement: Placement) -> Option<NodeId> {
        loop {
            let node = self.node(id);
            match &node.op {
                _ if self.laid.placements[id].is_some() => return None,
                // Nothing can load from a place that only its store knows.
                _ if placement.start.is_some() && self.uses[id] > 1 => return None,
                Op::Reshape => {}
                Op::Permute(order) => {
                    let own = placement.in_shape(&node.shape)?;
                    placement = own.clone();
                    for (axis, &source) in order.iter().enumerate() {
                        placement.shape[source] = own.shape[axis];
                        placement.strides[source] = own.strides[axis];
                    }
                }
                Op::Concat { .. } => break placement = placement.in_shape(&node.shape)?,
                Op::Result(number) => {
                    let results = demands(self.node(node.inputs[0])).map(|[_, results]| results);
                    if let Some(&demand) = results.unwrap_or_default().get(*number) {
                        let met = self.laid.meeting(node, demand, |flat| placement.offset_of(flat));
                        met.filter(|_| placement.start.is_none())?;
                    }
                    break;
                }
                op if op.costs_nothing() => return None,
                _ => break,
            }
            id = node.inputs[0];
        }
        self.laid.placements[id] = Some(placement);
        Some(id)
    }

    fn place_operands(&mut self, id: NodeId) {
        let Some([demands, _]) = demands(self.node(id)) else { return };
        let mut operands = Vec::new();
        for (number, &demand) in demands.iter().enumerate() {
            let input = self.node(id).inputs[number];
            let is_lone_product = demand == Demand::Matrices && demands.len() == 2;
            let follows_strided = matches!(operands[..], [Operand::Strided { .. }]);
            if is_lone_product && follows_strided && can_unpack_operand(&self.laid.graph, id) {
                let (k, n) = (self.node(input).shape[1], self.node(input).shape[2]);
                let is_transposed = is_transposed(&self.laid.graph, input);
                let strides = if is_transposed { vec![Expr::ONE, k] } else { vec![n, Expr::ONE] };
                operands.push(
                    self.laid.as_strided(input, demand).unwrap_or(Operand::Unpacked { strides }),
                );
                continue;
            }
            let (input, operand) = self.operand(input, demand, is_lone_product && number == 0);
            self.laid.graph.nodes[id].inputs[number] = input;
            operands.push(operand);
        }
        self.laid.operands.insert(id, operands);
    }

    /// The node, or a copy of it, made readable as `demand` asks.
    fn operand(&mut self, id: NodeId, demand: Demand, may_gather: bool) -> (NodeId, Operand) {
        if let Some(operand) = self.laid.as_strided(id, demand) {
            return (id, operand);
        }
        let is_aligned = matches!(demand, Demand::Matrices | Demand::Heads);
        let last_axis = |placer: &Placer, id: NodeId| {
            placer.node(id).shape.last().copied().filter(|_| is_aligned)
        };
        let base = behind_views(&self.laid.graph, id);
        for (node, cols) in [(base, None), (base, last_axis(self, base)), (id, last_axis(self, id))]
        {
            let placement = self.laid.temporary(node, cols);
            if let Some(placed) = self.place(node, placement) {
                if let Some(operand) = self.laid.as_strided(id, demand) {
                    return (id, operand);
                }
                self.laid.placements[placed] = None;
            }
            self.laid.buffers.pop();
        }
        if may_gather && let Some((base, operand)) = self.laid.as_gathered(id) {
            self.laid.store(base, None);
            return (id, operand);
        }
        if may_gather && let Some(found) = self.gathered_from_copy(id) {
            return found;
        }
        let is_transposition = matches!(&self.node(id).op, Op::Permute(axes) if axes == &[0, 2, 1]);
        let source = if is_transposition { self.node(id).inputs[0] } else { id };
        if let Some(found) = self.in_a_copy(id, source, |laid, view| laid.as_strided(view, demand))
        {
            return found;
        }
        let placement = self.laid.temporary(id, last_axis(self, id));
        let copy = self.copy(id, placement);
        self.copies.entry(id).or_default().push(copy);
        (copy, self.laid.as_strided(copy, demand).expect("a copy is as its reader asks"))
    }

    /// Patches whose channels are not adjacent come from a copy of the image in which they are.
    fn gathered_from_copy(&mut self, id: NodeId) -> Option<(NodeId, Operand)> {
        let image = under_windows(&self.laid.graph, id)?;
        let gathered = |laid: &LaidOut, view| Some(laid.as_gathered(view)?.1);
        if let Some(found) = self.in_a_copy(id, image, gathered) {
            return Some(found);
        }
        let shape = self.node(image).shape.clone();
        let channels = *shape.get(1)?;
        let mut strides =
            Vec::from_iter((1..=shape.len()).map(|axis| Expr::product(&shape[axis..])));
        strides[2..].iter_mut().for_each(|stride| *stride = *stride * channels);
        strides[1] = Expr::ONE;
        let placement = Placement { shape, strides, ..self.laid.temporary(image, None) };
        let copy = self.copy(image, placement);
        self.copies.entry(image).or_default().push(copy);
        let found = self.in_a_copy(id, image, gathered);
        if found.is_none() {
            self.copies.entry(image).or_default().pop();
            self.forget_from(copy);
            self.laid.buffers.pop();
        }
        found
    }

    /// What `view` shows of `source`, of a copy of that which `reading` can make an operand of.
    fn in_a_copy(
        &mut self,
        view: NodeId,
        source: NodeId,
        reading: impl Fn(&LaidOut, NodeId) -> Option<Operand>,
    ) -> Option<(NodeId, Operand)> {
        let first = self.laid.graph.nodes.len();
        for copy in self.copies.get(&source)?.clone() {
            let own = self.same_view(view, source, copy);
            if let Some(operand) = reading(&self.laid, own) {
                return Some((own, operand));
            }
            self.forget_from(first);
        }
        None
    }

    /// What `view` shows of `old`, of `new`.
    fn same_view(&mut self, view: NodeId, old: NodeId, new: NodeId) -> NodeId {
        if view == old {
            return new;
        }
        let mut node = self.node(view).clone();
        let shown = shown(&self.laid.graph, view).expect("`old` lies behind it");
        let own = self.same_view(shown, old, new);
        node.inputs.iter_mut().filter(|input| **input == shown).for_each(|input| *input = own);
        let id = self.laid.push(node, None);
        self.originals.insert(id, view);
        id
    }

    fn forget_from(&mut self, first: NodeId) {
        (first..self.laid.graph.nodes.len()).for_each(|id| _ = self.originals.remove(&id));
        self.laid.graph.nodes.truncate(first);
        self.laid.placements.truncate(first);
    }

    /// Gives a place to each result that a skeleton stores itself, used or not.
    fn place_results(&mut self, id: NodeId) {
        let Some([_, demands]) = demands(self.node(id)) else { return };
        for (result, demand) in self.laid.graph.results(id).zip(demands) {
            self.laid.store(result, None);
            let operand = self
                .laid
                .as_strided(result, demand)
                .expect("a result was placed as its skeleton asks");
            self.laid.operands.entry(id).or_default().push(operand);
        }
    }

    /// If the node is a concatenation that belongs in memory, places its parts side by side.
    /// If it is an update, places its new slices.
    fn assemble(&mut self, id: NodeId) {
        if !matches!(self.node(id).op, Op::Update { .. } | Op::Concat { .. }) {
            return;
        }
        let (graph, node) = (&self.laid.graph, self.node(id).clone());
        let is_constant = |&base: &NodeId| matches!(graph.nodes[base].op, Op::Const(_));
        let computed =
            node.inputs.iter().filter(|&&part| !bases(graph, part).iter().all(is_constant));
        if computed.count() > MOST_SELECTED_PARTS {
            self.laid.store(id, None);
        }
        let Some(whole) = &self.laid.placements[id] else { return };
        let mut placement = whole.in_shape(&node.shape).expect("it was placed with strides");
        if let Op::Update { axis } = node.op {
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
