//! A learned bias gets its gradient from the scores', which is as large as all the scores. Where that is
//! only summed, a loop makes and sums it for a strip of queries at a time.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::graph::{Attention, Graph, Node, NodeId, Op};
use crate::nested::bare_loop;
use crate::record::{Outcome, emit, rebuild};
use crate::tensor::attention::Attending;
use crate::{DType, Expr, ReduceOp, Tensor};

/// A strip has a multiple of this many queries, which is a whole number of any kernel's tiles.
const QUERY_TILE: i64 = 128;

/// The graph with no more than about `most_bytes` of any scores' gradient stored, if that changes it.
pub fn in_strips(graph: &Graph, most_bytes: i64) -> Option<Graph> {
    let is_large = |id: NodeId| Strips::of(graph, id, most_bytes).map(|strips| (id, strips));
    let sources = Vec::from_iter(graph.ids().filter_map(is_large));
    let users = (!sources.is_empty()).then(|| graph.users())?;
    let ends = sources.into_iter().filter_map(|(id, strips)| strips.ends(graph, &users, id));
    let ends = BTreeMap::from_iter(ends.flatten());
    let replace = |id: NodeId, moved: &[Tensor]| {
        let made = ends.get(&id)?.looped(graph, id, moved);
        Some(vec![made.unwrap_or_else(|_| panic!("`{}` was rebuilt badly", graph.nodes[id].op))])
    };
    (!ends.is_empty()).then(|| rebuild(graph, replace, |_| Vec::new()))
}

/// How one attention's queries are divided.
#[derive(Clone, Copy)]
struct Strips {
    queries: Expr,
    width: i64,
    /// Of queries and keys. A smaller value is stored whole.
    pairs: i64,
}

/// Where a value has its queries: a position `p` along `axis` belongs to query `p / run % queries`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Along {
    axis: usize,
    run: Expr,
}

impl Along {
    fn axis(axis: usize) -> Along {
        Along { axis, run: Expr::ONE }
    }

    /// How many elements lie between one query's and the next's.
    fn pitch(self, shape: &[Expr]) -> Expr {
        self.run * Expr::product(&shape[self.axis + 1..])
    }

    fn reshaped(self, from: &[Expr], to: &[Expr], queries: Expr) -> Option<Along> {
        (0..to.len()).find_map(|axis| {
            let run = self.pitch(from).exact_div(Expr::product(&to[axis + 1..]))?;
            to[axis].exact_div(run * queries).map(|_| Along { axis, run })
        })
    }

    /// Whether the operation treats the places along this axis apart, and keeps their order.
    fn passes(self, op: &Op) -> bool {
        match op {
            Op::Slice { axis, .. } | Op::Flip { axis } | Op::Concat { axis } => *axis != self.axis,
            Op::Reduce { axes, .. } => !axes.contains(&self.axis),
            Op::Scatter { .. } => self.axis == 0,
            _ => op.is_elementwise() || *op == Op::Broadcast,
        }
    }
}

/// A node that a loop makes.
#[derive(Clone, Copy)]
struct End {
    strips: Strips,
    /// In its first input.
    along: Along,
    /// It sums over the queries. Otherwise it keeps them, and is small.
    is_sum: bool,
}

impl Strips {
    /// For the node, if it is a scores' gradient that is too large.
    fn of(graph: &Graph, id: NodeId, most_bytes: i64) -> Option<Strips> {
        let node = &graph.nodes[id];
        scores_source(graph, node)?;
        let (queries, keys) = (node.shape[2].at_bounds(), node.shape[3].at_bounds());
        let each = node.bytes().at_bounds().checked_div(queries)?;
        let width = (most_bytes.checked_div(each)? / QUERY_TILE).max(1) * QUERY_TILE;
        let count = (queries + width - 1) / width;
        let width = (queries + count * QUERY_TILE - 1) / (count * QUERY_TILE) * QUERY_TILE;
        (count > 1).then_some(Strips { queries: node.shape[2], width, pairs: queries * keys })
    }

    /// How many queries a strip has. A short call has one strip, of its own length.
    fn length(self) -> Expr {
        self.queries.least(self.width.into())
    }

    fn is_large(self, node: &Node) -> bool {
        node.count().at_bounds() >= self.pairs
    }

    /// Where all that is made of `source` ends, unless something needs all of it at once.
    fn ends(
        self,
        graph: &Graph,
        users: &[Vec<NodeId>],
        source: NodeId,
    ) -> Option<Vec<(NodeId, End)>> {
        let (mut pending, mut ends) = (BTreeMap::from([(source, Along::axis(2))]), Vec::new());
        while let Some((id, along)) = pending.pop_first() {
            graph.roots().all(|root| root != id).then_some(())?;
            for &user in &users[id] {
                let (node, end) = (&graph.nodes[user], End { strips: self, along, is_sum: true });
                let onward = match &node.op {
                    Op::Reshape => {
                        along.reshaped(&graph.nodes[id].shape, &node.shape, self.queries)?
                    }
                    Op::Permute(axes) => {
                        Along { axis: axes.iter().position(|&axis| axis == along.axis)?, ..along }
                    }
                    op if along.passes(op) && self.is_large(node) => along,
                    op if along.passes(op) => {
                        ends.push((user, End { is_sum: false, ..end }));
                        continue;
                    }
                    Op::Reduce { op: ReduceOp::Sum, .. }
                    | Op::Scatter { op: ReduceOp::Sum, .. }
                        if along.axis == 1 || node.inputs.len() == 1 =>
                    {
                        ends.push((user, end));
                        continue;
                    }
                    _ => return None,
                };
                (*pending.entry(user).or_insert(onward) == onward).then_some(())?;
            }
        }
        Some(ends)
    }

    fn shape(self, whole: &[Expr], along: Along) -> Vec<Expr> {
        let mut shape = whole.to_vec();
        shape[along.axis] = self.around(whole, along)[0] * self.length() * along.run;
        shape
    }

    /// How often the queries repeat along their axis, and then in the whole value.
    fn around(self, shape: &[Expr], along: Along) -> [Expr; 2] {
        let repeats = shape[along.axis].exact_div(along.run * self.queries);
        let repeats = repeats.expect("the axis holds the queries");
        [repeats, repeats * Expr::product(&shape[..along.axis])]
    }

    /// `x`, which is a value of this `whole` shape or a strip of it, with the queries as the second of three axes.
    fn by_query(self, x: Tensor, whole: &[Expr], along: Along, queries: Expr) -> Tensor {
        x.reshaped(&[self.around(whole, along)[1], queries, along.pitch(whole)])
    }
}

impl End {
    fn looped(self, graph: &Graph, id: NodeId, moved: &[Tensor]) -> Outcome {
        let (End { strips, along, is_sum }, node) = (self, &graph.nodes[id]);
        let zeros = Vec::from_iter(is_sum.then(|| Tensor::splat(0.0, DType::F32, &node.shape)));
        let count = strips.queries.div_ceil(strips.width);
        let result = bare_loop(zeros, count, |sums, turn| {
            let rows = turn * strips.width + Tensor::arange(strips.length());
            let mut strip = Strip { graph, moved, strips, rows, made: FxHashMap::default() };
            match sums.first() {
                Some(&sum) => Ok(sum + strip.summed(node, along)?),
                None => strip.computed(node, along),
            }
        })?;
        if is_sum {
            return Ok(result.to_dtype(node.dtype));
        }
        let (outer, pitch) = (strips.around(&node.shape, along)[1], along.pitch(&node.shape));
        let joined = result.reshaped(&[count, outer, strips.length(), pitch]).transpose(0, 1);
        Ok(joined.flatten(1, 2).sliced(1, Expr::ZERO, strips.queries).reshaped(&node.shape))
    }
}

/// One turn of the loop, as it is recorded.
struct Strip<'a> {
    graph: &'a Graph,
    moved: &'a [Tensor],
    strips: Strips,
    /// Its queries. The last strip's run past the end.
    rows: Tensor,
    made: FxHashMap<(NodeId, Along), Tensor>,
}

impl Strip<'_> {
    /// This strip's share of a sum over the queries.
    fn summed(&mut self, node: &Node, along: Along) -> Outcome {
        let mut inputs = self.inputs(node, along)?;
        let (strips, whole) = (self.strips, &self.graph.nodes[node.inputs[0]].shape);
        let terms = strips.by_query(inputs[0], whole, along, strips.length());
        let exists = self.rows.lt(crate::Dim::from(strips.queries)).unsqueeze(1);
        let terms = exists.where_cond(terms.to_dtype(DType::F32), 0.0);
        inputs[0] = terms.reshaped(&strips.shape(whole, along));
        Ok(emit(node.op.clone(), &inputs, DType::F32, &node.shape))
    }

    fn inputs(&mut self, node: &Node, along: Along) -> Outcome<Vec<Tensor>> {
        node.inputs.iter().map(|&input| self.value(input, along)).collect()
    }

    /// For an operation that [passes](Along::passes) the queries on.
    fn computed(&mut self, node: &Node, along: Along) -> Outcome {
        let inputs = self.inputs(node, along)?;
        Ok(self.like(node, &inputs, along))
    }

    fn like(&self, node: &Node, inputs: &[Tensor], along: Along) -> Tensor {
        emit(node.op.clone(), inputs, node.dtype, &self.strips.shape(&node.shape, along))
    }

    /// The node's strip. What is as large as the scores is computed again, so that it need not be stored.
    fn value(&mut self, id: NodeId, along: Along) -> Outcome {
        if let Some(&known) = self.made.get(&(id, along)) {
            return Ok(known);
        }
        let (graph, queries) = (self.graph, self.strips.queries);
        let node = &graph.nodes[id];
        let first = || &graph.nodes[node.inputs[0]].shape;
        let inputs = match &node.op {
            Op::Broadcast if first()[along.axis] == Expr::ONE => vec![self.moved[node.inputs[0]]],
            Op::Reshape if let Some(own) = along.reshaped(&node.shape, first(), queries) => {
                self.inputs(node, own)?
            }
            Op::Permute(axes) => self.inputs(node, Along { axis: axes[along.axis], ..along })?,
            _ if !self.strips.is_large(node) => Vec::new(),
            Op::Gather if along.axis == 0 => self.inputs(node, along)?,
            Op::Gather if along.axis == 1 => {
                vec![self.moved[node.inputs[0]], self.value(node.inputs[1], along)?]
            }
            Op::Matmul { splits: 1, .. } if along.axis == 1 && node.inputs.len() == 2 => {
                vec![self.taken(node.inputs[0], along)?, self.moved[node.inputs[1]]]
            }
            op if along.passes(op) => self.inputs(node, along)?,
            _ => Vec::new(),
        };
        let is_scores = along == Along::axis(2) && node.shape[2] == queries;
        let made = match scores_source(graph, node) {
            Some(op) if is_scores => {
                self.scores_gradient(op, &graph.nodes[node.inputs[0]].inputs)?
            }
            _ if inputs.is_empty() => self.taken(id, along)?,
            _ => self.like(node, &inputs, along),
        };
        Ok(*self.made.entry((id, along)).or_insert(made))
    }

    /// The strip of a stored value.
    fn taken(&self, id: NodeId, along: Along) -> Outcome {
        let (strips, shape) = (self.strips, &self.graph.nodes[id].shape);
        let all = strips.by_query(self.moved[id], shape, along, strips.queries);
        Ok(all.taken(1, self.rows)?.reshaped(&strips.shape(shape, along)))
    }

    fn scores_gradient(&mut self, op: &Attention, inputs: &[NodeId]) -> Outcome {
        let (old, along) = (op.operands(inputs), Along::axis(2));
        let whole = Vec::from_iter(inputs.iter().map(|&input| self.moved[input]));
        let mut attention = Attending::of(op, &whole);
        let operands = &mut attention.operands;
        operands.q = self.taken(old.q, along)?;
        for (new, old) in operands.modifiers.iter_mut().zip(&old.modifiers) {
            new.1 = self.value(old.1, along)?;
        }
        if let Some((new, old)) = operands.forward.as_mut().zip(old.forward) {
            new.out = self.taken(old.out, along)?;
            new.lse = self.taken(old.lse, along)?;
            new.d_out = self.taken(old.d_out, along)?;
        }
        Ok(attention.record(1)?[3])
    }
}

/// The attention, if the node is the gradient of its scores. One that has those is `causal` only over a cache.
fn scores_source<'g>(graph: &'g Graph, node: &Node) -> Option<&'g Attention> {
    match &graph.nodes[*node.inputs.first()?].op {
        Op::AttentionGrad(op) if node.op == Op::Result(3) && !op.causal => Some(op),
        _ => None,
    }
}
