//! Running one model's routines, each as one submission.

use std::collections::{HashMap, VecDeque};
use std::num::NonZero;
use std::sync::Arc;

use tensorweld_ir::plan::{ALIGNMENT, Dispatch, Exchange, FaultUse, Plan, Routine};
use wgpu::{
    BindGroup, BindGroupDescriptor, BindGroupEntry, BindingResource, BufferBinding, BufferUsages,
    ComputePassDescriptor, ComputePassTimestampWrites, Features, QuerySet, QuerySetDescriptor,
    QueryType,
};

use super::gpu::{OVERRUN_BINDING, Submission};
use super::pipelines::Pipelines;
use super::queue::{Allocation, WebQueue};
use super::{IS_IN_BROWSER, summary};
use crate::backend::{Address, Executor, Frame, Queue, RoutineId};
use crate::memory::{Buffer, Memory};
use crate::report::Summary;
use crate::{Error, Ranks, Result};

/// The host waits when it is this many submissions ahead, since each holds memory until it has run.
const MOST_QUEUED: usize = 8;
/// A longer loop takes several submissions, which bounds the room for their arguments.
const MOST_DISPATCHES: usize = 1 << 15;
/// Bind groups of buffers that are gone are forgotten when there are this many, and four for each step.
const SPARE_GROUPS: usize = 256;
/// A kernel steps past its last index by up to a tile, so its counts must stop short of 2^31.
const LARGEST_INDEX: i64 = i32::MAX as i64 - (1 << 16);

pub(super) struct WebExecutor {
    plan: Arc<Plan<Dispatch>>,
    pipelines: Arc<Pipelines>,
    queue: Arc<WebQueue>,
    memory: Arc<Memory>,
    ranks: Option<Ranks>,
    /// For each entry point and input.
    inputs: HashMap<(usize, usize), Option<Buffer>>,
    /// Every dispatch's arguments, and the bytes that they were last given.
    arguments: (Option<Buffer>, Vec<u8>),
    /// For the arena of a call whose temporaries are all empty, which has none.
    placeholder: Buffer,
    /// By the shader's number, and then those of the allocations.
    groups: HashMap<Vec<u64>, BindGroup>,
    most_groups: usize,
    queued: VecDeque<Submission>,
}

/// A dispatch that has work to do.
struct Ready<'p> {
    step: &'p Dispatch,
    groups: u32,
    /// Of its arguments.
    offset: usize,
}

impl WebExecutor {
    pub fn new(
        plan: Plan<Dispatch>,
        pipelines: Arc<Pipelines>,
        queue: Arc<WebQueue>,
        memory: Arc<Memory>,
        ranks: Option<Ranks>,
    ) -> Result<WebExecutor> {
        let placeholder = memory.allocate(1)?;
        let most_groups =
            SPARE_GROUPS + 4 * plan.routines().map(|own| own.steps.len()).sum::<usize>();
        let (plan, (inputs, arguments, groups, queued)) = (Arc::new(plan), Default::default());
        Ok(WebExecutor {
            plan,
            pipelines,
            queue,
            memory,
            ranks,
            inputs,
            arguments,
            placeholder,
            groups,
            most_groups,
            queued,
        })
    }

    /// Queues the steps at their turns, of which only the last may be an average.
    fn submit(
        &mut self,
        steps: &[(&Dispatch, i64)],
        frame: &Frame,
        clock: Option<&QuerySet>,
    ) -> Result<()> {
        let (ready, bytes) = arguments(steps, frame);
        if bytes != self.arguments.1 {
            self.arguments.1.clear();
            reserve(&mut self.arguments.0, &self.memory, bytes.len())?.write_at(0, &bytes)?;
            self.arguments.1 = bytes;
        }
        if self.groups.len() > self.most_groups {
            self.groups.clear();
        }
        let (pipelines, queue, mut written) =
            (self.pipelines.clone(), self.queue.clone(), Vec::new());
        let bound = ready.iter().map(|own| {
            let pipeline =
                pipelines.get(&queue.gpu, own.step.shader).map_err(|e| blame(own.step, e))?;
            Ok((&pipeline.pipeline, self.bind(own.step, &pipeline.layout, frame, &mut written)?))
        });
        let bound: Vec<_> = bound.collect::<Result<_>>()?;
        let widest = queue.gpu.limits.max_compute_workgroups_per_dimension;
        let submission = queue.gpu.submit(|encoder| {
            let timestamp_writes = clock.map(|query_set| ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: Some(0),
                end_of_pass_write_index: Some(1),
            });
            let mut pass = encoder
                .begin_compute_pass(&ComputePassDescriptor { label: None, timestamp_writes });
            for (own, (pipeline, group)) in ready.iter().zip(&bound) {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, group, &[own.offset as u32]);
                let folds = own.groups.div_ceil(widest);
                pass.dispatch_workgroups(own.groups.div_ceil(folds), folds, 1);
            }
        })?;
        written.iter().for_each(|own| own.forget());
        if !IS_IN_BROWSER {
            self.queued.push_back(submission);
        }
        if self.queued.len() > MOST_QUEUED {
            self.queued.pop_front().map_or(Ok(()), |oldest| queue.gpu.wait(oldest))?;
        }
        steps.last().map_or(Ok(()), |&(step, turn)| self.average(step, &Frame { turn, ..*frame }))
    }

    fn bind(
        &mut self,
        step: &Dispatch,
        layout: &wgpu::BindGroupLayout,
        frame: &Frame,
        written: &mut Vec<Arc<Allocation>>,
    ) -> Result<BindGroup> {
        let shader = &self.pipelines.shaders[step.shader];
        let arguments = (0, self.arguments.0.as_ref().map_or(0, Buffer::address), false);
        let fault = (shader.fault != FaultUse::None).then_some((
            1,
            frame.fault,
            shader.fault == FaultUse::Raises,
        ));
        let storage = (2..).zip(step.buffers.iter().zip(&shader.writes));
        let storage = storage.map(|(binding, (&at, &writes))| (binding, frame.address(at), writes));
        let find = |(binding, address, writes): (u32, Address, bool)| {
            let own =
                self.queue.find(if address == 0 { self.placeholder.address() } else { address })?.0;
            written.extend(writes.then(|| own.clone()));
            Ok((binding, own))
        };
        let all: Vec<_> =
            [arguments].into_iter().chain(fault).chain(storage).map(find).collect::<Result<_>>()?;
        let key = Vec::from_iter(
            [step.shader as u64].into_iter().chain(all.iter().map(|own| own.1.number)),
        );
        if let Some(known) = self.groups.get(&key) {
            return Ok(known.clone());
        }
        let overrun = self.queue.gpu.overrun.iter().map(|word| (OVERRUN_BINDING, word));
        let all = all.iter().map(|(binding, own)| (*binding, &own.buffer)).chain(overrun);
        let entries = Vec::from_iter(all.map(|(binding, buffer)| {
            let size = NonZero::new(room(shader.arguments) as u64).filter(|_| binding == 0);
            let resource = BindingResource::Buffer(BufferBinding { buffer, offset: 0, size });
            BindGroupEntry { binding, resource }
        }));
        let descriptor = BindGroupDescriptor { label: None, layout, entries: &entries };
        let group = self.queue.gpu.attempt(|device| device.create_bind_group(&descriptor))?;
        Ok(self.groups.entry(key).or_insert(group).clone())
    }

    /// Ranks average on the host.
    fn average(&self, step: &Dispatch, frame: &Frame) -> Result<()> {
        let (Exchange::Average(count), Some(ranks)) = (step.exchange, &self.ranks) else {
            return Ok(());
        };
        let (address, mut bytes) =
            (frame.address(step.buffers[0]), vec![0; 4 * frame.sizes.count(count)]);
        // SAFETY: the plan has put that many floats there.
        unsafe { self.queue.read(address, &mut bytes) }?;
        let mut floats =
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&own| f32::from_le_bytes(own)));
        ranks.average(&mut floats)?;
        // SAFETY: as above.
        unsafe {
            self.queue
                .write(address, &Vec::from_iter(floats.into_iter().flat_map(f32::to_le_bytes)))
        }
    }

    /// How many microseconds the last pass that was given the clock took.
    fn elapsed(&self, clock: &QuerySet) -> Result<f64> {
        let gpu = &self.queue.gpu;
        let ticks = gpu.buffer(16, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        gpu.submit(|encoder| encoder.resolve_query_set(clock, 0..2, &ticks, 0))?;
        let [start, end] = gpu
            .transfer(&ticks, 0, 16)?
            .wait(|all| [0, 1].map(|which| u64::from_le_bytes(all.as_chunks().0[which])))?;
        Ok(end.saturating_sub(start) as f64 * f64::from(gpu.queue.get_timestamp_period()) / 1e3)
    }
}

/// The bytes that this many arguments take. No adapter wants their start more aligned.
fn room(arguments: usize) -> usize {
    (4 * arguments).next_multiple_of(ALIGNMENT as usize)
}

fn blame(step: &Dispatch, error: Error) -> Error {
    error.during(format_args!("kernel `{}`", step.name))
}

/// Refuses a call before any of it runs.
fn check_indices(routine: &Routine<Dispatch>, frame: &Frame) -> Result<()> {
    for (place, step) in routine.steps.iter().enumerate() {
        if let Some(index) =
            step.wide.iter().map(|&e| frame.eval(e)).find(|&own| own > LARGEST_INDEX)
            && frame.eval(step.groups).min(frame.eval(routine.turns(place))) > 0
        {
            let message = format!("it counts to {index}, which is past WGSL's 32-bit indices");
            return Err(blame(step, Error::input(message)));
        }
    }
    Ok(())
}

/// The steps that have work, and all their arguments.
fn arguments<'p>(steps: &[(&'p Dispatch, i64)], frame: &Frame) -> (Vec<Ready<'p>>, Vec<u8>) {
    let (mut ready, mut bytes) = (Vec::new(), Vec::new());
    for &(step, turn) in steps {
        let (groups, frame) = (frame.sizes.eval(step.groups), Frame { turn, ..*frame });
        if groups <= 0 {
            continue;
        }
        let offset = bytes.len();
        bytes.extend(step.arguments.iter().flat_map(|&e| (frame.eval(e) as i32).to_le_bytes()));
        bytes.resize(offset + room(step.arguments.len()), 0);
        ready.push(Ready { step, groups: groups as u32, offset });
    }
    (ready, bytes)
}

/// The buffer, replaced if it is too short.
fn reserve<'b>(
    held: &'b mut Option<Buffer>,
    memory: &Arc<Memory>,
    bytes: usize,
) -> Result<&'b Buffer> {
    let kept = held.take().filter(|own| own.length() >= bytes);
    let roomy = || memory.allocate(bytes + bytes / 8).or_else(|_| memory.allocate(bytes));
    Ok(held.insert(kept.map_or_else(roomy, Ok)?))
}

impl Executor for WebExecutor {
    fn stage(
        &mut self,
        entry: usize,
        inputs: &[Option<&[u8]>],
        addresses: &mut [Address],
    ) -> Result<()> {
        for (input, bytes) in
            inputs.iter().enumerate().filter_map(|(at, bytes)| Some((at, (*bytes)?)))
        {
            let buffer =
                reserve(self.inputs.entry((entry, input)).or_default(), &self.memory, bytes.len())?;
            buffer.write_at(0, bytes)?;
            addresses[input] = buffer.address();
        }
        Ok(())
    }

    unsafe fn run(&mut self, routine: RoutineId, frame: &Frame) -> Result<()> {
        let plan = self.plan.clone();
        let routine = routine.of(&plan);
        check_indices(routine, frame)?;
        let order = routine.unrolled(|count| frame.sizes.eval(count));
        let steps = Vec::from_iter(order.map(|(place, turn)| (&routine.steps[place], turn)));
        let stretches = steps.split_inclusive(|own| matches!(own.0.exchange, Exchange::Average(_)));
        let mut pieces = stretches.flat_map(|stretch| stretch.chunks(MOST_DISPATCHES));
        pieces.try_for_each(|piece| self.submit(piece, frame, None))
    }

    unsafe fn run_step(&mut self, routine: RoutineId, place: usize, frame: &Frame) -> Result<()> {
        let plan = self.plan.clone();
        check_indices(routine.of(&plan), frame)?;
        self.submit(&[(&routine.of(&plan).steps[place], frame.turn)], frame, None)
    }

    unsafe fn profile(&mut self, routine: RoutineId, frame: &Frame) -> Result<Vec<(Summary, f64)>> {
        let (plan, queue) = (self.plan.clone(), self.queue.clone());
        if IS_IN_BROWSER || !queue.gpu.device.features().contains(Features::TIMESTAMP_QUERY) {
            return Err(Error::device(
                "profiling needs an adapter with timestamp queries, outside a browser",
            ));
        }
        let descriptor = QuerySetDescriptor { label: None, ty: QueryType::Timestamp, count: 2 };
        let clock = queue.gpu.attempt(|device| device.create_query_set(&descriptor))?;
        let read = |address| {
            let mut bytes = [0; size_of::<i64>()];
            // SAFETY: the dispatch before this has read the same i64.
            unsafe { queue.read(address, &mut bytes) }.map(|()| i64::from_le_bytes(bytes))
        };
        let routine = routine.of(&plan);
        check_indices(routine, frame)?;
        let order = routine.unrolled(|count| frame.sizes.eval(count));
        let timed = order.map(|(place, turn)| {
            let step = &routine.steps[place];
            self.submit(&[(step, turn)], frame, Some(&clock))?;
            Ok((
                summary(step).without_empty_slots(&Frame { turn, ..*frame }, read)?,
                self.elapsed(&clock)?,
            ))
        });
        timed.collect()
    }
}
