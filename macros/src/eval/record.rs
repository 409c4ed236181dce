//! Evaluates `#[init]` and each entry point into a module of graphs.

use tensorweld_ir::record::{Digest, state_name};
use tensorweld_ir::{Buffer, Diagnostic, Module, Precision, Recording, Slot, Tensor};

use super::place::Place;
use super::value::{Kind, Value};
use super::{Evaluator, Exit, Flow, Location, MAX_STEPS, Problem, fail};
use crate::ast::{Argument, Entry, Init, Loc, Path, Program};
use crate::error::with_help;
use crate::syntax::Part;

/// A module with its digest and the location of each of its sites, or why there is none.
pub type Outcome = Result<(Module, Digest, Vec<Location>), Vec<Problem>>;

/// `variant` is the number of `#[init]`'s argument, if it takes one.
pub fn record(program: &Program, precision: Precision, variant: usize) -> Outcome {
    let mut evaluator = Evaluator::new(program);
    let mut recording = Recording::begin(precision);
    evaluator.stamp();
    let state = match &program.init {
        Some(init) => {
            evaluator.attempt(init.function.loc, |e| e.init(init, variant, &mut recording))
        }
        None => Some(Vec::new()),
    };
    let (mut complete, mut parts) = (state.is_some(), Vec::new());
    if let Some(state) = &state {
        for entry in &program.entries {
            let run = |e: &mut Evaluator| e.entry(entry, state, &mut recording);
            let lengths = evaluator.attempt(entry.function.loc, run);
            complete &= lengths.is_some();
            parts.extend(lengths);
        }
    }

    let mistakes = tensorweld_ir::record::mistakes();
    let digest = recording.take_digest().thinned();
    let mut diagnostics = match recording.finish(Vec::new()) {
        Ok(mut module) if complete && evaluator.problems.is_empty() => {
            module.schema.entries.iter_mut().zip(parts).for_each(|(own, parts)| own.parts = parts);
            return Ok((module, digest, evaluator.locations));
        }
        outcome => outcome.err().unwrap_or_default(),
    };
    if !complete || !evaluator.problems.is_empty() {
        // What `finish` says about the whole model is false if part of it never ran.
        diagnostics.truncate(mistakes);
    }
    let mut problems = evaluator.problems;
    problems.extend(diagnostics.into_iter().map(|Diagnostic { message, help, site }| Problem {
        message: help.map_or(message.clone(), |help| with_help(message, help)),
        location: evaluator.locations[site.0 as usize],
    }));
    problems.sort_by_key(|problem| problem.location.model.0);
    Err(problems)
}

impl Evaluator<'_> {
    /// Runs one of the functions that the host calls, with a full allowance of steps.
    fn attempt<T>(&mut self, loc: Loc, run: impl FnOnce(&mut Self) -> Flow<T>) -> Option<T> {
        self.fuel = MAX_STEPS;
        let result = match run(self) {
            Err(Exit::OutOfFuel) => Err(self.out_of_fuel(loc)),
            result => result,
        };
        self.locate(result, loc).ok()
    }

    fn call_path(&mut self, function: &Path, arguments: Vec<Value>) -> Flow<Value> {
        self.visit(function.loc);
        let callee = self.global(function)?;
        self.call(&callee, arguments)
    }

    /// Returns the groups of state.
    fn init(&mut self, init: &Init, variant: usize, recording: &mut Recording) -> Flow<Vec<Value>> {
        let variants = init.variants.as_ref().ok_or(Exit::Reported)?;
        let argument = variants.get(variant).map(|path| self.global(path)).transpose()?;
        let result = self.call_path(&init.function, Vec::from_iter(argument))?;
        let groups = if init.returns_tuple { result.get()? } else { vec![result] };
        let mut named = Vec::new();
        for (index, (group, type_name)) in groups.iter().zip(&init.type_names).enumerate() {
            let members = self
                .state_in(group)?
                .into_iter()
                .map(|(path, state)| Ok((state_name(index, type_name, &path), slot(state)?)));
            named.push(members.collect::<Flow<_>>()?);
        }
        recording.name_state(named);
        Ok(groups)
    }

    /// Returns the entry point's [`Signature::parts`](tensorweld_ir::Signature::parts).
    fn entry(
        &mut self,
        entry: &Entry,
        state: &[Value],
        recording: &mut Recording,
    ) -> Flow<Vec<usize>> {
        recording.begin_entry(&entry.function.to_string(), entry.training);
        let arguments = self.enter(self.frame.clone(), |this| {
            entry.arguments.iter().map(|own| this.argument(own, state, recording)).collect()
        })?;
        let result = self.call_path(&entry.function, arguments)?;
        let values: Vec<Value> = if entry.returns_tuple { result.get()? } else { vec![result] };
        if values.len() != entry.parts.len() {
            fail!("expected {} results, found {}", entry.parts.len(), values.len());
        }
        let mut parts: Vec<Vec<Tensor>> = Vec::new();
        for (value, part) in values.into_iter().zip(&entry.parts) {
            parts.push(match part {
                Part::Tensor => vec![value.get()?],
                Part::List => of_one_type(value.get()?)?,
            });
        }
        self.stamp();
        recording.end_entry(&parts.concat());
        Ok(parts.iter().map(Vec::len).filter(|_| entry.parts.contains(&Part::List)).collect())
    }

    fn argument(
        &mut self,
        own: &Argument,
        state: &[Value],
        recording: &mut Recording,
    ) -> Flow<Value> {
        match own {
            Argument::State(group, name) => {
                let value = state.get(*group).cloned().unwrap_or(Value::Failed);
                self.frame
                    .locals
                    .extend(name.clone().map(|name| (name, Place::new(value.clone()))));
                Ok(value)
            }
            Argument::Input(name, ty) => {
                let shape = self.dims(ty)?;
                self.visit(ty.loc);
                self.stamp();
                Ok(recording.input(name, ty.dtype, shape).into())
            }
        }
    }

    /// Every `Param` and `Buffer` inside `value`, with its field path.
    pub(super) fn state_in(&mut self, value: &Value) -> Flow<Vec<(String, Value)>> {
        let mut found = Vec::new();
        let mut pending = vec![(String::new(), value.clone())];
        while let Some((path, value)) = pending.pop() {
            self.spend(1)?;
            match value.load() {
                state @ (Value::Param(_) | Value::Buffer(_)) => found.push((path, state)),
                Value::Compound(kind, fields) => {
                    pending.extend(fields.iter().enumerate().rev().map(|(index, field)| {
                        let path = match kind {
                            Kind::Option => path.clone(),
                            _ => joined(&path, &kind.field_name(index)),
                        };
                        (path, field.clone())
                    }));
                }
                #[cfg(feature = "onnx")]
                Value::Onnx(network) => {
                    let params =
                        network.named_params().iter().map(|(name, own)| (name, (*own).into()));
                    let buffers = network.named_buffers().map(|(name, own)| (name, (*own).into()));
                    found.extend(
                        params.chain(buffers).map(|(name, own)| (joined(&path, name), own)),
                    );
                }
                _ => {}
            }
        }
        Ok(found)
    }
}

/// The host gets a `Vec` of tensors as a `Vec` of one type of array.
fn of_one_type(list: Vec<Tensor>) -> Flow<Vec<Tensor>> {
    let dtypes =
        Vec::from_iter(list.iter().filter(|own| !own.is_poisoned()).map(|own| own.dtype()));
    match dtypes.iter().find(|dtype| **dtype != dtypes[0]) {
        None => Ok(list),
        Some(other) => fail!(
            "a returned `Vec` has one element type, not {} and {other}\n\
             help: convert them with `to_dtype`, or return a tuple",
            dtypes[0]
        ),
    }
}

fn joined(path: &str, field: &str) -> String {
    if path.is_empty() { field.to_owned() } else { format!("{path}.{field}") }
}

fn slot(state: Value) -> Flow<Slot> {
    match state {
        Value::Param(param) => Ok(param.slot()),
        buffer => buffer.get().map(Buffer::slot),
    }
}
