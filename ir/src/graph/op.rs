//! The graph's operations.

use std::sync::Arc;

use serde::Serialize;

use super::heavy::{Attention, Call, Grouping, Loop, OpaqueKernel, PrefixScan, Window};
use super::{Graph, Sparse};
use crate::window::WindowReduction;
use crate::{BinaryOp, Expr, Literal, Quantization, ReduceOp, UnaryOp};

/// Elementwise operands have the result's shape: broadcasting is explicit.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Op {
    Input(usize),
    /// A state's value when the call begins.
    Read(usize),
    /// Constant data, in row-major order.
    Table(Arc<[Literal]>),
    Const(Literal),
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
    /// The f32 matrix that the [parts](crate::QuantizedParts) of a quantised one stand for.
    Decode(Quantization),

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
    Unfold {
        axis: usize,
        stride: i64,
        dilation: i64,
    },
    Concat {
        axis: usize,
    },

    /// Reduces `axes`, which ascend, to size one.
    Reduce {
        op: ReduceOp,
        axes: Vec<usize>,
    },
    /// `table [g, v, c]` and `index [g, n]` give `[g, n, c]`. Indices are clamped.
    Gather,
    /// `source [g, n, c]` and `index [g, n]` give f32 `[g, v, c]`: the sum or the maximum of the rows
    /// that each slot is sent. The sum is the transpose of `Gather`. Legalizing may sort the rows by
    /// slot, and add a third input `[g, v + 1]` that says where each slot's begin.
    Scatter {
        op: ReduceOp,
        /// Legalizing sets this: how many words of scratch space the kernel wants.
        scratch: Expr,
    },
    /// The first input with the second in place of its slices along `axis`, from the third, an
    /// i64 scalar, on. That is clamped so that they fit. If the third has axes, it numbers the row that
    /// each of the second's replaces, where a row is what the axes from `axis` on hold.
    Update {
        axis: usize,
    },
    /// It has one result.
    Sparse {
        op: Sparse,
        /// As for `Scatter`.
        scratch: Expr,
    },
    /// The sum of one or more terms, each the product of two inputs `[b, m, k]` and `[b, k, n]`.
    /// It is f32 `[splits * b, m, n]`: split-K partial sums, which add up to the whole.
    Matmul {
        tf32: bool,
        splits: i64,
    },
    /// Products whose operands a table of i64s chooses, as for a mixture of experts. They are f32.
    GroupedMatmul {
        tf32: bool,
        grouping: Grouping,
    },
    /// Gives the result and the scores' log-sum-exp.
    Attention(Arc<Attention>),
    /// Gives the gradients of the queries, keys and values, and perhaps that of the scores.
    AttentionGrad(Arc<Attention>),
    Window(Arc<Window>),
    PrefixScan(Arc<PrefixScan>),
    Loop(Arc<Loop>),
    Call(Arc<Call>),
    /// The mean of an f32 over the ranks of a job.
    AllReduce,
    /// One of its input's results.
    Result(usize),
    /// Raises this check's fault if an index is outside `0..bound`. Has no value.
    Check {
        check: u32,
        bound: Expr,
    },
    /// Its input as a value and not a view, so that it can have a buffer of its own.
    Copy,

    /// `vectors [v, k]` and `matrix [n, k]` give f32 `[v, n]`. Legalizing makes these, of products
    /// whose time goes in reading the matrix.
    Matvec,
    /// A [`Call`]'s kernel. Legalizing makes these, for a target that runs them.
    Foreign(Arc<OpaqueKernel>),
    /// `[segments, partials, cols]`, whose rows add up to those of its input's segments. Fusion makes these.
    PartialSums,

    /// Its input, with no gradient. Gone once recording ends, like `Rule`.
    Detach,
    /// Its first input, whose gradient goes to the other inputs by this rule of the recorder's.
    Rule(usize),
}

impl Op {
    /// Is a view or a pattern, which a reader has for free.
    pub fn costs_nothing(&self) -> bool {
        self.is_view() || matches!(self, Op::Const(_) | Op::Size(_) | Op::Iota | Op::Table(_))
    }

    /// Only rearranges its inputs' elements.
    pub fn is_view(&self) -> bool {
        self.is_simple_view() || matches!(self, Op::Concat { .. })
    }

    /// Only rearranges the elements of one input.
    pub fn is_simple_view(&self) -> bool {
        matches!(
            self,
            Op::Reshape
                | Op::Permute(_)
                | Op::Broadcast
                | Op::Slice { .. }
                | Op::Flip { .. }
                | Op::Unfold { .. }
        )
    }

    /// Computes each element from its inputs' at the same position.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Op::Unary(_) | Op::Binary(_) | Op::Cast | Op::Select)
    }

    /// How many results it has, if it has those in place of a value.
    pub fn results(&self) -> Option<usize> {
        Some(match self {
            Op::Sparse { .. } => 1,
            Op::Attention(_) => 2,
            Op::AttentionGrad(attention) => 3 + usize::from(attention.gives_scores),
            Op::Window(window) => 1 + usize::from(window.reduction == WindowReduction::ArgMax),
            Op::PrefixScan(scan) => scan.step.0.outputs.len(),
            Op::Foreign(kernel) => kernel.results.len(),
            _ => self.body()?.outputs.len(),
        })
    }

    /// The graph that a loop or a call runs.
    pub fn body(&self) -> Option<&Graph> {
        match self {
            Op::Loop(own) => Some(&own.body),
            Op::Call(own) => Some(&own.body),
            _ => None,
        }
    }

    /// The same operation, with `change` applied to its body if it has one.
    pub fn map_body(&self, change: impl FnOnce(&Graph) -> Graph) -> Op {
        match self {
            Op::Loop(own) => Op::Loop(Loop { body: change(&own.body), ..**own }.into()),
            Op::Call(own) => {
                Op::Call(Call { body: change(&own.body), kernel: own.kernel.clone() }.into())
            }
            _ => self.clone(),
        }
    }

    /// Its body or its regions, each with its name.
    pub fn subgraphs(&self) -> Vec<(&'static str, &Graph)> {
        match self {
            Op::Attention(own) | Op::AttentionGrad(own) => {
                Vec::from_iter(own.score.iter().map(|score| ("score", &score.0)))
            }
            Op::Window(window) => vec![("term", &window.term.0)],
            Op::PrefixScan(scan) => {
                let combine = scan.join.iter().map(|join| ("combine", &join.combine.0));
                [("step", &scan.step.0)].into_iter().chain(combine).collect()
            }
            _ => Vec::from_iter(self.body().map(|body| ("body", body))),
        }
    }
}

/// The axes of the [`Op::Permute`] that undoes one by `permutation`.
pub(crate) fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    permutation.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
    inverse
}
