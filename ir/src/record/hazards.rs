//! Where a model can make a NaN from finite numbers.

use std::collections::BTreeSet;

use crate::graph::{Graph, Node, Op};
use crate::{BinaryOp, UnaryOp};

/// Each site that has such an operation, with the operation's name.
pub(super) fn hazards(entries: &[Graph]) -> Vec<(u32, String)> {
    let mut found = BTreeSet::new();
    for graph in entries.iter().flat_map(Graph::with_bodies) {
        let named = |node: &Node| Some((node.site.0, hazard(graph, node)?));
        found.extend(graph.nodes.iter().filter_map(named));
    }
    found.into_iter().map(|(site, name)| (site, name.to_owned())).collect()
}

fn hazard(graph: &Graph, node: &Node) -> Option<&'static str> {
    let constant = || {
        let mut operand = &graph.nodes[node.inputs[1]];
        while matches!(operand.op, Op::Broadcast | Op::Reshape | Op::Cast) {
            operand = &graph.nodes[operand.inputs[0]];
        }
        if let Op::Const(value) = operand.op { Some(value.as_f32()) } else { None }
    };
    match node.op {
        _ if !node.dtype.is_float() => None,
        Op::Unary(UnaryOp::Log | UnaryOp::Log1p) => Some("a logarithm"),
        Op::Unary(UnaryOp::Sqrt | UnaryOp::Rsqrt) => Some("a square root"),
        Op::Binary(BinaryOp::Div | BinaryOp::Rem) if constant().is_none_or(|by| by == 0.0) => {
            Some("a division")
        }
        Op::Binary(BinaryOp::Pow) if constant().is_none_or(|power| power.fract() != 0.0) => {
            Some("a power")
        }
        _ => None,
    }
}
