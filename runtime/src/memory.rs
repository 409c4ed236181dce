//! Owned device memory.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tensorweld_ir::plan::ALIGNMENT;

use crate::backend::{Address, Fetch, Mark, Queue};
use crate::{Error, ErrorKind, Result, lock};

/// How many bytes of a tensor are moved at a time, between a device and a file.
pub(crate) const PIECE: usize = 1 << 20;

/// From this capacity on, a recycled buffer also serves lengths down to half of it.
const LARGE: usize = 1 << 20;

/// An empty vector with this capacity. `Vec::with_capacity` would abort if memory were short.
pub(crate) fn host_vec<T>(capacity: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(capacity).map_err(|_| {
        let bytes = capacity.saturating_mul(size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, format!("the host has no room for {bytes} more bytes"))
    })?;
    Ok(values)
}

/// This many zeros.
pub(crate) fn host_bytes(length: usize) -> Result<Vec<u8>> {
    let mut bytes = host_vec(length)?;
    bytes.resize(length, 0);
    Ok(bytes)
}

/// A queue with the memory that was allocated for it.
///
/// A recycled buffer can be reused the moment that it is dropped, without waiting: whatever writes
/// it next comes later in the same queue than whatever used it last.
pub(crate) struct Memory {
    pub queue: Arc<dyn Queue>,
    /// By capacity, last in and first out, so that a loop sees the same addresses on every turn.
    spare: Mutex<BTreeMap<usize, Vec<Address>>>,
    recycles: AtomicBool,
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
        Arc::new(Memory {
            queue,
            spare: Mutex::default(),
            recycles: true.into(),
            held: 0.into(),
            peak: 0.into(),
        })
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
        let largest = if capacity < LARGE { capacity } else { capacity.saturating_mul(2) };
        let spare = (lock(&self.spare).range_mut(capacity..=largest))
            .find_map(|(&capacity, addresses)| Some((addresses.pop()?, capacity)));
        if let Some((address, capacity)) = spare {
            return Ok(self.buffer(address, length, capacity, true));
        }
        // The new buffer will serve these too. Otherwise a growing size leaves one of each behind.
        if capacity > LARGE {
            self.release_spare_of((capacity / 2).max(LARGE)..capacity);
        }
        Ok(self.buffer(self.obtain(capacity)?, length, capacity, true))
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

    /// Gives the spare buffers back to the device, and from now on each one that is dropped.
    pub fn stop_recycling(&self) {
        self.recycles.store(false, Relaxed);
        self.release_spare();
    }

    pub fn release_spare(&self) {
        self.release_spare_of(..);
    }

    fn release_spare_of(&self, capacities: impl RangeBounds<usize>) {
        let released = Vec::from_iter(lock(&self.spare).extract_if(capacities, |_, _| true));
        for (capacity, addresses) in released {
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
        self.write_at(0, bytes)
    }

    pub fn write_at(&self, start: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the bytes fit, and a buffer is written only while nothing else shares it.
        unsafe { self.memory.queue.write(self.part(start, bytes.len())?, bytes) }
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = host_bytes(self.length)?;
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    pub fn fetch(&self) -> Result<Option<Fetch>> {
        // SAFETY: the bytes are the buffer's, and other queues only ever read it.
        unsafe { self.memory.queue.fetch(self.address, self.length) }
    }

    pub fn mark(&self) -> Result<Option<Box<dyn Mark>>> {
        self.memory.queue.mark()
    }

    /// The contents, once the queue has reached `mark`.
    pub fn read_after(&self, mark: &dyn Mark) -> Result<Vec<u8>> {
        let mut bytes = host_bytes(self.length)?;
        // SAFETY: the bytes are the buffer's.
        unsafe { mark.read(self.address, &mut bytes) }.map(|()| bytes)
    }

    pub fn read_at(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes are within the buffer, and other queues only ever read it.
        unsafe { self.memory.queue.read(self.part(start, bytes.len())?, bytes) }
    }

    /// The address of these bytes, if the buffer has them.
    fn part(&self, start: usize, length: usize) -> Result<Address> {
        match start.saturating_add(length) {
            end if end <= self.length => Ok(self.address + start),
            end => Err(Error::input(format!("{end} bytes do not fit a tensor of {}", self.length))),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        for borrower in lock(&self.borrowers).iter() {
            // This fails only on a device that has failed, and so runs nothing more.
            let _ = self.memory.queue.wait_for(&**borrower);
        }
        if self.recycle && self.memory.recycles.load(Relaxed) {
            lock(&self.memory.spare).entry(self.capacity).or_default().push(self.address);
        } else {
            // SAFETY: this buffer owns the allocation, and is going.
            unsafe { self.memory.release(self.address, self.capacity) };
        }
    }
}
