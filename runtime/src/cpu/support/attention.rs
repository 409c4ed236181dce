//! Attention, a block of scores at a time, so that the whole matrix of them never exists.

use std::ops::Range;

use super::gemm::{PANEL, Panels, ROWS, Strips, multiply, multiply_panels};
use super::matrix::{Stored, View, sized, with_scratch};
use super::modifiers::{Modifiers, Patch, scale_by};
use super::prefetch::Wanted;
use super::softmax::{RunningSoftmax, absorb, differentiate};
use super::{Call, Matrices, Operand, ceil_div, fold, piece, span};

/// The sides of a block of scores.
const QUERIES: i64 = 64;
const KEYS: i64 = 256;
/// A mask is more likely to hide the whole of a smaller block.
const MASKED_KEYS: i64 = 128;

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
    /// How many keys a block has.
    block: i64,
    /// The first of the mask's bools, and the distance between them.
    mask: Option<(*const u8, i64)>,
}

pub struct Attention<'a> {
    pub batch: i64,
    pub heads: i64,
    pub kv_heads: i64,
    pub queries: i64,
    pub keys: i64,
    /// How many keys a page has, if there are pages.
    pub page: i64,
    pub width: i64,
    pub value_width: i64,
    pub causal: bool,
    /// A query that sees none of the keys gives NaN.
    pub is_strict: bool,
    pub scale: f32,
    pub q: Heads,
    pub k: Heads,
    pub v: Heads,
    pub out: Heads,
    /// The binding of the scores' log-sum-exp.
    pub lse: usize,
    pub limit: Limit<'a>,
    pub modifiers: Modifiers,
}

pub struct AttentionGradients {
    /// `dk` and `dv` have a head for each query head, which makes for more tasks.
    pub is_spread: bool,
    pub d_out: Heads,
    pub dq: Heads,
    pub dk: Heads,
    pub dv: Heads,
    /// Dense `[batch, heads, queries, keys]`.
    pub d_scores: Option<Operand>,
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
        (0..ceil_div(seen, self.block)).map(move |block| piece(block, self.block, seen))
    }

    /// How many of these keys, from the first, are within the query's reach.
    fn visible(&self, query: i64, keys: &Range<i64>) -> usize {
        span(&(keys.start..(query + 1).saturating_add(self.reach).clamp(keys.start, keys.end)))
    }

    /// Whether the padding keeps each of these keys. Empty if there is none.
    ///
    /// # Safety
    /// The keys must be the attention's.
    unsafe fn kept<'k>(&self, keys: &Range<i64>, room: &'k mut Flags) -> &'k [bool] {
        let Some((first, stride)) = self.mask else { return &[] };
        for (kept, key) in room.iter_mut().zip(keys.clone()) {
            // SAFETY: the mask has an element for each key.
            *kept = unsafe { *first.offset((key * stride) as isize) } != 0;
        }
        &room[..span(keys)]
    }
}

type Flags = [bool; KEYS as usize];

/// A row of `mask` as bools, or `kept` if that is empty. No attention has both.
fn kept_in<'k>(
    mask: &[f32],
    row: Range<usize>,
    kept: &'k [bool],
    room: &'k mut Flags,
) -> &'k [bool] {
    let Some(mask) = mask.get(row) else { return kept };
    room.iter_mut().zip(mask).for_each(|(is_kept, &own)| *is_kept = own != 0.0);
    &room[..mask.len()]
}

impl Attention<'_> {
    /// # Safety
    /// See the [module](super).
    unsafe fn sight(&self, call: &Call, batch: i64) -> Sight {
        let block = if self.modifiers.tiles.is_some() { MASKED_KEYS } else { KEYS };
        let reach = if self.causal { 0 } else { i64::MAX };
        let plain = Sight { reach, keys: self.keys, block, mask: None };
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
            // SAFETY: the operand is an i64 for each batch.
            Limit::Start(start) => Sight { reach: unsafe { *start.first(call, batch) }, ..plain },
        }
    }

    /// The last part of a query's log-sum-exp. With a score of the model's, its peak comes before that.
    fn lse(&self, call: &Call, head: i64, query: i64) -> *mut f32 {
        let parts = 1 + i64::from(self.modifiers.score.is_some());
        let place = (head * self.queries + query + 1) * parts - 1;
        call.buffer::<f32>(self.lse).wrapping_offset(place as isize)
    }

    /// Some of the keys or values that a head, among those of all batches, attends to.
    ///
    /// # Safety
    /// As for [`Stored::block`].
    unsafe fn attended(
        &self,
        patch: &Patch,
        tensor: Heads,
        width: i64,
        scratch: [&mut Vec<f32>; 2],
    ) -> View {
        let (&Patch { call, head, ref keys, .. }, [room, table]) = (patch, scratch);
        let of =
            |first: i64| tensor.of(call, first, head % self.heads / (self.heads / self.kv_heads));
        // SAFETY: the keys are the attention's, and each page's number has been clamped.
        unsafe {
            if self.modifiers.page.is_none() {
                return of(head / self.heads).block(keys.clone(), 0..width, room);
            }
            let places = keys.start / self.page..ceil_div(keys.end, self.page);
            let (first, before) = (places.start, places.start * self.page);
            let pages = Patch { call, head, queries: 0..1, keys: places }
                .values(self.modifiers.page, table);
            if let [only] = *pages {
                return of(only as i64).block(
                    keys.start - before..keys.end - before,
                    0..width,
                    room,
                );
            }
            let room = sized(room, span(keys) * width as usize);
            for (key, row) in keys.clone().zip(room.chunks_mut(width as usize)) {
                let page = of(pages[(key / self.page - first) as usize] as i64);
                page.zip_row(key % self.page, 0, row, |own, x| *own = x);
            }
            View::dense(room, [span(keys), width as usize])
        }
    }

    /// What is left to multiply a score by.
    fn unit(&self) -> f32 {
        if self.modifiers.score.is_some() { 1.0 } else { self.scale }
    }

    /// Writes a query's log-sum-exp, and gives the factor that normalises its result.
    ///
    /// # Safety
    /// The query must be this task's.
    unsafe fn finish(&self, lse: *mut f32, mut softmax: RunningSoftmax, sink: Option<&f32>) -> f32 {
        let mut share = 1.0;
        if let Some(&sink) = sink.filter(|&&sink| sink != f32::NEG_INFINITY) {
            let peak = softmax.peak.max(sink);
            share = (softmax.peak - peak).exp();
            softmax = RunningSoftmax { peak, total: softmax.total * share + (sink - peak).exp() };
        }
        let RunningSoftmax { peak, total } = softmax;
        let blind = if self.is_strict && self.keys > 0 { f32::NAN } else { 0.0 };
        let (share, peak, rest) =
            if total == 0.0 { (blind, 0.0, 0.0) } else { (share / total, peak, total.ln()) };
        // SAFETY: the parts are the query's.
        unsafe {
            match self.modifiers.score {
                Some(_) => (*lse.sub(1), *lse) = (peak, rest),
                None => *lse = peak + rest,
            }
        }
        share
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
    let (blocks, width) = (ceil_div(a.queries, height), a.value_width as usize);
    call.for_each(problems * blocks, a.work(), &|task| {
        let (problem, queries) = (task / blocks, piece(task % blocks, height, a.queries));
        let (batch, head) = (problem / a.heads, problem % a.heads);
        let patch = |queries: &Range<i64>, keys| Patch {
            call,
            head: problem,
            queries: queries.clone(),
            keys,
        };
        // SAFETY: every block is within its tensor, and no other task has these queries.
        with_scratch(|[out, scores, q, k, v, packed_k, packed_v, packed_left, spare, ..]| unsafe {
            let out = sized(out, span(&queries) * width);
            out.fill(0.0);
            let (sight, [mut padding, mut flags]) =
                (a.sight(call, batch), [[false; KEYS as usize]; 2]);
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
                let mut whole = patch(&queries, keys);
                whole.trim(&a.modifiers, spare);
                let keys = &whole.keys;
                if keys.is_empty() {
                    continue;
                }
                let k = a.attended(&whole, a.k, a.width, [k, spare]);
                let v = a.attended(&whole, a.v, a.value_width, [v, spare]);
                let [packed_k, packed_v] = [(k.transposed(), &mut *packed_k), (v, &mut *packed_v)]
                    .map(|(view, room)| {
                        (a.queries > ROWS as i64).then(|| Panels::pack(call.isa, view, room))
                    });
                let kept = sight.kept(keys, &mut padding);
                for first in queries.clone().step_by(STRIP as usize) {
                    let strip = first..queries.end.min(first + STRIP);
                    let reached = sight.visible(strip.end - 1, keys) as i64;
                    let mut patch = patch(&strip, keys.start..keys.start + reached);
                    let (mask, seen) = (patch.trim(&a.modifiers, spare), span(&patch.keys));
                    if seen == 0 {
                        continue;
                    }
                    let [k, v] = [k, v].map(|view| View { shape: [seen, view.shape[1]], ..view });
                    let q = a.q.of(call, batch, head).block(strip.clone(), 0..a.width, q);
                    let (done, scores) =
                        ((first - queries.start) as usize, sized(scores, span(&strip) * seen));
                    let out = &mut out[done * width..];
                    product(q, k.transposed(), packed_k, scores, false);
                    a.modifiers.score.inspect(|&score| patch.change(score, scores));
                    let mask = patch.values(mask, spare);
                    for (row, scores) in scores.chunks_mut(seen).enumerate() {
                        let visible = sight.visible(first + row as i64, &patch.keys);
                        let kept = kept_in(mask, row * seen..(row + 1) * seen, kept, &mut flags);
                        let (softmax, out) =
                            (&mut softmaxes[done + row], &mut out[row * width..][..width]);
                        absorb(call.isa, softmax, scores, visible, kept, a.unit(), out);
                    }
                    scale_by(scores, patch.values(a.modifiers.factor, spare));
                    product(View::dense(scores, [span(&strip), seen]), v, packed_v, out, true);
                }
            }
            let sinks = patch(&queries, 0..1).values(a.modifiers.sink, spare);
            for (row, query) in queries.clone().enumerate() {
                let share = a.finish(a.lse(call, problem, query), softmaxes[row], sinks.get(row));
                out[row * width..][..width].iter_mut().for_each(|x| *x *= share);
            }
            a.out.of(call, batch, head).store(queries.start, width, out);
        });
    });
}

/// # Safety
/// See the [module](super).
pub unsafe fn attention_backward(call: &Call, a: &Attention, gradients: &AttentionGradients) {
    let parts = if gradients.is_spread { a.heads } else { a.kv_heads };
    let (group, [width, value_width]) =
        (a.heads / parts, [a.width, a.value_width].map(|n| n as usize));
    call.for_each(a.batch * parts, a.work().saturating_mul(2), &|task| {
        let (batch, part) = (task / parts, task % parts);
        let kv_head = part / (parts / a.kv_heads);
        // SAFETY: every block is within its tensor, and no other task has this group of heads.
        with_scratch(
            |[dq, dk, dv, weights, d_scores, slopes, factors, spare, q, k, v, d_out]| unsafe {
                let (dk, dv) =
                    (sized(dk, a.keys as usize * width), sized(dv, a.keys as usize * value_width));
                dk.fill(0.0);
                dv.fill(0.0);
                let (sight, [mut padding, mut flags]) =
                    (a.sight(call, batch), [[false; KEYS as usize]; 2]);
                let blocks = ceil_div(a.queries, QUERIES);
                for index in 0..group * blocks {
                    let (head, queries) =
                        (part * group + index / blocks, piece(index % blocks, QUERIES, a.queries));
                    let (problem, gradient) =
                        (batch * a.heads + head, gradients.d_out.of(call, batch, head));
                    let mut means = [0.0; QUERIES as usize];
                    for (mean, query) in means.iter_mut().zip(queries.clone()) {
                        let products = sized(spare, value_width);
                        a.out.of(call, batch, head).zip_row(query, 0, products, |p, x| *p = x);
                        gradient.zip_row(query, 0, products, |p, x| *p *= x);
                        *mean = fold(products, 0.0, |a, b| a + b);
                    }
                    let q = a.q.of(call, batch, head).block(queries.clone(), 0..a.width, q);
                    let d_out = gradient.block(queries.clone(), 0..a.value_width, d_out);
                    let dq = sized(dq, span(&queries) * width);
                    dq.fill(0.0);
                    for keys in sight.key_blocks(&queries) {
                        let mut patch =
                            Patch { call, head: problem, queries: queries.clone(), keys };
                        let (mask, keys) = (patch.trim(&a.modifiers, spare), &patch.keys);
                        if keys.is_empty() {
                            continue;
                        }
                        let k = a.k.of(call, batch, kv_head).block(keys.clone(), 0..a.width, k);
                        let v =
                            a.v.of(call, batch, kv_head).block(keys.clone(), 0..a.value_width, v);
                        let (shape, kept) =
                            ([span(&queries), span(keys)], sight.kept(keys, &mut padding));
                        let [weights, d_scores] =
                            [&mut *weights, &mut *d_scores].map(|s| sized(s, shape[0] * shape[1]));
                        multiply(call.isa, q, k.transposed(), weights, false);
                        multiply(call.isa, d_out, v.transposed(), d_scores, false);
                        let slopes = a.modifiers.slope.map(|slope| {
                            let room = sized(slopes, weights.len());
                            room.copy_from_slice(weights);
                            patch.change(slope, room);
                            &*room
                        });
                        a.modifiers.score.inspect(|&score| patch.change(score, weights));
                        let (mask, factors) =
                            (patch.values(mask, spare), patch.values(a.modifiers.factor, factors));
                        scale_by(d_scores, factors);
                        for (row, query) in queries.clone().enumerate() {
                            let (own, lse) =
                                (row * shape[1]..(row + 1) * shape[1], a.lse(call, problem, query));
                            let (weights, d_scores) =
                                (&mut weights[own.clone()], &mut d_scores[own.clone()]);
                            if a.modifiers.score.is_some() {
                                let peak = *lse.sub(1);
                                weights.iter_mut().for_each(|score| *score -= peak);
                            }
                            let (visible, kept) =
                                (sight.visible(query, keys), kept_in(mask, own, kept, &mut flags));
                            differentiate(
                                call.isa,
                                weights,
                                d_scores,
                                visible,
                                kept,
                                a.unit(),
                                *lse,
                                means[row],
                            );
                        }
                        if let Some(all) = gradients.d_scores {
                            let first = problem * a.queries * a.keys + keys.start;
                            all.matrix(call, first, [a.keys, 1]).store(
                                queries.start,
                                shape[1],
                                d_scores,
                            );
                        }
                        if a.modifiers.score.is_some() {
                            scale_by(d_scores, slopes.unwrap_or_default());
                            d_scores.iter_mut().for_each(|own| *own *= a.scale);
                        }
                        scale_by(weights, factors);
                        let [weights, d_scores] =
                            [weights, d_scores].map(|own| View::dense(own, shape));
                        let first = keys.start as usize;
                        multiply(
                            call.isa,
                            weights.transposed(),
                            d_out,
                            &mut dv[first * value_width..],
                            true,
                        );
                        multiply(
                            call.isa,
                            d_scores.transposed(),
                            q,
                            &mut dk[first * width..],
                            true,
                        );
                        multiply(call.isa, d_scores, k, dq, true);
                    }
                    gradients.dq.of(call, batch, head).store(queries.start, width, dq);
                }
                gradients.dk.of(call, batch, part).store(0, width, dk);
                gradients.dv.of(call, batch, part).store(0, value_width, dv);
            },
        );
    });
}
