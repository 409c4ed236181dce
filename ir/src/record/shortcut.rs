//! Fused attention that stands for attention as it was written.

use std::mem::replace;

use rustc_hash::FxHashSet;

use super::{Outcome, Recorder, emit, tensor_at, try_attempt, with};
use crate::Tensor;
use crate::autodiff::pull_until;
use crate::graph::{Graph, Node, NodeId, Op, Site};

/// Fewer scores than this are not worth a note.
const FEWEST_NOTED: i64 = 1 << 20;

pub(crate) struct Shortcut {
    /// A reshape of the fused result, which the rest of the model reads.
    pub result: NodeId,
    /// The same value as it was written.
    written: NodeId,
    /// The queries' products with the keys.
    products: NodeId,
    /// What `written` depends on and the fused result does not, so that no gradient reaches it.
    bypassed: Vec<NodeId>,
}

impl Shortcut {
    /// `fused` in place of `written`. Every gradient of either passes through one of `operands`, unless
    /// it is for something `bypassed`.
    pub fn take(
        [fused, written]: [Tensor; 2],
        products: NodeId,
        mut operands: Vec<NodeId>,
        bypassed: Vec<NodeId>,
    ) -> Outcome {
        let (dtype, shape) = written.layout()?;
        let fused = fused.to_dtype(dtype).reshaped(&shape);
        operands.sort_unstable();
        operands.dedup();
        let tensors = Vec::from_iter(operands.iter().map(|&id| tensor_at(id)));
        let count = tensors.len();
        // The gradients have the fused values, and those as written have any gradients of theirs.
        let gradients = move |gradient: Tensor| {
            let [fast, plain] =
                [fused, written].map(|own| pull_until(&[(own, gradient)], &operands));
            let each = |((fast, plain), &operand): ((Option<Tensor>, Option<Tensor>), _)| match fast
                .zip(plain)
            {
                Some((fast, plain)) => fast.with_rule(&[plain], |second| vec![second]),
                None => Ok(tensor_at(operand).zeros_like()),
            };
            fast?.into_iter().zip(plain?).zip(&operands).map(each).collect()
        };
        let ruled = fused.with_rule(&tensors, move |gradient| {
            try_attempt("backward", || gradients(gradient))
                .unwrap_or_else(|| vec![Tensor::POISON; count])
        })?;
        let result = emit(Op::Reshape, &[ruled], dtype, &shape);
        let shortcut =
            Shortcut { result: result.id()?, written: written.id()?, products, bypassed };
        with(|recorder| recorder.shortcuts.push(shortcut));
        Ok(result)
    }
}

/// Goes back to what was written wherever a gradient is wanted for something that fusing bypassed,
/// such as the probabilities.
pub(crate) fn undo_shortcuts_past(targets: &[NodeId]) {
    with(|Recorder { shortcuts, graph, .. }| {
        let first = targets.iter().copied().min().unwrap_or(NodeId::MAX);
        let later = &shortcuts[shortcuts.partition_point(|own| own.result < first)..];
        let targets = FxHashSet::from_iter(targets.iter().copied());
        for own in later.iter().filter(|own| own.bypassed.iter().any(|id| targets.contains(id))) {
            graph.nodes[own.result].inputs[0] = own.written;
        }
    });
}

/// Runs a model's closure whose nodes may be copied. A shortcut in a copy cannot be undone, so one in
/// there bypasses nothing from outside, where a gradient could still be asked for.
pub(crate) fn as_template<T>(closure: impl FnOnce() -> T) -> T {
    let outer = with(|recorder| replace(&mut recorder.template_start, recorder.graph.nodes.len()));
    let result = closure();
    with(|recorder| recorder.template_start = outer);
    result
}

pub(crate) fn can_bypass(nodes: &[NodeId]) -> bool {
    with(|recorder| nodes.iter().all(|&id| id >= recorder.template_start))
}

/// Has `explain` say that attention at this site stores `scores`, and why.
pub(crate) fn note_stored_scores(scores: &Node, why: &str) {
    with(|recorder| recorder.note_stored_scores(recorder.site, scores, why));
}

impl Recorder {
    fn note_stored_scores(&mut self, site: Site, scores: &Node, why: &str) {
        let note = (site.0, format!("attention stores all its scores, since {why}"));
        if scores.count().at_bounds() >= FEWEST_NOTED && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Notes the shortcuts whose scores the finished `graph` computes all the same.
    pub(super) fn end_shortcuts(&mut self, graph: &Graph) {
        let (shortcuts, live) = (std::mem::take(&mut self.shortcuts), graph.live());
        for own in shortcuts.iter().filter(|own| live[own.products]) {
            let why = "they or its probabilities have another reader, or a gradient of their own";
            self.note_stored_scores(graph.nodes[own.result].site, &graph.nodes[own.products], why);
        }
    }
}
