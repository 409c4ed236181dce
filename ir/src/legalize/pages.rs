//! Has attention read a cache's pages where they lie, in place of gathering them.

use crate::analysis::{follow, probe};
use crate::graph::{AttentionOperands, Modifier, NodeId, Op};
use crate::record::{Outcome, recorded, tensor_at, with};
use crate::tensor::attention::Attending;
use crate::{Dim, Expr, Tensor};

/// A kernel is given a page's number as an f32.
const MOST_PAGES: i64 = 1 << 24;

pub(super) fn read_in_place(operands: &mut AttentionOperands<Tensor>) -> Outcome<()> {
    let (Some((k, table)), Some((v, same))) = (gathered(operands.k)?, gathered(operands.v)?) else {
        return Ok(());
    };
    let (pool, queries) = (k.sizes()?, operands.q.sizes()?);
    if table != same || pool[..3] != v.sizes()?[..3] {
        return Ok(());
    }
    let shape = [queries[0], Expr::ONE, Expr::ONE, operands.k.sizes()?[2] / pool[2]];
    let pages = tensor_at(table).reshaped(&shape).clamp(0, Dim::from(pool[0] - 1));
    let pages = pages.broadcast(&[queries[0], queries[1], Expr::ONE, shape[3]]);
    (operands.k, operands.v) = (k, v);
    operands.modifiers.push((Modifier::Page, pages));
    Ok(())
}

/// If `x` is whole pages that are gathered for each sequence: all the pages, and the table of them.
fn gathered(x: Tensor) -> Outcome<Option<(Tensor, NodeId)>> {
    let shape = x.sizes()?;
    let element = |x: Tensor| {
        x.id().map(|id| with(|recorder| follow(&recorder.graph, id, probe(&shape, false))))
    };
    let (base, flat) = element(x)?;
    let node = recorded(base);
    let sizes = || {
        let total = recorded(*node.inputs.first().filter(|_| node.op == Op::Gather)?).shape[1];
        let size = node.shape[2].exact_div(shape[1] * shape[3])?;
        let is_paged = size.as_const()? > 0 && (1..=MOST_PAGES).contains(&total.as_const()?);
        let count = shape[2].exact_div(size).filter(|_| is_paged)?;
        (node.shape[..2] == [Expr::ONE, shape[0] * count]).then_some([total, count, size])
    };
    let Some([total, count, size]) = sizes() else { return Ok(None) };
    let usual =
        Attending::in_sequences(tensor_at(base), [shape[0], count, shape[1], size, shape[3]]);
    let pool = tensor_at(node.inputs[0]).reshaped(&[total, shape[1], size, shape[3]]);
    Ok((element(usual)?.1 == flat).then_some((pool, node.inputs[1])))
}
