//! The matmul skeleton: each tile is multiplied and then, while it is in cache, given to the body.

use std::ops::Range;

use super::gemm::{PAIR, PANEL, Panels, ROWS, Strips, columns_at_once, multiply_panels, transpose};
use super::matrix::{Stored, View, sized, with_scratch};
use super::matvec::{FEW, Rows, TOGETHER, dots, weigh_rows};
use super::prefetch::Wanted;
use super::quantised::{MOST_VECTORS, Quantised};
use super::turns::Kept;
use super::{Blocks, Body, Call, DType, Matrices, Operand, Tile, ceil_div, piece, span};

/// The most rows and columns of a tile, and how much of the inner axis is multiplied at once.
const HEIGHT: i64 = 512;
const WIDTH: i64 = 768;
const DEPTH: i64 = 384;

/// The most elements in a block of the right operand, which then takes about half of a small
/// second-level cache.
const BLOCK: i64 = 72 << 10;

/// A right operand that is read where it lies is walked in this many streams.
const STREAMS: i64 = 32;

/// The next block of the right operand is fetched during this many strips, the last before it.
const LEAD: i64 = 4;

/// A few rows keep their sums in memory if they are at least this long.
const WIDE: i64 = 64;

/// Up to this many rows, a product may be made as its transpose.
const TURNED: i64 = 96;

/// How many rows of a tile are finished, and given to the body, at a time.
const STRIP: i64 = 8 * ROWS as i64;

pub struct Matmul<'a> {
    pub batch: i64,
    pub m: i64,
    pub n: i64,
    pub k: i64,
    pub splits: i64,
    pub a: Matrices<'a>,
    pub b: Matrices<'a>,
    /// What stands in for `a`, if no strides describe it.
    pub gather: Option<Gather>,
    /// What stands in for `b`, if that is widened from narrower weights.
    pub unpack: Option<Gather>,
    /// The same weights, if a few rows can be multiplied by them as they are.
    pub quantised: Option<Quantised<'a>>,
    /// The same weights, if any number of rows can, once those are rounded.
    pub blocks: Option<Blocks<'a>>,
    /// `b` again, as `[panel, k, column]` with zeros up to a whole pair of panels.
    pub packed: Option<Operand>,
    /// There is one right matrix, which lies in `b` and which nothing writes while a loop runs.
    pub is_invariant: bool,
    /// Matrices with the kernel's rows and columns that the body loads or stores.
    pub touched: &'a [Matrices<'a>],
    pub groups: Option<Groups>,
}

/// A table of i64s that says what each problem reads.
#[derive(Clone, Copy)]
pub enum Groups {
    /// Which of the right matrices it has. With one past the last, its product is zeros.
    Rows { owners: Operand, matrices: i64 },
    /// The first of its matrices on both sides, and that of the next problem. Those follow on along `k`.
    Sums { starts: Operand },
}

/// An operand that is put together a block at a time, such as a convolution's patches.
#[derive(Clone, Copy)]
pub struct Gather {
    /// The operand's rows are made of runs of this many elements.
    pub run: i64,
    /// Its columns are instead.
    pub is_transposed: bool,
    /// Fills the room of a tile whose columns count runs, and whose rows are the other axis.
    pub fill: Body,
}

/// One tile of one problem.
#[derive(Clone)]
struct Task<'a> {
    call: &'a Call<'a>,
    body: Body,
    a: Stored,
    b: Stored,
    /// Where the right matrix begins among the lines of those that are unpacked.
    first_line: i64,
    gather: Option<Gather>,
    unpack: Option<Gather>,
    quantised: Option<&'a Quantised<'a>>,
    /// A row for each panel.
    packed: Option<Stored>,
    /// A loop keeps them, which it does only if that pays, for however few rows.
    is_kept: bool,
    touched: &'a [Matrices<'a>],
    batch: i64,
    /// The kernel's row for the problem's first.
    first_row: i64,
    rows: Range<i64>,
    cols: Range<i64>,
    inner: Range<i64>,
}

/// # Safety
/// See the [module](super).
pub unsafe fn matmul(call: &Call, product: &Matmul, body: Body) {
    let &Matmul {
        batch,
        m,
        n,
        k,
        splits,
        ref a,
        ref b,
        gather,
        unpack,
        ref quantised,
        packed,
        touched,
        groups,
        ..
    } = product;
    if batch <= 0 || m <= 0 || n <= 0 {
        return;
    }
    if let Some(blocks) = &product.blocks {
        // SAFETY: the contract is the same.
        return unsafe { blocks.matmul(call, product, body) };
    }
    // SAFETY: the contract is the same.
    let kept = if packed.is_none() { unsafe { Kept::of(call, product) } } else { None };
    let packed = packed.map(|packed| packed.matrix(call, 0, [k * PANEL as i64, 1]));
    let is_kept = kept.is_some();
    let packed = packed.or(kept.as_ref().map(|kept| kept.panels));
    // SAFETY: the table has an entry for each problem, and one more if it holds their starts.
    let entry =
        |table: Operand, at: i64| unsafe { *call.buffer::<i64>(table.buffer).add(at as usize) };
    let depth = match groups {
        Some(Groups::Sums { starts }) => entry(starts, batch) * k / batch,
        _ => k,
    };
    // With few rows, the time goes on reading the other operand.
    let (problems, work) =
        (splits * batch, (batch * m.max(8) * n.max(8)).saturating_mul(depth / 2 + 1));
    let ([unit, run], threads) = (units(gather), ceil_div(call.threads_for(work), problems));
    // SAFETY: it reads nothing.
    let padding = round_up(m, unsafe { columns_at_once(call.isa) } as i64) - m;
    // Packing a matrix that lies by columns would cost more than some rows' products with it.
    let is_turned = (2 * FEW + 1..=TURNED).contains(&m)
        && padding < ROWS as i64
        && n >= 2 * m
        && b.strides[0] == 1
        && gather.is_none()
        && packed.is_none();
    let (height, width) = match is_turned {
        true => (m, tile_shape([n, 1, depth], unit, threads).0),
        false => tile_shape([m, n, depth], unit, threads),
    };
    let (down, across) = (ceil_div(m, height), ceil_div(n, width));
    let task = |number| {
        let problem = number / (down * across);
        let (left, right, inner) = match groups {
            Some(Groups::Rows { owners, matrices }) => match entry(owners, problem).max(0) {
                owner if owner < matrices => (problem, owner, 0..k),
                _ => (problem, 0, 0..0),
            },
            Some(Groups::Sums { starts }) => {
                (0, 0, entry(starts, problem) * k..entry(starts, problem + 1) * k)
            }
            None => (
                problem % batch,
                problem % batch,
                piece(problem / batch, ceil_div(k / run, splits) * run, k),
            ),
        };
        Task {
            call,
            body,
            a: a.of(call, left),
            b: b.of(call, right),
            first_line: unpack.map_or(0, |own| right * if own.is_transposed { n } else { k }),
            gather,
            unpack,
            quantised: quantised.as_ref().filter(|_| m <= MOST_VECTORS as i64 && splits == 1),
            packed,
            is_kept,
            touched,
            batch: problem % batch,
            first_row: problem * m,
            rows: piece(number / across % down, height, m),
            cols: piece(number % across, width, n),
            inner,
        }
    };
    let count = problems * down * across;
    call.for_each(count, work, &|number| {
        let next = (number + 1 < count).then(|| task(number + 1));
        // SAFETY: the tile is within the operands, and no other task has its points.
        unsafe {
            match is_turned {
                true => task(number).run_turned(next),
                false => task(number).run(m, n, next.as_ref()),
            }
        }
    });
}

impl Task<'_> {
    /// The method depends on the whole problem's size and not the tile's, which threads change.
    /// This thread is likely to do `next` afterwards.
    unsafe fn run(&self, m: i64, n: i64, next: Option<&Task>) {
        let Task { call, a, b, ref rows, ref cols, ref inner, .. } = *self;
        let (width, length) = (span(cols), span(inner));
        let is_few = |count| count <= FEW && self.gather.or(self.unpack).is_none() && !self.is_kept;
        // SAFETY: every block is within the tile's part of its operand.
        with_scratch(|[sums, left, right, strips, panels, ..]| unsafe {
            let all = span(rows) * width;
            if length == 0 {
                sized(sums, all).fill(0.0);
            } else if let Some(weights) = self.quantised {
                let lines = self.first_line + cols.start..self.first_line + cols.end;
                weights.dots(call, &lines, a.copy(rows, inner, left), length, sized(sums, all));
            } else if let Some(unpack) = self.unpack.filter(|own| own.is_transposed && m <= FEW) {
                let (vectors, sums) = (a.copy(rows, inner, left), sized(sums, all));
                for few in pieces(cols, TOGETHER as i64) {
                    let (count, sums) =
                        (span(&few), &mut sums[(few.start - cols.start) as usize..]);
                    let start = unpack.block(self, inner.clone(), few, right).start.cast();
                    let matrix = Rows { start, dtype: DType::F32, count, pitch: length as isize };
                    dots(call.isa, matrix, vectors, length, sums, [1, width]);
                }
            } else if let Some(matrix) = b.transposed().rows(cols, inner).filter(|_| is_few(m)) {
                let sums = sized(sums, all);
                dots(call.isa, matrix, a.copy(rows, inner, left), length, sums, [1, width]);
            } else if let Some(matrix) = a.rows(rows, inner).filter(|_| is_few(n)) {
                let vectors = b.transposed().copy(cols, inner, right);
                dots(call.isa, matrix, vectors, length, sized(sums, all), [width, 1]);
            } else if let Some(matrix) =
                b.rows(inner, cols).filter(|_| m > 1 && is_few(m) && n >= WIDE)
            {
                weigh_rows(call.isa, matrix, a.copy(rows, inner, left), sized(sums, all), right);
            } else {
                let is_flat = m <= ROWS as i64
                    && self.packed.is_none()
                    && !self.unpack.is_some_and(|own| own.is_transposed);
                let scratch = [sums, left, right, strips, panels];
                return self.run_blocked(is_flat, next, scratch, &mut |rows, sums| {
                    self.finish(rows, sums)
                });
            }
            self.finish(rows.clone(), sized(sums, all));
        });
    }

    /// Makes the transpose of the tile, so that the right operand is read where it lies.
    unsafe fn run_turned(&self, next: Option<Task>) {
        let (height, width) = (span(&self.rows), span(&self.cols));
        // SAFETY: they are the same blocks of the same operands.
        with_scratch(|[results, sums, left, right, strips, panels, ..]| unsafe {
            let results = sized(results, height * width);
            let mut keep = |cols: Range<i64>, sums: &[f32]| {
                let results = &mut results[(cols.start - self.cols.start) as usize..];
                transpose(self.call.isa, &sums[..span(&cols) * height], height, results, width);
            };
            if self.inner.is_empty() {
                results.fill(0.0);
            } else {
                let (next, scratch) =
                    (next.map(|next| next.turned()), [sums, left, right, strips, panels]);
                self.turned().run_blocked(false, next.as_ref(), scratch, &mut keep);
            }
            self.finish(self.rows.clone(), results);
        });
    }

    fn turned(&self) -> Self {
        Task {
            a: self.b.transposed(),
            b: self.a.transposed(),
            gather: self.unpack.map(|own| Gather { is_transposed: !own.is_transposed, ..own }),
            unpack: None,
            touched: &[],
            rows: self.cols.clone(),
            cols: self.rows.clone(),
            ..self.clone()
        }
    }

    /// Gives `finish` each strip of rows with its sums.
    unsafe fn run_blocked(
        &self,
        is_flat: bool,
        next: Option<&Task>,
        [sums, left, right, packed_left, packed_right]: [&mut Vec<f32>; 5],
        finish: &mut dyn FnMut(Range<i64>, &[f32]),
    ) {
        let Task { call, a, ref rows, ref cols, ref inner, .. } = *self;
        let (length, [unit, run]) = (span(inner) as i64, units(self.gather));
        let depth = if is_flat { STREAMS } else { even_depth(length) };
        let (height, depth) = (round_up(STRIP, unit), round_up(round_up(depth, 8), run));
        // Sums that no later part adds to can make way for the next strip's.
        let kept = if length > depth { span(cols) } else { 0 };
        let sums = sized(sums, span(rows) * kept + height as usize * span(cols));
        for part in pieces(inner, depth) {
            let is_last = part.end == inner.end;
            let coming = match next.filter(|_| is_last) {
                Some(next) => Some((next, cut(&next.inner, next.inner.start, depth))),
                None => (!is_last).then(|| (self, cut(inner, part.end, depth))),
            };
            // SAFETY: every block is within its operand, and is used before its scratch is reused.
            unsafe {
                let panels = self.panels(part.clone(), is_flat, [right, packed_right]);
                for strip in pieces(rows, height) {
                    let mut wanted = self.wanted_during(&strip, &part, height, coming.as_ref());
                    let sums = &mut sums[(strip.start - rows.start) as usize * kept..];
                    let block = match self.gather {
                        Some(gather) => gather.block(self, strip.clone(), part.clone(), left),
                        None => a.block(strip.clone(), part.clone(), left),
                    };
                    let (block, add) = (Strips::of(block, packed_left), part.start != inner.start);
                    multiply_panels(call.isa, block, panels, sums, add, &mut wanted);
                    if is_last {
                        finish(strip, sums);
                    }
                }
            }
        }
    }

    /// What will be read after a strip: the next of the left operand, whatever the body touches,
    /// and a share of the right operand's block for the `coming` part.
    fn wanted_during(
        &self,
        strip: &Range<i64>,
        part: &Range<i64>,
        height: i64,
        coming: Option<&(&Task, Range<i64>)>,
    ) -> Wanted {
        const WHOLE: [i64; 2] = [0, 1];
        let mut wanted = Wanted::default();
        let left = match coming {
            _ if strip.end < self.rows.end => Some((self, strip.end, part)),
            coming => coming.map(|(task, part)| (*task, task.rows.start, part)),
        };
        if let Some((task, first, part)) = left.filter(|_| self.gather.is_none()) {
            task.a.want([cut(&task.rows, first, height), part.clone()], WHOLE, &mut wanted);
        }
        for matrix in self.touched.iter().filter(|_| part.end == self.inner.end) {
            let rows = self.first_row + strip.start..self.first_row + strip.end;
            matrix.of(self.call, 0).want([rows, self.cols.clone()], WHOLE, &mut wanted);
        }
        let shares = ceil_div(span(&self.rows) as i64, height).min(LEAD);
        let share = shares - ceil_div(self.rows.end - strip.start, height);
        // What a loop keeps is in the last cache, from which the processor streams it faster unasked.
        let is_asked_for = share >= 0 && self.unpack.is_none() && !self.is_kept;
        if let Some((task, part)) = coming.filter(|_| is_asked_for) {
            let (right, block) = match task.packed {
                Some(packed) => (packed, task.packed_block(part)),
                None => (task.b, [part.clone(), task.cols.clone()]),
            };
            right.want(block, [share, shares], &mut wanted);
        }
        wanted
    }

    /// The tile's panels, and the elements of each that a part of the inner axis has.
    fn packed_block(&self, part: &Range<i64>) -> [Range<i64>; 2] {
        let (panel, pairs) = (PANEL as i64, ceil_div(self.cols.end, PAIR as i64));
        [self.cols.start / panel..2 * pairs, part.start * panel..part.end * panel]
    }

    /// Part of the right operand, which may use the scratch vectors until they are next lent.
    unsafe fn panels(
        &self,
        part: Range<i64>,
        is_flat: bool,
        scratch: [&mut Vec<f32>; 2],
    ) -> Panels {
        let [converted, panels] = scratch;
        // SAFETY: the part and the tile's columns are within the operand.
        unsafe {
            if let Some(packed) = self.packed {
                let [own, elements] = self.packed_block(&part);
                return Panels::packed(packed.block(own, elements, converted), span(&self.cols));
            }
            let block = match self.unpack {
                Some(unpack) => unpack.block(self, part, self.cols.clone(), converted),
                None => self.b.block(part, self.cols.clone(), converted),
            };
            let in_place = Panels::in_place(block).filter(|_| is_flat);
            in_place.unwrap_or_else(|| Panels::pack(self.call.isa, block, panels))
        }
    }

    unsafe fn finish(&self, rows: Range<i64>, sums: &[f32]) {
        let rows = self.first_row + rows.start..self.first_row + rows.end;
        // SAFETY: the points are this task's.
        unsafe { (self.body)(self.call, &Tile::with_results(rows, self.cols.clone(), sums)) }
    }
}

impl Gather {
    /// # Safety
    /// The block must be whole runs of the operand, and `scratch` must outlive the view's last use.
    unsafe fn block(
        self,
        task: &Task,
        rows: Range<i64>,
        cols: Range<i64>,
        scratch: &mut Vec<f32>,
    ) -> View {
        let (rows, cols) = if self.is_transposed { (cols, rows) } else { (rows, cols) };
        let rows = task.first_line + rows.start..task.first_line + rows.end;
        let shape = [span(&rows), span(&cols)];
        let room = sized(scratch, shape[0] * shape[1]);
        let tile =
            Tile::with_room(rows, cols.start / self.run..cols.end / self.run, task.batch, room);
        // SAFETY: the room is the tile's size.
        unsafe { (self.fill)(task.call, &tile) };
        let view = View::dense(room, shape);
        if self.is_transposed { view.transposed() } else { view }
    }
}

/// The left operand is cut in multiples of these many rows and columns.
fn units(gather: Option<Gather>) -> [i64; 2] {
    match gather {
        Some(Gather { run, is_transposed: true, .. }) => [run, 1],
        _ => [2, gather.map_or(1, |gather| gather.run)],
    }
}

/// Up to `length` of the range, from `start`.
fn cut(range: &Range<i64>, start: i64, length: i64) -> Range<i64> {
    start..range.end.min(start + length)
}

fn pieces(range: &Range<i64>, length: i64) -> impl Iterator<Item = Range<i64>> {
    range.clone().step_by(length as usize).map(move |start| cut(range, start, length))
}

fn round_up(length: i64, unit: i64) -> i64 {
    ceil_div(length, unit) * unit
}

/// The depth of the fewest equal parts of an inner axis.
fn even_depth(length: i64) -> i64 {
    ceil_div(length, ceil_div(length, DEPTH))
}

/// Tiles as large as will keep `threads` evenly busy. Cutting between rows comes last, since each
/// part then packs the same columns.
fn tile_shape([m, n, k]: [i64; 3], unit: i64, threads: i64) -> (i64, i64) {
    let side = |length, pieces, unit| round_up(ceil_div(length, pieces), unit);
    let widest = if m <= FEW { 2 * WIDTH } else { (BLOCK / even_depth(k.max(1))).min(WIDTH) };
    let (mut down, mut across) =
        (ceil_div(m, HEIGHT), ceil_div(n, widest / PAIR as i64 * PAIR as i64));
    // Where results far outweigh what is packed, a thread does best to keep to its own rows of them.
    if m >= threads * 2 * k.max(64) {
        down = ceil_div(down, threads) * threads;
    }
    loop {
        let (height, width) = (side(m, down, unit), side(n, across, PAIR as i64));
        let tiles = ceil_div(m, height) * ceil_div(n, width);
        let (is_short, is_narrow) = (height <= unit.max(STRIP / 2), width <= PAIR as i64);
        if tiles % threads == 0 || tiles >= 4 * threads || is_short && is_narrow {
            return (height, width);
        }
        *(if is_short || !is_narrow && 2 * width > height { &mut across } else { &mut down }) += 1;
    }
}
