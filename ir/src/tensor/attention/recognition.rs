//! Finds attention that is written out: a product with the values, of a softmax, of a function of the
//! queries' products with the keys. It is done as the model is recorded, and so before autodiff.

use rustc_hash::FxHashSet;

use super::Attending;
use super::scoring::Scoring;
use super::weights::{behind_casts, products_behind, weights};
use crate::graph::{Modifier, NodeId, Op};
use crate::record::{Outcome, note_stored_scores, recorded, tensor_at};
use crate::{Expr, Tensor};

/// No kernel holds wider heads, so products over more are taken to be something else.
const WIDEST: i64 = 256;
/// With one set of keys for this many times as many queries, it is a layer with a softmax in it. A
/// kernel would add up each key's gradient in a single block.
const MOST_QUERIES_PER_KEY: i64 = 8;

/// The result of `matmul`, or the same from fused attention.
pub(in crate::tensor) fn as_attention(written: Tensor) -> Outcome {
    let blend = recorded(behind_casts(written.id()?, &mut Vec::new()));
    let Op::Matmul { tf32, .. } = blend.op else { return Ok(written) };
    let declined = |why: &str| {
        let products = blend.inputs.iter().filter_map(|&operand| products_behind(operand));
        products.for_each(|own| note_stored_scores(&own, why));
        Ok(written)
    };
    let Some(weights) = weights(blend.inputs[0]) else {
        return declined(
            "its weights are not a softmax along the last axis, with or without dropout. \
             `attention_with` has sinks, and gives zeros where no key is seen",
        );
    };
    let (left, shape) = (recorded(blend.inputs[0]).shape, recorded(weights.scores).shape);
    let products = products(weights.scores, &left).filter(|_| shape.last() == Some(&left[2]));
    let Some(products) = products else {
        return declined("they are rearranged between its two products");
    };
    let factors = recorded(products).inputs;
    let [q, k, v] = [factors[0], factors[1], blend.inputs[1]].map(tensor_at);
    let (widths, [groups, queries, keys]) =
        ([q.sizes()?[2], blend.shape[2]], [0, 1, 2].map(|at| left[at]));
    if !widths.iter().all(|own| own.as_const().is_some_and(|n| (1..=WIDEST).contains(&n))) {
        return declined(&format!("its heads' widths are not constants of at most {WIDEST}"));
    }
    if groups == Expr::ONE && queries.at_bounds() / MOST_QUERIES_PER_KEY > keys.at_bounds() {
        return declined("its one head has so few keys that plain products are faster");
    }
    let mut scoring = match Scoring::of(products, weights.scores) {
        Ok(scoring) => scoring,
        Err(why) => return declined(why),
    };
    let hides = |condition| matches!(scoring.hiding[..], [Some(own)] if is_same(own, condition));
    if !weights.zeroed.is_none_or(hides) {
        return declined("its weights are zeroed by another mask than its scores' only one");
    }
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
    attention.op.is_strict = weights.zeroed.is_none();
    attention.op.tf32 &= tf32;
    let factor = weights.factor.map(|own| tensor_at(own).reshaped(&[batch, heads, queries, keys]));
    attention.operands.modifiers.extend(factor.map(|factor| (Modifier::Factor, factor)));
    attention.in_place_of(written, scoring)
}

/// Whether the nodes are the same views of one node.
fn is_same(first: NodeId, second: NodeId) -> bool {
    let [a, b] = [first, second].map(recorded);
    let is_alike = a.op.is_simple_view() && a.op == b.op && a.shape == b.shape;
    first == second || is_alike && is_same(a.inputs[0], b.inputs[0])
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
