//! Evaluates `#[init]` and each entry point into a module of graphs.

use tensorweld_ir::record::{Digest, state_name};
use tensorweld_ir::{Buffer, Diagnostic, Module, Precision, Recording, Slot, Tensor};

use super::value::{Kind, Value};
use super::{Evaluator, Exit, Flow, Location, MAX_STEPS, Problem};
use crate::ast::{Argument, Entry, Init, Loc, Path, Program};
use crate::error::with_help;

/// A module with its digest and the location of each of its sites, or why there is none.
pub type Outcome = Result<(Module, Digest, Vec<Location>), Vec<Problem>>;

pub fn record(program: &Program, precision: Precision) -> Outcome {
    let mut evaluator = Evaluator::new(program);
    let mut recording = Recording::begin(precision);
    evaluator.stamp();
    let state = match &program.init {
        Some(init) => evaluator.attempt(init.function.loc, |e| e.init(init, &mut recording)),
        None => Some(Vec::new()),
    };
    let mut complete = state.is_some();
    if let Some(state) = &state {
        for entry in &program.entries {
            let run = |e: &mut Evaluator| e.entry(entry, state, &mut recording);
            complete &= evaluator.attempt(entry.function.loc, run).is_some();
        }
    }

    let mistakes = tensorweld_ir::record::mistakes();
    let digest = recording.take_digest().thinned();
    let mut diagnostics = match recording.finish(Vec::new()) {
        Ok(module) if complete && evaluator.problems.is_empty() => {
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
    fn init(&mut self, init: &Init, recording: &mut Recording) -> Flow<Vec<Value>> {
        let result = self.call_path(&init.function, Vec::new())?;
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

    fn entry(&mut self, entry: &Entry, state: &[Value], recording: &mut Recording) -> Flow<()> {
        recording.begin_entry(&entry.function.to_string(), entry.training);
        let mut arguments = Vec::new();
        for argument in &entry.arguments {
            arguments.push(match argument {
                Argument::State(group) => state.get(*group).cloned().unwrap_or(Value::Failed),
                Argument::Input(name, ty) => {
                    let shape = self.dims(ty)?;
                    self.visit(ty.loc);
                    self.stamp();
                    recording.input(name, ty.dtype, shape).into()
                }
            });
        }
        let outputs: Vec<Tensor> = match self.call_path(&entry.function, arguments)? {
            tuple @ Value::Compound(Kind::Tuple, _) => tuple.get()?,
            tensor => vec![tensor.get()?],
        };
        self.stamp();
        recording.end_entry(&outputs);
        Ok(())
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

fn joined(path: &str, field: &str) -> String {
    if path.is_empty() { field.to_owned() } else { format!("{path}.{field}") }
}

fn slot(state: Value) -> Flow<Slot> {
    match state {
        Value::Param(param) => Ok(param.slot()),
        buffer => buffer.get().map(Buffer::slot),
    }
}
