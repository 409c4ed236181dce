//! A model that a server holds.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use tensorweld_ir::{DType, Schema};

use super::array::{RemoteArray, sized};
use super::link::Connection;
use crate::array::{Storage, Untyped};
use crate::device::Place;
use crate::embed::{Program, parse};
use crate::engine::{Engine, Source};
use crate::input::{Argument, Data, byte_count};
use crate::remote::wire::{self, Action, Command, Given, Id, Launch, Tensor};
use crate::shapes::Shapes;
use crate::state::shape_of;
use crate::{Device, ErrorKind, LaunchProfile, Result};

pub(crate) struct RemoteModel {
    connection: Arc<Connection>,
    id: Id,
    device: Device,
    schema: Arc<Schema>,
    /// How many requests had failed by the user's last `sync`. After another, calls are refused until the
    /// next, so that repeating a step whose fate is unknown cannot apply it twice.
    lapses: Cell<u64>,
    checks_finite: bool,
    taps: BTreeMap<String, (DType, Untyped)>,
    /// For each entry point, the shapes of its last call.
    shapes: Vec<Option<Arc<Shapes>>>,
}

impl RemoteModel {
    pub fn build(connection: &Arc<Connection>, program: &Program, seed: u64) -> Result<Self> {
        let model = RemoteModel::reserve(connection, Arc::new(parse(program.schema)?));
        let fingerprint = program.fingerprint.to_owned();
        connection.ask(Command::Build { model: model.id, fingerprint, seed })?;
        Ok(model)
    }

    /// Exists before the server's does, so that one whose answer is lost is still freed.
    fn reserve(connection: &Arc<Connection>, schema: Arc<Schema>) -> RemoteModel {
        RemoteModel {
            connection: connection.clone(),
            id: connection.ids(1),
            device: Device(Place::Remote(connection.clone())),
            lapses: connection.lapses().into(),
            checks_finite: false,
            taps: BTreeMap::new(),
            shapes: vec![None; schema.entries.len()],
            schema,
        }
    }

    fn ask<T: DeserializeOwned>(&self, action: Action) -> Result<T> {
        let (value, _) = self.connection.ask(Command::Model(self.id, action))?;
        serde_json::from_value(value).map_err(wire::malformed)
    }

    fn queue_call(&mut self, entry: usize, arguments: &[Argument]) -> Result<Vec<Untyped>> {
        self.connection.check_lapses(self.lapses.get())?;
        let signature = &self.schema.entries[entry];
        let shapes = match self.shapes[entry].take().filter(|last| last.fit(arguments)) {
            Some(last) => last,
            None => Arc::new(Shapes::infer(&self.schema, signature, arguments)?),
        };
        self.shapes[entry] = Some(shapes.clone());

        let (mut given, mut tensors) = (Vec::new(), Vec::new());
        for (spec, argument) in signature.inputs.iter().zip(arguments) {
            if let Data::Device(array) = argument.data {
                match &array.storage {
                    Storage::Remote(held) if array.device == self.device => {
                        given.push(Given::Array(held.lend()?));
                    }
                    _ => return Err(array.misplaced(&spec.name, &self.device)),
                }
                continue;
            }
            argument.check_length()?;
            let (flat, bytes) = ([argument.length], argument.host_bytes().to_vec());
            tensors.push(Tensor::new(spec.dtype, argument.shape.unwrap_or(&flat), bytes));
            given.push(argument.shape.map_or(Given::Flat, |_| Given::Shaped));
        }
        let results = self.connection.ids(shapes.outputs.len());
        let action = Action::Call { entry, arguments: given, results };
        let slot = self.connection.post(Command::Model(self.id, action), tensors)?;

        let specs = signature.outputs.iter().chain(&signature.taps).zip(&shapes.outputs);
        let mut arrays = Vec::new();
        for (place, (spec, shape)) in specs.enumerate() {
            let (id, origin) = (results + place as Id, (self.id, slot.clone(), place));
            let held = RemoteArray::result(&self.connection, id, (spec.dtype, shape), origin);
            let storage = Storage::Remote(Arc::new(held));
            arrays.push(Untyped { storage, shape: shape.clone(), device: self.device.clone() });
        }
        let tapped = signature.taps.iter().zip(arrays.split_off(signature.outputs.len()));
        self.taps.extend(tapped.map(|(spec, array)| (spec.name.clone(), (spec.dtype, array))));
        Ok(arrays)
    }
}

impl Engine for RemoteModel {
    fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn call(&mut self, entry: usize, arguments: &[Argument]) -> Result<Vec<Untyped>> {
        let results = (self.queue_call(entry, arguments))
            .map_err(|error| error.during(format_args!("`{}`", self.schema.entries[entry].name)))?;
        // The call is queued, so a lost connection is left for the next one to report.
        match self.checks_finite.then(|| self.sync()) {
            Some(Err(error)) if error.kind() != ErrorKind::Connection => Err(error),
            _ => Ok(results),
        }
    }

    fn sync(&self) -> Result<()> {
        let outcome = self.ask(Action::Sync);
        outcome.and_then(|()| self.connection.check_abandoned(self.id))
    }

    fn resume(&self) {
        self.lapses.set(self.connection.lapses());
    }

    fn read(&mut self, state: usize) -> Result<Vec<u8>> {
        let (_, mut tensors) = self.connection.ask(Command::Model(self.id, Action::Read(state)))?;
        let spec = &self.schema.states[state].tensor;
        let bytes = tensors.pop().map_or_else(Vec::new, |tensor| tensor.bytes);
        sized(bytes, byte_count(spec.dtype, &shape_of(spec)))
    }

    fn write(&mut self, states: &[usize], source: &Source<'_>) -> Result<()> {
        let part_bytes = (self.connection.batch_bytes() / 2).max(1);
        let sent = states.iter().enumerate().try_for_each(|(place, &state)| {
            let mut offset = 0;
            source(place, &mut |piece| {
                for part in piece.chunks(part_bytes) {
                    let command = Command::Model(self.id, Action::Part { state, offset });
                    self.connection.post(command, vec![Tensor::of_bytes(part.to_vec())])?;
                    offset += part.len();
                }
                Ok(())
            })
        });
        match sent {
            Ok(()) => self.ask(Action::Commit(states.to_vec())),
            Err(error) if error.kind() == ErrorKind::Connection => Err(error),
            // A commit of nothing makes the server forget the parts.
            Err(error) => self.ask::<()>(Action::Commit(Vec::new())).and(Err(error)),
        }
    }

    fn fork(&mut self) -> Result<Box<dyn Engine>> {
        let fork = RemoteModel::reserve(&self.connection, self.schema.clone());
        self.ask::<()>(Action::Fork(fork.id))?;
        Ok(Box::new(fork))
    }

    fn tap(&self, name: &str) -> Option<&(DType, Untyped)> {
        self.taps.get(name)
    }

    fn explain(&self) -> String {
        self.ask(Action::Explain).unwrap_or_else(|error| format!("No explanation: {error}"))
    }

    fn check_finite(&mut self, on: bool) {
        self.checks_finite = on;
        self.connection.note(Command::Model(self.id, Action::CheckFinite(on)));
    }

    fn start_profile(&mut self) {
        self.connection.note(Command::Model(self.id, Action::StartProfile));
    }

    // These three cannot fail. A lost connection is reported by the next call.
    fn finish_profile(&mut self) -> Vec<LaunchProfile> {
        let launches: Vec<Launch> = self.ask(Action::FinishProfile).unwrap_or_default();
        launches.into_iter().map(|launch| launch.0).collect()
    }

    fn peak_bytes(&self) -> usize {
        self.ask(Action::PeakBytes).unwrap_or_default()
    }

    fn kernel_count(&self, entry: usize) -> usize {
        self.ask(Action::KernelCount(entry)).unwrap_or_default()
    }
}

impl Drop for RemoteModel {
    fn drop(&mut self) {
        self.taps.clear();
        self.connection.note(Command::Free(self.id));
        self.connection.hurry();
    }
}
