//! Drawing tokens from logits, on the device. Every setting may be a scalar tensor.

use crate::record::{Outcome, attempt};
use crate::{DType, Operand, Tensor};

impl Tensor {
    /// An i64 position along the last axis, drawn from `softmax(logits / temperature)`. A
    /// temperature of zero gives the [`argmax`](Self::argmax).
    pub fn sample(self, temperature: impl Into<Operand>) -> Tensor {
        /// Half of `rand`'s smallest step, which keeps the logarithms finite.
        const NEARLY_ZERO: f64 = 1.0 / (1 << 25) as f64;
        attempt("sample", || {
            // The fine steps near zero become the rare, large noise that lets unlikely tokens win.
            let waits = -(-Tensor::rand(self.sizes()?).clamp_min(NEARLY_ZERO)).log1p();
            Ok((self.to_dtype(DType::F32) - waits.log() * temperature).argmax(-1))
        })
    }

    /// The logits with minus infinity for all but the `count` largest along the last axis. Those
    /// that tie with the last one kept, to within rounding, are kept too. A count that is not
    /// positive keeps everything, as in llama.cpp and vLLM.
    pub fn keep_top_k(self, count: impl Into<Operand>) -> Tensor {
        self.in_f32("keep_top_k", |x| {
            let count = count.into().as_tensor(DType::F32);
            x.keep_heaviest(x.ones_like(), count.masked_fill(count.le(0), f64::INFINITY).into())
        })
    }

    /// The logits with minus infinity for all but the fewest of the largest whose probabilities,
    /// at this temperature, add up to `mass`. Ties are kept as by [`keep_top_k`](Self::keep_top_k).
    pub fn keep_top_p(self, mass: impl Into<Operand>, temperature: impl Into<Operand>) -> Tensor {
        self.in_f32("keep_top_p", |x| {
            let temperature = Tensor::full((), temperature).clamp_min(1e-6);
            x.keep_heaviest((x / temperature).softmax(-1), mass.into())
        })
    }

    /// Searches for the highest threshold that keeps `wanted` of the weights, which needs no sort.
    fn keep_heaviest(self, weights: Tensor, wanted: Operand) -> Outcome {
        const PROBES: i64 = 16;
        /// Probes that are spaced by ratio bring any range within a factor of two in this many
        /// rounds. Even ones then need six to part neighbouring floats.
        const COARSE_ROUNDS: usize = 2;
        const ROUNDS: usize = COARSE_ROUNDS + 6;
        let (logits, weights) = (self.detach(), weights.detach().unsqueeze(-2));
        let mut high = logits.amax_keepdim(-1).minimum(f64::from(f32::MAX));
        let mut low = logits.isfinite().where_cond(logits, high).amin_keepdim(-1);
        let shares = Tensor::linspace(0.0, 1.0, PROBES + 1);
        let between = |low: Tensor, high: Tensor| low * (1.0 - shares) + high * shares;
        let squashed = |x: Tensor| x.sign() * x.abs().log1p();
        for round in 0..ROUNDS {
            let mut probes = between(low, high);
            if round < COARSE_ROUNDS {
                let spread = between(squashed(low), squashed(high));
                probes = (spread.sign() * (spread.abs().exp() - 1.0)).maximum(low).minimum(high);
            }
            let kept = logits.unsqueeze(-2).ge(probes.unsqueeze(-1)).where_cond(weights, 0.0);
            let is_enough = kept.sum(-1).ge(wanted);
            low = is_enough.where_cond(probes, low).amax_keepdim(-1);
            high = is_enough.where_cond(high, probes).amin_keepdim(-1);
        }
        Ok(self.masked_fill(logits.lt(low.minimum(logits.amax_keepdim(-1))), f64::NEG_INFINITY))
    }
}
