//! Scaled dot-product attention, and its decomposition into primitives.

use super::matmul::{allows_tf32, product_dtype};
use crate::autodiff::{or_zeros, pull, with_joint_rule};
use crate::graph::{Attention, AttentionOperands, Forward, Limit, Op, Region};
use crate::record::{Outcome, attempt, emit_results, mistake};
use crate::{DType, Expr, Literal, ReduceOp, Tensor};

impl Tensor {
    /// `softmax(q × kᵀ / sqrt(width)) × v` for tensors `[batch, heads, positions, width]`.
    ///
    /// Keys and values may have fewer heads than the queries, each serving a group of them.
    pub fn attention(self, keys: Tensor, values: Tensor) -> Tensor {
        attempt("attention", || Attending::new(self, keys, values, false)?.whole())
    }

    /// [`attention`](Self::attention) in which query `i` sees only the keys `0..=i`.
    pub fn causal_attention(self, keys: Tensor, values: Tensor) -> Tensor {
        attempt("causal_attention", || Attending::new(self, keys, values, true)?.whole())
    }

    /// [`attention`](Self::attention) to the keys where `keep`, a bool tensor that broadcasts to
    /// `[batch, heads, queries, keys]`, holds. A query that sees no key gives zeros.
    pub fn masked_attention(self, keys: Tensor, values: Tensor, keep: Tensor) -> Tensor {
        attempt("masked_attention", || {
            let attention = Attending::new(self, keys, values, false)?;
            let ((dtype, shape), sizes) = (keep.layout()?, keys.sizes()?);
            if dtype != DType::Bool {
                return Err(mistake(format!("the mask is {dtype}, not bool"))
                    .help("compare it first, or add it to the scores with `biased_attention`"));
            }
            if shape.iter().rev().skip(1).take(2).any(|&size| size != Expr::ONE) {
                return attention.masked(&[keep], |captured| captured[0])?.whole();
            }
            let keep = keep.expand(vec![sizes[0], Expr::ONE, Expr::ONE, sizes[2]]);
            attention.limited(Limit::Mask, keep.reshaped(&[sizes[0], sizes[2]])).whole()
        })
    }

    /// [`attention`](Self::attention) with `bias`, which broadcasts to `[batch, heads, queries,
    /// keys]`, added to the scores. Minus infinity hides a key.
    pub fn biased_attention(self, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor {
        attempt("biased_attention", || {
            let attention = Attending::new(self, keys, values, false)?;
            attention.scored(&[bias], |score, captured| score + captured[0])?.whole()
        })
    }

    /// [`attention`](Self::attention) in which query `i` sees the last `window` keys up to `i`.
    pub fn sliding_attention(self, keys: Tensor, values: Tensor, window: usize) -> Tensor {
        attempt("sliding_attention", || {
            let attention = Attending::new(self, keys, values, true)?;
            let age = Tensor::arange(self.size(2)).unsqueeze(1) - Tensor::arange(keys.size(2));
            let window = i64::try_from(window).unwrap_or(i64::MAX);
            attention.masked(&[age], |captured| captured[0].lt(window))?.whole()
        })
    }

    /// [`attention`](Self::attention) to a cache, for queries that begin at position `start`, an
    /// integer scalar: query `i` sees the keys `0..=start + i`.
    pub fn cached_attention(self, keys: Tensor, values: Tensor, start: Tensor) -> Tensor {
        attempt("cached_attention", || {
            let start = start.as_offset()?.reshaped(&[Expr::ONE; 2]);
            Attending::new(self, keys, values, true)?.limited(Limit::Start, start).whole()
        })
    }
}

/// Attention with its checked operands.
#[derive(Clone)]
pub(crate) struct Attending {
    op: Attention,
    operands: AttentionOperands<Tensor>,
}

impl Attending {
    pub fn of(op: &Attention, inputs: &[Tensor]) -> Attending {
        Attending { op: op.clone(), operands: op.operands(inputs) }
    }

    fn new(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Outcome<Attending> {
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
        let op = Attention {
            scale: Literal::of((width as f64).sqrt().recip(), DType::F32),
            tf32: allows_tf32(dtype),
            causal,
            limit: Limit::None,
            captured: 0,
            score: None,
            mask: None,
        };
        Ok(Attending::of(&op, &[q, k, v].map(|operand| operand.to_dtype(dtype))))
    }

    fn limited(mut self, limit: Limit, operand: Tensor) -> Attending {
        (self.op.limit, self.operands.limit) = (limit, Some(operand));
        self
    }

    /// With a query seeing a key only where `mask` of the captured elements holds.
    fn masked(
        mut self,
        captured: &[Tensor],
        mask: impl FnOnce(&[Tensor]) -> Tensor,
    ) -> Outcome<Attending> {
        let dtypes = self.capture(captured)?;
        self.op.mask = Some(Region::record(&dtypes, |elements| Ok(vec![mask(elements)]))?);
        Ok(self)
    }

    /// With each score changed by `score` of it and the captured elements.
    fn scored(
        mut self,
        captured: &[Tensor],
        score: impl FnOnce(Tensor, &[Tensor]) -> Tensor,
    ) -> Outcome<Attending> {
        let dtypes = [vec![DType::F32], self.capture(captured)?].concat();
        self.op.score = Some(Region::record(&dtypes, |all| Ok(vec![score(all[0], &all[1..])]))?);
        Ok(self)
    }

    /// Gives their types.
    fn capture(&mut self, tensors: &[Tensor]) -> Outcome<Vec<DType>> {
        let shape = self.scores_shape()?;
        self.op.captured = tensors.len();
        self.operands.captured = tensors.iter().map(|x| x.expand(shape.clone())).collect();
        self.operands.captured.iter().map(|x| Ok(x.layout()?.0)).collect()
    }

    fn scores_shape(&self) -> Outcome<Vec<Expr>> {
        Ok([&self.operands.q.sizes()?[..3], &self.operands.k.sizes()?[2..3]].concat())
    }

    fn whole(self) -> Outcome {
        let (dtype, shape) = self.operands.q.layout()?;
        let result = [&shape[..3], &self.operands.v.sizes()?[3..]].concat();
        let layouts = [(dtype, result), (DType::F32, shape[..3].to_vec())];
        Ok(emit_results(Op::Attention(self.op.into()), &self.operands.to_vec(), &layouts)?.1[0])
    }

    /// The operands that have gradients.
    fn differentiable(&self) -> Vec<Tensor> {
        let AttentionOperands { q, k, v, ref captured, .. } = self.operands;
        [&[q, k, v], &captured[..]].concat()
    }

    /// The operands' gradients from the whole operation. Theirs come from the decomposition.
    pub fn gradients(self, results: &[Tensor], gradient: Tensor) -> Outcome<Vec<Option<Tensor>>> {
        let sources = self.differentiable();
        let mut layouts = sources.iter().map(|x| x.layout()).collect::<Outcome<Vec<_>>>()?;
        layouts[3..].iter_mut().for_each(|(dtype, _)| *dtype = DType::F32);
        let forward = Some(Forward { out: results[0], lse: results[1], d_out: gradient });
        let operands = AttentionOperands { forward, ..self.operands.clone() }.to_vec();
        let (_, first) =
            emit_results(Op::AttentionGrad(self.op.clone().into()), &operands, &layouts)?;
        let first = Vec::from_iter(first.iter().zip(&sources).map(|(g, x)| g.to_dtype(x.dtype())));

        let (has_limit, all) = (self.operands.limit.is_some(), [sources, vec![gradient]].concat());
        let ruled = with_joint_rule(&first, &all.clone(), move |second| {
            let fresh = Vec::from_iter(all.iter().map(|x| x.alias()));
            let (sources, gradient) = (&fresh[..fresh.len() - 1], fresh[fresh.len() - 1]);
            let inputs = [&sources[..3], self.operands.limit.as_slice(), &sources[3..]].concat();
            let result = Attending::of(&self.op, &inputs).decomposed()?[0];
            let first = or_zeros(pull(&[(result, gradient)], sources)?, sources);
            let seeds = first.into_iter().zip(second).filter_map(|(of, seed)| Some((of, seed?)));
            Ok(or_zeros(pull(&seeds.collect::<Vec<_>>(), &fresh)?, &fresh))
        })?;
        let mut gradients = Vec::from_iter(ruled.into_iter().map(Some));
        gradients.splice(3..3, has_limit.then_some(None));
        Ok(gradients)
    }

    /// The results of the operation, or of its gradient, from primitives.
    pub fn decomposed(&self) -> Outcome<Vec<Tensor>> {
        if let Some(forward) = self.operands.forward {
            return self.decomposed_gradients(forward);
        }
        let dtype = self.operands.q.dtype();
        let scores = self.hidden(self.changed(self.products()?, &self.operands.captured)?)?;
        let peak = scores.reduced(ReduceOp::Max, &[3])?.detach();
        let is_blind = peak.eq(f64::NEG_INFINITY);
        let peak = peak.masked_fill(is_blind, 0.0);
        let weights = (scores - peak).exp();
        let total = weights.sum_keepdim(3).masked_fill(is_blind, 1.0);
        let weights = (weights * total.reciprocal()).to_dtype(dtype);
        let result = self.grouped_product(weights, self.in_use(self.operands.v))?;
        Ok(vec![result.to_dtype(dtype), (total.log() + peak).squeeze(3)])
    }

    fn decomposed_gradients(
        &self,
        Forward { out, lse, d_out }: Forward<Tensor>,
    ) -> Outcome<Vec<Tensor>> {
        let AttentionOperands { q, k, v, ref captured, .. } = self.operands;
        let (dtype, tf32) = (q.dtype(), self.op.tf32);
        let fresh = Vec::from_iter([self.products()?].iter().chain(captured).map(|x| x.alias()));
        let scores = self.changed(fresh[0], &fresh[1..])?;
        let weights = (self.hidden(scores)? - lse.unsqueeze(3)).exp();
        let expected = (out.to_dtype(DType::F32) * d_out).sum_keepdim(3);
        let d_scores = weights * (self.grouped_product(d_out, self.in_use(v).t())? - expected);
        let flows = match self.op.score {
            Some(_) => or_zeros(pull(&[(scores, d_scores)], &fresh)?, &fresh),
            None => [d_scores].into_iter().chain(captured.iter().map(|x| x.zeros_like())).collect(),
        };
        let d_products = (flows[0] * f64::from(self.op.scale.as_f32())).to_dtype(dtype);
        let gradients = [
            self.grouped_product(d_products, self.in_use(k))?,
            self.grouped(d_products)?.t().product_in(self.grouped(q)?, tf32)?,
            self.grouped(weights.to_dtype(dtype))?.t().product_in(self.grouped(d_out)?, tf32)?,
        ];
        let of_captured = flows[1..].iter().map(|flow| flow.to_dtype(DType::F32));
        Ok(gradients.iter().map(|gradient| gradient.to_dtype(dtype)).chain(of_captured).collect())
    }

    /// Keys or values, with zeros in the slots of a cache that no query reaches. An earlier
    /// sequence may have left NaN there, which a weight of zero does not hide.
    fn in_use(&self, x: Tensor) -> Tensor {
        let Some(start) = self.operands.limit.filter(|_| self.op.limit == Limit::Start) else {
            return x;
        };
        let end = start + self.operands.q.size(2);
        x.masked_fill(Tensor::arange(x.size(2)).unsqueeze(1).ge(end), 0.0)
    }

    /// Each query's scaled product with each key.
    fn products(&self) -> Outcome {
        let AttentionOperands { q, k, .. } = self.operands;
        Ok(self.grouped_product(q, k.t())? * f64::from(self.op.scale.as_f32()))
    }

    fn changed(&self, products: Tensor, captured: &[Tensor]) -> Outcome {
        let Some(score) = &self.op.score else { return Ok(products) };
        Ok(score.apply(&[&[products], captured].concat())?[0])
    }

    /// The scores with minus infinity for the keys that a query does not see.
    fn hidden(&self, mut scores: Tensor) -> Outcome {
        if let Some(mask) = &self.op.mask {
            scores = mask.apply(&self.operands.captured)?[0].where_cond(scores, f64::NEG_INFINITY);
        }
        let hidden = match (self.op.limit, self.operands.limit) {
            (Limit::Mask, Some(keep)) => !keep.unsqueeze(1).unsqueeze(1),
            (_, Some(start)) => scores.diagonals().gt(start),
            (_, None) if self.op.causal => scores.diagonals().gt(0),
            (_, None) => return Ok(scores),
        };
        Ok(scores.masked_fill(hidden, f64::NEG_INFINITY))
    }

    /// Stacks the rows of the query heads that share a key head, so that no key is repeated.
    fn grouped(&self, x: Tensor) -> Outcome {
        let (shape, kv_heads) = (x.sizes()?, self.operands.k.sizes()?[1]);
        Ok(x.reshaped(&[shape[0], kv_heads, shape[1] / kv_heads * shape[2], shape[3]]))
    }

    /// The product of a matrix for each query head with one for each key head.
    fn grouped_product(&self, left: Tensor, right: Tensor) -> Outcome {
        let shape = [&left.sizes()?[..3], &right.sizes()?[3..]].concat();
        Ok(self.grouped(left)?.product_in(right, self.op.tf32)?.reshaped(&shape))
    }
}
