//! Running one client's commands. Nothing that a client sends is trusted to fit the model.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::http::StatusCode;
use half::{bf16, f16};
use safetensors::Dtype;
use serde_json::{Value, json};
use tensorweld_ir::{DType, TensorSpec};

use super::Service;
use super::board::Run;
use super::routes::Rejection;
use crate::array::Untyped;
use crate::checkpoint::convert;
use crate::element::Plain;
use crate::engine::Engine;
use crate::input::{Argument, Copied, Data, byte_count};
use crate::machine::Machine;
use crate::remote::wire::{self, Action, Answer, Command, Given, Id, Launch, Message, Tensor};
use crate::state::shape_of;
use crate::{Device, Error, Result};

/// A batch is answered once it has run for this long, so that a long one is not taken for silence.
const TURN: Duration = Duration::from_secs(1);
/// Results up to this size go back with their call's answer, where reading them holds nothing up.
const SMALL_RESULTS: usize = 1 << 10;
const MODELS: usize = 64;

pub(super) struct Session {
    device: Device,
    /// The number of the next batch.
    next: u64,
    /// The reply to the one before, in case the client never got it.
    reply: Bytes,
    models: HashMap<Id, Model>,
    arrays: HashMap<Id, Result<(DType, Untyped), Arc<Failure>>>,
}

struct Model {
    machine: Machine,
    run: Arc<Mutex<Run>>,
    /// Until the client has heard of it, later calls are skipped, as on a GPU after a bad index.
    failure: Option<Arc<Failure>>,
    /// The states' bytes that await a commit.
    parts: HashMap<usize, Vec<u8>>,
}

/// The error of a command that the client did not wait for.
struct Failure {
    error: Error,
    is_reported: AtomicBool,
}

impl Failure {
    fn new(error: Error) -> Arc<Failure> {
        Arc::new(Failure { error, is_reported: false.into() })
    }

    fn report(&self) -> Error {
        self.is_reported.store(true, Relaxed);
        self.error.clone()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // The device would keep the arrays' memory for reuse.
        self.arrays.clear();
        self.device.backend().into_iter().for_each(|backend| backend.memory().release_spare());
    }
}

impl Session {
    pub fn new(device: &Device) -> Session {
        let (models, arrays) = Default::default();
        Session { device: device.clone(), next: 0, reply: Bytes::new(), models, arrays }
    }

    /// The reply to a batch. A repeat of the last one gets the same reply, and runs nothing.
    pub fn run(
        &mut self,
        service: &Service,
        number: u64,
        batch: &[u8],
    ) -> Result<Bytes, Rejection> {
        if number == self.next {
            let refused = |error: Error| (StatusCode::BAD_REQUEST, error.to_string());
            let (commands, start) = (wire::decode(batch).map_err(refused)?, Instant::now());
            self.next += 1;
            self.reply = Bytes::new();
            let mut answers: Vec<Message<Answer>> = Vec::new();
            for (command, tensors) in commands {
                answers.push(match self.obey(service, command, tensors) {
                    Ok((value, tensors)) => (Ok(value), tensors),
                    Err(error) => (Err(error.into()), Vec::new()),
                });
                if start.elapsed() > TURN {
                    break;
                }
            }
            self.reply = wire::encode(answers.iter()).map_err(refused)?.into();
        } else if self.next.checked_sub(1) != Some(number) {
            let why = format!("batch {} is next, not {number}", self.next);
            return Err((StatusCode::CONFLICT, why));
        }
        Ok(self.reply.clone())
    }

    fn obey(
        &mut self,
        service: &Service,
        command: Command,
        mut tensors: Vec<Tensor>,
    ) -> Result<Message<Value>> {
        match command {
            Command::Build { model, fingerprint, seed } => {
                if fingerprint.is_empty() || fingerprint != service.recipe.program.fingerprint {
                    return Err(Error::input(
                        "this model differs from the one that the server was built with; build \
                         both programs from the same source",
                    ));
                }
                self.add(service, model, |_| service.recipe.machine(&service.device, seed))?;
            }
            Command::Upload(array) => {
                let upload = |Tensor { dtype, shape, bytes }| {
                    let (dtype, values) = elements(dtype, &bytes)?;
                    Ok((dtype, Untyped::upload(&service.device, dtype, values.bytes(), &shape)?))
                };
                let uploaded = next(&mut tensors).and_then(upload);
                self.arrays.insert(array, uploaded.map_err(Failure::new));
            }
            Command::Download(array) => {
                let held = self.arrays.get(&array).ok_or_else(|| unknown("array"))?;
                let (dtype, array) = held.as_ref().map_err(|failure| failure.report())?;
                return Ok((Value::Null, vec![download(*dtype, array)?]));
            }
            Command::Free(id) => {
                self.arrays.remove(&id);
                self.models.remove(&id);
            }
            Command::Model(model, Action::Call { entry, arguments, results }) => {
                return Ok((Value::Null, self.call(model, entry, &arguments, &tensors, results)?));
            }
            Command::Model(model, Action::Fork(fork)) => {
                self.add(service, fork, |session| session.model(model)?.settled()?.fork())?;
            }
            Command::Model(model, action) => return self.model(model)?.act(action, tensors),
        }
        Ok((Value::Null, Vec::new()))
    }

    fn model(&mut self, id: Id) -> Result<&mut Model> {
        self.models.get_mut(&id).ok_or_else(|| unknown("model"))
    }

    fn add(
        &mut self,
        service: &Service,
        id: Id,
        make: impl FnOnce(&mut Session) -> Result<Machine>,
    ) -> Result<()> {
        if self.models.len() >= MODELS {
            return Err(Error::input(format!("a client may hold at most {MODELS} models")));
        }
        let machine = make(self)?;
        let run = service.board.add(&machine);
        self.models.insert(id, Model { machine, run, failure: None, parts: HashMap::new() });
        Ok(())
    }

    /// Keeps a call's results or its failure, and gives the results if they are small and ready.
    fn call(
        &mut self,
        model: Id,
        entry: usize,
        given: &[Given],
        tensors: &[Tensor],
        first: Id,
    ) -> Result<Vec<Tensor>> {
        let model = self.models.get_mut(&model).ok_or_else(|| unknown("model"))?;
        let schema = model.machine.schema.clone();
        let signature = schema.entries.get(entry).ok_or_else(|| unknown("entry point"))?;
        if given.len() != signature.inputs.len() {
            return Err(wire::malformed("a call has the wrong number of arguments"));
        }
        let specs: Vec<&TensorSpec> = signature.outputs.iter().chain(&signature.taps).collect();
        let ids = (0..specs.len() as Id).map(|place| first.wrapping_add(place));

        let outcome = match model.unreported() {
            Some(failure) => Err(failure),
            None => arguments(&signature.inputs, given, tensors, &self.arrays)
                .and_then(|arguments| model.machine.call(entry, &arguments))
                .map_err(Failure::new),
        };
        let mut results = match outcome {
            Ok(results) => results,
            Err(failure) => {
                self.arrays.extend(ids.map(|id| (id, Err(failure.clone()))));
                return Err(model.failure.insert(failure).error.clone());
            }
        };
        let is_ready = model.machine.memory.queue.is_synchronous();
        Run::record(&model.run, entry, &results, is_ready);
        results.extend(signature.taps.iter().map(|tap| model.machine.taps[&tap.name].1.clone()));
        let results: Vec<_> = specs.iter().map(|spec| spec.dtype).zip(results).collect();
        self.arrays.extend(ids.zip(results.iter().cloned().map(Ok)));

        let bytes: usize = results.iter().map(|(dtype, own)| byte_count(*dtype, &own.shape)).sum();
        let sent = results.iter().filter(|_| is_ready && bytes <= SMALL_RESULTS);
        sent.map(|(dtype, array)| download(*dtype, array)).collect()
    }
}

impl Model {
    fn unreported(&mut self) -> Option<Arc<Failure>> {
        self.failure.take_if(|failure| failure.is_reported.load(Relaxed));
        self.failure.clone()
    }

    /// The machine, unless there is a failure to report first.
    fn settled(&mut self) -> Result<&mut Machine> {
        match self.unreported() {
            Some(failure) => Err(failure.report()),
            None => Ok(&mut self.machine),
        }
    }

    fn state(&self, state: usize) -> Result<(DType, Vec<usize>)> {
        let spec = &self.machine.schema.states.get(state).ok_or_else(|| unknown("state"))?.tensor;
        Ok((spec.dtype, shape_of(spec)))
    }

    fn act(&mut self, action: Action, mut tensors: Vec<Tensor>) -> Result<Message<Value>> {
        let mut value = Value::Null;
        match action {
            Action::Sync => self.settled()?.sync()?,
            Action::Read(state) => {
                let (dtype, shape) = self.state(state)?;
                return Ok((value, vec![Tensor::new(dtype, &shape, self.settled()?.read(state)?)]));
            }
            Action::Part { state, offset } => {
                let ((dtype, shape), part) = (self.state(state)?, next(&mut tensors)?.bytes);
                let bytes = self.parts.entry(state).or_default();
                bytes.truncate(offset);
                if bytes.len() != offset || offset + part.len() > byte_count(dtype, &shape) {
                    return Err(wire::malformed("a part does not fit its state"));
                }
                bytes.extend(part);
            }
            Action::Commit(mut states) => {
                states.sort_unstable();
                states.dedup();
                let parts = std::mem::take(&mut self.parts);
                let bytes = |state| parts.get(&state).map_or(&[][..], Vec::as_slice);
                for &state in &states {
                    let (dtype, shape) = self.state(state)?;
                    let is_bad = |&byte: &u8| byte > 1;
                    if bytes(state).len() != byte_count(dtype, &shape)
                        || (dtype == DType::Bool && bytes(state).iter().any(is_bad))
                    {
                        return Err(wire::malformed("the parts do not make up their state"));
                    }
                }
                let values = Vec::from_iter(states.iter().map(|&state| (state, bytes(state))));
                self.settled()?.replace(&values)?;
            }
            Action::CheckFinite(on) => self.machine.check_finite(on),
            Action::StartProfile => self.machine.start_profile(),
            Action::FinishProfile => {
                value =
                    json!(Vec::from_iter(self.machine.finish_profile().into_iter().map(Launch)));
            }
            Action::Explain => value = self.machine.explain().into(),
            Action::PeakBytes => value = self.machine.peak_bytes().into(),
            Action::KernelCount(entry) if entry < self.machine.schema.entries.len() => {
                value = self.machine.kernel_count(entry).into();
            }
            Action::KernelCount(_) | Action::Call { .. } | Action::Fork(_) => {
                return Err(unknown("entry point"));
            }
        }
        Ok((value, Vec::new()))
    }
}

/// Kernels trust their arguments' types, which the compiler has not checked here.
fn arguments<'a>(
    inputs: &[TensorSpec],
    given: &[Given],
    tensors: &'a [Tensor],
    arrays: &'a HashMap<Id, Result<(DType, Untyped), Arc<Failure>>>,
) -> Result<Vec<Argument<'a>>> {
    let mut tensors = tensors.iter();
    let argument = |(spec, given): (&TensorSpec, &Given)| {
        let (dtype, data, shape) = if let Given::Array(id) = given {
            let held = arrays.get(id).ok_or_else(|| unknown("array"))?;
            let (dtype, array) = held.as_ref().map_err(|failure| failure.error.clone())?;
            (*dtype, Data::Device(array), &*array.shape)
        } else {
            let tensor = tensors.next().ok_or_else(|| wire::malformed("a tensor is missing"))?;
            let (dtype, values) = elements(tensor.dtype, &tensor.bytes)?;
            (dtype, Data::Copied(values), &*tensor.shape)
        };
        if dtype != spec.dtype {
            return Err(Error::input(format!("`{}` is {dtype}, not {}", spec.name, spec.dtype)));
        }
        let length = byte_count(DType::U8, shape);
        Ok(Argument { data, length, shape: (!matches!(given, Given::Flat)).then_some(shape) })
    };
    inputs.iter().zip(given).map(argument).collect()
}

/// The bytes as valid and aligned values.
fn elements(stored: Dtype, bytes: &[u8]) -> Result<(DType, Box<dyn Copied>)> {
    macro_rules! decode {
        ($($type:ty),*) => {$(
            if stored == convert::stored(<$type>::DTYPE) {
                return Ok((<$type>::DTYPE, Box::new(<$type>::decode(bytes)?)));
            }
        )*};
    }
    decode!(f32, bf16, f16, i64, i32, i8, u8, bool);
    Err(wire::malformed(format_args!("no model takes {stored:?}")))
}

fn download(dtype: DType, array: &Untyped) -> Result<Tensor> {
    Ok(Tensor::new(dtype, &array.shape, array.read()?))
}

fn next(tensors: &mut Vec<Tensor>) -> Result<Tensor> {
    tensors.pop().ok_or_else(|| wire::malformed("a tensor is missing"))
}

fn unknown(what: &str) -> Error {
    wire::malformed(format_args!("it names an unknown {what}"))
}
