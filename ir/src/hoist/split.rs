//! Records a loop as the work before it, what is left of it, and the work after it.

use super::division::Division;
use super::lift::Lifter;
use super::parts::{Parts, Ran};
use super::{pointwise, rotate};
use crate::graph::NodeId;
use crate::record::Outcome;
use crate::{Expr, Tensor};

pub(super) fn run(parts: Parts) -> Outcome<Ran> {
    let Some(division) = Division::of(&parts) else { return rotate::run(parts) };
    let (body, mut lifter) = (&parts.body, Lifter::new(&parts));
    body.ids().filter(|&id| division.is_free[id]).try_for_each(|id| lifter.lift(id))?;

    let (mut node, mut last) = (None, parts.operands[..parts.carries].to_vec());
    if division.is_inside.contains(&true) {
        let carries = Vec::from_iter((0..parts.carries).filter(|&id| division.is_inside[id]));
        let mut operands = parts.own_operands();
        operands.carries = carries.iter().map(|&id| (Some(id), last[id])).collect();
        operands.sequences.extend(division.hoisted.iter().map(|&id| (Some(id), lifter.get(id))));
        let next = carries.iter().map(|&id| body.outputs[id]);
        let outputs = Vec::from_iter(next.chain(division.stacked.iter().copied()));
        let ran = rotate::run(parts.with(operands, |known, _| parts.replay(known, &outputs))?)?;
        let (carried, stacked) = ran.results.split_at(carries.len());
        carries.iter().zip(carried).for_each(|(&id, &value)| last[id] = value);
        lifter.stacked.extend(division.stacked.iter().copied().zip(stacked.iter().copied()));
        node = ran.node;
    }

    for nodes in &division.components {
        match nodes[..] {
            [id] if id >= parts.carries => lifter.lift(id)?,
            _ if division.is_inside[nodes[0]] => {
                nodes.iter().try_for_each(|&id| lifter.lift(id))?
            }
            [carry] => last[carry] = delayed(&mut lifter, carry),
            _ if let Some(sum) = lifter.sum(nodes)? => last[nodes[0]] = sum,
            _ => {
                let carried = pointwise::scan(&mut lifter, nodes)?;
                nodes.iter().zip(carried).for_each(|(&carry, value)| last[carry] = value);
            }
        }
    }
    let stacked = body.outputs[parts.carries..].iter().map(|&id| lifter.get(id));
    Ok(Ran { node, results: last.into_iter().chain(stacked).collect() })
}

/// Lifts a carry that no operation leads back to, and gives its last value.
fn delayed(lifter: &mut Lifter, carry: NodeId) -> Tensor {
    let Parts { ref body, length, reverse, ref operands, .. } = *lifter.parts;
    let (first, next) = (operands[carry], body.outputs[carry]);
    if next == carry {
        lifter.stacked.insert(carry, first.broadcast(&lifter.shape(carry)));
        return first;
    }
    let (first, next) = (first.unsqueeze(0), lifter.get(next));
    let (all, start, end) = match reverse {
        true => (Tensor::cat([next, first], 0), Expr::ONE, Expr::ZERO),
        false => (Tensor::cat([first, next], 0), Expr::ZERO, length),
    };
    lifter.stacked.insert(carry, all.sliced(0, start, length));
    all.sliced(0, end, Expr::ONE).reshaped(&body.nodes[carry].shape)
}
