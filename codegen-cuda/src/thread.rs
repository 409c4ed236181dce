//! Lowers a kernel's values for a thread that does a few items of a few lanes each.
//!
//! An item is one vector of neighbouring columns in one row. The skeleton says where item `i` is by
//! defining `row`, `group` and perhaps `batch`, and whether they exist by `has_row`, `count` (its
//! lanes) and `has_batch`. What all items share is computed once, and their loads are issued
//! together, ahead of any use.

use std::collections::{BTreeMap, BTreeSet};

use tensorweld_ir::kernel::{Guard, Scalar, ValueId};
use tensorweld_ir::loops::{
    Block, Loop, Place, Point, Statement, Term, Type, evaluate, is_rounded,
};
use tensorweld_ir::{DType, Expr, UnaryOp, Var};

use crate::names::{binding, is_sound, lagged};
use crate::print::stored_type;
use crate::timing::source;
use crate::vectors::Vectors;

/// What a thread has at hand at one place in its code. An inner block works on a copy.
#[derive(Clone)]
pub struct Thread<'v> {
    pub vectors: &'v Vectors,
    pub items: Term,
    /// The statements that define an item's place.
    pub item: Block,
    /// The arrays that hold the skeleton's results. With none, `accumulator` is called for them.
    pub accumulators: Vec<Place>,
    /// The loads whose vectors come from shared memory, each with its address there.
    pub stashed: BTreeMap<ValueId, Term>,
    known: Vec<bool>,
    /// The loads that have a variable to be read into, as they lie in memory.
    packs: BTreeMap<ValueId, Place>,
    fetched: BTreeSet<ValueId>,
}

/// Item `i` and lane `l` of the row that is `lag` steps behind.
#[derive(Clone, Copy)]
pub struct At<'t> {
    thread: &'t Thread<'t>,
    pub lag: i64,
}

impl Point for At<'_> {
    fn value(&self, id: ValueId) -> Term {
        let vectors = self.thread.vectors;
        let (id, lag) = source(&vectors.kernel, id, self.lag);
        let whole = match lag - vectors.timing.lag(id) {
            age @ 1.. if vectors.varies(id).row => self.thread.history(id).at(age - 1),
            _ => self.thread.variable(id),
        };
        self.thread.in_lane(self.thread.in_item(whole, id), id).get()
    }

    fn coordinate(&self, var: Var) -> Term {
        match var {
            Var::Row => lagged("row", Type::Index, self.lag).get(),
            Var::Col => Term::named("group"),
            Var::Batch => Term::named("batch"),
            _ => Term::named("l"),
        }
    }
}

impl<'v> Thread<'v> {
    pub fn new(vectors: &'v Vectors, items: impl Into<Term>, item: Block) -> Thread<'v> {
        let (accumulators, stashed, packs, fetched) = Default::default();
        let known = vec![false; vectors.kernel.body.len()];
        Thread { vectors, items: items.into(), item, accumulators, stashed, known, packs, fetched }
    }

    pub fn at(&self, lag: i64) -> At<'_> {
        At { thread: self, lag }
    }

    /// Where the value is computed.
    pub fn at_value(&self, id: ValueId) -> At<'_> {
        self.at(self.vectors.timing.lag(id))
    }

    pub fn value(&self, id: ValueId) -> Term {
        self.at_value(id).value(id)
    }

    /// A copy that computes the chosen values afresh.
    pub fn forgetting(&self, is_chosen: impl Fn(ValueId) -> bool) -> Thread<'v> {
        let mut inner = self.clone();
        for id in self.vectors.kernel.ids().filter(|&id| is_chosen(id)) {
            inner.known[id as usize] = false;
            inner.packs.remove(&id);
            inner.fetched.remove(&id);
        }
        inner
    }

    fn array(
        &self,
        name: String,
        ty: Type,
        id: ValueId,
        outer: Option<i64>,
        has_lanes: bool,
    ) -> Place {
        let varies = self.vectors.varies(id);
        let own = [
            varies.item.then(|| self.items.clone()),
            (has_lanes && varies.lane).then(|| self.vectors.lanes.into()),
        ];
        Place::array(name, ty, outer.map(Term::from).into_iter().chain(own.into_iter().flatten()))
    }

    pub fn variable(&self, id: ValueId) -> Place {
        self.array(format!("v{id}"), Type::holding(self.vectors.dtype(id)), id, None, true)
    }

    /// The value's earlier rows, latest first.
    pub fn history(&self, id: ValueId) -> Place {
        let depth = self.vectors.timing.depths[id as usize];
        self.array(format!("h{id}"), Type::holding(self.vectors.dtype(id)), id, Some(depth), true)
    }

    /// A variable that can hold what a load reads, or `count` times that.
    pub fn room_for(&self, id: ValueId, name: String, count: Option<i64>) -> Place {
        let lanes = if self.vectors.varies(id).lane { self.vectors.lanes } else { 1 };
        self.array(name, Type::Vector(self.vectors.dtype(id), lanes), id, count, false)
    }

    /// Has a load go to `room`, or come from there if it `is_fetched`.
    pub fn keep_in(&mut self, id: ValueId, room: Place, is_fetched: bool) {
        self.packs.insert(id, room);
        self.fetched.extend(is_fetched.then_some(id));
    }

    /// What an item's load has read, if it is kept as it was.
    pub fn pack(&self, id: ValueId) -> Option<Place> {
        self.packs.get(&id).map(|room| self.in_item(room.clone(), id))
    }

    pub fn in_item(&self, place: Place, id: ValueId) -> Place {
        if self.vectors.varies(id).item { place.at(Term::named("i")) } else { place }
    }

    fn in_lane(&self, place: Place, id: ValueId) -> Place {
        if self.vectors.varies(id).lane { place.at(Term::named("l")) } else { place }
    }

    pub fn each_lane(&self, block: &mut Block, fill: impl FnOnce(&mut Block, Term)) {
        block.repeat(Loop::unrolled("l", self.vectors.lanes), fill);
    }

    pub fn each_item(&self, block: &mut Block, fill: impl FnOnce(&mut Block)) {
        block.repeat(Loop::unrolled("i", &self.items), |block, _| {
            block.append(self.item.clone());
            fill(block);
        });
    }

    /// Has `id`, which the skeleton computes, stand for `value`.
    pub fn define(&mut self, block: &mut Block, id: ValueId, value: Term) {
        block.push(Statement::Let(self.variable(id), value));
        self.known[id as usize] = true;
    }

    /// Reads the fault word, if stores depend on it.
    pub fn read_fault(&self, block: &mut Block) {
        if self.vectors.kernel.writes_state() {
            block.define("is_sound", is_sound());
        }
    }

    /// The values that `roots` need and that have not been computed, in order.
    pub fn needed(&self, roots: &[ValueId]) -> Vec<ValueId> {
        self.vectors.kernel.needed_for(roots.iter().copied(), |id| self.known[id as usize])
    }

    fn is_packed(&self, id: ValueId) -> bool {
        self.packs.contains_key(&id) || self.vectors.stream(id).is_some()
    }

    /// Issues those loads of `roots` that wait for nothing that the skeleton computes. With
    /// `streams_only`, what every row shares is left until it is used.
    pub fn fetch(&mut self, block: &mut Block, roots: &[ValueId], streams_only: bool) {
        let vectors = self.vectors;
        let waits = |&id: &ValueId| {
            vectors.op(id).is_reduction() || matches!(vectors.op(id), Scalar::Accumulator(_))
        };
        let mut loads = self.needed(roots);
        loads.retain(|&id| {
            let varies = vectors.varies(id);
            vectors.is_load(id)
                && !self.fetched.contains(&id)
                && (!streams_only || varies.row || varies.batch || !varies.col)
                && !self.needed(&[id]).iter().any(waits)
        });
        let (packed, singles): (Vec<_>, Vec<_>) = loads.iter().partition(|&&id| self.is_packed(id));
        let first =
            Vec::from_iter(packed.iter().flat_map(|&id| vectors.op(id).operands()).chain(singles));
        let (mut own, shared): (Vec<_>, Vec<_>) =
            packed.iter().partition(|&&id| vectors.varies(id).item);
        own.iter().for_each(|&id| self.declare_pack(block, id));
        let addressed = self.needed(&first);
        own.retain(|id| !addressed.contains(id));
        self.for_items(block, &first, |thread, block| {
            own.iter().for_each(|&id| thread.read_pack(block, id))
        });
        for id in shared {
            self.declare_pack(block, id);
            self.read_pack(block, id);
        }
    }

    pub fn compute(&mut self, block: &mut Block, roots: &[ValueId]) {
        self.for_items(block, roots, |_, _| {});
    }

    /// Computes `roots` for each item, and then has `then` add more statements for it.
    pub fn for_items(
        &mut self,
        block: &mut Block,
        roots: &[ValueId],
        then: impl FnOnce(&mut Thread<'v>, &mut Block),
    ) {
        let (own, shared): (Vec<_>, Vec<_>) =
            self.needed(roots).into_iter().partition(|&id| self.vectors.varies(id).item);
        for id in shared {
            self.declare(block, id);
            self.assign(block, id);
        }
        own.iter().for_each(|&id| self.declare(block, id));
        let mut each = Block::default();
        own.iter().for_each(|&id| self.assign(&mut each, id));
        then(self, &mut each);
        if !each.0.is_empty() {
            self.each_item(block, |block| block.append(each));
        }
    }

    fn declare(&mut self, block: &mut Block, id: ValueId) {
        if !matches!(self.vectors.op(id), Scalar::Shifted(..)) {
            block.declare(&self.variable(id));
        }
        if self.is_packed(id) {
            self.declare_pack(block, id);
        }
    }

    fn declare_pack(&mut self, block: &mut Block, id: ValueId) {
        if !self.packs.contains_key(&id) {
            let room = self.room_for(id, format!("p{id}"), None);
            block.declare(&room);
            self.packs.insert(id, room);
        }
    }

    fn read_pack(&mut self, block: &mut Block, id: ValueId) {
        if let (true, Some(pack)) = (self.fetched.insert(id), self.pack(id)) {
            self.at_value(id).read(block, id, pack);
        }
    }

    fn assign(&mut self, block: &mut Block, id: ValueId) {
        self.known[id as usize] = true;
        if self.is_packed(id) {
            self.read_pack(block, id);
        }
        let (vectors, value) = (self.vectors, &self.vectors.kernel.body[id as usize]);
        let (at, by_lane, whole) =
            (self.at_value(id), vectors.varies(id).lane, self.in_item(self.variable(id), id));
        let lane = if by_lane { Term::named("l") } else { 0.into() };
        let bytes = |id: ValueId| {
            self.pack(id).filter(|_| vectors.varies(id).lane && vectors.timing.lags.is_empty())
        };
        let widened = |pack: Place, shift: Term, bits: u8, less: u8| {
            Term::call(
                "widened",
                [pack.get(), lane.clone(), shift, i64::from(bits).into(), i64::from(less).into()],
                Type::F32,
            )
        };
        let mut needs_rounding = is_rounded(value);
        let term = match value.op {
            Scalar::Shifted(..) => return,
            Scalar::Accumulator(number) => match self.accumulators.get(number) {
                Some(all) => all.at(Term::named("i")).at(&lane).get(),
                None => {
                    return block.call(
                        "accumulator",
                        [(number as i64).into(), Term::named("i"), whole.get()],
                    );
                }
            },
            Scalar::Load { .. } if let Some(pack) = self.pack(id) => pack.get().lane(&lane),
            Scalar::Load { buffer, offset, ref guard } => binding(&vectors.kernel, buffer)
                .offset(at.index(offset))
                .load_if(at.exists(id, guard, lane.clone())),
            Scalar::Field { byte, shift, bits, bias }
                if !shift.uses(Var::Lane)
                    && let Some(pack) = bytes(byte) =>
            {
                widened(pack, at.index(shift), bits, bias)
            }
            Scalar::Cast(byte)
                if value.dtype.is_float()
                    && vectors.dtype(byte).size() == 1
                    && let Some(pack) = bytes(byte) =>
            {
                // Any float type holds a byte.
                needs_rounding = false;
                widened(pack, 0.into(), 8, 0)
            }
            Scalar::Unary(UnaryOp::Erf, x) if vectors.is_swamped(id) => {
                Term::call("erf_absolute", [at.value(x)], Type::F32)
            }
            _ => evaluate(value, &at).expect("the skeleton has defined its reductions"),
        };
        if !by_lane {
            return block
                .assign(&whole, if needs_rounding { term.rounded(value.dtype) } else { term });
        }
        self.each_lane(block, |block, lane| block.assign(&whole.at(lane), term));
        if needs_rounding {
            block.call(format!("round_lanes<{}>", stored_type(value.dtype)), [whole.get()]);
        }
    }

    /// An item's lanes as they would lie in memory. `lane` gives each.
    pub fn packed(&self, block: &mut Block, dtype: DType, lane: Term) -> Term {
        let lanes = Place::array("lanes", lane.ty, [self.vectors.lanes.into()]);
        block.declare(&lanes);
        self.each_lane(block, |block, at| block.assign(&lanes.at(at), lane));
        Term::pack(&lanes, dtype, self.vectors.lanes)
    }
}

impl At<'_> {
    /// Whether the point at which a load is made exists, and its guard holds.
    pub fn exists(&self, id: ValueId, guard: &Guard, lane: Term) -> Term {
        let varies = self.thread.vectors.varies(id);
        let own = [
            varies.row.then(|| lagged("has_row", Type::BOOL, self.lag).get()),
            varies.batch.then(|| Place::flag("has_batch").get()),
            varies.col.then(|| lane.lt(Term::named("count"))),
        ];
        Term::all([self.holds(guard)].into_iter().chain(own.into_iter().flatten()))
    }

    /// Where an item's load starts, and whether it is made.
    pub fn first_of(&self, id: ValueId) -> (Term, Term) {
        let vectors = self.thread.vectors;
        let Scalar::Load { buffer, offset, guard } = vectors.op(id) else {
            unreachable!("v{id} is a load")
        };
        let first = self.index(offset.with(Var::Lane, Expr::ZERO));
        (binding(&vectors.kernel, *buffer).offset(first), self.exists(id, guard, 0.into()))
    }

    /// Starts an item's load.
    pub fn read(&self, block: &mut Block, id: ValueId, vector: Place) {
        let (vectors, (address, exists)) = (self.thread.vectors, self.first_of(id));
        let (address, lanes) = match self.thread.stashed.get(&id) {
            Some(stash) => (stash.clone(), None),
            None => (
                address,
                (vectors.is_ragged() && vectors.varies(id).lane).then(|| Term::named("count")),
            ),
        };
        block.when(exists, |block| block.push(Statement::LoadVector { vector, address, lanes }));
    }

    /// Brings what an item's load will read into L2.
    pub fn prefetch(&self, block: &mut Block, id: ValueId) {
        let (address, exists) = self.first_of(id);
        block.when(exists, |block| block.call("ptx::prefetch_to_l2", [address]));
    }
}
