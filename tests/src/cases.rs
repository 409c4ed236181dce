//! Tensor functions that are compiled together, and compared with the reference interpreter.

use tensorweld_ir::interpret::Interpreter;
use tensorweld_ir::{
    DType, Literal, Module, Precision, Recording, Role, Schema, Shape, Slot, Tensor,
};
use tensorweld_runtime::embed::Program;

use crate::{Backend, Recorded, Value, program};

const SEED: u64 = 7;

/// A module in the making, with an entry point for each case.
pub struct Cases {
    recording: Recording,
    precision: Precision,
    /// For each case and input, the bound of its integers.
    bounds: Vec<Vec<i64>>,
    /// What is done to the module before it is compiled, but not before it is interpreted.
    pass: fn(&Module) -> Module,
}

/// Declares a case's inputs, which are filled with random values.
pub struct Inputs<'a> {
    recording: &'a mut Recording,
    bounds: Vec<i64>,
}

impl Inputs<'_> {
    /// From -2 to 2.
    pub fn floats(&mut self, shape: impl Into<Shape>) -> Tensor {
        self.of(DType::F32, shape)
    }

    /// Integers are below 100, or 2 for a bool.
    pub fn of(&mut self, dtype: DType, shape: impl Into<Shape>) -> Tensor {
        self.declare(dtype, shape, if dtype == DType::Bool { 2 } else { 100 })
    }

    pub fn indices(&mut self, shape: impl Into<Shape>, bound: i64) -> Tensor {
        self.declare(DType::I64, shape, bound)
    }

    fn declare(&mut self, dtype: DType, shape: impl Into<Shape>, bound: i64) -> Tensor {
        self.bounds.push(bound);
        self.recording.input(&format!("x{}", self.bounds.len()), dtype, shape)
    }
}

impl Cases {
    pub fn new(precision: Precision) -> Cases {
        Cases {
            recording: Recording::begin(precision),
            precision,
            bounds: Vec::new(),
            pass: Module::clone,
        }
    }

    /// Has the checks run what `pass` makes of the module.
    pub fn after(self, pass: fn(&Module) -> Module) -> Cases {
        Cases { pass, ..self }
    }

    /// Makes these, created since `new`, the model's weights. It must come before any case.
    pub fn weights(&mut self, slots: impl IntoIterator<Item = Slot>) {
        let named = slots.into_iter().enumerate().map(|(i, slot)| (format!("w{i}"), slot));
        self.recording.name_state(vec![named.collect()]);
    }

    pub fn add<R: IntoIterator<Item = Tensor>>(
        &mut self,
        name: &str,
        case: impl FnOnce(&mut Inputs) -> R,
    ) {
        self.recording.begin_entry(name, true);
        let mut inputs = Inputs { recording: &mut self.recording, bounds: Vec::new() };
        let outputs: Vec<Tensor> = case(&mut inputs).into_iter().collect();
        self.bounds.push(inputs.bounds);
        self.recording.end_entry(&outputs);
    }

    pub fn module(self) -> Module {
        self.recording.finish(vec!["case".to_owned()]).unwrap()
    }

    /// Calls each case with its run-time sizes at their bounds, in between, at one and at zero, and
    /// compares results and state with the interpreter's.
    pub fn check(self, backend: Backend) {
        self.check_at(backend, |schema, _, entry| {
            let mut shapes = schema.entries[entry].inputs.iter().flat_map(|input| &input.shape);
            let is_fixed = shapes.all(|size| size.as_const().is_some());
            let choices: [fn(i64) -> i64; 4] =
                [|max| max, |max| ((max * 2 / 3) | 1).min(max), |max| max.min(1), |_| 0];
            let call = |choose: &fn(i64) -> i64| {
                schema.sizes.iter().map(|size| choose(size.max)).collect()
            };
            choices[..if is_fixed { 1 } else { 4 }].iter().map(call).collect()
        });
    }

    /// Compares one backend with another at the sizes' bounds, for cases too large to interpret.
    pub fn compare(mut self, backends: [Backend; 2]) {
        let (precision, bounds) = (self.precision, std::mem::take(&mut self.bounds));
        let module = self.module();
        let mut models =
            backends.map(|own| own.build(Recorded::builder(program(&module, own)).seed(SEED)));
        let mut random = fastrand::Rng::with_seed(SEED);
        for (entry, signature) in module.schema.entries.iter().enumerate() {
            let inputs =
                Vec::from_iter(signature.inputs.iter().zip(&bounds[entry]).map(|(spec, bound)| {
                    let shape = spec.shape.iter().map(|size| size.at_bounds() as usize).collect();
                    random_value(&mut random, spec.dtype, shape, *bound)
                }));
            let [got, wanted] =
                models.each_mut().map(|own| own.call(&module.schema, entry, &inputs).unwrap());
            for (number, (got, wanted)) in got.iter().zip(&wanted).enumerate() {
                let verdict = difference(got, &wanted.elements, precision);
                assert_eq!(verdict, Ok(()), "result {number} of {}", signature.name);
            }
        }
    }

    /// Like [`check`](Self::check), at the sizes that `calls` gives for each entry point of the
    /// program. Each call has a value for every size of the schema.
    pub fn check_at(
        mut self,
        backend: Backend,
        calls: impl Fn(&Schema, &Program, usize) -> Vec<Vec<i64>>,
    ) {
        let (precision, bounds) = (self.precision, std::mem::take(&mut self.bounds));
        let (pass, module) = (self.pass, self.module());
        let (schema, program) = (&module.schema, program(&pass(&module), backend));
        let mut model = backend.build(Recorded::builder(program).seed(SEED));
        let mut reference = Interpreter::new(&module, SEED as i64).unwrap();
        let mut random = fastrand::Rng::with_seed(SEED);
        let mut failures = Vec::new();
        for (entry, signature) in schema.entries.iter().enumerate() {
            for call in calls(schema, program, entry) {
                let size = |name: &str| {
                    call[schema.sizes.iter().position(|size| size.name == name).unwrap()]
                };
                if signature.requirements.iter().any(|needed| needed.value.eval_sizes(&size) < 0) {
                    continue;
                }
                let inputs: Vec<Value> = (signature.inputs.iter().zip(&bounds[entry]))
                    .map(|(spec, bound)| {
                        let shape =
                            spec.shape.iter().map(|e| e.eval_sizes(&size) as usize).collect();
                        random_value(&mut random, spec.dtype, shape, *bound)
                    })
                    .collect();
                let shapes: Vec<_> = inputs.iter().map(|input| &input.shape).collect();
                let elements: Vec<_> = inputs.iter().map(|input| input.elements.clone()).collect();
                let wanted = reference.call(entry, &size, &elements).expect("indices are in range");
                let mut compare = || -> Result<(), String> {
                    let got = model.call(schema, entry, &inputs).map_err(|e| e.to_string())?;
                    for (number, (got, wanted)) in got.iter().zip(&wanted).enumerate() {
                        difference(got, wanted, precision)
                            .map_err(|why| format!("result {number}: {why}"))?;
                    }
                    for (state, spec) in schema
                        .states
                        .iter()
                        .enumerate()
                        .filter(|(_, s)| matches!(s.role, Role::Group(_)))
                    {
                        let got = model.state(schema, state).map_err(|e| e.to_string())?;
                        difference(&got, &reference.states[state], precision)
                            .map_err(|why| format!("{}: {why}", spec.tensor.name))?;
                    }
                    Ok(())
                };
                if let Err(why) = compare() {
                    failures.push(format!("{} of {shapes:?}: {why}", signature.name));
                }
            }
        }
        assert!(
            failures.is_empty(),
            "{backend:?} differs from the interpreter:\n{}",
            failures.join("\n")
        );
    }
}

fn random_value(random: &mut fastrand::Rng, dtype: DType, shape: Vec<usize>, bound: i64) -> Value {
    let mut element = || match dtype.is_float() {
        true => Literal::of(random.f64() * 4.0 - 2.0, dtype),
        false => Literal::Int(random.i64(0..bound)),
    };
    Value { dtype, elements: (0..shape.iter().product()).map(|_| element()).collect(), shape }
}

fn difference(got: &Value, wanted: &[Literal], precision: Precision) -> Result<(), String> {
    let tolerance = match (got.dtype, precision) {
        (DType::BF16, _) | (DType::F32 | DType::F16, Precision::Bf16) => 2e-2,
        (DType::F16, _) | (DType::F32, Precision::Tf32) => 4e-3,
        (DType::F32, _) => 2e-5,
        _ if got.elements == wanted => return Ok(()),
        _ => {
            let at = got.elements.iter().zip(wanted).position(|(got, wanted)| got != wanted);
            return Err(at.map_or("the length is wrong".to_owned(), |at| {
                format!("element {at} is {:?}, not {:?}", got.elements[at], wanted[at])
            }));
        }
    };
    let floats = |elements: &[Literal]| elements.iter().map(|x| x.as_f32()).collect::<Vec<_>>();
    float_difference(&floats(&got.elements), &floats(wanted), tolerance)
}

/// Sums cancel, so an error is measured against the typical size of the elements as well as its own.
fn float_difference(got: &[f32], wanted: &[f32], tolerance: f32) -> Result<(), String> {
    if got.len() != wanted.len() {
        return Err(format!("there are {} elements, not {}", got.len(), wanted.len()));
    }
    let squares: f64 = wanted.iter().filter(|x| x.is_finite()).map(|&x| f64::from(x).powi(2)).sum();
    let typical = (squares / wanted.len() as f64).sqrt() as f32;
    let agree = |(&got, &wanted): (&f32, &f32)| match wanted.is_finite() {
        true => (got - wanted).abs() <= tolerance * (wanted.abs() + typical),
        false => got == wanted || got.is_nan() && wanted.is_nan(),
    };
    let mut wrong = got.iter().zip(wanted).enumerate().filter(|&(_, pair)| !agree(pair));
    wrong.next().map_or(Ok(()), |(at, (got, wanted))| {
        Err(format!(
            "element {at} is {got:e}, not {wanted:e}, and {} more are wrong",
            wrong.count()
        ))
    })
}

#[track_caller]
pub fn assert_close(what: &str, got: &[f32], wanted: &[f32], tolerance: f32) {
    if let Err(why) = float_difference(got, wanted, tolerance) {
        panic!("{what}: {why}");
    }
}
