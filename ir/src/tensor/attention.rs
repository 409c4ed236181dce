//! Scaled dot-product attention, and its decomposition into primitives.

use super::matmul::product_dtype;
use crate::autodiff::{or_zeros, pull, with_joint_rule};
use crate::graph::Op;
use crate::record::{Outcome, attempt, emit, mistake, with};
use crate::{DType, Dim, Expr, Literal, Precision, ReduceOp, Tensor};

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
            let attention = Attention::new(self, keys, values, false)?;
            let ((dtype, shape), sizes) = (keep.layout()?, keys.sizes()?);
            let is_by_key = shape.iter().rev().skip(1).take(2).all(|&size| size == Expr::ONE);
            if dtype != DType::Bool || !is_by_key {
                return Ok(attention.decomposed(Some(keep))?.0);
            }
            let keep = keep.expand(vec![sizes[0], Expr::ONE, Expr::ONE, sizes[2]]);
            Attention { limit: Some(keep.reshaped(&[sizes[0], sizes[2]])), ..attention }.whole()
        })
    }

    /// [`attention`](Self::attention) with `bias`, which broadcasts to `[batch, heads, queries,
    /// keys]`, added to the scores. Minus infinity hides a key.
    pub fn biased_attention(self, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor {
        attempt("biased_attention", || {
            let attention = Attention::new(self, keys, values, false)?;
            let scores = attention.scores()?;
            Ok(attention.weighted(scores + bias.expand(scores.sizes()?))?.0)
        })
    }

    /// [`attention`](Self::attention) in which query `i` sees the last `window` keys up to `i`.
    pub fn sliding_attention(self, keys: Tensor, values: Tensor, window: usize) -> Tensor {
        attempt("sliding_attention", || {
            let attention = Attention::new(self, keys, values, true)?;
            let age = Tensor::arange(self.size(2)).unsqueeze(1) - Tensor::arange(keys.size(2));
            Ok(attention.decomposed(Some(age.lt(Dim::from(window))))?.0)
        })
    }

    /// [`attention`](Self::attention) to a cache, for queries that begin at position `start`, an
    /// integer scalar: query `i` sees the keys `0..=start + i`.
    pub fn cached_attention(self, keys: Tensor, values: Tensor, start: Tensor) -> Tensor {
        attempt("cached_attention", || {
            let limit = Some(start.as_offset()?.reshaped(&[Expr::ONE; 2]));
            Attention { limit, ..Attention::new(self, keys, values, true)? }.whole()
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
    /// As in [`Op::Attention`].
    pub limit: Option<Tensor>,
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
            limit: None,
        })
    }

    fn whole(self) -> Outcome {
        let Attention { q, k, v, causal, scale, limit } = self;
        let (dtype, shape) = q.layout()?;
        // The whole operation is exact in f32, so tf32 gets its speed from the matmuls.
        let wants_tf32 =
            dtype == DType::F32 && with(|recorder| recorder.precision == Precision::Tf32);
        if v.sizes()?[3] != shape[3] || wants_tf32 {
            return Ok(self.decomposed(None)?.0);
        }
        let operands = [&[q, k, v], limit.as_slice()].concat();
        Ok(emit(Op::Attention { causal, scale }, &operands, dtype, &shape))
    }

    /// The result and the scores' log-sum-exp.
    pub fn decomposed(&self, keep: Option<Tensor>) -> Outcome<(Tensor, Tensor)> {
        let mut scores = self.scores()?;
        if let Some(keep) = keep {
            scores = keep.expand(scores.sizes()?).where_cond(scores, f64::NEG_INFINITY);
        }
        self.weighted(scores)
    }

    fn weighted(&self, scores: Tensor) -> Outcome<(Tensor, Tensor)> {
        let dtype = self.q.dtype();
        let peak = scores.reduced(ReduceOp::Max, &[3])?.detach();
        let is_blind = peak.eq(f64::NEG_INFINITY);
        let peak = peak.masked_fill(is_blind, 0.0);
        let weights = (scores - peak).exp();
        let total = weights.sum_keepdim(3).masked_fill(is_blind, 1.0);
        let weights = (weights * total.reciprocal()).to_dtype(dtype);
        let result = self.grouped_product(weights, self.in_use(self.v))?;
        Ok((result.to_dtype(dtype), (total.log() + peak).squeeze(3)))
    }

    /// The gradients of the queries, keys and values from the whole operation. Their own gradients
    /// come from the decomposition.
    pub fn gradients(self, result: Tensor, gradient: Tensor) -> Outcome<Vec<Tensor>> {
        let Attention { q, k, v, causal, scale, limit } = self;
        let ((dtype, shape), kv_shape) = (q.layout()?, k.sizes()?);
        let lse = emit(Op::Extra(0), &[result], DType::F32, &shape[..3]);
        let operands = [&[q, k, v, result, lse, gradient], limit.as_slice()].concat();
        let dq = emit(Op::AttentionGrad { causal, scale }, &operands, dtype, &shape);
        let [dk, dv] = [0, 1].map(|extra| emit(Op::Extra(extra), &[dq], dtype, &kv_shape));
        with_joint_rule(&[dq, dk, dv], &[q, k, v, gradient], move |second| {
            let fresh @ [q, k, v, gradient] = [q, k, v, gradient].map(Tensor::alias);
            let (result, _) = Attention { q, k, v, causal, scale, limit }.decomposed(None)?;
            let first = or_zeros(pull(&[(result, gradient)], &fresh[..3])?, &fresh);
            let seeds = first.into_iter().zip(second).filter_map(|(of, seed)| Some((of, seed?)));
            Ok(or_zeros(pull(&seeds.collect::<Vec<_>>(), &fresh)?, &fresh))
        })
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
        let d_weights = self.grouped_product(gradient, self.in_use(self.v).t())?;
        let d_scores =
            (weights * (d_weights - expected) * f64::from(self.scale.as_f32())).to_dtype(dtype);
        let gradients = [
            self.grouped_product(d_scores, self.in_use(self.k))?,
            self.grouped(d_scores)?.t().product_with(self.grouped(self.q)?)?,
            self.grouped(weights.to_dtype(dtype))?.t().product_with(self.grouped(gradient)?)?,
        ];
        Ok(gradients.map(|gradient| gradient.to_dtype(dtype)))
    }

    /// Keys or values, with zeros in the slots of a cache that no query reaches. An earlier
    /// sequence may have left NaN there, which a weight of zero does not hide.
    fn in_use(&self, x: Tensor) -> Tensor {
        let Some(start) = self.limit.filter(|_| self.causal) else { return x };
        x.masked_fill(Tensor::arange(x.size(2)).unsqueeze(1).ge(start + self.q.size(2)), 0.0)
    }

    fn scores(&self) -> Outcome {
        let scores = self.grouped_product(self.q, self.k.t())? * f64::from(self.scale.as_f32());
        let hidden = match self.limit {
            Some(keep) if !self.causal => !keep.unsqueeze(1).unsqueeze(1),
            Some(start) => scores.diagonals().gt(start),
            None if self.causal => scores.diagonals().gt(0),
            None => return Ok(scores),
        };
        Ok(scores.masked_fill(hidden, f64::NEG_INFINITY))
    }

    /// Stacks the rows of the query heads that share a key head, so that no key is repeated.
    fn grouped(&self, x: Tensor) -> Outcome {
        let (shape, kv_heads) = (x.sizes()?, self.k.sizes()?[1]);
        Ok(x.reshaped(&[shape[0], kv_heads, shape[1] / kv_heads * shape[2], shape[3]]))
    }

    /// The product of a matrix for each query head with one for each key head.
    fn grouped_product(&self, left: Tensor, right: Tensor) -> Outcome {
        let shape = [&left.sizes()?[..3], &right.sizes()?[3..]].concat();
        Ok(self.grouped(left)?.product_with(right)?.reshaped(&shape))
    }
}
