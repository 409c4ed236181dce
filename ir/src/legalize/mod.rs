//! Rewrites a graph into the operations, and the sizes of operation, that a target has kernels for.
//!
//! A legal graph has no loop or call. Its reductions and prefix scans run along the middle of
//! three axes. A problem with too little parallelism is split into parts that a second kernel joins,
//! so nothing needs atomics.

mod attention;
mod axes;
mod buckets;
mod calls;
mod concatenations;
mod derived;
mod gates;
mod groups;
mod heads;
mod messages;
mod paddings;
mod pages;
mod products;
mod reductions;
mod scans;
mod scatter;
mod siblings;
mod sparse;
mod strips;
mod sums;
mod tiles;
mod updates;

use std::fmt;

pub use calls::{missed_kernels, resolve_calls};
pub use derived::{Derived, derive};
pub use strips::in_strips;

use crate::analysis::attention_shape;
use crate::graph::{Graph, Node, NodeId, Op};
use crate::plan::Cliff;
use crate::record::{Outcome, expanding};
use crate::target::Target;
use crate::verify::{Verdict, ensure, verified};
use crate::{Expr, Tensor};

#[derive(Clone, Debug)]
pub struct Legal {
    pub graph: Graph,
    pub cliffs: Vec<Cliff>,
}

/// `graph` has no loops or calls.
pub fn legalize(graph: &Graph, target: &dyn Target) -> Legal {
    let graph = heads::share_repeated(&buckets::fill_buckets(graph));
    let graph = sums::sum_products(&paddings::absorb(&graph), target);
    let graph = axes::reorder(&groups::join_groups(&graph, target));
    let graph = concatenations::slice_paddings(&concatenations::narrow_parts(&graph));
    let (mut cliffs, mut tiles, uses) = (Vec::new(), tiles::Known::default(), graph.uses());
    let graph = expanding(&graph, |id, inputs| {
        let node = &graph.nodes[id];
        match node.op {
            Op::Attention(_) | Op::AttentionGrad(_) => {
                attention::legalize(&graph, id, inputs, &uses, target, &mut tiles, &mut cliffs)
            }
            Op::Update { .. } => {
                Ok(Some(vec![updates::legalize(&graph, id, inputs, &uses, &mut cliffs)?]))
            }
            Op::Sparse { .. } => {
                Ok(sparse::decomposed(&graph, id, inputs, target)?.map(|value| vec![value]))
            }
            _ => Ok(None),
        }
    });
    let mut sorts = scatter::Sorts::default();
    let graph = expanding(&graph, |id, inputs| split(&graph, id, inputs, target, &mut sorts));
    let graph = messages::sort_indices(graph);
    let graph = gates::separate(&graph, target);
    verified("legalize", Legal { graph, cliffs }, Legal::verify)
}

/// The node in the parts that the target is fastest at.
fn split(
    graph: &Graph,
    id: NodeId,
    inputs: &[Tensor],
    target: &dyn Target,
    sorts: &mut scatter::Sorts,
) -> Outcome<Option<Vec<Tensor>>> {
    let node = &graph.nodes[id];
    let values = if node.op.results().is_some() {
        &graph.nodes[graph.results(id)]
    } else {
        &graph.nodes[id..=id]
    };
    let parts = match &node.op {
        Op::Check { .. } | Op::Foreign(_) => return Ok(None),
        _ if values.iter().all(|value| value.count() == Expr::ZERO) => {
            values.iter().map(|value| Tensor::splat(0.0, value.dtype, &value.shape)).collect()
        }
        Op::GroupedMatmul { .. } if inputs[0].size(2).expr() == Expr::ZERO => {
            vec![Tensor::splat(0.0, node.dtype, &node.shape)]
        }
        Op::Matmul { .. } if inputs.len() == 2 => {
            vec![products::legalize(graph, id, inputs, target)?]
        }
        Op::Scatter { .. } => vec![scatter::legalize(graph, id, inputs, target, sorts)?],
        Op::Sparse { op, .. } => {
            vec![sparse::legal(*op, inputs, values[0].dtype, values[0].shape[1], target)?]
        }
        Op::Reduce { op, axes } => vec![reductions::over_axes(*op, inputs[0], axes, target)?],
        Op::PrefixScan(scan) => scans::legalize(scan, inputs, target)?,
        Op::Window(window) => match reductions::window(window, inputs, &values[0].shape, target)? {
            Some(sum) => vec![sum],
            None => return Ok(None),
        },
        _ => return Ok(None),
    };
    Ok(Some(parts.iter().zip(values).map(|(part, value)| part.reshaped(&value.shape)).collect()))
}

impl Legal {
    pub fn verify(&self) -> Verdict {
        self.graph.verify()?;
        for (id, Node { op, inputs, .. }) in self.graph.nodes.iter().enumerate() {
            let has_three_axes = || self.graph.nodes[inputs[0]].shape.len() == 3;
            let is_legal = match op {
                Op::Loop(_) | Op::Call(_) | Op::PartialSums => false,
                Op::Reduce { axes, .. } => axes == &[1] && has_three_axes(),
                Op::PrefixScan(scan) => scan.axis == 1 && has_three_axes(),
                Op::Attention(_) | Op::AttentionGrad(_) => {
                    attention_shape(&self.graph, id).is_some()
                }
                Op::Update { .. } => self.graph.writes.iter().any(|&(_, value)| value == id),
                _ => true,
            };
            ensure!(is_legal, "no kernel does %{id}");
        }
        Ok(())
    }
}

impl fmt::Display for Legal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.graph)?;
        self.cliffs.iter().try_for_each(|cliff| writeln!(f, "cliff: {}", cliff.message))
    }
}
