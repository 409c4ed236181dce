//! A stream, with the pinned memory through which the host writes to it without waiting.

use std::any::Any;
use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use super::driver::{Driver, EventId, StreamId};
use crate::backend::{Address, Mark, Queue};
use crate::{Error, Result, lock};

/// The size of each of the two pinned pages.
const PAGE: usize = 1 << 20;

pub(super) struct Stream {
    pub driver: Arc<dyn Driver>,
    pub id: StreamId,
    /// Made by the first write.
    pages: Mutex<Option<Pages>>,
    /// Where marks copy, so that they overtake this stream's later work. Made by the first.
    bypass: Mutex<Option<Arc<Stream>>>,
}

struct StreamMark {
    reached: Event,
    bypass: Arc<Stream>,
}

impl Mark for StreamMark {
    unsafe fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        self.bypass.driver.wait(self.reached.id)?;
        // SAFETY: the caller vouches for the source.
        unsafe { self.bypass.read(address, bytes) }
    }
}

/// The host fills one page while the device may still be copying from the other.
struct Pages {
    start: Address,
    current: usize,
    used: usize,
    /// For each page, when the copies from its last turn are over.
    drained: [Event; 2],
}

pub(super) struct Event {
    driver: Arc<dyn Driver>,
    pub id: EventId,
}

impl Event {
    pub fn new(driver: &Arc<dyn Driver>, timed: bool) -> Result<Event> {
        Ok(Event { id: driver.create_event(timed)?, driver: driver.clone() })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.driver.destroy_event(self.id);
    }
}

impl Stream {
    pub fn new(driver: &Arc<dyn Driver>) -> Result<Arc<Stream>> {
        let id = driver.create_stream()?;
        Ok(Arc::new(Stream {
            driver: driver.clone(),
            id,
            pages: Mutex::default(),
            bypass: Mutex::default(),
        }))
    }

    fn new_pages(&self) -> Result<Pages> {
        let drained = [Event::new(&self.driver, false)?, Event::new(&self.driver, false)?];
        Ok(Pages { start: self.driver.allocate_pinned(2 * PAGE)?, current: 0, used: 0, drained })
    }

    /// Pinned memory that no queued copy reads. `bytes` is at most a page.
    fn reserve(&self, pages: &mut Pages, bytes: usize) -> Result<Address> {
        if pages.used + bytes > PAGE {
            self.driver.record(pages.drained[pages.current].id, self.id)?;
            self.driver.wait(pages.drained[1 - pages.current].id)?;
            (pages.current, pages.used) = (1 - pages.current, 0);
        }
        let address = pages.start + pages.current * PAGE + pages.used;
        pages.used += bytes.next_multiple_of(64);
        Ok(address)
    }
}

impl Queue for Stream {
    fn is_synchronous(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.driver.allocate(bytes)
    }

    unsafe fn free(&self, address: Address, _: usize) {
        // This fails only on a device that has failed, and so runs nothing more.
        let _ = self.synchronize();
        // SAFETY: the allocation is live, and the work that used it is over.
        unsafe { self.driver.free(address) };
    }

    unsafe fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        let mut pages = lock(&self.pages);
        let pages = match &mut *pages {
            Some(pages) => pages,
            none => none.insert(self.new_pages()?),
        };
        for (index, part) in bytes.chunks(PAGE).enumerate() {
            let pinned = ptr::with_exposed_provenance_mut(self.reserve(pages, part.len())?);
            // SAFETY: the pinned bytes are this part's until the copy is over, and the caller
            // vouches for the destination.
            unsafe {
                let pinned = slice::from_raw_parts_mut(pinned, part.len());
                pinned.copy_from_slice(part);
                self.driver.upload(self.id, address + index * PAGE, pinned)?;
            }
        }
        Ok(())
    }

    unsafe fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return self.synchronize();
        }
        // SAFETY: the caller vouches for the source.
        unsafe { self.driver.download(self.id, bytes, address) }
    }

    fn synchronize(&self) -> Result<()> {
        self.driver.synchronize(self.id)
    }

    fn wait_for(&self, other: &dyn Queue) -> Result<()> {
        let other: &Stream = (other as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| Error::device("a GPU cannot wait for another kind of device"))?;
        let event = Event::new(&self.driver, false)?;
        self.driver.record(event.id, other.id)?;
        self.driver.hold(self.id, event.id)
    }

    fn mark(&self) -> Result<Option<Box<dyn Mark>>> {
        let bypass = match &mut *lock(&self.bypass) {
            Some(bypass) => bypass.clone(),
            none => none.insert(Stream::new(&self.driver)?).clone(),
        };
        let reached = Event::new(&self.driver, false)?;
        self.driver.record(reached.id, self.id)?;
        Ok(Some(Box::new(StreamMark { reached, bypass })))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        if let Some(pages) = lock(&self.pages).take() {
            // SAFETY: the pages are this stream's, and its copies are over.
            unsafe { self.driver.free_pinned(pages.start) };
        }
        self.driver.destroy_stream(self.id);
    }
}
