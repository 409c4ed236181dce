//! Attention's softmax over one query's part of a block of scores, and its gradient.

use super::math::softmax_exp;
use super::vector::{Vector, vectorised};

/// The largest of a query's scores so far, and the sum of their exponentials relative to it.
#[derive(Clone, Copy)]
pub(super) struct RunningSoftmax {
    pub peak: f32,
    pub total: f32,
}

impl RunningSoftmax {
    pub const EMPTY: RunningSoftmax = RunningSoftmax { peak: f32::NEG_INFINITY, total: 0.0 };
}

vectorised! {
    /// Turns one query's products with a block of keys into weights, and rescales `out`, the
    /// weighted sum of the earlier blocks' values, to match them.
    pub(super) unsafe fn absorb(softmax: &mut RunningSoftmax, scores: &mut [f32], visible: usize, kept: &[bool], scale: f32, out: &mut [f32]) {
        scale_or_hide(scores, kept, scale);
        scores[visible..].fill(f32::NEG_INFINITY);
        // SAFETY: the processor has the vector's instructions. A NaN that this misses is in the total.
        let peak = unsafe { largest::<V>(scores, softmax.peak) };
        let shift = if peak == f32::NEG_INFINITY { 0.0 } else { peak };
        for score in &mut *scores {
            *score = softmax_exp::<FMA>(*score - shift);
        }
        // SAFETY: as above.
        let mut total = unsafe { sum::<V>(scores) };
        if softmax.total != 0.0 {
            let decay = softmax_exp::<FMA>(softmax.peak - shift);
            for x in out {
                *x *= decay;
            }
            total += softmax.total * decay;
        }
        *softmax = RunningSoftmax { peak, total };
    }
}

vectorised! {
    /// Turns one query's products with a block of keys into weights, and the gradients of those
    /// weights, whose weighted mean is `mean`, into the gradients of the products.
    pub(super) unsafe fn differentiate(weights: &mut [f32], slopes: &mut [f32], visible: usize, kept: &[bool], scale: f32, lse: f32, mean: f32) {
        // Whole vectors are quicker than a ragged end, and the excess is cleared below.
        let padded = visible.next_multiple_of(32).min(weights.len());
        for (weight, slope) in weights[..padded].iter_mut().zip(&mut slopes[..padded]) {
            *weight = softmax_exp::<FMA>(*weight * scale - lse);
            *slope = *weight * (*slope - mean) * scale;
        }
        weights[visible..].fill(0.0);
        slopes[visible..].fill(0.0);
        for ((weight, slope), &is_kept) in weights.iter_mut().zip(slopes).zip(kept) {
            let bits = u32::from(is_kept).wrapping_neg();
            [*weight, *slope] = [*weight, *slope].map(|x| f32::from_bits(x.to_bits() & bits));
        }
    }
}

#[inline(always)]
unsafe fn largest<V: Vector>(values: &[f32], least: f32) -> f32 {
    let vectors = values.chunks_exact(V::LANES);
    let rest = vectors.remainder().iter().fold(least, |most, &value| most.max(value));
    // SAFETY: each chunk is a vector.
    unsafe {
        let mut most = V::splat(rest);
        for vector in vectors {
            most = most.max(V::load(vector.as_ptr()));
        }
        most.largest()
    }
}

#[inline(always)]
unsafe fn sum<V: Vector>(values: &[f32]) -> f32 {
    let pairs = values.chunks_exact(2 * V::LANES);
    let rest: f32 = pairs.remainder().iter().sum();
    // SAFETY: each chunk is two vectors.
    unsafe {
        let mut total = V::splat(0.0);
        for pair in pairs {
            total = total.add(V::load(pair.as_ptr()).add(V::load(pair.as_ptr().add(V::LANES))));
        }
        total.sum() + rest
    }
}

/// One loop does both, since one that only replaced would use masked stores, which can be slow.
#[inline(always)]
fn scale_or_hide(scores: &mut [f32], kept: &[bool], scale: f32) {
    if kept.is_empty() {
        return scores.iter_mut().for_each(|score| *score *= scale);
    }
    for (score, &is_kept) in scores.iter_mut().zip(kept) {
        let scaled = *score * scale;
        *score = if is_kept { scaled } else { f32::NEG_INFINITY };
    }
}
