//! The row skeleton: a team of threads takes a row through its reductions, stage by stage.
//!
//! A row that fits stays in registers. A longer one is walked once for each stage, from shared
//! memory where there is room for it.

use std::collections::BTreeMap;

use tensorweld_ir::kernel::{Kernel, Scalar, Store, ValueId};
use tensorweld_ir::{BinaryOp, DType, Expr, ReduceOp, Var};

use crate::Tier;
use crate::body::{Body, choose_lanes};
use crate::piece::{Family, Geometry, Piece, THREADS};
use crate::scalar::{held_type, literal, stored_type};
use crate::target::{Gpu, PROCESSORS};
use crate::window::{begin_step, end_step};

/// The most elements of a row that one thread holds.
const MOST_HELD: i64 = 32;
/// The longest row of which a team can hold several.
pub const WIDEST_WINDOW: i64 = 4096;
/// Sliding over fewer rows than this, a team would mostly be warming up.
const SHORTEST_WALK: i64 = 16;
/// With wider vectors a window does not fit in registers.
const WINDOW_LANES: i64 = 4;

/// How many strips a row kernel sums its columns in, if a row fits in registers.
pub fn strips(rows: Expr, cols: Expr, gpu: Gpu) -> Option<Expr> {
    let (rows, cols) = (rows.typical(), cols.most());
    let most = PROCESSORS * gpu.tuning.constant("strips", 2);
    let per_block = (2048 / cols.max(1)).max(1);
    (cols <= THREADS * MOST_HELD)
        .then(|| ((rows + per_block - 1) / per_block).clamp(1, most).into())
}

/// Each team pays for warming up, so there are only as many as fit on the GPU at once.
pub fn sliding_blocks(rows: Expr, cols: Expr) -> Expr {
    let per_block = (THREADS * WINDOW_LANES / cols.most().max(1)).max(1);
    let resident = if cols.most() > THREADS * WINDOW_LANES { 1 } else { 2 };
    rows.div_ceil(SHORTEST_WALK * per_block).least((resident * PROCESSORS).into())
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
        let (rows, groups) = (kernel.rows.typical(), kernel.cols.div_ceil(lanes).most().max(1));
        let items = |size: i64| (groups + size - 1) / size;
        if kernel.slides() {
            let size = ((groups as u64).next_power_of_two() as i64).min(2 * THREADS);
            return Teams { threads: size.max(THREADS), size, items: items(size), is_held: true };
        }
        // Across rows, a warp still has to cover whole sectors.
        let largest = if across { THREADS / 8 } else { THREADS };
        let comfortable = gpu.tuning.constant("row_elements", 16);
        let mut size = 1;
        while size < largest && size < groups {
            let is_scattered = !across && size * lanes < 32;
            let is_idle = rows * size < PROCESSORS * THREADS && kernel.strips == Expr::ZERO;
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
    let mut body = Body::new(kernel, lanes, Var::Col);
    let (sums, rows) = (body.column_sums(), body.out.size(kernel.rows));
    let per_block = teams.threads / teams.size;
    body.out.constants(&[("LANES", lanes), ("ITEMS", teams.items), ("SIZE", teams.size)]);
    body.out.line(format!("using Threads = Team<{}, SIZE, {across}>;", teams.threads));
    body.out.open("TW_INLINE void run(int block) const");
    body.read_fault();
    let base = if teams.is_held { "" } else { "base + " };
    body.item = format!(
        "const Index group = {base}i * SIZE + Threads::rank(); const int count = {};",
        body.count()
    );
    // A window leaves no registers for the sums.
    let sum_bytes = teams.threads * ((sums.len() as i64 * teams.items * lanes + 3) / 4 * 16);
    let sums_are_shared = kernel.slides() && (1..=48 << 10).contains(&sum_bytes);
    if sums_are_shared {
        body.out.line(format!(
            "struct __align__(16) Sums {{ float all[{}][ITEMS][LANES]; }};",
            sums.len()
        ));
        body.out.line(
            "auto& sums = (((Sums*)(ptx::dynamic_shared() + SUMS_AT))[threadIdx.x] = {}).all;",
        );
    } else if !sums.is_empty() {
        body.out.line(format!("float sums[{}][ITEMS][LANES] = {{}};", sums.len()));
    }
    let blocks = match (sums.is_empty(), kernel.slides()) {
        (false, _) => kernel.strips,
        (true, true) => sliding_blocks(kernel.rows, kernel.cols),
        (true, false) => kernel.rows.div_ceil(per_block),
    };
    if kernel.slides() {
        begin_step(&mut body, blocks * per_block, gpu);
    } else {
        if sums.is_empty() {
            body.out.open("");
            body.out.line("const Index first = (Index)block * Threads::ROWS;");
        } else {
            let step = body.out.size(blocks * per_block);
            let unroll = if kernel.stores.len() == sums.len() { 4 } else { 1 };
            body.out.line(format!("_Pragma(\"unroll {unroll}\")"));
            body.out.open(format!(
                "for (Index first = block * Threads::ROWS; first < {rows}; first += {step})"
            ));
        }
        body.out.line("const Index turn = first + Threads::row();");
        body.out.line(format!("const bool has_row = turn < {rows};"));
        body.out
            .line(format!("const Index row = is_reversed && has_row ? {rows} - 1 - turn : turn;"));
    }

    let mut row = Row { body, teams: &teams, shared_bytes: 0, to_stash: Vec::new() };
    row.stages(gpu.tier);
    let Row { mut body, mut shared_bytes, .. } = row;
    end_step(&mut body);
    body.out.close();
    for (number, buffer) in sums.iter().enumerate() {
        let cols = body.out.size(kernel.cols);
        body.out.line(format!(
            "Threads::store_strip(sums[{number}], b{buffer} + block * {cols}, {cols});"
        ));
        shared_bytes = shared_bytes.max(teams.threads * teams.items * lanes * 4);
    }
    body.out.close();
    if sums_are_shared {
        body.out.constants(&[("SUMS_AT", shared_bytes)]);
        shared_bytes += sum_bytes;
    }
    let is_sociable = teams.threads == THREADS && shared_bytes <= 32 << 10;
    let streams = (0..kernel.body.len())
        .filter(|&id| body.by_row[id] && body.stream(id as ValueId).is_some());
    let held = (streams.count() + sums.len()) as i64 * teams.items * lanes;
    let stages = kernel.stages();
    let is_kept = teams.is_held && body.point_roots().iter().any(|&id| stages[id as usize] > 0);
    let resident =
        if (is_kept && held > 100) || (kernel.slides() && teams.threads > THREADS) { 1 } else { 2 };
    let geometry = Geometry {
        threads: teams.threads,
        shared_bytes,
        is_sociable,
        resident,
        ..Geometry::light(blocks)
    };
    body.out.finish(Family::Light, geometry)
}

struct Row<'k> {
    body: Body<'k>,
    teams: &'k Teams,
    shared_bytes: i64,
    /// The loads that the next walk leaves in shared memory, each with its place there.
    to_stash: Vec<(ValueId, String)>,
}

/// A stage's reductions, gathered by operation and type, each with its operand.
pub type Reductions = BTreeMap<(ReduceOp, DType), Vec<(ValueId, ValueId)>>;

impl Row<'_> {
    fn stages(&mut self, tier: Tier) {
        let kernel = self.body.kernel.clone();
        let stages = reductions_by_stage(&kernel);
        let batches = stages.iter().flatten();
        let widest = batches.map(|((_, dtype), members)| members.len() * dtype.size()).max();
        self.shared_bytes = self.teams.threads * widest.unwrap_or(0) as i64;

        let (points, all): (_, Vec<_>) =
            (self.body.point_roots(), kernel.stores.iter().flat_map(Store::operands).collect());
        if self.teams.is_held {
            self.body.fetch(&all, kernel.rows != Expr::ONE);
        } else {
            let mut per_row = self.body.needed(&all);
            per_row.retain(|&id| {
                !self.body.by_col[id as usize] && matches!(self.body.op(id), Scalar::Load { .. })
            });
            per_row.retain(|&id| kernel.stages()[id as usize] == 0);
            self.body.compute(&per_row);
            if stages.len() + usize::from(!points.is_empty()) > 1
                && self.teams.size == self.teams.threads
            {
                self.plan_stash(stages.first(), tier);
            }
        }
        let stage_of = kernel.stages();
        // A sliding kernel overwrites no operand, so it stores early and has less to hold.
        let due = |id: ValueId| if kernel.slides() { stage_of[id as usize] } else { stages.len() };
        let store = |row: &mut Row, stage: usize| {
            let is_due = |id: ValueId| due(id) == stage;
            let stores = kernel
                .stores
                .iter()
                .filter(|store| !matches!(store, Store::Row { .. }) && is_due(store.value()));
            let roots: Vec<ValueId> = stores.flat_map(Store::operands).collect();
            let write =
                |body: &mut Body| body.store_some(&is_due, &|number| format!("sums[{number}][i]"));
            if !roots.is_empty() {
                walk(&mut row.body, row.teams, &mut row.to_stash, &roots, &write);
            }
        };
        for (stage, reductions) in stages.iter().enumerate() {
            store(self, stage);
            reduce(&mut self.body, reductions, |body, roots, then| {
                walk(body, self.teams, &mut self.to_stash, roots, then)
            });
        }
        let row_stores = kernel.stores.iter().filter(|store| matches!(store, Store::Row { .. }));
        self.body.compute(&row_stores.clone().flat_map(Store::operands).collect::<Vec<_>>());
        store(self, stages.len());
        let is_loaded = |own| {
            kernel.body.iter().any(|v| matches!(v.op, Scalar::Load { buffer, .. } if buffer == own))
        };
        if row_stores
            .clone()
            .any(|store| matches!(*store, Store::Row { buffer, .. } if is_loaded(buffer)))
        {
            self.body.out.line("__syncthreads();");
        }
        self.body.store_rows("Threads::rank() == 0");
    }

    /// Finds room in shared memory for what the first stage streams.
    fn plan_stash(&mut self, first: Option<&Reductions>, tier: Tier) {
        // Two blocks fit on an H100's multiprocessor; one fits on any.
        let room = if tier == Tier::Sm90a { 112 << 10 } else { 96 << 10 };
        let operands: Vec<ValueId> =
            first.into_iter().flatten().flat_map(|(_, all)| all).map(|pair| pair.1).collect();
        let length = self.body.kernel.cols.div_ceil(16).most() * 16;
        for id in self.body.needed(&operands) {
            let dtype = self.body.dtype(id);
            let end = self.shared_bytes + length * dtype.size() as i64;
            if self.body.stream(id).is_some() && end <= room {
                let start = format!("(ptx::dynamic_shared() + {})", self.shared_bytes);
                self.to_stash
                    .push((id, format!("({}*){start} + group * LANES", stored_type(dtype))));
                self.shared_bytes = end;
            }
        }
    }
}

/// Computes `roots` at each of the thread's points, and has `then` use them.
fn walk(
    body: &mut Body,
    teams: &Teams,
    to_stash: &mut Vec<(ValueId, String)>,
    roots: &[ValueId],
    then: &dyn Fn(&mut Body),
) {
    if teams.is_held {
        return body.for_items(roots, true, then);
    }
    let mut per_row = body.needed(roots);
    per_row.retain(|&id| !body.by_col[id as usize]);
    body.compute(&per_row);
    let (outside, groups) =
        (body.scope.clone(), body.out.size(body.kernel.cols.div_ceil(body.lanes)));
    body.out.line("_Pragma(\"unroll 1\")");
    body.out.open(format!("for (Index base = 0; base < {groups}; base += ITEMS * SIZE)"));
    body.fetch(roots, false);
    body.for_items(roots, true, |body| {
        for (id, place) in to_stash.iter() {
            body.out.line(format!("if (count > 0) {}.write({place});", body.pack(*id)));
        }
        then(body);
    });
    body.out.close();
    body.stashed.append(to_stash);
    body.scope = outside;
}

pub fn reductions_by_stage(kernel: &Kernel) -> Vec<Reductions> {
    let mut stages: BTreeMap<usize, Reductions> = BTreeMap::new();
    for ((id, value), stage) in (0..).zip(&kernel.body).zip(kernel.stages()) {
        if let Scalar::RowReduce(op, operand) = value.op {
            stages
                .entry(stage)
                .or_default()
                .entry((op, value.dtype))
                .or_default()
                .push((id, operand));
        }
    }
    stages.into_values().collect()
}

/// Defines a stage's reductions. `walk` visits the thread's points, as the function of that name does.
pub fn reduce(
    body: &mut Body,
    reductions: &Reductions,
    walk: impl FnOnce(&mut Body, &[ValueId], &dyn Fn(&mut Body)),
) {
    let name = |members: &[(ValueId, ValueId)]| format!("r{}", members[0].0);
    for (&(op, dtype), members) in reductions {
        let identities = vec![literal(op.identity(dtype)); members.len()].join(", ");
        body.out.line(format!("{} {}[] = {{{identities}}};", held_type(dtype), name(members)));
    }
    let operands: Vec<ValueId> =
        reductions.values().flatten().map(|&(_, operand)| operand).collect();
    walk(body, &operands, &|body| {
        for (&(op, _), members) in reductions {
            for (number, &(id, operand)) in members.iter().enumerate() {
                body.now = body.window.lag(id);
                accumulate(body, op, &format!("{}[{number}]", name(members)), operand);
            }
        }
    });
    for ((op, _), members) in reductions {
        body.out.line(format!("Threads::reduce<{op:?}>({});", name(members)));
        for (number, &(id, _)) in members.iter().enumerate() {
            body.define(id, &format!("{}[{number}]", name(members)));
        }
    }
}

/// Takes an item's lanes of `operand` into `result`. A product with no other use is not rounded.
pub fn accumulate(body: &mut Body, op: ReduceOp, result: &str, operand: ValueId) {
    let kernel = &body.kernel;
    let has_lane = if kernel.cols.is_multiple_of(body.lanes) { "count > 0" } else { "l < count" };
    let users = kernel
        .body
        .iter()
        .flat_map(|value| value.op.operands())
        .chain(kernel.stores.iter().map(Store::value));
    let is_fused = (op, body.dtype(operand)) == (ReduceOp::Sum, DType::F32)
        && users.filter(|&id| id == operand).count() == 1;
    let value = match *body.op(operand) {
        Scalar::Binary(BinaryOp::Mul, a, b) if is_fused => {
            format!("fmaf({}, {}, {result})", body.name(a), body.name(b))
        }
        _ => format!("{op:?}::of({result}, {})", body.name(operand)),
    };
    body.out.line(format!("EACH(l, LANES) if ({has_lane}) {result} = {value};"));
}
