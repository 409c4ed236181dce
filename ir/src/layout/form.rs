//! A graph in which some values have a place in memory.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::analysis::{behind_views, probe, product, strides_of, through_padding};
use crate::graph::{Graph, Grouping, Node, NodeId, Op};
use crate::kernel::{Addend, Gathered, Groups, Matmul, Strided};
use crate::verify::{Verdict, ensure};
use crate::{DType, Expr, Literal, Var};

#[derive(Clone, Debug)]
pub struct LaidOut {
    pub graph: Graph,
    pub buffers: Vec<Buffer>,
    /// One for each node.
    pub placements: Vec<Option<Placement>>,
    /// For each operation that a skeleton does, how that reaches each input, and then each result that
    /// it stores itself.
    pub operands: BTreeMap<NodeId, Vec<Operand>>,
    /// The device's.
    pub alignment: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct Buffer {
    pub storage: Storage,
    pub dtype: DType,
    pub bytes: Expr,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    Input(usize),
    Output(usize),
    /// A state's value when the call begins.
    State(usize),
    /// A state's value when the call ends. What is not written of it is as in the buffer `old`.
    NewState {
        state: usize,
        old: usize,
    },
    Table(Arc<[Literal]>),
    Temporary,
}

/// A strided arrangement of a node's elements. Its shape need only have as many as the node's.
#[derive(Clone, Debug)]
pub struct Placement {
    pub buffer: usize,
    pub offset: Expr,
    pub shape: Vec<Expr>,
    pub strides: Vec<Expr>,
    /// It lies further on by a number of strides that is only known on the device.
    pub start: Option<Start>,
}

#[derive(Clone, Copy, Debug)]
pub struct Start {
    /// A scalar, or else the row that each stretch of `stride` elements goes to.
    pub node: NodeId,
    /// The node is clamped to below this.
    pub extent: Expr,
    pub stride: Expr,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// In the buffer of the node behind its views. With a batch, that is [`Var::Batch`](crate::Var)
    /// in the offset, and has no stride.
    Strided { offset: Expr, strides: Vec<Expr> },
    /// Runs of a padded view, read as if the operand had these strides.
    Gathered { runs: Gathered, strides: Vec<Expr> },
    /// The kernel computes it as it goes, in the order of these strides.
    Unpacked { strides: Vec<Expr> },
}

impl Placement {
    pub fn offset_of(&self, flat: Expr) -> Expr {
        let steps = flat.unflatten(&self.shape).into_iter().zip(&self.strides);
        steps.fold(self.offset, |sum, (at, &stride)| sum + at * stride).recombine()
    }

    /// The same arrangement with one stride for each axis of `shape`, if it has that form.
    pub(super) fn in_shape(&self, shape: &[Expr]) -> Option<Placement> {
        let (offset, strides) = strides_of(self.offset_of(probe(shape, false)), shape, false)?;
        Some(Placement { offset, shape: shape.to_vec(), strides, ..*self })
    }
}

impl LaidOut {
    pub(crate) fn push(&mut self, node: Node, placement: Option<Placement>) -> NodeId {
        self.placements.push(placement);
        self.graph.push(node)
    }

    pub(crate) fn add_buffer(&mut self, storage: Storage, dtype: DType, count: Expr) -> usize {
        self.buffers.push(Buffer { storage, dtype, bytes: count * dtype.size() as i64 });
        self.buffers.len() - 1
    }

    /// Gives the node a temporary unless it has a place. Rows of `cols` elements are aligned.
    pub(crate) fn store(&mut self, id: NodeId, cols: Option<Expr>) {
        if self.placements[id].is_none() {
            self.placements[id] = Some(self.temporary(id, cols));
        }
    }

    pub(super) fn temporary(&mut self, id: NodeId, cols: Option<Expr>) -> Placement {
        let (count, dtype) = (self.graph.nodes[id].count(), self.graph.nodes[id].dtype);
        let unit = self.aligned_elements(dtype);
        let padded = cols.filter(|cols| !cols.is_multiple_of(unit));
        let (shape, strides) = match padded.and_then(|cols| Some((count.exact_div(cols)?, cols))) {
            Some((rows, cols)) => (vec![rows, cols], vec![cols.div_ceil(unit) * unit, Expr::ONE]),
            None => (vec![count], vec![Expr::ONE]),
        };
        let buffer = self.add_buffer(Storage::Temporary, dtype, shape[0] * strides[0]);
        Placement { buffer, offset: Expr::ZERO, shape, strides, start: None }
    }

    pub(super) fn aligned_elements(&self, dtype: DType) -> i64 {
        self.alignment.map_or(1, |bytes| bytes / dtype.size() as i64)
    }

    /// The same with no nodes, for a pass that [copies](Self::copy_node) them in another order.
    pub(crate) fn emptied(&self) -> LaidOut {
        let (graph, placements, operands) = Default::default();
        LaidOut {
            graph,
            buffers: self.buffers.clone(),
            placements,
            operands,
            alignment: self.alignment,
        }
    }

    /// Appends a node of `old`, whose inputs have `moved`.
    pub(crate) fn copy_node(&mut self, old: &LaidOut, id: NodeId, moved: &[NodeId]) -> NodeId {
        let new = self
            .push(old.graph.nodes[id].renumbered(|input| moved[input]), old.placements[id].clone());
        self.operands.extend(old.operands.get(&id).map(|operands| (new, operands.clone())));
        new
    }

    /// Completes a copy of `old`, once all its nodes have `moved`.
    pub(crate) fn finish_copy(&mut self, old: &LaidOut, moved: &[NodeId]) {
        self.graph = old.graph.with_nodes(std::mem::take(&mut self.graph.nodes), |id| moved[id]);
        for start in self.placements.iter_mut().flatten().filter_map(|own| own.start.as_mut()) {
            start.node = moved[start.node];
        }
    }

    /// The inputs of an operation and then its results, as [`operands`](Self::operands) has them.
    fn operand_node(&self, id: NodeId, number: usize) -> NodeId {
        let inputs = &self.graph.nodes[id].inputs;
        inputs.get(number).copied().unwrap_or_else(|| id + 1 + number - inputs.len())
    }

    /// The node in memory that holds an operand's elements.
    fn holder(&self, id: NodeId, number: usize) -> Option<NodeId> {
        let operand = self.operand_node(id, number);
        match self.operands[&id][number] {
            Operand::Strided { .. } => Some(behind_views(&self.graph, operand)),
            Operand::Gathered { .. } => {
                Some(through_padding(&self.graph, operand, Expr::ZERO, &|_| true, &|_, at| at).base)
            }
            Operand::Unpacked { .. } => None,
        }
    }

    /// An operand as a skeleton takes it. `bind` gives the binding of a node in memory.
    pub(crate) fn strided(
        &self,
        id: NodeId,
        number: usize,
        bind: &mut dyn FnMut(NodeId) -> usize,
    ) -> Strided {
        let buffer = self.holder(id, number).map_or(0, bind);
        let (offset, strides) = match &self.operands[&id][number] {
            Operand::Strided { offset, strides } => (*offset, strides),
            Operand::Gathered { strides, .. } | Operand::Unpacked { strides } => {
                (Expr::ZERO, strides)
            }
        };
        Strided { buffer, offset, strides: strides.clone() }
    }

    /// Whether the operation is a product that computes its right operand.
    pub(crate) fn unpacks(&self, id: NodeId) -> bool {
        self.operands[&id].iter().any(|operand| matches!(operand, Operand::Unpacked { .. }))
    }

    /// The skeleton of a matmul node, but for the values of an unpacked operand.
    pub(crate) fn matmul(
        &self,
        id: NodeId,
        paired: &[NodeId],
        bind: &mut dyn FnMut(NodeId) -> usize,
    ) -> Matmul {
        let (mut a, mut b) = (self.strided(id, 0, bind), self.strided(id, 1, bind));
        let paired = paired.iter().map(|&other| self.strided(other, 1, bind)).collect();
        let (Node { op, inputs, .. }, product) = (&self.graph.nodes[id], product(&self.graph, id));
        let groups = if let Op::GroupedMatmul { grouping, .. } = *op {
            let table = self.strided(id, inputs.len() - 1, bind).buffer;
            let counted = if grouping == Grouping::Rows { inputs[1] } else { inputs[2] };
            let matrices = self.graph.nodes[counted].shape[0];
            if grouping == Grouping::Sums {
                let start = Expr::var(Var::Batch, matrices) * product.k;
                (a.offset, b.offset) =
                    (a.offset + start * a.strides[1], b.offset + start * b.strides[0]);
            }
            Some(Groups { grouping, table, matrices })
        } else {
            None
        };
        let addend = |first: usize| {
            let [a, b] = [first, first + 1].map(|number| self.strided(id, number, bind));
            Addend { k: self.graph.nodes[inputs[first]].shape[2], a, b }
        };
        let addends =
            (2..inputs.len()).step_by(2).filter(|_| groups.is_none()).map(addend).collect();
        let gathered = match &self.operands[&id][0] {
            Operand::Gathered { runs, .. } => Some(runs.clone()),
            _ => None,
        };
        Matmul { product, a, b, paired, gathered, unpacked: None, addends, groups }
    }

    pub fn verify(&self) -> Verdict {
        self.graph.verify()?;
        for (id, node) in self.graph.nodes.iter().enumerate() {
            let is_given =
                matches!(node.op, Op::Input(_) | Op::Read(_) | Op::Table(_) | Op::Update { .. });
            let Some(own) = &self.placements[id] else {
                ensure!(!is_given, "%{id} has no place");
                continue;
            };
            ensure!(!node.op.is_simple_view(), "the view %{id} has a place");
            let buffer = &self.buffers[own.buffer];
            ensure!(buffer.dtype == node.dtype, "%{id} is in a buffer of {}", buffer.dtype);
            let sizes = Vec::from_iter(own.shape.iter().map(|size| size.at_own_bounds()));
            ensure!(
                Expr::product(&own.shape).at_own_bounds() == node.count().at_own_bounds(),
                "%{id} does not fill its place"
            );
            let steps = sizes
                .iter()
                .zip(&own.strides)
                .map(|(size, stride)| (size - 1) * stride.at_own_bounds());
            let end =
                (own.offset.at_own_bounds() + steps.sum::<i64>() + 1) * node.dtype.size() as i64;
            ensure!(
                own.start.is_some()
                    || sizes.iter().any(|&size| size <= 0)
                    || end <= buffer.bytes.at_own_bounds(),
                "%{id} overruns its buffer"
            );
        }
        for (&id, operands) in &self.operands {
            for holder in (0..operands.len()).filter_map(|number| self.holder(id, number)) {
                let is_known =
                    self.placements[holder].as_ref().is_some_and(|own| own.start.is_none());
                ensure!(is_known, "%{id} needs %{holder} in memory");
            }
        }
        Ok(())
    }

    /// Writes a node's line with its place, and how its operands are read.
    pub(crate) fn write_node(&self, f: &mut fmt::Formatter, id: NodeId) -> fmt::Result {
        let place = self.placements[id].as_ref().map_or(String::new(), |own| {
            let Placement { buffer, offset, shape, strides, start } = own;
            let mut text = format!("  in {}", self.buffer_name(*buffer));
            if *offset != Expr::ZERO || strides[..] != [Expr::ONE] {
                text += &format!(" at {offset} as {shape:?} by {strides:?}");
            }
            text + &start.map_or(String::new(), |start| format!(" from %{}", start.node))
        });
        self.graph.write_node(f, id, &place)?;
        self.operands.get(&id).into_iter().flatten().enumerate().try_for_each(
            |(number, operand)| {
                write!(f, "  %{} ", self.operand_node(id, number))?;
                match operand {
                    Operand::Strided { offset, strides } => {
                        writeln!(f, "at {offset} by {strides:?}")
                    }
                    Operand::Gathered { runs, .. } => {
                        writeln!(f, "in runs of {} at {}", runs.run, runs.offset)
                    }
                    Operand::Unpacked { .. } => writeln!(f, "is computed"),
                }
            },
        )
    }

    fn buffer_name(&self, buffer: usize) -> String {
        self.buffers[buffer].name(buffer)
    }
}

impl Buffer {
    /// For the text forms, of the buffer with this number.
    pub(crate) fn name(&self, number: usize) -> String {
        match self.storage {
            Storage::Input(input) => format!("input{input}"),
            Storage::Output(output) => format!("output{output}"),
            Storage::State(state) => format!("state{state}"),
            Storage::NewState { state, .. } => format!("new_state{state}"),
            Storage::Table(_) => format!("table{number}"),
            Storage::Temporary => format!("temporary{number}"),
        }
    }
}

impl fmt::Display for LaidOut {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.graph.ids().try_for_each(|id| self.write_node(f, id))
    }
}
