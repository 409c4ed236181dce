//! Drawing tokens from logits, on the device. Every setting may be a scalar tensor.

use crate::graph::Sparse;
use crate::record::{Outcome, attempt};
use crate::{DType, Expr, Operand, Tensor};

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
            let keys = x.detach();
            let is_cut = keys.lt(keys.threshold(count, false)?) & count.gt(0);
            Ok(x.masked_fill(is_cut, f64::NEG_INFINITY))
        })
    }

    /// The logits with minus infinity for all but the fewest of the largest whose probabilities,
    /// at this temperature, add up to `mass`. Ties are kept as by [`keep_top_k`](Self::keep_top_k).
    pub fn keep_top_p(self, mass: impl Into<Operand>, temperature: impl Into<Operand>) -> Tensor {
        self.in_f32("keep_top_p", |x| {
            let temperature = Tensor::full((), temperature).clamp_min(1e-6);
            let mass = mass.into().as_tensor(DType::F32);
            let keys = ((x - x.amax_keepdim(-1)) / temperature).detach();
            let is_cut = keys.lt(keys.threshold(mass, true)?) & mass.lt(1);
            Ok(x.masked_fill(is_cut, f64::NEG_INFINITY))
        })
    }

    /// [`Sparse::Threshold`] along the last axis, which is kept.
    fn threshold(self, wanted: Tensor, by_mass: bool) -> Outcome {
        let (mut shape, last) = (self.sizes()?, self.axis(-1)?);
        let (length, rows) =
            (std::mem::replace(&mut shape[last], Expr::ONE), Expr::product(&shape));
        let wanted = wanted.detach().expand(shape.clone()).reshaped(&[rows, Expr::ONE]);
        let operands = [self.reshaped(&[rows, length]), wanted];
        let found =
            Tensor::sparse(Sparse::Threshold { by_mass }, &operands, DType::F32, Expr::ONE)?;
        Ok(found.detach().reshaped(&shape))
    }
}
