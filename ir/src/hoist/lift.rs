//! Computes a body's nodes for all turns at once, along a new first axis.

use super::parts::{Known, Parts};
use crate::analysis::product;
use crate::graph::{NodeId, Op, PrefixScan};
use crate::record::{Outcome, emit, set_site};
use crate::{BinaryOp, DType, Expr, ReduceOp, Tensor};

/// A product that is larger than this along all three axes gains nothing from being joined.
const LARGEST_SIDE: i64 = 512;
/// Well within what a tensor may have.
const MOST_ELEMENTS: i64 = 1 << 46;
const MOST_AXES: usize = 32;

/// Whether the operation takes a kernel of its own.
pub(super) fn is_heavy(op: &Op) -> bool {
    matches!(op, Op::Matmul { .. } | Op::Reduce { .. })
}

pub(super) fn can_lift(parts: &Parts, id: NodeId) -> bool {
    let node = &parts.body.nodes[id];
    let sizes = node.shape.iter().chain([&parts.length]);
    let count = sizes.fold(1, |count: i64, size| count.saturating_mul(size.range().1.max(1)));
    let is_known = match &node.op {
        Op::Matmul { .. } => {
            let own = product(&parts.body, id);
            [own.m, own.n, own.k].iter().any(|side| side.at_bounds() <= LARGEST_SIDE)
        }
        Op::Input(_) | Op::Reduce { .. } | Op::PrefixScan(_) => true,
        Op::Result(_) => matches!(parts.body.nodes[node.inputs[0]].op, Op::PrefixScan(_)),
        Op::Unfold { .. } => false,
        op => op.is_elementwise() || op.is_view(),
    };
    is_known && count <= MOST_ELEMENTS && node.shape.len() <= MOST_AXES
}

/// What a cycle adds to its carry in each turn, if it does nothing else and only its last value is used.
fn addend(parts: &Parts, cycle: &[NodeId]) -> Option<NodeId> {
    let &[carry, next] = cycle else { return None };
    let (node, uses) = (&parts.body.nodes[next], &parts.uses);
    let is_sum = node.op == Op::Binary(BinaryOp::Add) && node.dtype == DType::F32;
    let other = node.inputs.iter().copied().find(|&input| input != carry);
    other.filter(|_| is_sum && uses[carry] == 1 && uses[next] == 1)
}

/// Whether a node's sum over the turns is the same operation on its inputs' sums.
fn commutes_with_sums(parts: &Parts, id: NodeId) -> bool {
    let nodes = &parts.body.nodes;
    match nodes[id].op {
        Op::Reshape | Op::Permute(_) => true,
        Op::Binary(BinaryOp::Add) => nodes[id].dtype == DType::F32,
        // A product's own rounding happens once, after the whole sum.
        Op::Cast => {
            let source = &nodes[nodes[id].inputs[0]];
            let is_own_rounding = matches!(source.op, Op::Matmul { .. })
                && nodes[source.inputs[0]].dtype == nodes[id].dtype;
            is_own_rounding || (nodes[id].dtype == DType::F32 && source.dtype.is_float())
        }
        _ => false,
    }
}

/// For a cycle that is a sum, the nodes that are summed over the turns.
pub(super) fn summands(parts: &Parts, cycle: &[NodeId]) -> Option<Vec<NodeId>> {
    let (mut found, mut pending) = (Vec::new(), vec![addend(parts, cycle)?]);
    while let Some(id) = pending.pop() {
        match parts.uses[id] == 1 && commutes_with_sums(parts, id) {
            true => pending.extend(&parts.body.nodes[id].inputs),
            false => found.push(id),
        }
    }
    Some(found)
}

pub(super) struct Lifter<'p> {
    pub parts: &'p Parts,
    varies: Vec<bool>,
    /// The nodes that are the same in every turn.
    whole: Known,
    /// The others, with the turns as their first axis.
    pub stacked: Known,
}

impl<'p> Lifter<'p> {
    pub fn new(parts: &'p Parts) -> Lifter<'p> {
        let sequences = parts.carries..parts.carries + parts.sequences;
        let stacked = sequences.map(|id| (id, parts.operands[id])).collect();
        Lifter { parts, varies: parts.varies(), whole: parts.at_start(), stacked }
    }

    /// The node's shape, after the turns.
    pub fn shape(&self, id: NodeId) -> Vec<Expr> {
        [&[self.parts.length], &self.parts.body.nodes[id].shape[..]].concat()
    }

    fn whole(&mut self, id: NodeId) -> Tensor {
        let known = self.whole.get(&id).copied();
        known.unwrap_or_else(|| self.parts.replay(&mut self.whole, &[id])[0])
    }

    /// The node in every turn. One that varies must have been lifted.
    pub fn get(&mut self, id: NodeId) -> Tensor {
        if self.varies[id] { self.stacked[&id] } else { self.whole(id).broadcast(&self.shape(id)) }
    }

    /// Lifts the node, if that has not been done and can be.
    pub fn lift(&mut self, id: NodeId) -> Outcome<()> {
        let (body, length) = (&self.parts.body, self.parts.length);
        let node = &body.nodes[id];
        let is_ready = |input: &NodeId| !self.varies[*input] || self.stacked.contains_key(input);
        let is_given = matches!(node.op, Op::Input(_) | Op::Result(_));
        if is_ready(&id)
            || is_given
            || !node.inputs.iter().all(is_ready)
            || !can_lift(self.parts, id)
        {
            return Ok(());
        }
        let inputs = Vec::from_iter(node.inputs.iter().map(|&input| self.get(input)));
        set_site(node.site);
        let later = |axes: &[usize]| Vec::from_iter(axes.iter().map(|axis| axis + 1));
        let op = match node.op {
            Op::Matmul { tf32, .. } => {
                let [a, b] = [0, 1].map(|side| node.inputs[side]);
                let lifted = match [self.varies[a], self.varies[b]] {
                    [true, false] => by_one_matrix(inputs[0], self.whole(b), tf32)?,
                    [false, true] => by_one_matrix(inputs[1].t(), self.whole(a).t(), tf32)?.t(),
                    _ => {
                        let [a, b] = [0, 1].map(|side| inputs[side].flatten(0, 1));
                        a.batched_product(b, tf32)?
                    }
                };
                self.stacked.insert(id, lifted.reshaped(&self.shape(id)));
                return Ok(());
            }
            Op::PrefixScan(ref own) => {
                let (first, sequences) = inputs.split_at(own.carries);
                let own = PrefixScan { axis: own.axis + 1, ..PrefixScan::clone(own) };
                self.stacked.extend(body.results(id).zip(own.emit(first, sequences)?));
                return Ok(());
            }
            Op::Permute(ref order) => Op::Permute([vec![0], later(order)].concat()),
            Op::Reduce { op, ref axes } => Op::Reduce { op, axes: later(axes) },
            Op::Slice { axis, start } => Op::Slice { axis: axis + 1, start },
            Op::Flip { axis } => Op::Flip { axis: axis + 1 },
            Op::Concat { axis } => Op::Concat { axis: axis + 1 },
            ref op => op.clone(),
        };
        let shape = [&[length], &node.shape[..]].concat();
        self.stacked.insert(id, emit(op, &inputs, node.dtype, &shape));
        Ok(())
    }

    /// The last value of a cycle that is a sum.
    pub fn sum(&mut self, cycle: &[NodeId]) -> Outcome<Option<Tensor>> {
        let Some((addend, summands)) = addend(self.parts, cycle).zip(summands(self.parts, cycle))
        else {
            return Ok(None);
        };
        Ok(Some(self.parts.operands[cycle[0]] + self.total(addend, &summands)?))
    }

    /// The node's sum over the turns, in f32.
    fn total(&mut self, id: NodeId, summands: &[NodeId]) -> Outcome {
        let node = &self.parts.body.nodes[id];
        if !summands.contains(&id) && self.is_lifted_from_inputs(id) {
            let totals = node.inputs.iter().map(|&input| self.total(input, summands));
            let totals = totals.collect::<Outcome<Vec<_>>>()?;
            return Ok(match node.op {
                Op::Cast => totals[0],
                _ => emit(node.op.clone(), &totals, DType::F32, &node.shape),
            });
        }
        set_site(node.site);
        let total = match node.op {
            Op::Matmul { tf32, .. } if self.is_lifted_from_inputs(id) => {
                let [a, b] = [0, 1].map(|side| self.get(node.inputs[side]));
                turns_as_rows(a.t())?.t().batched_product(turns_as_rows(b)?, tf32)?
            }
            Op::Reduce { op: ReduceOp::Sum, ref axes }
                if node.dtype == DType::F32 && self.is_lifted_from_inputs(id) =>
            {
                let axes = [0].into_iter().chain(axes.iter().map(|axis| axis + 1));
                self.get(node.inputs[0]).reduced(ReduceOp::Sum, &Vec::from_iter(axes))?
            }
            _ => self.get(id).to_dtype(DType::F32).reduced(ReduceOp::Sum, &[0])?,
        };
        Ok(total.reshaped(&node.shape))
    }

    fn is_lifted_from_inputs(&self, id: NodeId) -> bool {
        let mut inputs = self.parts.body.nodes[id].inputs.iter();
        self.varies[id]
            && inputs.all(|input| !self.varies[*input] || self.stacked.contains_key(input))
    }
}

/// `[turns, batch, rows, cols]` as `[batch, turns * rows, cols]`.
fn turns_as_rows(x: Tensor) -> Outcome {
    let shape = x.sizes()?;
    Ok(x.permuted(&[1, 0, 2, 3]).reshaped(&[shape[1], shape[0] * shape[2], shape[3]]))
}

/// Each turn's matrices times the same ones.
fn by_one_matrix(each: Tensor, same: Tensor, tf32: bool) -> Outcome {
    let (shape, n) = (each.sizes()?, same.sizes()?[2]);
    let product = turns_as_rows(each)?.batched_product(same, tf32)?;
    Ok(product.reshaped(&[shape[1], shape[0], shape[2], n]).permuted(&[1, 0, 2, 3]))
}
