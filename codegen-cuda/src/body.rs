//! A kernel's scalar body as C, for a thread that does a few items of a few lanes each.
//!
//! An item is one vector of neighbouring columns in one row. The skeleton says where item `i` is
//! by defining `row` and `group`, whether they exist by `has_row` and `count` (its lanes), and how
//! many there are by `ITEMS`. What all items share is computed once, and their loads are issued
//! together, ahead of any use.

use std::collections::BTreeSet;

use tensorweld_ir::kernel::{Access, Guard, Kernel, Scalar, Store, ValueId};
use tensorweld_ir::{DType, Expr, UnaryOp, Var};

use crate::bytes;
use crate::piece::{Writer, writes_state};
use crate::scalar::{self, held_type, stored_type};
use crate::window::{self, Window, suffix};

/// What has been computed in the scope being written.
#[derive(Clone, Default)]
pub struct Scope {
    known: Vec<bool>,
    /// The vector loads that have a variable, and those that have been issued.
    pub declared: BTreeSet<ValueId>,
    fetched: BTreeSet<ValueId>,
}

impl Scope {
    /// Has an inner scope compute the value afresh.
    pub fn forget(&mut self, id: ValueId) {
        self.known[id as usize] = false;
        self.declared.remove(&id);
        self.fetched.remove(&id);
    }
}

pub struct Body<'k> {
    pub out: Writer<'k>,
    /// With [`Var::Col`] counting vectors, and [`Var::Lane`] the place in one.
    pub kernel: Kernel,
    pub lanes: i64,
    /// The statements that define an item's place.
    pub item: String,
    pub scope: Scope,
    /// The loads whose vectors come from shared memory, each with its place there.
    pub stashed: Vec<(ValueId, String)>,
    pub by_row: Vec<bool>,
    pub by_col: Vec<bool>,
    pub by_item: Vec<bool>,
    pub by_lane: Vec<bool>,
    /// The loads of one element that are kept as they were read, like vectors.
    singles: BTreeSet<ValueId>,
    pub window: Window,
    /// The lag of the statement being written.
    pub now: i64,
}

/// The widest vectors, of at least `fewest` lanes, that the kernel's memory accesses profit from.
pub fn choose_lanes(kernel: &Kernel, fewest: i64) -> i64 {
    let widest_stream = |lanes: i64| {
        let split = in_vectors(kernel, lanes);
        let (by_row, is_flat) = (split.varies_with(Var::Row), kernel.rows == Expr::ONE);
        let loads = split.body.iter().zip(by_row).filter_map(|(value, by_row)| match value.op {
            Scalar::Load { offset, .. } if by_row || is_flat => Some((offset, value.dtype)),
            _ => None,
        });
        let stores = split.stores.iter().filter_map(|store| match *store {
            Store::Point { buffer, offset, .. } => Some((offset, split.bindings[buffer].dtype)),
            _ => None,
        });
        let streams = loads.chain(stores).filter(|&(offset, _)| start(offset, lanes).is_some());
        streams.map(|(_, dtype)| dtype.size()).max()
    };
    let lanes = match (widest_stream(4), widest_stream(8)) {
        (None, _) => 1,
        (Some(..=2), Some(_)) => 8,
        _ => 4,
    };
    if kernel.cols.typical() < lanes { fewest } else { lanes.max(fewest) }
}

fn in_vectors(kernel: &Kernel, lanes: i64) -> Kernel {
    let col = Expr::var(Var::Col, kernel.cols.div_ceil(lanes)) * lanes
        + Expr::var(Var::Lane, lanes.into());
    let bound = |e: Expr| {
        // A bound that falls between vectors is the same for all lanes.
        let coarse = e.with(Var::Col, col) / lanes;
        if e.uses(Var::Col) && !coarse.uses(Var::Lane) { coarse } else { e.with(Var::Col, col) }
    };
    kernel.map_expressions(&|e| e.with(Var::Col, col), &bound)
}

/// The offset of the first lane, if the lanes are one aligned vector.
fn start(offset: Expr, lanes: i64) -> Option<Expr> {
    let start = offset - Expr::var(Var::Lane, lanes.into());
    (!start.uses(Var::Lane) && start.is_multiple_of(lanes)).then_some(start)
}

impl<'k> Body<'k> {
    /// `items_along` is the variable in which a thread's items differ.
    pub fn new(original: &'k Kernel, lanes: i64, items_along: Var) -> Body<'k> {
        Body::continuing(Writer::new(original), original, lanes, items_along)
    }

    /// The same, as more members of a piece with the same bindings.
    pub fn continuing(
        out: Writer<'k>,
        original: &Kernel,
        lanes: i64,
        items_along: Var,
    ) -> Body<'k> {
        let kernel = in_vectors(original, lanes);
        let (by_row, by_col) = (original.varies_with(Var::Row), original.varies_with(Var::Col));
        Body {
            out,
            lanes,
            item: String::new(),
            scope: Scope { known: vec![false; kernel.body.len()], ..Scope::default() },
            stashed: Vec::new(),
            by_item: if items_along == Var::Row { by_row.clone() } else { by_col.clone() },
            by_lane: kernel.varies_with(Var::Lane),
            singles: BTreeSet::new(),
            by_row,
            by_col,
            window: Window::of(original),
            now: 0,
            kernel,
        }
    }

    /// How many lanes of the vector `group` exist, as a C expression.
    pub fn count(&self) -> String {
        let (lanes, cols) = (self.lanes, self.kernel.cols);
        match cols.exact_div(lanes) {
            Some(groups) => format!("group < {} ? {lanes} : 0", self.out.size(groups)),
            None => format!("least<Index>({} - group * {lanes}, {lanes})", self.out.size(cols)),
        }
    }

    /// A value as a C operand, in item `i` and lane `l`.
    pub fn name(&self, id: ValueId) -> String {
        format!("{}{}", self.vector(id), if self.by_lane[id as usize] { "[l]" } else { "" })
    }

    fn vector(&self, id: ValueId) -> String {
        let (id, lag) = window::source(&self.kernel, id, self.now);
        let item = if self.by_item[id as usize] { "[i]" } else { "" };
        match lag - self.window.lag(id) {
            age @ 1.. if self.by_row[id as usize] => format!("h{id}[{}]{item}", age - 1),
            _ => format!("v{id}{item}"),
        }
    }

    pub fn pack(&self, id: ValueId) -> String {
        format!("p{id}{}", if self.by_item[id as usize] { "[i]" } else { "" })
    }

    pub fn dtype(&self, id: ValueId) -> DType {
        self.kernel.body[id as usize].dtype
    }

    pub fn op(&self, id: ValueId) -> &Scalar {
        &self.kernel.body[id as usize].op
    }

    pub fn index(&self, e: Expr) -> String {
        self.out.index(e, &|var| match var {
            Var::Value(id) => format!("(Index){}", self.name(id)),
            Var::Row => format!("row{}", suffix(self.now)),
            Var::Col => "group".into(),
            _ => if self.kernel.wide { "(Index)l" } else { "l" }.into(),
        })
    }

    /// The buffer and first offset of a load that reads one vector for each item or row.
    pub fn stream(&self, id: ValueId) -> Option<(usize, Expr)> {
        let Scalar::Load { buffer, offset, guard } = self.op(id) else { return None };
        if self.singles.contains(&id) {
            return Some((*buffer, *offset));
        }
        let is_uniform = !guard.iter().any(|bound| bound.uses(Var::Lane))
            && self.op(id).operands().iter().all(|&named| !self.by_lane[named as usize]);
        Some((
            *buffer,
            start(*offset, self.lanes).filter(|_| is_uniform && self.by_col[id as usize])?,
        ))
    }

    /// The loads among what `roots` need that can be issued at any time, and have packs to wait in.
    pub fn steady_loads(&mut self, roots: &[ValueId]) -> Vec<ValueId> {
        let mut loads = self.needed(roots);
        loads.retain(|&id| self.is_steady_load(id));
        self.singles.extend(loads.iter().filter(|&&id| !self.by_lane[id as usize]));
        loads.retain(|&id| self.stream(id).is_some());
        loads
    }

    fn is_steady_load(&self, id: ValueId) -> bool {
        matches!(*self.op(id), Scalar::Load { buffer, .. } if self.kernel.bindings[buffer].is_steady)
            && self.op(id).operands().is_empty()
    }

    /// Has `id`, which the skeleton computes, stand for `value`.
    pub fn define(&mut self, id: ValueId, value: &str) {
        self.out.line(format!("const {} v{id} = {value};", held_type(self.dtype(id))));
        self.scope.known[id as usize] = true;
    }

    /// Reads the fault word, if stores depend on it.
    pub fn read_fault(&mut self) {
        if writes_state(&self.kernel) {
            self.out.line("const bool is_sound = *fault == 0;");
        }
    }

    /// The values that `roots` need and that have not been computed, in order.
    pub fn needed(&self, roots: &[ValueId]) -> Vec<ValueId> {
        self.kernel.needed_for(roots.iter().copied(), &self.scope.known)
    }

    /// Issues those loads of `roots` that wait for no reduction or product. With `streams_only`,
    /// what every row shares is left until it is used.
    pub fn fetch(&mut self, roots: &[ValueId], streams_only: bool) {
        let is_ready = |body: &Body, id: ValueId| {
            let waits =
                |&v: &ValueId| matches!(body.op(v), Scalar::RowReduce(..) | Scalar::Accumulator(_));
            !body.needed(&[id]).iter().any(waits)
        };
        let mut loads = self.needed(roots);
        loads.retain(|&id| {
            matches!(self.op(id), Scalar::Load { .. })
                && !self.scope.fetched.contains(&id)
                && (!streams_only || self.by_row[id as usize] || !self.by_col[id as usize])
                && is_ready(self, id)
        });
        let (vectors, singles): (Vec<_>, Vec<_>) =
            loads.iter().partition(|&&id| self.stream(id).is_some());
        let addresses = vectors.iter().flat_map(|&id| self.op(id).operands());
        let first: Vec<ValueId> = addresses.chain(singles).collect();
        let (own, shared): (Vec<_>, Vec<_>) =
            vectors.iter().partition(|&&id| self.by_item[id as usize]);
        own.iter().for_each(|&id| self.declare_pack(id));
        let addressed = self.needed(&first);
        let early: Vec<ValueId> =
            own.iter().copied().filter(|id| !addressed.contains(id)).collect();
        self.for_items(&first, !early.is_empty(), |body| {
            early.iter().for_each(|&id| body.read_pack(id))
        });
        for id in shared {
            if !self.scope.known[id as usize] {
                self.declare_pack(id);
                self.read_pack(id);
            }
        }
    }

    /// Computes values that all items share.
    pub fn compute(&mut self, roots: &[ValueId]) {
        self.for_items(roots, false, |_| {});
    }

    /// Computes `roots` for each item, and then has `then` write more statements for it.
    pub fn for_items(&mut self, roots: &[ValueId], has_more: bool, then: impl FnOnce(&mut Body)) {
        let (own, shared): (Vec<_>, Vec<_>) =
            self.needed(roots).into_iter().partition(|&id| self.by_item[id as usize]);
        for id in shared {
            self.declare(id);
            self.assign(id);
        }
        if own.is_empty() && !has_more {
            return;
        }
        own.iter().for_each(|&id| self.declare(id));
        self.out.open("EACH(i, ITEMS)");
        self.out.line(&self.item);
        own.iter().for_each(|&id| self.assign(id));
        then(self);
        self.out.close();
    }

    fn dimensions(&self, id: ValueId) -> &'static str {
        if self.by_item[id as usize] { "[ITEMS]" } else { "" }
    }

    /// Declares a variable `name` that can hold the value.
    pub fn declare_as(&mut self, name: &str, id: ValueId, ending: &str) {
        let lanes = if self.by_lane[id as usize] { "[LANES]" } else { "" };
        self.out.line(format!(
            "{} {name}{}{lanes}{ending};",
            held_type(self.dtype(id)),
            self.dimensions(id)
        ));
    }

    fn declare(&mut self, id: ValueId) {
        if let Scalar::Shifted(..) = self.op(id) {
            return;
        }
        self.declare_as(&format!("v{id}"), id, "");
        if self.stream(id).is_some() {
            self.declare_pack(id);
        }
    }

    pub fn declare_pack(&mut self, id: ValueId) {
        if self.scope.declared.insert(id) {
            self.declare_pack_as(&format!("p{id}"), id);
        }
    }

    /// Declares a variable `name` that can hold what the load reads.
    pub fn declare_pack_as(&mut self, name: &str, id: ValueId) {
        let (element, items) = (stored_type(self.dtype(id)), self.dimensions(id));
        let lanes = if self.singles.contains(&id) { "1" } else { "LANES" };
        self.out.line(format!("Pack<{element}, {lanes}> {name}{items};"));
    }

    fn read_pack(&mut self, id: ValueId) {
        self.now = self.window.lag(id);
        let (Some((buffer, offset)), Scalar::Load { guard, .. }) = (self.stream(id), self.op(id))
        else {
            return;
        };
        let (wanted, pack) = (self.condition(id, guard, "count > 0"), self.pack(id));
        let source = match self.stashed.iter().find(|(own, _)| *own == id) {
            Some((_, place)) => place.clone(),
            None if self.singles.contains(&id) => format!("b{buffer} + {}", self.index(offset)),
            None => format!("b{buffer} + {}{}", self.index(offset), self.partial()),
        };
        if self.scope.fetched.insert(id) {
            self.out.line(format!("if ({wanted}) {pack}.read({source});"));
        }
    }

    /// The further argument of an access that may cover part of a vector.
    fn partial(&self) -> &'static str {
        if self.kernel.cols.is_multiple_of(self.lanes) { "" } else { ", count" }
    }

    pub fn holds(&self, guard: &Guard) -> Vec<String> {
        guard.iter().map(|&bound| format!("{} >= 0", self.index(bound))).collect()
    }

    fn condition(&self, id: ValueId, guard: &Guard, has_col: &str) -> String {
        let mut all = self.holds(guard);
        all.extend(self.by_row[id as usize].then(|| format!("has_row{}", suffix(self.now))));
        all.extend(self.by_col[id as usize].then(|| has_col.into()));
        conjunction(all)
    }

    fn assign(&mut self, id: ValueId) {
        self.scope.known[id as usize] = true;
        self.now = self.window.lag(id);
        let (dtype, by_lane) = (self.dtype(id), self.by_lane[id as usize]);
        if self.stream(id).is_some() {
            self.read_pack(id);
        }
        if let Some(value) = bytes::widened(self, id) {
            return self.out.line(format!("EACH(l, LANES) {} = {value};", self.name(id)));
        }
        let name = |id: &ValueId| self.name(*id);
        let mut value = match self.op(id) {
            Scalar::Accumulator(number) => {
                return self.out.line(format!("accumulator({number}, i, {});", self.vector(id)));
            }
            Scalar::Shifted(..) => return,
            Scalar::Const(literal) => scalar::literal(*literal),
            Scalar::Immediate(number) => format!("immediate{number}"),
            Scalar::Index(e) => self.index(*e),
            Scalar::Holds(guard) => conjunction(self.holds(guard)),
            Scalar::Load { .. } if self.stream(id).is_some() => {
                format!("{}[{}]", self.pack(id), if by_lane { "l" } else { "0" })
            }
            Scalar::Load { buffer, offset, guard } => {
                let wanted =
                    self.condition(id, guard, if by_lane { "l < count" } else { "count > 0" });
                format!("load(b{buffer} + {}, {wanted})", self.index(*offset))
            }
            Scalar::Position { index, extent } => {
                format!(
                    "greatest<i64>(least<i64>({}, {}), 0)",
                    name(index),
                    self.index(*extent - 1)
                )
            }
            Scalar::Unary(UnaryOp::Erf, x) if scalar::is_swamped(&self.kernel, id) => {
                format!("erf_absolute({})", name(x))
            }
            Scalar::Unary(op, x) => scalar::unary(*op, &name(x), dtype),
            Scalar::Binary(op, a, b) => scalar::binary(*op, &name(a), &name(b), self.dtype(*a)),
            Scalar::MulAdd(a, b, c) => format!("fmaf({}, {}, {})", name(a), name(b), name(c)),
            Scalar::Select(c, a, b) => format!("{} ? {} : {}", name(c), name(a), name(b)),
            Scalar::Cast(x) => scalar::cast(&name(x), self.dtype(*x), dtype),
            Scalar::Random(a, b, c) => format!("uniform({}, {}, {})", name(a), name(b), name(c)),
            Scalar::RowReduce(..) => unreachable!("the row skeleton defines reductions"),
        };
        let needs_rounding = matches!(dtype, DType::BF16 | DType::F16)
            && matches!(self.op(id), Scalar::Unary(..) | Scalar::Binary(..) | Scalar::Cast(_));
        if needs_rounding && !by_lane {
            value = format!("rounded<{}>({value})", stored_type(dtype));
        }
        let each = if by_lane { "EACH(l, LANES) " } else { "" };
        self.out.line(format!("{each}{} = {value};", self.name(id)));
        if needs_rounding && by_lane {
            self.out.line(format!("round_lanes<{}>({});", stored_type(dtype), self.vector(id)));
        }
    }

    /// The values of the stores that happen at each point.
    pub fn point_roots(&self) -> Vec<ValueId> {
        let at_points =
            self.kernel.stores.iter().filter(|store| !matches!(store, Store::Row { .. }));
        at_points.flat_map(Store::operands).collect()
    }

    /// Whether the row of the statement being written is this thread's to store.
    fn owns_row(&self) -> String {
        format!(
            "{}_row{}",
            if self.window.lags.is_empty() { "has" } else { "owns" },
            suffix(self.now)
        )
    }

    pub fn may_write(&self, buffer: usize) -> String {
        let is_state = self.kernel.bindings[buffer].access == Access::WriteState;
        self.owns_row() + if is_state { " && is_sound" } else { "" }
    }

    /// Writes an item's stores. Column sum `n` is added to the vector `sums(n)`.
    pub fn store_item(&mut self, sums: &dyn Fn(usize) -> String) {
        self.store_some(&|_| true, sums);
    }

    /// The same for the stores of the chosen values.
    pub fn store_some(
        &mut self,
        is_chosen: &dyn Fn(ValueId) -> bool,
        sums: &dyn Fn(usize) -> String,
    ) {
        let mut summed = 0;
        for store in self.kernel.stores.clone() {
            summed += usize::from(matches!(store, Store::ColumnSum { .. }));
            if !is_chosen(store.value()) {
                continue;
            }
            self.now = self.window.lag(store.value());
            let value = self.name(store.value());
            let each = "EACH(l, LANES) if (l < count";
            let line = match store {
                Store::Row { .. } => continue,
                Store::Point { buffer, offset, value } => self.point_store(buffer, offset, value),
                Store::ColumnSum { .. } => {
                    format!(
                        "EACH(l, LANES) if ({}) {}[l] += {value};",
                        self.owns_row(),
                        sums(summed - 1)
                    )
                }
                Store::Check { check, bound, .. } => {
                    let is_bad = format!("(u64){value} >= (u64){}", self.index(bound));
                    format!("{each} && has_row && {is_bad}) raise_fault(fault, {check}, {value});")
                }
            };
            self.out.line(line);
        }
    }

    /// What to store for a value. Storing rounds anyway.
    pub fn unrounded(&self, id: ValueId) -> ValueId {
        match *self.op(id) {
            Scalar::Cast(source) if self.dtype(id).is_float() && self.dtype(source).is_float() => {
                source
            }
            _ => id,
        }
    }

    fn point_store(&self, buffer: usize, offset: Expr, value: ValueId) -> String {
        let (dtype, allowed) = (self.dtype(value), self.may_write(buffer));
        let name = self.name(self.unrounded(value));
        let Some(first) = start(offset, self.lanes) else {
            let place = self.index(offset);
            return format!(
                "EACH(l, LANES) if ({allowed} && l < count) store(b{buffer} + {place}, {name});"
            );
        };
        format!(
            "if ({allowed} && count > 0) {{ {} lanes[LANES]; EACH(l, LANES) lanes[l] = {name}; \
             packed<{}>(lanes).write(b{buffer} + {}{}); }}",
            held_type(dtype),
            stored_type(dtype),
            self.index(first),
            self.partial()
        )
    }

    /// Has a load come from what `load_ahead` started in the step before.
    pub fn take_loaded(&mut self, id: ValueId) {
        self.scope.declared.insert(id);
        self.scope.fetched.insert(id);
        self.out.line(format!(
            "const auto loaded{id} = next{id}; const auto& p{id} = loaded{id}.items;"
        ));
    }

    /// Starts item `i` of a load for the row `ahead` steps on: into `next`, or else into L2.
    pub fn load_ahead(&mut self, id: ValueId, ahead: i64) {
        self.now = self.window.lag(id) - ahead;
        if ahead != 1 {
            return self.prefetch(id);
        }
        if let (Some((buffer, offset)), Scalar::Load { guard, .. }) = (self.stream(id), self.op(id))
        {
            let (wanted, place) = (self.condition(id, guard, "count > 0"), self.index(offset));
            let source = format!("b{buffer} + {place}{}", self.partial());
            self.out.line(format!(
                "next{id}.items[i] = {{}}; if ({wanted}) next{id}.items[i].read({source});"
            ));
        }
    }

    /// Brings what an item's load will read into L2.
    pub fn prefetch(&mut self, id: ValueId) {
        if let (Some((buffer, offset)), Scalar::Load { guard, .. }) = (self.stream(id), self.op(id))
        {
            let (wanted, place) = (self.condition(id, guard, "count > 0"), self.index(offset));
            self.out.line(format!("if ({wanted}) ptx::prefetch_to_l2(b{buffer} + {place});"));
        }
    }

    /// Writes the stores that happen once for a row, for the thread that `is_chosen`.
    pub fn store_rows(&mut self, is_chosen: &str) {
        for store in self.kernel.stores.clone() {
            let Store::Row { buffer, offset, value } = store else { continue };
            self.now = self.window.lag(value);
            let (allowed, place, value) =
                (self.may_write(buffer), self.index(offset), self.name(value));
            self.out.line(format!(
                "if ({allowed} && {is_chosen}) store(b{buffer} + {place}, {value});"
            ));
        }
    }

    /// The bindings of the column sums, in order.
    pub fn column_sums(&self) -> Vec<usize> {
        let buffer = |store: &Store| {
            if let Store::ColumnSum { buffer, .. } = store { Some(*buffer) } else { None }
        };
        self.kernel.stores.iter().filter_map(buffer).collect()
    }
}

pub fn conjunction(conditions: Vec<String>) -> String {
    if conditions.is_empty() { "true".into() } else { conditions.join(" && ") }
}
