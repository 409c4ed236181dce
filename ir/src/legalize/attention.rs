//! Attention stays whole where the target has a kernel for it, and is decomposed elsewhere.

use crate::analysis::attention_shape;
use crate::graph::{Attention, Graph, NodeId, Op};
use crate::plan::Cliff;
use crate::record::{Outcome, emit_results};
use crate::target::{Problem, Target};
use crate::tensor::attention::Attending;
use crate::{DType, Expr, Tensor};

pub(super) fn legalize(
    graph: &Graph,
    id: NodeId,
    inputs: &[Tensor],
    target: &dyn Target,
    cliffs: &mut Vec<Cliff>,
) -> Outcome<Option<Vec<Tensor>>> {
    let node = &graph.nodes[id];
    let (Op::Attention(op) | Op::AttentionGrad(op)) = &node.op else { return Ok(None) };
    let is_empty = node.inputs.iter().any(|&input| graph.nodes[input].count() == Expr::ZERO);
    let shape = attention_shape(graph, id).filter(|_| !is_empty);
    let Some((shape, best)) =
        shape.and_then(|shape| Some((shape, target.best(&Problem::Attention(shape))?)))
    else {
        cliffs.extend(cliff(graph, id, op, target));
        return Attending::of(op, inputs).decomposed().map(Some);
    };
    if !shape.is_gradient || best.parts == Expr::ONE {
        return Ok(None);
    }
    // The kernel leaves partial sums of the keys' and values' gradients, as further heads.
    let partials = [shape.batch, best.parts * shape.kv_heads, shape.keys, shape.width.into()];
    let layouts = [graph.nodes[id + 1].shape.clone(), partials.into(), partials.into()]
        .map(|own| (shape.dtype, own));
    let (_, mut gradients) = emit_results(node.op.clone(), inputs, &layouts)?;
    for gradient in &mut gradients[1..] {
        *gradient = gradient.unflatten(1, (shape.kv_heads, best.parts)).sum(2);
    }
    Ok(Some(gradients))
}

/// Says why the scores are stored, unless there are too few of them to matter.
fn cliff(graph: &Graph, id: NodeId, op: &Attention, target: &dyn Target) -> Option<Cliff> {
    let node = &graph.nodes[id];
    let operands = op.operands(&node.inputs);
    let [q, k, v] = [operands.q, operands.k, operands.v].map(|id| &graph.nodes[id]);
    let scores = Expr::product(&q.shape[..3]) * k.shape[2];
    let cause = match q.dtype {
        _ if op.score.is_some() => "a bias".to_owned(),
        _ if op.mask.is_some() => "a mask that differs from query to query".to_owned(),
        _ if q.shape[3] != v.shape[3] => "values of another width than the keys".to_owned(),
        DType::F32 => "f32 operands; `precision = bf16` would fuse it".to_owned(),
        _ if operands.forward.is_some() && operands.limit.is_some() => {
            "a gradient through a cache".to_owned()
        }
        _ => format!("heads of width {}", q.shape[3]),
    };
    let message =
        format!("attention stores all its scores, since this device has no kernel for {cause}");
    (4 * scores.at_bounds() > target.device().launch_bytes())
        .then_some(Cliff { site: node.site.0, message })
}
