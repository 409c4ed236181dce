//! An imported graph with its state.

use std::collections::HashSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use tensorweld_ir::{Buffer, DType, Expr, Param, Tensor};

use crate::proto::{self, Graph, ValueInfo};
use crate::scope::{Scope, unsupported_nodes};
use crate::value::{Value, shape_of};
use crate::{Result, elements, file, outline};

/// Where an operator of an earlier opset has another meaning, it has an attribute that is refused.
const OPSETS: RangeInclusive<i64> = 1..=24;

/// A network from an ONNX file.
///
/// Its weights are parameters, under the names that they have in the file. The binary does not hold
/// their values: a call fails until a checkpoint is loaded, which may be the ONNX file itself.
#[derive(Clone)]
pub struct Onnx(Arc<Network>);

struct Network {
    path: String,
    opset: i64,
    /// Only what its outputs need.
    graph: Graph,
    params: Vec<(String, Param)>,
    buffers: Vec<(String, Buffer)>,
    /// For the weights that its outputs do not need. They take no room, but a file may have them.
    placeholders: Vec<(String, Buffer)>,
}

// The evaluator calls the `try_` forms. The others run once it has succeeded, as compiled Rust.
impl Onnx {
    /// Reads a model while the crate builds. The path is relative to the crate's manifest. Only in
    /// `#[init]`.
    pub fn open(path: &str) -> Onnx {
        or_panic(Onnx::try_open(path, None))
    }

    /// [`open`](Self::open) for a network whose results are the values of these names, which may be
    /// inner ones. It has only the nodes and the weights that they need.
    pub fn open_with_outputs(path: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Onnx {
        let names = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        or_panic(Onnx::try_open(path, Some(names)))
    }

    /// The network's outputs, given its inputs in the file's order.
    pub fn forward(&self, inputs: impl IntoIterator<Item = Tensor>) -> Vec<Tensor> {
        or_panic(self.try_forward(&Vec::from_iter(inputs)))
    }

    /// The parameter that has this name in the file.
    pub fn param(&self, name: &str) -> Param {
        or_panic(self.try_param(name))
    }
}

#[doc(hidden)]
impl Onnx {
    pub fn try_open(path: &str, outputs: Option<Vec<String>>) -> Result<Onnx> {
        let model = outline::open(path)?;
        let standard = model.opset_import.iter().find(|set| proto::is_standard(&set.domain));
        let opset = standard.map_or(*OPSETS.end(), |set| set.version);
        if !OPSETS.contains(&opset) {
            refuse!(
                "{path} has opset {opset}\nhelp: export it with opset {} or less",
                OPSETS.end()
            );
        }
        let mut graph = model.graph.unwrap_or_default();
        if let Some(names) = outputs {
            let output = |name| inner_value(&graph, name).map_err(|why| format!("{path} {why}"));
            graph.output = names.into_iter().map(output).collect::<Result<_>>()?;
        }
        let all = Vec::from_iter(weights(&graph).map(|(name, _)| name.to_owned()));
        prune(&mut graph);
        let kept = HashSet::<&str>::from_iter(weights(&graph).map(|(name, _)| name));
        let placeholders = all.into_iter().filter(|name| !kept.contains(name.as_str()));
        let placeholders =
            placeholders.map(|name| (name, Buffer::optional((), DType::F32))).collect();
        let (mut params, mut buffers) = (Vec::new(), Vec::new());
        for (name, tensor) in weights(&graph) {
            let dtype = tensor.dtype()?;
            let blank = if dtype.is_float() { f64::NAN } else { 0.0 };
            let value = Tensor::full(tensor.shape()?, blank).to_dtype(dtype);
            if tensor.is_trained {
                params.push((name.to_owned(), Param::new(value)));
            } else {
                buffers.push((name.to_owned(), Buffer::new(value)));
            }
        }
        params.iter().for_each(|(_, param)| param.slot().await_checkpoint());
        buffers.iter().for_each(|(_, buffer)| buffer.slot().await_checkpoint());
        Ok(Onnx(Arc::new(Network {
            path: path.to_owned(),
            opset,
            graph,
            params,
            buffers,
            placeholders,
        })))
    }

    pub fn try_forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Network { path, opset, graph, params, buffers, .. } = &*self.0;
        if inputs.iter().any(|input| input.is_poisoned()) {
            return Ok(vec![Tensor::POISON; graph.output.len()]);
        }
        if inputs.len() != graph.input.len() {
            let names = Vec::from_iter(graph.input.iter().map(|input| &input.name));
            refuse!("{path} takes the inputs {names:?}, but is given {}", inputs.len());
        }
        let mut scope = Scope::new(*opset);
        params.iter().for_each(|(name, param)| scope.define(name, param.get().into()));
        buffers.iter().for_each(|(name, buffer)| scope.define(name, buffer.get().into()));
        let checked = graph.input.iter().zip(inputs).map(|(declared, &given)| {
            check_input(declared, given)
                .map_err(|why| format!("the input `{}` {why}", declared.name))
        });
        let (values, mut problems) = (inputs.iter().map(|&x| x.into()), Vec::new());
        problems.extend(checked.filter_map(Result::err));
        if problems.is_empty() {
            match scope.run(graph, values.collect()) {
                Ok(outputs) => return Ok(outputs.iter().map(Value::tensor).collect()),
                Err(listed) => problems.push(listed),
            }
        } else {
            problems.extend(unsupported_nodes(graph));
        }
        refuse!("cannot import {path}:\n  {}", problems.join("\n").replace('\n', "\n  "))
    }

    pub fn try_param(&self, name: &str) -> Result<Param> {
        let params = self.named_params();
        let found = params.iter().find(|(own, _)| own == name);
        found.map(|&(_, param)| param).ok_or_else(|| {
            let hint = suggestion(name, params.iter().map(|(own, _)| own.as_str()));
            format!("{} has no parameter `{name}`{hint}", self.0.path)
        })
    }

    pub fn named_params(&self) -> &[(String, Param)] {
        &self.0.params
    }

    pub fn named_buffers(&self) -> impl Iterator<Item = &(String, Buffer)> {
        self.0.buffers.iter().chain(&self.0.placeholders)
    }
}

impl fmt::Debug for Onnx {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Onnx")
    }
}

fn or_panic<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|why| panic!("{why}"))
}

fn weights(outline: &Graph) -> impl Iterator<Item = (&str, &proto::Tensor)> {
    file::tensors(outline).filter(|(_, tensor)| tensor.is_external)
}

fn inner_value(graph: &Graph, name: String) -> Result<ValueInfo> {
    let names = || graph.node.iter().flat_map(|node| &node.output).filter(|own| !own.is_empty());
    if !names().any(|own| *own == name) {
        refuse!("has no value `{name}`{}", suggestion(&name, names().map(String::as_str)));
    }
    Ok(ValueInfo { name, ..ValueInfo::default() })
}

fn suggestion<'n>(wanted: &str, names: impl Iterator<Item = &'n str>) -> String {
    let mut scored = Vec::from_iter(names.map(|own| (strsim::sorensen_dice(wanted, own), own)));
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    let nearest = Vec::from_iter(scored.iter().take(3).map(|(_, name)| format!("`{name}`")));
    if nearest.is_empty() {
        String::new()
    } else {
        format!("\nhelp: it has {}", nearest.join(", "))
    }
}

/// Drops what the outputs do not need, and the inputs that have initializers.
fn prune(graph: &mut Graph) {
    let initialized = HashSet::<&str>::from_iter(graph.initializer.iter().map(|own| &*own.name));
    graph.input.retain(|input| !initialized.contains(&*input.name));
    let mut needed = HashSet::<String>::from_iter(graph.output.iter().map(|own| own.name.clone()));
    for node in graph.node.iter_mut().rev() {
        node.output.iter_mut().filter(|name| !needed.contains(*name)).for_each(String::clear);
        if node.output.iter().any(|name| !name.is_empty()) {
            needed.extend(node.reads().into_iter().map(str::to_owned));
        }
    }
    graph.node.retain(|node| node.output.iter().any(|name| !name.is_empty()));
    graph.initializer.retain(|tensor| needed.contains(&tensor.name));
}

/// An exporter builds each fixed size into the nodes, so another would give wrong results. The error
/// continues a sentence.
fn check_input(declared: &ValueInfo, given: Tensor) -> Result<()> {
    let tensor = declared.r#type.as_ref().and_then(|own| own.tensor_type.as_ref());
    let tensor = tensor.ok_or("is not a tensor")?;
    let dtype =
        elements::dtype(tensor.elem_type.into()).map_err(|why| format!("is refused: {why}"))?;
    if dtype != given.dtype() && !(dtype.is_float() && given.dtype().is_float()) {
        refuse!("is {dtype} in the file, but is given as {}", given.dtype());
    }
    let (Some(proto::Shape { dim }), shape) = (&tensor.shape, shape_of(given)) else {
        return Ok(());
    };
    let fixed = |size: &proto::Dimension| size.dim_value.filter(|&size| size >= 0);
    let fits = |(own, size): (_, &Expr)| fixed(own).is_none_or(|own| size.as_const() == Some(own));
    if dim.len() != shape.len() || !dim.iter().zip(&shape).all(fits) {
        let sizes = dim.iter().map(|size| match fixed(size) {
            Some(size) => size.to_string(),
            None if size.dim_param.is_empty() => "?".to_owned(),
            None => size.dim_param.clone(),
        });
        refuse!(
            "is [{}] in the file, but is given as {shape:?}\nhelp: to vary a size, export the model \
             with `dynamic_shapes` or `dynamic_axes`",
            Vec::from_iter(sizes).join(", ")
        );
    }
    Ok(())
}
