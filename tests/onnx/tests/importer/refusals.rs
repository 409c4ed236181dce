//! What cannot be imported is an error that says why.

use std::fs;
use std::path::Path;

use crate::case::record;
use prost::Message;
use tensorweld_ir::{DType, Expr, Precision};
use tensorweld_onnx::proto::{self, Attribute, Entry, Graph};

use crate::graphs::{Written, floats, graph, integers, named, node, with_ints};

#[track_caller]
fn assert_refused(model: &Written, shape: &[i64], reason: &str) {
    let why = model.record(shape).map(drop).unwrap_err();
    assert!(why.contains(reason), "{why}");
}

fn exported(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(name)).unwrap()
}

#[test]
fn everything_unsupported_is_listed_at_once() {
    let nodes = vec![
        node("a", "NonZero", "x"),
        node("b", "NonZero", "a"),
        with_ints(node("c", "Relu", "b"), "leak", &[1]),
        node("d", "Reshape", "x x"),
        proto::Node { domain: "com.example".into(), ..node("e", "Relu", "x") },
        node("unread", "Det", "x"),
        node("y", "Sum", "c d e"),
    ];
    let why = Written::new(18, graph(nodes, vec![])).record(&[2]).map(drop).unwrap_err();
    let expected = [
        "  NonZero: this operator is not supported (at `a`, `b`)",
        "  Relu: the attribute `leak` is not supported (at `c`)",
        "  Reshape: `x` depends on a tensor's values, but must be known while the crate builds (at `d`)",
        "  com.example.Relu: this operator is not supported (at `e`)",
    ];
    assert_eq!(Vec::from_iter(why.lines().skip(1)), expected);
}

#[test]
fn a_later_opset() {
    assert_refused(
        &Written::new(99, graph(vec![node("y", "Relu", "x")], vec![])),
        &[2],
        "opset 99",
    );
}

#[test]
fn an_input_of_another_shape() {
    let model = Written::bytes(&exported("model.onnx"));
    assert_refused(&model, &[2, 3, 64, 64], "is [batch, 3, 224, 224] in the file");
}

#[test]
fn damaged_files() {
    let whole = exported("model.onnx");
    for bytes in [&whole[..whole.len() / 2], b"", b"<html>Not found</html>"] {
        assert_refused(&Written::bytes(bytes), &[1], "damaged, or not ONNX");
    }
    assert_refused(
        &Written::bytes(b"version https://git-lfs.github.com/spec/v1"),
        &[1],
        "git lfs pull",
    );
    for (dims, reason) in
        [(3, "8 bytes are not a tensor of f32 [3]"), (-2, "impossible"), (1 << 60, "impossible")]
    {
        let graph = graph(vec![node("y", "Add", "x w")], vec![floats("w", &[dims], &[1.0, 2.0])]);
        assert_refused(&Written::new(18, graph), &[3], reason);
    }
}

fn with_data_at(location: &str, offset: &str) -> Written {
    let entry = |key: &str, value: &str| Entry { key: key.into(), value: value.into() };
    let external_data = vec![entry("location", location), entry("offset", offset)];
    let weight = proto::Tensor { external_data, is_external: true, ..floats("w", &[2], &[]) };
    let model = Written::new(18, graph(vec![node("y", "Add", "x w")], vec![weight]));
    fs::write(model.file.with_file_name("inside"), [0; 12]).unwrap();
    fs::write(model.outer.path().join("outside"), [0; 12]).unwrap();
    model
}

#[test]
fn external_data_stays_in_the_folder() {
    with_data_at("./inside", "4").record(&[2]).unwrap();
    assert_refused(&with_data_at("inside", "5"), &[2], "cut short");
    assert_refused(&with_data_at("inside", "-1"), &[2], "its offset is `-1`");
    assert_refused(&with_data_at("absent", "0"), &[2], "`absent`");
    assert_refused(&with_data_at(".", "0"), &[2], "not a regular file");
    assert_refused(&with_data_at("../outside", "0"), &[2], "leaves the model's folder");
    let linked = with_data_at("link", "0");
    let outside = linked.outer.path().join("outside");
    assert_refused(
        &with_data_at(outside.to_str().unwrap(), "0"),
        &[2],
        "leaves the model's folder",
    );
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(outside, linked.file.with_file_name("link")).unwrap();
        assert_refused(&linked, &[2], "leaves the model's folder");
    }
}

#[test]
fn nested_loops_share_one_limit() {
    let looped = |body: Graph| {
        let input = ["turn", "more", "carry"].map(named).to_vec();
        let g = Some(Graph { input, output: ["more", "y"].map(named).to_vec(), ..body });
        let attribute = vec![Attribute { name: "body".into(), g, ..Attribute::default() }];
        let input = ["turns", "", "x"].map(str::to_owned).to_vec();
        graph(vec![proto::Node { attribute, input, ..node("y", "Loop", "") }], vec![])
    };
    let nested = looped(looped(looped(graph(vec![node("y", "Identity", "carry")], vec![]))));
    let model = |turns| {
        Written::new(
            18,
            Graph { initializer: vec![integers("turns", &[], &[turns])], ..nested.clone() },
        )
    };
    model(3).record(&[2]).unwrap();
    assert_refused(&model(1000), &[2], "turns");
}

/// Changes one thing in the graph, to a value that is likely to be trouble.
fn mutate(graph: &mut Graph, random: &mut fastrand::Rng) {
    let number =
        *random.choice(&[0, 1, -1, 2, 3, -5, 1 << 20, 1 << 40, i64::MAX, i64::MIN]).unwrap();
    let other = random.choice(&graph.node).unwrap().clone();
    let (node, tensor) =
        (random.choice(&mut graph.node).unwrap(), random.choice(&mut graph.initializer).unwrap());
    let change = |tensor: &mut proto::Tensor| match tensor.data_type {
        7 => tensor.raw_data = number.to_le_bytes().repeat(tensor.count().unwrap_or(0)).into(),
        _ => tensor.dims.reverse(),
    };
    match (random.u8(..7), random.choice(&mut node.attribute)) {
        (0, _) => (node.op_type, node.attribute) = (other.op_type, other.attribute),
        (1, _) => drop(node.input.pop()),
        (2, _) => node.input.reverse(),
        (3, _) => change(tensor),
        (4, _) | (_, None) => {
            node.input.splice(..node.input.len().min(1), other.output).for_each(drop)
        }
        (_, Some(Attribute { t: Some(tensor), .. })) => change(tensor),
        (_, Some(attribute)) => {
            (attribute.i, attribute.ints) = (number, vec![number; attribute.ints.len()])
        }
    }
}

#[test]
fn a_mutated_graph_never_panics() {
    let (batch, length) = (Expr::size("B", 4), Expr::size("T", 24));
    let (images, words) = (
        (DType::F32, vec![batch, 3.into(), 224.into(), 224.into()]),
        (DType::I64, vec![batch, length]),
    );
    let rounds = std::env::var("TENSORWELD_FUZZ_ROUNDS").map_or(200, |text| text.parse().unwrap());
    for (name, input) in
        [("model.onnx", images), ("traced.onnx", words.clone()), ("dynamo.onnx", words)]
    {
        let (whole, written) =
            (proto::Model::decode(&exported(name)[..]).unwrap(), Written::bytes(b""));
        fs::write(written.file.with_file_name("dynamo.onnx.data"), exported("dynamo.onnx.data"))
            .unwrap();
        let imports = |seed: &u64| {
            let (mut model, mut random) = (whole.clone(), fastrand::Rng::with_seed(*seed));
            (0..random.u8(1..4)).for_each(|_| mutate(model.graph.as_mut().unwrap(), &mut random));
            fs::write(&written.file, model.encode_to_vec()).unwrap();
            record(&written.file, std::slice::from_ref(&input), Precision::F32).is_ok()
        };
        let imported = (0..rounds).filter(imports).count() as u64;
        assert!(0 < imported && imported < rounds, "{name}: {imported}");
    }
}
