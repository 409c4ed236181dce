//! A kernel whose columns are taken a vector at a time.

use tensorweld_ir::kernel::{Kernel, Scalar, Store, ValueId};
use tensorweld_ir::loops::Term;
use tensorweld_ir::{BinaryOp, DType, Expr, Var};

use crate::timing::Timing;

pub struct Vectors {
    /// With [`Var::Col`] counting vectors, and [`Var::Lane`] the place in one.
    pub kernel: Kernel,
    pub lanes: i64,
    pub timing: Timing,
    varies: Vec<Varies>,
}

/// What a value changes with.
#[derive(Clone, Copy)]
pub struct Varies {
    pub row: bool,
    pub col: bool,
    pub batch: bool,
    pub item: bool,
    pub lane: bool,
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
        let streams =
            loads.chain(stores).filter(|&(offset, _)| vector_start(offset, lanes).is_some());
        streams.map(|(_, dtype)| dtype.size()).max()
    };
    let lanes = match (widest_stream(4), widest_stream(8)) {
        (None, _) => 1,
        (Some(..=2), Some(_)) => 8,
        _ => 4,
    };
    if kernel.cols.at_bounds() < lanes { fewest } else { lanes.max(fewest) }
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
pub fn vector_start(offset: Expr, lanes: i64) -> Option<Expr> {
    let start = offset - Expr::var(Var::Lane, lanes.into());
    (!start.uses(Var::Lane) && start.is_multiple_of(lanes)).then_some(start)
}

impl Vectors {
    /// `items_along` is the variable in which a thread's items differ.
    pub fn new(original: &Kernel, lanes: i64, items_along: Var) -> Vectors {
        let kernel = in_vectors(original, lanes);
        let [row, col, batch] =
            [Var::Row, Var::Col, Var::Batch].map(|var| original.varies_with(var));
        let (item, lane) =
            (if items_along == Var::Row { &row } else { &col }, kernel.varies_with(Var::Lane));
        let varies = |id: usize| Varies {
            row: row[id],
            col: col[id],
            batch: batch[id],
            item: item[id],
            lane: lane[id] && lanes > 1,
        };
        Vectors {
            varies: (0..kernel.body.len()).map(varies).collect(),
            timing: Timing::of(original),
            kernel,
            lanes,
        }
    }

    pub fn varies(&self, id: ValueId) -> Varies {
        self.varies[id as usize]
    }

    pub fn op(&self, id: ValueId) -> &Scalar {
        self.kernel.op(id)
    }

    pub fn dtype(&self, id: ValueId) -> DType {
        self.kernel.dtype(id)
    }

    pub fn is_load(&self, id: ValueId) -> bool {
        matches!(self.op(id), Scalar::Load { .. })
    }

    /// Whether the last vector of a row may have lanes that do not exist.
    pub fn is_ragged(&self) -> bool {
        !self.kernel.cols.is_multiple_of(self.lanes)
    }

    /// How many lanes of the vector `group` exist.
    pub fn count(&self) -> Term {
        let (lanes, cols, group) = (self.lanes, self.kernel.cols, Term::named("group"));
        match cols.exact_div(lanes) {
            Some(groups) => group.lt(groups).select(lanes, 0),
            None => (Term::from(cols) - group * lanes).min(lanes),
        }
    }

    /// The first offset of a load that reads one vector for each item or row.
    pub fn stream(&self, id: ValueId) -> Option<Expr> {
        let Scalar::Load { offset, guard, .. } = self.op(id) else { return None };
        let is_uniform = !guard.iter().any(|bound| bound.uses(Var::Lane))
            && self.op(id).operands().iter().all(|&named| !self.varies(named).lane);
        vector_start(*offset, self.lanes).filter(|_| is_uniform && self.varies(id).col)
    }

    /// The streams whose addresses depend on no value.
    pub fn plain_streams(&self) -> impl Iterator<Item = ValueId> {
        self.kernel
            .ids()
            .filter(|&id| self.stream(id).is_some() && self.op(id).operands().is_empty())
    }

    /// The loads among what `roots` need that can be issued at any time, and wait as they were read.
    pub fn invariant_loads(&self, roots: &[ValueId]) -> Vec<ValueId> {
        let mut loads = self.kernel.needed_for(roots.iter().copied(), |_| false);
        loads.retain(|&id| {
            matches!(*self.op(id), Scalar::Load { buffer, .. } if self.kernel.bindings[buffer].is_invariant)
                && self.op(id).operands().is_empty()
                && (!self.varies(id).lane || self.stream(id).is_some())
        });
        loads
    }

    /// How many registers a load takes for one row.
    pub fn registers(&self, id: ValueId, items: i64) -> i64 {
        let Varies { lane, item, .. } = self.varies(id);
        let bytes = self.dtype(id).size() as i64 * if lane { self.lanes } else { 1 };
        (bytes + 3) / 4 * if item { items } else { 1 }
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

    /// Whether the value is only ever scaled and added to a constant no smaller than the scale, as in
    /// GELU, so that its digits below one's do not count.
    pub fn is_swamped(&self, id: ValueId) -> bool {
        let size = |id: ValueId| {
            if let Scalar::Const(literal) = self.op(id) { literal.as_f32().abs() } else { f32::NAN }
        };
        let mut users = self.kernel.body.iter().filter(|value| value.op.operands().contains(&id));
        self.kernel.stores.iter().all(|store| store.value() != id)
            && users.all(|user| match user.op {
                Scalar::MulAdd(a, b, c) => size(c) >= size(if a == id { b } else { a }),
                Scalar::Binary(BinaryOp::Add, a, b) => size(if a == id { b } else { a }) >= 1.0,
                _ => false,
            })
    }
}
