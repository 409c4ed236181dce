//! Finds attention that is written out: a product with the values, of a softmax, of a function of the
//! queries' products with the keys. It is done as the model is recorded, and so before autodiff.

use rustc_hash::FxHashSet;

use super::Attending;
use super::scoring::{Scoring, choices};
use crate::graph::{Modifier, NodeId, Op};
use crate::record::{Outcome, can_bypass, note_stored_scores, recorded, tensor_at, with};
use crate::{BinaryOp, Expr, Tensor};

/// No kernel holds wider heads, so products over more are taken to be something else.
const WIDEST: i64 = 256;
/// With one set of keys for this many times as many queries, it is a layer with a softmax in it. A
/// kernel would add up each key's gradient in a single block.
const MOST_QUERIES_PER_KEY: i64 = 8;

/// The probabilities that a product's left operand is.
struct Weights {
    scores: NodeId,
    /// Of dropout.
    factor: Option<NodeId>,
    /// The nodes from the softmax on.
    steps: Vec<NodeId>,
}

/// The result of `matmul`, or the same from fused attention.
pub(in crate::tensor) fn as_attention(written: Tensor) -> Outcome {
    let blend = recorded(behind_casts(written.id()?, &mut Vec::new()));
    let Op::Matmul { tf32, .. } = blend.op else { return Ok(written) };
    let Some(weights) = weights(blend.inputs[0]) else { return Ok(written) };
    let (left, shape) = (recorded(blend.inputs[0]).shape, recorded(weights.scores).shape);
    let Some(products) = products(weights.scores, &left) else { return Ok(written) };
    let factors = recorded(products).inputs;
    let [q, k, v] = [factors[0], factors[1], blend.inputs[1]].map(tensor_at);
    let (widths, [groups, queries, keys]) =
        ([q.sizes()?[2], blend.shape[2]], [0, 1, 2].map(|at| left[at]));
    let is_narrow =
        widths.iter().all(|own| own.as_const().is_some_and(|n| (1..=WIDEST).contains(&n)));
    let is_layer =
        groups == Expr::ONE && queries.at_bounds() / MOST_QUERIES_PER_KEY > keys.at_bounds();
    if !is_narrow || is_layer || shape.last() != Some(&keys) {
        return Ok(written);
    }
    let mut scoring = match Scoring::of(products, weights.scores) {
        Ok(scoring) => scoring,
        Err(why) => {
            note_stored_scores(&recorded(products), why);
            return Ok(written);
        }
    };
    scoring.bypassed.extend(weights.steps);
    scoring.operands.extend([factors[0], factors[1], blend.inputs[1]]);

    // Heads stay an axis of their own, so that the operands can be read where they lie.
    let heads = shape.get(1..shape.len().saturating_sub(2)).map_or(Expr::ONE, Expr::product);
    let is_split = heads.as_const().is_some_and(|heads| heads > 0) && shape[0] * heads == groups;
    let [batch, heads] = if is_split { [shape[0], heads] } else { [groups, Expr::ONE] };
    let q = q.reshaped(&[batch, heads, queries, widths[0]]);
    let k = k.reshaped(&[batch, heads, widths[0], keys]).t();
    let v = v.reshaped(&[batch, heads, keys, widths[1]]);
    let mut attention = Attending::new(q, k, v, false)?;
    (attention.op.is_strict, attention.op.tf32) = (true, tf32 && attention.op.tf32);
    let factor = weights.factor.map(|own| tensor_at(own).reshaped(&[batch, heads, queries, keys]));
    attention.operands.modifiers.extend(factor.map(|factor| (Modifier::Factor, factor)));
    attention.in_place_of(written, scoring)
}

/// The first node behind `id` that does more than reshape floats or change their type.
fn behind_casts(mut id: NodeId, steps: &mut Vec<NodeId>) -> NodeId {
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

fn weights(id: NodeId) -> Option<Weights> {
    let (mut steps, mut factor) = (Vec::new(), None);
    let mut last = behind_casts(id, &mut steps);
    let node = recorded(last);
    if node.op == Op::Binary(BinaryOp::Mul) {
        let (values, choosing) = choices(node.inputs[1]);
        let is_constant = values.iter().all(Option::is_some) && can_bypass(&choosing);
        factor = Some(is_constant.then_some(node.inputs[1])?);
        steps.extend(choosing);
        last = behind_casts(node.inputs[0], &mut steps);
    }
    is_softmax(last).then(|| Weights { scores: recorded(last).inputs[1], factor, steps })
}

/// Whether the node is a softmax along its last axis, but for its shape and its type.
pub(in crate::tensor) fn is_softmax(id: NodeId) -> bool {
    let Op::Rule(rule) = recorded(behind_casts(id, &mut Vec::new())).op else { return false };
    with(|recorder| recorder.softmaxes.binary_search(&rule).is_ok())
}

/// The latest product of this shape that the scores are made from, element by element.
fn products(scores: NodeId, shape: &[Expr]) -> Option<NodeId> {
    /// Scores are no further than this from their products.
    const MOST_STEPS: usize = 256;
    let (mut seen, mut pending, mut found) = (FxHashSet::default(), vec![scores], None);
    while let Some(id) = pending.pop().filter(|_| seen.len() < MOST_STEPS) {
        let node = recorded(id);
        match node.op {
            _ if !seen.insert(id) || !node.dtype.is_float() => {}
            Op::Matmul { .. } => found = found.max((node.shape == shape).then_some(id)),
            Op::Reshape | Op::Rule(_) | Op::Detach => pending.push(node.inputs[0]),
            ref op if op.is_elementwise() => pending.extend(node.inputs),
            _ => {}
        }
    }
    found
}
