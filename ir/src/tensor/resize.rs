//! Bringing the last two axes to a given size, one axis at a time.

use super::check_sizes;
use crate::record::{Outcome, attempt, mistake, require};
use crate::{DType, Dim, Expr, Shape, Tensor};

impl Tensor {
    /// Resizes the last two axes to `size`, one number or a pair, by repeating or dropping elements.
    pub fn upsample_nearest2d(self, size: impl Into<Shape>) -> Tensor {
        attempt("upsample_nearest2d", || {
            self.resized(size.into(), |x, axis, from, to| {
                let factor = to.expr().exact_div(from.expr());
                if let Some(factor) = factor.filter(|&factor| repeats_evenly(from, factor)) {
                    return Ok(x.repeat_interleave(factor, axis as i64));
                }
                // Rounded in f32 as PyTorch does, on whose choices published weights were trained.
                let places = Tensor::arange(to) * (Tensor::full((), from) / to);
                x.taken(axis, places.to_dtype(DType::I64).minimum(from - 1))
            })
        })
    }

    /// Resizes the last two axes to `size` by linear interpolation. With `align_corners` the
    /// centres of the corner elements stay in place, and otherwise their outer edges do.
    pub fn upsample_bilinear2d(self, size: impl Into<Shape>, align_corners: bool) -> Tensor {
        self.in_f32("upsample_bilinear2d", |x| {
            x.resized(size.into(), |x, axis, from, to| {
                // Where each result lies in the input, as an exact fraction.
                let (above, below) = if align_corners {
                    (Tensor::arange(to) * (from - 1), (to - 1).expr().greatest(Expr::ONE).into())
                } else {
                    (((Tensor::arange(to) * 2 + 1) * from - to).clamp_min(0), to * 2)
                };
                let before = above.trunc_divide(below);
                let share = (above.fmod(below) / below).along(axis, x.rank())?;
                let after = (before + 1).minimum(from - 1);
                Ok(x.taken(axis, before)? * (1.0 - share) + x.taken(axis, after)? * share)
            })
        })
    }

    /// Averages the last two axes down to `size`, one number or a pair.
    pub fn adaptive_avg_pool2d(self, size: impl Into<Shape>) -> Tensor {
        self.in_f32("adaptive_avg_pool2d", |x| {
            x.resized(size.into(), |x, axis, from, to| {
                let at = axis as i64;
                if let Some(factor) = from.expr().exact_div(to.expr()) {
                    return Ok(x.unflatten(at, (to, factor)).mean(at + 1));
                }
                let (bins, places) = (Tensor::arange(to).unsqueeze(1) * from, Tensor::arange(from));
                let overlaps = ((places + 1) * to).gt(bins) & (places * to).lt(bins + from);
                let sums = overlaps.where_cond(x.movedim(at, -1).unsqueeze(-2), 0.0).sum(-1);
                Ok((sums / overlaps.to_dtype(DType::F32).sum(1)).movedim(-1, at))
            })
        })
    }

    fn resized(self, size: Shape, resize: impl Fn(Tensor, usize, Dim, Dim) -> Outcome) -> Outcome {
        let wanted = match size.0[..] {
            [both] => [both; 2],
            [height, width] => [height, width],
            _ => return Err(mistake(format!("the size {:?} is not one number or a pair", size.0))),
        };
        let shape = self.sizes()?;
        check_sizes(&wanted)?;
        (self.axis(-2)?..).zip(wanted).try_fold(self, |x, (axis, to)| {
            require(shape[axis] - 1, || format!("axis {axis} of {shape:?} is empty"))?;
            if shape[axis] == to { Ok(x) } else { resize(x, axis, shape[axis].into(), to.into()) }
        })
    }
}

/// Whether multiplying by the f32 nearest to `1 / factor` picks each element `factor` times. For
/// some factors, of which 41 is the first, it does not.
fn repeats_evenly(length: Dim, factor: Expr) -> bool {
    const LONGEST_TRIED: i64 = 1 << 16;
    let length = length.bound() as i64;
    let Some(factor) = factor.as_const() else { return length == 1 };
    let source = |place: i64| (place as f32 * (1.0 / factor as f32)) as i64;
    let is_right = |n: i64| source(n * factor) == n && source(n * factor + factor - 1) == n;
    factor.count_ones() <= 1 || (length <= LONGEST_TRIED && (0..length).all(is_right))
}
