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
                let index = places.to_dtype(DType::I64).minimum(from - 1);
                // The rounding moves a place by less than one result.
                let is_precise = to.bound() < 1 << 22;
                let count = ratio(to.expr(), from.expr()).filter(|_| is_precise);
                let first = (Tensor::arange(from) * to).trunc_divide(from) - 1;
                x.resampled(axis, vec![(index, None)], count.map(|count| (first, count + 3)))
            })
        })
    }

    /// Resizes the last two axes to `size` by linear interpolation. With `align_corners` the
    /// centres of the corner elements stay in place, and otherwise their outer edges do.
    pub fn upsample_bilinear2d(self, size: impl Into<Shape>, align_corners: bool) -> Tensor {
        self.in_f32("upsample_bilinear2d", |x| {
            x.resized(size.into(), |x, axis, from, to| {
                let factor = to.expr().exact_div(from.expr()).and_then(Expr::as_const);
                if let Some(factor) = factor.filter(|&factor| factor > 0 && !align_corners) {
                    return x.stretched(axis, factor);
                }
                // Result `i` lies at `(i * step + offset) / below` in the input.
                let (step, offset, below) = if align_corners {
                    (from - 1, 0.into(), (to - 1).expr().greatest(Expr::ONE).into())
                } else {
                    (from * 2, from - to, to * 2)
                };
                let above = (Tensor::arange(to) * step + offset).clamp_min(0);
                let (before, share) = (above.trunc_divide(below), above.fmod(below) / below);
                let after = (before + 1).minimum(from - 1);
                let readers = ratio(below.expr() * 2, step.expr()).map(|count| {
                    let reach = (Tensor::arange(from) - 1) * below - offset;
                    ((reach + (step - 1)).trunc_divide(step), count)
                });
                x.resampled(axis, vec![(before, Some(1.0 - share)), (after, Some(share))], readers)
            })
        })
    }

    /// Linear interpolation by a whole factor, from views, which any order of the axes suits.
    fn stretched(self, axis: usize, factor: i64) -> Outcome {
        let (at, length) = (axis as i64, self.size(axis as i64));
        let earlier = Tensor::cat([self.narrow(at, 0, 1), self.narrow(at, 0, length - 1)], at);
        let later =
            Tensor::cat([self.narrow(at, 1, length - 1), self.narrow(at, length - 1, 1)], at);
        let [earlier, own, later] = [earlier, self, later].map(|x| x.unsqueeze(at + 1));
        let shift = ((Tensor::arange(factor) + 0.5) / factor - 0.5).along(axis + 1, own.rank())?;
        let other = shift.lt(0).where_cond(earlier, later);
        Ok((own * (1.0 - shift.abs()) + other * shift.abs()).flatten(at, at + 1))
    }

    /// The weighted sum of the slices along `axis` that each of `terms` picks. `readers` has, for each
    /// slice, the first of a number of results outside which nothing picks it. The gradient then
    /// gathers those, which is much faster than scattering.
    fn resampled(
        self,
        axis: usize,
        terms: Vec<(Tensor, Option<Tensor>)>,
        readers: Option<(Tensor, i64)>,
    ) -> Outcome {
        let (rank, from) = (self.rank(), self.size(axis as i64));
        let term = |&(index, weight): &(Tensor, Option<Tensor>)| {
            let picked = self.taken(axis, index)?;
            weight.map_or(Ok(picked), |weight| Ok(picked * weight.along(axis, rank)?))
        };
        let result =
            terms[1..].iter().try_fold(term(&terms[0])?, |sum, own| Ok(sum + term(own)?))?;
        let Some((first, count)) = readers else { return Ok(result) };
        let places = first.clamp_min(0).unsqueeze(1) + Tensor::arange(count);
        let (exists, flat) = (places.lt(result.size(axis as i64)), places.reshape(-1));
        let at_places = |table: Tensor| Ok(table.taken(0, flat)?.reshape((from, count)));
        let mut weights = Tensor::zeros((from, count));
        for (index, weight) in terms {
            let is_picked = exists & at_places(index)?.eq(Tensor::arange(from).unsqueeze(1));
            weights += is_picked.where_cond(weight.map_or(Ok(Tensor::ones(())), at_places)?, 0.0);
        }
        let weights =
            weights.reshaped(&[weights.sizes()?, vec![Expr::ONE; rank - axis - 1]].concat());
        result.with_rule(&[self], move |gradient| {
            let read = attempt("backward", || gradient.taken(axis, flat));
            let terms = read.unflatten(axis as i64, (from, count)) * weights;
            vec![
                terms.masked_fill(weights.eq(0), 0).sum(axis as i64 + 1).to_dtype(gradient.dtype()),
            ]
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

/// `above / below`, rounded up, if that is a known, positive number.
fn ratio(above: Expr, below: Expr) -> Option<i64> {
    let ratio = match below.as_const() {
        Some(..=0) => return None,
        Some(below) => above.div_ceil(below),
        None => above.exact_div(below)?,
    };
    ratio.as_const().filter(|&ratio| ratio > 0)
}
