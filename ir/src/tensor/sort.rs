//! Sorting and selection.

use crate::graph::Op;
use crate::record::{Outcome, attempt, emit, require, try_attempt};
use crate::{DType, Dim, Expr, Tensor};

impl Tensor {
    /// The elements in order along `axis`, and their i64 positions. Equal ones keep their order,
    /// and NaN counts as largest.
    pub fn sort(self, axis: i64, descending: bool) -> (Tensor, Tensor) {
        self.arranged("sort", axis, descending, Ok)
    }

    /// The positions that [`sort`](Self::sort) gives.
    pub fn argsort(self, axis: i64, descending: bool) -> Tensor {
        attempt("argsort", || Ok(self.sort(axis, descending).1))
    }

    /// The `count` largest elements along `axis`, largest first, and their i64 positions.
    pub fn topk(self, count: usize, axis: i64) -> (Tensor, Tensor) {
        self.arranged("topk", axis, true, |length| {
            let (shape, wanted) = (self.sizes()?, Dim::from(count).expr());
            require(length - wanted, || {
                format!("axis {axis} of {shape:?} does not have {count} elements")
            })?;
            Ok(wanted)
        })
    }

    /// The first elements in order along `axis`, and their positions. `count` says how many, given
    /// the axis's length.
    fn arranged(
        self,
        name: &'static str,
        axis: i64,
        descending: bool,
        count: impl FnOnce(Expr) -> Outcome<Expr>,
    ) -> (Tensor, Tensor) {
        let pair = try_attempt(name, || {
            let wide = if self.dtype().is_float() { DType::F32 } else { DType::I64 };
            let keys = self.detach().to_dtype(wide).movedim(axis, -1);
            let mut shape = keys.sizes()?;
            let last = shape.len() - 1;
            let (rows, length) = (Expr::product(&shape[..last]), shape[last]);
            shape[last] = count(length)?;
            let keys = keys.reshaped(&[rows, length]);
            let chosen = emit(Op::Sort { descending }, &[keys], DType::I64, &[rows, shape[last]]);
            let positions = chosen.reshaped(&shape).movedim(-1, axis);
            Ok((self.picked(axis, positions)?, positions))
        });
        pair.unwrap_or((Tensor::POISON, Tensor::POISON))
    }
}
