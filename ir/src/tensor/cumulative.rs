//! Running totals, in a number of passes that grows with the logarithm of the length.

use crate::autodiff::{or_zeros, pull};
use crate::record::{Outcome, attempt, try_attempt};
use crate::{DType, Expr, ReduceOp, Tensor};

impl Tensor {
    /// The running sum along `axis`. Integers and bools give i64.
    pub fn cumsum(self, axis: i64) -> Tensor {
        attempt("cumsum", || {
            let sums = self.running(axis, 0, |a, b| a + b)?;
            sums.with_rule(&[self], move |gradient| {
                vec![gradient.flip(axis).cumsum(axis).flip(axis)]
            })
        })
    }

    /// The running product along `axis`. Integers and bools give i64.
    pub fn cumprod(self, axis: i64) -> Tensor {
        attempt("cumprod", || {
            let products = self.running(axis, 1, |a, b| a * b)?;
            if !self.dtype().is_float() {
                return Ok(products);
            }
            // Factors are multiplied out of order, so those after a zero may overflow among
            // themselves. Only a factor that is itself infinite or NaN outweighs a zero.
            let places = Tensor::arange(self.size(axis)).along(self.axis(axis)?, self.rank())?;
            let first = |is: Tensor| {
                is.where_cond(places, i64::MAX).reduced(ReduceOp::Min, &[self.axis(axis)?])
            };
            let is_zero = places.ge(first(self.eq(0))?) & places.lt(first(!self.isfinite())?);
            products.masked_fill(is_zero & products.isnan(), 0.0).with_rule(&[self], move |g| {
                let factors = [self.alias()];
                let pulled = try_attempt("backward", || {
                    pull(&[(factors[0].running(axis, 1, absorbing_product)?, g)], &factors)
                });
                pulled.map_or(vec![Tensor::POISON], |pulled| or_zeros(pulled, &factors))
            })
        })
    }

    /// The product along `axis`.
    pub fn prod(self, axis: i64) -> Tensor {
        attempt("prod", || Ok(self.pad(axis, 1, 0, 1).cumprod(axis).select(axis, -1)))
    }

    fn running(self, axis: i64, identity: i64, combine: fn(Tensor, Tensor) -> Tensor) -> Outcome {
        let ((dtype, shape), at) = (self.layout()?, self.axis(axis)?);
        let mut totals = self.to_dtype(if dtype.is_float() { DType::F32 } else { DType::I64 });
        let mut covered = 1;
        while covered < shape[at].range().1 {
            let earlier = totals.pad(axis, covered, 0, identity).sliced(at, Expr::ZERO, shape[at]);
            totals = combine(earlier, totals);
            covered *= 2;
        }
        Ok(if dtype.is_float() { totals.to_dtype(dtype) } else { totals })
    }
}

/// A product, with all its derivatives, in which zero times infinity is zero.
fn absorbing_product(a: Tensor, b: Tensor) -> Tensor {
    let product = (a * b).masked_fill((a.eq(0) & b.isinf()) | (a.isinf() & b.eq(0)), 0.0);
    let rule = move |g| vec![absorbing_product(g, b), absorbing_product(g, a)];
    product.with_rule(&[a, b], rule).unwrap_or(Tensor::POISON)
}
