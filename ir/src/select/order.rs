//! Sorts tasks into waves.
//!
//! Heavy tasks run as soon as they can. Light ones wait until nothing heavy is ready, and so
//! gather into few launches. An average over ranks starts before either, and what needs its result
//! comes after both.

use std::collections::BTreeSet;

use crate::bufferize::Task;
use crate::kernel::Skeleton;

pub(super) fn waves(tasks: &[Task]) -> Vec<Vec<usize>> {
    let mut successors = vec![Vec::new(); tasks.len()];
    for (number, task) in tasks.iter().enumerate() {
        task.predecessors().for_each(|earlier| successors[earlier].push(number));
    }
    let mut waiting: Vec<usize> = tasks.iter().map(|task| task.predecessors().count()).collect();
    let mut ready: Vec<usize> = (0..tasks.len()).filter(|&task| waiting[task] == 0).collect();
    let mut waves = Vec::new();
    let averages: Vec<usize> =
        (0..tasks.len()).filter(|&task| tasks[task].is_all_reduce()).collect();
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
        for &next in wave.iter().flat_map(|&task| &successors[task]) {
            waiting[next] -= 1;
            ready.extend((waiting[next] == 0).then_some(next));
        }
        waves.push(wave);
    }
    assert_eq!(waves.iter().map(Vec::len).sum::<usize>(), tasks.len(), "a task never became ready");
    waves
}

pub(super) fn awaits_average(task: &Task, tasks: &[Task]) -> bool {
    task.producers.iter().any(|&producer| tasks[producer].is_all_reduce())
}

/// Tasks of equal urgency share a wave.
fn urgency(number: usize, tasks: &[Task], ends_bucket: bool) -> (u8, usize) {
    let task = &tasks[number];
    let class = match task.kernel.skeleton {
        _ if task.is_all_reduce() => return (0, number),
        _ if awaits_average(task, tasks) => 6,
        Skeleton::Matmul(_) => 2,
        Skeleton::Attention(_) | Skeleton::AttentionBackward(..) => 3,
        Skeleton::Scatter(_) | Skeleton::Window(_) | Skeleton::Foreign(..) => 4,
        _ if ends_bucket => 1,
        _ => 5,
    };
    (class, 0)
}
