//! Sorts tasks into waves.
//!
//! Heavy tasks run as soon as they can. Light ones wait until nothing heavy is ready, and so
//! gather into few launches. An average over ranks starts before either, and what needs its result
//! comes after both.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, Edge};

use super::layout::Storage;
use super::task::Task;
use crate::kernel::{Access, Skeleton, Store};

/// The waves, or the states that cannot be overwritten in place.
pub(super) fn waves(
    tasks: &[Task],
    storage: &[Storage],
) -> Result<Vec<Vec<usize>>, BTreeSet<usize>> {
    let mut readers: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (number, task) in tasks.iter().enumerate() {
        task.states_read.iter().for_each(|&state| readers.entry(state).or_default().push(number));
    }
    let is_check =
        |&number: &usize| matches!(tasks[number].kernel.stores[..], [Store::Check { .. }]);
    let checks: Vec<usize> = (0..tasks.len()).filter(is_check).collect();

    // An edge's weight is the state whose write it delays.
    let mut graph: DiGraph<(), Option<usize>, usize> = DiGraph::default();
    let nodes: Vec<_> = tasks.iter().map(|_| graph.add_node(())).collect();
    let mut conflicts = BTreeSet::new();
    for (number, task) in tasks.iter().enumerate() {
        for &producer in &task.producers {
            graph.add_edge(nodes[producer], nodes[number], None);
        }
        for state in written(task, storage) {
            let earlier = readers.get(&state).into_iter().flatten().chain(&checks);
            for &other in earlier.filter(|&&other| other != number) {
                graph.add_edge(nodes[other], nodes[number], Some(state));
            }
            // Only a kernel with a body can hold its stores back after a fault.
            if task.states_roamed.contains(&state) || task.kernel.stores.is_empty() {
                conflicts.insert(state);
            }
        }
    }
    let mut cycles = vec![0; tasks.len()];
    for (cycle, members) in kosaraju_scc(&graph).into_iter().enumerate() {
        members.into_iter().for_each(|member| cycles[member.index()] = cycle);
    }
    let is_cyclic = |e: &&Edge<_, _>| cycles[e.source().index()] == cycles[e.target().index()];
    let cyclic = graph.raw_edges().iter().filter(is_cyclic);
    conflicts.extend(cyclic.clone().filter_map(|edge| edge.weight));
    if conflicts.is_empty() {
        // What is left is an update that waits for its own start.
        conflicts.extend(cyclic.flat_map(|edge| written(&tasks[edge.target().index()], storage)));
    }
    if !conflicts.is_empty() {
        return Err(conflicts);
    }

    let mut waiting = vec![0; tasks.len()];
    graph.raw_edges().iter().for_each(|edge| waiting[edge.target().index()] += 1);
    let mut ready: Vec<usize> = (0..tasks.len()).filter(|&task| waiting[task] == 0).collect();
    let mut waves = Vec::new();
    let averages: Vec<usize> = (0..tasks.len()).filter(|&task| tasks[task].is_average).collect();
    loop {
        // What is left of a bucket does not wait once all of it is ready.
        let buckets = averages.iter().map(|&average| &tasks[average].producers);
        let last_parts: BTreeSet<&usize> = buckets
            .filter(|parts| parts.iter().all(|&part| waiting[part] == 0))
            .flatten()
            .collect();
        let urgency = |task: usize| urgency(task, tasks, last_parts.contains(&task));
        let Some(first) = ready.iter().map(|&task| urgency(task)).min() else { break };
        let mut wave: Vec<usize> = ready.extract_if(.., |task| urgency(*task) == first).collect();
        wave.sort_unstable();
        for next in wave.iter().flat_map(|&task| graph.neighbors(nodes[task])) {
            waiting[next.index()] -= 1;
            if waiting[next.index()] == 0 {
                ready.push(next.index());
            }
        }
        waves.push(wave);
    }
    assert_eq!(waves.iter().map(Vec::len).sum::<usize>(), tasks.len(), "a task never became ready");
    Ok(waves)
}

fn written(task: &Task, storage: &[Storage]) -> impl Iterator<Item = usize> {
    let bindings = task.buffers.iter().zip(&task.kernel.bindings);
    let written = bindings.filter(|(_, binding)| binding.access == Access::WriteState);
    written.filter_map(|(&(buffer, _), _)| storage[buffer].state())
}

pub(super) fn awaits_average(task: &Task, tasks: &[Task]) -> bool {
    task.producers.iter().any(|&producer| tasks[producer].is_average)
}

/// Tasks of equal urgency share a wave.
fn urgency(number: usize, tasks: &[Task], ends_bucket: bool) -> (u8, usize) {
    let task = &tasks[number];
    let class = match task.kernel.skeleton {
        _ if task.is_average => return (0, number),
        _ if awaits_average(task, tasks) => 6,
        Skeleton::Map | Skeleton::Row { .. } if ends_bucket => 1,
        Skeleton::Matmul(_) => 2,
        Skeleton::Attention(_) | Skeleton::AttentionBackward(..) => 3,
        Skeleton::Scatter(_) => 4,
        Skeleton::Map | Skeleton::Row { .. } => 5,
    };
    (class, 0)
}
