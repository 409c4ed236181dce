//! Whether a matvec can repeat a reduction in its prologue, as it does its vector's norm.

use rustc_hash::FxHashSet;

use super::form::{Fused, GroupId, Kind, matvec_operands};
use crate::analysis::{bases, follow, lines_of};
use crate::graph::{NodeId, Op};
use crate::target::{Problem, Target};
use crate::{Expr, Var};

const MOST_STEPS: usize = 512;

/// Whether each of the reader's vectors would want just one element of the reduction, and nothing
/// else any, were nothing more stored.
pub(super) fn can_repeat(
    fused: &Fused,
    reader: GroupId,
    reduction: NodeId,
    target: &dyn Target,
) -> bool {
    let (graph, group) = (&fused.laid.graph, &fused.groups[reader]);
    let Kind::Matvec(product) = group.space.kind else { return false };
    let lines = lines_of(graph, reduction);
    let problem = Problem::Matvec { product, matrices: 1, reduces: true };
    if lines.is_across() || lines.length != product.k || target.best(&problem).is_none() {
        return false;
    }
    // Without a position, an element could be any.
    let mut pending: Vec<(NodeId, Option<Expr>)> = Vec::new();
    let read = |pending: &mut Vec<_>, input: NodeId, flat: Option<Expr>| match flat
        .map(|flat| follow(graph, input, flat))
    {
        Some((base, flat)) => pending.push((base, Some(flat))),
        None => pending.extend(bases(graph, input).into_iter().map(|base| (base, None))),
    };
    for node in group.members.iter().map(|&id| fused.node(id)) {
        for (number, &input) in node.inputs.iter().enumerate() {
            let is_vector = node.op == Op::Matvec && number == 0;
            read(&mut pending, input, is_vector.then(|| matvec_operands(product)[0]));
        }
    }
    // With one vector, all threads have the prologue's results.
    let is_known_to_all = product.m == Expr::ONE && lines.count() == Expr::ONE;
    let mut seen = FxHashSet::default();
    while let Some((id, flat)) = pending.pop().filter(|_| !is_known_to_all) {
        if seen.len() > MOST_STEPS || (id == reduction && flat.is_none_or(|e| e.uses(Var::Col))) {
            return false;
        }
        if id <= reduction
            || fused.is_stored(id)
            || fused.homes[id] == Some(reader)
            || !seen.insert((id, flat))
        {
            continue;
        }
        let node = fused.node(id);
        let wanted = match &node.op {
            Op::Reduce { .. } => {
                let length = lines_of(graph, id).length;
                flat.map(|line| line * length + Expr::var(Var::Col, length))
            }
            op if op.is_elementwise() || *op == Op::Copy => flat,
            _ => None,
        };
        node.inputs.iter().for_each(|&input| read(&mut pending, input, wanted));
    }
    true
}
