//! Sorting, as fixed networks of comparisons.

use crate::record::{Outcome, attempt, require, try_attempt};
use crate::{DType, Dim, Expr, ReduceOp, Tensor};

/// Up to this length, each element is simply compared with every other.
const MOST_RANKED: i64 = 256;
/// Up to this many largest elements are found one after another.
const MOST_PEELED: usize = 4;

impl Tensor {
    /// The elements in order along `axis`, and their i64 positions. Equal ones keep their order,
    /// and NaN counts as largest.
    pub fn sort(self, axis: i64, descending: bool) -> (Tensor, Tensor) {
        self.arranged("sort", axis, |keys| keys.order(descending))
    }

    /// The positions that [`sort`](Self::sort) gives.
    pub fn argsort(self, axis: i64, descending: bool) -> Tensor {
        attempt("argsort", || Ok(self.sort(axis, descending).1))
    }

    /// The `count` largest elements along `axis`, largest first, and their i64 positions.
    pub fn topk(self, count: usize, axis: i64) -> (Tensor, Tensor) {
        self.arranged("topk", axis, |keys| {
            let (shape, wanted) = (self.sizes()?, Dim::from(count).expr());
            require(shape[self.axis(axis)?] - wanted, || {
                format!("axis {axis} of {shape:?} does not have {count} elements")
            })?;
            if (1..=MOST_PEELED).contains(&count) && keys.size(1).bound() > MOST_RANKED as usize {
                return Ok(keys.peeled(count));
            }
            Ok(keys.order(true)?.sliced(1, Expr::ZERO, wanted))
        })
    }

    /// The elements at the positions that `choose` finds in each of the `[lines, length]` along
    /// `axis`, and those positions.
    fn arranged(
        self,
        name: &'static str,
        axis: i64,
        choose: impl FnOnce(Tensor) -> Outcome,
    ) -> (Tensor, Tensor) {
        let pair = try_attempt(name, || {
            let wide = if self.dtype().is_float() { DType::F32 } else { DType::I64 };
            let keys = self.detach().to_dtype(wide).movedim(axis, -1);
            let mut shape = keys.sizes()?;
            let last = shape.len() - 1;
            let chosen = choose(keys.reshaped(&[Expr::product(&shape[..last]), shape[last]]))?;
            shape[last] = chosen.sizes()?[1];
            let positions = chosen.reshaped(&shape).movedim(-1, axis);
            Ok((self.picked(axis, positions)?, positions))
        });
        pair.unwrap_or((Tensor::POISON, Tensor::POISON))
    }

    fn order(self, descending: bool) -> Outcome {
        let length = self.size(1);
        let positions = Tensor::arange(length);
        if length.bound() > MOST_RANKED as usize {
            return self.bitonic_order(descending);
        }
        let (own, others) = (self.unsqueeze(2), self.unsqueeze(1));
        let is_ahead = precedes((others, positions), (own, positions.unsqueeze(1)), descending);
        let is_here = is_ahead.sum(2).unsqueeze(1).eq(positions.unsqueeze(1));
        Ok(is_here.where_cond(positions, 0).reduced(ReduceOp::Sum, &[2])?.squeeze(2))
    }

    fn bitonic_order(self, descending: bool) -> Outcome {
        let (dtype, shape) = self.layout()?;
        let size = (shape[1].range().1 as u64).next_power_of_two() as i64;
        // The padding ties with the last possible key, and loses by its positions.
        let last = match (descending, dtype.is_float()) {
            (true, _) => f64::NEG_INFINITY,
            (false, true) => f64::NAN,
            (false, false) => f64::INFINITY,
        };
        let whole = [shape[0], size.into()];
        let mut keys = self.pad(1, 0, Expr::from(size) - shape[1], last);
        let mut positions = Tensor::arange(size).broadcast(&whole);
        for run in (1..=size.ilog2()).map(|power| 1_i64 << power) {
            for gap in (0..run.ilog2()).rev().map(|power| 1_i64 << power) {
                let pairs = [shape[0], (size / (2 * gap)).into(), 2.into(), gap.into()];
                let mirrored = if 2 * gap == run { vec![2, 3] } else { vec![2] };
                let [own_keys, own] = [keys, positions].map(|x| x.reshaped(&pairs));
                let [other_keys, other] = [own_keys, own].map(|x| x.flip(mirrored.clone()));
                let is_second = Tensor::arange(2).unsqueeze(1).eq(1);
                let stays = precedes((own_keys, own), (other_keys, other), descending) ^ is_second;
                keys = stays.where_cond(own_keys, other_keys).reshaped(&whole);
                positions = stays.where_cond(own, other).reshaped(&whole);
            }
        }
        Ok(positions.sliced(1, Expr::ZERO, shape[1]))
    }

    fn peeled(self, count: usize) -> Tensor {
        let positions = Tensor::arange(self.size(1));
        let (mut is_left, mut found) = (positions.ge(0), Vec::new());
        for _ in 0..count {
            let lowest = Tensor::splat(f64::NEG_INFINITY, self.dtype(), &[]);
            let peak = is_left.where_cond(self, lowest).amax_keepdim(1);
            let is_peak = is_left & (self.eq(peak) | self.isnan());
            let first = is_peak.where_cond(positions, i64::MAX).amin_keepdim(1);
            is_left &= positions.ne(first);
            found.push(first);
        }
        Tensor::cat(found, 1)
    }
}

/// Where the first key, with its position, sorts before the second.
fn precedes(first: (Tensor, Tensor), second: (Tensor, Tensor), descending: bool) -> Tensor {
    let is_below = |a: Tensor, b: Tensor| {
        if a.dtype().is_float() { a.lt(b) | (b.isnan() & !a.isnan()) } else { a.lt(b) }
    };
    let (low, high) = if descending { (second.0, first.0) } else { (first.0, second.0) };
    is_below(low, high) | (!is_below(high, low) & first.1.lt(second.1))
}
