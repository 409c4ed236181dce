//! Preparing the next batch while this one trains.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};
use std::{fmt, panic};

use crate::{Error, Result};

/// Runs `items` on a thread of its own, which makes each item while the caller uses the one before.
///
/// An item that holds an [`Array`](crate::Array) is uploaded there too. Make the items `Result`s to
/// get the loader's errors. If it panics, so does the `next` that would have given that item.
pub fn prefetch<I>(mut items: I) -> Result<Prefetch<I::Item>>
where
    I: Iterator<Item: Send> + Send + 'static,
{
    // With no room in the channel, the thread is never more than one item ahead.
    let (sender, receiver) = sync_channel(0);
    let load = move || items.try_for_each(|item| sender.send(item).ok());
    let loader = thread::Builder::new().name("tensorweld-data".into()).spawn(load);
    let loader = loader.map_err(|why| Error::device(format!("cannot start a thread: {why}")))?;
    Ok(Prefetch(Some((receiver, loader))))
}

/// The iterator that [`prefetch`] returns. Dropping it waits for the item in the making, and ends
/// the thread.
#[must_use]
pub struct Prefetch<T>(Option<(Receiver<T>, JoinHandle<Option<()>>)>);

impl<T> Prefetch<T> {
    fn stop(&mut self) -> Option<thread::Result<Option<()>>> {
        let (receiver, loader) = self.0.take()?;
        drop(receiver);
        Some(loader.join())
    }
}

impl<T> Iterator for Prefetch<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let item = self.0.as_ref()?.0.recv().ok();
        if item.is_none()
            && let Some(Err(cause)) = self.stop()
        {
            panic::resume_unwind(cause);
        }
        item
    }
}

impl<T> Drop for Prefetch<T> {
    fn drop(&mut self) {
        // A panic over an item that nobody asked for is not the caller's.
        self.stop();
    }
}

impl<T> fmt::Debug for Prefetch<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Prefetch").finish_non_exhaustive()
    }
}
