//! Recognises attention's weights: a softmax in its usual spellings, and what may follow it.

use rustc_hash::FxHashSet;

use super::scoring::choices;
use crate::graph::{Node, NodeId, Op};
use crate::record::{can_bypass, recorded, tensor_at, with};
use crate::{BinaryOp, Expr, ReduceOp, Tensor, UnaryOp};

/// The probabilities that a product's left operand is.
pub(super) struct Weights {
    pub scores: NodeId,
    /// Of dropout.
    pub factor: Option<NodeId>,
    /// Where they are replaced by zeros, as those of a query that sees no key often are.
    pub zeroed: Option<NodeId>,
    /// The nodes after the scores.
    pub steps: Vec<NodeId>,
}

/// The first node behind `id` that does more than reshape floats or change their type.
pub(super) fn behind_casts(mut id: NodeId, steps: &mut Vec<NodeId>) -> NodeId {
    loop {
        steps.push(id);
        let node = recorded(id);
        if !matches!(node.op, Op::Reshape | Op::Cast) || !recorded(node.inputs[0]).dtype.is_float()
        {
            return id;
        }
        id = node.inputs[0];
    }
}

pub(super) fn weights(id: NodeId) -> Option<Weights> {
    let (mut steps, mut factor, mut zeroed) = (Vec::new(), None, None);
    let mut node = recorded(behind_casts(id, &mut steps));
    let mut constants = |id: NodeId| {
        let (values, choosing) = choices(id);
        let values = values.into_iter().collect::<Option<Vec<f32>>>()?;
        can_bypass(&choosing).then(|| steps.extend(choosing))?;
        Some(values)
    };
    let mut after = Vec::new();
    if node.op == Op::Binary(BinaryOp::Mul) {
        factor = Some(constants(node.inputs[1]).map(|_| node.inputs[1])?);
        node = recorded(behind_casts(node.inputs[0], &mut after));
    }
    if node.op == Op::Select {
        zeroed =
            Some(constants(node.inputs[1]).filter(|own| own == &[0.0]).map(|_| node.inputs[0])?);
        node = recorded(behind_casts(node.inputs[2], &mut after));
    }
    steps.extend(after);
    let shifted = softmax_of(&node, &mut steps)?;
    Some(Weights { scores: without_peak(shifted, &mut steps), factor, zeroed, steps })
}

/// Whether the node is a softmax along its last axis, but for its shape and its type.
pub(in crate::tensor) fn is_softmax(id: NodeId) -> bool {
    softmax_of(&recorded(behind_casts(id, &mut Vec::new())), &mut Vec::new()).is_some()
}

impl Tensor {
    pub(in crate::tensor) fn is_attention_weights(self) -> bool {
        self.id().is_ok_and(|id| weights(id).is_some())
    }

    /// The attention weights that this is the transpose of.
    pub(in crate::tensor) fn transposed_weights(self) -> Option<Tensor> {
        let node = recorded(self.id().ok()?);
        let Op::Permute(order) = &node.op else { return None };
        let [others @ .., second, first] = &order[..] else { return None };
        let is_transpose = (*first, *second) == (others.len(), others.len() + 1);
        let source = tensor_at(node.inputs[0]);
        (is_transpose && others.is_sorted() && source.is_attention_weights()).then_some(source)
    }
}

/// What the node is the softmax of, along its last axis.
fn softmax_of(node: &Node, steps: &mut Vec<NodeId>) -> Option<NodeId> {
    match node.op {
        Op::Rule(rule) => {
            with(|recorder| recorder.softmaxes.binary_search(&rule).ok()).map(|_| node.inputs[1])
        }
        Op::Binary(BinaryOp::Div) => {
            steps.extend(spread_over_rows(node, ReduceOp::Sum)?);
            let powers = recorded(behind_casts(node.inputs[0], steps));
            (powers.op == Op::Unary(UnaryOp::Exp))
                .then(|| powers.inputs[0])
                .filter(|_| powers.shape == node.shape)
        }
        _ => None,
    }
}

/// The scores before each row's largest was taken off, which changes no softmax.
fn without_peak(id: NodeId, steps: &mut Vec<NodeId>) -> NodeId {
    let mut own = Vec::new();
    let node = recorded(behind_casts(id, &mut own));
    let is_shift = node.op == Op::Binary(BinaryOp::Sub) && node.shape == recorded(id).shape;
    let Some(peak) = is_shift.then(|| spread_over_rows(&node, ReduceOp::Max)).flatten() else {
        return id;
    };
    steps.extend(own.into_iter().chain(peak));
    node.inputs[0]
}

/// If the node's second operand is this reduction of each row of its first, the nodes that make it.
fn spread_over_rows(node: &Node, op: ReduceOp) -> Option<Vec<NodeId>> {
    let last = node.shape.len().checked_sub(1)?;
    let (mut steps, spread) = (vec![node.inputs[1]], recorded(node.inputs[1]));
    let mut id = *spread.inputs.first().filter(|_| spread.op == Op::Broadcast)?;
    (recorded(id).shape == [&node.shape[..last], &[Expr::ONE]].concat()).then_some(())?;
    let mut reduction = recorded(behind_casts(id, &mut steps));
    // No gradient reaches a row's largest through a softmax.
    while reduction.is_mark() && op == ReduceOp::Max {
        id = reduction.inputs[0];
        reduction = recorded(behind_casts(id, &mut steps));
    }
    let source = *reduction.inputs.first()?;
    let is_of_rows = reduction.op == Op::Reduce { op, axes: vec![last] }
        && recorded(source).shape == node.shape
        && behind_casts(source, &mut steps) == behind_casts(node.inputs[0], &mut Vec::new());
    // The last of them is the operand itself.
    steps.pop();
    is_of_rows.then_some(steps)
}

/// The product that a softmax is taken of, if the node is made from one in any way but another product.
pub(super) fn products_behind(id: NodeId) -> Option<Node> {
    const MOST_STEPS: usize = 128;
    let count = recorded(id).count().at_bounds();
    let (mut seen, mut pending) = (FxHashSet::default(), vec![(id, false)]);
    while let Some((id, is_in_softmax)) = pending.pop().filter(|_| seen.len() < MOST_STEPS) {
        let node = recorded(id);
        let is_power =
            |id| recorded(behind_casts(id, &mut Vec::new())).op == Op::Unary(UnaryOp::Exp);
        match node.op {
            _ if !seen.insert((id, is_in_softmax)) || !node.dtype.is_float() => {}
            Op::Matmul { .. } if is_in_softmax && 2 * node.count().at_bounds() >= count => {
                return Some(node);
            }
            Op::Reduce { op: ReduceOp::Sum, .. } if is_power(node.inputs[0]) => {
                pending.push((node.inputs[0], true));
            }
            Op::Rule(_) | Op::Detach => pending.push((node.inputs[0], is_in_softmax)),
            ref op if op.is_elementwise() || op.is_view() => {
                pending.extend(node.inputs.iter().map(|&input| (input, is_in_softmax)));
            }
            _ => {}
        }
    }
    None
}
