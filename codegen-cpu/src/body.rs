//! A kernel's body: the loops over one tile.
//!
//! The innermost axis is walked in runs of `n` points. One loop leaves a run's values on the stack,
//! where they provably overlap nothing that it loads, so it vectorises; others then store them.
//! Where every address is plain, the first loop [stores them itself](direct).

use std::collections::BTreeSet;

use tensorweld_ir::kernel::{Access, Kernel, Scalar, Skeleton, Store, ValueId};
use tensorweld_ir::{DType, Expr, ReduceOp, Schema, Var};

use crate::dots::{self, Dot, RowStart, Weights};
use crate::lanes::Lanes;
use crate::text::{Text, block, emit};
use crate::{direct, scalar};

/// A value that costs this much is kept from one pass over a row to the next, not recomputed.
const WORTH_KEEPING: i64 = 20;

/// The runtime never cuts a map's rows of this length, so the compiler can be told their bounds.
const UNCUT: i64 = 256;

/// The outermost loop that a value can be computed in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Tile,
    Outer,
    Middle,
    Lane,
}

/// The values that are variables where code is being written.
type Scope = BTreeSet<ValueId>;

/// Something that is done with a value at each point of a run.
struct Sink {
    value: ValueId,
    /// The type in which the run holds the value.
    dtype: DType,
    action: Action,
}

enum Action {
    Store {
        buffer: usize,
        offset: Expr,
    },
    SumColumn {
        buffer: usize,
    },
    Check {
        check: u32,
        bound: Expr,
    },
    Reduce {
        op: ReduceOp,
        total: ValueId,
    },
    Keep {
        slot: usize,
    },
    Share,
    /// It goes to the tile's room.
    Fill,
}

struct Writer<'a> {
    text: &'a mut Text,
    schema: &'a Schema,
    kernel: &'a Kernel,
    period: Option<Expr>,
    /// The innermost loop is over rows.
    across: bool,
    levels: Vec<Level>,
    /// The values that earlier passes have left in the row's scratch space, in its order.
    kept: Vec<ValueId>,
}

pub fn write(text: &mut Text, schema: &Schema, kernel: &Kernel) {
    let across = match kernel.skeleton {
        Skeleton::Map => kernel.cols == Expr::ONE,
        Skeleton::Row { across } => across,
        _ => false,
    };
    let dots = dots::find(kernel);
    let Lanes { kernel, period } = &Lanes::split(kernel, if across { Var::Row } else { Var::Col });
    let levels = levels(kernel, across);
    let mut writer =
        Writer { text, schema, kernel, period: *period, across, levels, kept: Vec::new() };

    let scope = writer.prologue();
    match kernel.skeleton {
        _ if across => writer.side_by_side(scope),
        Skeleton::Row { .. } => writer.row_by_row(scope, &dots),
        _ => writer.pointwise(scope),
    }
}

/// Fills a tile's room with the last of the map's values.
pub fn write_unpacker(text: &mut Text, schema: &Schema, map: &Kernel) {
    let Lanes { kernel, period } = &Lanes::split(map, Var::Col);
    let (levels, value) = (levels(kernel, false), kernel.body.len() as ValueId - 1);
    let mut writer =
        Writer { text, schema, kernel, period: *period, across: false, levels, kept: Vec::new() };
    let (mut scope, sink) =
        (writer.prologue(), Sink { value, dtype: DType::F32, action: Action::Fill });
    block!(writer.text, "for row in tile.rows.clone()" => {
        writer.pass(&[sink], ["tile.cols.start", "tile.cols.end"], &mut scope);
    });
}

fn levels(kernel: &Kernel, across: bool) -> Vec<Level> {
    let loops = [(Var::Row, Level::Outer), (Var::Col, Level::Middle), (Var::Lane, Level::Lane)];
    let mut levels: Vec<Level> = Vec::new();
    for value in &kernel.body {
        levels.push(match &value.op {
            Scalar::RowReduce(..) if !across => Level::Outer,
            Scalar::RowReduce(..) | Scalar::Accumulator(_) => Level::Lane,
            op => {
                let used =
                    loops.iter().filter(|(var, _)| op.expressions().iter().any(|e| e.uses(*var)));
                let inherited = op.operands().into_iter().map(|id| levels[id as usize]);
                used.map(|&(_, level)| level).chain(inherited).max().unwrap_or(Level::Tile)
            }
        });
    }
    levels
}

impl Writer<'_> {
    fn prologue(&mut self) -> Scope {
        for (number, binding) in self.kernel.bindings.iter().enumerate() {
            emit!(
                self.text,
                "let b{number} = call.buffer::<{}>({number});",
                scalar::memory_type(binding.dtype)
            );
        }
        for store in &self.kernel.stores {
            if let Store::ColumnSum { buffer, .. } = store {
                let cols = self.index(self.kernel.cols);
                emit!(
                    self.text,
                    "let sums{buffer} = b{buffer}.offset((tile.strip * ({cols})) as isize);"
                );
                emit!(self.text, "sums{buffer}.write_bytes(0, ({cols}) as usize);");
            }
        }
        emit!(self.text, "if tile.rows.is_empty() {{ return; }}");
        if direct::writes_only_state(self.kernel) {
            emit!(self.text, "if !call.healthy {{ return; }}");
        }
        let mut scope = Scope::new();
        for (id, _) in (0..).zip(self.levels.clone()).filter(|&(_, level)| level == Level::Tile) {
            self.define(&[id], Level::Tile, &mut scope);
        }
        scope
    }

    /// Maps, and the epilogues of matmuls and scatters.
    fn pointwise(&mut self, mut scope: Scope) {
        let (cols, is_short) = (self.index(self.kernel.cols), self.kernel.cols.range().1 <= UNCUT);
        let bounds = match self.kernel.skeleton {
            Skeleton::Map if is_short => ["0_i64", &cols],
            _ => ["tile.cols.start", "tile.cols.end"],
        };
        block!(self.text, "for row in tile.rows.clone()" => {
            self.pass(&self.point_sinks(), bounds, &mut scope);
        });
    }

    /// For each row, a pass over its columns for each stage of reductions, and one to store.
    fn row_by_row(&mut self, mut scope: Scope, dots: &[Dot]) {
        let mut passes: Vec<Vec<Sink>> = self.reductions();
        let is_dot = |total| dots.iter().any(|dot| dot.total == total);
        for sinks in &mut passes {
            sinks.retain(
                |sink| !matches!(sink.action, Action::Reduce { total, .. } if is_dot(total)),
            );
        }
        self.share_factors(dots, &mut scope);
        passes.push(self.point_sinks());
        let slots = self.plan_keeping(&mut passes);
        let cols = self.index(self.kernel.cols);
        if slots > 0 {
            emit!(self.text, "let mut scratch = RowScratch::new({slots}, {cols});");
        }
        if dots.is_empty() {
            block!(self.text, "for row in tile.rows.clone()" => { self.row(&passes, &mut scope) });
            return;
        }
        block!(self.text, "for (rows, count) in spread(&tile.rows)" => {
            dots.iter().for_each(|dot| self.multiply(dot));
            block!(self.text, "for place in 0..count" => {
                emit!(self.text, "let row = rows[place];");
                dots.iter().for_each(|dot| self.take_product(dot, &mut scope));
                self.row(&passes, &mut scope);
            });
        });
    }

    fn row(&mut self, passes: &[Vec<Sink>], scope: &mut Scope) {
        let cols = self.index(self.kernel.cols);
        for sinks in passes.iter().filter(|sinks| !sinks.is_empty()) {
            let totals = totals(sinks);
            for &(op, total, dtype) in &totals {
                emit!(
                    self.text,
                    "let mut v{total} = {};",
                    scalar::literal(op.identity(dtype), dtype)
                );
            }
            self.pass(sinks, ["0_i64", &cols], scope);
            scope.extend(totals.iter().map(|&(_, total, _)| total));
            let keeps = sinks.iter().filter(|sink| matches!(sink.action, Action::Keep { .. }));
            self.kept.extend(keeps.map(|sink| sink.value));
        }
        let sinks = self.row_sinks();
        self.define(&roots(&sinks), Level::Outer, scope);
        for sink in &sinks {
            self.finish(sink, &scalar::to_memory(sink.dtype, &format!("v{}", sink.value)), None);
        }
    }

    /// Evaluates each vector that rows are multiplied by, once for the tile.
    fn share_factors(&mut self, dots: &[Dot], scope: &mut Scope) {
        let cols = self.index(self.kernel.cols);
        for value in dots.iter().map(|dot| dot.factor).collect::<Scope>() {
            emit!(self.text, "let mut factor{value} = Factor::new(call, {cols});");
            let sink = Sink { value, dtype: DType::F32, action: Action::Share };
            self.pass(&[sink], ["0_i64", &cols], scope);
            if dots
                .iter()
                .any(|dot| dot.factor == value && matches!(dot.weights, Weights::Int4 { .. }))
            {
                emit!(self.text, "let arranged{value} = factor{value}.for_int4();");
            }
        }
    }

    /// The products of a group of rows.
    fn multiply(&mut self, &Dot { total, factor, ref weights }: &Dot) {
        let at = |&RowStart { buffer, offset }: &RowStart| {
            format!(
                "rows.map(|row| b{buffer}.offset(({}) as isize).cast_const())",
                self.index(offset)
            )
        };
        let sums = match weights {
            Weights::Plain(rows) | Weights::Int8 { codes: rows, .. } => {
                let dtype = self.kernel.bindings[rows.buffer].dtype;
                format!("factor{factor}.dot_{dtype}({})", at(rows))
            }
            Weights::Int4 { codes, scales } => {
                format!("arranged{factor}.dot_int4({}, {})", at(codes), at(scales))
            }
        };
        emit!(self.text, "let products{total} = {sums};");
    }

    fn take_product(&mut self, &Dot { total, ref weights, .. }: &Dot, scope: &mut Scope) {
        emit!(self.text, "let v{total} = products{total}[place];");
        if let Weights::Int8 { scale, .. } = *weights {
            self.define(&[scale], Level::Outer, scope);
            emit!(self.text, "let v{total} = v{scale} * v{total};");
        }
        scope.insert(total);
    }

    /// For each run of rows, the same passes, with one total for each lane.
    fn side_by_side(&mut self, mut scope: Scope) {
        let cols = match self.kernel.skeleton {
            Skeleton::Map => "1_i64".to_owned(),
            _ => self.index(self.kernel.cols),
        };
        self.runs(["tile.rows.start", "tile.rows.end"], |writer| {
            for sinks in writer
                .reductions()
                .into_iter()
                .chain([writer.point_sinks()])
                .filter(|s| !s.is_empty())
            {
                for (op, total, dtype) in totals(&sinks) {
                    let identity = scalar::literal(op.identity(dtype), dtype);
                    emit!(writer.text, "let mut total{total} = Run::filled({identity}, n);");
                }
                block!(writer.text, "for col in 0..{cols}" => {
                    writer.run(&sinks, &mut scope.clone());
                });
            }
            writer.run(&writer.row_sinks(), &mut scope);
        });
    }

    fn pass(&mut self, sinks: &[Sink], bounds: [&str; 2], scope: &mut Scope) {
        self.define(&roots(sinks), Level::Outer, scope);
        self.runs(bounds, |writer| writer.run(sinks, &mut scope.clone()));
    }

    /// A loop over runs: `n` points from `at`, the first of which has the lane `first`.
    fn runs(&mut self, [start, end]: [&str; 2], inside: impl FnOnce(&mut Self)) {
        emit!(self.text, "let mut at = {start};");
        block!(self.text, "while at < {end}" => {
            emit!(self.text, "let n = i64::min({end} - at, RUN as i64);");
            if let Some(period) = self.period.map(|period| self.index(period)) {
                let inner = if self.across { "row" } else { "col" };
                emit!(self.text, "let ({inner}, first) = divide(at, {period});");
                emit!(self.text, "let n = n.min({period} - first);");
            } else {
                emit!(self.text, "let first = at;");
            }
            if self.kernel.body.iter().any(|value| value.op == Scalar::Accumulator(0)) {
                emit!(self.text, "let accumulator = tile.accumulator_at(row, at);");
            }
            inside(self);
            emit!(self.text, "at += n;");
        });
    }

    fn run(&mut self, sinks: &[Sink], scope: &mut Scope) {
        if sinks.is_empty() {
            return;
        }
        let roots = roots(sinks);
        self.define(&roots, Level::Middle, scope);
        let is_plain =
            self.kept.is_empty() && direct::is_plain(self.kernel, &self.needed(&roots, scope, &[]));
        let (direct, sinks): (Vec<&Sink>, Vec<&Sink>) = sinks.iter().partition(|sink| {
            matches!(sink.action, Action::Store { buffer, offset } if is_plain && direct::can_store(self.kernel, buffer, offset))
        });
        for (number, sink) in sinks.iter().enumerate() {
            if !(self.across && matches!(sink.action, Action::Reduce { .. })) {
                emit!(self.text, "let mut run{number} = Run::empty();");
            }
        }
        self.lanes(|writer| {
            writer.define(&roots, Level::Lane, &mut scope.clone());
            for (number, sink) in sinks.iter().enumerate() {
                let value = scalar::to_memory(sink.dtype, &format!("v{}", sink.value));
                match sink.action {
                    Action::Reduce { op, total } if writer.across => {
                        let combined =
                            combine(op, sink.dtype, &format!("total{total}.get(i)"), &value);
                        emit!(writer.text, "total{total}.set(i, {combined});");
                    }
                    _ => emit!(writer.text, "run{number}.set(i, {value});"),
                }
            }
            for sink in direct {
                writer.finish(
                    sink,
                    &scalar::to_memory(sink.dtype, &format!("v{}", sink.value)),
                    None,
                );
            }
        });
        for (number, sink) in sinks.iter().enumerate() {
            self.finish(sink, &format!("run{number}"), Some(scope));
        }
    }

    /// Does a sink's action with `source`, which is a single value unless it comes with the scope
    /// of a run.
    fn finish(&mut self, sink: &Sink, source: &str, run: Option<&Scope>) {
        match sink.action {
            Action::Store { buffer, offset } => {
                let place = scalar::element(buffer, &self.index(offset));
                let store = |writer: &mut Self| match run {
                    Some(scope) => writer.lanes(|writer| {
                        writer.define(
                            &Scalar::Index(offset).operands(),
                            Level::Lane,
                            &mut scope.clone(),
                        );
                        emit!(writer.text, "{place} = {source}.get(i);");
                    }),
                    None => emit!(writer.text, "{place} = {source};"),
                };
                match self.kernel.bindings[buffer].access {
                    Access::WriteState if !direct::writes_only_state(self.kernel) => {
                        block!(self.text, "if call.healthy" => { store(self) })
                    }
                    _ => store(self),
                }
            }
            Action::SumColumn { buffer } => self.lanes(|writer| {
                emit!(writer.text, "*sums{buffer}.offset((at + i) as isize) += {source}.get(i);");
            }),
            Action::Check { check, bound } => {
                let bound = self.index(bound);
                emit!(self.text, "call.check({check}, {source}.first(n), {bound});");
            }
            Action::Reduce { .. } if self.across => {}
            Action::Reduce { op, total } => {
                let identity = scalar::literal(op.identity(sink.dtype), sink.dtype);
                let (each, all) = (
                    combine(op, sink.dtype, "a", "b"),
                    combine(op, sink.dtype, &format!("v{total}"), "part"),
                );
                emit!(self.text, "let part = fold({source}.first(n), {identity}, |a, b| {each});");
                emit!(self.text, "v{total} = {all};");
            }
            Action::Fill => {
                emit!(self.text, "let room = tile.room_at::<1>(row, at).cast::<f32>();");
                self.lanes(|writer| {
                    emit!(writer.text, "*room.offset(i as isize) = {source}.get(i);")
                });
            }
            Action::Share => emit!(self.text, "factor{}.keep(at, {source}.first(n));", sink.value),
            Action::Keep { slot } => {
                emit!(self.text, "scratch.keep({slot}, at, {source}.first(n));")
            }
        }
    }

    /// A loop over a run's points. Unlike `for`, `while` calls nothing in an unoptimised build.
    fn lanes(&mut self, inside: impl FnOnce(&mut Self)) {
        emit!(self.text, "let mut i = 0;");
        block!(self.text, "while i < n" => {
            emit!(self.text, "let lane = first + i;");
            inside(self);
            emit!(self.text, "i += 1;");
        });
    }

    /// Makes a variable of each value that `roots` need and that can be computed at `level`.
    fn define(&mut self, roots: &[ValueId], level: Level, scope: &mut Scope) {
        for id in self.needed(roots, scope, &self.kept) {
            if self.levels[id as usize] <= level {
                let value = match self.kept.iter().position(|&kept| kept == id) {
                    Some(slot) => format!("scratch.get({slot}, at + i)"),
                    None => scalar::value(self.schema, self.kernel, id),
                };
                emit!(self.text, "let v{id}: {} = {value};", scalar::variable_type(self.dtype(id)));
                scope.insert(id);
            }
        }
    }

    /// The values outside `scope` that `roots` are made from, stopping at totals and at `kept`.
    fn needed(&self, roots: &[ValueId], scope: &Scope, kept: &[ValueId]) -> Scope {
        let (mut needed, mut pending) = (Scope::new(), roots.to_vec());
        while let Some(id) = pending.pop() {
            let op = &self.kernel.body[id as usize].op;
            let is_leaf = kept.contains(&id) || matches!(op, Scalar::RowReduce(..));
            if !scope.contains(&id) && needed.insert(id) && !is_leaf {
                pending.extend(op.operands());
            }
        }
        needed
    }

    /// Has each pass keep the costly values that a later one needs, and says how many there are.
    fn plan_keeping(&self, passes: &mut [Vec<Sink>]) -> usize {
        let mut kept = Vec::new();
        for pass in 0..passes.len() {
            let later: Vec<ValueId> =
                passes[pass + 1..].iter().flat_map(|sinks| roots(sinks)).collect();
            for id in self.needed(&roots(&passes[pass]), &Scope::new(), &kept).into_iter().rev() {
                let costly = scalar::cost(&self.kernel.body[id as usize].op) >= WORTH_KEEPING;
                if costly
                    && self.levels[id as usize] == Level::Lane
                    && !kept.contains(&id)
                    && self.needed(&later, &Scope::new(), &kept).contains(&id)
                {
                    passes[pass].push(Sink {
                        value: id,
                        dtype: DType::F32,
                        action: Action::Keep { slot: kept.len() },
                    });
                    kept.push(id);
                }
            }
        }
        kept.len()
    }

    /// The reductions of each pass.
    fn reductions(&self) -> Vec<Vec<Sink>> {
        let stages = self.kernel.stages();
        let mut passes: Vec<Vec<Sink>> =
            (0..stages.iter().copied().max().unwrap_or(0)).map(|_| Vec::new()).collect();
        for ((total, reduction), stage) in (0..).zip(&self.kernel.body).zip(stages) {
            if let Scalar::RowReduce(op, value) = reduction.op {
                passes[stage - 1].push(Sink {
                    value,
                    dtype: reduction.dtype,
                    action: Action::Reduce { op, total },
                });
            }
        }
        passes
    }

    fn point_sinks(&self) -> Vec<Sink> {
        self.sinks(|store| !matches!(store, Store::Row { .. }))
    }

    fn row_sinks(&self) -> Vec<Sink> {
        self.sinks(|store| matches!(store, Store::Row { .. }))
    }

    fn sinks(&self, wanted: fn(&Store) -> bool) -> Vec<Sink> {
        let sink = |store: &Store| {
            let (dtype, action) = match *store {
                Store::Point { buffer, offset, .. } | Store::Row { buffer, offset, .. } => {
                    (self.kernel.bindings[buffer].dtype, Action::Store { buffer, offset })
                }
                Store::ColumnSum { buffer, .. } => (DType::F32, Action::SumColumn { buffer }),
                Store::Check { check, bound, .. } => (DType::I64, Action::Check { check, bound }),
            };
            Sink { value: store.value(), dtype, action }
        };
        self.kernel.stores.iter().filter(|store| wanted(store)).map(sink).collect()
    }

    fn dtype(&self, id: ValueId) -> DType {
        self.kernel.body[id as usize].dtype
    }

    fn index(&self, expr: Expr) -> String {
        scalar::index(self.schema, expr)
    }
}

fn roots(sinks: &[Sink]) -> Vec<ValueId> {
    let named = |sink: &Sink| match sink.action {
        Action::Store { offset, .. } => Scalar::Index(offset).operands(),
        _ => Vec::new(),
    };
    sinks.iter().map(|sink| sink.value).chain(sinks.iter().flat_map(named)).collect()
}

fn totals(sinks: &[Sink]) -> Vec<(ReduceOp, ValueId, DType)> {
    let total = |sink: &Sink| match sink.action {
        Action::Reduce { op, total } => Some((op, total, sink.dtype)),
        _ => None,
    };
    sinks.iter().filter_map(total).collect()
}

fn combine(op: ReduceOp, dtype: DType, a: &str, b: &str) -> String {
    scalar::binary(op.combiner(), dtype, a, b)
}
