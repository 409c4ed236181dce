//! The row skeleton: a team of threads takes a row through its reductions, stage by stage.
//!
//! A row that fits stays in registers. A longer one is walked once for each stage, from shared
//! memory where there is room for it.

use std::collections::BTreeMap;

use tensorweld_ir::kernel::{Kernel, Scalar, Store, ValueId};
use tensorweld_ir::loops::{Block, Loop, Place, Statement, Term, Type, Unroll};
use tensorweld_ir::target::Reduction;
use tensorweld_ir::{Expr, Var};

use crate::gpu::Gpu;
use crate::names::{binding, block_number, given, is_reversed, rank, team};
use crate::piece::{Family, Geometry, Members, Piece, THREADS};
use crate::print::stored_type;
use crate::reduce::{self, Pass, Then};
use crate::sliding::slide;
use crate::thread::Thread;
use crate::turns::turn_of;
use crate::vectors::{Vectors, choose_lanes};

/// The most elements of a row that one thread holds.
const MOST_HELD: i64 = 32;
/// The longest row of which a team can hold several.
const WIDEST_WINDOW: i64 = 4096;
/// Sliding over fewer rows than this, a team would mostly be warming up.
const SHORTEST_WALK: i64 = 16;
/// With wider vectors a window does not fit in registers.
const WINDOW_LANES: i64 = 4;

/// Into how many pieces to cut each line of a reduction.
pub fn pieces(Reduction { lines, length, across }: Reduction, gpu: Gpu) -> i64 {
    // What one block reads in about the time of a launch, and how many blocks there are anyway.
    let (piece, blocks) = if across { (512, lines / 8) } else { (8192, lines) };
    if length <= piece || blocks >= gpu.processors() {
        return 1;
    }
    let wanted = if across {
        (length / 256).min(8 * gpu.processors() / blocks.max(1))
    } else {
        (length / 4096).min(16_384)
    };
    // Pieces that need no padding keep the reduction fused with its producer.
    let is_even = |&splits: &i64| length % (splits * if across { 1 } else { 8 }) == 0;
    (wanted..2 * wanted).chain((wanted / 3 + 2..wanted).rev()).find(is_even).unwrap_or(wanted)
}

/// How many partial sums a row kernel leaves for each column, if its rows fit in registers.
pub fn partials(rows: Expr, cols: Expr, reach: i64, gpu: Gpu) -> Option<Expr> {
    let width = cols.upper_bound();
    if reach > 0 {
        let fits = width <= WIDEST_WINDOW && reach <= gpu.tuning.constant("window_rows", 8);
        return fits.then(|| sliding_blocks(rows, cols, gpu).at_bounds().max(1).into());
    }
    let most = gpu.processors() * gpu.tuning.constant("partials", 2);
    let per_block = (2048 / width.max(1)).max(1);
    (width <= THREADS * MOST_HELD)
        .then(|| ((rows.at_bounds() + per_block - 1) / per_block).clamp(1, most).into())
}

/// Each team pays for warming up, so there are only as many as fit on the GPU at once.
fn sliding_blocks(rows: Expr, cols: Expr, gpu: Gpu) -> Expr {
    let per_block = (THREADS * WINDOW_LANES / cols.upper_bound().max(1)).max(1);
    let resident = if cols.upper_bound() > THREADS * WINDOW_LANES { 1 } else { 2 };
    rows.div_ceil(SHORTEST_WALK * per_block).least((resident * gpu.processors()).into())
}

/// How a block's threads are dealt out.
struct Teams {
    threads: i64,
    size: i64,
    items: i64,
    /// A thread's items are its whole share of the row.
    is_held: bool,
}

impl Teams {
    fn new(kernel: &Kernel, lanes: i64, across: bool, gpu: Gpu) -> Teams {
        let (rows, groups) =
            (kernel.rows.at_bounds(), kernel.cols.div_ceil(lanes).upper_bound().max(1));
        let items = |size: i64| (groups + size - 1) / size;
        if kernel.slides() {
            let size = ((groups as u64).next_power_of_two() as i64).min(2 * THREADS);
            return Teams { threads: size.max(THREADS), size, items: items(size), is_held: true };
        }
        // Across rows, a warp still has to cover whole sectors.
        let largest = if across { THREADS / 8 } else { THREADS };
        let comfortable = gpu.tuning.constant("row_elements", 16);
        // Short rows lie next to each other, so a warp reads a stretch of memory even in small teams. With
        // a warp for each, there would be too few loads in flight.
        let stretch = match kernel.partials {
            Expr::ZERO => (groups * lanes / gpu.tuning.constant("short_row_items", 6)).clamp(4, 32),
            _ => 32,
        };
        let mut size = 1;
        while size < largest && size < groups {
            let is_scattered = !across && size * lanes < stretch;
            let is_idle = rows * size < gpu.processors() * THREADS && kernel.partials == Expr::ZERO;
            if items(size) * lanes <= comfortable && !is_scattered && !is_idle {
                break;
            }
            size *= 2;
        }
        if items(size) * lanes <= MOST_HELD {
            return Teams { threads: THREADS, size, items: items(size), is_held: true };
        }
        let has_stages = kernel.stages().contains(&2);
        let threads = if has_stages && !across {
            gpu.tuning.constant("long_row_threads", 512)
        } else {
            THREADS
        };
        let items = gpu.tuning.constant("long_row_items", 4) * if lanes == 1 { 4 } else { 1 };
        Teams { threads, size: if across { size } else { threads }, items, is_held: false }
    }
}

pub fn piece(kernel: &Kernel, across: bool, gpu: Gpu) -> Piece {
    let lanes = match across {
        true => 1,
        false if kernel.slides() => choose_lanes(kernel, 1).min(WINDOW_LANES),
        false => choose_lanes(kernel, 1),
    };
    let teams = Teams::new(kernel, lanes, across, gpu);
    let vectors = Vectors::new(kernel, lanes, Var::Col);
    let item = Block::of(|item| {
        let base = if teams.is_held { 0.into() } else { Term::named("base") };
        item.define("group", base + Term::named("i") * teams.size + rank());
        item.define("count", vectors.count());
    });
    let (mut thread, mut run) = (Thread::new(&vectors, teams.items, item), Block::default());
    thread.read_fault(&mut run);

    let summed = kernel.column_sums();
    let lengths = [summed.len() as i64, teams.items, lanes];
    let sums = Place::array("sums", Type::F32, lengths.map(Term::from));
    // A window leaves no registers for the sums.
    let sum_bytes = teams.threads * ((lengths.iter().product::<i64>() + 3) / 4 * 16);
    let sums_are_shared = kernel.slides() && (1..=48 << 10).contains(&sum_bytes);
    if sums_are_shared {
        let function = format!("shared_sums<{}, {}, {lanes}>", summed.len(), teams.items);
        run.push(Statement::Let(
            sums.clone(),
            Term::call(function, [given("SUMS_AT")], Type::Opaque),
        ));
    } else if !summed.is_empty() {
        run.declare_zeroed(&sums);
    }

    let per_block = teams.threads / teams.size;
    let blocks = match (summed.is_empty(), kernel.slides()) {
        (false, _) => kernel.segments * kernel.partials,
        (true, true) => sliding_blocks(kernel.rows, kernel.cols, gpu),
        (true, false) => kernel.rows.div_ceil(per_block),
    };
    let mut row =
        Row { teams: &teams, sums: &sums, gpu, shared_bytes: 0, to_stash: BTreeMap::new() };
    let mut one_row = |block: &mut Block, first: Term, length: Expr| {
        let turn = block.define("turn", first + team());
        let has_row = block.define("has_row", turn.clone().lt(length));
        let own = Term::all([is_reversed(), has_row]).select(Term::from(length - 1) - &turn, turn);
        let earlier = || block_number() / kernel.partials * length;
        block.define("row", if kernel.segments == Expr::ONE { own } else { earlier() + own });
        row.passes(&mut thread, block);
    };
    if kernel.slides() {
        slide(&mut thread, &mut run, [blocks, per_block.into()], gpu, |thread, block| {
            row.passes(thread, block)
        });
    } else if summed.is_empty() {
        one_row(&mut run, block_number() * per_block, kernel.rows);
    } else {
        let unroll = Unroll::By(if kernel.stores.len() == summed.len() { 4 } else { 1 });
        let length = kernel.segment_rows();
        let part = if kernel.segments == Expr::ONE {
            block_number()
        } else {
            block_number() % kernel.partials
        };
        let header =
            Loop::new("first", part * per_block, length).step_by(kernel.partials * per_block);
        run.repeat(Loop { unroll, ..header }, |block, first| one_row(block, first, length));
    }

    let (mut members, mut shared_bytes) = (Members::new(kernel), row.shared_bytes);
    for (number, &buffer) in (0..).zip(&summed) {
        let partial = binding(kernel, buffer).offset(block_number() * kernel.cols);
        run.call("Threads::store_partial", [sums.at(number).get(), partial, kernel.cols.into()]);
        shared_bytes = shared_bytes.max(teams.threads * teams.items * lanes * 4);
    }
    if sums_are_shared {
        members.constants(&[("SUMS_AT", shared_bytes)]);
        shared_bytes += sum_bytes;
    }
    // Neighbouring threads take neighbouring rows, where those are what is adjacent in memory.
    let is_turned = turn_of(kernel).is_some_and(|turn| turn.step == kernel.cols);
    let across = across || (is_turned && teams.is_held && !kernel.slides() && teams.size >= 16);
    members.alias("Threads", format_args!("Team<{}, {}, {across}>", teams.threads, teams.size));
    members.procedure("run(int block)", &[], &run);
    let geometry = Geometry {
        threads: teams.threads,
        shared_bytes,
        is_sociable: teams.threads == THREADS && shared_bytes <= 32 << 10,
        resident: resident_blocks(&vectors, &teams),
        ..Geometry::light(blocks)
    };
    members.finish(Family::Light, geometry)
}

/// A row that is held from one pass to the next may need all of a multiprocessor's registers.
fn resident_blocks(vectors: &Vectors, teams: &Teams) -> i64 {
    let kernel = &vectors.kernel;
    let streams = kernel.ids().filter(|&id| vectors.varies(id).row && vectors.stream(id).is_some());
    let held = (streams.count() + kernel.column_sums().len()) as i64 * teams.items * vectors.lanes;
    let stages = kernel.stages();
    let is_kept = teams.is_held && kernel.point_roots().iter().any(|&id| stages[id as usize] > 0);
    if (is_kept && held > 100) || (kernel.slides() && teams.threads > THREADS) { 1 } else { 2 }
}

/// What a team does with one row.
struct Row<'a> {
    teams: &'a Teams,
    sums: &'a Place,
    gpu: Gpu<'a>,
    shared_bytes: i64,
    /// The loads that the next walk leaves in shared memory, each with its address there.
    to_stash: BTreeMap<ValueId, Term>,
}

impl Row<'_> {
    fn passes(&mut self, thread: &mut Thread, block: &mut Block) {
        let (vectors, kernel) = (thread.vectors, &thread.vectors.kernel);
        let (passes, stages) = (reduce::passes(kernel), kernel.stages());
        self.shared_bytes = self.teams.threads * reduce::shared_bytes(&passes);
        let all = Vec::from_iter(kernel.stores.iter().flat_map(Store::operands));
        if self.teams.is_held {
            thread.fetch(block, &all, kernel.rows != Expr::ONE);
        } else {
            let mut per_row = thread.needed(&all);
            per_row.retain(|&id| {
                vectors.is_load(id) && !vectors.varies(id).col && stages[id as usize] == 0
            });
            thread.compute(block, &per_row);
            if passes.len() + usize::from(!kernel.point_roots().is_empty()) > 1
                && self.teams.size == self.teams.threads
            {
                self.plan_stash(thread, &passes[0]);
            }
        }
        // A sliding kernel overwrites no operand, so it stores early and has less to hold.
        let due = |id: ValueId| if kernel.slides() { stages[id as usize] } else { passes.len() };
        for (stage, pass) in passes.iter().enumerate() {
            self.store(thread, block, &|id| due(id) == stage);
            reduce::reduce(thread, block, pass, |thread, block, roots, then| {
                self.walk(thread, block, roots, then)
            });
        }
        thread.compute(block, &kernel.row_roots());
        self.store(thread, block, &|id| due(id) == passes.len());
        let is_loaded = |own| {
            kernel
                .body
                .iter()
                .any(|value| matches!(value.op, Scalar::Load { buffer, .. } if buffer == own))
        };
        if kernel
            .stores
            .iter()
            .any(|store| matches!(*store, Store::Row { buffer, .. } if is_loaded(buffer)))
        {
            block.call("__syncthreads", []);
        }
        thread.store_rows(block, rank().equals(0));
    }

    /// Makes the point stores of the values that are due.
    fn store(&mut self, thread: &mut Thread, block: &mut Block, is_due: &dyn Fn(ValueId) -> bool) {
        let stores = thread
            .vectors
            .kernel
            .stores
            .iter()
            .filter(|store| !store.is_per_row() && is_due(store.value()));
        let (roots, sums) = (Vec::from_iter(stores.flat_map(Store::operands)), self.sums);
        let sum = |number: usize| Some(sums.at(number as i64).at(Term::named("i")));
        if !roots.is_empty() {
            self.walk(thread, block, &roots, &|thread, block| {
                thread.store_item(block, is_due, &sum)
            });
        }
    }

    /// Finds room in shared memory for what the first pass streams.
    fn plan_stash(&mut self, thread: &Thread, first: &Pass) {
        // Two blocks fit on an H100's multiprocessor; one fits on any.
        let (vectors, room) =
            (thread.vectors, if self.gpu.is_hopper() { 112 << 10 } else { 96 << 10 });
        let length = vectors.kernel.cols.div_ceil(16).upper_bound() * 16;
        for id in thread.needed(&reduce::operands(first)) {
            let dtype = vectors.dtype(id);
            let end = self.shared_bytes + length * dtype.size() as i64;
            if vectors.stream(id).is_some() && end <= room {
                let start = Term::call(
                    format!("shared_at<{}>", stored_type(dtype)),
                    [self.shared_bytes.into()],
                    Type::Pointer(dtype),
                );
                self.to_stash.insert(id, start.offset(Term::named("group") * vectors.lanes));
                self.shared_bytes = end;
            }
        }
    }

    /// Computes `roots` at each of the thread's points, and has `then` use them.
    fn walk(&mut self, thread: &mut Thread, block: &mut Block, roots: &[ValueId], then: Then) {
        if self.teams.is_held {
            return thread.for_items(block, roots, |thread, block| then(thread, block));
        }
        let vectors = thread.vectors;
        let mut per_row = thread.needed(roots);
        per_row.retain(|&id| !vectors.varies(id).col);
        thread.compute(block, &per_row);
        let header = Loop::new("base", 0, vectors.kernel.cols.div_ceil(vectors.lanes))
            .step_by(self.teams.items * self.teams.size);
        block.repeat(header, |block, _| {
            let mut inner = thread.clone();
            inner.fetch(block, roots, false);
            inner.for_items(block, roots, |inner, block| {
                for (address, pack) in self
                    .to_stash
                    .iter()
                    .filter_map(|(&id, address)| Some((address, inner.pack(id)?)))
                {
                    block.when(Term::from(0).lt(Term::named("count")), |block| {
                        block.store(address.clone(), pack.get())
                    });
                }
                then(inner, block);
            });
        });
        thread.stashed.append(&mut self.to_stash);
    }
}
