//! Takes addresses apart into strides.

use super::positions::follow;
use crate::graph::{Graph, NodeId};
use crate::{Expr, Var};

/// The position of a typical element. With `batched`, the first axis is [`Var::Batch`].
pub(crate) fn probe(shape: &[Expr], batched: bool) -> Expr {
    let var = |axis| if batched && axis == 0 { Var::Batch } else { Var::Probe(axis as u32) };
    let at: Vec<Expr> =
        shape.iter().enumerate().map(|(i, &size)| Expr::var(var(i), size)).collect();
    Expr::flatten(&at, shape)
}

/// The offset and the strides in the address of [`probe`]'s element, if it has that form. An axis of
/// size one has stride zero.
pub(crate) fn strides_of(
    address: Expr,
    shape: &[Expr],
    batched: bool,
) -> Option<(Expr, Vec<Expr>)> {
    let with_one_at = |axis: Option<usize>| {
        address.substitute(&|var| match var {
            Var::Probe(own) => Some(i64::from(Some(own as usize) == axis).into()),
            _ => None,
        })
    };
    let offset = with_one_at(None);
    let (mut rebuilt, mut strides) = (offset, Vec::new());
    for (axis, &size) in shape.iter().enumerate().skip(batched.into()) {
        let stride = with_one_at(Some(axis)) - offset;
        rebuilt = rebuilt + stride * Expr::var(Var::Probe(axis as u32), size);
        strides.push(stride);
    }
    (rebuilt == address && strides.iter().all(|s| !s.has_vars())).then_some((offset, strides))
}

/// Whether a batch of matrices is a view of one node, were that dense, with one stride of one.
pub(crate) fn is_strided(graph: &Graph, id: NodeId) -> bool {
    let shape = &graph.nodes[id].shape;
    strides_of(follow(graph, id, probe(shape, true)).1.recombine(), shape, true)
        .is_some_and(|(_, strides)| strides.contains(&Expr::ONE))
}
