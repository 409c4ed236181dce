//! What a model does to attention's scores, a block at a time.

use std::ops::Range;

use tensorweld_ir::graph::MASK_TILE;

use super::matrix::sized;
use super::{Body, Call, Tile, ceil_div, span};

/// Each fills a tile's room with a [`Modifier`](tensorweld_ir::graph::Modifier)'s elements. The score
/// and its slope find the products there.
#[derive(Default)]
pub struct Modifiers {
    pub score: Option<Body>,
    pub slope: Option<Body>,
    pub mask: Option<Body>,
    pub tiles: Option<Body>,
    pub factor: Option<Body>,
    pub sink: Option<Body>,
    pub page: Option<Body>,
}

/// Some of one head's scores.
pub(super) struct Patch<'a> {
    pub call: &'a Call<'a>,
    /// Among those of all batches.
    pub head: i64,
    pub queries: Range<i64>,
    pub keys: Range<i64>,
}

impl Patch<'_> {
    /// # Safety
    /// `body` must be a modifier of the call's attention, and `room` have a float for each score.
    pub unsafe fn change(&self, body: Body, room: &mut [f32]) {
        let tile = Tile::with_room(self.queries.clone(), self.keys.clone(), self.head, room);
        // SAFETY: the contract is the same.
        unsafe { body(self.call, &tile) }
    }

    /// The modifier's elements, or none if there is no such modifier.
    ///
    /// # Safety
    /// `body` must be a modifier of the call's attention.
    pub unsafe fn values<'s>(&self, body: Option<Body>, scratch: &'s mut Vec<f32>) -> &'s [f32] {
        let Some(body) = body else { return &[] };
        let room = sized(scratch, span(&self.queries) * span(&self.keys));
        // SAFETY: the room fits.
        unsafe { self.change(body, room) };
        room
    }

    /// Drops the last keys where the mask hides them, and gives the mask if it may hide any others.
    ///
    /// # Safety
    /// `modifiers` must be the call's.
    pub unsafe fn trim(&mut self, modifiers: &Modifiers, scratch: &mut Vec<f32>) -> Option<Body> {
        let [queries, keys] = [&self.queries, &self.keys]
            .map(|own| own.start / MASK_TILE..ceil_div(own.end, MASK_TILE));
        if modifiers.tiles.is_none() || self.keys.is_empty() {
            return modifiers.mask;
        }
        let (first, count) = (keys.start, span(&keys));
        // SAFETY: these are the tiles that the scores lie in.
        let kinds = unsafe { Patch { queries, keys, ..*self }.values(modifiers.tiles, scratch) };
        let column = |tile: usize| kinds[tile..].iter().step_by(count);
        let seen =
            (0..count).rfind(|&tile| column(tile).any(|&kind| kind > 0.0)).map_or(0, |at| at + 1);
        self.keys.end = ((first + seen as i64) * MASK_TILE).clamp(self.keys.start, self.keys.end);
        modifiers.mask.filter(|_| (0..seen).flat_map(column).any(|&kind| kind < 2.0))
    }
}

/// Multiplies by `factors`, if there are any. A zero stays one, since a hidden score's may be anything.
pub(super) fn scale_by(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value = if *value == 0.0 { 0.0 } else { *value * factor };
    }
}
