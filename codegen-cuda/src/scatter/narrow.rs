//! Specialises `narrow_scatter.cuh`.

use tensorweld_ir::kernel::{Kernel, Scatter, ScatterShape};
use tensorweld_ir::{Expr, ReduceOp};

use super::LAUNCH;
use super::members::{begin, covering, finish};
use crate::gpu::Gpu;
use crate::piece::{Piece, THREADS};

/// The elements that a block with totals of its own takes at a time.
const ROUND: i64 = 8 * THREADS;
/// The most totals that a block keeps in shared memory, where each takes three words.
const TILE: i64 = 4096;
/// Another launch takes as long as this many rounds.
const ROUNDS_PER_LAUNCH: i64 = 3;

/// A scatter whose rows have so few elements that integer atomics total them fastest.
pub struct Narrow {
    shape: ScatterShape,
    /// The columns, padded to a power of two.
    width: i64,
    totals: Totals,
    /// The elements that a block takes at a time.
    round: i64,
}

/// Where the totals are kept.
enum Totals {
    Blocks,
    /// In blocks that each take one of up to this many stretches of the rows.
    Parts(i64),
    Scratch,
}

impl Narrow {
    pub fn new(shape: ScatterShape, gpu: Gpu) -> Option<Narrow> {
        /// With more terms, the fixed point would have few more bits than a float.
        const MOST_TERMS: i64 = 1 << 26;
        let ScatterShape { batch, slots, count, cols } = shape;
        let width = covering(cols.upper_bound());
        if width > gpu.tuning.constant("narrow_scatter", 8)
            || count.upper_bound() >= MOST_TERMS
            || slots.upper_bound() >= (1 << 30) / width
        {
            return None;
        }
        let tiles = (slots * width).div_ceil(TILE).at_bounds();
        let rounds = (count * width).div_ceil(ROUND).at_bounds();
        let spare = 4 * gpu.processors() / batch.at_bounds().saturating_mul(tiles).max(1);
        // Every tile looks through all rows, so there must be few of the one or of the other.
        let most_rounds = if spare > 0 { ROUNDS_PER_LAUNCH } else { 1 };
        let totals = match tiles {
            _ if rounds <= most_rounds => Totals::Blocks,
            ..=4 if spare > 1 => Totals::Parts(spare),
            ..=4 => Totals::Blocks,
            _ => Totals::Scratch,
        };
        let round = match totals {
            Totals::Scratch => gpu.tuning.constant("narrow_items", 2) * THREADS,
            _ => ROUND,
        };
        Some(Narrow { shape, width, totals, round })
    }

    /// The microseconds that one line of it takes beyond a scatter of sorted rows.
    pub(super) fn overhead(&self) -> f64 {
        /// What the two atomics of an element take.
        const EACH: f64 = 20e-6;
        match self.totals {
            Totals::Blocks => 0.0,
            Totals::Parts(_) => LAUNCH,
            Totals::Scratch => {
                2.0 * LAUNCH + EACH * (self.shape.count * self.width).at_bounds() as f64
            }
        }
    }

    fn rounds(&self) -> Expr {
        self.shape.count.div_ceil(self.round / self.width)
    }

    fn parts(&self) -> Expr {
        match self.totals {
            Totals::Parts(most) => self.rounds().least(most.into()).greatest(Expr::ONE),
            _ => Expr::ONE,
        }
    }

    pub fn scratch_words(&self) -> Expr {
        let each = match self.totals {
            Totals::Blocks => Expr::ZERO,
            Totals::Parts(_) => self.parts(),
            Totals::Scratch => 2.into(),
        };
        self.shape.batch * self.shape.slots * self.width * each
    }

    pub fn pieces(&self, kernel: &Kernel, scatter: &Scatter) -> Vec<Piece> {
        let (ScatterShape { batch, slots, .. }, width) = (self.shape, self.width);
        let is_max = scatter.op == ReduceOp::Max;
        let piece = |function: &str, constants: &[(&str, i64)], blocks: Expr, shared_bytes: i64| {
            let mut members = begin(kernel, scatter, 1);
            members.constants(&[&[("COLS", width), ("IS_MAX", is_max.into())], constants].concat());
            members.constants(&[("ITEMS_EACH", self.round / THREADS)]);
            members.function("int parts()", self.parts());
            finish(members, function, blocks, shared_bytes)
        };
        let named = |name: &str, piece: Piece| Piece { name: name.into(), ..piece };
        let in_blocks = |in_parts: bool| {
            let tile = covering(slots.upper_bound()).min(TILE / width);
            let constants = [("TILE_SLOTS", tile), ("IN_PARTS", in_parts.into())];
            let blocks = batch * self.parts() * slots.div_ceil(tile);
            piece("scatter_in_block", &constants, blocks, 12 * tile * width)
        };
        let of_slots =
            |function| piece(function, &[], (batch * slots).div_ceil(self.round / width), 0);
        let pass = |adds: i64| piece("send_terms", &[("ADDS", adds)], batch * self.rounds(), 0);
        match self.totals {
            Totals::Blocks => vec![in_blocks(false)],
            Totals::Parts(_) => vec![
                named("scatter_parts", in_blocks(true)),
                piece("join_parts", &[], (batch * slots).div_ceil(32 / width), 4 * THREADS),
            ],
            Totals::Scratch => {
                let first = [
                    named("scatter_clear", of_slots("clear_totals")),
                    named("scatter_peaks", pass(0)),
                ];
                let second = (!is_max).then(|| named("scatter_terms", pass(1)));
                first.into_iter().chain(second).chain([of_slots("finish_totals")]).collect()
            }
        }
    }
}
