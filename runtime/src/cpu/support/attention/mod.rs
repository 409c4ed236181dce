//! Attention, a block of scores at a time, so that the whole matrix of them never exists.

mod backward;
mod forward;

use std::ops::Range;

pub use backward::{AttentionGradients, attention_backward};
pub use forward::attention;

use super::gemm::PANEL;
use super::matrix::{Stored, View, sized};
use super::modifiers::{Modifiers, Patch};
use super::softmax::RunningSoftmax;
use super::{Call, Matrices, Operand, ceil_div, piece, span};

/// The sides of a block of scores.
const QUERIES: i64 = 64;
const KEYS: i64 = 256;
/// A mask is more likely to hide the whole of a smaller block.
const MASKED_KEYS: i64 = 128;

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
