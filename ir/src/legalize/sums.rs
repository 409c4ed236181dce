//! Sums of products as one product: an adapter beside its base, or the gradients that meet at the
//! input of sibling layers.
//!
//! The sum stays in the accumulators, so a bf16 product's own rounding happens once, after it. No
//! cast that a model wrote is lost: it never sees such a product before that rounding.

use rustc_hash::FxHashMap;

use crate::analysis::{behind_views, can_unpack_operand, is_streamed, product};
use crate::graph::{Graph, NodeId, Op};
use crate::kernel::Product;
use crate::record::{emit, replacing};
use crate::target::{Problem, Target};
use crate::{BinaryOp, DType, Expr, Tensor};

/// Every operand must live until the last is ready.
const MOST_PRODUCTS: usize = 6;

/// A value as some products and a rest.
#[derive(Clone)]
struct Sum {
    /// With the products' k added up.
    whole: Product,
    operands: Vec<Tensor>,
    rest: Option<Tensor>,
}

pub(super) fn sum_products(graph: &Graph, target: &dyn Target) -> Graph {
    let uses = graph.uses();
    // Those of the values that have one use.
    let mut sums: FxHashMap<NodeId, Sum> = FxHashMap::default();
    replacing(graph, |id, inputs| {
        let node = &graph.nodes[id];
        let add = |a, b| emit(Op::Binary(BinaryOp::Add), &[a, b], node.dtype, &node.shape);
        let mut own = |number: usize| sums.remove(&node.inputs[number]);
        let mut joined = None;
        let sum = match node.op {
            Op::Matmul { .. } if is_addend(graph, id, target) => {
                Some(Sum { whole: product(graph, id), operands: inputs.to_vec(), rest: None })
            }
            Op::Reshape => own(0).map(|sum| {
                let rest = sum.rest.map(|rest| rest.reshaped(&node.shape));
                Sum { rest, ..sum }
            }),
            Op::Cast => own(0).filter(|sum| is_own_rounding(sum, node.dtype)),
            Op::Binary(BinaryOp::Add) => match (own(0), own(1)) {
                (Some(a), Some(b)) => join(a, b, &add, target).inspect(|sum| {
                    let Product { m, n, tf32, .. } = sum.whole;
                    let op = Op::Matmul { tf32, splits: 1 };
                    let all = emit(op, &sum.operands, DType::F32, &[Expr::ONE, m, n]);
                    let all = all.to_dtype(node.dtype).reshaped(&node.shape);
                    joined = Some(sum.rest.map_or(all, |rest| add(rest, all)));
                }),
                (Some(sum), None) => Some(with_rest(sum, inputs[1], &add)),
                (None, Some(sum)) => Some(with_rest(sum, inputs[0], &add)),
                (None, None) => None,
            },
            _ => None,
        };
        sums.extend(sum.filter(|_| uses[id] == 1).map(|sum| (id, sum)));
        Ok(joined)
    })
}

/// Whether the product is one for the matmul skeleton, and needs none of its other mechanisms.
fn is_addend(graph: &Graph, id: NodeId, target: &dyn Target) -> bool {
    let Product { batch, m, n, k, .. } = product(graph, id);
    let left = graph.nodes[id].inputs[0];
    let base = &graph.nodes[behind_views(graph, left)];
    let repeats_elements = graph.nodes[left].count().at_bounds() > base.count().at_bounds();
    batch == Expr::ONE
        && m * n != Expr::ZERO
        && k.range().0 > 1
        && !repeats_elements
        && !is_streamed(graph, id, target)
        && !can_unpack_operand(graph, id)
}

/// Whether the cast is between the types that a lone product is taken and returned in, and could
/// not have overflowed.
fn is_own_rounding(sum: &Sum, dtype: DType) -> bool {
    let is_lone = sum.rest.is_none() && sum.operands.len() == 2;
    is_lone && sum.whole.dtype == DType::BF16 && matches!(dtype, DType::BF16 | DType::F32)
}

fn with_rest(sum: Sum, more: Tensor, add: &dyn Fn(Tensor, Tensor) -> Tensor) -> Sum {
    Sum { rest: Some(sum.rest.map_or(more, |rest| add(rest, more))), ..sum }
}

fn join(
    mut a: Sum,
    b: Sum,
    add: &dyn Fn(Tensor, Tensor) -> Tensor,
    target: &dyn Target,
) -> Option<Sum> {
    let is_alike = Product { k: b.whole.k, ..a.whole } == b.whole;
    a.whole.k = a.whole.k + b.whole.k;
    a.operands.extend(b.operands);
    (is_alike
        && a.operands.len() <= 2 * MOST_PRODUCTS
        && target.best(&Problem::SumOfProducts(a.whole)).is_some())
    .then(|| b.rest.into_iter().fold(a, |sum, rest| with_rest(sum, rest, add)))
}
