//! From graphs to kernels and a plan, once per target.
//!
//! Each graph is [lowered](lower) to what the target has kernels for. [`layout`] places the values
//! that must be in memory, [`group`] gives every value a home kernel, and [`cut`] decides which
//! others are stored rather than recomputed. [`task`] describes the kernels, [`order`] sorts them
//! into waves and [`arena`] packs their temporaries, of which [`remake`] and [`overwrite`] save some.

mod arena;
mod body;
mod buckets;
mod cut;
mod derived;
mod footprint;
mod group;
mod index;
mod layout;
mod loops;
mod lower;
mod order;
mod overwrite;
mod prologue;
mod remake;
mod siblings;
mod sums;
mod target;
mod task;
mod twins;
mod unpacking;
mod vector;

use std::borrow::Cow;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
pub use target::Target;

use crate::graph::{Graph, Module};
use crate::kernel::{Access, Kernel};
use crate::plan::{Call, Cost, Exchange, Location, Plan, Routine, Wave};
use group::Groups;
use layout::{Layout, Storage};
use task::Task;

/// A module's distinct kernels and the plan that calls them.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub kernels: Vec<Kernel>,
    pub plan: Plan<Wave>,
}

/// Fuses and orders everything that `module` computes.
pub fn schedule(module: &Module, target: &dyn Target) -> Schedule {
    let derived = derived::derive(module, target);
    let mut scheduler = Scheduler { target, kernels: Vec::new(), numbers: FxHashMap::default() };
    let joint: Vec<usize> =
        (0..derived.entries.len()).filter(|&entry| derived.entries[entry].spans_ranks()).collect();
    let alone = derived.entries.iter().map(Graph::alone);
    let graphs = alone.chain(joint.iter().map(|&entry| Cow::Borrowed(&derived.entries[entry])));
    let plan = Plan {
        entries: graphs.map(|graph| scheduler.routine(&graph)).collect(),
        joint,
        inits: module.inits.iter().map(|graph| scheduler.routine(graph)).collect(),
        refresh: scheduler.routine(&derived.refresh),
        derived: derived.states,
    };
    Schedule { kernels: scheduler.kernels, plan }
}

struct Scheduler<'t> {
    target: &'t dyn Target,
    kernels: Vec<Kernel>,
    numbers: FxHashMap<Kernel, usize>,
}

impl Scheduler<'_> {
    fn routine(&mut self, graph: &Graph) -> Routine<Wave> {
        if loops::has_loops(graph) {
            return loops::routine(graph, &mut |straight| self.routine(straight));
        }

        // State is updated in place, except where that turns out to overwrite what is still needed.
        let mut staged = BTreeSet::new();
        loop {
            let mut layout =
                Layout::new(lower::lower(graph, &staged, self.target), &staged, self.target);
            let mut groups = Groups::new(&mut layout, self.target);
            cut::choose_stores(&mut layout, &groups, self.target);
            remake::remake_operands(&mut layout, &mut groups, self.target);
            let mut tasks = task::describe(&mut layout, &groups);
            match order::waves(&tasks, &layout.storage) {
                Ok(waves) => {
                    if self.target.overwrites_operands() {
                        overwrite::share_buffers(&layout.storage, &mut tasks, &waves);
                    }
                    return self.assemble(graph, &layout.storage, &tasks, &waves);
                }
                Err(states) => {
                    assert!(!states.is_subset(&staged), "the kernels depend on each other");
                    staged.extend(states);
                }
            }
        }
    }

    fn assemble(
        &mut self,
        graph: &Graph,
        storage: &[Storage],
        tasks: &[Task],
        waves: &[Vec<usize>],
    ) -> Routine<Wave> {
        let (offsets, arena_bytes) = arena::pack(storage, tasks, waves);
        let (mut reads, mut writes) = (BTreeSet::new(), BTreeSet::new());
        let mut call = |task: &Task, live_bytes| {
            let mut buffers = Vec::new();
            for (&(buffer, shift), binding) in task.buffers.iter().zip(&task.kernel.bindings) {
                buffers.push(match storage[buffer] {
                    Storage::Fixed(location) => location,
                    Storage::Temporary(_) => Location::Arena(offsets[buffer] + shift),
                });
                if let (Some(state), Access::WriteState) = (storage[buffer].state(), binding.access)
                {
                    writes.insert(state);
                }
            }
            reads.extend(&task.states_read);
            let kernel = self.numbers.get(&task.kernel).copied().unwrap_or_else(|| {
                self.numbers.insert(task.kernel.clone(), self.kernels.len());
                self.kernels.push(task.kernel.clone());
                self.kernels.len() - 1
            });
            let cost = Cost {
                precision: footprint::precision(&task.kernel),
                live_bytes,
                written: footprint::written(task, graph, storage, &offsets),
                ..task.cost.clone()
            };
            let exchange = match task.is_average {
                true => Exchange::Average(task.kernel.cols),
                false if order::awaits_average(task, tasks) => Exchange::Awaits,
                false => Exchange::None,
            };
            Call { kernel, buffers, immediates: task.immediates.clone(), exchange, cost }
        };
        let steps = (waves.iter().zip(footprint::live_bytes(storage, tasks, waves)))
            .map(|(wave, live)| wave.iter().map(|&task| call(&tasks[task], live)).collect())
            .collect();
        Routine {
            steps,
            repeats: Vec::new(),
            arena_bytes,
            reads: reads.into_iter().collect(),
            writes: writes.into_iter().collect(),
        }
    }
}
