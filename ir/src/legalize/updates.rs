//! Writes to part of a tensor. One that changes a cache is made where the cache lies.

use rustc_hash::FxHashMap;

use crate::analysis::behind_views;
use crate::graph::{Graph, Node, NodeId, Op};
use crate::plan::Cliff;
use crate::record::{Outcome, copied, emit};
use crate::{Expr, Tensor};

pub(super) fn legalize(
    graph: &Graph,
    id: NodeId,
    inputs: &[Tensor],
    uses: &[usize],
    cliffs: &mut Vec<Cliff>,
) -> Outcome {
    let node = &graph.nodes[id];
    let (&Op::Update { axis }, &[whole, _, start]) = (&node.op, &node.inputs[..]) else {
        unreachable!("%{id} is an update")
    };
    let Op::Read(state) = graph.nodes[whole].op else {
        return inputs[0].updated(axis, inputs[2], inputs[1]);
    };
    let is_only = |&(own, value): &(usize, NodeId)| (own == state) == (value == id);
    let is_replaced = graph.writes.contains(&(state, id)) && graph.writes.iter().all(is_only);
    if is_replaced && (uses[whole] == 1 || is_only_looked_up(graph, whole, id)) {
        let (values, start) = match is_simple(graph, start) {
            // With a start of its own, the kernel that stores the slices waits for no other.
            true => (inputs[1], copied(graph, start, &mut FxHashMap::default())),
            false => (after(inputs[1], inputs[2])?, inputs[2]),
        };
        return Ok(emit(node.op.clone(), &[inputs[0], values, start], node.dtype, &node.shape));
    }
    let name = match graph.nodes[start].shape[..] {
        [] => "write_at",
        _ if axis == node.shape.len() => "scatter",
        _ => "write_paged",
    };
    let message = format!(
        "`{name}` copies the whole state. It writes in place if the old value is only indexed"
    );
    cliffs.extend(is_replaced.then_some(Cliff { site: node.site.0, message }));
    inputs[0].updated(axis, inputs[2], inputs[1])
}

/// Whether all else that reads the old value gathers from it, before the update. Fusion then stores
/// what it took.
fn is_only_looked_up(graph: &Graph, old: NodeId, update: NodeId) -> bool {
    let shows_old = |id: NodeId| behind_views(graph, id) == old;
    let is_allowed = |(id, node): (NodeId, &Node)| {
        let tables = usize::from(node.op.is_simple_view() || id == update)
            + usize::from(node.op == Op::Gather && id < update);
        !node.inputs[tables..].iter().copied().any(shows_old)
    };
    !graph.roots().any(shows_old) && graph.nodes.iter().enumerate().all(is_allowed)
}

/// The same values, each computed from its own start. Fusion sees what a node is computed from and not
/// what its address is, so this is what puts the start at hand in the kernel that stores them.
fn after(values: Tensor, start: Tensor) -> Outcome {
    let mut shape = start.sizes()?;
    shape.resize(values.rank(), Expr::ONE);
    Ok(start.eq(start).reshaped(&shape).where_cond(values, values))
}

/// Whether any kernel can work the value out for itself.
fn is_simple(graph: &Graph, id: NodeId) -> bool {
    const MOST_OPERANDS: usize = 96;
    let (mut pending, mut operands) = (vec![id], 0);
    while operands <= MOST_OPERANDS {
        let Some(node) = pending.pop().map(|step| &graph.nodes[step]) else { return true };
        if !(node.inputs.is_empty()
            || node.op.is_view()
            || node.op.is_elementwise()
            || node.op == Op::Gather)
        {
            break;
        }
        operands += node.inputs.len().saturating_sub(usize::from(node.op.is_simple_view()));
        pending.extend(&node.inputs);
    }
    false
}
