//! Reverse-mode differentiation. Gradients are ordinary nodes, so they can be differentiated too.

mod custom;
mod grads;
mod rules;

use std::ops::Range;

pub(crate) use custom::with_joint_rule;
pub use grads::Grads;
pub(crate) use grads::Presence;

use crate::graph::{Node, NodeId, Op};
use crate::record::{Outcome, mistake, set_site, try_attempt, undo_shortcuts_past, with};
use crate::tensor::{flattened, refilled};
use crate::{DType, Expr, Tensor, Tensors};

/// The gradient of the scalar `of` with respect to `wrt`: a tensor, or a tuple, array or `Vec` of
/// them. It is zeros for one that `of` does not depend on, and can itself be differentiated.
pub fn grad<T: Tensors>(of: Tensor, wrt: T) -> T {
    let targets = flattened(&wrt);
    let gradients = try_attempt("grad", || {
        for target in &targets {
            let dtype = target.layout()?.0;
            if !dtype.is_float() {
                return Err(mistake(format!("there is no gradient with respect to {dtype}")));
            }
        }
        Ok(or_zeros(differentiate(of, &targets)?, &targets))
    });
    refilled(wrt, gradients.unwrap_or_default())
}

pub(crate) fn or_zeros(gradients: Vec<Option<Tensor>>, targets: &[Tensor]) -> Vec<Tensor> {
    let pairs = gradients.into_iter().zip(targets);
    pairs.map(|(gradient, target)| gradient.unwrap_or_else(|| target.zeros_like())).collect()
}

/// What has flowed back to a node so far. Nothing means zero.
#[derive(Clone, Default)]
struct Inflow {
    whole: Vec<Tensor>,
    /// The axis, start and gradient of each slice that was taken of the node.
    slices: Vec<(usize, Expr, Tensor)>,
    /// For an operation with results, the gradient of its first. No other has one.
    first_result: Option<Tensor>,
}

impl Inflow {
    fn total(mut self, node: &Node) -> Option<Tensor> {
        self.slices.sort_by_key(|&(axis, start, _)| (axis, start.at_bounds()));
        for slices in self.slices.chunk_by(|a, b| a.0 == b.0) {
            let (axis, size) = (slices[0].0 as i64, node.shape[slices[0].0]);
            let end = |&(_, start, part): &(usize, Expr, Tensor)| start + part.size(axis).expr();
            // Slices that tile the axis, as a chunk's do, are joined rather than padded and added.
            for run in slices.chunk_by(|a, b| end(a) == b.1) {
                let joined = Tensor::cat(run.iter().map(|slice| slice.2), axis);
                self.whole.push(joined.pad(axis, run[0].1, size - end(&run[run.len() - 1]), 0));
            }
        }
        match self.whole[..] {
            [] => self.first_result,
            [only] => Some(only),
            _ => self
                .whole
                .iter()
                .map(|g| g.to_dtype(DType::F32))
                .reduce(|a, b| a + b)
                .map(|g| g.to_dtype(node.dtype)),
        }
    }
}

/// The gradient of `of` for each of `wrt`, where there is one.
fn differentiate(of: Tensor, wrt: &[Tensor]) -> Outcome<Vec<Option<Tensor>>> {
    let (dtype, shape) = of.layout()?;
    if !dtype.is_float() || Expr::product(&shape) != Expr::ONE {
        return Err(mistake(format!("needs one floating-point number, not {dtype} {shape:?}"))
            .help("reduce it first, with `mean_all` or `sum_all`"));
    }
    pull(&[(of, of.ones_like())], wrt)
}

/// The gradient for each of `wrt`, given some results with their own gradients.
pub(crate) fn pull(seeds: &[(Tensor, Tensor)], wrt: &[Tensor]) -> Outcome<Vec<Option<Tensor>>> {
    let targets = wrt.iter().map(|tensor| tensor.id()).collect::<Outcome<Vec<_>>>()?;
    undo_shortcuts_past(&targets);
    pull_within(seeds, &targets, true)
}

/// [`pull`] that goes no further than `wrt`, so that each gradient counts only that one's own uses.
pub(crate) fn pull_until(
    seeds: &[(Tensor, Tensor)],
    wrt: &[NodeId],
) -> Outcome<Vec<Option<Tensor>>> {
    pull_within(seeds, wrt, false)
}

fn pull_within(
    seeds: &[(Tensor, Tensor)],
    targets: &[NodeId],
    passes_targets: bool,
) -> Outcome<Vec<Option<Tensor>>> {
    let ends = seeds.iter().map(|seed| seed.0.id()).collect::<Outcome<Vec<_>>>()?;
    // Only the nodes between the first target and the last seed are looked at.
    let all = || targets.iter().chain(&ends).copied();
    let span = all().min().unwrap_or(0)..all().max().map_or(0, |last| last + 1);
    let (first, active) =
        (span.start, with(|recorder| dependents(&recorder.graph.nodes, span.clone(), targets)));
    let is_active = |id: NodeId| id >= first && active[id - first];
    with(|recorder| recorder.visits += active.len());
    let mut inflows = vec![Inflow::default(); active.len()];
    let mut gradients = vec![None; active.len()];
    for (end, &(_, gradient)) in ends.iter().zip(seeds) {
        inflows[end - first].whole.push(gradient);
    }

    let caller = with(|recorder| recorder.site);
    for id in span.rev().filter(|&id| is_active(id)) {
        let (node, result) =
            with(|recorder| (recorder.graph.nodes[id].clone(), recorder.tensor(id)));
        set_site(node.site);
        gradients[id - first] = std::mem::take(&mut inflows[id - first]).total(&node);
        let goes_on = sources(&node).iter().any(|&input| is_active(input))
            && (passes_targets || !targets.contains(&id));
        let Some(gradient) = gradients[id - first].filter(|_| goes_on) else { continue };
        if let Op::Slice { axis, start } = node.op {
            inflows[node.inputs[0] - first].slices.push((axis, start, gradient));
            continue;
        }
        if node.op == Op::Result(0) {
            inflows[node.inputs[0] - first].first_result = Some(gradient);
            continue;
        }
        let flows = rules::pull_back(&node, result, gradient).inspect_err(|_| set_site(caller))?;
        for (&input, flow) in
            sources(&node).iter().zip(flows).filter(|&(&input, _)| is_active(input))
        {
            inflows[input - first].whole.extend(flow);
        }
    }
    set_site(caller);
    Ok(targets.iter().map(|target| gradients[target - first]).collect())
}

impl crate::graph::Region {
    /// The derivative of its one result with respect to each of its `count` arguments.
    pub fn slopes(&self, count: usize) -> Self {
        let dtype = |number| {
            self.0
                .nodes
                .iter()
                .find(|node| node.op == Op::Input(number))
                .map_or(DType::F32, |node| node.dtype)
        };
        let slopes = Self::record(&Vec::from_iter((0..count).map(dtype)), |arguments| {
            Ok(or_zeros(differentiate(self.apply(arguments)?[0], arguments)?, arguments))
        });
        slopes.unwrap_or_else(|_| unreachable!("every elementwise operation has a gradient"))
    }
}

/// The inputs that a node's gradient flows to.
pub(crate) fn sources(node: &Node) -> &[NodeId] {
    match node.op {
        Op::Detach => &[],
        Op::Rule(_) => &node.inputs[1..],
        _ => &node.inputs,
    }
}

/// Which of the nodes of `span` vary smoothly with one of `targets`.
fn dependents(nodes: &[Node], span: Range<NodeId>, targets: &[NodeId]) -> Vec<bool> {
    let (first, mut active) = (span.start, vec![false; span.len()]);
    targets.iter().for_each(|&target| active[target - first] = true);
    for (at, node) in nodes[span].iter().enumerate() {
        let is_smooth = node.dtype.is_float() || node.op.results().is_some();
        active[at] |=
            is_smooth && sources(node).iter().any(|&input| input >= first && active[input - first]);
    }
    active
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::emit;
    use crate::{Precision, Recording};

    #[test]
    fn a_fused_operation_without_a_rule_is_a_mistake() {
        let mut recording = Recording::begin(Precision::F32);
        recording.begin_entry("run", true);
        let x = recording.input("x", DType::F32, ());
        recording.end_entry(&[grad(emit(Op::PartialSums, &[x], DType::F32, &[]), x)]);
        let mistakes = recording.finish(Vec::new()).unwrap_err();
        assert_eq!(mistakes[0].message, "grad: this fused operation has no gradient");
    }
}
