//! Every operation and its gradient at singular points, infinities and integer extremes, against
//! the answers that `tests/cases/singular.py` takes from PyTorch.

use std::collections::BTreeSet;

use safetensors::{Dtype, SafeTensors};
use tensorweld_ir::{DType, Literal, Precision, Recording, Tensor, grad};
use tensorweld_tests::{Backend, Recorded, Value, on_each_device, program};

type Operation = (&'static str, fn(Tensor, Tensor) -> Tensor);

/// Each row is `name => expression`, or `[names](arguments)` for methods of `a`.
macro_rules! operations {
    (|$a:ident, $b:ident| $([$($method:ident)*] $arguments:tt;)* $($name:literal => $body:expr;)*) => {
        &[
            $($((stringify!($method), |$a, $b| { let _ = $b; $a.$method $arguments }),)*)*
            $(($name, |$a, $b| { let _ = $b; $body }),)*
        ]
    };
}

const UNARY: &[Operation] = operations! { |a, b|
    [abs acos asin atan ceil cos cosh erf exp exp2 expm1 floor log log10 log1p log2]();
    [reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc isfinite isinf isnan]();
    [gelu gelu_tanh hardsigmoid hardswish logsigmoid mish relu silu softplus]();
    [elu](0.5);
    [leaky_relu](0.25);
    [nan_to_num](7.0);
    [clamp](-1, 3);
    [floor_divide](-3);
    "neg" => -a;
    "clamp_crossed" => a.clamp(1, -1);
    "remainder" => a % 3;
    "pow_-2" => a.pow(-2);
    "pow_-1" => a.pow(-1);
    "pow_-0.5" => a.pow(-0.5);
    "pow_0" => a.pow(0);
    "pow_0.5" => a.pow(0.5);
    "pow_1" => a.pow(1);
    "pow_1.5" => a.pow(1.5);
    "pow_2" => a.pow(2);
    "pow_3" => a.pow(3);
    "to_bf16" => a.to_dtype(DType::BF16).to_dtype(DType::F32);
    "to_f16" => a.to_dtype(DType::F16).to_dtype(DType::F32);
    "to_bool" => a.to_dtype(DType::Bool);
};

const BINARY: &[Operation] = operations! { |a, b|
    [fmod pow maximum minimum atan2 logaddexp eq ne lt le gt ge clamp_min clamp_max](b);
    [floor_divide trunc_divide](b);
    "add" => a + b;
    "sub" => a - b;
    "mul" => a * b;
    "div" => a / b;
    "remainder" => a % b;
    "clamp_low" => a.clamp(b, b.ones_like());
    "clamp_high" => a.clamp(-b.ones_like(), b);
    "lerp_0.0" => a.lerp(b, 0.0);
    "lerp_0.25" => a.lerp(b, 0.25);
    "lerp_0.75" => a.lerp(b, 0.75);
    "lerp_1.0" => a.lerp(b, 1.0);
    "lerp_by" => Tensor::full(a.shape(), 2.0).lerp(a, b);
    "glu" => Tensor::stack([a, b], 0).glu(0).squeeze(0);
};

const LOSSES: &[Operation] = operations! { |a, b|
    "mse_loss" => pair_by_pair(a, b, Tensor::mse_loss);
    "l1_loss" => pair_by_pair(a, b, Tensor::l1_loss);
    "huber_loss" => pair_by_pair(a, b, |a, b| a.huber_loss(b, 1.0));
    "kl_div" => pair_by_pair(a, b, Tensor::kl_div);
    "binary_cross_entropy" => a.binary_cross_entropy_with_logits_per_item(b);
};

const ROWS: &[Operation] = operations! { |a, b|
    [sum mean amax amin logsumexp prod cumsum cumprod argmax argmin any all](1);
    [softmax log_softmax norm normalize](1);
    [var std](1, 1);
    [argsort](1, true);
    [layer_norm](None, None, 1e-5);
    [rms_norm](None, 1e-5);
    [cosine_similarity](a.flip(1).detach(), 1);
    "max" => a.max(1).0;
    "min" => a.min(1).0;
    "sort" => a.sort(1, false).0;
    "cross_entropy" => a.cross_entropy_per_item(Tensor::full(a.size(0), 1));
    "max_pool" => a.unsqueeze(1).max_pool1d(2, 1, 1);
    "avg_pool" => a.unsqueeze(1).avg_pool1d(2, 1, 1);
    "adaptive_pool" => a.reshape((-1, 1, 1, 3)).adaptive_avg_pool2d((1, 2));
    "nearest" => a.reshape((-1, 1, 1, 3)).upsample_nearest2d((1, 4));
    "matmul" => a.matmul(Tensor::from_values([0.0, 1.0, -2.0]).unsqueeze(1));
};

const INTEGERS: &[Operation] = operations! { |a, b|
    [fmod floor_divide trunc_divide maximum minimum lt eq](b);
    [abs sign square relu]();
    [clamp](2, 100);
    "add" => a + b;
    "sub" => a - b;
    "mul" => a * b;
    "div" => a / b;
    "remainder" => a % b;
    "neg" => -a;
    "bitwise_not" => !a;
    "cube" => a.pow(3);
    "tenths" => a.floor_divide(10);
    "last_digit" => a % 10;
    "to_f32" => a.to_dtype(DType::F32);
    "to_i8" => a.to_dtype(DType::I8);
    "to_u8" => a.to_dtype(DType::U8);
    "half" => a * 0.5;
    "above_fraction" => a.gt(0.5);
    "sum" => Tensor::stack([a, b], 1).sum(1);
    "prod" => Tensor::stack([a, b], 1).prod(1);
    "cumsum" => Tensor::stack([a, b], 1).cumsum(1);
    "amax" => Tensor::stack([a, b], 1).amax(1);
    "amin" => Tensor::stack([a, b], 1).amin(1);
    "argmax" => Tensor::stack([a, b], 1).argmax(1);
    "argmin" => Tensor::stack([a, b], 1).argmin(1);
    "sort" => Tensor::stack([a, b], 1).sort(1, true).0;
};

const FAMILIES: [(&str, &[Operation]); 8] = [
    ("unary", UNARY),
    ("binary", BINARY),
    ("losses", LOSSES),
    ("rows", ROWS),
    ("i8", INTEGERS),
    ("u8", INTEGERS),
    ("i32", INTEGERS),
    ("i64", INTEGERS),
];

fn pair_by_pair(a: Tensor, b: Tensor, loss: fn(Tensor, Tensor) -> Tensor) -> Tensor {
    let count = a.size(0).bound();
    let pairs = a.chunk(count, 0).into_iter().zip(b.chunk(count, 0));
    Tensor::stack(pairs.map(|(a, b)| loss(a, b)), 0)
}

fn read(file: &SafeTensors, key: &str) -> Option<Value> {
    let tensor = file.tensor(key).ok()?;
    macro_rules! integers {
        ($type:ty) => {{
            let elements = tensor.data().as_chunks().0.iter();
            elements.map(|&bytes| Literal::Int(<$type>::from_le_bytes(bytes) as i64)).collect()
        }};
    }
    let floats = tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    let (dtype, elements) = match tensor.dtype() {
        Dtype::F32 => (DType::F32, floats.map(Literal::Float).collect()),
        Dtype::I64 => (DType::I64, integers!(i64)),
        Dtype::I32 => (DType::I32, integers!(i32)),
        Dtype::I8 => (DType::I8, integers!(i8)),
        Dtype::U8 => (DType::U8, integers!(u8)),
        _ => (DType::Bool, integers!(u8)),
    };
    Some(Value { dtype, shape: tensor.shape().to_vec(), elements })
}

/// The points at which the answer is not PyTorch's. `docs/pytorch.md` lists them.
fn may_differ(key: &str, operands: &[Literal]) -> bool {
    let x = Vec::from_iter(operands.iter().map(|x| x.as_f32()));
    let has = |test: fn(&f32) -> bool| x.iter().any(test);
    let (name, is_gradient) = (key.split('.').nth(1).unwrap(), key.contains(".grad."));
    match (name, is_gradient) {
        // PyTorch's is NaN, zero or the upstream gradient, as its formula happens to give.
        ("elu" | "hardsigmoid" | "hardswish" | "clamp_high", true) => has(|x| x.is_nan()),
        ("prod" | "cumprod" | "var" | "max_pool", true) => has(|x| !x.is_finite()),
        // PyTorch gives NaN in place of a limit or of a finite number.
        ("logaddexp", true) => x[0].is_infinite() && x[0] == x[1],
        ("binary_cross_entropy", false) => x[0] == f32::NEG_INFINITY,
        ("kl_div", true) => key.ends_with('1') && x[1] == 0.0,
        // Between equal limits PyTorch gives neither of them the gradient.
        ("clamp_low", true) => key.ends_with('1') && x[1] == 1.0,
        // PyTorch's CPU kernels square in f64.
        ("var", false) => x == [1e30; 3],
        ("std", _) => has(|x| x.abs() >= 1e30 || x.is_nan()),
        _ => false,
    }
}

fn agree(got: Literal, wanted: Literal) -> bool {
    match (got, wanted) {
        (Literal::Float(a), Literal::Float(b)) if b.is_finite() => {
            (a - b).abs() <= 1e-6 + 1e-5 * b.abs()
        }
        (Literal::Float(a), Literal::Float(b)) if b.is_nan() => a.is_nan(),
        _ => got == wanted,
    }
}

fn agree_with_pytorch(backend: Backend) {
    let file =
        SafeTensors::deserialize(include_bytes!("../../cases/singular.safetensors")).unwrap();
    let mut recording = Recording::begin(Precision::F32);
    let mut calls = Vec::new();
    for (family, operations) in FAMILIES {
        let inputs = Vec::from_iter((0..).map_while(|n| read(&file, &format!("{family}.in.{n}"))));
        recording.begin_entry(family, false);
        let declare = |x: &Value| recording.input("x", x.dtype, x.shape.clone());
        let operands = Vec::from_iter(inputs.iter().map(declare));
        let mut results = Vec::new();
        for (name, operation) in operations {
            let out = operation(operands[0], operands[operands.len() - 1]);
            results.push((format!("{family}.{name}.out"), out));
            if out.dtype().is_float() && inputs[0].dtype.is_float() {
                let flat = out.reshape(-1);
                let total = (flat * (Tensor::arange(flat.size(0)) % 3 + 1)).sum_all();
                let gradients = grad(total, operands.clone()).into_iter().enumerate();
                results.extend(gradients.map(|(n, g)| (format!("{family}.{name}.grad.{n}"), g)));
            }
        }
        let (keys, results): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        recording.end_entry(&results);
        calls.push((inputs, keys));
    }
    let module = recording.finish(vec!["case".to_owned()]).unwrap();
    let mut model = backend.build(Recorded::builder(program(&module, backend)));

    let mut unchecked =
        BTreeSet::from_iter(file.names().into_iter().filter(|k| !k.contains(".in.")));
    let mut failures = Vec::new();
    for (entry, (inputs, keys)) in calls.iter().enumerate() {
        for (key, got) in keys.iter().zip(model.call(&module.schema, entry, inputs).unwrap()) {
            let wanted = read(&file, key).unwrap_or_else(|| panic!("PyTorch has no {key}"));
            assert_eq!(got.dtype, wanted.dtype, "the type of {key}");
            assert!(wanted.shape.ends_with(&got.shape), "{key} is {:?}", got.shape);
            unchecked.remove(key.as_str());
            let (count, points) = (got.elements.len(), inputs[0].shape[0]);
            let mut wrong = Vec::new();
            for (at, &value) in got.elements.iter().enumerate() {
                let answers = Vec::from_iter(wanted.elements[at..].iter().step_by(count).copied());
                let operands = inputs.iter().flat_map(|input| {
                    input.elements.chunks(input.elements.len() / points).nth(at * points / count)
                });
                let operands = Vec::from_iter(operands.flatten().copied());
                if !answers.iter().any(|&answer| agree(value, answer))
                    && !may_differ(key, &operands)
                {
                    let place = at % (count / points);
                    wrong.push(format!("{operands:?}[{place}] gives {value:?}, not {answers:?}"));
                }
            }
            if !wrong.is_empty() {
                let some = Vec::from_iter(wrong.iter().step_by(wrong.len().div_ceil(5)).cloned());
                failures.push(format!("{key}, {} points:\n  {}", wrong.len(), some.join("\n  ")));
            }
        }
    }
    assert!(unchecked.is_empty(), "no operation has {unchecked:?}");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

on_each_device!(agree_with_pytorch);
