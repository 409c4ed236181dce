//! Where a view finds its elements, in terms of row-major positions.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::graph::{Graph, NodeId, Op};
use crate::kernel::Guard;
use crate::target::Reduction;
use crate::{DType, Expr, Literal, ReduceOp, Var};

/// A tensor seen as `outer * inner` lines of `length` elements, which lie `inner` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lines {
    pub outer: Expr,
    pub length: Expr,
    pub inner: Expr,
}

impl Lines {
    /// The lines along the axes `first..end`.
    pub fn of(shape: &[Expr], first: usize, end: usize) -> Lines {
        Lines {
            outer: Expr::product(&shape[..first]),
            length: Expr::product(&shape[first..end]),
            inner: Expr::product(&shape[end..]),
        }
    }

    pub fn rows(rows: Expr, cols: Expr) -> Lines {
        Lines { outer: rows, length: cols, inner: Expr::ONE }
    }

    pub fn shape(self) -> [Expr; 3] {
        [self.outer, self.length, self.inner]
    }

    pub fn count(self) -> Expr {
        self.outer * self.inner
    }

    pub fn is_across(self) -> bool {
        self.inner != Expr::ONE
    }

    pub fn at_bounds(self) -> Reduction {
        let [lines, length] = [self.count(), self.length].map(Expr::at_bounds);
        Reduction { lines, length, across: self.is_across() }
    }

    /// Whether reducing these lines sums the columns of a matrix, or of each of several tall ones.
    pub fn is_column_sum(self, op: ReduceOp, dtype: DType) -> bool {
        const TALL: i64 = 32;
        let is_tall = self.outer == Expr::ONE || self.length.at_bounds() >= TALL;
        op == ReduceOp::Sum && dtype == DType::F32 && is_tall && self.is_across()
    }

    /// Which line a kernel's point is on.
    pub fn row(self) -> Expr {
        Expr::var(Var::Row, self.count())
    }

    /// The position of a kernel's point.
    pub fn point(self) -> Expr {
        let line = self.row().unflatten(&[self.outer, self.inner]);
        Expr::flatten(&[line[0], Expr::var(Var::Col, self.length), line[1]], &self.shape())
    }
}

/// The position in its input of element `flat` of a view that has one input.
pub(crate) fn through(graph: &Graph, view: NodeId, flat: Expr) -> Expr {
    type Step = (Op, Vec<Expr>, Vec<Expr>, Expr);
    thread_local! {
        // Repeated layers ask the same questions, and macros run unoptimised.
        static ANSWERS: RefCell<FxHashMap<Step, Expr>> = RefCell::default();
    }
    let node = &graph.nodes[view];
    if node.op == Op::Reshape {
        return flat;
    }
    let source = &graph.nodes[node.inputs[0]].shape;
    let step = (node.op.clone(), node.shape.clone(), source.clone(), flat);
    ANSWERS.with_borrow_mut(|answers| {
        *answers.entry(step).or_insert_with(|| position(&node.op, &node.shape, source, flat))
    })
}

fn position(op: &Op, shape: &[Expr], source: &[Expr], flat: Expr) -> Expr {
    let along = |axis: usize, moved: &dyn Fn(Expr) -> Expr| {
        let mut at = flat.unflatten(&Lines::of(shape, axis, axis + 1).shape());
        at[1] = moved(at[1]);
        Expr::flatten(&at, &Lines::of(source, axis, axis + 1).shape())
    };
    match *op {
        Op::Slice { axis, start } => along(axis, &|at| at + start),
        Op::Unfold { axis, stride, dilation } => {
            let lines = Lines::of(source, axis, axis + 1);
            let at = flat.unflatten(&[lines.outer, shape[axis], shape[axis + 1], lines.inner]);
            Expr::flatten(&[at[0], at[1] * stride + at[2] * dilation, at[3]], &lines.shape())
        }
        Op::Flip { axis } => along(axis, &|at| shape[axis] - 1 - at),
        Op::Permute(ref order) => {
            let mut at = vec![Expr::ZERO; order.len()];
            order.iter().zip(flat.unflatten(shape)).for_each(|(&axis, i)| at[axis] = i);
            Expr::flatten(&at, source)
        }
        _ => {
            // Neighbouring axes that are both kept or both stretched count as one.
            let mut runs: Vec<(Expr, bool)> = Vec::new();
            for (&size, &own) in shape.iter().zip(source).filter(|&(&size, _)| size != Expr::ONE) {
                match runs.last_mut() {
                    Some((run, kept)) if *kept == (size == own) => *run = *run * size,
                    _ => runs.push((size, size == own)),
                }
            }
            let sizes: Vec<Expr> = runs.iter().map(|&(size, _)| size).collect();
            let kept = flat.unflatten(&sizes).into_iter().zip(runs).filter(|(_, run)| run.1);
            kept.fold(Expr::ZERO, |flat, (at, (size, _))| flat * size + at).recombine()
        }
    }
}

/// The parts of a concatenation that element `flat` may be in, each with the element's position
/// there and the condition for its being there.
pub(crate) fn parts(graph: &Graph, concat: NodeId, flat: Expr) -> Vec<(NodeId, Expr, Guard)> {
    let node = &graph.nodes[concat];
    let Op::Concat { axis } = node.op else { return Vec::new() };
    let lines = Lines::of(&node.shape, axis, axis + 1);
    let at = flat.unflatten(&lines.shape());
    let (mut start, mut found) = (Expr::ZERO, Vec::new());
    for &part in &node.inputs {
        let length = graph.nodes[part].shape[axis];
        let own = at[1] - start;
        start = start + length;
        let mut guard = vec![own, length - 1 - own];
        if start == lines.length {
            guard.pop();
        }
        if own == at[1] {
            guard.remove(0);
        }
        guard.retain(|bound| !bound.is_non_negative());
        if length != Expr::ZERO && guard.iter().all(|bound| bound.range().1 >= 0) {
            let flat = Expr::flatten(&[at[0], own, at[2]], &Lines { length, ..lines }.shape());
            found.push((part, flat, guard));
        }
    }
    found
}

/// An element of a node that is seen through padding.
pub(crate) struct Padded {
    pub base: NodeId,
    pub flat: Expr,
    /// Where it fails the element is `fill`.
    pub guard: Guard,
    pub fill: Option<Literal>,
}

/// Follows element `flat` of `id` through views and through padding with one constant, for which
/// `is_view` must hold. Coordinates inside the padding are known to be in range as it goes, which
/// keeps the position simple. So it is here that `address` turns a position in the base into another.
pub(crate) fn through_padding(
    graph: &Graph,
    id: NodeId,
    flat: Expr,
    is_view: &dyn Fn(NodeId) -> bool,
    address: &dyn Fn(NodeId, Expr) -> Expr,
) -> Padded {
    let constant = |id| match graph.nodes[behind_views(graph, id)].op {
        Op::Const(literal) => Some(literal),
        _ => None,
    };
    let (mut base, mut flat) = follow(graph, id, flat);
    let (mut guard, mut fill, mut stand_ins) = (Vec::new(), None, Vec::new());
    while let (&Op::Concat { axis }, true) = (&graph.nodes[base].op, is_view(base)) {
        let node = &graph.nodes[base];
        let Some(inside) = node.inputs.iter().position(|&part| constant(part).is_none()) else {
            break;
        };
        let mut others =
            (0..node.inputs.len()).filter(|&i| i != inside).map(|i| constant(node.inputs[i]));
        let own = others.next().flatten();
        if own.is_none() || others.chain(fill.map(Some)).any(|other| other != own) {
            break;
        }
        let size = |part: &NodeId| graph.nodes[*part].shape[axis];
        let (lines, length) = (Lines::of(&node.shape, axis, axis + 1), size(&node.inputs[inside]));
        let mut at = flat.unflatten(&lines.shape());
        let within = node.inputs[..inside].iter().fold(at[1], |rest, part| rest - size(part));
        guard.extend([within, length - 1 - within]);
        at[1] = Expr::var(Var::Probe(stand_ins.len() as u32), length);
        stand_ins.push(within);
        (base, flat) = follow(
            graph,
            node.inputs[inside],
            Expr::flatten(&at, &Lines { length, ..lines }.shape()),
        );
        fill = own;
    }
    let resolve = |e: Expr| {
        let pairs = stand_ins.iter().enumerate().rev();
        pairs.fold(e, |e, (number, &value)| e.with(Var::Probe(number as u32), value))
    };
    let guard = guard.into_iter().map(resolve).filter(|bound| !bound.is_non_negative()).collect();
    Padded { base, flat: resolve(address(base, flat)), guard, fill }
}

/// The first node behind `id` that is not a view with one input.
pub(crate) fn behind_views(graph: &Graph, mut id: NodeId) -> NodeId {
    while graph.nodes[id].op.is_simple_view() {
        id = graph.nodes[id].inputs[0];
    }
    id
}

/// The node [`behind_views`], and where element `flat` is in it.
pub(crate) fn follow(graph: &Graph, mut id: NodeId, mut flat: Expr) -> (NodeId, Expr) {
    while graph.nodes[id].op.is_simple_view() {
        (id, flat) = (graph.nodes[id].inputs[0], through(graph, id, flat));
    }
    (id, flat)
}

/// The nodes, none of them views, whose elements `id` shows.
pub(crate) fn bases(graph: &Graph, id: NodeId) -> Vec<NodeId> {
    let (mut found, mut seen, mut stack) = (Vec::new(), Vec::new(), vec![id]);
    while let Some(id) = stack.pop() {
        let node = &graph.nodes[id];
        if let Op::Update { .. } = node.op {
            stack.push(node.inputs[1]);
        } else if !node.op.is_view() {
            found.push(id);
        } else if node.inputs.len() == 1 {
            stack.push(node.inputs[0]);
        } else if !seen.contains(&id) {
            seen.push(id);
            stack.extend(&node.inputs);
        }
    }
    found
}

/// The one input whose elements a view shows. Padding counts as a view.
pub(crate) fn shown(graph: &Graph, id: NodeId) -> Option<NodeId> {
    let node = &graph.nodes[id];
    if node.op.is_simple_view() {
        return Some(node.inputs[0]);
    }
    let is_constant = |part| matches!(graph.nodes[behind_views(graph, part)].op, Op::Const(_));
    let mut parts = node.inputs.iter().copied().filter(|&part| !is_constant(part));
    parts.next().filter(|_| node.op.is_view() && parts.next().is_none())
}

/// If the node is a view of sliding windows: what they slide over, without its padding.
pub(crate) fn under_windows(graph: &Graph, id: NodeId) -> Option<NodeId> {
    let views = Vec::from_iter(std::iter::successors(Some(id), |&view| shown(graph, view)));
    let is_a = |id: NodeId, wanted: fn(&Op) -> bool| wanted(&graph.nodes[id].op);
    let first =
        views.windows(2).rposition(|pair| is_a(pair[0], |op| matches!(op, Op::Unfold { .. })))?;
    let padding = views[first + 1..views.len() - 1].iter();
    let padding = padding.take_while(|&&view| is_a(view, |op| matches!(op, Op::Concat { .. })));
    Some(views[first + 1 + padding.count()])
}
