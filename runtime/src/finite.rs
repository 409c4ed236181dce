//! Runs a call one kernel at a time, to find the first that stores a NaN.

use std::fmt::Write;

use tensorweld_ir::plan::{Location, Plan, Region};
use tensorweld_ir::{DType, Schema, TensorSpec};

use crate::backend::{Address, EntryRoutine, Executor, Frame, Queue, RoutineId};
use crate::checkpoint::convert;
use crate::report::Summary;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Search<'a> {
    pub executor: &'a mut dyn Executor,
    pub queue: &'a dyn Queue,
    pub plan: &'a Plan<Summary>,
    pub call: EntryRoutine,
    pub frame: &'a Frame<'a>,
}

/// A buffer's contents, on the host.
struct Snapshot {
    address: Address,
    dtype: DType,
    bytes: Vec<u8>,
}

impl Search<'_> {
    /// Makes the call. If it meets a NaN it stops there, and the state is put back.
    ///
    /// # Safety
    /// As for [`Executor::run`].
    pub unsafe fn run(&mut self) -> Result<()> {
        let (schema, routine) = (self.frame.sizes.schema, self.call.of(self.plan));
        let states: Vec<&TensorSpec> =
            schema.states.iter().map(|state| &state.tensor).chain(&self.plan.derived).collect();
        let state = |&number: &usize| (Location::State(number), states[number]);
        let inputs = (0..).map(Location::Input).zip(&schema.entries[self.call.entry].inputs);
        // SAFETY: each region is one of the routine's, which the caller vouches for.
        unsafe {
            for (location, spec) in inputs.chain(routine.reads.iter().map(state)) {
                let given = self.snapshot(&whole(location, spec), self.frame)?;
                if let Some(at) = given.values().position(f32::is_nan) {
                    let message = format!("element {at} of `{}` is NaN before the call", spec.name);
                    return Err(Error::new(ErrorKind::NotANumber, message));
                }
            }
            let kept = routine.writes.iter().map(state);
            let kept = kept.map(|(at, spec)| self.snapshot(&whole(at, spec), self.frame));
            let kept: Vec<Snapshot> = kept.collect::<Result<_>>()?;
            self.clear_results()?;
            kept.iter().try_for_each(|old| self.mark_nans(old))?;
            let outcome = self.step_through();
            if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotANumber) {
                kept.iter().try_for_each(|old| self.queue.write(old.address, &old.bytes))?;
            }
            outcome
        }
    }

    /// An earlier call's NaNs would hide this one's in the same places.
    unsafe fn clear_results(&self) -> Result<()> {
        static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
        let Frame { sizes, arena, outputs, .. } = *self.frame;
        let signature = &sizes.schema.entries[self.call.entry];
        let results = signature.outputs.iter().chain(&signature.taps).map(TensorSpec::bytes);
        let arena = (arena, self.call.of(self.plan).arena_bytes);
        for (address, bytes) in outputs.iter().copied().zip(results).chain([arena]) {
            let length = sizes.count(bytes);
            for start in (0..length).step_by(ZEROS.len()) {
                let zeros = &ZEROS[..ZEROS.len().min(length - start)];
                // SAFETY: the frame's buffers are as large as the plan says.
                unsafe { self.queue.write(address + start, zeros) }?;
            }
        }
        Ok(())
    }

    /// State that is only written may hold NaNs. They stay NaNs, but with bits that no kernel makes.
    unsafe fn mark_nans(&self, state: &Snapshot) -> Result<()> {
        if !state.values().any(f32::is_nan) {
            return Ok(());
        }
        let mut marked = state.bytes.clone();
        let elements = marked.chunks_mut(state.dtype.size()).zip(state.values());
        for (bytes, _) in elements.filter(|(_, value)| value.is_nan()) {
            bytes[0] = bytes[0] & 0xC0 | 0x15;
        }
        // SAFETY: the snapshot is of this memory.
        unsafe { self.queue.write(state.address, &marked) }
    }

    unsafe fn step_through(&mut self) -> Result<()> {
        let (routine, sizes) = (self.call.of(self.plan), self.frame.sizes);
        let mut overflow = None;
        for (place, turn) in routine.unrolled(|count| sizes.eval(count)) {
            let (step, frame) = (&routine.steps[place], &Frame { turn, ..*self.frame });
            // SAFETY: the step and its regions are the routine's, and the steps run in order.
            let [before, after]: [Vec<Snapshot>; 2] = unsafe {
                let look = |search: &Self| -> Result<_> {
                    step.cost.written.iter().map(|region| search.snapshot(region, frame)).collect()
                };
                let before = look(self)?;
                self.executor.run_step(RoutineId::Entry(self.call), place, frame)?;
                [before, look(self)?]
            };
            for value in before.iter().zip(&after).flat_map(|(old, new)| new.stored_since(old)) {
                if value.is_nan() {
                    let mut message = format!("kernel `{}` made a NaN", step.kernel);
                    if routine.repeats.iter().any(|r| r.steps.contains(&place)) {
                        let _ = write!(message, " on turn {turn}");
                    }
                    message += &blame(step, sizes.schema, overflow);
                    return Err(Error::new(ErrorKind::NotANumber, message));
                } else if value == f32::INFINITY {
                    overflow = overflow.or(Some(step));
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The region must be allocated.
    unsafe fn snapshot(&self, region: &Region, frame: &Frame) -> Result<Snapshot> {
        let address = frame.address(region.location);
        let mut bytes = vec![0; frame.sizes.count(region.bytes)];
        if !bytes.is_empty() {
            // SAFETY: as the caller promises.
            unsafe { self.queue.read(address, &mut bytes) }?;
        }
        Ok(Snapshot { address, dtype: region.dtype, bytes })
    }
}

impl Snapshot {
    /// None, if they are not floats.
    fn values(&self) -> impl Iterator<Item = f32> {
        convert::floats(convert::stored(self.dtype), &self.bytes).into_iter().flatten()
    }

    /// Padding, and parts that other kernels fill, hold whatever lay there before.
    fn stored_since(&self, old: &Snapshot) -> impl Iterator<Item = f32> {
        let size = self.dtype.size();
        let pairs = self.bytes.chunks(size).zip(old.bytes.chunks(size));
        self.values().zip(pairs).filter_map(|(value, (new, old))| (new != old).then_some(value))
    }
}

fn whole(location: Location, spec: &TensorSpec) -> Region {
    Region { location, dtype: spec.dtype, bytes: spec.bytes() }
}

/// The rest of the message: the lines that can make a NaN from finite numbers, then the others.
fn blame(step: &Summary, schema: &Schema, overflow: Option<&Summary>) -> String {
    let line = |site: u32| schema.sites.get(site as usize).map(String::as_str);
    let lines = |step: &Summary| distinct(step.cost.sites.iter().filter_map(|&site| line(site)));
    let hazards = schema.hazards.iter().filter(|(site, _)| step.cost.sites.contains(site));
    let suspects = distinct(hazards.filter_map(|(site, what)| Some((line(*site)?, what))));

    let mut text = String::new();
    for (number, (line, what)) in suspects.iter().enumerate() {
        let _ = write!(text, "{} in {what} at {line}", if number == 0 { "" } else { ", or" });
    }
    let mut others = lines(step);
    others.retain(|other| suspects.iter().all(|(line, _)| line != other));
    if !others.is_empty() {
        let lead = if suspects.is_empty() { "" } else { ", or else" };
        let _ = write!(text, "{lead} from an infinity at {}", others.join(", "));
    }
    if let Some(first) = overflow {
        let (kernel, lines) = (&first.kernel, lines(first).join(", "));
        let _ = write!(text, "\nnote: the first +inf was stored by kernel `{kernel}`, at {lines}");
    }
    text
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut seen, item| {
        if !seen.contains(&item) {
            seen.push(item);
        }
        seen
    })
}
