//! Attention, a block of scores at a time, so that the whole matrix of them never exists.

use std::ops::Range;

use super::gemm::multiply;
use super::matrix::{Stored, View, sized, with_scratch};
use super::vector::vectorised;
use super::{Call, Matrices, Operand, ceil_div, exp, fold, maximum, piece, span};

/// The sides of a block of scores.
const QUERIES: i64 = 64;
const KEYS: i64 = 256;

/// A `[batch, head, position, width]` tensor whose last stride is 1.
#[derive(Clone, Copy)]
pub struct Heads {
    pub operand: Operand,
    pub offset: i64,
    pub strides: [i64; 3],
}

/// What else decides which keys a query sees.
pub enum Limit<'a> {
    None,
    /// A column of bools for each batch: whether to keep each key.
    Mask(Matrices<'a>),
    /// An i64 that is added to each causal query's position.
    Start(Matrices<'a>),
}

/// Which keys the queries of one batch see.
struct Sight {
    /// Query `i` sees no key after `i + reach`.
    reach: i64,
    keys: i64,
    /// The first of the mask's bools, and the distance between them.
    mask: Option<(*const u8, i64)>,
}

pub struct Attention<'a> {
    pub batch: i64,
    pub heads: i64,
    pub kv_heads: i64,
    pub queries: i64,
    pub keys: i64,
    pub width: i64,
    pub causal: bool,
    pub scale: f32,
    pub q: Heads,
    pub k: Heads,
    pub v: Heads,
    pub out: Heads,
    /// The binding of the scores' log-sum-exp.
    pub lse: usize,
    pub limit: Limit<'a>,
}

pub struct AttentionGradients {
    pub d_out: Heads,
    pub dq: Heads,
    pub dk: Heads,
    pub dv: Heads,
}

impl Heads {
    fn of(self, call: &Call, batch: i64, head: i64) -> Stored {
        let [per_batch, per_head, per_position] = self.strides;
        self.operand.matrix(
            call,
            self.offset + batch * per_batch + head * per_head,
            [per_position, 1],
        )
    }
}

impl Sight {
    /// The blocks of keys that any of these queries sees.
    fn key_blocks(&self, queries: &Range<i64>) -> impl Iterator<Item = Range<i64>> {
        let seen = queries.end.saturating_add(self.reach).clamp(0, self.keys);
        (0..ceil_div(seen, KEYS)).map(move |block| piece(block, KEYS, seen))
    }

    /// How many of these keys, from the first, are within the query's reach.
    fn visible(&self, query: i64, keys: &Range<i64>) -> usize {
        span(&(keys.start..(query + 1).saturating_add(self.reach).clamp(keys.start, keys.end)))
    }

    /// Whether the mask keeps each of these keys. Empty if there is no mask.
    ///
    /// # Safety
    /// The keys must be the attention's.
    unsafe fn kept<'k>(
        &self,
        keys: &Range<i64>,
        room: &'k mut [bool; KEYS as usize],
    ) -> &'k [bool] {
        let Some((first, stride)) = self.mask else { return &[] };
        for (kept, key) in room.iter_mut().zip(keys.clone()) {
            // SAFETY: the mask has an element for each key.
            *kept = unsafe { *first.offset((key * stride) as isize) } != 0;
        }
        &room[..span(keys)]
    }
}

impl Attention<'_> {
    /// # Safety
    /// See the [module](super).
    unsafe fn sight(&self, call: &Call, batch: i64) -> Sight {
        let plain =
            Sight { reach: if self.causal { 0 } else { i64::MAX }, keys: self.keys, mask: None };
        match &self.limit {
            Limit::None => plain,
            Limit::Mask(mask) => {
                Sight { mask: Some((mask.first(call, batch), mask.strides[0])), ..plain }
            }
            // SAFETY: the operand is one i64.
            Limit::Start(start) => Sight { reach: unsafe { *start.first(call, 0) }, ..plain },
        }
    }

    fn lse(&self, call: &Call, batch: i64, head: i64, query: i64) -> *mut f32 {
        call.buffer::<f32>(self.lse)
            .wrapping_offset(((batch * self.heads + head) * self.queries + query) as isize)
    }

    fn work(&self) -> i64 {
        (self.batch * self.heads * self.queries).saturating_mul(self.keys * self.width)
    }
}

/// # Safety
/// See the [module](super).
pub unsafe fn attention(call: &Call, a: &Attention) {
    let (blocks, width) = (ceil_div(a.queries, QUERIES), a.width as usize);
    call.for_each(a.batch * a.heads * blocks, a.work(), &|task| {
        let (batch, head) = (task / blocks / a.heads, task / blocks % a.heads);
        let (queries, kv_head) =
            (piece(task % blocks, QUERIES, a.queries), head / (a.heads / a.kv_heads));
        // SAFETY: every block is within its tensor, and no other task has these queries.
        with_scratch(|[out, scores, q, k, v, ..]| unsafe {
            let q = a.q.of(call, batch, head).block(queries.clone(), 0..a.width, q);
            let out = sized(out, span(&queries) * width);
            out.fill(0.0);
            let (sight, mut mask) = (a.sight(call, batch), [false; KEYS as usize]);
            let mut softmaxes = [RunningSoftmax::EMPTY; QUERIES as usize];
            for keys in sight.key_blocks(&queries) {
                let k = a.k.of(call, batch, kv_head).block(keys.clone(), 0..a.width, k);
                let v = a.v.of(call, batch, kv_head).block(keys.clone(), 0..a.width, v);
                let (shape, kept) = ([span(&queries), span(&keys)], sight.kept(&keys, &mut mask));
                let scores = sized(scores, shape[0] * shape[1]);
                multiply(call.isa, q, k.transposed(), scores, false);
                for (row, scores) in scores.chunks_mut(shape[1]).enumerate() {
                    let visible = sight.visible(queries.start + row as i64, &keys);
                    absorb(
                        call.isa,
                        &mut softmaxes[row],
                        scores,
                        visible,
                        kept,
                        a.scale,
                        &mut out[row * width..][..width],
                    );
                }
                multiply(call.isa, View::dense(scores, shape), v, out, true);
            }
            for (row, query) in queries.clone().enumerate() {
                let RunningSoftmax { peak, total } = softmaxes[row];
                let (share, lse) =
                    if total == 0.0 { (0.0, 0.0) } else { (total.recip(), peak + total.ln()) };
                out[row * width..][..width].iter_mut().for_each(|x| *x *= share);
                *a.lse(call, batch, head, query) = lse;
            }
            a.out.of(call, batch, head).store(queries.start, width, out);
        });
    });
}

/// # Safety
/// See the [module](super).
pub unsafe fn attention_backward(call: &Call, a: &Attention, gradients: &AttentionGradients) {
    let (group, width) = (a.heads / a.kv_heads, a.width as usize);
    call.for_each(a.batch * a.kv_heads, a.work().saturating_mul(2), &|task| {
        let (batch, kv_head) = (task / a.kv_heads, task % a.kv_heads);
        // SAFETY: every block is within its tensor, and no other task has this group of heads.
        with_scratch(|[dq, dk, dv, weights, slopes, products, q, k, v, d_out]| unsafe {
            let [dk, dv] = [dk, dv].map(|sums| sized(sums, a.keys as usize * width));
            dk.fill(0.0);
            dv.fill(0.0);
            let (sight, mut mask) = (a.sight(call, batch), [false; KEYS as usize]);
            let blocks = ceil_div(a.queries, QUERIES);
            for index in 0..group * blocks {
                let (head, queries) =
                    (kv_head * group + index / blocks, piece(index % blocks, QUERIES, a.queries));
                let mut rows = [(0.0, 0.0); QUERIES as usize];
                for (row, query) in rows.iter_mut().zip(queries.clone()) {
                    let products = sized(products, width);
                    a.out.of(call, batch, head).zip_row(query, 0, products, |p, x| *p = x);
                    gradients
                        .d_out
                        .of(call, batch, head)
                        .zip_row(query, 0, products, |p, x| *p *= x);
                    *row = (*a.lse(call, batch, head, query), fold(products, 0.0, |a, b| a + b));
                }
                let q = a.q.of(call, batch, head).block(queries.clone(), 0..a.width, q);
                let d_out =
                    gradients.d_out.of(call, batch, head).block(queries.clone(), 0..a.width, d_out);
                let dq = sized(dq, span(&queries) * width);
                dq.fill(0.0);
                for keys in sight.key_blocks(&queries) {
                    let k = a.k.of(call, batch, kv_head).block(keys.clone(), 0..a.width, k);
                    let v = a.v.of(call, batch, kv_head).block(keys.clone(), 0..a.width, v);
                    let (shape, kept) =
                        ([span(&queries), span(&keys)], sight.kept(&keys, &mut mask));
                    let [weights, slopes] =
                        [&mut *weights, &mut *slopes].map(|s| sized(s, shape[0] * shape[1]));
                    multiply(call.isa, q, k.transposed(), weights, false);
                    multiply(call.isa, d_out, v.transposed(), slopes, false);
                    let pairs = weights.chunks_mut(shape[1]).zip(slopes.chunks_mut(shape[1]));
                    for (((weights, slopes), query), (lse, mean)) in
                        pairs.zip(queries.clone()).zip(rows)
                    {
                        differentiate(
                            call.isa,
                            weights,
                            slopes,
                            sight.visible(query, &keys),
                            kept,
                            a.scale,
                            lse,
                            mean,
                        );
                    }
                    let (weights, slopes) =
                        (View::dense(weights, shape), View::dense(slopes, shape));
                    let first = keys.start as usize * width;
                    multiply(call.isa, weights.transposed(), d_out, &mut dv[first..], true);
                    multiply(call.isa, slopes.transposed(), q, &mut dk[first..], true);
                    multiply(call.isa, slopes, k, dq, true);
                }
                gradients.dq.of(call, batch, head).store(queries.start, width, dq);
            }
            gradients.dk.of(call, batch, kv_head).store(0, width, dk);
            gradients.dv.of(call, batch, kv_head).store(0, width, dv);
        });
    });
}

/// The largest of a query's scores so far, and the sum of their exponentials relative to it.
#[derive(Clone, Copy)]
struct RunningSoftmax {
    peak: f32,
    total: f32,
}

impl RunningSoftmax {
    const EMPTY: RunningSoftmax = RunningSoftmax { peak: f32::NEG_INFINITY, total: 0.0 };
}

vectorised! {
    /// Turns one query's products with a block of keys into weights, and rescales `out`, the
    /// weighted sum of the earlier blocks' values, to match them.
    unsafe fn absorb(softmax: &mut RunningSoftmax, scores: &mut [f32], visible: usize, kept: &[bool], scale: f32, out: &mut [f32]) {
        for score in &mut scores[..visible] {
            *score *= scale;
        }
        scores[visible..].fill(f32::NEG_INFINITY);
        replace_hidden(scores, kept, f32::NEG_INFINITY);
        let peak = maximum(softmax.peak, fold(scores, f32::NEG_INFINITY, maximum));
        let shift = if peak == f32::NEG_INFINITY { 0.0 } else { peak };
        for score in &mut *scores {
            *score = exp::<FMA>(*score - shift);
        }
        let decay = exp::<FMA>(softmax.peak - shift);
        for x in out {
            *x *= decay;
        }
        let total = softmax.total * decay + fold(scores, 0.0, |a, b| a + b);
        *softmax = RunningSoftmax { peak, total };
    }
}

vectorised! {
    /// Turns one query's products with a block of keys into weights, and the gradients of those
    /// weights, whose weighted mean is `mean`, into the gradients of the products.
    unsafe fn differentiate(weights: &mut [f32], slopes: &mut [f32], visible: usize, kept: &[bool], scale: f32, lse: f32, mean: f32) {
        // Whole vectors are quicker than a ragged end, and the excess is cleared below.
        let padded = visible.next_multiple_of(32).min(weights.len());
        for (weight, slope) in weights[..padded].iter_mut().zip(&mut slopes[..padded]) {
            *weight = exp::<FMA>(*weight * scale - lse);
            *slope = *weight * (*slope - mean) * scale;
        }
        weights[visible..].fill(0.0);
        slopes[visible..].fill(0.0);
        replace_hidden(weights, kept, 0.0);
        replace_hidden(slopes, kept, 0.0);
    }
}

#[inline(always)]
fn replace_hidden(values: &mut [f32], kept: &[bool], replacement: f32) {
    for (value, &is_kept) in values.iter_mut().zip(kept) {
        *value = if is_kept { *value } else { replacement };
    }
}
