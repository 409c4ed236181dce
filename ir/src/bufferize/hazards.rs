//! Orders each write of a state after the reads of its old value.

use std::collections::BTreeSet;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use super::form::{Task, Tasks};
use crate::Expr;
use crate::graph::{Graph, Op};
use crate::kernel::{Access, Kernel};
use crate::layout::Storage;
use crate::plan::Cost;

/// Each task that must run before another overwrites a state, that other, and the state. A failed
/// index check leaves all state as it was, so the checks come first too.
fn state_edges(tasks: &Tasks) -> Vec<(usize, usize, usize)> {
    let readers = tasks.state_readers();
    let checks =
        Vec::from_iter((0..tasks.tasks.len()).filter(|&task| tasks.tasks[task].kernel.is_check()));
    let mut edges = Vec::new();
    for (writer, task) in tasks.tasks.iter().enumerate() {
        for state in tasks.states_written(task) {
            let earlier = readers.get(&state).into_iter().flatten().chain(&checks);
            edges.extend(
                earlier.filter(|&&other| other != writer).map(|&other| (other, writer, state)),
            );
        }
    }
    edges
}

pub(super) fn ordered(mut tasks: Tasks) -> Tasks {
    for (earlier, writer, _) in state_edges(&tasks) {
        tasks.tasks[writer].after.insert(earlier);
    }
    tasks
}

/// The states that cannot be updated in place. Without their edges no cycle is left, since a value
/// never depends on itself.
pub(super) fn conflicts(tasks: &Tasks) -> BTreeSet<usize> {
    let mut conflicts = BTreeSet::new();
    let mut order: DiGraph<(), (), usize> = DiGraph::default();
    let nodes = Vec::from_iter(tasks.tasks.iter().map(|_| order.add_node(())));
    for (number, task) in tasks.tasks.iter().enumerate() {
        order.extend_with_edges(
            task.producers.iter().map(|&producer| (nodes[producer], nodes[number])),
        );
        // Only a kernel with a body can hold its stores back after a fault.
        let is_unsafe =
            |state: &usize| task.states_displaced.contains(state) || task.kernel.stores.is_empty();
        conflicts.extend(tasks.states_written(task).into_iter().filter(is_unsafe));
    }
    let edges = state_edges(tasks);
    order.extend_with_edges(
        edges.iter().map(|&(earlier, writer, _)| (nodes[earlier], nodes[writer])),
    );
    let mut cycles = vec![0; nodes.len()];
    for (cycle, members) in kosaraju_scc(&order).into_iter().enumerate() {
        members.into_iter().for_each(|member| cycles[member.index()] = cycle);
    }
    conflicts.extend(
        edges
            .into_iter()
            .filter(|&(earlier, writer, _)| cycles[earlier] == cycles[writer])
            .map(|edge| edge.2),
    );
    conflicts
}

/// Adds a copy that commits each staged state, and one that starts it off if only part is written.
pub(super) fn with_commits(mut tasks: Tasks, staged: &BTreeSet<usize>, graph: &Graph) -> Tasks {
    for (new, buffer) in tasks.buffers.iter().enumerate() {
        let Storage::NewState { state, old } = buffer.storage else { continue };
        let Some(&(_, value)) =
            graph.writes.iter().find(|&&(own, _)| own == state && staged.contains(&state))
        else {
            continue;
        };
        let value = &graph.nodes[value];
        let copy = |from: usize, to: usize, access| {
            let cost = Cost { bytes: buffer.bytes * 2, sites: vec![value.site.0], ..Cost::NONE };
            Task::new(
                Kernel::copy(value.count(), value.dtype, access),
                vec![(from, Expr::ZERO), (to, Expr::ZERO)],
                cost,
            )
        };
        let count = tasks.tasks.len();
        let writers = BTreeSet::from_iter(
            (0..count).filter(|&task| tasks.tasks[task].written().any(|own| own == new)),
        );
        if let Op::Update { .. } = value.op {
            writers.iter().for_each(|&writer| tasks.tasks[writer].after.extend([count]));
            tasks.tasks.push(Task { states_read: [state].into(), ..copy(old, new, Access::Write) });
        }
        tasks.tasks.push(Task { producers: writers, ..copy(new, old, Access::WriteState) });
    }
    tasks
}
