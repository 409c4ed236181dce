//! Tensors outside a model, whose values the reference interpreter computes.
//!
//! A thread that is recording no model records one endless `#[init]`. A node is computed when it is
//! read, checked or written to state, so the placeholders of loops and gradient rules never are.

mod host;
mod values;

use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

pub use host::Scalar;
use rustc_hash::FxHashMap;
use values::Values;

use crate::autodiff::{Presence, reached};
use crate::graph::{NodeId, Op};
use crate::interpret::Value;
use crate::record::{Outcome, Problem, Recorder, aside, emit, mistake, try_attempt, with};
use crate::scalar::GOLDEN_GAMMA;
use crate::{Atom, Expr, Param, Slot, Tensor};

/// What the recorder keeps outside a model.
pub(crate) struct Eager {
    /// The first node of each run of nodes, and the epoch of their tensors. A [`scope`] ends a run,
    /// so that a tensor which it freed is not taken for the node that has its number now.
    runs: Vec<(NodeId, u32)>,
    /// Tells this thread's state from another's.
    pub home: u32,
    seed: u64,
    values: Values,
    /// Each node that has been a state's value, in order, with its slot.
    snapshots: Vec<(NodeId, usize)>,
    /// What the operation in progress has written.
    written: Vec<(NodeId, usize)>,
    /// Each changed state's value, which could otherwise be had again only by repeating every step.
    held: FxHashMap<usize, Rc<Value>>,
}

/// An epoch that no other thread and no model has.
fn new_epoch() -> u32 {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    COUNT.fetch_add(1, Ordering::Relaxed) | 1 << 31
}

impl Eager {
    pub fn new() -> Eager {
        let home = new_epoch();
        let (values, snapshots, written, held) = Default::default();
        Eager { runs: vec![(0, home)], home, seed: 0, values, snapshots, written, held }
    }

    pub fn epoch_of(&self, node: NodeId) -> u32 {
        self.runs[self.runs.partition_point(|run| run.0 <= node) - 1].1
    }

    /// What a model with this seed draws from in `#[init]`.
    pub fn random_key(&self) -> i64 {
        self.seed.wrapping_mul(GOLDEN_GAMMA) as i64
    }

    pub fn note_snapshot(&mut self, value: Tensor, slot: Slot) {
        self.snapshots.push((value.node as NodeId, slot.0));
    }

    pub fn note_write(&mut self, value: Tensor, slot: Slot) {
        self.written.push((value.node as NodeId, slot.0));
    }
}

/// Makes this thread's later random numbers those that a model with this seed draws in `#[init]`.
/// A thread starts with the seed zero.
pub fn seed(seed: u64) {
    with(|recorder| {
        if let Some(eager) = &mut recorder.eager {
            (eager.seed, recorder.streams) = (seed, 0);
        }
    });
}

/// Sets what [`is_training`](crate::is_training) gives on this thread, and so whether dropout and
/// batch norm act as in a `#[train]` entry point. A thread starts without.
pub fn set_training(is_training: bool) {
    with(|recorder| recorder.training = is_training);
}

/// Runs `work`, and then frees the tensors that it made. Parameters and buffers keep their values.
///
/// Tensors are `Copy`, so nothing else tells that one is no longer wanted: each operation leaves a
/// few hundred bytes, and [`Tensor::from_slice`] its data, until the thread ends. Put each step of a
/// long loop in a scope. Using one of its tensors afterwards panics.
pub fn scope<T>(work: impl FnOnce() -> T) -> T {
    let start = try_attempt("scope", || {
        with(|recorder| {
            recorder.has_values()?;
            Ok((recorder.graph.nodes.len(), recorder.rules.len()))
        })
    });
    let result = work();
    if let Some((nodes, rules)) = start {
        try_attempt("scope", || aside(|recorder| recorder.free_from(nodes, rules)));
    }
    result
}

impl Recorder {
    /// Whether tensors can be computed at this point.
    fn has_values(&self) -> Outcome<()> {
        if self.eager.is_none() {
            return Err(mistake("a tensor in a model has no values while the model is built"));
        }
        if self.template_start > 0 {
            let message = "the body of a `scan`, a `checkpoint` or a gradient rule has no values";
            return Err(mistake(message).help("return the tensor from it, and read the result"));
        }
        Ok(())
    }

    fn value(&mut self, node: NodeId) -> Outcome<Rc<Value>> {
        self.has_values()?;
        let eager = self.eager.as_mut().ok_or(Problem::Poisoned)?;
        eager.values.get(&self.graph, &self.checks, node).map_err(mistake)
    }

    fn keep(&mut self, node: NodeId, slot: usize) -> Outcome<()> {
        let value = self.value(node)?;
        self.eager.as_mut().ok_or(Problem::Poisoned)?.held.insert(slot, value);
        Ok(())
    }

    /// Ends an operation that the user called: checks its indices and computes the state that it
    /// wrote. Gives what to panic with, if it made a mistake.
    pub(crate) fn settle(&mut self) -> Option<String> {
        let message = match std::mem::take(&mut self.diagnostics).into_iter().next() {
            Some(first) => Problem::Mistake { message: first.message, help: first.help },
            // A body's checks become its own, and it writes no state.
            None if self.template_start > 0 => return None,
            None => self.catch_up().err()?,
        };
        // The panic skips whatever would have undone these, and a test may catch it and go on.
        (self.turn, self.guard, self.template_start) = (None, None, 0);
        self.placeholders.clear();
        self.graph.checks.clear();
        match message {
            Problem::Mistake { message, help: Some(help) } => {
                Some(format!("{message}\nhelp: {help}"))
            }
            Problem::Mistake { message, help: None } => Some(message),
            Problem::Poisoned => None,
        }
    }

    fn catch_up(&mut self) -> Outcome<()> {
        let written = std::mem::take(&mut self.eager.as_mut().ok_or(Problem::Poisoned)?.written);
        for check in std::mem::take(&mut self.graph.checks) {
            self.value(check)?;
        }
        written.into_iter().try_for_each(|(node, slot)| self.keep(node, slot))
    }

    fn free_from(&mut self, start: NodeId, rules: usize) -> Outcome<()> {
        self.catch_up()?;
        let snapshots = &mut self.eager.as_mut().ok_or(Problem::Poisoned)?.snapshots;
        for (node, slot) in snapshots.split_off(snapshots.partition_point(|own| own.0 < start)) {
            if self.slots[slot].value.is_some_and(|value| value.node as NodeId == node) {
                self.keep(node, slot)?;
                self.slots[slot].value = None;
            }
        }
        for slot in &mut self.slots {
            if matches!(slot.presence, Presence::If(own) if own.node as NodeId >= start) {
                slot.presence = Presence::Unknown;
            }
        }
        self.graph.nodes.truncate(start);
        self.rules.truncate(rules);
        self.softmaxes.truncate(self.softmaxes.partition_point(|&rule| rule < rules));
        self.shortcuts.truncate(self.shortcuts.partition_point(|own| own.result < start));
        let eager = self.eager.as_mut().ok_or(Problem::Poisoned)?;
        eager.values.free_from(start);
        eager.runs.truncate(eager.runs.partition_point(|run| run.0 < start));
        eager.runs.push((start, new_epoch()));
        Ok(())
    }

    /// The trained parameters' values that `loss` depends on. Those of all earlier steps are still
    /// in the graph, and to offer them to autodiff would make a loop's time quadratic.
    pub(crate) fn snapshots_behind(&self, loss: NodeId) -> Option<Vec<(Param, Tensor)>> {
        let Eager { snapshots, home, .. } = self.eager.as_deref()?;
        let snapshot = |node: NodeId| {
            let slot = snapshots[snapshots.binary_search_by_key(&node, |own| own.0).ok()?].1;
            self.slots[slot].is_trained().then(|| (Param(Slot(slot, *home)), self.tensor(node)))
        };
        let behind = reached(&self.graph.nodes, &[loss], 0);
        let mut found = Vec::from_iter(behind.into_iter().filter_map(snapshot));
        found.sort_by_key(|(param, _)| param.0.0);
        Some(found)
    }
}

/// The value that a [`scope`] left a state with.
pub(crate) fn held(slot: Slot) -> Option<Tensor> {
    let (table, data) = with(|recorder| {
        let value = recorder.eager.as_ref()?.held.get(&slot.0)?;
        Some((Op::Table(value.elements[..].into()), recorder.slots[slot.0].clone()))
    })?;
    Some(emit(table, &[], data.dtype, &data.shape))
}

/// Refuses a node that depends on a run-time size, which only a call gives a value.
pub(crate) fn check_constant(op: &Op, shape: &[Expr]) -> Outcome<()> {
    let own = match op {
        Op::Size(size) | Op::Slice { start: size, .. } => Some(size),
        _ => None,
    };
    let mut unknown = None;
    for size in shape.iter().chain(own) {
        size.for_each_leaf(&mut |atom| {
            if let Atom::Size { name, .. } = atom {
                unknown = Some(name.0);
            }
        });
    }
    unknown.map_or(Ok(()), |name| {
        Err(mistake(format!("the run-time size `{name}` has no value outside a model"))
            .help("write a number, or take the size from a tensor, as in `x.size(0)`"))
    })
}
