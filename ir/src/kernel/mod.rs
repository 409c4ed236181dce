//! Kernel descriptions: what the compiler's middle hands to every code generator.
//!
//! A kernel covers `rows × cols` points, named by [`Var::Row`] and [`Var::Col`]. Its [`Skeleton`]
//! does the heavy part. Its body is a list of scalar [`Value`]s, evaluated at each point, and its
//! [`Store`]s say which of them reach memory. Offsets and strides count elements.
//!
//! A buffer that is both loaded and stored is loaded only at the offset at which the same point
//! stores. So a generator must finish a point's loads before that point's stores, and no more.

mod body;
mod skeleton;
mod sparse;
mod text;
mod verify;

pub use body::*;
pub use skeleton::*;
pub use sparse::*;

pub use crate::graph::{Grouping, Limit, MASK_TILE, Modifier};
use crate::{DType, Expr, Var};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// An identifier that says what was fused. It need not be unique.
    pub name: String,
    pub skeleton: Skeleton,
    pub rows: Expr,
    pub cols: Expr,
    /// The rows fall into this many equal stretches, whose columns are summed apart. Only a row
    /// kernel that does not slide has more than one.
    pub segments: Expr,
    /// How many partial sums each [`Store::ColumnSum`] has for a column of a segment.
    pub partials: Expr,
    pub bindings: Vec<Binding>,
    /// Operands come before their users.
    pub body: Vec<Value>,
    pub stores: Vec<Store>,
    /// Some index does not fit in 32 bits.
    pub wide: bool,
}

/// A buffer parameter. No written binding overlaps another binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub dtype: DType,
    pub access: Access,
    /// It is state that no kernel of the routine writes, so it may be loaded at any time.
    pub is_invariant: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
    /// Stores are skipped if the fault word was set when the kernel began.
    WriteState,
}

impl Kernel {
    /// For a product with an [unpacked](Matmul::unpacked) operand, a map without stores whose last
    /// value is that operand. Its columns run along the first axis whose stride is one.
    pub fn unpacker(&self) -> Option<Kernel> {
        let Skeleton::Matmul(matmul) = &self.skeleton else { return None };
        let [rows, cols] = matmul.b_lines();
        Some(Kernel {
            skeleton: Skeleton::Map,
            rows,
            cols,
            body: matmul.unpacked.as_ref()?.values.clone(),
            stores: Vec::new(),
            ..self.clone()
        })
    }

    /// For a scatter, a map without stores whose last value is its [source](Scatter::source).
    pub fn source(&self) -> Option<Kernel> {
        let Skeleton::Scatter(scatter) = &self.skeleton else { return None };
        Some(Kernel {
            skeleton: Skeleton::Map,
            rows: scatter.shape.count,
            body: scatter.source.clone(),
            stores: Vec::new(),
            ..self.clone()
        })
    }

    /// For each of attention's [modifiers](Attention::modifiers), a map without stores whose last
    /// value is that.
    pub fn modifiers(&self) -> Vec<(Modifier, Kernel)> {
        let (Skeleton::Attention(own) | Skeleton::AttentionBackward(own, _)) = &self.skeleton
        else {
            return Vec::new();
        };
        let map = |body: &Vec<Value>| Kernel {
            name: self.name.clone(),
            skeleton: Skeleton::Map,
            rows: own.shape.queries,
            cols: own.shape.keys,
            bindings: self.bindings.clone(),
            body: body.clone(),
            stores: Vec::new(),
            ..*self
        };
        own.modifiers.iter().map(|(kind, body)| (*kind, map(body))).collect()
    }

    /// A map that copies `count` elements from binding 0 to binding 1.
    pub fn copy(count: Expr, dtype: DType, access: Access) -> Kernel {
        let offset = Expr::var(Var::Col, count);
        Kernel {
            name: "copy".into(),
            skeleton: Skeleton::Map,
            rows: Expr::ONE,
            cols: count,
            segments: Expr::ONE,
            partials: Expr::ZERO,
            bindings: [Access::Read, access]
                .map(|access| Binding { dtype, access, is_invariant: false })
                .into(),
            body: vec![Value { op: Scalar::Load { buffer: 0, offset, guard: Vec::new() }, dtype }],
            stores: vec![Store::Point { buffer: 1, offset, value: 0 }],
            wide: Kernel::is_wide(count.upper_bound()),
        }
    }

    /// Generators may step a tile past the largest index, so 32 bits need room to spare.
    pub fn is_wide(largest_index: i64) -> bool {
        largest_index > i64::from(i32::MAX) - (1 << 26)
    }

    pub fn is_check(&self) -> bool {
        matches!(self.stores[..], [Store::Check { .. }])
    }

    pub fn op(&self, id: ValueId) -> &Scalar {
        &self.body[id as usize].op
    }

    pub fn dtype(&self, id: ValueId) -> DType {
        self.body[id as usize].dtype
    }

    pub fn ids(&self) -> std::ops::Range<ValueId> {
        0..self.body.len() as ValueId
    }

    /// Which of a scan's carries a row's store is of.
    pub fn last_carry(&self, stored: ValueId) -> usize {
        let &Scalar::Accumulator(number) = self.op(stored) else {
            unreachable!("a scan stores only carries once for a row")
        };
        number
    }

    pub fn segment_rows(&self) -> Expr {
        self.rows.exact_div(self.segments).expect("segments are equal")
    }

    /// Whether a row uses values of its neighbours.
    pub fn slides(&self) -> bool {
        self.body.iter().any(|value| matches!(value.op, Scalar::Shifted(..)))
    }

    pub fn writes_state(&self) -> bool {
        self.bindings.iter().any(|binding| binding.access == Access::WriteState)
    }

    /// The bindings of the column sums, in order.
    pub fn column_sums(&self) -> Vec<usize> {
        let sums = self.stores.iter().filter(|store| matches!(store, Store::ColumnSum { .. }));
        sums.filter_map(Store::buffer).collect()
    }

    /// The values that the stores of each point use.
    pub fn point_roots(&self) -> Vec<ValueId> {
        self.stores.iter().filter(|store| !store.is_per_row()).flat_map(Store::operands).collect()
    }

    /// The values that the stores of each row use.
    pub fn row_roots(&self) -> Vec<ValueId> {
        self.stores.iter().filter(|store| store.is_per_row()).flat_map(Store::operands).collect()
    }

    /// For each value, whether it changes with `var`.
    pub fn varies_with(&self, var: Var) -> Vec<bool> {
        let is_along_row = matches!(var, Var::Col | Var::Lane);
        let mut varies: Vec<bool> = Vec::with_capacity(self.body.len());
        for value in &self.body {
            varies.push(match &value.op {
                Scalar::Accumulator(_) => var != Var::Batch,
                op if op.is_reduction() && is_along_row => false,
                op => {
                    op.expressions().iter().any(|e| e.uses(var))
                        || op.operands().iter().any(|&operand| varies[operand as usize])
                }
            });
        }
        varies
    }

    /// For each value, how many passes over the row must finish before it is known.
    pub fn stages(&self) -> Vec<usize> {
        let mut stages: Vec<usize> = Vec::with_capacity(self.body.len());
        for value in &self.body {
            let latest = value.op.operands().iter().map(|&v| stages[v as usize]).max().unwrap_or(0);
            stages.push(latest + usize::from(value.op.is_reduction()));
        }
        stages
    }

    /// What must be evaluated, in order, to get `roots` when the `known` values are at hand.
    pub fn needed_for(
        &self,
        roots: impl IntoIterator<Item = ValueId>,
        is_known: impl Fn(ValueId) -> bool,
    ) -> Vec<ValueId> {
        let mut needed = vec![false; self.body.len()];
        let mut stack: Vec<ValueId> = roots.into_iter().collect();
        while let Some(id) = stack.pop() {
            if !is_known(id) && !std::mem::replace(&mut needed[id as usize], true) {
                stack.extend(self.op(id).operands());
            }
        }
        self.ids().filter(|&id| needed[id as usize]).collect()
    }

    /// Every index expression of the body and the stores.
    pub fn expressions(&self) -> impl Iterator<Item = Expr> {
        let in_body = self.body.iter().flat_map(|value| value.op.expressions());
        in_body.chain(self.stores.iter().filter_map(Store::offset))
    }

    /// What the kernel's index expressions divide `var` by, once for each division.
    pub fn divisors_of(&self, var: Var) -> Vec<Expr> {
        self.expressions().flat_map(|e| e.divisors_of(var)).collect()
    }

    /// The kernel with `rewrite` applied to each offset and index of its body and stores, and
    /// `rewrite_guard` to each guard expression.
    pub fn map_expressions(
        &self,
        rewrite: &dyn Fn(Expr) -> Expr,
        rewrite_guard: &dyn Fn(Expr) -> Expr,
    ) -> Kernel {
        let mut kernel = self.clone();
        let guarded = |guard: &mut Guard| guard.iter_mut().for_each(|e| *e = rewrite_guard(*e));
        for value in &mut kernel.body {
            match &mut value.op {
                Scalar::Index(e) | Scalar::Field { shift: e, .. } => *e = rewrite(*e),
                Scalar::Holds(guard) => guarded(guard),
                Scalar::Load { offset, guard, .. } => {
                    *offset = rewrite(*offset);
                    guarded(guard);
                }
                _ => {}
            }
        }
        for store in &mut kernel.stores {
            if let Store::Point { offset, .. } | Store::Row { offset, .. } = store {
                *offset = rewrite(*offset);
            }
        }
        kernel
    }
}
