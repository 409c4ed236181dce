//! `(a × b) × c` is `a × (b × c)`, and one may be far less work.
//!
//! Only the rounding differs. A bf16 product's own rounding moves with it, but an f16 one's, which
//! may overflow, and a cast that a model wrote both end a chain.

use egg::Id;
use rustc_hash::FxHashMap;

use super::egraph::Rewriter;
use crate::analysis::{behind_views, follow, probe};
use crate::graph::{Graph, NodeId, Op};
use crate::{DType, Expr};

const TRANSPOSE: [usize; 3] = [0, 2, 1];

/// Whether the node is a product of a product.
pub(super) fn is_nested(graph: &Graph, id: NodeId) -> bool {
    matches!(graph.nodes[id].op, Op::Matmul { .. })
        && (0..2).any(|side| inner_product(graph, id, side).is_some())
}

/// The product of the same kind that is one of a product's operands, and whether it is transposed.
fn inner_product(graph: &Graph, id: NodeId, side: usize) -> Option<(NodeId, bool)> {
    let operand = graph.nodes[id].inputs[side];
    let (dtype, shape) = (graph.nodes[operand].dtype, &graph.nodes[operand].shape);
    let rounded = behind_views(graph, operand);
    let is_rounded = dtype == DType::BF16 && graph.nodes[rounded].op == Op::Cast;
    let exact = if is_rounded { graph.nodes[rounded].inputs[0] } else { rounded };
    let inner = &graph.nodes[behind_views(graph, exact)];
    if inner.op != graph.nodes[id].op || graph.nodes[inner.inputs[0]].dtype != dtype {
        return None;
    }
    let (base, flat) = follow(graph, exact, follow(graph, operand, probe(shape, false)).1);
    let at = probe(shape, false).unflatten(shape);
    let is_seen = |order: [usize; 3]| {
        inner.shape == order.map(|axis| shape[axis])
            && flat == Expr::flatten(&order.map(|axis| at[axis]), &inner.shape)
    };
    [[0, 1, 2], TRANSPOSE].into_iter().position(is_seen).map(|order| (base, order == 1))
}

/// Adds the other bracketing of each of `products` with each form of its operands, while there are
/// fewer than `limit` nodes. Says whether any was new.
pub(super) fn reassociate(rewriter: &mut Rewriter, products: &[NodeId], limit: usize) -> bool {
    let leaders = rewriter.leaders();
    let mut forms: FxHashMap<NodeId, Vec<NodeId>> = FxHashMap::default();
    products.iter().for_each(|&id| forms.entry(leaders[id]).or_default().push(id));
    let mut has_grown = false;
    for (id, side) in products.iter().flat_map(|&id| [(id, 0), (id, 1)]) {
        let Some((inner, is_transposed)) = inner_product(&rewriter.graph, id, side) else {
            continue;
        };
        for &form in forms.get(&leaders[inner]).into_iter().flatten() {
            if rewriter.graph.nodes.len() < limit {
                let other = rebracketed(rewriter, id, side, form, is_transposed);
                has_grown |= rewriter.equate(id.into(), other);
            }
        }
    }
    has_grown
}

fn rebracketed(
    rewriter: &mut Rewriter,
    id: NodeId,
    side: usize,
    inner: NodeId,
    is_transposed: bool,
) -> Id {
    rewriter.site = rewriter.graph.nodes[id].site;
    let (outer, inner) = (rewriter.form(id.into()), rewriter.form(inner.into()));
    let [first, second] = match is_transposed {
        true => [1, 0].map(|side| rewriter.permuted(inner.inputs[side], &TRANSPOSE)),
        false => [inner.inputs[0], inner.inputs[1]],
    };
    let (dtype, other) = (rewriter.form(first).dtype, outer.inputs[1 - side]);
    let pair = if side == 0 {
        rewriter.product(&outer.op, second, other)
    } else {
        rewriter.product(&outer.op, other, first)
    };
    let pair = rewriter.add(Op::Cast, &[pair], dtype, &rewriter.form(pair).shape);
    if side == 0 {
        rewriter.product(&outer.op, first, pair)
    } else {
        rewriter.product(&outer.op, pair, second)
    }
}
