//! What each call does to memory, which the runtime needs only to report on it.

use super::arena::lifetimes;
use super::layout::Storage;
use super::task::Task;
use crate::graph::{Graph, NodeId};
use crate::kernel::{Access, Kernel, Skeleton};
use crate::plan::{Location, Region};
use crate::{DType, Expr, Precision};

/// The bytes of the temporaries that are alive during each wave.
pub(super) fn live_bytes(storage: &[Storage], tasks: &[Task], waves: &[Vec<usize>]) -> Vec<Expr> {
    let mut changes = vec![Expr::ZERO; waves.len() + 1];
    for (buffer, (first, last)) in lifetimes(tasks, waves) {
        if let Storage::Temporary(bytes) = storage[buffer] {
            changes[first] = changes[first] + bytes;
            changes[last + 1] = changes[last + 1] - bytes;
        }
    }
    let total = |sum: &mut Expr, change: Expr| {
        *sum = *sum + change;
        Some(*sum)
    };
    changes.into_iter().scan(Expr::ZERO, total).take(waves.len()).collect()
}

/// The floating-point buffers that the task stores to, given where the arena has each temporary.
pub(super) fn written(
    task: &Task,
    graph: &Graph,
    storage: &[Storage],
    offsets: &[Expr],
) -> Vec<Region> {
    let bytes = |id: NodeId| graph.nodes[id].count() * graph.nodes[id].dtype.size() as i64;
    let mut regions = Vec::new();
    for (&(buffer, _), binding) in task.buffers.iter().zip(&task.kernel.bindings) {
        let (location, bytes) = match storage[buffer] {
            _ if binding.access == Access::Read || !binding.dtype.is_float() => continue,
            Storage::Temporary(bytes) => (Location::Arena(offsets[buffer]), bytes),
            Storage::Fixed(at @ Location::Output(number)) => (at, bytes(graph.outputs[number])),
            Storage::Fixed(at) => {
                let write = graph.writes.iter().find(|(state, _)| at == Location::State(*state));
                let Some(&(_, value)) = write else { continue };
                (at, bytes(value))
            }
        };
        let region = Region { location, dtype: binding.dtype, bytes };
        if !regions.contains(&region) {
            regions.push(region);
        }
    }
    regions
}

/// What the kernel's matrix products multiply. Both half types count as bf16.
pub(super) fn precision(kernel: &Kernel) -> Precision {
    let (dtype, tf32) = match &kernel.skeleton {
        Skeleton::Matmul(matmul) => (matmul.product.dtype, matmul.product.tf32),
        Skeleton::Attention(own) | Skeleton::AttentionBackward(own, _) => (own.shape.dtype, false),
        _ => (DType::F32, false),
    };
    match (dtype, tf32) {
        (DType::F32, false) => Precision::F32,
        (DType::F32, true) => Precision::Tf32,
        _ => Precision::Bf16,
    }
}
