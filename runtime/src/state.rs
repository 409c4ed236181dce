//! The tensors that outlive calls, and which of them exist so far.

use std::sync::Arc;

use tensorweld_ir::plan::Plan;
use tensorweld_ir::{Role, Schema, TensorSpec};

use crate::backend::Address;
use crate::input::byte_count;
use crate::memory::{Buffer, Memory};
use crate::{Error, ErrorKind, Result};

pub(crate) const WEIGHTS: Role = Role::Group(0);

/// A slot for each of the schema's states, and then for each derived one.
pub(crate) struct States {
    memory: Arc<Memory>,
    lengths: Vec<usize>,
    /// A buffer that has more than one owner is shared with a fork.
    buffers: Vec<Option<Arc<Buffer>>>,
    /// Zero where there is no buffer yet.
    addresses: Vec<Address>,
    /// Whether each state holds its value. A derived one stops doing so when its source is set.
    valid: Vec<bool>,
}

impl States {
    pub fn new<S>(schema: &Schema, plan: &Plan<S>, memory: Arc<Memory>) -> States {
        let specs = schema.states.iter().map(|state| &state.tensor).chain(&plan.derived);
        let lengths: Vec<usize> =
            specs.map(|spec| byte_count(spec.dtype, &shape_of(spec))).collect();
        let count = lengths.len();
        States {
            memory,
            lengths,
            buffers: vec![None; count],
            addresses: vec![0; count],
            valid: vec![false; count],
        }
    }

    pub fn count(&self) -> usize {
        self.lengths.len()
    }

    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    pub fn is_valid(&self, state: usize) -> bool {
        self.valid[state]
    }

    pub fn set_valid(&mut self, states: impl IntoIterator<Item = usize>, valid: bool) {
        states.into_iter().for_each(|state| self.valid[state] = valid);
    }

    /// The state's buffer, allocated if this is its first use.
    pub fn buffer(&mut self, state: usize) -> Result<&Arc<Buffer>> {
        let buffer = match self.buffers[state].take() {
            Some(buffer) => buffer,
            None => Arc::new(self.memory.allocate(self.lengths[state])?),
        };
        self.addresses[state] = buffer.address();
        Ok(self.buffers[state].insert(buffer))
    }

    /// Makes `other` use this very buffer for the state.
    pub fn share(&self, state: usize, other: &mut States) {
        other.buffers[state] = self.buffers[state].clone();
        other.addresses[state] = self.addresses[state];
        other.valid[state] = self.valid[state];
    }

    pub fn check_writable(&self, states: impl IntoIterator<Item = usize>) -> Result<()> {
        let is_shared =
            |state: usize| self.buffers[state].as_ref().is_some_and(|b| Arc::strong_count(b) > 1);
        if states.into_iter().any(is_shared) {
            let message =
                "the weights are read-only while a fork shares them; drop the other models first";
            return Err(Error::new(ErrorKind::Shared, message));
        }
        // Orders later writes after the reads of a fork that another thread has just dropped.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        Ok(())
    }
}

/// The shape of a state, which is constant.
pub(crate) fn shape_of(spec: &TensorSpec) -> Vec<usize> {
    spec.shape.iter().map(|size| size.at_bounds() as usize).collect()
}

pub(crate) fn with_role(schema: &Schema, role: Role) -> Vec<usize> {
    (0..schema.states.len()).filter(|&state| schema.states[state].role == role).collect()
}
