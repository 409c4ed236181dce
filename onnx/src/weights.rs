//! Decides which of a file's tensors are parameters, which are buffers, and which are constants of
//! the program. ONNX itself does not say.

use std::collections::{HashMap, HashSet};

use crate::file;
use crate::operators::build_time_inputs;
use crate::proto::{self, Entry, Graph};

/// The most elements of a `Constant` of floats, or of any integers, that is part of the program.
const MOST_FLOATS: usize = 64;
const MOST_INTEGERS: usize = 1024;
/// The same for a tensor that cannot be state: one that decides a shape, or lies in a subgraph.
pub(crate) const MOST_EMBEDDED: usize = 1 << 16;

/// What `torch.export` notes of a module's own tensors, and of those that it computed from them.
const KIND: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";
/// What PyTorch's exporters call their graphs.
const PYTORCH_GRAPHS: [&str; 2] = ["main_graph", "torch_jit"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Param,
    Buffer,
}

/// The tensors that become state. The others are constants of the program.
pub fn weights(graph: &Graph) -> HashMap<&str, Kind> {
    let mut settings = HashSet::new();
    note_settings(graph, &mut settings);
    let (uses, described) = (uses(graph), graph.value_info.iter().chain(&graph.input));
    let notes: HashMap<&str, &[Entry]> =
        described.map(|own| (&*own.name, &own.metadata_props[..])).collect();
    // The TorchScript exporter writes plain numbers as nodes, so its named ones are a module's own.
    let is_traced = PYTORCH_GRAPHS.contains(&&*graph.name)
        && notes.values().all(|own| own.iter().all(|entry| entry.key != KIND));
    let kind = |place: usize, name: &str, tensor: &proto::Tensor| {
        let (is_float, count) = (tensor.dtype().ok()?.is_float(), tensor.count().ok()?);
        let note = |key: &str| {
            let mut all =
                notes.get(name).copied().unwrap_or_default().iter().chain(&tensor.metadata_props);
            all.find(|entry| entry.key == key).map(|entry| entry.value.as_str())
        };
        let is_operand =
            |read: &Use| *read == Use::Layer || (*read == Use::Product && tensor.dims.len() == 2);
        let is_in_layer = uses.get(name).is_some_and(is_operand);
        let is_trained = match (note(KIND), note(FOLDED_FROM)) {
            (Some(kind), _) => kind == "PARAMETER",
            (_, Some(sources)) => {
                is_in_layer || sources.contains("weight'") || sources.contains("bias'")
            }
            _ => count > 1 || is_in_layer || is_module_path(name, is_traced),
        };
        match count {
            0 => None,
            _ if settings.contains(name) && count <= MOST_EMBEDDED => None,
            _ if !is_float => (count > MOST_INTEGERS).then_some(Kind::Buffer),
            _ if place >= graph.initializer.len() => (count > MOST_FLOATS).then_some(Kind::Buffer),
            _ if uses.get(name) == Some(&Use::Statistic) => Some(Kind::Buffer),
            _ if is_trained => Some(Kind::Param),
            // Exporters also make initializers of numbers such as a norm's epsilon.
            _ => (count > 1).then_some(Kind::Buffer),
        }
    };
    let tensors = file::tensors(graph).enumerate();
    tensors.filter_map(|(place, (name, tensor))| Some((name, kind(place, name, tensor)?))).collect()
}

/// Whether this is a name like `fc.bias`, or with `may_be_bare` like `scale`, and not one that an
/// exporter made up.
fn is_module_path(name: &str, may_be_bare: bool) -> bool {
    let bare = if may_be_bare && !name.starts_with("val_") { name } else { "" };
    let field = name.rsplit_once('.').map_or(bare, |(_, field)| field);
    field.starts_with(char::is_alphabetic) && !name.contains(['/', ':'])
}

/// What a node takes a value for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    /// A weight or a bias.
    Layer,
    /// An operand of `MatMul`.
    Product,
    /// A batch norm's running mean or variance.
    Statistic,
}

fn uses(graph: &Graph) -> HashMap<&str, Use> {
    let mut uses = HashMap::new();
    for node in graph.node.iter().rev() {
        for (place, name) in node.input.iter().enumerate() {
            let read = match (node.op_type.as_str(), place) {
                ("BatchNormalization", 3..) => Some(Use::Statistic),
                ("Conv" | "ConvTranspose" | "Gemm" | "PRelu" | "BatchNormalization", 1..) => {
                    Some(Use::Layer)
                }
                ("RNN" | "GRU" | "LSTM", 1..=3) => Some(Use::Layer),
                ("MatMul", _) => Some(Use::Product),
                // An exporter keeps one of several equal tensors, and copies it.
                ("Identity", _) => {
                    node.output.first().and_then(|own| uses.get(own.as_str()).copied())
                }
                _ => None,
            };
            uses.extend(read.map(|read| (name.as_str(), read)));
        }
    }
    uses
}

/// Collects the values that some node must know while the crate builds, such as a `Resize`'s scales.
fn note_settings<'g>(graph: &'g Graph, settings: &mut HashSet<&'g str>) {
    for node in graph.node.iter().rev() {
        node.subgraphs().for_each(|inner| note_settings(inner, settings));
        let is_needed = node.output.iter().any(|name| settings.contains(name.as_str()));
        let needs_all = is_needed && !node.is("Shape") && !node.is("Size");
        let fixed = build_time_inputs(&node.op_type);
        for (place, name) in node.input.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let is_type_only = node.is("CastLike") && place == 1;
            if fixed.contains(&place) || (needs_all && !is_type_only) {
                settings.insert(name);
            }
        }
    }
}
