//! Lowers a kernel's values for runs of points along its innermost axis.
//!
//! One loop leaves a run's values on the stack, where they provably overlap nothing that it loads, so
//! it vectorises; others then store them. Where every address is plain, the first loop
//! [stores them itself](direct).

use tensorweld_ir::kernel::{Access, Kernel, Scalar, ValueId, values_named_in};
use tensorweld_ir::loops::{
    Block, Loop, Place, Point, Statement, Term, Type, evaluate, is_rounded,
};
use tensorweld_ir::{DType, Expr, Var};

use crate::direct;
use crate::lanes::Lanes;
use crate::names::{Variables, filled, given, method, run_of};
use crate::passes::{Action, Scope, Sink, needed, roots};

/// The outermost loop that a value can be computed in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Tile,
    Outer,
    Middle,
    Lane,
}

#[derive(Clone)]
pub struct Runs<'k> {
    pub kernel: &'k Kernel,
    pub variables: Variables<'k>,
    /// The innermost loop is over rows.
    pub across: bool,
    pub levels: Vec<Level>,
    /// The values that earlier passes have left in the row's scratch space, in its order.
    pub kept: Vec<ValueId>,
    /// The skeleton's results, at lane `i`.
    pub accumulators: Vec<Term>,
    pub period: Option<Expr>,
}

/// A loop over a run's points.
pub fn each_lane(block: &mut Block, fill: impl FnOnce(&mut Block, Term)) {
    block.repeat(Loop::new("i", 0, Term::named("n")), fill);
}

impl<'k> Runs<'k> {
    pub fn new(Lanes { kernel, period }: &'k Lanes, across: bool) -> Runs<'k> {
        let loops = [(Var::Row, Level::Outer), (Var::Col, Level::Middle), (Var::Lane, Level::Lane)];
        let mut levels: Vec<Level> = Vec::new();
        for value in &kernel.body {
            levels.push(match &value.op {
                op if op.is_reduction() && !across => Level::Outer,
                Scalar::RowReduce(..) | Scalar::Accumulator(_) => Level::Lane,
                op => {
                    let used = loops
                        .iter()
                        .filter(|(var, _)| op.expressions().iter().any(|e| e.uses(*var)));
                    let inherited = op.operands().into_iter().map(|id| levels[id as usize]);
                    used.map(|&(_, level)| level).chain(inherited).max().unwrap_or(Level::Tile)
                }
            });
        }
        let (kept, accumulators) = Default::default();
        Runs {
            kernel,
            variables: Variables(kernel),
            across,
            levels,
            kept,
            accumulators,
            period: *period,
        }
    }

    /// What is kept from one column to the next: a variable, or across rows one for each lane.
    pub fn running(&self, name: String, dtype: DType) -> Place {
        let ty = Type::holding(dtype);
        if self.across { run_of(name, ty) } else { Place::new(name, ty) }
    }

    pub fn total(&self, id: ValueId) -> Place {
        self.running(
            if self.across { format!("total{id}") } else { format!("v{id}") },
            self.kernel.dtype(id),
        )
    }

    /// Declares something that is [running](Self::running).
    pub fn start(&self, block: &mut Block, running: &Place, initial: Term) {
        block.declare(running);
        match self.across {
            true => each_lane(block, |block, lane| block.assign(&running.at(lane), initial)),
            false => block.assign(running, initial),
        }
    }

    fn in_lane(&self, running: Place) -> Place {
        if self.across { running.at(Term::named("i")) } else { running }
    }

    /// Does the sinks at the points of a row from one column to before another.
    pub fn pass(&self, block: &mut Block, sinks: &[Sink], bounds: [Term; 2], scope: &mut Scope) {
        self.define(block, &roots(sinks), Level::Outer, scope);
        self.each_run(block, bounds, |block| self.run(block, sinks, &mut scope.clone()));
    }

    /// A loop over runs: `n` points from `at`, the first of which has the lane `first`.
    pub fn each_run(
        &self,
        block: &mut Block,
        [start, end]: [Term; 2],
        fill: impl FnOnce(&mut Block),
    ) {
        let at = Place::index("at");
        block.declare(&at);
        block.assign(&at, start);
        let body = Block::of(|block| {
            let most = (&end - &at).min(given("RUN as i64"));
            let count = match self.period {
                Some(period) => {
                    let whole =
                        block.define(if self.across { "row" } else { "col" }, at.get() / period);
                    let first = block.define("first", at.get() - whole * period);
                    most.min(Term::from(period) - first)
                }
                None => {
                    block.define("first", &at);
                    most
                }
            };
            let count = block.define("n", count);
            fill(block);
            block.assign(&at, at.get() + count);
        });
        block.push(Statement::While(at.get().lt(end), body));
    }

    /// Does the sinks at each point of a run.
    pub fn run(&self, block: &mut Block, sinks: &[Sink], scope: &mut Scope) {
        if sinks.is_empty() {
            return;
        }
        let (kernel, roots) = (self.kernel, roots(sinks));
        self.define(block, &roots, Level::Middle, scope);
        let is_plain =
            self.kept.is_empty() && direct::is_plain(kernel, &needed(kernel, &roots, scope, &[]));
        let (direct, staged): (Vec<&Sink>, Vec<&Sink>) =
            sinks.iter().partition(|sink| match sink.action {
                Action::Store { buffer, offset } => {
                    is_plain && direct::can_store(kernel, buffer, offset)
                }
                Action::Reduce { .. } => self.across,
                _ => false,
            });
        let stage =
            |(number, sink): (usize, &&Sink)| run_of(format!("run{number}"), self.term(sink).ty);
        let stages = Vec::from_iter(staged.iter().enumerate().map(stage));
        stages.iter().for_each(|stage| block.declare(stage));
        self.lanes(block, &roots, scope, |block, lane| {
            staged
                .iter()
                .zip(&stages)
                .for_each(|(sink, stage)| block.assign(&stage.at(&lane), self.term(sink)));
            direct.iter().for_each(|sink| self.finish_point(block, sink, self.term(sink)));
        });
        staged
            .iter()
            .zip(&stages)
            .for_each(|(sink, stage)| self.finish_run(block, sink, stage, scope));
    }

    /// A loop over a run's points, which computes `roots` at each.
    pub fn lanes(
        &self,
        block: &mut Block,
        roots: &[ValueId],
        scope: &Scope,
        fill: impl FnOnce(&mut Block, Term),
    ) {
        each_lane(block, |block, lane| {
            block.define("lane", Term::named("first") + &lane);
            self.define(block, roots, Level::Lane, &mut scope.clone());
            fill(block, lane);
        });
    }

    pub fn term(&self, sink: &Sink) -> Term {
        match sink.action {
            Action::Reduce { factor: Some(factor), .. } => {
                self.variables.value(sink.value) * self.variables.value(factor)
            }
            _ => self.variables.value(sink.value),
        }
    }

    /// Does a sink's action with one value.
    pub fn finish_point(&self, block: &mut Block, sink: &Sink, value: Term) {
        match sink.action {
            Action::Store { buffer, offset } => {
                self.if_allowed(block, buffer, |block| self.store(block, buffer, offset, value))
            }
            Action::Reduce { op, total, .. } => {
                let total = self.in_lane(self.total(total));
                block.assign(&total, total.get().binary(op.combiner(), value));
            }
            _ => unreachable!("the others take whole runs"),
        }
    }

    fn store(&self, block: &mut Block, buffer: usize, offset: Expr, value: Term) {
        block.store(self.variables.binding(buffer).offset(self.variables.index(offset)), value);
    }

    fn if_allowed(&self, block: &mut Block, buffer: usize, fill: impl FnOnce(&mut Block)) {
        match self.kernel.bindings[buffer].access {
            Access::WriteState if !direct::writes_only_state(self.kernel) => {
                block.when(Term::given("call.healthy", Type::BOOL), fill)
            }
            _ => fill(block),
        }
    }

    /// Does a sink's action with the values of a run.
    fn finish_run(&self, block: &mut Block, sink: &Sink, run: &Place, scope: &Scope) {
        let (at, floats) = (Term::named("at"), Type::Pointer(DType::F32));
        let keep = |block: &mut Block, receiver: String, slot: Option<Term>| {
            let arguments = slot.into_iter().chain([at.clone(), filled(run)]);
            block.push(Statement::Call(method(
                &Place::new(receiver, Type::Opaque).get(),
                "keep",
                arguments,
                Type::Opaque,
            )));
        };
        match sink.action {
            Action::Store { buffer, offset } => self.if_allowed(block, buffer, |block| {
                self.lanes(block, &values_named_in(offset), scope, |block, lane| {
                    self.store(block, buffer, offset, run.at(lane).get())
                });
            }),
            Action::SumColumn { buffer } => each_lane(block, |block, lane| {
                let sum = Place::new(format!("sums{buffer}"), floats).get().offset(at + &lane);
                block.store(sum.clone(), sum.load() + run.at(lane).get());
            }),
            Action::Check { check, bound } => {
                block.call("call.check", [i64::from(check).into(), filled(run), bound.into()])
            }
            Action::Reduce { op, total, .. } => block.push(Statement::Reduce {
                op,
                totals: self.total(total),
                workers: filled(run),
            }),
            Action::Fill => {
                let room = block.define(
                    "room",
                    Term::call("tile.room_at", [Term::named("row"), at, 1.into()], floats),
                );
                each_lane(block, |block, lane| block.store(room.offset(&lane), run.at(lane).get()));
            }
            Action::Share => keep(block, format!("factor{}", sink.value), None),
            Action::Keep { slot } => keep(block, "scratch".into(), Some((slot as i64).into())),
        }
    }

    /// Makes a variable of each value that `roots` need and that can be computed at `level`.
    pub fn define(&self, block: &mut Block, roots: &[ValueId], level: Level, scope: &mut Scope) {
        for id in needed(self.kernel, roots, scope, &self.kept) {
            if self.levels[id as usize] <= level {
                block.push(Statement::Let(self.variables.place(id), self.value(id)));
                scope.insert(id);
            }
        }
    }

    fn value(&self, id: ValueId) -> Term {
        let (value, variables, lane) =
            (&self.kernel.body[id as usize], self.variables, Term::named("i"));
        if let Some(slot) = self.kept.iter().position(|&kept| kept == id) {
            let scratch = Place::new("scratch", Type::Opaque).get();
            return method(
                &scratch,
                "get",
                [(slot as i64).into(), Term::named("at") + lane],
                Type::F32,
            );
        }
        match value.op {
            Scalar::Load { buffer, offset, ref guard } => {
                let is_whole_run = direct::is_adjacent(offset)
                    && guard.iter().all(|bound| !bound.uses(Var::Lane))
                    && value.op.operands().is_empty();
                if is_whole_run && !guard.is_empty() {
                    let first =
                        variables.index(offset.with(Var::Lane, Expr::ZERO)) + Term::named("first");
                    return variables
                        .or_zeros(variables.holds(guard), buffer, first)
                        .offset(lane)
                        .load();
                }
                variables
                    .binding(buffer)
                    .offset(variables.index(offset))
                    .load_if(variables.holds(guard))
            }
            Scalar::Accumulator(number) => self.accumulators[number].clone(),
            Scalar::RowReduce(..) => self.in_lane(self.total(id)).get(),
            _ => {
                let exact = evaluate(value, &variables)
                    .expect("the CPU offers no other value of a skeleton's");
                if is_rounded(value) { exact.rounded(value.dtype) } else { exact }
            }
        }
    }
}
