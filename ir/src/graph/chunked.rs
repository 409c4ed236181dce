//! The passes of chunked linear attention.
//!
//! In a chunk that starts from the state `S`, let `c` be the running total of the log-decays, `z` its last
//! value, and `L[i, j] = exp(c[i] - c[j])` for `i >= j`. Vectors scale rows:
//!
//! ```text
//! U  = V, or with the delta rule T (rates (V - exp(c) K Sᵀ))
//! T  = (I + the strictly lower part of rates (K Kᵀ) ∘ L)⁻¹
//! O  = ((Q Kᵀ) ∘ L) U + exp(c) Q Sᵀ
//! S' = exp(z) S + (exp(z - c) U)ᵀ K
//! ```

use serde::Serialize;

use crate::{DType, Expr};

/// The positions in a chunk.
pub const CHUNK: i64 = 64;
/// Wider keys have their gradients made in parts, which each leave a share of the gates' gradients.
const WIDEST_KEY_PART: i64 = 128;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Chunked {
    pub pass: ChunkPass,
    /// What each input is.
    pub operands: Vec<ChunkOperand>,
    pub shape: ChunkShape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct ChunkShape {
    pub dtype: DType,
    pub tf32: bool,
    pub heads: i64,
    pub key_heads: i64,
    pub width: i64,
    pub value_width: i64,
    /// It follows the delta rule.
    pub corrects: bool,
}

/// Each says what its results are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum ChunkPass {
    /// Each chunk's `T`.
    Invert,
    /// `O` and the last state.
    Forward,
    /// Each chunk's `S`, and with the delta rule `U`. The forward pass keeps neither.
    Replay,
    /// From the gradients of `O` and of the last state: that of each chunk's `S'`, that of what `T`
    /// multiplies (or of `V`), and that of the first state.
    Reverse,
    /// The gradients of the queries and of the keys, for each run of [`ChunkShape::sharing`] heads. Then, for
    /// each [part](ChunkShape::key_parts) of the keys, that of `c` and the keys' share in that of the rates.
    Keys,
}

/// A sequence is `[batch, length, heads, width]`. What each chunk has is `[batch, heads, chunks, ..]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum ChunkOperand {
    Queries,
    Keys,
    /// `V`, or in the keys' pass `U`.
    Values,
    /// Each chunk's `c`, in f32. Past the end there is no decay.
    Decays,
    /// Each chunk's, in f32. Past the end they are zero.
    Rates,
    Inverses,
    /// The f32 `[batch, heads, value width, width]` that a walk over the chunks starts from.
    First,
    States,
    OutGradients,
    ValueGradients,
    StateGradients,
}

impl ChunkShape {
    pub fn key_parts(self) -> i64 {
        ((self.width + WIDEST_KEY_PART - 1) / WIDEST_KEY_PART).max(1)
    }

    /// How many heads of one key head add up their gradients as they are made. With the delta rule there
    /// is no room to.
    pub fn sharing(self) -> i64 {
        let most = if self.corrects { 1 } else { 8 };
        (1..=most).rfind(|count| self.heads / self.key_heads % count == 0).unwrap_or(1)
    }
}

impl Chunked {
    pub fn name(&self) -> &'static str {
        match self.pass {
            ChunkPass::Invert => "chunk_inverses",
            ChunkPass::Forward => "linear_attention",
            ChunkPass::Replay => "linear_attention_states",
            ChunkPass::Reverse => "linear_attention_backward",
            ChunkPass::Keys => "linear_attention_keys",
        }
    }

    /// Of its products, for this many positions in all sequences.
    pub fn flops(&self, positions: Expr) -> Expr {
        let ChunkShape { heads, width, value_width, corrects, .. } = self.shape;
        let delta = i64::from(corrects);
        let [state, keys, values] = match self.pass {
            ChunkPass::Invert => [0, 1, 0],
            ChunkPass::Replay => [1 + delta, 0, delta],
            ChunkPass::Forward | ChunkPass::Reverse => [2 + delta, 1, 1 + delta],
            ChunkPass::Keys => [2 + delta, 2 + 2 * delta, 1 + delta],
        };
        let pairs = Expr::from(width) * keys + Expr::from(value_width) * values;
        positions * heads * (Expr::from(width) * value_width * state + pairs * CHUNK) * 2
    }
}
