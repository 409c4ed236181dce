//! The tensor graph: primitives in topological order, with state as explicit reads and writes.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use crate::{BinaryOp, DType, Expr, Literal, ReduceOp, Schema, UnaryOp};

/// A place in the model's source: an index into [`Schema::sites`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Site(pub u32);

/// A place in [`Graph::nodes`].
pub type NodeId = usize;

/// A recorded model.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    pub schema: Schema,
    /// For each state group, the graph that fills it.
    pub inits: Vec<Graph>,
    /// One for each of the schema's entries.
    pub entries: Vec<Graph>,
}

/// A pure function from inputs and state to outputs and new state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Graph {
    /// Inputs come before their users.
    pub nodes: Vec<Node>,
    pub outputs: Vec<NodeId>,
    /// Each changed state and its final value.
    pub writes: Vec<(usize, NodeId)>,
    /// The [`Op::Check`] nodes, and the loops that hold some.
    pub checks: Vec<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<NodeId>,
    pub dtype: DType,
    pub shape: Vec<Expr>,
    pub site: Site,
}

/// Elementwise operands have the result's shape: broadcasting is explicit.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Op {
    Input(usize),
    /// A state's value when the call begins.
    Read(usize),
    Const(#[serde(serialize_with = "exactly")] Literal),
    /// An i64 that the host knows.
    Size(Expr),
    /// Each element's row-major position, as an i64.
    Iota,
    /// Uniform f32 in `[0, 1)` from a scalar key.
    Random {
        stream: i64,
    },
    Unary(UnaryOp),
    Binary(BinaryOp),
    Cast,
    /// Condition, value if true, value if false.
    Select,
    Reshape,
    /// The input axis that each result axis is.
    Permute(Vec<usize>),
    /// Stretches axes of size one.
    Broadcast,
    Slice {
        axis: usize,
        start: Expr,
    },
    Flip {
        axis: usize,
    },
    /// Makes `axis` two: element `(i, tap)` is the input's `i * stride + tap * dilation`.
    Windows {
        axis: usize,
        stride: i64,
        dilation: i64,
    },
    Concat {
        axis: usize,
    },
    /// Reduces the axes `first..end` to size one.
    Reduce {
        op: ReduceOp,
        first: usize,
        end: usize,
    },
    /// `table [g, v, c]` and `index [g, n]` give `[g, n, c]`. Indices are clamped.
    Gather,
    /// `source [g, n, c]` and `index [g, n]` give f32 `[g, v, c]`: the transpose of `Gather`.
    ScatterAdd,
    /// The first input with the second in place of its slices along `axis`, from the third, an
    /// i64 scalar, on. That is clamped so that they fit.
    Update {
        axis: usize,
    },
    /// `[b, m, k]` and `[b, k, n]` give f32 `[splits * b, m, n]`, whose splits add up to the product.
    /// The scheduler may give it further pairs of inputs, whose products are added.
    Matmul {
        tf32: bool,
        splits: i64,
    },
    /// Queries, keys and values, each `[batch, head, position, width]`. Its `Extra(0)` is the
    /// scores' log-sum-exp. A last input may limit what queries see: a bool `[batch, keys]` of the
    /// keys to keep, or an i64 `[1, 1]` that is added to the positions of causal queries.
    Attention {
        causal: bool,
        #[serde(serialize_with = "exactly")]
        scale: Literal,
    },
    /// The queries' gradient from queries, keys, values, result, log-sum-exp and the result's
    /// gradient. Its extras are the gradients of the keys and values. It may have a limit too.
    AttentionGrad {
        causal: bool,
        #[serde(serialize_with = "exactly")]
        scale: Literal,
    },
    /// A loop. It has no value; its extras are its results.
    Scan(#[serde(serialize_with = "shared")] Arc<Scan>),
    /// A further result of its input.
    Extra(usize),
    /// Raises this check's fault if an index is outside `0..bound`. Has no value.
    Check {
        check: u32,
        bound: Expr,
    },
    /// The mean of an f32 over the ranks of a job.
    AllReduce,
    /// Its input as a value and not a view, so that it can have a buffer of its own.
    Copy,
    /// `[strips, cols]`, whose rows add up to the sum of its input's rows. Only the scheduler
    /// makes these.
    StripSums,
    /// Its input, with no gradient. Gone once recording ends, like `Rule`.
    Detach,
    /// Its first input, whose gradient goes to the other inputs by this rule of the recorder's.
    Rule(usize),
}

/// Runs `body` once for each of the first axis's `length` slices.
///
/// The operands, which are also the body's inputs, are the first carries, the sequences, and then
/// what every turn sees whole. The body's outputs are the next carries and then the turn's other
/// results. The loop's are the last carries and then those results, a row for each turn.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Scan {
    /// It has no state and no loop of its own.
    pub body: Graph,
    pub length: Expr,
    pub carries: usize,
    pub sequences: usize,
    /// What a GPU runs in place of the body. Such a loop has one turn and no carry.
    pub kernel: Option<UserKernel>,
}

/// CUDA C that a model supplies. Its function `run` takes a pointer for each input, one for each
/// result, and the sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UserKernel {
    pub source: String,
    pub blocks: Expr,
    pub threads: u32,
    pub inputs: Vec<DType>,
    pub results: Vec<DType>,
    pub sizes: Vec<Expr>,
}

/// As its bits, since JSON has no infinities.
fn exactly<S: Serializer>(literal: &Literal, serializer: S) -> Result<S::Ok, S::Error> {
    literal.bits().serialize(serializer)
}

fn shared<S: Serializer>(scan: &Arc<Scan>, serializer: S) -> Result<S::Ok, S::Error> {
    Scan::serialize(scan, serializer)
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Scan { body, length, carries, sequences, kernel } = self;
        writeln!(f, "{length} turns, {carries} carries, {sequences} sequences")?;
        kernel.iter().try_for_each(|kernel| writeln!(f, "    {kernel:?}"))?;
        body.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))
    }
}

impl Op {
    /// Is a view or a pattern, which a reader has for free.
    pub fn costs_nothing(&self) -> bool {
        self.is_view() || matches!(self, Op::Const(_) | Op::Size(_) | Op::Iota)
    }

    /// Only rearranges its inputs' elements.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Op::Reshape
                | Op::Permute(_)
                | Op::Broadcast
                | Op::Slice { .. }
                | Op::Flip { .. }
                | Op::Windows { .. }
                | Op::Concat { .. }
        )
    }
}

impl Node {
    pub fn count(&self) -> Expr {
        Expr::product(&self.shape)
    }
}

impl Graph {
    /// The nodes whose values or effects leave the graph.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        self.outputs
            .iter()
            .chain(self.writes.iter().map(|(_, node)| node))
            .chain(&self.checks)
            .copied()
    }

    /// `nodes` with this graph's roots, found there through `moved`.
    pub fn with_nodes(&self, nodes: Vec<Node>, moved: impl Fn(NodeId) -> NodeId) -> Graph {
        Graph {
            nodes,
            outputs: self.outputs.iter().map(|&node| moved(node)).collect(),
            writes: self.writes.iter().map(|&(state, node)| (state, moved(node))).collect(),
            checks: self.checks.iter().map(|&node| moved(node)).collect(),
        }
    }

    /// The graph without dead nodes and without the marks that only autodiff reads.
    pub fn pruned(&self) -> Graph {
        let is_mark = |node: &Node| matches!(node.op, Op::Detach | Op::Rule(_));
        let mut live = vec![false; self.nodes.len()];
        self.roots().for_each(|root| live[root] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if live[id] {
                let used = if is_mark(node) { &node.inputs[..1] } else { &node.inputs };
                used.iter().for_each(|&input| live[input] = true);
            }
        }
        let (mut nodes, mut moved) = (Vec::new(), vec![0; self.nodes.len()]);
        for (id, node) in self.nodes.iter().enumerate().filter(|&(id, _)| live[id]) {
            if is_mark(node) {
                moved[id] = moved[node.inputs[0]];
            } else {
                let inputs = node.inputs.iter().map(|&input| moved[input]).collect();
                moved[id] = nodes.len();
                nodes.push(Node { inputs, ..node.clone() });
            }
        }
        self.with_nodes(nodes, |id| moved[id])
    }
}

/// The text form leaves sites out, so that graphs compare by what they compute.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (id, Node { op, inputs, dtype, shape, .. }) in self.nodes.iter().enumerate() {
            write!(f, "%{id}: {dtype}{shape:?} = {op:?}")?;
            inputs.iter().try_for_each(|input| write!(f, " %{input}"))?;
            writeln!(f)?;
        }
        self.writes.iter().try_for_each(|(state, node)| writeln!(f, "state {state} = %{node}"))?;
        self.outputs.iter().try_for_each(|node| writeln!(f, "return %{node}"))
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (number, state) in self.schema.states.iter().enumerate() {
            let tensor = &state.tensor;
            writeln!(f, "state {number}: {}{:?} {}", tensor.dtype, tensor.shape, tensor.name)?;
        }
        for (group, graph) in self.inits.iter().enumerate() {
            write!(f, "\ninit {group}:\n{graph}")?;
        }
        let mut entries = self.schema.entries.iter().zip(&self.entries);
        entries.try_for_each(|(signature, graph)| write!(f, "\nentry {}:\n{graph}", signature.name))
    }
}
