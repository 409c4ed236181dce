//! Running one model's routines on its stream.

use std::sync::Arc;

use super::code::Code;
use super::dispatch::dispatches;
use super::driver::Dispatch;
use super::replay::Replays;
use super::staging::Staging;
use super::stream::{Event, Stream};
use crate::Result;
use crate::backend::{Address, Executor, Frame, RoutineId};
use crate::memory::Memory;
use crate::report::LaunchProfile;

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
        if let (RoutineId::Entry(entry), Some(replays)) = (routine, &mut self.replays) {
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

    unsafe fn profile(&mut self, routine: RoutineId, frame: &Frame) -> Result<Vec<LaunchProfile>> {
        let (own, driver) = (routine.of(&self.code.plan), &self.stream.driver);
        let (mut dispatches, places) = dispatches(&**driver, own, frame)?;
        let marks: Vec<Event> =
            (0..=places.len()).map(|_| Event::new(driver, true)).collect::<Result<_>>()?;
        driver.record(marks[0].id, self.stream.id)?;
        for ((dispatch, &(place, _)), end) in dispatches.iter_mut().zip(&places).zip(&marks[1..]) {
            dispatch.early = false;
            // SAFETY: the parameter was made from the frame, which the caller vouches for.
            unsafe { driver.launch(self.stream.id, dispatch) }
                .and_then(|()| driver.record(end.id, self.stream.id))
                .map_err(|error| own.steps[place].blame(error))?;
        }
        let timed = |(&(place, _), pair): (&(usize, i64), &[Event])| {
            let (step, launch) = (&own.steps[place], &own.steps[place].launch);
            driver.wait(pair[1].id).map_err(|error| step.blame(error))?;
            let microseconds = driver.microseconds_between(pair[0].id, pair[1].id)?;
            Ok(LaunchProfile::new(&launch.function, microseconds, &launch.cost, frame.sizes))
        };
        places.iter().zip(marks.windows(2)).map(timed).collect()
    }
}
