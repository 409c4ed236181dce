//! Places the operands and results of skeletons, with copies where nothing else will do.

use super::access::{Demand, demands};
use super::form::{LaidOut, Operand, Placement};
use super::placer::Placer;
use crate::analysis::{
    behind_views, can_unpack_operand, follow, is_transposed, shown, under_windows,
};
use crate::graph::{Graph, NodeId, Op};
use crate::{DType, Expr};

impl Placer {
    pub fn place_operands(&mut self, id: NodeId) {
        let Some([demands, _]) = demands(self.node(id)) else { return };
        let mut operands = Vec::new();
        for (number, &demand) in demands.iter().enumerate() {
            if demand == Demand::Computed {
                operands.push(Operand::Unpacked { strides: Vec::new() });
                continue;
            }
            let input = self.node(id).inputs[number];
            let is_lone_product = demand == Demand::Matrices && demands.len() == 2;
            let follows_strided = matches!(operands[..], [Operand::Strided { .. }]);
            if demand == Demand::Matrices
                && follows_strided
                && can_unpack_operand(&self.laid.graph, id)
            {
                let (k, n) = (self.node(input).shape[1], self.node(input).shape[2]);
                let is_transposed = is_transposed(&self.laid.graph, input);
                let strides = if is_transposed { vec![Expr::ONE, k] } else { vec![n, Expr::ONE] };
                operands.push(
                    self.laid.as_strided(input, demand).unwrap_or(Operand::Unpacked { strides }),
                );
                continue;
            }
            let (input, operand) = self.operand(input, demand, is_lone_product.then_some(number));
            self.laid.graph.nodes[id].inputs[number] = input;
            operands.push(operand);
        }
        self.laid.operands.insert(id, operands);
    }

    /// The node, or a copy of it, made readable as `demand` asks. `side` says which operand of a
    /// lone product it is.
    fn operand(&mut self, id: NodeId, demand: Demand, side: Option<usize>) -> (NodeId, Operand) {
        if let Some(operand) = self.laid.as_strided(id, demand) {
            return (id, operand);
        }
        let is_aligned = matches!(demand, Demand::Matrices | Demand::Heads);
        let base = behind_views(&self.laid.graph, id);
        let last_axis = self.node(base).shape.last().copied().filter(|_| is_aligned);
        for attempt in 0..3 {
            let (node, placement) = match attempt {
                0 => (base, self.laid.temporary(base, None)),
                1 => (base, self.laid.temporary(base, last_axis)),
                _ => (id, self.own_temporary(id, demand, lies_by_columns(&self.laid.graph, id))),
            };
            if let Some(placed) = self.place(node, placement) {
                if let Some(operand) = self.laid.as_strided(id, demand) {
                    return (id, operand);
                }
                self.laid.placements[placed] = None;
            }
            self.laid.buffers.pop();
        }
        if side == Some(0)
            && let Some(found) = self
                .gathered(id, LaidOut::as_gathered)
                .or_else(|| self.gathered_from_copy(id))
                .or_else(|| self.gathered(id, LaidOut::as_gathered_singly))
        {
            return found;
        }
        let is_transposition = demand == Demand::Matrices
            && matches!(&self.node(id).op, Op::Permute(axes) if axes == &[0, 2, 1]);
        let source = if is_transposition { self.node(id).inputs[0] } else { id };
        let strided = |laid: &LaidOut, view| laid.as_strided(view, demand);
        self.in_a_copy(id, source, strided).unwrap_or_else(|| {
            // Tensor cores take f32 only with k contiguous.
            let is_strict = self.laid.alignment.is_some() && self.node(id).dtype == DType::F32;
            let by_columns = match side.filter(|_| is_strict) {
                Some(1) => !is_transposition,
                _ => lies_by_columns(&self.laid.graph, source),
            };
            let placement = self.own_temporary(source, demand, by_columns);
            let copy = self.copy(source, placement);
            self.copies.entry(source).or_default().push(copy);
            self.in_a_copy(id, source, strided).expect("a copy is as its reader asks")
        })
    }

    /// A place that is as `demand` asks. Matrices may lie `by_columns`, which spares turning them.
    fn own_temporary(&mut self, id: NodeId, demand: Demand, by_columns: bool) -> Placement {
        let shape = self.node(id).shape.clone();
        let is_aligned = matches!(demand, Demand::Matrices | Demand::Heads);
        match shape[..] {
            [_, rows, cols] if demand == Demand::Matrices && by_columns => {
                let whole = self.laid.temporary(id, Some(rows));
                let pitch = if let [pitch, _] = whole.strides[..] { pitch } else { rows };
                Placement { shape, strides: vec![cols * pitch, Expr::ONE, pitch], ..whole }
            }
            _ => self.laid.temporary(id, shape.last().copied().filter(|_| is_aligned)),
        }
    }

    fn gathered(
        &mut self,
        id: NodeId,
        reading: fn(&LaidOut, NodeId) -> Option<(NodeId, Operand)>,
    ) -> Option<(NodeId, Operand)> {
        let (base, operand) = reading(&self.laid, id)?;
        self.laid.store(base, None);
        // It needs views of its own: padding that another reader has stored shows copies instead.
        Some((self.same_view(id, base, base), operand))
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
    pub fn place_results(&mut self, id: NodeId) {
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
}

/// Whether a matrix's neighbours down a column are neighbours in what it is a view of.
fn lies_by_columns(graph: &Graph, id: NodeId) -> bool {
    let [_, rows, cols] = graph.nodes[id].shape[..] else { return false };
    let at = |flat: Expr| follow(graph, id, flat).1.at_bounds();
    rows != Expr::ONE && at(cols) - at(Expr::ZERO) == 1 && at(Expr::ONE) - at(Expr::ZERO) != 1
}
