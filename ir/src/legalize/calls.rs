//! A call with a kernel becomes that kernel if the target offers it, or else its body.

use crate::graph::{CHUNK, ChunkShape, Chunked, Code, Graph, Node, NodeId, Op, OpaqueKernel};
use crate::plan::Cliff;
use crate::target::{Problem, Target};

/// Calls inside loops and checkpoints are left for when those bodies are scheduled.
pub fn resolve_calls(graph: &Graph, target: &dyn Target) -> Graph {
    let mut resolved = Graph::default();
    let moved = splice(&mut resolved, graph, None, target);
    let roots = Graph { checks: Vec::new(), ..graph.with_nodes(resolved.nodes, |id| moved[id]) };
    Graph { checks: resolved.checks, ..roots }.pruned()
}

/// Says where linear attention goes without a kernel that the target has for other widths.
pub fn missed_kernels(graph: &Graph, target: &dyn Target) -> Vec<Cliff> {
    let is_offered = |kernel: &OpaqueKernel| target.best(&Problem::Foreign(kernel)).is_some();
    let cliff = |node: &Node| {
        let Op::Call(call) = &node.op else { return None };
        let kernel = call.kernel.as_ref()?;
        let Code::Chunked(pass) = &kernel.code else { return None };
        let ChunkShape { dtype, width, value_width, .. } = pass.shape;
        let shape = ChunkShape { width: CHUNK, value_width: CHUNK, ..pass.shape };
        let code = Code::Chunked(Chunked { shape, ..pass.clone() });
        let message = format!(
            "`{}` runs as plain products, since this device has no kernel for {dtype} keys of width \
             {width} and values of width {value_width}",
            pass.name()
        );
        (!is_offered(kernel) && is_offered(&OpaqueKernel { code, ..kernel.clone() }))
            .then_some(Cliff { site: node.site.0, message })
    };
    graph.nodes.iter().filter_map(cliff).collect()
}

/// Appends `graph` to `into`, with `arguments` for its inputs, and gives where each node went.
fn splice(
    into: &mut Graph,
    graph: &Graph,
    arguments: Option<&[NodeId]>,
    target: &dyn Target,
) -> Vec<NodeId> {
    let mut moved: Vec<NodeId> = Vec::with_capacity(graph.nodes.len());
    let has_kernel = |node: &Node| matches!(&node.op, Op::Call(call) if call.kernel.is_some());
    while let Some(node) = graph.nodes.get(moved.len()) {
        let mut node = node.renumbered(|input| moved[input]);
        match (&node.op, arguments) {
            (&Op::Input(number), Some(arguments)) => moved.push(arguments[number]),
            (Op::Call(call), _) if let Some(kernel) = &call.kernel => {
                if target.best(&Problem::Foreign(kernel)).is_some() {
                    node.inputs.truncate(kernel.inputs.len());
                    moved.push(into.push(Node { op: Op::Foreign(kernel.clone().into()), ..node }));
                } else {
                    let inner = splice(into, &call.body, Some(&node.inputs), target);
                    // Nothing but its results reads the call itself.
                    moved.push(NodeId::MAX);
                    moved.extend(call.body.outputs.iter().map(|&output| inner[output]));
                }
            }
            _ => moved.push(into.push(node)),
        }
    }
    let checks = graph.checks.iter().filter(|&&check| !has_kernel(&graph.nodes[check]));
    into.checks.extend(checks.map(|&check| moved[check]));
    moved
}
