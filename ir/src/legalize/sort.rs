//! Sorting, as fixed networks of comparisons.

use crate::record::Outcome;
use crate::{Expr, ReduceOp, Tensor};

/// Up to this length, each element is simply compared with every other.
const MOST_RANKED: i64 = 256;
/// Up to this many largest elements are found one after another.
const MOST_PEELED: i64 = 4;

/// The first `count` positions of each row of `keys`, in order.
pub(super) fn decomposed(keys: Tensor, descending: bool, count: Expr) -> Outcome {
    let is_long = keys.size(1).bound() > MOST_RANKED as usize;
    match count.as_const() {
        Some(count @ 1..=MOST_PEELED) if descending && is_long => Ok(keys.peeled(count)),
        _ => Ok(keys.order(descending)?.sliced(1, Expr::ZERO, count)),
    }
}

impl Tensor {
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

    fn peeled(self, count: i64) -> Tensor {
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
