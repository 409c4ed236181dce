//! Small graphs that the tests write.

use std::fs;
use std::path::PathBuf;

use prost::Message;
use tempfile::TempDir;
use tensorweld_ir::{DType, Expr, Module, Precision};
use tensorweld_onnx::Result;
use tensorweld_onnx::proto::{self, Attribute, Graph, Node, ValueInfo};

/// A node that is named after its one output. `inputs` are separated by spaces.
pub fn node(output: &str, operator: &str, inputs: &str) -> Node {
    Node {
        input: inputs.split_whitespace().map(str::to_owned).collect(),
        output: vec![output.to_owned()],
        op_type: operator.to_owned(),
        ..Node::default()
    }
}

pub fn with_ints(mut node: Node, name: &str, ints: &[i64]) -> Node {
    let (name, i, ints) = (name.to_owned(), ints[0], ints.to_vec());
    node.attribute.push(Attribute { name, i, ints, ..Attribute::default() });
    node
}

pub fn floats(name: &str, dims: &[i64], values: &[f32]) -> proto::Tensor {
    let (name, dims, float_data) = (name.to_owned(), dims.to_vec(), values.to_vec());
    proto::Tensor { name, dims, float_data, data_type: 1, ..Default::default() }
}

pub fn integers(name: &str, dims: &[i64], values: &[i64]) -> proto::Tensor {
    let (name, dims, int64_data) = (name.to_owned(), dims.to_vec(), values.to_vec());
    proto::Tensor { name, dims, int64_data, data_type: 7, ..Default::default() }
}

pub fn named(name: &str) -> ValueInfo {
    let tensor_type = Some(proto::TensorType { elem_type: 1, shape: None });
    ValueInfo {
        name: name.to_owned(),
        r#type: Some(proto::Type { tensor_type }),
        ..Default::default()
    }
}

/// From the f32 input `x` to the last node's output.
pub fn graph(node: Vec<Node>, initializer: Vec<proto::Tensor>) -> Graph {
    let output = vec![named(&node.last().unwrap().output[0])];
    Graph { node, initializer, input: vec![named("x")], output, ..Graph::default() }
}

/// A model in a folder of its own, which is itself in a temporary one.
pub struct Written {
    pub file: PathBuf,
    pub outer: TempDir,
}

impl Written {
    pub fn bytes(bytes: &[u8]) -> Written {
        let outer = tempfile::tempdir().unwrap();
        let file = outer.path().join("model/model.onnx");
        fs::create_dir(file.parent().unwrap()).unwrap();
        fs::write(&file, bytes).unwrap();
        Written { file, outer }
    }

    pub fn new(opset: i64, graph: Graph) -> Written {
        let opset_import = vec![proto::OperatorSet { domain: String::new(), version: opset }];
        Written::bytes(&proto::Model { graph: Some(graph), opset_import }.encode_to_vec())
    }

    pub fn record(&self, shape: &[i64]) -> Result<Module> {
        let shape = shape.iter().copied().map(Expr::from).collect();
        crate::case::record(&self.file, &[(DType::F32, shape)], Precision::F32)
    }
}
