//! The check of a built model against its source.

use std::io::Write;
use std::process::Command;

use tensorweld::{Device, ErrorKind, Result};
use tensorweld_ir::record::Digest;
use tensorweld_ir::{DType, Precision, Recording, Tensor};

/// The evaluator cannot see this, so rustc alone takes the other branch of a `matches!` below.
macro_rules! matches {
    ($value:expr, $pattern:pat) => {
        !std::matches!($value, $pattern)
    };
}

#[tensorweld::model]
mod other_number {
    use tensorweld::prelude::*;

    #[forward]
    fn sound(x: Tensor![f32; 2]) -> Tensor {
        x + 1.0
    }

    #[forward]
    fn scaled(x: Tensor![f32; 2]) -> Tensor {
        let y = x.tanh();
        let y = y * if matches!(1, 1) { 0.25 } else { 0.2501 }; // other_number
        y.exp() + x
    }
}

#[tensorweld::model]
mod other_start {
    use tensorweld::prelude::*;

    #[init]
    fn init() -> (Param, Buffer) {
        let weight = Param::new(Tensor::randn(2));
        let start = Tensor::full(2, if matches!(1, 1) { 1e-20 } else { 0.0 }); // other_start
        (weight, Buffer::new(start))
    }

    #[forward]
    fn read(weight: &Param, offset: &Buffer) -> Tensor {
        weight.get() + offset.get()
    }
}

#[tensorweld::model]
mod lost_assignment {
    use tensorweld::prelude::*;

    #[forward]
    fn run(x: Tensor![f32; 2]) -> Tensor {
        let mut h = x;
        let next = h.tanh(); // lost_assignment
        if !matches!(1, 1) {
            h = next;
        }
        h
    }
}

#[tensorweld::model]
mod lost_write {
    use tensorweld::prelude::*;

    #[init]
    fn init() -> Buffer {
        Buffer::new(Tensor::zeros(2))
    }

    #[forward]
    fn keep(last: &Buffer, x: Tensor![f32; 2]) {
        if matches!(1, 1) {
            last.set(x); // lost_write
        }
    }
}

#[tensorweld::model]
mod lost_freeze {
    use tensorweld::prelude::*;

    #[init]
    fn init() -> Param {
        let weight = Param::new(Tensor::zeros(2)); // lost_freeze
        if matches!(1, 1) {
            weight.freeze();
        }
        weight
    }

    #[forward]
    fn read(weight: &Param) -> Tensor {
        weight.get()
    }
}

#[tensorweld::model]
mod other_body {
    use tensorweld::prelude::*;

    #[forward]
    fn run(x: Tensor![f32; 3, 2]) -> Tensor {
        let (last, _) = scan(Tensor::zeros(2), x, |h: Tensor, x: Tensor| {
            let next = h + x;
            let next = if matches!(1, 1) { next.tanh() } else { next.sigmoid() }; // other_body
            (next, next)
        });
        last
    }
}

#[tensorweld::model]
mod panics {
    use tensorweld::prelude::*;

    #[forward]
    fn run(x: Tensor![f32; 2]) -> Tensor {
        let y = x.tanh();
        assert!(matches!(1, 1), "one is not one");
        y.exp() // panics
    }
}

#[tensorweld::model]
mod other_shape {
    use tensorweld::prelude::*;

    #[forward]
    fn run(x: Tensor![f32; 6]) -> Tensor {
        x.reshape((2, if matches!(1, 1) { 3 } else { 4 })) // other_shape
    }
}

/// The message of a failed build, which must name `function` and the line with the comment `mark`.
fn refusal<M: std::fmt::Debug>(built: Result<M>, function: &str, mark: &str) -> String {
    let error = built.unwrap_err();
    let marked = |line: &str| line.ends_with(&format!("// {mark}"));
    let line = include_str!("source.rs").lines().position(marked).unwrap() + 1;
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Miscompiled);
    assert!(message.starts_with(&format!("`{function}`")), "{message}");
    assert!(message.contains(&format!("source.rs:{line}\n")), "not line {line}: {message}");
    message
}

#[test]
fn a_difference_names_its_function_and_line() {
    let cpu = Device::cpu();
    refusal(other_number::Model::new(&cpu), "scaled", "other_number");
    refusal(other_start::Model::new(&cpu), "#[init]", "other_start");
    refusal(lost_assignment::Model::new(&cpu), "run", "lost_assignment");
    refusal(lost_write::Model::new(&cpu), "keep", "lost_write");
    refusal(lost_freeze::Model::new(&cpu), "#[init]", "lost_freeze");
    refusal(other_body::Model::new(&cpu), "run", "other_body");
}

#[test]
fn a_failure_of_the_compiled_rust_is_quoted() {
    let cpu = Device::cpu();
    assert!(refusal(panics::Model::new(&cpu), "run", "panics").contains("one is not one"));
    assert!(refusal(other_shape::Model::new(&cpu), "run", "other_shape").contains("reshape"));
}

#[test]
fn the_verdict_is_kept_and_can_be_skipped() {
    let cpu = Device::cpu();
    for _ in 0..2 {
        assert!(other_number::Model::new(&cpu).is_err());
        let mut model = other_number::Model::builder().check_source(false).build(&cpu).unwrap();
        assert_eq!(model.sound([1.0, 2.0]).unwrap().to_vec().unwrap(), [2.0, 3.0]);
    }
}

#[tensorweld::model]
mod talkative {
    use tensorweld::prelude::*;

    fn bump(count: &mut usize) -> &'static str {
        *count += 1;
        ""
    }

    #[forward]
    fn run(x: Tensor![f32; 2]) -> Tensor {
        let mut count = 0;
        println!("{}", bump(&mut count));
        std::eprintln!("{}", bump(&mut count));
        x * count as f64
    }
}

#[test]
fn the_check_prints_nothing() {
    const NAME: &str = "source::the_check_prints_nothing";
    if std::env::var_os(NAME).is_some() {
        // The first model of an unoptimised build comes with a notice.
        beside_functions::Model::new(&Device::cpu()).unwrap();
        // Printing would also wait for these locks for ever.
        let (mut out, mut err) = (std::io::stdout().lock(), std::io::stderr().lock());
        write!(out, "<<").and(write!(err, "<<")).unwrap();
        talkative::Model::new(&Device::cpu()).unwrap();
        panics::Model::new(&Device::cpu()).unwrap_err();
        write!(out, ">>").and(write!(err, ">>")).unwrap();
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args([NAME, "--exact", "--nocapture"]).env(NAME, "1").output().unwrap();
    for stream in [output.stdout, output.stderr] {
        let text = String::from_utf8(stream).unwrap();
        assert!(text.contains("<<>>"), "{text}");
    }
}

#[tensorweld::model]
mod beside_functions {
    use tensorweld::optim::Sgd;
    use tensorweld::{nn::Linear, prelude::*};

    struct Stage<F> {
        linear: Linear,
        after: F,
    }

    #[allow(clippy::type_complexity)]
    struct Net {
        layers: Vec<(Linear, fn(&Linear, Tensor) -> Tensor)>,
        last: Option<Box<(Box<dyn Fn(Tensor) -> Tensor>, [Param; 1])>>,
        stage: Stage<fn(Tensor) -> Tensor>,
    }

    fn squashed(linear: &Linear, x: Tensor) -> Tensor {
        linear.forward(x).tanh()
    }

    #[init]
    fn init() -> (Net, Sgd) {
        let net = Net {
            layers: vec![(Linear::new(2, 2), squashed)],
            last: Some(Box::new((Box::new(|x| x * 2.0), [Param::new(Tensor::ones(2))]))),
            stage: Stage { linear: Linear::new(2, 2), after: Tensor::relu },
        };
        let optimizer = Sgd::new(net.params());
        (net, optimizer)
    }

    #[train]
    fn learn(net: &Net, optimizer: &Sgd, x: Tensor![f32; 1, 2]) {
        let x = net.layers.iter().fold(x, |x, (linear, apply)| apply(linear, x));
        let x = net.last.iter().fold(x, |x, last| (last.0)(x) * last.1[0].get());
        let x = (net.stage.after)(net.stage.linear.forward(x));
        optimizer.step(x.sum_all().backward(), 0.1);
    }
}

#[test]
fn state_beside_a_function_raises_no_alarm() {
    let mut model = beside_functions::Model::new(&Device::cpu()).unwrap();
    for name in ["layers.0.0.weight", "last.1.0", "stage.linear.bias"] {
        model.get::<f32>(name).unwrap();
    }
}

fn digest(body: impl Fn(Tensor) -> Tensor) -> Digest {
    let mut recording = Recording::begin(Precision::F32);
    recording.begin_entry("f", false);
    let x = recording.input("x", DType::F32, 2);
    recording.end_entry(&[body(x)]);
    recording.take_digest()
}

#[test]
fn another_machines_maths_library_raises_no_alarm() {
    let differ = |a: f64, b: f64| digest(|x| x * a).first_difference(&digest(|x| x * b)).is_some();
    assert!(!differ(0.1f32.into(), 0.1f32.next_up().into()));
    assert!(!differ(0.0, 0.5f64.next_up() - 0.5));
    assert!(!differ(f64::NAN, -f64::NAN));
    assert!(differ(0.1, 0.100001));
    assert!(differ(0.1, -0.1));
    assert!(differ(0.0, 1e-20));
    assert!(differ(0.0, -0.0));
    assert!(differ(1e7, 1e7 + 1.0));
    assert!(differ(f32::MAX.into(), f64::INFINITY));
}

#[test]
fn the_order_of_independent_operations_is_no_difference() {
    let forwards = digest(|x| (x * 2.0).exp() - (x * 3.0).exp());
    let backwards = digest(|x| {
        let (right, _unused) = ((x * 3.0).exp(), x.tanh());
        (x * 2.0).exp() - right
    });
    assert_eq!(forwards.first_difference(&backwards), None);
    let swapped = digest(|x| (x * 3.0).exp() - (x * 2.0).exp());
    assert!(forwards.first_difference(&swapped).is_some());
}
