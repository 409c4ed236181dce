//! What the heavy operations hold. They stay whole until a kernel is chosen for them.

use serde::Serialize;

use super::{Chunked, Graph};
use crate::window::{Domain, WindowAxis, WindowReduction};
use crate::{DType, Expr, Literal};

/// A function of scalars that a heavy operation applies to its operands' elements. Its nodes are
/// inputs, constants and elementwise operations, and have no axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Region(pub Graph);

/// `softmax(scale * q × kᵀ) × v`, with the scores changed and hidden as these say.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Attention {
    pub scale: Literal,
    /// f32 operands may be rounded to tf32.
    pub tf32: bool,
    /// Query `i` sees the keys `0..=i`.
    pub causal: bool,
    pub limit: Limit,
    /// What each further operand is for.
    pub modifiers: Vec<Modifier>,
    /// The score, from the scaled product and the elements of the [`Modifier::Score`] operands.
    pub score: Option<Region>,
    /// A query that sees no key gives NaN, as a softmax does, and not zeros.
    pub is_strict: bool,
    /// The gradient has a fourth result: that of the scores, which is anything where they are hidden.
    pub gives_scores: bool,
    /// Without it, the gradients of the keys and of the values are anything.
    pub gives_keys: bool,
}

/// The side of a tile of [`Modifier::Tiles`].
pub const MASK_TILE: i64 = 64;

/// An operand of attention that a kernel computes element by element, so that it need not be stored.
/// It is `[batch, head, query, key]` unless it says otherwise, and is usually made of broadcasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Modifier {
    /// An argument of the score's region. In a kernel, the score.
    Score,
    /// Only in a kernel: the score's derivative by the scaled product, unless that is one.
    Slope,
    /// Whether the query sees the key.
    Mask,
    /// For each tile of the mask, 0 if it holds nowhere, 2 if it holds everywhere, or 1 for either or neither.
    Tiles,
    /// Multiplies the probability, as dropout does. It has no gradient.
    Factor,
    /// For each query, the score of one more key, whose value is zeros.
    Sink,
    /// Legalizing makes this. The keys and values are `[page, head, position, width]`, and for each
    /// stretch of that many positions, this is its page.
    Page,
}

/// An operand that decides which keys a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Limit {
    None,
    /// A bool `[batch, keys]`: whether to keep each.
    Mask,
    /// An i64 `[1, 1]` or `[batch, 1]` that is added to each causal query's position.
    Start,
}

/// The operands of attention or of its gradient, in their order.
#[derive(Clone)]
pub struct AttentionOperands<T> {
    /// Each of the three is `[batch, head, position, width]`.
    pub q: T,
    pub k: T,
    pub v: T,
    pub limit: Option<T>,
    pub modifiers: Vec<(Modifier, T)>,
    /// For the gradient.
    pub forward: Option<Forward<T>>,
}

/// Attention's results, and the first one's gradient.
#[derive(Clone, Copy)]
pub struct Forward<T> {
    pub out: T,
    /// `[batch, head, query, parts]`, whose parts add up to the scores' log-sum-exp. With a score
    /// region the largest score is a part of its own, since it may be too large to add to.
    pub lse: T,
    pub d_out: T,
}

impl Attention {
    pub fn operands<T: Copy>(&self, inputs: &[T]) -> AttentionOperands<T> {
        let (limit, rest) = inputs[3..].split_at(usize::from(self.limit != Limit::None));
        let (modifiers, rest) = rest.split_at(self.modifiers.len());
        let forward = rest.first_chunk().map(|&[out, lse, d_out]| Forward { out, lse, d_out });
        let modifiers = self.modifiers.iter().copied().zip(modifiers.iter().copied()).collect();
        let limit = limit.first().copied();
        AttentionOperands { q: inputs[0], k: inputs[1], v: inputs[2], limit, modifiers, forward }
    }

    /// How many parts each log-sum-exp has.
    pub fn lse_parts(&self) -> i64 {
        1 + i64::from(self.score.is_some())
    }
}

impl<T: Copy> AttentionOperands<T> {
    pub fn to_vec(&self) -> Vec<T> {
        let mut all = vec![self.q, self.k, self.v];
        all.extend(self.limit);
        all.extend(self.modifiers.iter().map(|own| own.1));
        all.extend(self.forward.iter().flat_map(|own| [own.out, own.lse, own.d_out]));
        all
    }

    pub fn all(&self, kind: Modifier) -> impl Iterator<Item = T> {
        self.modifiers.iter().filter(move |own| own.0 == kind).map(|own| own.1)
    }

    pub fn get(&self, kind: Modifier) -> Option<T> {
        self.all(kind).next()
    }
}

/// A stencil that treats each channel apart: a depthwise convolution, a pool, or a gradient of one.
///
/// There is a term for each window and tap, which is computed from the operands' elements at that
/// window, that tap or the input that it covers. Each element of the result combines the terms that
/// fall on it. So a convolution sums `x * filter` into windows, and its two gradients sum
/// `g * filter` into inputs and `g * x` into taps.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Window {
    pub batch: Expr,
    pub axes: Vec<WindowAxis>,
    pub operands: Vec<Domain>,
    pub result: Domain,
    /// From the operands' elements and then the tap's number, an i32.
    pub term: Region,
    pub reduction: WindowReduction,
    /// For a result in the taps' domain, how many partial sums lie along its first axis.
    pub splits: i64,
}

impl Window {
    /// How many terms each channel has.
    pub fn terms(&self) -> Expr {
        self.axes.iter().fold(self.batch, |count, axis| count * axis.windows * axis.taps)
    }
}

/// Walks along an axis, and hands carries from each position to the next.
///
/// The operands are the first carries, which are one long along the axis, and then one or more
/// sequences. The results are the last carries, and then the step's other results at each position.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct PrefixScan {
    pub axis: usize,
    /// From the last position to the first.
    pub reverse: bool,
    pub carries: usize,
    /// From the carries and the sequences' elements to the next carries and any other results.
    pub step: Region,
    /// Without it, each line is walked in order.
    pub join: Option<Join>,
    /// Into how many pieces, at most, the target cuts each line. With several, a first pass totals each.
    pub parts: i64,
}

/// How a scan's stretches can be run apart. Its carries then have one type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Join {
    /// What the steps of a stretch make of these carries is its totals.
    pub identity: Vec<Literal>,
    /// From the carries before a stretch and its totals to the carries after it. It is associative.
    pub combine: Region,
}

/// Runs `body` once for each of the first axis's `length` slices.
///
/// The operands, which are also the body's inputs, are the first carries, the sequences, and then
/// what every turn sees whole. The body's outputs are the next carries and then the turn's other
/// results. The loop's are the last carries and then those results, a row for each turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Loop {
    /// It has no state.
    pub body: Graph,
    pub length: Expr,
    /// From the last slice to the first. Results lie in the slices' order all the same.
    pub reverse: bool,
    pub carries: usize,
    pub sequences: usize,
}

/// Runs `body` on its operands. Nothing inside it is shared with what is outside, which is what
/// makes a checkpoint's gradient compute the block again.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Call {
    /// It has no state.
    pub body: Graph,
    /// What a target that offers it runs in place of the body.
    pub kernel: Option<OpaqueKernel>,
}

/// A kernel that nothing is fused with. Its inputs and results are dense.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct OpaqueKernel {
    pub code: Code,
    pub inputs: Vec<DType>,
    pub results: Vec<DType>,
    pub sizes: Vec<Expr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Code {
    /// CUDA C that a model supplies. Its function `run` takes a pointer for each input, one for each
    /// result, and the sizes after the first, which is the number of blocks.
    User { source: String, threads: u32 },
    /// The sizes are the batch and the length.
    Chunked(Chunked),
}

/// What an [`Op::GroupedMatmul`](super::Op) multiplies. Its third input is `[blocks]`: the owner of each
/// block of rows. An owner that is past the last is nobody. Owners ascend, unless a block is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Grouping {
    /// `[blocks, m, k]` and `[owners, k, n]` give `[blocks, m, n]`.
    Rows,
    /// `[1, m, blocks * k]` and `[1, blocks * k, n]` give `[owners, m, n]`, each a sum over its own blocks. A
    /// fourth input has each owner's first block, and then the end of the last one's.
    Sums,
}
