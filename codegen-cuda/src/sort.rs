//! Specialises `sort.cuh`.

use tensorweld_ir::graph::Sparse;
use tensorweld_ir::kernel::{Kernel, SparseCall, SparseShape};
use tensorweld_ir::loops::{Term, Type};
use tensorweld_ir::{DType, Expr};

use crate::piece::{Members, Piece, THREADS};
use crate::rowwise::{begin, finish};

/// The longest row that part of a warp sorts.
const LONGEST_IN_WARP: i64 = 256;
/// With more tiles in a row, a kernel of its own sums their counts of digits.
const MOST_TILES_UNSUMMED: i64 = 64;
/// A selection goes on until a row has no more candidates than this, or than are wanted.
const FEW_CANDIDATES: i64 = 1024;
/// A tile's counts and its warps' totals.
const COUNTER_BYTES: i64 = 64 + 4 * 9 * THREADS;

pub struct Sort {
    shape: SparseShape,
    descending: bool,
    bits: i64,
    method: Method,
}

enum Method {
    InWarp,
    /// Rounds of selection, perhaps none, and then a block for each row. These are the numbers of
    /// candidates that a row has before each.
    InBlock(Vec<Expr>),
    /// A pass over tiles of this many entries for each digit.
    Radix {
        tile: i64,
    },
}

impl Sort {
    pub fn new(shape: SparseShape) -> Sort {
        let SparseShape { op: Sparse::Sort { descending, bits }, length, count, .. } = shape else {
            unreachable!("{shape:?} is a sort")
        };
        let bits = bits.map_or(if shape.dtype == DType::I64 { 64 } else { 32 }, i64::from);
        let mut sort = Sort { shape, descending, bits, method: Method::InWarp };
        let (longest, tile) = (length.upper_bound(), sort.largest_tile());
        let selects = count.as_const().is_some_and(|count| count <= tile / 4);
        sort.method = match longest {
            ..=LONGEST_IN_WARP => Method::InWarp,
            _ if selects || longest <= tile => {
                let next = |&(held, most): &(Expr, i64)| {
                    let kept = held / tile * count + (held % tile).least(count);
                    let bound =
                        most / tile * count.at_bounds() + (most % tile).min(count.at_bounds());
                    (selects && most > FEW_CANDIDATES).then_some((kept, bound))
                };
                let rounds = std::iter::successors(Some((length, longest)), next);
                Method::InBlock(rounds.map(|(held, _)| held).collect())
            }
            // Small tiles spread a small sort over more multiprocessors.
            _ if (shape.rows * length).at_bounds() <= MOST_TILES_UNSUMMED * 4 * THREADS => {
                Method::Radix { tile: 4 * THREADS }
            }
            _ => Method::Radix { tile },
        };
        sort
    }

    fn rank_words(&self) -> i64 {
        if self.bits > 32 { 2 } else { 1 }
    }

    fn largest_tile(&self) -> i64 {
        16 * THREADS / self.rank_words()
    }

    fn passes(&self) -> i64 {
        (self.bits + 7) / 8
    }

    fn digit_bits(&self) -> i64 {
        (self.bits + self.passes() - 1) / self.passes()
    }

    /// The entries in each of the two sets in scratch space. It is even, which aligns what follows.
    fn room(&self) -> Expr {
        let each = match &self.method {
            Method::InBlock(held) => held.get(1).copied().unwrap_or(Expr::ZERO),
            Method::Radix { .. } if self.passes() > 1 => self.shape.length,
            _ => Expr::ZERO,
        };
        (self.shape.rows * each).div_ceil(2) * 2
    }

    fn entry_words(&self) -> Expr {
        self.room() * (2 * (self.rank_words() + 1))
    }

    pub fn scratch_words(&self) -> Expr {
        let SparseShape { rows, length, count, .. } = self.shape;
        match self.method {
            Method::Radix { tile } => {
                self.entry_words() + rows * (length.div_ceil(tile) * 258 + 256)
            }
            // Unlike the room itself, this grows with every size.
            Method::InBlock(ref held) if held.len() > 1 => {
                (rows * length.div_ceil(self.largest_tile()) * count + 1)
                    * (2 * (self.rank_words() + 1))
            }
            _ => Expr::ZERO,
        }
    }

    pub fn pieces(&self, kernel: &Kernel, call: &SparseCall) -> Vec<Piece> {
        let SparseShape { rows, length, .. } = self.shape;
        let round = |number: usize, tile: i64| self.members(kernel, call, number as i64, tile);
        let in_block = |number: usize, held: Expr, longest: i64, blocks: Expr| {
            let tile = (longest.max(1) + THREADS - 1) / THREADS * THREADS;
            let mut members = round(number, tile);
            members.function("Index held()", held);
            finish(members, "sort_in_block", blocks, self.shared_bytes(tile))
        };
        match self.method {
            Method::InWarp => {
                let span = (length.upper_bound().max(1) as u64).next_power_of_two() as i64;
                let team = (span / 4).clamp(1, 32);
                let mut members = round(0, span / team * THREADS);
                members.constants(&[("TEAM", team), ("LEVELS", span.ilog2().into())]);
                vec![finish(members, "sort_in_warp", rows.div_ceil(THREADS / team), 0)]
            }
            Method::InBlock(ref held) => {
                let (tile, last) = (self.largest_tile(), held.len() - 1);
                let select = |(number, pair): (usize, &[Expr])| {
                    let mut members = round(number, tile);
                    members.function("Index held()", pair[0]);
                    members.function("Index kept()", pair[1]);
                    finish(members, "select_in_tiles", rows * pair[0].div_ceil(tile), COUNTER_BYTES)
                };
                let longest =
                    held[last].upper_bound().min(if last == 0 { tile } else { FEW_CANDIDATES });
                let selections = held.windows(2).enumerate().map(select);
                selections.chain([in_block(last, held[last], longest, rows)]).collect()
            }
            Method::Radix { tile } => {
                // A call whose rows turn out to be short takes one launch.
                let may_be_short = length.range().0 <= tile;
                let long_rows =
                    if may_be_short { rows * (length / (tile + 1)).least(Expr::ONE) } else { rows };
                let short = may_be_short.then(|| in_block(0, length, tile, rows - long_rows));
                let passes = (0..self.passes()).flat_map(|pass| {
                    self.radix_pass(|| round(pass as usize, tile), tile, long_rows)
                });
                short.into_iter().chain(passes).collect()
            }
        }
    }

    fn radix_pass<'k>(
        &self,
        members: impl Fn() -> Members<'k>,
        tile: i64,
        rows: Expr,
    ) -> Vec<Piece> {
        let tiles = self.shape.length.div_ceil(tile);
        let is_summed = tiles.at_bounds() > MOST_TILES_UNSUMMED;
        let piece = |function: &str, blocks: Expr, shared_bytes: i64| {
            let mut members = members();
            members.constants(&[("SUMMED", is_summed.into())]);
            let scratch = Term::given("scratch()", Type::Pointer(DType::I32));
            members.function("int* tables()", scratch.offset(self.entry_words()));
            finish(members, function, rows * blocks, shared_bytes)
        };
        let groups_of_digits = Expr::from(1 << self.digit_bits()).div_ceil(8);
        let mut pieces = vec![piece("count_digits", tiles, COUNTER_BYTES)];
        pieces
            .extend(is_summed.then(|| piece("sum_digit_counts", groups_of_digits, COUNTER_BYTES)));
        pieces.push(piece("move_by_digit", tiles, self.shared_bytes(tile)));
        pieces
    }

    fn shared_bytes(&self, tile: i64) -> i64 {
        COUNTER_BYTES + 4 * tile * (self.rank_words() + 1)
    }

    fn members<'k>(
        &self,
        kernel: &'k Kernel,
        call: &SparseCall,
        round: i64,
        tile: i64,
    ) -> Members<'k> {
        let mut members = begin(kernel, call);
        members.alias("Rank", if self.bits > 32 { "u64" } else { "unsigned" });
        members.constants(&[
            ("DESCENDING", self.descending.into()),
            ("BITS", self.bits),
            ("WIDTH", self.digit_bits()),
            ("ROUND", round),
            ("ITEMS", tile / THREADS),
        ]);
        members.function("Index room()", self.room());
        members
    }
}
