//! Ends the wait for an average that has failed, or that another rank never joins.
//!
//! NCCL's kernels wait for ever, and the host may be waiting for them in any call of the driver's.
//! So a thread watches each communicator, and aborts it.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{env, ptr};

use super::library::{call, load};
use super::nccl::Communicator;
use super::{Context, sys};
use crate::backend::Address;
use crate::cuda::driver::StreamId;
use crate::{Error, Ranks, Result, lock};

const SETTING: &str = "TENSORWELD_RANK_TIMEOUT";
/// Long enough for one rank to evaluate or to save while the others wait.
const USUAL_TIMEOUT: Duration = Duration::from_secs(1800);
const PAUSE: Duration = Duration::from_millis(100);

/// A communicator and its watchdog. The GPU's context must be current for each call.
pub(super) struct Watched {
    shared: Arc<Shared>,
    /// The thread ends when its channel closes.
    watchdog: Option<(Sender<()>, JoinHandle<()>)>,
}

struct Shared {
    /// `None` once it is aborted.
    communicator: Mutex<Option<Communicator>>,
    /// The end of each queued launch that averages, oldest first.
    pending: Mutex<VecDeque<Event>>,
    failure: OnceLock<Error>,
}

struct Event(usize);

impl Watched {
    /// Waits for every rank.
    pub fn join(context: Context, ranks: &Ranks) -> Result<Watched> {
        let timeout = timeout()?;
        let shared = Arc::new(Shared {
            communicator: Mutex::new(Some(Communicator::join(ranks)?)),
            pending: Mutex::default(),
            failure: OnceLock::new(),
        });
        let ((alive, closed), own) = (mpsc::channel(), shared.clone());
        let watch = move || {
            if let Err(error) = context.enter().and_then(|()| own.watch(&closed, timeout)) {
                own.failure.get_or_init(|| error);
            }
            // Aborting waits for the graphs that average to be destroyed, so it holds no lock.
            let communicator = lock(&own.communicator).take();
            drop(communicator);
            lock(&own.pending).clear();
        };
        let thread = thread::Builder::new().name("tensorweld-nccl".into()).spawn(watch);
        let thread = thread.map_err(|why| Error::device(format!("cannot watch NCCL: {why}")))?;
        Ok(Watched { shared, watchdog: Some((alive, thread)) })
    }

    /// Fails once an average has been given up.
    pub fn check(&self) -> Result<()> {
        self.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// As [`Communicator::average`].
    ///
    /// # Safety
    /// Likewise.
    pub unsafe fn average(&self, stream: StreamId, first: Address, count: usize) -> Result<()> {
        match &*lock(&self.shared.communicator) {
            // SAFETY: the caller vouches for the memory.
            Some(communicator) => unsafe { communicator.average(stream, first, count) },
            None => self.check(),
        }
    }

    /// Runs `queue`, which puts averages on the stream, and sees to it that they end.
    pub fn launch(&self, stream: StreamId, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check()?;
        queue()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuEventCreate(&mut handle, sys::EVENT_DISABLE_TIMING)) }?;
        let event = Event(handle as usize);
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(handle, stream.0 as _)) }?;
        lock(&self.shared.pending).push_back(event);
        Ok(())
    }
}

impl Shared {
    fn watch(&self, closed: &Receiver<()>, timeout: Duration) -> Result<()> {
        let mut progressed = Instant::now();
        while closed.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
            lock(&self.communicator).iter().try_for_each(Communicator::poll)?;
            let mut pending = lock(&self.pending);
            while pending.front().map(Event::is_over).transpose()? == Some(true) {
                pending.pop_front();
                progressed = Instant::now();
            }
            if pending.is_empty() {
                progressed = Instant::now();
            } else if progressed.elapsed() > timeout {
                return Err(Error::device(format!(
                    "the other ranks have not joined an average within {timeout:?}; every rank \
                     must make the same calls, and {SETTING} sets the seconds to wait"
                )));
            }
        }
        Ok(())
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.watchdog.take() {
            drop(alive);
            let _ = thread.join();
        }
    }
}

impl Event {
    fn is_over(&self) -> Result<bool> {
        let api = &load()?.api;
        // SAFETY: the event is live.
        match unsafe { (api.cuEventQuery)(self.0 as _) } {
            sys::NOT_READY => Ok(false),
            status => api.check(status, "cuEventQuery").map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live.
        let _ = unsafe { call!(cuEventDestroy_v2(self.0 as _)) };
    }
}

fn timeout() -> Result<Duration> {
    let Some(setting) = env::var_os(SETTING).filter(|it| !it.is_empty()) else {
        return Ok(USUAL_TIMEOUT);
    };
    let seconds = setting.to_string_lossy().trim().parse().ok().filter(|seconds| *seconds > 0.0);
    let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    timeout.ok_or_else(|| {
        Error::input(format!("{SETTING} is {setting:?}, not a number of seconds above zero"))
    })
}
