//! Turns tasks into a routine: an order, a place in the arena for each temporary, and the calls.

mod arena;
mod form;
mod order;
mod overwrite;

use std::collections::BTreeSet;

pub(crate) use arena::pack_by_lifetime;
pub use form::Selected;

use crate::bufferize::{Task, Tasks};
use crate::kernel::{Attention, Limit, Skeleton};
use crate::layout::{Buffer, Storage};
use crate::plan::{Cache, Call, Cost, Exchange, Location, Region, Routine};
use crate::target::Device;
use crate::verify::verified;
use crate::{Expr, Var};

pub fn select(tasks: Tasks, device: &Device) -> Selected {
    let waves = order::waves(&tasks.tasks);
    let tasks =
        if device.overwrites_operands { overwrite::share_buffers(tasks, &waves) } else { tasks };
    let (offsets, arena_bytes) = arena::pack(&tasks, &waves);
    let (mut kernels, mut tables) = (Vec::new(), Vec::new());
    let mut locate = |(buffer, offset): (&Buffer, Expr)| match &buffer.storage {
        Storage::Input(number) => Location::Input(*number),
        Storage::Output(number) => Location::Output(*number),
        Storage::State(state) => Location::State(*state),
        Storage::Temporary | Storage::NewState { .. } => Location::Arena(offset),
        Storage::Table(values) => {
            tables.push(values.clone());
            Location::Table(tables.len() - 1)
        }
    };
    let locations = Vec::from_iter(tasks.buffers.iter().zip(offsets).map(&mut locate));
    let mut steps = Vec::new();
    for (wave, live_bytes) in waves.iter().zip(arena::live_bytes(&tasks, &waves)) {
        let calls = wave.iter().map(|&task| {
            kernels.push(tasks.tasks[task].kernel.clone());
            call(&tasks, &tasks.tasks[task], kernels.len() - 1, &locations, live_bytes)
        });
        steps.push(calls.collect());
    }
    let reads =
        BTreeSet::from_iter(tasks.tasks.iter().flat_map(|task| task.states_read.iter().copied()));
    let writes =
        BTreeSet::from_iter(tasks.tasks.iter().flat_map(|task| tasks.states_written(task)));
    let [reads, writes] = [reads, writes].map(Vec::from_iter);
    let routine =
        Routine { steps, repeats: Vec::new(), arena_bytes, reads, writes, cliffs: Vec::new() };
    verified("select", Selected { kernels, tables, routine }, Selected::verify)
}

fn call(
    tasks: &Tasks,
    task: &Task,
    kernel: usize,
    locations: &[Location],
    live_bytes: Expr,
) -> Call {
    let bound = |&(buffer, shift): &(usize, Expr)| match locations[buffer] {
        Location::Arena(offset) => Location::Arena(offset + shift),
        fixed => fixed,
    };
    let buffers = Vec::from_iter(task.buffers.iter().map(bound));
    let floats = BTreeSet::from_iter(
        task.written().filter(|&buffer| tasks.buffers[buffer].dtype.is_float()),
    );
    let region = |buffer: usize| {
        let own = &tasks.buffers[buffer];
        Region { location: locations[buffer], dtype: own.dtype, bytes: own.bytes }
    };
    let caches = match &task.kernel.skeleton {
        Skeleton::Attention(attention) => Vec::from_iter(cache(attention, &buffers)),
        _ => Vec::new(),
    };
    let exchange = match task.is_all_reduce() {
        true => Exchange::Average(task.kernel.cols),
        false if order::awaits_average(task, &tasks.tasks) => Exchange::Awaits,
        false => Exchange::None,
    };
    let cost = Cost {
        live_bytes,
        written: floats.into_iter().map(region).collect(),
        caches,
        ..task.cost.clone()
    };
    Call { kernel, buffers, immediates: task.immediates.clone(), exchange, cost }
}

fn cache(Attention { shape, limit, .. }: &Attention, buffers: &[Location]) -> Option<Cache> {
    let start = limit.as_ref().filter(|_| shape.limit == Limit::Start)?;
    let [offset, next] = [Expr::ZERO, Expr::ONE].map(|batch| start.offset.with(Var::Batch, batch));
    let (starts, batch) =
        if offset == next { (Expr::ONE, shape.batch) } else { (shape.batch, Expr::ONE) };
    Some(Cache {
        start: buffers[start.buffer],
        offset,
        pitch: next - offset,
        starts,
        queries: shape.queries,
        slots: shape.keys,
        bytes_per_slot: batch
            * (shape.kv_heads * (shape.width + shape.value_width) * shape.dtype.size() as i64),
        flops_per_slot: batch
            * shape.queries
            * (2 * shape.heads * (shape.width + shape.value_width)),
    })
}
