//! Lets a map or row kernel put a result where an operand lies that nothing later reads.

use std::collections::BTreeMap;

use crate::bufferize::{Task, Tasks};
use crate::kernel::{Access, Kernel, Scalar, Skeleton, Store};
use crate::{Expr, Var};

pub(super) fn share_buffers(
    Tasks { buffers: all, mut tasks }: Tasks,
    waves: &[Vec<usize>],
) -> Tasks {
    // For each buffer, the waves that use it, each with the task, or with none if several do.
    let mut users: BTreeMap<usize, BTreeMap<usize, Option<usize>>> = BTreeMap::new();
    for (wave, members) in waves.iter().enumerate() {
        for &task in members {
            for &(buffer, _) in &tasks[task].buffers {
                let user = users.entry(buffer).or_default().entry(wave).or_insert(Some(task));
                *user = user.filter(|&only| only == task);
            }
        }
    }
    let mut moved: Vec<usize> = (0..all.len()).collect();
    for &number in waves.iter().flatten() {
        let Task { kernel, buffers, .. } = &tasks[number];
        if !matches!(kernel.skeleton, Skeleton::Map | Skeleton::Row { .. }) || kernel.slides() {
            continue;
        }
        let size = |binding: usize| {
            let (own, shift) = (&all[buffers[binding].0], buffers[binding].1);
            (own.is_temporary() && shift == Expr::ZERO).then_some((own.bytes, own.dtype.size()))
        };
        let mut taken = Vec::new();
        for store in &kernel.stores {
            let Store::Point { buffer: result, offset, .. } = *store else { continue };
            let is_new = users[&buffers[result].0].values().next() == Some(&Some(number));
            let operand = (0..buffers.len()).find(|&operand| {
                kernel.bindings[operand].access == Access::Read
                    && size(operand).is_some_and(|own| Some(own) == size(result))
                    && users[&buffers[operand].0].values().next_back() == Some(&Some(number))
                    && !taken.contains(&operand)
                    && is_read_in_time(kernel, operand, offset)
            });
            if let Some(operand) = operand.filter(|_| is_new && is_only_access(kernel, result)) {
                taken.push(operand);
                moved[buffers[result].0] = moved[buffers[operand].0];
            }
        }
    }
    tasks
        .iter_mut()
        .flat_map(|task| &mut task.buffers)
        .for_each(|(buffer, _)| *buffer = moved[*buffer]);
    Tasks { buffers: all, tasks }
}

fn is_only_access(kernel: &Kernel, binding: usize) -> bool {
    let stores = kernel.stores.iter().filter(|store| store.buffer() == Some(binding));
    stores.count() == 1 && loads(kernel, binding).next().is_none()
}

fn loads(kernel: &Kernel, binding: usize) -> impl Iterator<Item = (usize, Expr)> {
    kernel.body.iter().enumerate().filter_map(move |(id, value)| match value.op {
        Scalar::Load { buffer, offset, .. } if buffer == binding => Some((id, offset)),
        _ => None,
    })
}

/// Whether each load of the binding is at the point that stores to `stored`, or once for the
/// row, from that row, ahead of its reductions.
fn is_read_in_time(kernel: &Kernel, binding: usize, stored: Expr) -> bool {
    let (by_col, stages) = (kernel.varies_with(Var::Col), kernel.stages());
    let row_start = stored - Expr::var(Var::Col, kernel.cols);
    let has_barrier = stages.contains(&1) && !row_start.uses(Var::Col);
    loads(kernel, binding).all(|(id, offset)| match by_col[id] {
        true => offset == stored,
        false => has_barrier && stages[id] == 0 && (offset - row_start).is_within(kernel.cols),
    })
}
