//! Reverse-mode differentiation. Gradients are ordinary nodes, so they can be differentiated too.

mod custom;
mod grads;
mod rules;

pub(crate) use custom::with_joint_rule;
pub use grads::Grads;
pub(crate) use grads::Presence;
use rustc_hash::{FxHashMap, FxHashSet};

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
    let targeted = FxHashSet::from_iter(targets.iter().copied());
    let (path, places) = with(|recorder| {
        let first = targets.iter().copied().min().unwrap_or(NodeId::MAX);
        let behind = reached(&recorder.graph.nodes, &ends, first);
        recorder.visits += behind.len();
        dependents(&recorder.graph.nodes, behind, &targeted)
    });
    let mut inflows = vec![Inflow::default(); path.len()];
    let mut gradients = vec![None; path.len()];
    for (end, &(_, gradient)) in ends.iter().zip(seeds) {
        if let Some(&place) = places.get(end) {
            inflows[place].whole.push(gradient);
        }
    }

    let caller = with(|recorder| recorder.site);
    for (place, &id) in path.iter().enumerate().rev() {
        let (node, result) =
            with(|recorder| (recorder.graph.nodes[id].clone(), recorder.tensor(id)));
        set_site(node.site);
        gradients[place] = std::mem::take(&mut inflows[place]).total(&node);
        let goes_on = sources(&node).iter().any(|input| places.contains_key(input))
            && (passes_targets || !targeted.contains(&id));
        let Some(gradient) = gradients[place].filter(|_| goes_on) else { continue };
        if let Op::Slice { axis, start } = node.op {
            inflows[places[&node.inputs[0]]].slices.push((axis, start, gradient));
            continue;
        }
        if node.op == Op::Result(0) {
            inflows[places[&node.inputs[0]]].first_result = Some(gradient);
            continue;
        }
        let flows = rules::pull_back(&node, result, gradient).inspect_err(|_| set_site(caller))?;
        for (input, flow) in sources(&node).iter().zip(flows) {
            if let Some(&place) = places.get(input) {
                inflows[place].whole.extend(flow);
            }
        }
    }
    set_site(caller);
    Ok(targets.iter().map(|target| gradients[*places.get(target)?]).collect())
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

/// The nodes from `first` on that a gradient of one of `ends` can flow to, in order.
pub(crate) fn reached(nodes: &[Node], ends: &[NodeId], first: NodeId) -> Vec<NodeId> {
    let (mut seen, mut pending) = (FxHashSet::default(), ends.to_vec());
    while let Some(id) = pending.pop() {
        if id >= first && seen.insert(id) {
            pending.extend(sources(&nodes[id]));
        }
    }
    let mut seen = Vec::from_iter(seen);
    seen.sort_unstable();
    seen
}

/// Those of `ids` that vary smoothly with one of `targets`, and the place of each among them.
fn dependents(
    nodes: &[Node],
    mut ids: Vec<NodeId>,
    targets: &FxHashSet<NodeId>,
) -> (Vec<NodeId>, FxHashMap<NodeId, usize>) {
    let mut places = FxHashMap::default();
    ids.retain(|&id| {
        let node = &nodes[id];
        let is_smooth = node.dtype.is_float() || node.op.results().is_some();
        let varies = targets.contains(&id)
            || (is_smooth && sources(node).iter().any(|input| places.contains_key(input)));
        varies && places.insert(id, places.len()).is_none()
    });
    (ids, places)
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
