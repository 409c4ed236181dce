//! Reductions. Floats accumulate in f32 and integers in i64.

use crate::graph::Op;
use crate::record::{Outcome, attempt, emit, require, try_attempt};
use crate::{Axes, DType, Dim, Expr, ReduceOp, Tensor};

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident $keepdim:ident $kept:ident)*) => {$(
        $(#[$doc])*
        pub fn $name(self, axes: impl Into<Axes>) -> Tensor {
            attempt(stringify!($name), || {
                let axes = self.axes(&axes.into())?;
                self.$kept(&axes)?.without(&axes)
            })
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), "), leaving the axes in place with size one.")]
        pub fn $keepdim(self, axes: impl Into<Axes>) -> Tensor {
            attempt(stringify!($keepdim), || self.$kept(&self.axes(&axes.into())?))
        }
    )*};
}

impl Tensor {
    reductions! {
        /// The sum over `axes`.
        sum sum_keepdim summed
        /// The mean over `axes`.
        mean mean_keepdim averaged
        /// The largest element over `axes`, which must not be empty. Ties share the gradient.
        amax amax_keepdim largest
        /// The smallest element over `axes`, which must not be empty. Ties share the gradient.
        amin amin_keepdim smallest
        /// `log(sum(exp(x)))` over `axes`, without overflow.
        logsumexp logsumexp_keepdim log_summed
        /// The Euclidean norm over `axes`. Its gradient at zero is zero.
        norm norm_keepdim length
        /// Whether some element over `axes` is not zero.
        any any_keepdim has_some
        /// Whether every element over `axes` is not zero.
        all all_keepdim has_all
    }

    /// The sum of every element.
    pub fn sum_all(self) -> Tensor {
        attempt("sum_all", || Ok(self.reshape(-1).sum(0)))
    }

    /// The mean of every element.
    pub fn mean_all(self) -> Tensor {
        attempt("mean_all", || Ok(self.reshape(-1).mean(0)))
    }

    /// The variance over `axes`, dividing by their element count less `correction`.
    pub fn var(self, axes: impl Into<Axes>, correction: i64) -> Tensor {
        self.in_f32("var", |x| {
            let axes = x.axes(&axes.into())?;
            let freedom = (x.extent(&axes)? - correction).expr().greatest(Expr::ZERO);
            (x.moments(&axes)?.1 / Dim::from(freedom)).without(&axes)
        })
    }

    /// The mean, and the sum of squared deviations from it, by the corrected two-pass algorithm. The
    /// second pass also measures the first's rounding error, so equal elements deviate by nothing.
    pub(super) fn moments(self, axes: &[usize]) -> Outcome<(Tensor, Tensor)> {
        let rough = self.averaged(axes)?;
        let deviations = self - rough;
        let total = deviations.summed(axes)?.detach();
        // Often zero, which would take a GPU's division down its slow path.
        let error =
            total * Tensor::full((), self.extent(axes)?).to_dtype(total.dtype()).reciprocal();
        let excess = (total * error).minimum(f64::from(f32::MAX));
        let squares = deviations.square().summed(axes)? - excess;
        Ok((rough + error, squares.masked_fill(squares.lt(0), 0.0)))
    }

    /// The square root of [`var`](Self::var). Its gradient at zero is zero.
    pub fn std(self, axes: impl Into<Axes>, correction: i64) -> Tensor {
        self.in_f32("std", |x| Ok(x.var(axes, correction).root_flat_at_zero()))
    }

    /// The i64 position of the first largest element along `axis`. NaN counts as largest.
    pub fn argmax(self, axis: i64) -> Tensor {
        attempt("argmax", || self.position_of(self.amax_keepdim(axis), axis))
    }

    /// The i64 position of the first smallest element along `axis`. NaN counts as smallest.
    pub fn argmin(self, axis: i64) -> Tensor {
        attempt("argmin", || self.position_of(self.amin_keepdim(axis), axis))
    }

    /// The first largest element along `axis`, which gets the whole gradient, and its position.
    pub fn max(self, axis: i64) -> (Tensor, Tensor) {
        self.first_of("max", axis, Tensor::amax_keepdim)
    }

    /// The first smallest element along `axis`, which gets the whole gradient, and its position.
    pub fn min(self, axis: i64) -> (Tensor, Tensor) {
        self.first_of("min", axis, Tensor::amin_keepdim)
    }

    fn first_of(
        self,
        name: &'static str,
        axis: i64,
        find: fn(Tensor, i64) -> Tensor,
    ) -> (Tensor, Tensor) {
        let pair = try_attempt(name, || {
            let (shape, at, extreme) = (self.sizes()?, self.axis(axis)?, find(self, axis));
            let position = self.position_of(extreme, axis)?;
            let positions = Tensor::arange(shape[at]).along(at, shape.len())?;
            let is_chosen = positions.eq(position.unsqueeze(at as i64));
            let value = extreme.with_rule(&[self], move |g| vec![is_chosen.where_cond(g, 0.0)])?;
            Ok((value.squeeze(axis), position))
        });
        pair.unwrap_or((Tensor::POISON, Tensor::POISON))
    }

    fn length(self, axes: &[usize]) -> Outcome {
        Ok(self.in_f32("norm", |x| Ok(x.square().summed(axes)?.root_flat_at_zero())))
    }

    fn root_flat_at_zero(self) -> Tensor {
        let is_zero = self.eq(0);
        self.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
    }

    fn has_some(self, axes: &[usize]) -> Outcome {
        Ok(self.to_dtype(DType::Bool).summed(axes)?.gt(0))
    }

    fn has_all(self, axes: &[usize]) -> Outcome {
        Ok((!self.to_dtype(DType::Bool)).summed(axes)?.eq(0))
    }

    fn position_of(self, extreme: Tensor, axis: i64) -> Outcome {
        let (shape, at) = (self.sizes()?, self.axis(axis)?);
        let positions = Tensor::arange(shape[at]).along(at, shape.len())?;
        Ok((self.eq(extreme) | self.ne(self)).where_cond(positions, i64::MAX).amin(axis))
    }

    fn extent(self, axes: &[usize]) -> Outcome<Dim> {
        let shape = self.sizes()?;
        Ok(axes.iter().fold(Dim::from(1), |count, &axis| count * shape[axis]))
    }

    fn without(self, axes: &[usize]) -> Outcome {
        let kept = self.sizes()?.into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        Ok(self.reshaped(&kept.map(|(_, size)| size).collect::<Vec<_>>()))
    }

    pub(crate) fn summed(self, axes: &[usize]) -> Outcome {
        let (dtype, sum) = (self.layout()?.0, self.reduced(ReduceOp::Sum, axes)?);
        Ok(if dtype.is_float() { sum.to_dtype(dtype) } else { sum })
    }

    fn averaged(self, axes: &[usize]) -> Outcome {
        Ok(self.in_f32("mean", |x| Ok(x.summed(axes)? / x.extent(axes)?)))
    }

    fn largest(self, axes: &[usize]) -> Outcome {
        self.extreme(ReduceOp::Max, axes)
    }

    fn smallest(self, axes: &[usize]) -> Outcome {
        self.extreme(ReduceOp::Min, axes)
    }

    fn extreme(self, op: ReduceOp, axes: &[usize]) -> Outcome {
        let (dtype, shape) = self.layout()?;
        for &axis in axes {
            require(shape[axis] - 1, || {
                format!("axis {axis} of {shape:?} is empty, so there is no answer")
            })?;
        }
        Ok(self.reduced(op, axes)?.to_dtype(dtype))
    }

    fn log_summed(self, axes: &[usize]) -> Outcome {
        Ok(self.in_f32("logsumexp", |x| {
            let peak = x.reduced(ReduceOp::Max, axes)?.detach();
            let shift = peak.masked_fill(peak.abs().eq(f64::INFINITY), 0.0);
            let result = (x - shift).exp().summed(axes)?.log() + shift;
            result.with_rule(&[x], move |gradient| vec![gradient * (x - result).exp()])
        }))
    }

    /// The f32 or i64 reduction, with the axes kept.
    pub(crate) fn reduced(self, op: ReduceOp, axes: &[usize]) -> Outcome {
        let (dtype, shape) = self.layout()?;
        let dtype = if dtype.is_float() { DType::F32 } else { DType::I64 };
        let wide = self.to_dtype(dtype);
        let is_reduced = |axis: &usize| axes.contains(axis) && shape[*axis] != Expr::ONE;
        let axes: Vec<usize> = (0..shape.len()).filter(is_reduced).collect();
        let mut result = shape;
        axes.iter().for_each(|&axis| result[axis] = Expr::ONE);
        Ok(if axes.is_empty() {
            wide
        } else {
            emit(Op::Reduce { op, axes }, &[wide], dtype, &result)
        })
    }
}
