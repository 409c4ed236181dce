//! Has whatever computes a value put it in a place, through the views in between.

use rustc_hash::FxHashMap;

use super::access::demands;
use super::form::{LaidOut, Placement, Storage};
use crate::Expr;
use crate::graph::{Node, NodeId, Op};

pub(super) struct Placer {
    /// Copies come last until the end, so this is not in topological order.
    pub laid: LaidOut,
    pub uses: Vec<usize>,
    pub known: FxHashMap<Storage, usize>,
    /// The copies made for products' operands, which a product and its gradient share.
    pub copies: FxHashMap<NodeId, Vec<NodeId>>,
    /// For each view of a copy, the view of the original that it stands for.
    pub originals: FxHashMap<NodeId, NodeId>,
}

impl Placer {
    pub fn node(&self, id: NodeId) -> &Node {
        &self.laid.graph.nodes[id]
    }

    /// All of a buffer that is like the node.
    pub fn whole(&mut self, storage: Storage, id: NodeId) -> Placement {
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

    pub fn copy(&mut self, id: NodeId, placement: Placement) -> NodeId {
        let copy = Node { op: Op::Copy, inputs: vec![id], ..self.node(id).clone() };
        self.laid.push(copy, Some(placement))
    }

    /// The node, or a copy of it, that now lies at `placement`.
    pub fn place_or_copy(&mut self, id: NodeId, placement: Placement) -> NodeId {
        if self.place(id, placement.clone()).is_some() { id } else { self.copy(id, placement) }
    }

    pub fn place_input(&mut self, id: NodeId, number: usize, placement: Placement) {
        self.laid.graph.nodes[id].inputs[number] =
            self.place_or_copy(self.node(id).inputs[number], placement);
    }

    /// Has whatever computes the node's elements put them at `placement`, and gives that node.
    pub fn place(&mut self, mut id: NodeId, mut placement: Placement) -> Option<NodeId> {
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
}
