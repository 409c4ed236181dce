//! Runs a model beside the reference interpreter.

use fastrand::Rng;
use tensorweld_ir::graph::{Graph, Module, Op};
use tensorweld_ir::interpret::{Elements, Interpreter};
use tensorweld_ir::{DType, Expr, Literal, Signature, TensorSpec};

/// The run-time sizes of one call, by name.
#[derive(Clone, Debug, Default)]
pub struct Sizes(pub Vec<(String, i64)>);

impl Sizes {
    pub fn get(&self, name: &str) -> i64 {
        self.0.iter().find(|(own, _)| own == name).expect("every size has a value").1
    }

    pub fn eval(&self, size: Expr) -> i64 {
        size.eval_sizes(&|name| self.get(name))
    }

    pub fn shape(&self, tensor: &TensorSpec) -> Vec<usize> {
        tensor.shape.iter().map(|&size| self.eval(size) as usize).collect()
    }

    pub fn count(&self, tensor: &TensorSpec) -> usize {
        self.shape(tensor).iter().product()
    }
}

/// A way to run a module, initialised with the seed zero.
pub trait Subject {
    /// The outputs, or `None` if an index was out of range.
    fn call(&mut self, entry: usize, sizes: &Sizes, inputs: &[Elements]) -> Option<Vec<Elements>>;

    fn state(&mut self, state: usize) -> Elements;
}

impl Subject for Interpreter<'_> {
    fn call(&mut self, entry: usize, sizes: &Sizes, inputs: &[Elements]) -> Option<Vec<Elements>> {
        Interpreter::call(self, entry, &|name| sizes.get(name), inputs).ok()
    }

    fn state(&mut self, state: usize) -> Elements {
        self.states[state].clone()
    }
}

/// Floats within ±2, and integers from 0 to 4.
pub fn random_inputs(signature: &Signature, sizes: &Sizes, rng: &mut Rng) -> Vec<Elements> {
    let mut element = |dtype: DType| match dtype {
        DType::Bool => Literal::Int(rng.i64(0..2)),
        _ if dtype.is_float() => Literal::of(rng.f64() * 4.0 - 2.0, dtype),
        _ => Literal::Int(rng.i64(0..5)),
    };
    let input = |spec: &TensorSpec| (0..sizes.count(spec)).map(|_| element(spec.dtype)).collect();
    signature.inputs.iter().map(input).collect()
}

/// Calls each entry point at the largest sizes, at random ones and at 1 and 0, and panics if an
/// output or a state differs from the interpreter's by more than rounding.
pub fn compare(module: &Module, subject: &mut dyn Subject, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut reference = Interpreter::new(module, 0).expect("`#[init]` has no bad index");
    let nodes =
        || module.entries.iter().flat_map(Graph::with_bodies).flat_map(|graph| &graph.nodes);
    let (tolerance, rounding) =
        if nodes().any(|node| matches!(node.dtype, DType::BF16 | DType::F16)) {
            (4e-2, 2f64.powi(-7))
        } else if nodes().any(|node| matches!(node.op, Op::Matmul { tf32: true, .. })) {
            (1e-2, 2f64.powi(-10))
        } else {
            (5e-4, 2f64.powi(-18))
        };
    for round in 0..4 {
        let choose = |size: &tensorweld_ir::SizeSpec| {
            let choices =
                [size.max, rng.i64(1..=size.max), rng.i64(1..=2.min(size.max)), rng.i64(0..=1)];
            (size.name.clone(), choices[round])
        };
        let sizes = Sizes(module.schema.sizes.iter().map(choose).collect());
        for (entry, signature) in module.schema.entries.iter().enumerate() {
            if signature.requirements.iter().any(|needed| sizes.eval(needed.value) < 0) {
                continue;
            }
            let inputs = random_inputs(signature, &sizes, &mut rng);
            // What rounding can do to a result shows when the arguments and the state are disturbed.
            let mut disturbed = Interpreter::new(module, 0).expect("`#[init]` has no bad index");
            let mut disturb = |(elements, spec): (&Elements, &TensorSpec)| {
                let mut each = |x: Literal| {
                    Literal::of(
                        f64::from(x.as_f32()) * (1.0 + rounding * (rng.f64() * 2.0 - 1.0)),
                        spec.dtype,
                    )
                };
                Vec::from_iter(
                    elements.iter().map(|&x| if spec.dtype.is_float() { each(x) } else { x }),
                )
            };
            let specs = module.schema.states.iter().map(|state| &state.tensor);
            disturbed.states = reference.states.iter().zip(specs).map(&mut disturb).collect();
            let nearby = Vec::from_iter(inputs.iter().zip(&signature.inputs).map(disturb));
            let nearby = Subject::call(&mut disturbed, entry, &sizes, &nearby);
            let wanted = Subject::call(&mut reference, entry, &sizes, &inputs);
            let got = subject.call(entry, &sizes, &inputs);
            let call = format!("`{}` in round {round} with {sizes:?}", signature.name);
            assert_eq!(got.is_some(), wanted.is_some(), "the verdicts on indices of {call} differ");
            for (number, (got, wanted)) in
                got.iter().flatten().zip(wanted.iter().flatten()).enumerate()
            {
                let what = format!("output {number} of {call}");
                assert_close(got, wanted, tolerance, &what);
                if let Some(nearby) = &nearby {
                    assert_relatively_close(got, wanted, &nearby[number], tolerance, &what);
                }
            }
            for (number, state) in module.schema.states.iter().enumerate() {
                let (got, what) =
                    (subject.state(number), format!("`{}` after {call}", state.tensor.name));
                assert_close(&got, &reference.states[number], tolerance, &what);
                // Starting each call alike keeps rounding from growing over the calls.
                reference.states[number] = got;
            }
        }
    }
}

/// Floats may differ by `tolerance` times the largest of them, or of one.
pub fn assert_close(got: &[Literal], wanted: &[Literal], tolerance: f32, what: &str) {
    assert_eq!(got.len(), wanted.len(), "the length of {what}");
    let finite = wanted.iter().map(|x| x.as_f32().abs()).filter(|x| x.is_finite());
    let allowed = tolerance * finite.fold(1.0, f32::max);
    for (at, pair) in got.iter().zip(wanted).enumerate() {
        let agrees = match pair {
            (Literal::Float(a), Literal::Float(b)) => {
                a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= allowed
            }
            (a, b) => a == b,
        };
        assert!(agrees, "element {at} of {what} is {:?}, not {:?}", pair.0, pair.1);
    }
}

/// The error's norm must be small beside the result's own, however small that is, or else be what
/// rounding explains: a few times the distance to `nearby`.
fn assert_relatively_close(
    got: &[Literal],
    wanted: &[Literal],
    nearby: &[Literal],
    tolerance: f32,
    what: &str,
) {
    let distance = |other: &mut dyn Iterator<Item = f32>| {
        let differences = wanted.iter().zip(other).map(|(x, y)| f64::from(x.as_f32() - y));
        let squares: f64 = differences.filter(|x| x.is_finite()).map(|x| x * x).sum();
        (squares / wanted.len().max(1) as f64).sqrt()
    };
    let [error, noise] = [got, nearby].map(|other| distance(&mut other.iter().map(|x| x.as_f32())));
    let size = distance(&mut std::iter::repeat(0.0));
    // A result that cancels to exactly zero has neither a size nor noise.
    let allowed = f64::from(tolerance) * if size < 1e-6 { 1e-2 } else { size } + 8.0 * noise;
    assert!(
        error <= allowed,
        "{what} is off by {error:e}, with a size of {size:e} and noise of {noise:e}"
    );
}
