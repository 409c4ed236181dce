//! What each skeleton asks of its operands, and whether a value's place gives that.

use super::form::{LaidOut, Operand};
use crate::analysis::{
    Padded, behind_views, follow, probe, shown, strides_of, through_padding, under_windows,
};
use crate::graph::{AttentionOperands, Forward, Graph, Node, NodeId, Op};
use crate::kernel::Gathered;
use crate::{DType, Expr, Literal, Var};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Demand {
    /// A batch of aligned matrices, with either stride one.
    Matrices,
    /// Aligned, with the last stride one.
    Heads,
    /// The last stride is one.
    Channels,
    /// A batch with any strides.
    Any,
    /// Row-major, from the start of a buffer.
    Dense,
    /// Nothing: the kernel computes the elements that it needs.
    Computed,
}

/// What an operation's skeleton asks of each input, and of each result that it stores itself.
pub(super) fn demands(node: &Node) -> Option<[Vec<Demand>; 2]> {
    use Demand::{Any, Channels, Computed, Dense, Heads, Matrices};
    let each = |demand| vec![demand; node.inputs.len()];
    Some(match &node.op {
        Op::Matmul { .. } => [each(Matrices), Vec::new()],
        Op::GroupedMatmul { .. } => {
            [[Matrices, Matrices, Dense, Dense][..node.inputs.len()].into(), Vec::new()]
        }
        Op::Scatter { .. } => [[&[Computed], &each(Any)[1..]].concat(), Vec::new()],
        Op::Sparse { .. } => [each(Dense), vec![Dense]],
        Op::Window(_) => [each(Channels), Vec::new()],
        Op::Foreign(kernel) => [each(Dense), vec![Dense; kernel.results.len()]],
        Op::Attention(own) | Op::AttentionGrad(own) => {
            let given = own.operands(&node.inputs);
            let forward = given.forward.map(|_| Forward { out: Heads, lse: Dense, d_out: Heads });
            let limit = given.limit.map(|_| Any);
            let modifiers = own.modifiers.iter().map(|&kind| (kind, Computed)).collect();
            let inputs =
                AttentionOperands { q: Heads, k: Heads, v: Heads, limit, modifiers, forward };
            let results = if forward.is_some() {
                vec![Heads, Heads, Heads, Dense]
            } else {
                vec![Heads, Dense]
            };
            [inputs.to_vec(), results]
        }
        _ => return None,
    })
}

impl LaidOut {
    /// The operand, if it is a view of a node in memory that is as `demand` asks.
    pub(super) fn as_strided(&self, id: NodeId, demand: Demand) -> Option<Operand> {
        let node = &self.graph.nodes[id];
        self.placements[behind_views(&self.graph, id)].as_ref().and_then(|placement| {
            self.meeting(node, demand, |flat| placement.offset_of(follow(&self.graph, id, flat).1))
        })
    }

    /// The node as an operand, if `address` puts its elements as `demand` asks.
    pub(super) fn meeting(
        &self,
        node: &Node,
        demand: Demand,
        address: impl Fn(Expr) -> Expr,
    ) -> Option<Operand> {
        let batched = matches!(demand, Demand::Matrices | Demand::Any);
        let flat = [node.count()];
        let shape = if demand == Demand::Dense { &flat } else { &node.shape[..] };
        let (offset, mut strides) = strides_of(address(probe(shape, batched)), shape, batched)?;
        let (sizes, last) = (&shape[usize::from(batched)..], strides.len() - 1);
        if !batched && sizes[last] == Expr::ONE {
            strides[last] = Expr::ONE;
        }
        let unit = self.aligned_elements(node.dtype);
        let runs_along = |axis: usize| {
            let is_pitch = |other: usize| {
                let is_positive = strides[other].terms().first().is_some_and(|t| t.coefficient > 0);
                strides[other].is_multiple_of(unit) && (is_positive || sizes[other] == Expr::ONE)
            };
            strides[axis] == Expr::ONE
                && offset.is_multiple_of(unit)
                && (0..strides.len()).all(|other| other == axis || is_pitch(other))
        };
        let is_met = match demand {
            Demand::Heads => runs_along(last),
            Demand::Matrices if self.alignment.is_some() => runs_along(0) || runs_along(1),
            Demand::Matrices | Demand::Any | Demand::Computed => true,
            Demand::Channels => strides[last] == Expr::ONE,
            Demand::Dense => strides[last] == Expr::ONE && offset == Expr::ZERO,
        };
        is_met.then_some(Operand::Strided { offset, strides })
    }

    /// A left operand that is a padded view of one node, with that node. If it has no place yet, the
    /// runs are where they would be were it dense.
    pub(super) fn as_gathered(&self, id: NodeId) -> Option<(NodeId, Operand)> {
        let node = &self.graph.nodes[id];
        let runs = match self.alignment {
            Some(_) => vec![self.aligned_elements(node.dtype)],
            None => window_runs(&self.graph, id)?,
        };
        runs.into_iter().find_map(|run| self.gathered_in_runs(id, run))
    }

    /// The same for overlapping windows of floats, which any target can gather one by one.
    pub(super) fn as_gathered_singly(&self, id: NodeId) -> Option<(NodeId, Operand)> {
        let (node, image) = (&self.graph.nodes[id], under_windows(&self.graph, id)?);
        let overlaps = node.count().at_bounds() / 2 > self.graph.nodes[image].count().at_bounds();
        (node.dtype == DType::F32 && overlaps).then(|| self.gathered_in_runs(id, 1))?
    }

    fn gathered_in_runs(&self, id: NodeId, run: i64) -> Option<(NodeId, Operand)> {
        let (graph, node) = (&self.graph, &self.graph.nodes[id]);
        let lane = Expr::var(Var::Lane, run.into());
        [2, 1].into_iter().find_map(|axis| {
            let (mut at, length) = ([Expr::var(Var::Batch, node.shape[0]); 3], node.shape[axis]);
            at[axis] = Expr::var(Var::Col, length.exact_div(run)?) * run + lane;
            at[3 - axis] = Expr::var(Var::Row, node.shape[3 - axis]);
            let address = |base: NodeId, flat: Expr| {
                self.placements[base].as_ref().map_or(flat, |own| own.offset_of(flat))
            };
            let Padded { base, flat, guard, fill } =
                through_padding(graph, id, Expr::flatten(&at, &node.shape), &|_| true, &address);
            let offset = flat - lane;
            let is_even = guard.iter().chain([&offset]).all(|e| !e.uses(Var::Lane));
            let is_value = !matches!(graph.nodes[base].op, Op::Const(_))
                && fill.is_none_or(|fill| fill == Literal::Float(0.0));
            let strides = [1, 2].map(|own| if own == axis { Expr::ONE } else { length }).into();
            let is_aligned = self.alignment.is_none() || offset.is_multiple_of(run);
            let runs = Gathered { run, offset, guard };
            (is_even && is_value && is_aligned)
                .then_some((base, Operand::Gathered { runs, strides }))
        })
    }
}

/// For a view of sliding windows, the runs to try: the longest that divides each axis that is
/// innermost on the way to them, and then single elements.
fn window_runs(graph: &Graph, mut id: NodeId) -> Option<Vec<i64>> {
    const LONGEST: i64 = 64;
    let mut runs = Vec::new();
    loop {
        let node = &graph.nodes[id];
        if let Some(innermost) = node.shape.last().filter(|_| node.op != Op::Reshape) {
            runs.extend((2..=LONGEST).rev().find(|&run| innermost.is_multiple_of(run)));
        }
        if let Op::Unfold { .. } = node.op {
            return Some([runs, vec![1]].concat());
        }
        id = shown(graph, id)?;
    }
}
