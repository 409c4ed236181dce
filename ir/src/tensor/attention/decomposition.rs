//! Attention and its gradient from primitives, with all the scores in memory.

use super::Attending;
use crate::graph::{AttentionOperands, Forward, Limit, Modifier};
use crate::record::Outcome;
use crate::{DType, ReduceOp, Tensor};

impl Attending {
    /// The results of the operation, or of its gradient.
    pub fn decomposed(&self) -> Outcome<Vec<Tensor>> {
        let arguments = self.arguments()?;
        let scores = match &self.op.score {
            Some(score) => score.apply(&arguments)?[0],
            None => arguments[0],
        };
        let scores = self.hidden(scores, f64::NEG_INFINITY)?;
        match self.operands.forward {
            None => self.weigh(scores),
            Some(forward) => self.decomposed_gradients(&arguments, scores, forward),
        }
    }

    /// The results, given scores in which hidden keys have minus infinity.
    pub(super) fn weigh(&self, scores: Tensor) -> Outcome<Vec<Tensor>> {
        let (dtype, sink) = (self.operands.q.dtype(), self.operands.get(Modifier::Sink));
        let peak = scores.reduced(ReduceOp::Max, &[3])?;
        let peak = sink.map_or(peak, |sink| peak.maximum(sink)).detach();
        let is_blind = peak.eq(f64::NEG_INFINITY);
        let peak = peak.masked_fill(is_blind, 0.0);
        let weights = (scores - peak).exp();
        let total = weights.sum_keepdim(3);
        let total = sink.map_or(total, |sink| total + (sink - peak).exp());
        let total = total.masked_fill(is_blind, 1.0);
        let share = total.reciprocal();
        let share = if self.op.is_strict { share.masked_fill(is_blind, f64::NAN) } else { share };
        let weights = self.dropped(weights * share).to_dtype(dtype);
        let result = self.grouped_product(weights, self.in_use(self.operands.v))?;
        let lse = match self.op.score {
            Some(_) => Tensor::cat([peak, total.log()], 3),
            None => total.log() + peak,
        };
        Ok(vec![result.to_dtype(dtype), lse])
    }

    fn decomposed_gradients(
        &self,
        arguments: &[Tensor],
        scores: Tensor,
        forward: Forward<Tensor>,
    ) -> Outcome<Vec<Tensor>> {
        let AttentionOperands { q, k, v, .. } = self.operands;
        let (dtype, tf32, d_out) = (q.dtype(), self.op.tf32, forward.d_out);
        let weights = forward.probability(scores);
        let d_weights = self.dropped(self.grouped_product(d_out, self.in_use(v).t())?);
        let d_scores = weights * (d_weights - forward.expected());
        let d_products = match self.op.score {
            Some(_) => self.through_score(arguments, d_scores)?[0],
            None => d_scores,
        };
        let d_products = (d_products * self.scale()).to_dtype(dtype);
        let weights = self.dropped(weights).to_dtype(dtype);
        let gradients = [
            self.grouped_product(d_products, self.in_use(k))?,
            self.grouped(d_products)?.t().product_in(self.grouped(q)?, tf32)?,
            self.grouped(weights)?.t().product_in(self.grouped(d_out)?, tf32)?,
        ];
        let all = gradients.into_iter().chain(self.op.gives_scores.then_some(d_scores));
        Ok(all.map(|gradient| gradient.to_dtype(dtype)).collect())
    }

    /// Each query's product with each key.
    pub(super) fn products(&self) -> Outcome {
        self.grouped_product(self.operands.q, self.operands.k.t())
    }

    /// Those of the score's region.
    pub(super) fn arguments(&self) -> Outcome<Vec<Tensor>> {
        let scaled = self.products()? * self.scale();
        Ok([scaled].into_iter().chain(self.operands.all(Modifier::Score)).collect())
    }

    /// The gradient for each of the region's arguments.
    pub(super) fn through_score(
        &self,
        arguments: &[Tensor],
        d_scores: Tensor,
    ) -> Outcome<Vec<Tensor>> {
        let Some(score) = &self.op.score else { return Ok(Vec::new()) };
        let slopes = score.slopes(arguments.len()).apply(arguments)?;
        slopes.into_iter().map(|slope| self.hidden(d_scores * slope, 0.0)).collect()
    }

    fn dropped(&self, weights: Tensor) -> Tensor {
        self.operands.get(Modifier::Factor).map_or(weights, |factor| weights * factor)
    }

    /// Keys or values, with zeros in the slots of a cache that no query reaches. An earlier
    /// sequence may have left NaN there, which a weight of zero does not hide.
    fn in_use(&self, x: Tensor) -> Tensor {
        let Some(start) = self.operands.limit.filter(|_| self.op.limit == Limit::Start) else {
            return x;
        };
        let end = start.unsqueeze(1).unsqueeze(1) + self.operands.q.size(2);
        x.masked_fill(Tensor::arange(x.size(2)).unsqueeze(1).ge(end), 0.0)
    }

    /// The scores with `fill` for the keys that a query does not see.
    pub(super) fn hidden(&self, mut scores: Tensor, fill: f64) -> Outcome {
        if let Some(mask) = self.operands.get(Modifier::Mask) {
            scores = mask.where_cond(scores, fill);
        }
        let hidden = match (self.op.limit, self.operands.limit) {
            (Limit::Mask, Some(keep)) => !keep.unsqueeze(1).unsqueeze(1),
            (_, Some(start)) => scores.diagonals().gt(start.unsqueeze(1).unsqueeze(1)),
            (_, None) if self.op.causal => scores.diagonals().gt(0),
            (_, None) => return Ok(scores),
        };
        Ok(scores.masked_fill(hidden, fill))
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

impl Forward<Tensor> {
    pub(super) fn probability(self, scores: Tensor) -> Tensor {
        let parts = 0..self.lse.size(3).expr().at_bounds();
        parts.fold(scores, |rest, part| rest - self.lse.narrow(3, part, 1)).exp()
    }

    /// For each query, the mean of its probabilities' gradients, weighted by those probabilities.
    pub(super) fn expected(self) -> Tensor {
        (self.out.to_dtype(DType::F32) * self.d_out).sum_keepdim(3)
    }
}
