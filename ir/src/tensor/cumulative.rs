//! Running totals, in a number of passes that grows with the logarithm of the length.

use crate::record::{Outcome, attempt};
use crate::{DType, Expr, Tensor};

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
        attempt("cumprod", || self.running(axis, 1, |a, b| a * b))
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
