//! Attention stays whole where the target has a kernel for it, and is decomposed elsewhere.

use super::pages::read_in_place;
use super::tiles::Known;
use crate::analysis::attention_shape;
use crate::graph::{Attention, Graph, MASK_TILE, Modifier, NodeId, Op};
use crate::kernel::AttentionShape;
use crate::plan::Cliff;
use crate::record::Outcome;
use crate::target::{Problem, Target};
use crate::tensor::attention::Attending;
use crate::{Expr, Tensor};

/// For fewer queries, evaluating the mask at every key costs less than summing it up first.
const FEWEST_QUERIES_FOR_TILES: i64 = 16;

pub(super) fn legalize(
    graph: &Graph,
    id: NodeId,
    inputs: &[Tensor],
    uses: &[usize],
    target: &dyn Target,
    tiles: &mut Known,
    cliffs: &mut Vec<Cliff>,
) -> Outcome<Option<Vec<Tensor>>> {
    let node = &graph.nodes[id];
    let (Op::Attention(op) | Op::AttentionGrad(op)) = &node.op else { return Ok(None) };
    let mut attention = Attending::of(op, inputs);
    let is_empty = node.inputs.iter().any(|&input| graph.nodes[input].count().upper_bound() == 0);
    let gives_keys = attention.operands.forward.is_none() || uses[id + 2] + uses[id + 3] > 0;
    let shape = attention_shape(graph, id).filter(|_| !is_empty);
    let shape = shape.map(|shape| AttentionShape { gives_keys, ..shape });
    let Some((shape, best)) =
        shape.and_then(|shape| Some((shape, target.best(&Problem::Attention(shape))?)))
    else {
        cliffs.extend(cliff(graph, id, op, target));
        return attention.decomposed().map(Some);
    };
    let mask =
        op.operands(&node.inputs).get(Modifier::Mask).zip(attention.operands.get(Modifier::Mask));
    let has_tiles = shape.queries.at_bounds() >= FEWEST_QUERIES_FOR_TILES
        && shape.queries.at_bounds().max(shape.keys.at_bounds()) > MASK_TILE;
    if let Some((old, mask)) = mask.filter(|_| has_tiles) {
        attention.operands.modifiers.push((Modifier::Tiles, tiles.of(old, mask)?));
    }
    if !shape.is_gradient {
        read_in_place(&mut attention.operands)?;
    }
    attention.op.gives_scores = op.gives_scores && uses[id + 4] > 0;
    attention.op.gives_keys = gives_keys;
    let partials = best.parts.at_bounds();
    let mut results = attention.record(partials)?;
    if shape.is_gradient && partials > 1 {
        for gradient in &mut results[1..3] {
            *gradient = gradient.unflatten(1, (shape.kv_heads, partials)).sum(2);
        }
    }
    // Nothing reads a result that was left out.
    results.resize(graph.results(id).len(), results[0]);
    Ok(Some(results))
}

/// Says why the scores are stored, unless there are too few of them to matter.
fn cliff(graph: &Graph, id: NodeId, op: &Attention, target: &dyn Target) -> Option<Cliff> {
    let node = &graph.nodes[id];
    let operands = op.operands(&node.inputs);
    let [q, k, v] = [operands.q, operands.k, operands.v].map(|id| &graph.nodes[id]);
    let scores = Expr::product(&q.shape[..3]) * k.shape[2];
    let cause = match operands.forward.and(operands.limit) {
        Some(_) if op.causal => "a gradient through a cache".to_owned(),
        _ => format!("{} keys of width {} and values of width {}", q.dtype, q.shape[3], v.shape[3]),
    };
    let message =
        format!("attention stores all its scores, since this device has no kernel for {cause}");
    (4 * scores.at_bounds() > target.device().launch_bytes())
        .then_some(Cliff { site: node.site.0, message })
}
