//! The host's memory, as a queue whose work is done before the call that queues it returns.

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tensorweld_ir::plan::ALIGNMENT;

use crate::backend::{Address, Queue};
use crate::{Error, ErrorKind, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Buffers that start their huge pages would all compete for the same sets of each cache, so they
/// take turns to start this much further on.
const STAGGER: usize = 4096 + 3 * ALIGNMENT as usize;
const TURNS: usize = 16;

pub(super) struct Host;

fn is_huge(bytes: usize) -> bool {
    cfg!(target_os = "linux") && bytes >= HUGE_PAGE
}

fn layout(bytes: usize) -> Option<Layout> {
    match is_huge(bytes) {
        true => Layout::from_size_align(bytes.checked_add(TURNS * STAGGER)?, HUGE_PAGE).ok(),
        false => Layout::from_size_align(bytes, ALIGNMENT as usize).ok(),
    }
}

impl Queue for Host {
    fn is_synchronous(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        // SAFETY: the size is not zero.
        let pointer = layout(bytes).map(|layout| unsafe { alloc::alloc(layout) });
        let pointer = (pointer.filter(|pointer| !pointer.is_null()))
            .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "out of memory"))?;
        // With small pages, each step down a matrix's column is a new page. Refusal does no harm.
        #[cfg(target_os = "linux")]
        if bytes >= HUGE_PAGE {
            // SAFETY: the range is whole pages of this allocation, whose contents do not change.
            unsafe {
                libc::madvise(pointer.cast(), bytes - bytes % HUGE_PAGE, libc::MADV_HUGEPAGE)
            };
        }
        static TURN: AtomicUsize = AtomicUsize::new(0);
        let turn = if is_huge(bytes) { TURN.fetch_add(1, Relaxed) % TURNS } else { 0 };
        let pointer = pointer.wrapping_add(turn * STAGGER);
        // SAFETY: it has that many bytes. What no kernel writes, such as padding, may yet be read.
        unsafe { pointer.write_bytes(0, bytes) };
        Ok(pointer.expose_provenance())
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        if let Some(layout) = layout(bytes) {
            let address = address - address % layout.align();
            // Otherwise malloc may keep the pages, for as long as anything above them is in use.
            #[cfg(target_os = "linux")]
            if is_huge(bytes) {
                let start = ptr::with_exposed_provenance_mut(address);
                // SAFETY: the range is whole pages of this allocation, which is not read again.
                unsafe { libc::madvise(start, bytes - bytes % HUGE_PAGE, libc::MADV_DONTNEED) };
            }
            // SAFETY: `allocate` made this address with this very layout.
            unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(address), layout) };
        }
    }

    unsafe fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the destination.
        unsafe { bytes.as_ptr().copy_to(ptr::with_exposed_provenance_mut(address), bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source.
        unsafe { bytes.as_mut_ptr().copy_from(ptr::with_exposed_provenance(address), bytes.len()) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn wait_for(&self, _: &dyn Queue) -> Result<()> {
        Ok(())
    }
}
