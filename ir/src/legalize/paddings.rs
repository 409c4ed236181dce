//! Zeros that a model pads a depthwise convolution's input with, as for a causal or an uneven padding,
//! become the window's own, and are not stored.

use crate::analysis::behind_views;
use crate::graph::{Graph, NodeId, Op, Window};
use crate::record::{emit_results, rebuild};
use crate::window::{Domain, WindowReduction};
use crate::{Expr, Literal, Tensor};

pub(super) fn absorb(graph: &Graph) -> Graph {
    if graph.ids().all(|id| Unpadded::of(graph, id).is_none()) {
        return graph.clone();
    }
    let replace = |id: NodeId, moved: &[Tensor]| {
        let Unpadded { window, operand, source, order } = Unpadded::of(graph, id)?;
        let mut inputs = Vec::from_iter(graph.nodes[id].inputs.iter().map(|&input| moved[input]));
        inputs[operand] = moved[source].permuted(&order);
        let result = &graph.nodes[id + 1];
        let layout = [(result.dtype, result.shape.clone())];
        let (_, results) = emit_results(Op::Window(window.into()), &inputs, &layout).ok()?;
        // Nothing but its result reads the operation itself.
        Some(vec![results[0]; 2])
    };
    rebuild(graph, replace, |_| Vec::new())
}

/// A window operation whose `operand` is `source` in this `order` of axes.
struct Unpadded {
    window: Window,
    operand: usize,
    source: NodeId,
    order: Vec<usize>,
}

impl Unpadded {
    fn of(graph: &Graph, id: NodeId) -> Option<Unpadded> {
        let Op::Window(window) = &graph.nodes[id].op else { return None };
        let over_inputs =
            (0..window.operands.len()).filter(|&at| window.operands[at] == Domain::Inputs);
        let [operand] = Vec::from_iter(over_inputs)[..] else { return None };
        if window.reduction != WindowReduction::Sum || window.result == Domain::Inputs {
            return None;
        }
        let given = graph.nodes[id].inputs[operand];
        let (mut source, order) = match &graph.nodes[given] {
            node if let Op::Permute(order) = &node.op => (node.inputs[0], order.clone()),
            node => (given, Vec::from_iter(0..node.shape.len())),
        };
        let (padded, mut window) = (source, Window::clone(window));
        while let Some((axis, before, inside)) = padding(graph, source) {
            let place = order.iter().position(|&own| own == axis)?.checked_sub(1);
            let Some(own) = place.and_then(|place| window.axes.get_mut(place)) else { break };
            (own.inputs, own.padding) = (graph.nodes[inside].shape[axis], own.padding + before);
            source = inside;
        }
        (source != padded).then_some(Unpadded { window, operand, source, order })
    }
}

/// If the node is another between zeros: the axis, how many zeros come first, and that other.
fn padding(graph: &Graph, id: NodeId) -> Option<(usize, i64, NodeId)> {
    let (Op::Concat { axis }, parts) = (&graph.nodes[id].op, &graph.nodes[id].inputs) else {
        return None;
    };
    let is_zero = |&part: &NodeId| {
        graph.nodes[behind_views(graph, part)].op == Op::Const(Literal::Float(0.0))
    };
    let inside = parts.iter().position(|part| !is_zero(part))?;
    let lengths = parts[..inside].iter().map(|&part| graph.nodes[part].shape[*axis]);
    let before = lengths.fold(Expr::ZERO, |sum, length| sum + length).as_const()?;
    parts[inside + 1..].iter().all(is_zero).then_some((*axis, before, parts[inside]))
}
