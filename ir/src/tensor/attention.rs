//! Scaled dot-product attention, and its decomposition into primitives.

use super::matmul::product_dtype;
use crate::graph::Op;
use crate::record::{Outcome, attempt, emit, mistake, with};
use crate::{DType, Expr, Literal, Precision, ReduceOp, Tensor};

impl Tensor {
    /// `softmax(q × kᵀ / sqrt(width)) × v` for tensors `[batch, heads, positions, width]`.
    ///
    /// Keys and values may have fewer heads than the queries, each serving a group of them.
    pub fn attention(self, keys: Tensor, values: Tensor) -> Tensor {
        attempt("attention", || Attention::new(self, keys, values, false)?.whole())
    }

    /// [`attention`](Self::attention) in which query `i` sees only the keys `0..=i`.
    pub fn causal_attention(self, keys: Tensor, values: Tensor) -> Tensor {
        attempt("causal_attention", || Attention::new(self, keys, values, true)?.whole())
    }

    /// [`attention`](Self::attention) to the keys where `keep`, a bool tensor that broadcasts to
    /// `[batch, heads, queries, keys]`, holds. A query that sees no key gives zeros.
    pub fn masked_attention(self, keys: Tensor, values: Tensor, keep: Tensor) -> Tensor {
        attempt("masked_attention", || {
            Ok(Attention::new(self, keys, values, false)?.decomposed(Some(keep))?.0)
        })
    }
}

/// Checked operands of one type.
pub(crate) struct Attention {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub causal: bool,
    pub scale: Literal,
}

impl Attention {
    fn new(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Outcome<Attention> {
        let (queries, keys, values) = (q.sizes()?, k.sizes()?, v.sizes()?);
        let mismatch = |help: &str| {
            Err(mistake(format!(
                "the queries are {queries:?}, the keys {keys:?} and the values {values:?}"
            ))
            .help(help))
        };
        if [&queries, &keys, &values].iter().any(|shape| shape.len() != 4) {
            return mismatch("each must be [batch, heads, positions, width]");
        }
        if queries[0] != keys[0] || queries[3] != keys[3] || keys[..3] != values[..3] {
            return mismatch(
                "all share a batch, queries and keys a width, and keys and values their heads and positions",
            );
        }
        let [Some(heads), Some(kv_heads @ 1..), Some(width)] =
            [queries[1], keys[1], queries[3]].map(Expr::as_const)
        else {
            return mismatch("the heads and the width must be constants");
        };
        if heads % kv_heads != 0 {
            return mismatch("the queries' heads must be a multiple of the keys'");
        }
        let dtype = product_dtype(&[q, k, v])?;
        let [q, k, v] = [q, k, v].map(|operand| operand.to_dtype(dtype));
        Ok(Attention {
            q,
            k,
            v,
            causal,
            scale: Literal::of((width as f64).sqrt().recip(), DType::F32),
        })
    }

    fn whole(self) -> Outcome {
        let Attention { q, k, v, causal, scale } = self;
        let (dtype, shape) = q.layout()?;
        // The whole operation is exact in f32, so tf32 gets its speed from the matmuls.
        let wants_tf32 =
            dtype == DType::F32 && with(|recorder| recorder.precision == Precision::Tf32);
        if v.sizes()?[3] != shape[3] || wants_tf32 {
            return Ok(self.decomposed(None)?.0);
        }
        Ok(emit(Op::Attention { causal, scale }, &[q, k, v], dtype, &shape))
    }

    /// The result and the scores' log-sum-exp.
    pub fn decomposed(&self, keep: Option<Tensor>) -> Outcome<(Tensor, Tensor)> {
        let (dtype, mut scores) = (self.q.dtype(), self.scores()?);
        if let Some(keep) = keep {
            scores = keep.expand(scores.sizes()?).where_cond(scores, f64::NEG_INFINITY);
        }
        let peak = scores.reduced(ReduceOp::Max, &[3])?.detach();
        let is_blind = peak.eq(f64::NEG_INFINITY);
        let peak = peak.masked_fill(is_blind, 0.0);
        let weights = (scores - peak).exp();
        let total = weights.sum_keepdim(3).masked_fill(is_blind, 1.0);
        let result = (weights * total.reciprocal())
            .to_dtype(dtype)
            .product_with(self.per_query_head(self.v))?;
        Ok((result.to_dtype(dtype), (total.log() + peak).squeeze(3)))
    }

    /// The gradients of the queries, keys and values.
    #[cfg(feature = "compiler")]
    pub fn decomposed_gradients(
        &self,
        result: Tensor,
        lse: Tensor,
        gradient: Tensor,
    ) -> Outcome<[Tensor; 3]> {
        let dtype = self.q.dtype();
        let weights = (self.scores()? - lse.unsqueeze(3)).exp();
        let expected = (result.to_dtype(DType::F32) * gradient).sum_keepdim(3);
        let d_weights = gradient.product_with(self.per_query_head(self.v).t())?;
        let d_scores =
            (weights * (d_weights - expected) * f64::from(self.scale.as_f32())).to_dtype(dtype);
        let per_kv_head =
            |x: Tensor| x.unflatten(1, (self.k.size(1), self.q.size(1) / self.k.size(1))).sum(2);
        let gradients = [
            d_scores.product_with(self.per_query_head(self.k))?,
            per_kv_head(d_scores.t().product_with(self.q)?),
            per_kv_head(weights.to_dtype(dtype).t().product_with(gradient)?),
        ];
        Ok(gradients.map(|gradient| gradient.to_dtype(dtype)))
    }

    fn scores(&self) -> Outcome {
        let scores =
            self.q.product_with(self.per_query_head(self.k).t())? * f64::from(self.scale.as_f32());
        Ok(if self.causal {
            scores.masked_fill(scores.diagonals().gt(0), f64::NEG_INFINITY)
        } else {
            scores
        })
    }

    fn per_query_head(&self, x: Tensor) -> Tensor {
        x.repeat_interleave(self.q.size(1) / self.k.size(1), 1)
    }
}
