//! Takes out of loops whatever need not wait for the turn before.
//!
//! Each turn of a loop costs launches, and its products are too small to fill a device. So what does
//! not depend on a carry is done for all turns at once before the loop, and what no carry depends on
//! after it. A weight's gradient is then one product. Carries that only pointwise operations connect
//! become a prefix scan, and a loop that has no others is gone.

mod division;
mod lift;
mod linear;
mod parts;
mod pointwise;
mod rotate;
mod split;
mod trim;

use std::borrow::Cow;
use std::mem::take;

use parts::Parts;
pub(crate) use trim::trimmed;

use crate::Tensor;
use crate::graph::{Graph, Module, NodeId, Op};
use crate::record::{rebuild, with};
use crate::rewrite::rewrite_graph;
use crate::target::Target;
use crate::verify::{verified, verify};

pub fn hoist<'m>(module: &'m Module, target: &dyn Target) -> Cow<'m, Module> {
    if !module.entries.iter().chain(&module.inits).any(has_loops) {
        return Cow::Borrowed(module);
    }
    let one = |graph: &Graph| match has_loops(graph) {
        true => verified("hoist", rewrite_graph(&hoisted(graph), target), Graph::verify),
        false => graph.clone(),
    };
    let [inits, entries] =
        [&module.inits, &module.entries].map(|graphs| graphs.iter().map(one).collect());
    Cow::Owned(Module { schema: module.schema.clone(), inits, entries })
}

fn has_loops(graph: &Graph) -> bool {
    let mut nodes = graph.with_bodies().into_iter().flat_map(|own| &own.nodes);
    nodes.any(|node| matches!(node.op, Op::Loop(_)))
}

/// Inner loops go first, since what leaves them may then leave the outer ones too.
fn hoisted(graph: &Graph) -> Graph {
    if !has_loops(graph) {
        return graph.clone();
    }
    let mut graph = trimmed(graph);
    graph.nodes.iter_mut().for_each(|node| node.op = node.op.map_body(hoisted));
    let replace = |id: NodeId, moved: &[Tensor]| {
        let node = &graph.nodes[id];
        let Op::Loop(own) = &node.op else { return None };
        let operands = Vec::from_iter(node.inputs.iter().map(|&input| moved[input]));
        let ran = split::run(Parts::of(own, &operands)).ok();
        // A step may pass a limit on tensors that the loop as it was written keeps. That loop then stays.
        let mistakes = with(|recorder| take(&mut recorder.diagnostics));
        let ran = ran.filter(|_| mistakes.is_empty());
        let verdict =
            || ran.as_ref().map(drop).ok_or_else(|| format!("%{id} failed: {mistakes:?}"));
        verify("hoist", verdict, &graph);
        let ran = ran?;
        let results = ran.results.iter().zip(&graph.nodes[graph.results(id)]);
        let results = results.map(|(new, old)| new.reshaped(&old.shape));
        Some(ran.node.or(ran.results.first().copied()).into_iter().chain(results).collect())
    };
    trimmed(&rebuild(&graph, replace, |_| Vec::new()))
}
