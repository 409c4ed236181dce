//! A layer that an exporter spelt out is recorded as our own is, and a near miss is not.

use std::f32::consts::SQRT_2;

use tensorweld_ir::graph::Op;
use tensorweld_ir::interpret::Interpreter;
use tensorweld_ir::{DType, Literal, Module, Precision, Recording, Tensor};
use tensorweld_onnx::proto::Node;
use tensorweld_tests::assert_close;

use crate::graphs::{Written, floats, graph, integers, node, with_ints};

const SHAPE: [i64; 4] = [2, 4, 3, 8];

/// From lines such as `y = Mul x 0.5`.
fn imported(text: &str) -> Module {
    let (mut nodes, mut constants) = (Vec::new(), vec![integers("groups", &[3], &[0, 2, -1])]);
    for line in text.split(';') {
        let [output, "=", operator, inputs] = Vec::from_iter(line.trim().splitn(4, ' '))[..] else {
            panic!("{line}")
        };
        constants.extend(
            inputs.split(' ').filter_map(|name| Some(floats(name, &[], &[name.parse().ok()?]))),
        );
        let own: Node = node(output, operator, inputs);
        nodes.push(match operator {
            "ReduceMean" => with_ints(own, "axes", &[-1]),
            "Transpose" => with_ints(own, "perm", &[0, 1, 3, 2]),
            _ => own,
        });
    }
    constants.push(integers("two", &[1], &[2]));
    Written::new(13, graph(nodes, constants)).record(&SHAPE).unwrap()
}

fn written(function: impl Fn(Tensor) -> Tensor) -> Module {
    let mut recording = Recording::begin(Precision::F32);
    recording.begin_entry("run", false);
    let result = function(recording.input("x", DType::F32, SHAPE));
    recording.end_entry(&[result]);
    recording.finish(Vec::new()).unwrap()
}

/// What it computes, apart from views and constants.
fn operations(module: &Module) -> Vec<String> {
    let ops = module.entries[0].nodes.iter().map(|node| &node.op);
    let ops = ops.filter(|op| !op.is_view() && !matches!(op, Op::Const(_) | Op::Rule(_)));
    ops.map(|op| format!("{op:?}")).collect()
}

fn results(module: &Module) -> Vec<f32> {
    let x = (0..SHAPE.iter().product())
        .map(|at: i64| Literal::Float((at * 37 % 101) as f32 / 25.0 - 2.0));
    let results = Interpreter::new(module, 0).unwrap().call(0, &|_| 0, &[x.collect()]).unwrap();
    results[0].iter().map(|own| own.as_f32()).collect()
}

#[track_caller]
fn assert_recognised(text: &str, function: impl Fn(Tensor) -> Tensor) {
    let (theirs, ours) = (imported(text), written(function));
    assert_eq!(operations(&theirs), operations(&ours), "{text}");
    assert_close(text, &results(&theirs), &results(&ours), 1e-6);
}

#[track_caller]
fn assert_computes(text: &str, function: impl Fn(Tensor) -> Tensor) {
    assert_close(text, &results(&imported(text)), &results(&written(function)), 1e-5);
}

#[test]
fn activations() {
    let gate = format!("a = Div x {SQRT_2}; b = Erf a; g = Add b 1");
    assert_recognised(&format!("{gate}; p = Mul x g; y = Mul p 0.5"), Tensor::gelu);
    assert_recognised(&format!("{gate}; h = Mul 0.5 g; y = Mul x h"), Tensor::gelu);
    assert_recognised(
        "h = Mul x 0.5; a = Pow x 3; b = Mul a 0.044715; c = Add x b; d = Mul c 0.7978846; e = Tanh d; g = Add e 1; y = Mul h g",
        Tensor::gelu_tanh,
    );
    assert_recognised("g = Sigmoid x; y = Mul x g", Tensor::silu);
    assert_computes("a = Div x 1.4; b = Erf a; g = Add b 1; p = Mul x g; y = Mul p 0.5", |x| {
        x * ((x / 1.4).erf() + 1.0) * 0.5
    });
    assert_computes(&format!("{gate}; n = Neg x; p = Mul n g; y = Mul p 0.5"), |x| -x.gelu());
}

#[test]
fn norms() {
    let root = "s = Pow d 2; v = ReduceMean s; e = Add v 0.25; r = Sqrt e";
    assert_recognised(&format!("m = ReduceMean x; d = Sub x m; {root}; y = Div d r"), |x| {
        x.layer_norm(None, None, 0.25)
    });
    assert_recognised(&format!("d = Identity x; {root}; i = Reciprocal r; y = Mul d i"), |x| {
        x.rms_norm(None, 0.25)
    });
    assert_computes(&format!("m = ReduceMean x; d = Sub x m; {root}; y = Div x r"), |x| {
        x / (x.var(-1, 0).unsqueeze(-1) + 0.25).sqrt()
    });
    assert_recognised(
        "g = Reshape x groups; w = Expand 2 two; n = InstanceNormalization g w w; s = Shape x; y = Reshape n s",
        |x| x.group_norm(2, Some(Tensor::full(4, 2.0)), Some(Tensor::full(4, 2.0)), 1e-5),
    );
}

#[test]
fn attention() {
    let scores = "t = Transpose x; q = Mul x 0.5; k = Mul t 0.25; s = MatMul q k; p = Softmax s";
    let guarded = format!("{scores}; n = IsNaN p; w = Where n 0 p; y = MatMul w x");
    let plain = "t = Transpose x; r = MatMul x t; s = Div r 8; p = Softmax s; y = MatMul p x";
    for text in [&guarded, &format!("{scores}; y = MatMul p x"), plain] {
        let ops = operations(&imported(text));
        assert!(ops.iter().any(|op| op.starts_with("Attention")), "{text}: {ops:?}");
        assert!(!ops.iter().any(|op| op.starts_with("Matmul")), "{text}: {ops:?}");
        assert_computes(text, |x| (x.matmul(x.t()) / 8.0).softmax(-1).matmul(x));
    }
}

#[test]
fn the_lowest_float_stays_finite_in_mixed_precision() {
    let lowest = floats("lowest", &[], &[f32::MIN]);
    for (operator, inputs) in [("Where", "hidden lowest scores"), ("Add", "scores lowest")] {
        let nodes = vec![
            node("scores", "MatMul", "x x"),
            node("hidden", "Equal", "x x"),
            node("y", operator, inputs),
        ];
        let model = Written::new(13, graph(nodes, vec![lowest.clone()]));
        let input = (DType::F32, vec![2.into(); 2]);
        let module = crate::case::record(&model.file, &[input], Precision::Bf16).unwrap();
        let ones = vec![Literal::Float(1.0); 4];
        let results = Interpreter::new(&module, 0).unwrap().call(0, &|_| 0, &[ones]).unwrap();
        assert_eq!(results, [[Literal::Float(f32::MIN); 4]], "{operator}");
    }
}
