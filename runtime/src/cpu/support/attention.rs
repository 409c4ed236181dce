//! Attention, a block of scores at a time, so that the whole matrix of them never exists.

use std::ops::Range;

use super::gemm::{PANEL, Panels, ROWS, Strips, multiply, multiply_panels};
use super::matrix::{Stored, View, sized, with_scratch};
use super::prefetch::Wanted;
use super::softmax::{RunningSoftmax, absorb, differentiate};
use super::{Call, Matrices, Operand, ceil_div, fold, piece, span};

/// The sides of a block of scores.
const QUERIES: i64 = 64;
const KEYS: i64 = 256;

/// Going forward, keys and values are packed once for up to this many strips of queries. A short
/// strip keeps its scores in the first cache, and wastes little beside a causal diagonal.
const STRIP: i64 = 4 * ROWS as i64;
const MOST_STRIPS: i64 = 11;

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
    /// `dk` and `dv` have a head for each query head, which makes for more tasks.
    pub is_spread: bool,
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
                let (first, stride) = (mask.first::<u8>(call, batch), mask.strides[0]);
                // SAFETY: the mask has an element for each key.
                let is_kept = |&key: &i64| unsafe { *first.offset((key * stride) as isize) } != 0;
                // Padding at the end is not looked at, except to fill a panel.
                let panels = (0..self.keys).rfind(is_kept).map_or(0, |key| key / PANEL as i64 + 1);
                let keys = self.keys.min(panels * PANEL as i64);
                Sight { mask: Some((first, stride)), keys, ..plain }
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
    let (problems, strips) = (a.batch * a.heads, ceil_div(a.queries, STRIP));
    if problems <= 0 || strips <= 0 {
        return;
    }
    let for_threads = ceil_div(4 * call.threads_for(a.work()), problems);
    let height = ceil_div(strips, ceil_div(strips, MOST_STRIPS).max(for_threads)) * STRIP;
    let (blocks, width) = (ceil_div(a.queries, height), a.width as usize);
    call.for_each(problems * blocks, a.work(), &|task| {
        let (batch, head) = (task / blocks / a.heads, task / blocks % a.heads);
        let (queries, kv_head) =
            (piece(task % blocks, height, a.queries), head / (a.heads / a.kv_heads));
        // SAFETY: every block is within its tensor, and no other task has these queries.
        with_scratch(|[out, scores, q, k, v, packed_k, packed_v, packed_left, ..]| unsafe {
            let out = sized(out, span(&queries) * width);
            out.fill(0.0);
            let (sight, mut mask) = (a.sight(call, batch), [false; KEYS as usize]);
            let mut softmaxes = [RunningSoftmax::EMPTY; (MOST_STRIPS * STRIP) as usize];
            let mut product = |left: View,
                               right: View,
                               panels: Option<Panels>,
                               c: &mut [f32],
                               add| match panels {
                Some(panels) => {
                    let (left, panels) =
                        (Strips::of(left, packed_left), panels.narrowed(right.shape[1]));
                    multiply_panels(call.isa, left, panels, c, add, &mut Wanted::default());
                }
                None => multiply(call.isa, left, right, c, add),
            };
            for keys in sight.key_blocks(&queries) {
                let k = a.k.of(call, batch, kv_head).block(keys.clone(), 0..a.width, k);
                let v = a.v.of(call, batch, kv_head).block(keys.clone(), 0..a.width, v);
                let [packed_k, packed_v] = [(k.transposed(), &mut *packed_k), (v, &mut *packed_v)]
                    .map(|(view, room)| {
                        (a.queries > ROWS as i64).then(|| Panels::pack(call.isa, view, room))
                    });
                let kept = sight.kept(&keys, &mut mask);
                for first in queries.clone().step_by(STRIP as usize) {
                    let strip = first..queries.end.min(first + STRIP);
                    let seen = sight.visible(strip.end - 1, &keys);
                    if seen == 0 {
                        continue;
                    }
                    let [k, v] = [k, v].map(|view| View { shape: [seen, width], ..view });
                    let q = a.q.of(call, batch, head).block(strip.clone(), 0..a.width, q);
                    let (done, scores) =
                        ((first - queries.start) as usize, sized(scores, span(&strip) * seen));
                    let out = &mut out[done * width..];
                    product(q, k.transposed(), packed_k, scores, false);
                    for (row, scores) in scores.chunks_mut(seen).enumerate() {
                        let (softmax, visible) =
                            (&mut softmaxes[done + row], sight.visible(first + row as i64, &keys));
                        absorb(
                            call.isa,
                            softmax,
                            scores,
                            visible,
                            kept,
                            a.scale,
                            &mut out[row * width..][..width],
                        );
                    }
                    product(View::dense(scores, [span(&strip), seen]), v, packed_v, out, true);
                }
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
    let parts = if gradients.is_spread { a.heads } else { a.kv_heads };
    let (group, width) = (a.heads / parts, a.width as usize);
    call.for_each(a.batch * parts, a.work().saturating_mul(2), &|task| {
        let (batch, part) = (task / parts, task % parts);
        let kv_head = part / (parts / a.kv_heads);
        // SAFETY: every block is within its tensor, and no other task has this group of heads.
        with_scratch(|[dq, dk, dv, weights, slopes, products, q, k, v, d_out]| unsafe {
            let [dk, dv] = [dk, dv].map(|sums| sized(sums, a.keys as usize * width));
            dk.fill(0.0);
            dv.fill(0.0);
            let (sight, mut mask) = (a.sight(call, batch), [false; KEYS as usize]);
            let blocks = ceil_div(a.queries, QUERIES);
            for index in 0..group * blocks {
                let (head, queries) =
                    (part * group + index / blocks, piece(index % blocks, QUERIES, a.queries));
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
            gradients.dk.of(call, batch, part).store(0, width, dk);
            gradients.dv.of(call, batch, part).store(0, width, dv);
        });
    });
}
