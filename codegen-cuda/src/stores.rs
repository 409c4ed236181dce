//! Lowers a kernel's stores for a [`Thread`].

use tensorweld_ir::kernel::{Access, Store, ValueId, values_named_in};
use tensorweld_ir::loops::{Block, Place, Point, Statement, Term, Type};
use tensorweld_ir::{BinaryOp, DType, Expr};

use crate::names::{binding, lagged};
use crate::thread::Thread;
use crate::vectors::vector_start;

impl Thread<'_> {
    /// Whether the row at which a value is computed is this thread's to store.
    fn owns_row(&self, id: ValueId) -> Term {
        let timing = &self.vectors.timing;
        lagged(
            if timing.lags.is_empty() { "has_row" } else { "owns_row" },
            Type::BOOL,
            timing.lag(id),
        )
        .get()
    }

    /// Whether a binding may be written, which state may not after a failed check.
    pub fn is_allowed(&self, buffer: usize) -> Term {
        let is_state = self.vectors.kernel.bindings[buffer].access == Access::WriteState;
        Term::all(is_state.then(|| Place::flag("is_sound").get()))
    }

    fn may_store(&self, buffer: usize, id: ValueId, has_lane: Term) -> Term {
        Term::all([self.owns_row(id), has_lane, self.is_allowed(buffer)])
    }

    /// Computes and makes each item's stores. Column sum `n` is added to the vector `sums(n)`.
    pub fn store_points(&mut self, block: &mut Block, sums: &dyn Fn(usize) -> Option<Place>) {
        let roots = self.vectors.kernel.point_roots();
        self.fetch(block, &roots, false);
        self.for_items(block, &roots, |thread, block| thread.store_item(block, &|_| true, sums));
    }

    /// Makes one item's stores of the chosen values.
    pub fn store_item(
        &self,
        block: &mut Block,
        is_chosen: &dyn Fn(ValueId) -> bool,
        sums: &dyn Fn(usize) -> Option<Place>,
    ) {
        let mut summed = 0;
        for store in &self.vectors.kernel.stores {
            summed += usize::from(matches!(store, Store::ColumnSum { .. }));
            match *store {
                _ if !is_chosen(store.value()) => {}
                Store::Row { .. } => {}
                Store::Point { buffer, offset, value } => {
                    self.store_point(block, buffer, offset, value)
                }
                Store::ColumnSum { value, .. } => self.each_lane(block, |block, lane| {
                    let sum = sums(summed - 1).expect("the skeleton keeps sums").at(lane);
                    block.when(self.owns_row(value), |block| {
                        block.assign(&sum, sum.get() + self.value(value))
                    });
                }),
                Store::Check { check, index, bound } => self.each_lane(block, |block, lane| {
                    let ([zero, bound], value) = (
                        [Expr::ZERO, bound].map(|e| Term::from(e).cast(Type::Value(DType::I64))),
                        self.value(index),
                    );
                    let is_bad = value.clone().lt(zero).binary(BinaryOp::Or, bound.le(&value));
                    block.when(
                        Term::all([lane.lt(Term::named("count")), self.owns_row(index), is_bad]),
                        |block| {
                            block.call(
                                "raise_fault",
                                [
                                    Term::given("fault", Type::Opaque),
                                    i64::from(check).into(),
                                    value,
                                ],
                            );
                        },
                    );
                }),
            }
        }
    }

    fn store_point(&self, block: &mut Block, buffer: usize, offset: Expr, id: ValueId) {
        let (vectors, at, count) = (self.vectors, self.at_value(id), Term::named("count"));
        let value = at.value(vectors.unrounded(id));
        let address = |offset: Expr| binding(&vectors.kernel, buffer).offset(at.index(offset));
        let is_uniform = values_named_in(offset).iter().all(|&named| !vectors.varies(named).lane);
        let Some(first) = vector_start(offset, vectors.lanes).filter(|_| is_uniform) else {
            return self.each_lane(block, |block, lane| {
                block.when(self.may_store(buffer, id, lane.lt(count)), |block| {
                    block.store(address(offset), value)
                });
            });
        };
        block.when(self.may_store(buffer, id, Term::from(0).lt(&count)), |block| {
            let value = self.packed(block, vectors.dtype(id), value);
            block.push(Statement::Store {
                address: address(first),
                value,
                lanes: vectors.is_ragged().then_some(count),
            });
        });
    }

    /// Makes the stores that happen once for a row, in the thread that `is_chosen`.
    pub fn store_rows(&self, block: &mut Block, is_chosen: Term) {
        for store in &self.vectors.kernel.stores {
            let &Store::Row { buffer, offset, value } = store else { continue };
            let address =
                binding(&self.vectors.kernel, buffer).offset(self.at_value(value).index(offset));
            block.when(self.may_store(buffer, value, is_chosen.clone()), |block| {
                block.store(address, self.value(value))
            });
        }
    }
}
