//! A kernel's body: the loops over one tile.

use tensorweld_ir::kernel::{Kernel, Skeleton, ValueId, Window};
use tensorweld_ir::loops::window::{Channels, Tiling};
use tensorweld_ir::loops::{Block, Loop, Term, Type};
use tensorweld_ir::{DType, Expr, Var};

use crate::lanes::Lanes;
use crate::names::{Variables, given, over_tile};
use crate::passes::{self, Action, Scope, Sink};
use crate::runs::{Level, Runs, each_lane};
use crate::{direct, dots, scan};

/// The runtime never cuts a map's rows of this length, so the compiler can be told their bounds.
const UNCUT: i64 = 256;

pub fn tiling(window: &Window) -> Tiling<'_> {
    /// With more, the addresses of their terms do not fit in registers.
    const MOST_WINDOWS: i64 = 4;
    Tiling::new(window, MOST_WINDOWS)
}

pub fn lower(kernel: &Kernel) -> Block {
    let kernel = match kernel.skeleton {
        Skeleton::Matvec { .. } => &dots::without_matrices(kernel),
        _ => kernel,
    };
    let across = match &kernel.skeleton {
        Skeleton::Map => kernel.cols == Expr::ONE,
        Skeleton::Row { across } => *across,
        Skeleton::Scan(scan) => scan.across,
        _ => false,
    };
    let lanes = Lanes::split(kernel, if across { Var::Row } else { Var::Col });
    let (runs, mut block) = (Runs::new(&lanes, across), Block::default());
    let scope = prologue(&runs, &mut block);
    match &kernel.skeleton {
        Skeleton::Scan(own) if across => {
            scan::across(&runs, &mut block, own, tile_bounds("rows"), scope)
        }
        Skeleton::Scan(own) => scan::along(&runs, &mut block, own, scope),
        _ if across => side_by_side(&runs, &mut block, scope),
        Skeleton::Row { .. } | Skeleton::Matvec { .. } => row_by_row(runs, &mut block, scope),
        Skeleton::Window(window) => windowed(runs, &mut block, window, scope),
        _ => pointwise(runs, &mut block, &passes::stores(&lanes.kernel, false), scope),
    }
    block
}

/// Fills a tile's room with the last of the map's values. An accumulator is what the room held.
pub fn lower_fill(map: &Kernel) -> Block {
    let lanes = Lanes::split(map, Var::Col);
    let (mut runs, mut block) = (Runs::new(&lanes, false), Block::default());
    let place = [Term::named("row"), Term::named("at")];
    let first = Term::call("tile.accumulator_at", place, Type::Pointer(DType::F32));
    runs.accumulators = vec![first.offset(Term::named("i")).load()];
    block.define("batch", given("tile.batch"));
    let mut scope = prologue(&runs, &mut block);
    let sink = Sink { value: map.body.len() as ValueId - 1, action: Action::Fill };
    block.repeat(over_tile("row", "rows"), |block, _| {
        runs.pass(block, &[sink], tile_bounds("cols"), &mut scope)
    });
    block
}

fn tile_bounds(axis: &str) -> [Term; 2] {
    let Loop { start, end, .. } = over_tile("", axis);
    [start, end]
}

fn prologue(runs: &Runs, block: &mut Block) -> Scope {
    let kernel = runs.kernel;
    runs.variables.define_bindings(block);
    for buffer in kernel.column_sums() {
        let sums = block.define(
            format!("sums{buffer}"),
            runs.variables.binding(buffer).offset(given("tile.partial") * kernel.cols),
        );
        block.repeat(Loop::new("col", 0, kernel.cols), |block, col| {
            block.store(sums.offset(col), Term::zero(Type::F32))
        });
    }
    let [first, end] = tile_bounds("rows");
    block.return_unless(first.lt(end));
    if direct::writes_only_state(kernel) {
        block.return_unless(Term::given("call.healthy", Type::BOOL));
    }
    let mut scope = Scope::new();
    let shared = Vec::from_iter(kernel.ids().filter(|&id| runs.levels[id as usize] == Level::Tile));
    runs.define(block, &shared, Level::Tile, &mut scope);
    scope
}

/// Maps, and the epilogues of matmuls and scatters.
fn pointwise(mut runs: Runs, block: &mut Block, sinks: &[Sink], mut scope: Scope) {
    let is_map = runs.kernel.skeleton == Skeleton::Map;
    let bounds = if is_map && runs.kernel.cols.upper_bound() <= UNCUT {
        [0.into(), runs.kernel.cols.into()]
    } else {
        tile_bounds("cols")
    };
    block.repeat(over_tile("row", "rows"), |block, row| {
        runs.define(block, &passes::roots(sinks), Level::Outer, &mut scope);
        runs.clone().each_run(block, bounds, |block| {
            if !is_map {
                let first = Term::call(
                    "tile.accumulator_at",
                    [row, Term::named("at")],
                    Type::Pointer(DType::F32),
                );
                runs.accumulators =
                    vec![block.define("accumulator", first).offset(Term::named("i")).load()];
            }
            runs.run(block, sinks, &mut scope);
        });
    });
}

fn start_totals(runs: &Runs, block: &mut Block, sinks: &[Sink]) {
    for (op, total) in passes::totals(sinks) {
        let dtype = runs.kernel.dtype(total);
        runs.start(block, &runs.total(total), Term::literal(op.identity(dtype), dtype));
    }
}

/// For each row, a pass over its columns for each stage of reductions, and one to store.
fn row_by_row(mut runs: Runs, block: &mut Block, mut scope: Scope) {
    let (kernel, dots) = (runs.kernel, dots::with_routines(runs.kernel));
    let mut all = passes::reductions(kernel, &Vec::from_iter(dots.iter().map(|dot| dot.total)));
    dots::share_vectors(&runs, block, &dots, &mut scope);
    all.push(passes::stores(kernel, false));
    let slots =
        passes::plan_keeping(kernel, &mut all, |id| runs.levels[id as usize] == Level::Lane);
    if slots > 0 {
        block.define(
            "scratch",
            Term::call(
                "RowScratch::new",
                [(slots as i64).into(), kernel.cols.into()],
                Type::Opaque,
            ),
        );
    }
    dots::each_row(runs.variables, block, &dots, |block| {
        scope.extend(dots.iter().map(|dot| dot.total));
        for sinks in all.iter().filter(|sinks| !sinks.is_empty()) {
            start_totals(&runs, block, sinks);
            runs.pass(block, sinks, [0.into(), kernel.cols.into()], &mut scope);
            scope.extend(passes::totals(sinks).into_iter().map(|(_, total)| total));
            let keeps = sinks.iter().filter(|sink| matches!(sink.action, Action::Keep { .. }));
            runs.kept.extend(keeps.map(|sink| sink.value));
        }
        let sinks = passes::stores(kernel, true);
        runs.define(block, &passes::roots(&sinks), Level::Outer, &mut scope);
        sinks.iter().for_each(|sink| runs.finish_point(block, sink, runs.term(sink)));
    });
}

/// For each run of rows, the same passes, with one total for each lane.
fn side_by_side(runs: &Runs, block: &mut Block, mut scope: Scope) {
    let kernel = runs.kernel;
    runs.each_run(block, tile_bounds("rows"), |block| {
        let all =
            passes::reductions(kernel, &[]).into_iter().chain([passes::stores(kernel, false)]);
        for sinks in all.filter(|sinks| !sinks.is_empty()) {
            start_totals(runs, block, &sinks);
            block.repeat(Loop::new("col", 0, kernel.cols), |block, _| {
                runs.run(block, &sinks, &mut scope.clone())
            });
        }
        runs.run(block, &passes::stores(kernel, true), &mut scope);
    });
}

/// The tile's rows count units of the window's tiling.
fn windowed(runs: Runs, block: &mut Block, window: &Window, mut scope: Scope) {
    let (tiling, sinks) = (tiling(window), passes::stores(runs.kernel, false));
    block.repeat(over_tile("unit", "rows"), |block, number| {
        let unit = tiling.locate(block, number);
        runs.each_run(block, [0.into(), runs.kernel.cols.into()], |block| {
            let totals =
                tiling.accumulate(runs.kernel, block, &unit, given("RUN as i64"), &runs.variables);
            let items =
                unit.rows.iter().fold(Term::from(tiling.items()), |items, rows| items.min(rows));
            block.repeat(Loop::new("item", 0, items), |block, item| {
                block.define("row", &unit.first_row + &item);
                let accumulators =
                    totals.iter().map(|total| total.at(&item).at(Term::named("i")).get()).collect();
                Runs { accumulators, ..runs.clone() }.run(block, &sinks, &mut scope);
            });
        });
    });
}

impl Channels for Variables<'_> {
    fn load(
        &self,
        block: &mut Block,
        name: &str,
        buffer: usize,
        offset: Term,
        exists: Term,
    ) -> Term {
        block.define(name, self.or_zeros(exists, buffer, offset + Term::named("at")))
    }

    fn element(&self, loaded: Term, lane: Term) -> Term {
        loaded.offset(lane).load()
    }

    fn each_lane(&self, block: &mut Block, fill: &mut dyn FnMut(&mut Block, Term)) {
        each_lane(block, fill);
    }
}
