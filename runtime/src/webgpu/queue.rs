//! An adapter's memory. All of its models share its one queue.
//!
//! WebGPU has no addresses, so each buffer is given a stretch of made-up ones.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tensorweld_ir::plan::ALIGNMENT;
use wgpu::BufferUsages;

use super::IS_IN_BROWSER;
use super::gpu::Gpu;
use crate::backend::{Address, Fetch, Queue};
use crate::{Error, ErrorKind, Result, lock};

/// Shaders read whole quads of words.
const QUAD: usize = 16;
/// Shaders count a buffer's elements in an i32.
const MOST_BYTES: u64 = (1 << 31) - ALIGNMENT as u64;
/// The most that is staged on the host at a time, on its way in or out.
const MOST_STAGED: usize = 64 << 20;
/// About what an upload holds besides its bytes.
const STAGING_COST: usize = 8 << 10;

pub(super) struct WebQueue {
    pub gpu: Gpu,
    allocations: Mutex<BTreeMap<Address, Arc<Allocation>>>,
    made: AtomicU64,
    staged: AtomicUsize,
}

pub(super) struct Allocation {
    pub buffer: wgpu::Buffer,
    /// No other has had it.
    pub number: u64,
    known: Mutex<Known>,
}

/// The host remembers the contents of a buffer of one quad, such as a seed or the fault word. It then need
/// not wait to read them, which a browser could not.
#[derive(Default)]
struct Known {
    bytes: Option<Vec<u8>>,
    changes: u64,
}

impl Allocation {
    /// Must be called once a shader that may write to it has been queued.
    pub fn forget(&self) {
        self.change(None);
    }

    fn change(&self, bytes: Option<&[u8]>) {
        let mut known = lock(&self.known);
        known.bytes = bytes.filter(|_| self.is_small()).map(<[u8]>::to_vec);
        known.changes += 1;
    }

    fn is_small(&self) -> bool {
        self.buffer.size() == QUAD as u64
    }

    fn recall(&self, start: usize, length: usize) -> Option<Vec<u8>> {
        Some(lock(&self.known).bytes.as_ref()?.get(start..start + length)?.to_vec())
    }
}

impl WebQueue {
    pub fn new(gpu: Gpu) -> WebQueue {
        WebQueue { gpu, allocations: Mutex::default(), made: 0.into(), staged: 0.into() }
    }

    /// The allocation that an address is in, and how far in it is.
    pub fn find(&self, address: Address) -> Result<(Arc<Allocation>, usize)> {
        let allocations = lock(&self.allocations);
        let found = allocations.range(..=address).next_back();
        let (start, own) = found.ok_or_else(|| Error::device("a buffer is missing"))?;
        Ok((own.clone(), address - start))
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        let limits = [
            (
                self.gpu.limits.max_storage_buffer_binding_size,
                "this adapter's `max_storage_buffer_binding_size`",
            ),
            (self.gpu.limits.max_buffer_size, "this adapter's `max_buffer_size`"),
            (MOST_BYTES, "what WGSL's 32-bit indices reach"),
        ];
        match limits
            .into_iter()
            .min()
            .filter(|&(most, _)| bytes as u64 > most / QUAD as u64 * QUAD as u64)
        {
            Some((most, name)) => Err(Error::new(
                ErrorKind::OutOfMemory,
                format!(
                    "a tensor, or all of a call's temporaries, can have at most {most} bytes, which is {name}"
                ),
            )),
            None => Ok(()),
        }
    }
}

impl Queue for WebQueue {
    fn is_synchronous(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.check_size(bytes)?;
        let usage = BufferUsages::STORAGE
            | BufferUsages::UNIFORM
            | BufferUsages::COPY_SRC
            | BufferUsages::COPY_DST;
        let buffer = self.gpu.buffer(bytes.next_multiple_of(QUAD) as u64, usage)?;
        let mut allocations = lock(&self.allocations);
        // The last gap is looked at first, and is nearly always large enough.
        let ends = allocations.iter().rev().map(|(&start, own)| {
            (start, (start + own.buffer.size() as usize + 1).next_multiple_of(ALIGNMENT as usize))
        });
        let mut next = usize::MAX - ALIGNMENT as usize;
        let fits = |(start, end): (Address, Address)| {
            (std::mem::replace(&mut next, start).saturating_sub(end) > bytes + QUAD).then_some(end)
        };
        let address = ends.chain([(0, ALIGNMENT as usize)]).find_map(fits).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, "a 32-bit program can have 4 GiB on an adapter")
        })?;
        let number = self.made.fetch_add(1, Relaxed);
        allocations
            .insert(address, Arc::new(Allocation { buffer, number, known: Mutex::default() }));
        Ok(address)
    }

    unsafe fn free(&self, address: Address, _: usize) {
        // A bind group may still name it.
        lock(&self.allocations).remove(&address).inspect(|own| own.buffer.destroy());
    }

    unsafe fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        let (own, start) = self.find(address)?;
        if bytes.is_empty() || own.recall(start, bytes.len()).is_some_and(|known| known == bytes) {
            return Ok(());
        }
        // Copies are of whole words. The rest of the last one is padding, or is written next.
        let (mut at, mut first) = (start / 4 * 4, vec![0; start % 4]);
        // SAFETY: these bytes are of the same word.
        unsafe { self.read(address - first.len(), &mut first) }?;
        let (head, rest) = bytes.split_at(((4 - first.len()) % 4).min(bytes.len()));
        let (middle, tail) = rest.split_at(rest.len() / 4 * 4);
        first.extend(head);
        let [first, tail] = [first, tail.to_vec()].map(|mut word| {
            word.resize(word.len().next_multiple_of(4), 0);
            word
        });
        for piece in [&first, middle, &tail].into_iter().flat_map(|part| part.chunks(MOST_STAGED)) {
            self.gpu.attempt(|_| self.gpu.queue.write_buffer(&own.buffer, at as u64, piece))?;
            at += piece.len();
            if !IS_IN_BROWSER
                && self.staged.fetch_add(piece.len() + STAGING_COST, Relaxed) >= MOST_STAGED
            {
                self.synchronize()?;
            }
        }
        own.change((start == 0).then_some(bytes));
        Ok(())
    }

    unsafe fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        let (own, start) = self.find(address)?;
        if let Some(known) = own.recall(start, bytes.len()) {
            bytes.copy_from_slice(&known);
            return self.gpu.check();
        }
        for (start, piece) in (start..).step_by(MOST_STAGED).zip(bytes.chunks_mut(MOST_STAGED)) {
            let (skipped, length) = (start % 4, piece.len());
            let words = (skipped + length).next_multiple_of(4) as u64;
            let transfer = self.gpu.transfer(&own.buffer, (start - skipped) as u64, words)?;
            transfer.wait(|all| piece.copy_from_slice(&all[skipped..][..length]))?;
        }
        Ok(())
    }

    unsafe fn fetch(&self, address: Address, length: usize) -> Result<Option<Fetch>> {
        let own = self.find(address)?.0;
        let changes = lock(&own.known).changes;
        if let Some(known) = own.recall(0, length) {
            return Ok(Some(Box::pin(async { Ok(known) })));
        }
        let transfer =
            self.gpu.transfer(&own.buffer, 0, length.max(1).next_multiple_of(4) as u64)?;
        Ok(Some(Box::pin(async move {
            let bytes = transfer.finish(|all| all[..length].to_vec()).await?;
            let mut known = lock(&own.known);
            if own.is_small() && known.changes == changes {
                known.bytes = Some(bytes.clone());
            }
            Ok(bytes)
        })))
    }

    fn synchronize(&self) -> Result<()> {
        self.staged.store(0, Relaxed);
        self.gpu.wait(self.gpu.submit(|_| {})?)
    }

    fn wait_for(&self, _: &dyn Queue) -> Result<()> {
        Ok(())
    }
}
