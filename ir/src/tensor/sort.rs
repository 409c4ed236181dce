//! Sorting, selection and searching.

use super::agree_outside;
use crate::graph::{Op, Sparse};
use crate::record::{Outcome, attempt, emit_results, mistake, require, try_attempt};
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

    /// For each of `values`, the i64 position at which it would go into this tensor's last axis,
    /// which ascends: before equal elements, or with `right` after them. If this tensor has more
    /// than one axis, `values` has the same others.
    pub fn searchsorted(self, values: Tensor, right: bool) -> Tensor {
        attempt("searchsorted", || {
            let (own, shape, last) = (self.sizes()?, values.sizes()?, self.axis(-1)?);
            if last > 0 && !agree_outside(&own, &shape, last) {
                return Err(mistake(format!(
                    "the sequence {own:?} and the values {shape:?} differ outside the last axis"
                )));
            }
            let dtype = match [self, values].map(Tensor::key_type) {
                [own, other] if own == other => own,
                types if types.contains(&DType::F32) => DType::F32,
                _ => DType::I64,
            };
            let (rows, count) = (Expr::product(&own[..last]), Expr::product(&shape[last..]));
            let keys = [(self, own[last]), (values, count)]
                .map(|(x, length)| x.detach().to_dtype(dtype).reshaped(&[rows, length]));
            Ok(Tensor::sparse(Sparse::Search { right }, &keys, DType::I64, count)?.reshaped(&shape))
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
            let keys = self.detach().to_dtype(self.key_type()).movedim(axis, -1);
            let mut shape = keys.sizes()?;
            let last = shape.len() - 1;
            let (rows, length) = (Expr::product(&shape[..last]), shape[last]);
            shape[last] = count(length)?;
            let (op, keys) =
                (Sparse::Sort { descending, bits: None }, keys.reshaped(&[rows, length]));
            let chosen = Tensor::sparse(op, &[keys], DType::I64, shape[last])?;
            let positions = chosen.reshaped(&shape).movedim(-1, axis);
            Ok((self.picked(axis, positions)?, positions))
        });
        pair.unwrap_or((Tensor::POISON, Tensor::POISON))
    }

    fn key_type(self) -> DType {
        match self.dtype() {
            dtype if dtype.is_float() => DType::F32,
            DType::I64 => DType::I64,
            _ => DType::I32,
        }
    }

    /// The result of `op`, which has `count` columns.
    pub(crate) fn sparse(op: Sparse, operands: &[Tensor], dtype: DType, count: Expr) -> Outcome {
        /// Kernels hold positions in 32 bits, and step a tile past the last.
        const LONGEST: i64 = (1 << 31) - (1 << 20);
        let shape = operands[0].sizes()?;
        require(Expr::from(LONGEST) - shape[1], || {
            format!(
                "an axis of {} is longer than the {LONGEST} elements that it can take",
                shape[1]
            )
        })?;
        let (op, layout) = (Op::Sparse { op, scratch: Expr::ZERO }, (dtype, vec![shape[0], count]));
        Ok(emit_results(op, operands, &[layout])?.1[0])
    }
}
