//! Fused attention that stands for attention as it was written.

use super::{Outcome, Recorder, emit, with};
use crate::Tensor;
use crate::graph::{Graph, Node, NodeId, Op, Site};

/// Fewer scores than this are not worth a note.
const FEWEST_NOTED: i64 = 1 << 20;

pub(crate) struct Shortcut {
    /// A reshape of the fused result, which the rest of the model reads.
    result: NodeId,
    /// The same value as it was written.
    written: NodeId,
    /// The queries' products with the keys.
    products: NodeId,
    /// What `written` depends on and the fused result does not, so that no gradient reaches it.
    bypassed: Vec<NodeId>,
}

impl Shortcut {
    /// `fused` in place of `written`.
    pub fn take(
        fused: Tensor,
        written: Tensor,
        products: NodeId,
        bypassed: Vec<NodeId>,
    ) -> Outcome {
        let (dtype, shape) = written.layout()?;
        let result = emit(Op::Reshape, &[fused.to_dtype(dtype)], dtype, &shape);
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
        let mut is_target = vec![false; graph.nodes.len()];
        targets.iter().for_each(|&target| is_target[target] = true);
        for own in shortcuts.iter().filter(|own| own.bypassed.iter().any(|&id| is_target[id])) {
            graph.nodes[own.result].inputs[0] = own.written;
        }
    });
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
