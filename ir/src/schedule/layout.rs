//! Where values lie in memory: results, state, and the operands of the heavy skeletons.
//!
//! A value is put where its first reader wants it, even through reshapes, permutations and
//! concatenations. Only a reader that cannot use that place gets a copy.

use std::collections::BTreeSet;

use super::Target;
use super::index::{Padded, bases, follow, is_simple_view, through_padding, uses};
use super::unpacking::unpacks_operand;
use crate::graph::{Graph, Node, NodeId, Op};
use crate::kernel::Gathered;
use crate::plan::Location;
use crate::{DType, Expr, Literal, Var};

/// A concatenation of more computed parts than this is assembled in memory rather than selected.
const MOST_SELECTED_PARTS: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(super) enum Storage {
    Fixed(Location),
    /// This many bytes of the arena.
    Temporary(Expr),
}

impl Storage {
    pub fn state(self) -> Option<usize> {
        if let Storage::Fixed(Location::State(state)) = self { Some(state) } else { None }
    }
}

/// A strided arrangement of a node's elements. Its shape need only have as many as the node's.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    pub buffer: usize,
    pub offset: Expr,
    pub shape: Vec<Expr>,
    pub strides: Vec<Expr>,
    /// It lies further on by a number of strides that is only known on the device.
    pub start: Option<Start>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Start {
    pub node: NodeId,
    /// The node is clamped to below this.
    pub extent: Expr,
    pub stride: Expr,
}

impl Placement {
    pub fn offset_of(&self, flat: Expr) -> Expr {
        let steps = flat.unflatten(&self.shape).into_iter().zip(&self.strides);
        steps.fold(self.offset, |sum, (at, &stride)| sum + at * stride).recombine()
    }

    /// The same arrangement with one stride for each axis of `shape`, if it has that form.
    fn in_shape(&self, shape: &[Expr]) -> Option<Placement> {
        let (offset, strides) = strides_of(self.offset_of(probe(shape, false)), shape, false)?;
        Some(Placement { offset, shape: shape.to_vec(), strides, ..*self })
    }
}

/// The position of a typical element. With `batched`, the first axis is [`Var::Batch`].
fn probe(shape: &[Expr], batched: bool) -> Expr {
    let var = |axis| if batched && axis == 0 { Var::Batch } else { Var::Probe(axis as u32) };
    let at: Vec<Expr> =
        shape.iter().enumerate().map(|(i, &size)| Expr::var(var(i), size)).collect();
    Expr::flatten(&at, shape)
}

/// Whether a batch of matrices is a view of one node, were that dense, with one stride of one.
pub(super) fn is_strided(graph: &Graph, id: NodeId) -> bool {
    let shape = &graph.nodes[id].shape;
    strides_of(follow(graph, id, probe(shape, true)).1.recombine(), shape, true)
        .is_some_and(|(_, strides)| strides.contains(&Expr::ONE))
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
        id = match node.op {
            Op::Windows { .. } => return Some([runs, vec![1]].concat()),
            Op::Concat { .. } => *node.inputs.iter().find(|&&part| {
                !matches!(graph.nodes[follow(graph, part, Expr::ZERO).0].op, Op::Const(_))
            })?,
            ref op if is_simple_view(op) => node.inputs[0],
            _ => return None,
        };
    }
}

/// Takes apart the address of [`probe`]'s element. An axis of size one has stride zero.
fn strides_of(address: Expr, shape: &[Expr], batched: bool) -> Option<(Expr, Vec<Expr>)> {
    let with_one_at = |axis: Option<usize>| {
        address.substitute(&|var| match var {
            Var::Probe(own) => Some(i64::from(Some(own as usize) == axis).into()),
            _ => None,
        })
    };
    let offset = with_one_at(None);
    let (mut rebuilt, mut strides) = (offset, Vec::new());
    for (axis, &size) in shape.iter().enumerate().skip(batched.into()) {
        let stride = with_one_at(Some(axis)) - offset;
        rebuilt = rebuilt + stride * Expr::var(Var::Probe(axis as u32), size);
        strides.push(stride);
    }
    (rebuilt == address && strides.iter().all(|s| !s.has_vars())).then_some((offset, strides))
}

/// How a skeleton reads an operand.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Demand {
    /// A batch of matrices, with either stride one.
    Matrices,
    /// Four axes, with the last stride one.
    Heads,
    /// A batch with any strides.
    Any,
}

pub(super) struct Layout {
    /// Copies come last, so this is not in topological order.
    pub graph: Graph,
    pub storage: Vec<Storage>,
    pub placements: Vec<Option<Placement>>,
    /// The copies that commit staged state. Each needs a kernel of its own.
    pub commits: Vec<NodeId>,
    alignment: Option<i64>,
    gathers: bool,
    uses: Vec<usize>,
}

impl Layout {
    /// The new values of `staged` states are computed in temporaries.
    pub fn new(graph: Graph, staged: &BTreeSet<usize>, target: &dyn Target) -> Layout {
        let (count, writes, outputs) =
            (graph.nodes.len(), graph.writes.clone(), graph.outputs.clone());
        let mut layout = Layout {
            gathers: target.gathers_operands(),
            uses: uses(&graph),
            graph,
            storage: Vec::new(),
            placements: vec![None; count],
            commits: Vec::new(),
            alignment: target.operand_alignment(),
        };
        for id in 0..count {
            let location = match layout.graph.nodes[id].op {
                Op::Input(number) => Location::Input(number),
                Op::Read(state) => Location::State(state),
                _ => continue,
            };
            layout.placements[id] = Some(layout.fixed(location, id));
        }
        for id in 0..count {
            if let Node { op: Op::AllReduce, inputs, .. } = &layout.graph.nodes[id] {
                layout.share_place(id, inputs[0]);
            }
        }
        for (state, mut id) in writes {
            if layout.graph.nodes[id].op == Op::Read(state) {
                continue;
            }
            let placement = layout.fixed(Location::State(state), id);
            if staged.contains(&state) {
                let temporary = layout.temporary(id, None);
                let held = layout.copy(id, temporary);
                id = layout.copy(held, placement);
                layout.commits.push(id);
            } else {
                layout.place_or_copy(id, placement);
            }
        }
        for (number, id) in outputs.into_iter().enumerate() {
            let placement = layout.fixed(Location::Output(number), id);
            layout.place_or_copy(id, placement);
        }
        (0..count).for_each(|id| layout.place_operands(id, target));
        (0..count).rev().for_each(|id| layout.assemble(id));
        for id in 0..count {
            let op = &layout.graph.nodes[id].op;
            if matches!(op, Op::Attention { .. } | Op::AttentionGrad { .. } | Op::Extra(_)) {
                layout.store(id, None);
            }
        }
        layout
    }

    pub fn add(&mut self, node: Node) -> NodeId {
        self.graph.nodes.push(node);
        self.placements.push(None);
        self.graph.nodes.len() - 1
    }

    /// Gives the node a temporary unless it has a place. Rows of `cols` elements are aligned.
    pub fn store(&mut self, id: NodeId, cols: Option<Expr>) {
        if self.placements[id].is_none() {
            self.placements[id] = Some(self.temporary(id, cols));
        }
    }

    /// Gives a node that works in place, and its operand, one temporary.
    fn share_place(&mut self, id: NodeId, operand: NodeId) {
        let placement = self.temporary(id, None);
        self.placements[id] = Some(placement.clone());
        self.graph.nodes[id].inputs[0] = self.place_or_copy(operand, placement);
    }

    /// A second node like this one, which is in a temporary, in a temporary of its own.
    pub fn duplicate(&mut self, id: NodeId) -> NodeId {
        let again = self.add(self.graph.nodes[id].clone());
        self.placements[again] = self.placements[id].clone().map(|placement| {
            self.storage.push(self.storage[placement.buffer]);
            Placement { buffer: self.storage.len() - 1, ..placement }
        });
        again
    }

    /// A buffer for something that is not a node.
    pub fn scratch(&mut self, count: Expr, dtype: DType) -> usize {
        self.storage.push(Storage::Temporary(count * dtype.size() as i64));
        self.storage.len() - 1
    }

    /// The node in memory behind an operand, with the operand's offset and strides.
    pub fn strided(&self, id: NodeId, demand: Demand) -> Option<(NodeId, Expr, Vec<Expr>)> {
        let (node, batched) = (&self.graph.nodes[id], demand != Demand::Heads);
        let (base, flat) = follow(&self.graph, id, probe(&node.shape, batched));
        let address = self.placements[base].as_ref()?.offset_of(flat);
        let (offset, mut strides) = strides_of(address, &node.shape, batched)?;
        if demand == Demand::Heads && node.shape[3] == Expr::ONE {
            strides[3] = Expr::ONE;
        }
        self.suits(node, offset, &strides, demand).then_some((base, offset, strides))
    }

    /// Whether the product's right operand has been left for it to compute.
    pub fn unpacks(&self, id: NodeId) -> bool {
        let node = &self.graph.nodes[id];
        matches!(node.op, Op::Matmul { .. })
            && self.strided(node.inputs[1], Demand::Matrices).is_none()
    }

    /// The node behind a left operand that is a padded view of it, the strides that the operand
    /// is read as if it had, and where its runs are in that node, or would be if it were dense.
    pub fn gathered(&self, id: NodeId) -> Option<(NodeId, [Expr; 2], Gathered)> {
        let node = &self.graph.nodes[id];
        let runs = match self.alignment {
            _ if !self.gathers => return None,
            Some(_) if node.shape[0] != Expr::ONE => return None,
            Some(bytes) => vec![bytes / node.dtype.size() as i64],
            None => window_runs(&self.graph, id)?,
        };
        runs.into_iter().find_map(|run| self.gathered_in_runs(id, run))
    }

    fn gathered_in_runs(&self, id: NodeId, run: i64) -> Option<(NodeId, [Expr; 2], Gathered)> {
        let (graph, node) = (&self.graph, &self.graph.nodes[id]);
        let lane = Expr::var(Var::Lane, run.into());
        [2, 1].into_iter().find_map(|axis| {
            let (mut at, length) = ([Expr::var(Var::Batch, node.shape[0]); 3], node.shape[axis]);
            at[axis] = Expr::var(Var::Col, length.exact_div(run)?) * run + lane;
            at[3 - axis] = Expr::var(Var::Row, node.shape[3 - axis]);
            let Padded { base, flat, guard, fill } =
                through_padding(graph, id, Expr::flatten(&at, &node.shape), &|_| true);
            let placement = self.placements[base].as_ref();
            let offset = placement.map_or(flat, |own| own.offset_of(flat)) - lane;
            let is_even = guard.iter().chain([&offset]).all(|e| !e.uses(Var::Lane));
            let is_computed = !matches!(graph.nodes[base].op, Op::Const(_) | Op::Concat { .. })
                && fill.is_none_or(|fill| fill == Literal::Float(0.0));
            let strides = [1, 2].map(|own| if own == axis { Expr::ONE } else { length });
            let is_aligned = self.alignment.is_none() || offset.is_multiple_of(run);
            (is_even && is_computed && is_aligned).then_some((
                base,
                strides,
                Gathered { run, offset, guard },
            ))
        })
    }

    fn suits(&self, node: &Node, offset: Expr, strides: &[Expr], demand: Demand) -> bool {
        let unit = self.alignment.map_or(1, |bytes| bytes / node.dtype.size() as i64);
        let sizes = &node.shape[node.shape.len() - strides.len()..];
        let runs_along = |axis: usize| {
            let is_pitch = |other: usize| {
                let is_positive = strides[other].terms().first().is_some_and(|t| t.coefficient > 0);
                strides[other].is_multiple_of(unit) && (is_positive || sizes[other] == Expr::ONE)
            };
            strides[axis] == Expr::ONE
                && offset.is_multiple_of(unit)
                && (0..strides.len()).all(|other| other == axis || is_pitch(other))
        };
        match demand {
            Demand::Heads => runs_along(3),
            Demand::Matrices if self.alignment.is_some() => runs_along(0) || runs_along(1),
            Demand::Matrices | Demand::Any => true,
        }
    }

    fn fixed(&mut self, location: Location, id: NodeId) -> Placement {
        let is_it = |storage: &Storage| matches!(storage, Storage::Fixed(own) if *own == location);
        let buffer = self.storage.iter().position(is_it).unwrap_or_else(|| {
            self.storage.push(Storage::Fixed(location));
            self.storage.len() - 1
        });
        let shape = vec![self.graph.nodes[id].count()];
        Placement { buffer, offset: Expr::ZERO, shape, strides: vec![Expr::ONE], start: None }
    }

    fn temporary(&mut self, id: NodeId, cols: Option<Expr>) -> Placement {
        let (count, dtype) = (self.graph.nodes[id].count(), self.graph.nodes[id].dtype);
        let unit = self.alignment.map_or(1, |bytes| bytes / dtype.size() as i64);
        let padded = cols.filter(|cols| !cols.is_multiple_of(unit));
        let (shape, strides) = match padded.and_then(|cols| Some((count.exact_div(cols)?, cols))) {
            Some((rows, cols)) => (vec![rows, cols], vec![cols.div_ceil(unit) * unit, Expr::ONE]),
            None => (vec![count], vec![Expr::ONE]),
        };
        let buffer = self.scratch(shape[0] * strides[0], dtype);
        Placement { buffer, offset: Expr::ZERO, shape, strides, start: None }
    }

    fn copy(&mut self, id: NodeId, placement: Placement) -> NodeId {
        let copy =
            self.add(Node { op: Op::Copy, inputs: vec![id], ..self.graph.nodes[id].clone() });
        self.placements[copy] = Some(placement);
        copy
    }

    /// The node, or a copy of it, that now lies at `placement`.
    fn place_or_copy(&mut self, id: NodeId, placement: Placement) -> NodeId {
        if self.place(id, placement.clone()).is_some() { id } else { self.copy(id, placement) }
    }

    /// Has whatever computes the node's elements put them at `placement`, and gives that node.
    fn place(&mut self, mut id: NodeId, mut placement: Placement) -> Option<NodeId> {
        loop {
            let node = &self.graph.nodes[id];
            match &node.op {
                _ if self.placements[id].is_some() => return None,
                // Nothing can load from a place that only its store knows.
                _ if placement.start.is_some() && self.uses[id] > 1 => return None,
                Op::Reshape => {}
                Op::Permute(order) => {
                    let own = placement.in_shape(&node.shape)?;
                    placement = own.clone();
                    for (axis, &source) in order.iter().enumerate() {
                        placement.shape[source] = own.shape[axis];
                        placement.strides[source] = own.strides[axis];
                    }
                }
                Op::Concat { .. } => break placement = placement.in_shape(&node.shape)?,
                Op::Attention { .. } | Op::AttentionGrad { .. } | Op::Extra(_) => {
                    let own = placement.in_shape(&node.shape)?;
                    let is_heads = own.shape.len() == 4;
                    if !is_heads
                        || own.start.is_some()
                        || !self.suits(node, own.offset, &own.strides, Demand::Heads)
                    {
                        return None;
                    }
                    break;
                }
                Op::Broadcast | Op::Slice { .. } | Op::Flip { .. } | Op::Windows { .. } => {
                    return None;
                }
                Op::Const(_) | Op::Size(_) | Op::Iota => return None,
                _ => break,
            }
            id = node.inputs[0];
        }
        self.placements[id] = Some(placement);
        Some(id)
    }

    fn place_operands(&mut self, id: NodeId, target: &dyn Target) {
        let count = self.graph.nodes[id].inputs.len();
        let (demand, operands) = match self.graph.nodes[id].op {
            Op::Matmul { .. } => (Demand::Matrices, Vec::from_iter(0..count)),
            Op::ScatterAdd => (Demand::Any, vec![0, 1]),
            Op::Attention { .. } => (Demand::Heads, vec![0, 1, 2]),
            Op::AttentionGrad { .. } => (Demand::Heads, vec![0, 1, 2, 3, 5]),
            _ => return,
        };
        let limit = (demand == Demand::Heads && count % 3 == 1).then_some((count - 1, Demand::Any));
        for (operand, demand) in operands.iter().map(|&operand| (operand, demand)).chain(limit) {
            let input = self.graph.nodes[id].inputs[operand];
            let left = self.graph.nodes[id].inputs[0];
            if (demand, operand) == (Demand::Matrices, 1)
                && unpacks_operand(&self.graph, id, target)
                && self.strided(left, demand).is_some()
            {
                continue;
            }
            let may_gather = demand == Demand::Matrices && operand == 0 && count == 2;
            self.graph.nodes[id].inputs[operand] = self.operand(input, demand, may_gather);
        }
    }

    /// The operand, or a copy of it, made readable as `demand` asks.
    fn operand(&mut self, id: NodeId, demand: Demand, may_gather: bool) -> NodeId {
        if self.strided(id, demand).is_some() {
            return id;
        }
        let last_axis = |layout: &Layout, id: NodeId| {
            layout.graph.nodes[id].shape.last().copied().filter(|_| demand != Demand::Any)
        };
        let base = follow(&self.graph, id, Expr::ZERO).0;
        for (node, cols) in [(base, None), (base, last_axis(self, base)), (id, last_axis(self, id))]
        {
            let placement = self.temporary(node, cols);
            if let Some(placed) = self.place(node, placement) {
                if self.strided(id, demand).is_some() {
                    return id;
                }
                self.placements[placed] = None;
            }
            self.storage.pop();
        }
        if may_gather && let Some((base, ..)) = self.gathered(id) {
            self.store(base, None);
            return id;
        }
        let placement = self.temporary(id, last_axis(self, id));
        self.copy(id, placement)
    }

    /// If the node is a concatenation that belongs in memory, places its parts side by side.
    /// If it is an update, places its new slices.
    fn assemble(&mut self, id: NodeId) {
        let node = self.graph.nodes[id].clone();
        if let (Op::Update { axis }, Some(whole)) = (&node.op, &self.placements[id]) {
            let whole = whole.in_shape(&node.shape).expect("a state has strides");
            let shape = self.graph.nodes[node.inputs[1]].shape.clone();
            let extent = node.shape[*axis] - shape[*axis] + 1;
            let start = Some(Start { node: node.inputs[2], extent, stride: whole.strides[*axis] });
            self.graph.nodes[id].inputs[1] =
                self.place_or_copy(node.inputs[1], Placement { shape, start, ..whole });
        }
        let Op::Concat { axis } = node.op else { return };
        let is_constant = |&base: &NodeId| matches!(self.graph.nodes[base].op, Op::Const(_));
        let computed =
            node.inputs.iter().filter(|&&p| !bases(&self.graph, p).iter().all(is_constant));
        if computed.count() > MOST_SELECTED_PARTS {
            self.store(id, None);
        }
        let Some(whole) = &self.placements[id] else { return };
        let mut placement =
            whole.in_shape(&node.shape).expect("a placed concatenation has strides");
        for (number, &part) in node.inputs.iter().enumerate() {
            let length = self.graph.nodes[part].shape[axis];
            placement.shape[axis] = length;
            self.graph.nodes[id].inputs[number] = self.place_or_copy(part, placement.clone());
            placement.offset = placement.offset + length * placement.strides[axis];
        }
    }
}
