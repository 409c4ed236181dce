//! Bringing an entry point's host inputs to the device.

use std::sync::Arc;

use tensorweld_ir::plan::ALIGNMENT;

use crate::Result;
use crate::backend::Address;
use crate::memory::{Buffer, Memory};

/// Inputs up to this size travel together. For a larger one, a copy of its own costs less than
/// packing it.
const SMALL: usize = 256 << 10;

/// One entry point's inputs. They land at the same addresses on every call of the same sizes, so
/// its graph needs no update.
#[derive(Default)]
pub(super) struct Staging {
    buffer: Option<Buffer>,
    /// The small inputs, as the start of the buffer holds them.
    sent: Vec<u8>,
    packed: Vec<u8>,
}

impl Staging {
    pub fn stage(
        &mut self,
        memory: &Arc<Memory>,
        inputs: &[Option<&[u8]>],
        addresses: &mut [Address],
    ) -> Result<()> {
        let room = |bytes: &[u8]| bytes.len().max(1).next_multiple_of(ALIGNMENT as usize);
        let total = inputs.iter().flatten().map(|bytes| room(bytes)).sum();
        if total == 0 {
            return Ok(());
        }
        let start = self.reserve(memory, total)?;
        let sized = |small: bool| {
            let inputs = inputs.iter().enumerate().filter_map(|(i, bytes)| Some((i, (*bytes)?)));
            inputs.filter(move |(_, bytes)| (bytes.len() <= SMALL) == small)
        };

        self.packed.clear();
        for (input, bytes) in sized(true) {
            let offset = self.packed.len();
            addresses[input] = start + offset;
            self.packed.extend_from_slice(bytes);
            self.packed.resize(offset + room(bytes), 0);
        }
        // Kernels never write to inputs, so a learning rate that stays the same is sent once.
        if self.packed != self.sent {
            self.sent.clear();
            // SAFETY: the buffer has room for every input, and only this model's queue uses it.
            unsafe { memory.queue.write(start, &self.packed) }?;
            self.sent.extend_from_slice(&self.packed);
        }

        let mut next = start + self.packed.len();
        for (input, bytes) in sized(false) {
            addresses[input] = next;
            // SAFETY: as above.
            unsafe { memory.queue.write(next, bytes) }?;
            next += room(bytes);
        }
        Ok(())
    }

    fn reserve(&mut self, memory: &Arc<Memory>, bytes: usize) -> Result<Address> {
        if let Some(buffer) = self.buffer.as_ref().filter(|buffer| buffer.length() >= bytes) {
            return Ok(buffer.address());
        }
        let held = self.buffer.take().map_or(0, |buffer| buffer.length());
        self.sent.clear();
        Ok(self.buffer.insert(memory.allocate(bytes.max(held + held / 4))?).address())
    }
}
