//! Which of a file's tensors are trained.

use tensorweld_onnx::proto::{self, Entry, Graph, ValueInfo};
use tensorweld_onnx::weights::{Kind, weights};

use crate::graphs::{floats, graph, named, node};

fn note(key: &str, value: &str) -> Vec<Entry> {
    vec![Entry { key: key.into(), value: value.into() }]
}

#[test]
fn tables_and_settings_are_not_trained() {
    let folded = |name, dims: &[i64], sources| proto::Tensor {
        metadata_props: note("pkg.onnxscript.optimizer.folded_from", sources),
        ..floats(name, dims, &[])
    };
    let declared = |name, kind| ValueInfo {
        metadata_props: note("pkg.torch.export.graph_signature.InputSpec.kind", kind),
        ..named(name)
    };
    let nodes = vec![
        node("a", "MatMul", "x val_1"),
        node("b", "MatMul", "expand_1 a"),
        node("copy", "Identity", "mean"),
        node("c", "BatchNormalization", "b gain gain copy copy"),
        node("d", "Resize", "c scales scales"),
        node("y", "Sum", "d temperature mask val_2"),
    ];
    let tensors = vec![
        folded("val_1", &[2, 2], "['projection']"),
        folded("expand_1", &[1, 2, 1], "['rotary.inv_freq']"),
        floats("mean", &[2], &[]),
        floats("gain", &[2], &[]),
        floats("scales", &[4], &[]),
        floats("temperature", &[], &[]),
        floats("mask", &[2], &[]),
        floats("val_2", &[], &[]),
    ];
    let value_info = vec![declared("temperature", "PARAMETER"), declared("mask", "BUFFER")];
    let graph = Graph { value_info, ..graph(nodes, tensors) };
    let of_kind = |kind| {
        let mut names = Vec::from_iter(
            weights(&graph).into_iter().filter(|own| own.1 == kind).map(|own| own.0),
        );
        names.sort_unstable();
        names
    };
    assert_eq!(of_kind(Kind::Param), ["gain", "temperature", "val_1"]);
    assert_eq!(of_kind(Kind::Buffer), ["expand_1", "mask", "mean"]);
}

#[test]
fn a_traced_model_s_own_numbers_are_trained() {
    let tensors = vec![floats("scale", &[], &[]), floats("onnx::Add_7", &[], &[])];
    let unnamed = graph(vec![node("y", "Sum", "x scale onnx::Add_7")], tensors);
    assert!(weights(&unnamed).is_empty());
    let traced = Graph { name: "main_graph".into(), ..unnamed };
    assert!(Vec::from_iter(weights(&traced)) == [("scale", Kind::Param)]);
}
