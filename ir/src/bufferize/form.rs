//! Kernels with the buffers that they are called on, and what must run before each.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::Expr;
use crate::kernel::{Access, Kernel, Skeleton};
use crate::layout::{Buffer, Storage};
use crate::plan::Cost;
use crate::verify::{Verdict, ensure};

#[derive(Clone, Debug)]
pub struct Tasks {
    /// A [`Storage::NewState`] that is still bound is a temporary.
    pub buffers: Vec<Buffer>,
    pub tasks: Vec<Task>,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub kernel: Kernel,
    /// For each binding, its buffer and how many bytes into it the binding starts.
    pub buffers: Vec<(usize, Expr)>,
    pub immediates: Vec<i64>,
    /// Its bytes, operations and sites.
    pub cost: Cost,
    /// The tasks that compute what it loads.
    pub producers: BTreeSet<usize>,
    /// The other tasks that it waits for: those that read what it overwrites, and the checks.
    pub after: BTreeSet<usize>,
    /// The states whose values from before the call it reads.
    pub states_read: BTreeSet<usize>,
    /// Those of them that it reads at an index other than the one written, as in `w.set(w.t())`. It
    /// cannot update them in place.
    pub states_displaced: BTreeSet<usize>,
}

impl Task {
    pub fn new(kernel: Kernel, buffers: Vec<(usize, Expr)>, cost: Cost) -> Task {
        let (immediates, producers, after, states_read, states_displaced) = Default::default();
        Task { kernel, buffers, immediates, cost, producers, after, states_read, states_displaced }
    }

    pub fn is_all_reduce(&self) -> bool {
        self.kernel.skeleton == Skeleton::AllReduce
    }

    pub fn predecessors(&self) -> impl Iterator<Item = usize> {
        self.producers.union(&self.after).copied()
    }

    /// The buffers that it stores to.
    pub fn written(&self) -> impl Iterator<Item = usize> {
        let bound = self.buffers.iter().zip(&self.kernel.bindings);
        bound.filter(|(_, binding)| binding.access != Access::Read).map(|(&(buffer, _), _)| buffer)
    }
}

impl Buffer {
    pub fn state(&self) -> Option<usize> {
        if let Storage::State(state) = self.storage { Some(state) } else { None }
    }

    /// Whether it lies in the arena, once tasks have been described.
    pub fn is_temporary(&self) -> bool {
        matches!(self.storage, Storage::Temporary | Storage::NewState { .. })
    }
}

impl Tasks {
    /// For each state that is read, the tasks that read it.
    pub(super) fn state_readers(&self) -> BTreeMap<usize, Vec<usize>> {
        let mut readers: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (number, task) in self.tasks.iter().enumerate() {
            task.states_read
                .iter()
                .for_each(|&state| readers.entry(state).or_default().push(number));
        }
        readers
    }

    pub fn states_written(&self, task: &Task) -> Vec<usize> {
        task.written().filter_map(|buffer| self.buffers[buffer].state()).collect()
    }

    pub fn verify(&self) -> Verdict {
        let written: BTreeSet<usize> = self.tasks.iter().flat_map(Task::written).collect();
        let readers = self.state_readers();
        for (number, task) in self.tasks.iter().enumerate() {
            task.kernel.verify().map_err(|fault| format!("in task {number}, {fault}"))?;
            ensure!(
                task.buffers.len() == task.kernel.bindings.len(),
                "task {number} lacks a buffer"
            );
            for (&(buffer, _), binding) in task.buffers.iter().zip(&task.kernel.bindings) {
                let own = &self.buffers[buffer];
                let is_given = matches!(own.storage, Storage::Input(_) | Storage::Table(_));
                let is_sound = own.dtype == binding.dtype
                    && (binding.access == Access::Read || !is_given)
                    && (is_given
                        || own.state().is_some()
                        || written.contains(&buffer)
                        || own.bytes == Expr::ZERO);
                ensure!(is_sound, "task {number} cannot bind {}", own.name(buffer));
            }
            for state in self.states_written(task) {
                let is_ahead = |&reader: &usize| reader == number || task.after.contains(&reader);
                ensure!(
                    readers.get(&state).into_iter().flatten().all(is_ahead),
                    "task {number} overwrites state {state} too soon"
                );
                ensure!(
                    !task.states_displaced.contains(&state),
                    "task {number} races with itself on state {state}"
                );
            }
        }
        let edges = self
            .tasks
            .iter()
            .enumerate()
            .flat_map(|(number, task)| task.predecessors().map(move |own| (own, number)));
        let order = petgraph::graph::DiGraph::<(), (), usize>::from_edges(edges);
        ensure!(petgraph::algo::toposort(&order, None).is_ok(), "the tasks wait for each other");
        Ok(())
    }
}

impl fmt::Display for Tasks {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.tasks.iter().enumerate().try_for_each(|(number, task)| {
            let buffers =
                Vec::from_iter(task.buffers.iter().map(|&(own, _)| self.buffers[own].name(own)));
            write!(f, "task {number} on {}", buffers.join(", "))?;
            if task.predecessors().next().is_some() {
                write!(f, " after {:?}", Vec::from_iter(task.predecessors()))?;
            }
            write!(f, "\n{}", task.kernel)
        })
    }
}
