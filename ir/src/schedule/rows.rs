//! Pads what a loop reads and writes, so that no turn has to copy it to align it.

use std::collections::BTreeSet;

use crate::analysis::behind_views;
use crate::graph::{Graph, Loop, Node, NodeId, Op};
use crate::plan::ALIGNMENT;
use crate::record::rebuild;
use crate::{DType, Expr, Tensor};

pub(super) fn aligned(bytes: Expr) -> Expr {
    bytes.div_ceil(ALIGNMENT) * ALIGNMENT
}

/// The graph with loops whose sequences and results are aligned rows, and whose weights have such rows.
pub(super) fn with_aligned_rows(graph: &Graph, alignment: Option<i64>) -> Graph {
    let replace = |id: NodeId, moved: &[Tensor]| {
        let node = &graph.nodes[id];
        let Op::Loop(own) = &node.op else { return None };
        let pitch = |count: Expr, dtype: DType| match own.length {
            Expr::ONE => count,
            _ => aligned(count * dtype.size() as i64) / dtype.size() as i64,
        };
        let mut operands = Vec::from_iter(node.inputs.iter().map(|&input| moved[input]));
        for sequence in &mut operands[own.carries..][..own.sequences] {
            let count = Expr::product(&sequence.sizes().ok()?[1..]);
            *sequence = sequence.reshaped(&[own.length, count]);
            let spare = pitch(count, sequence.dtype()) - count;
            if spare != Expr::ZERO {
                *sequence = sequence.pad(1, 0, spare, 0);
            }
        }
        let mut own = Loop::clone(own);
        if let Some(alignment) = alignment.filter(|_| own.length != Expr::ONE) {
            own.body = with_aligned_weights(&own, &mut operands, alignment);
        }
        let (own, results) = own.emit(&operands, pitch).ok()?;
        let results = results.into_iter().zip(&graph.nodes[graph.results(id)]);
        Some([own].into_iter().chain(results.map(|(new, old)| new.reshaped(&old.shape))).collect())
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// Pads the rows of the `operands` that every turn multiplies by, and gives a body that takes them so.
fn with_aligned_weights(own: &Loop, operands: &mut [Tensor], alignment: i64) -> Graph {
    let products = own.body.nodes.iter().filter(|node| matches!(node.op, Op::Matmul { .. }));
    let factors = products.flat_map(|node| &node.inputs).map(|&id| behind_views(&own.body, id));
    let factors = BTreeSet::from_iter(factors);
    let (mut body, mut moved) = (Graph::default(), Vec::new());
    for (id, node) in own.body.nodes.iter().enumerate() {
        let inputs = node.inputs.iter().map(|&input| moved[input]).collect();
        let mut node = Node { inputs, ..node.clone() };
        let unit = alignment / node.dtype.size() as i64;
        if let (&Op::Input(number), &[.., _, width]) = (&node.op, &node.shape[..])
            && number >= own.carries + own.sequences
            && factors.contains(&id)
            && width.at_bounds() > unit
            && !width.is_multiple_of(unit)
        {
            let (axis, pitch) = (node.shape.len() - 1, width.div_ceil(unit) * unit);
            operands[number] = operands[number].reshaped(&node.shape).pad(-1, 0, pitch - width, 0);
            let shape = [&node.shape[..axis], &[pitch]].concat();
            let inputs = vec![body.push(Node { shape, ..node.clone() })];
            node = Node { op: Op::Slice { axis, start: Expr::ZERO }, inputs, ..node };
        }
        moved.push(body.push(node));
    }
    own.body.with_nodes(body.nodes, |id| moved[id])
}
