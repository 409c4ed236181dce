//! Running one model's routines on its stream.

use std::rc::Rc;
use std::sync::Arc;

use super::code::{Code, summary};
use super::dispatch::dispatches;
use super::driver::Dispatch;
use super::replay::Replays;
use super::staging::Staging;
use super::stream::{Event, Stream};
use crate::Result;
use crate::backend::{Address, EntryRoutine, Executor, Frame, Queue, RoutineId};
use crate::memory::Memory;
use crate::report::Summary;

pub(super) struct CudaExecutor {
    /// Of the rank's own routines and of those that average; none if kernels are launched one by one.
    replays: Option<[Replays; 2]>,
    staging: Vec<Staging>,
    code: Arc<Code>,
    stream: Arc<Stream>,
    memory: Arc<Memory>,
}

impl CudaExecutor {
    pub fn new(code: Arc<Code>, stream: Arc<Stream>, memory: Arc<Memory>, graphs: bool) -> Self {
        let staging = code.plan.entries.iter().map(|_| Staging::default()).collect();
        CudaExecutor {
            replays: graphs.then(|| [Replays::new(), Replays::joint()]),
            staging,
            code,
            stream,
            memory,
        }
    }
}

impl Executor for CudaExecutor {
    fn stage(
        &mut self,
        entry: usize,
        inputs: &[Option<&[u8]>],
        addresses: &mut [Address],
    ) -> Result<()> {
        self.staging[entry].stage(&self.memory, inputs, addresses)
    }

    unsafe fn run(&mut self, routine: RoutineId, frame: &Frame) -> Result<()> {
        let (own, driver) = (routine.of(&self.code.plan), &*self.stream.driver);
        if let (RoutineId::Entry(EntryRoutine { entry, .. }), Some(replays)) =
            (routine, &mut self.replays)
        {
            let replays = &mut replays[usize::from(self.code.plan.joint.contains(&entry))];
            // SAFETY: the contract is the same.
            return unsafe { replays.run(&self.stream, entry, own, frame) };
        }
        // With nothing overlapped, these launches are a reference for the graph.
        let (dispatches, places) = dispatches(driver, own, frame)?;
        for (dispatch, (place, _)) in dispatches.into_iter().zip(places) {
            // SAFETY: the parameter was made from the frame, which the caller vouches for.
            unsafe { driver.launch(self.stream.id, &Dispatch { early: false, ..dispatch }) }
                .map_err(|e| own.steps[place].blame(e))?;
        }
        Ok(())
    }

    unsafe fn run_step(&mut self, routine: RoutineId, place: usize, frame: &Frame) -> Result<()> {
        let (step, driver) = (&routine.of(&self.code.plan).steps[place], &*self.stream.driver);
        let Some(dispatch) = step.dispatch(driver, frame)? else { return Ok(()) };
        // SAFETY: the parameter was made from the frame, which the caller vouches for.
        unsafe { driver.launch(self.stream.id, &dispatch) }
            .and_then(|()| driver.synchronize(self.stream.id))
            .map_err(|error| step.blame(error))
    }

    unsafe fn profile(&mut self, routine: RoutineId, frame: &Frame) -> Result<Vec<(Summary, f64)>> {
        let (own, driver) = (routine.of(&self.code.plan), &self.stream.driver);
        let (mut dispatches, places) = dispatches(&**driver, own, frame)?;
        let mark = || -> Result<Rc<Event>> {
            let event = Event::new(driver, true)?;
            driver.record(event.id, self.stream.id).map(|()| event.into())
        };
        let read = |address| {
            let mut bytes = [0; size_of::<i64>()];
            // SAFETY: the launch before this has read the same i64.
            unsafe { self.stream.read(address, &mut bytes) }.map(|()| i64::from_le_bytes(bytes))
        };
        let (mut start, mut launched) = (mark()?, Vec::new());
        for (dispatch, &(place, turn)) in dispatches.iter_mut().zip(&places) {
            let step = &own.steps[place];
            dispatch.early = false;
            // SAFETY: the parameter was made from the frame, which the caller vouches for.
            let end = unsafe { driver.launch(self.stream.id, dispatch) }.and_then(|()| mark());
            let end = end.map_err(|error| step.blame(error))?;
            let (waits, frame) = (!step.launch.cost.caches.is_empty(), Frame { turn, ..*frame });
            let as_run = waits
                .then(|| summary(&step.launch).without_empty_slots(&frame, read))
                .transpose()?;
            let next = if waits { mark()? } else { end.clone() };
            launched.push((step, as_run, std::mem::replace(&mut start, next), end));
        }
        let timed = launched.into_iter().map(|(step, as_run, start, end)| {
            driver.wait(end.id).map_err(|error| step.blame(error))?;
            Ok((
                as_run.unwrap_or_else(|| summary(&step.launch)),
                driver.microseconds_between(start.id, end.id)?,
            ))
        });
        timed.collect()
    }
}
