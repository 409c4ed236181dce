//! A cycle of pointwise operations as a prefix scan.

use super::division::Division;
use super::lift::Lifter;
use super::linear;
use super::parts::{Known, Parts};
use crate::graph::{NodeId, Op, PrefixScan, Region};
use crate::record::{Outcome, emit, set_site};
use crate::{DType, Expr, Tensor};

/// Lifts the nodes of the cycle that others read, and gives its last carries.
pub(super) fn scan(lifter: &mut Lifter, cycle: &[NodeId]) -> Outcome<Vec<Tensor>> {
    let parts @ Parts { body, length, .. } = lifter.parts;
    let (carries, computed) = cycle.split_at(cycle.partition_point(|&id| id < parts.carries));
    let mut given = Vec::from_iter(computed.iter().flat_map(|&id| &body.nodes[id].inputs).copied());
    given.retain(|id| !cycle.contains(id));
    given.sort_unstable();
    given.dedup();
    let (constants, operands): (Vec<NodeId>, Vec<NodeId>) =
        given.into_iter().partition(|&id| matches!(body.nodes[id].op, Op::Const(_)));
    let (read, arguments) = (Division::read_from(parts, cycle), [carries, &operands].concat());

    let dtypes = Vec::from_iter(arguments.iter().map(|&id| body.nodes[id].dtype));
    let step = Region::record(&dtypes, |values| {
        let mut known = Known::from_iter(arguments.iter().copied().zip(values.iter().copied()));
        for &id in constants.iter().chain(computed) {
            let node = &body.nodes[id];
            let inputs = Vec::from_iter(node.inputs.iter().map(|input| known[input]));
            let is_view = node.op == Op::Reshape;
            known.insert(
                id,
                if is_view { inputs[0] } else { emit(node.op.clone(), &inputs, node.dtype, &[]) },
            );
        }
        let next = carries.iter().map(|&carry| &body.outputs[carry]);
        Ok(next.chain(&read).map(|id| known[id]).collect())
    })?;

    let shape = |turns: Expr| [&[turns], &body.nodes[carries[0]].shape[..]].concat();
    let mut first =
        Vec::from_iter(carries.iter().map(|&id| parts.operands[id].reshaped(&shape(Expr::ONE))));
    let mut sequences =
        Vec::from_iter(operands.iter().map(|&id| lifter.get(id).reshaped(&shape(*length))));
    if sequences.is_empty() {
        // It only says how long the scan is.
        sequences.push(Tensor::splat(0.0, DType::F32, &shape(*length)));
    }
    let (reverse, count) = (parts.reverse, carries.len());
    let mut scan = PrefixScan { axis: 0, reverse, carries: count, step, join: None, parts: 1 };
    if let Some(joinable) = linear::joinable(&scan, &dtypes)? {
        scan = joinable;
        let added = scan.join.iter().flat_map(|join| &join.identity[carries.len()..]);
        first.extend(added.map(|&own| emit(Op::Const(own), &[], DType::F32, &shape(Expr::ONE))));
    }
    set_site(body.nodes[cycle[cycle.len() - 1]].site);
    let count = scan.carries;
    let results = scan.emit(&first, &sequences)?;
    for (&id, result) in read.iter().zip(&results[count..]) {
        lifter.stacked.insert(id, result.reshaped(&lifter.shape(id)));
    }
    Ok(carries
        .iter()
        .zip(results)
        .map(|(&id, last)| last.reshaped(&body.nodes[id].shape))
        .collect())
}
