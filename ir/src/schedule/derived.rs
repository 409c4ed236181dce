//! Derived state: narrow copies of weights that products would otherwise convert on every call.

use std::collections::BTreeMap;

use crate::graph::{Graph, Module, NodeId, Op};
use crate::record::{emit, rebuild};
use crate::{DType, Tensor, TensorSpec};

pub(super) struct Derived {
    pub states: Vec<TensorSpec>,
    /// The module's entries, reading the derived state and keeping it current.
    pub entries: Vec<Graph>,
    pub refresh: Graph,
}

pub(super) fn derive(module: &Module) -> Derived {
    let mut numbers = BTreeMap::new();
    for graph in &module.entries {
        let products = graph.nodes.iter().filter(|node| matches!(node.op, Op::Matmul { .. }));
        for mut operand in products.flat_map(|node| node.inputs.iter().copied()) {
            while graph.nodes[operand].op.is_view() {
                operand = graph.nodes[operand].inputs[0];
            }
            if let Some(shadow) = narrowed_state(graph, operand) {
                numbers.insert(shadow, 0);
            }
        }
    }
    let mut states = Vec::new();
    for (&(source, dtype), number) in &mut numbers {
        let TensorSpec { name, shape, .. } = &module.schema.states[source].tensor;
        *number = module.schema.states.len() + states.len();
        states.push(TensorSpec { name: format!("{name} as {dtype}"), dtype, shape: shape.clone() });
    }

    let writes = |value_of: &dyn Fn(usize) -> Option<Tensor>| {
        let written = numbers.iter().filter_map(|(&(source, dtype), &number)| {
            Some((number, value_of(source)?.to_dtype(dtype)))
        });
        written.collect()
    };
    let entry = |graph: &Graph| {
        let read = |id: NodeId, _: &[Tensor]| {
            let number = *numbers.get(&narrowed_state(graph, id)?)?;
            Some(emit(Op::Read(number), &[], graph.nodes[id].dtype, &graph.nodes[id].shape))
        };
        let written: BTreeMap<usize, NodeId> = graph.writes.iter().copied().collect();
        rebuild(graph, read, |moved| writes(&|source| Some(moved[*written.get(&source)?])))
    };
    let refresh = rebuild(
        &Graph::default(),
        |_, _| None,
        |_| {
            writes(&|source| {
                let spec = &module.schema.states[source].tensor;
                Some(emit(Op::Read(source), &[], spec.dtype, &spec.shape))
            })
        },
    );
    Derived { states, entries: module.entries.iter().map(entry).collect(), refresh }
}

/// The state that the node narrows, and the type that it narrows it to.
fn narrowed_state(graph: &Graph, id: NodeId) -> Option<(usize, DType)> {
    let node = &graph.nodes[id];
    let source = &graph.nodes[*node.inputs.first()?];
    match (&node.op, &source.op) {
        (Op::Cast, &Op::Read(state)) if node.dtype.size() < source.dtype.size() => {
            Some((state, node.dtype))
        }
        _ => None,
    }
}
