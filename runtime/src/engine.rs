//! What a model's methods are written against, whether it runs in this process or on a server.

use std::sync::Arc;

use tensorweld_ir::{DType, Schema};

use crate::array::Untyped;
use crate::input::Argument;
use crate::machine::Machine;
use crate::{Device, LaunchProfile, Result};

/// Takes a state's bytes in order, in pieces of whole elements.
pub(crate) type Sink<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

/// Gives a sink the new bytes of a state, given its place among those being written.
pub(crate) type Source<'a> = dyn Fn(usize, &mut Sink) -> Result<()> + 'a;

/// A program with its state. [`Machine`]'s methods say what these do.
pub(crate) trait Engine: Send {
    fn schema(&self) -> &Arc<Schema>;
    fn device(&self) -> &Device;
    fn call(&mut self, entry: usize, arguments: &[Argument]) -> Result<Vec<Untyped>>;
    fn sync(&self) -> Result<()>;
    /// Takes calls again after a lost connection, now that the user has asked what became of them.
    fn resume(&self) {}
    fn read(&mut self, state: usize) -> Result<Vec<u8>>;
    fn stream(&mut self, state: usize, sink: &mut Sink) -> Result<()> {
        sink(&self.read(state)?)
    }
    fn write(&mut self, states: &[usize], source: &Source<'_>) -> Result<()>;
    /// Replaces one state.
    fn set(&mut self, state: usize, bytes: &[u8]) -> Result<()> {
        self.write(&[state], &|_, sink| sink(bytes))
    }
    fn fork(&mut self) -> Result<Box<dyn Engine>>;
    fn tap(&self, name: &str) -> Option<&(DType, Untyped)>;
    fn explain(&self) -> String;
    fn check_finite(&mut self, on: bool);
    fn start_profile(&mut self);
    fn finish_profile(&mut self) -> Vec<LaunchProfile>;
    fn peak_bytes(&self) -> usize;
    fn kernel_count(&self, entry: usize) -> usize;
}

impl Engine for Machine {
    fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn call(&mut self, entry: usize, arguments: &[Argument]) -> Result<Vec<Untyped>> {
        Machine::call(self, entry, arguments)
    }

    fn sync(&self) -> Result<()> {
        Machine::sync(self)
    }

    fn read(&mut self, state: usize) -> Result<Vec<u8>> {
        Machine::read(self, state)
    }

    fn stream(&mut self, state: usize, sink: &mut Sink) -> Result<()> {
        Machine::stream(self, state, sink)
    }

    fn write(&mut self, states: &[usize], source: &Source<'_>) -> Result<()> {
        Machine::write(self, states, source)
    }

    fn set(&mut self, state: usize, bytes: &[u8]) -> Result<()> {
        self.replace(&[(state, bytes)])
    }

    fn fork(&mut self) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Machine::fork(self)?))
    }

    fn tap(&self, name: &str) -> Option<&(DType, Untyped)> {
        self.taps.get(name)
    }

    fn explain(&self) -> String {
        crate::report::explain(self)
    }

    fn check_finite(&mut self, on: bool) {
        self.checks_finite = on;
    }

    fn start_profile(&mut self) {
        self.profile = Some(Vec::new());
    }

    fn finish_profile(&mut self) -> Vec<LaunchProfile> {
        self.profile.take().unwrap_or_default()
    }

    fn peak_bytes(&self) -> usize {
        self.memory.peak_bytes()
    }

    fn kernel_count(&self, entry: usize) -> usize {
        Machine::kernel_count(self, entry)
    }
}
