//! Owned device memory.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tensorweld_ir::plan::ALIGNMENT;

use crate::backend::{Address, Queue};
use crate::{Error, ErrorKind, Result, lock};

/// A queue with the memory that was allocated for it.
///
/// A recycled buffer can be reused the moment that it is dropped, without waiting: whatever writes
/// it next comes later in the same queue than whatever used it last.
pub(crate) struct Memory {
    pub queue: Arc<dyn Queue>,
    /// By capacity, last in and first out, so that a loop sees the same addresses on every turn.
    spare: Mutex<BTreeMap<usize, Vec<Address>>>,
    held: AtomicUsize,
    peak: AtomicUsize,
}

pub(crate) struct Buffer {
    memory: Arc<Memory>,
    address: Address,
    length: usize,
    capacity: usize,
    recycle: bool,
    /// The other queues that have read it.
    borrowers: Mutex<Vec<Arc<dyn Queue>>>,
}

impl Memory {
    pub fn new(queue: Arc<dyn Queue>) -> Arc<Memory> {
        Arc::new(Memory { queue, spare: Mutex::default(), held: 0.into(), peak: 0.into() })
    }

    /// A long-lived buffer, which goes back to the device when it is dropped.
    pub fn allocate(self: &Arc<Self>, length: usize) -> Result<Buffer> {
        let capacity = length.max(1);
        Ok(self.buffer(self.obtain(capacity)?, length, capacity, false))
    }

    /// A short-lived buffer, which is kept for reuse when it is dropped.
    pub fn recycled(self: &Arc<Self>, length: usize) -> Result<Buffer> {
        // Eight capacities for each power of two waste at most an eighth.
        let step = (1 << length.max(1).ilog2().saturating_sub(3)).max(ALIGNMENT as usize);
        let capacity = length.max(1).checked_next_multiple_of(step).unwrap_or(usize::MAX);
        let spare = lock(&self.spare).get_mut(&capacity).and_then(Vec::pop);
        Ok(self.buffer(spare.map_or_else(|| self.obtain(capacity), Ok)?, length, capacity, true))
    }

    #[cfg(feature = "remote")]
    pub fn held_bytes(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// The most bytes that were ever held at once.
    pub fn peak_bytes(&self) -> usize {
        self.peak.load(Relaxed)
    }

    fn buffer(
        self: &Arc<Self>,
        address: Address,
        length: usize,
        capacity: usize,
        recycle: bool,
    ) -> Buffer {
        Buffer {
            memory: self.clone(),
            address,
            length,
            capacity,
            recycle,
            borrowers: Mutex::default(),
        }
    }

    fn obtain(&self, bytes: usize) -> Result<Address> {
        let retry = |error: Error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            self.release_spare();
            self.queue.allocate(bytes)
        };
        let address = self.queue.allocate(bytes).or_else(retry).map_err(|error| {
            let held = self.held.load(Relaxed);
            error.during(format_args!("allocating {bytes} bytes in addition to {held}"))
        })?;
        self.peak.fetch_max(self.held.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Ok(address)
    }

    pub fn release_spare(&self) {
        for (capacity, addresses) in std::mem::take(&mut *lock(&self.spare)) {
            for address in addresses {
                // SAFETY: a spare address is a live allocation that no buffer owns.
                unsafe { self.release(address, capacity) };
            }
        }
    }

    /// # Safety
    /// The arguments must come from `obtain`, and the memory must not be used again.
    unsafe fn release(&self, address: Address, bytes: usize) {
        // SAFETY: as the caller promises.
        unsafe { self.queue.free(address, bytes) };
        self.held.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.release_spare();
    }
}

impl Buffer {
    pub fn address(&self) -> Address {
        self.address
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// The address, for `reader` to read after what has been queued for this buffer so far. The
    /// buffer must not be written again.
    pub fn lend(&self, reader: &Arc<dyn Queue>) -> Result<Address> {
        if !Arc::ptr_eq(reader, &self.memory.queue) && !reader.is_synchronous() {
            let mut borrowers = lock(&self.borrowers);
            if !borrowers.iter().any(|known| Arc::ptr_eq(known, reader)) {
                reader.wait_for(&*self.memory.queue)?;
                borrowers.push(reader.clone());
            }
        }
        Ok(self.address)
    }

    /// Replaces all of the contents.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        if bytes.len() != self.length {
            let (given, length) = (bytes.len(), self.length);
            return Err(Error::input(format!("{given} bytes do not fit a tensor of {length}")));
        }
        // SAFETY: the bytes fit, and a buffer is written only while nothing else shares it.
        unsafe { self.memory.queue.write(self.address, bytes) }
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        // SAFETY: the length is the buffer's, and other queues only ever read it.
        unsafe { self.memory.queue.read(self.address, &mut bytes) }?;
        Ok(bytes)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        for borrower in lock(&self.borrowers).iter() {
            // This fails only on a device that has failed, and so runs nothing more.
            let _ = self.memory.queue.wait_for(&**borrower);
        }
        if self.recycle {
            lock(&self.memory.spare).entry(self.capacity).or_default().push(self.address);
        } else {
            // SAFETY: this buffer owns the allocation, and is going.
            unsafe { self.memory.release(self.address, self.capacity) };
        }
    }
}
