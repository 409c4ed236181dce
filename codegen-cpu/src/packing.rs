//! Keeps the right operands that never change in the order in which products read them.
//!
//! A packed copy is derived state, so the runtime makes it on first use, makes it again when its
//! source is loaded, and lets forks share it as they do other derived state.

use std::collections::{BTreeSet, HashMap};

use tensorweld_ir::kernel::{Access, Binding, Kernel, Scalar, Skeleton, Store, Value};
use tensorweld_ir::plan::{Call, Cost, Exchange, Location, Plan, Wave};
use tensorweld_ir::schedule::Schedule;
use tensorweld_ir::{DType, Expr, Role, Schema, TensorSpec, Var};

/// The runtime's panels are this many columns wide, and it reads them in pairs.
const PANEL: i64 = 16;

/// A product with no more rows or columns than this reads its operands where they lie.
const FEW: i64 = 4;

/// The copies are in addition to the weights, so a model gets no more bytes of them than this.
const BUDGET: i64 = 1 << 30;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    pub kernel: Kernel,
    /// Its last binding is its right operand, packed.
    pub is_packed: bool,
    /// The check that it makes of its indices as it goes.
    pub check: Option<u32>,
}

/// A `[k, n]` view of a state.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Matrix {
    state: usize,
    dtype: DType,
    shape: [i64; 2],
    offset: i64,
    strides: [i64; 2],
}

/// The schedule's kernels, and its plan with products reading packed copies.
pub fn pack_constants(schema: &Schema, schedule: Schedule) -> (Vec<Variant>, Plan<Wave>) {
    let Schedule { kernels, mut plan } = schedule;
    let mut variants: Vec<Variant> = kernels
        .into_iter()
        .map(|kernel| Variant { kernel, is_packed: false, check: None })
        .collect();
    let add = |variants: &mut Vec<Variant>, kernel, is_packed| {
        variants.push(Variant { kernel, is_packed, check: None });
        variants.len() - 1
    };
    let written: BTreeSet<usize> =
        plan.entries.iter().flat_map(|entry| entry.writes.iter().copied()).collect();
    let is_constant = |matrix: &Matrix| {
        let is_weight = schema.states.get(matrix.state).is_none_or(|s| s.role == Role::Group(0));
        is_weight && !written.contains(&matrix.state)
    };
    let (mut copies, mut packed_forms) = (HashMap::new(), HashMap::new());
    let (mut packers, mut spent) = (Vec::new(), 0);
    // Size classes use the copies that there are, and add none.
    let classes = plan.classes.iter_mut().map(|own| (&mut own.routine, false));
    for (entry, may_copy) in plan.entries.iter_mut().map(|own| (own, true)).chain(classes) {
        for call in entry.steps.iter_mut().flatten() {
            let operand = right_operand(&variants[call.kernel].kernel, call);
            let Some(matrix) = operand.filter(is_constant) else { continue };
            if may_copy && !copies.contains_key(&matrix) && spent + matrix.packed_bytes() <= BUDGET
            {
                spent += matrix.packed_bytes();
                let copy = schema.states.len() + plan.derived.len();
                let source = match schema.states.get(matrix.state) {
                    Some(state) => &state.tensor,
                    None => &plan.derived[matrix.state - schema.states.len()],
                };
                let (name, shape) =
                    (format!("{} packed", source.name), matrix.packed_shape().map(Expr::from));
                plan.derived.push(TensorSpec { name, dtype: matrix.dtype, shape: shape.into() });
                let sources = match matrix.state.checked_sub(schema.states.len()) {
                    Some(derived) => plan.sources[derived].clone(),
                    None => vec![matrix.state],
                };
                plan.sources.push(sources);
                plan.refresh.reads.push(matrix.state);
                plan.refresh.writes.push(copy);
                copies.insert(matrix, copy);
                let bytes = (2 * matrix.packed_bytes()).into();
                packers.push(Call {
                    exchange: Exchange::None,
                    kernel: add(&mut variants, matrix.packer(), false),
                    buffers: vec![Location::State(matrix.state), Location::State(copy)],
                    immediates: Vec::new(),
                    cost: Cost { bytes, ..Cost::NONE },
                });
            }
            let Some(&copy) = copies.get(&matrix) else { continue };
            entry.reads.push(copy);
            call.buffers.push(Location::State(copy));
            call.kernel = *packed_forms.entry(call.kernel).or_insert_with(|| {
                let mut kernel = variants[call.kernel].kernel.clone();
                kernel.bindings.push(matrix.binding(Access::Read));
                add(&mut variants, kernel, true)
            });
        }
    }
    plan.refresh.steps.extend((!packers.is_empty()).then_some(packers));
    let classes = plan.classes.iter_mut().map(|own| &mut own.routine);
    for routine in plan.entries.iter_mut().chain(classes).chain([&mut plan.refresh]) {
        routine.reads.sort_unstable();
        routine.reads.dedup();
    }
    (variants, plan)
}

pub fn distinct_and_used(variants: &[Variant], plan: Plan<Wave>) -> (Vec<Variant>, Plan<Wave>) {
    let (mut kept, mut numbers) = (Vec::new(), HashMap::new());
    let mut renumbered = vec![None; variants.len()];
    let plan = plan.map_steps(|mut waves| {
        for call in waves.iter_mut().flatten() {
            let variant = &variants[call.kernel];
            call.kernel = *renumbered[call.kernel].get_or_insert_with(|| {
                *numbers.entry(variant).or_insert_with(|| {
                    kept.push(variant.clone());
                    kept.len() - 1
                })
            });
        }
        waves
    });
    (kept, plan)
}

/// The right operand of a single product, if it is a fixed view of a state and would be packed.
fn right_operand(kernel: &Kernel, call: &Call) -> Option<Matrix> {
    let Skeleton::Matmul(matmul) = &kernel.skeleton else { return None };
    let (product, b) = (matmul.product, &matmul.b);
    let (Location::State(state), false) =
        (call.buffers[b.buffer], matmul.unpacked.is_some() || matmul.groups.is_some())
    else {
        return None;
    };
    let matrix = Matrix {
        state,
        dtype: kernel.bindings[b.buffer].dtype,
        shape: [product.k.as_const()?, product.n.as_const()?],
        offset: b.offset.as_const()?,
        strides: [b.strides[0].as_const()?, b.strides[1].as_const()?],
    };
    (product.m.at_bounds() > FEW && matrix.shape[1] > FEW).then_some(matrix)
}

impl Matrix {
    fn packed_shape(&self) -> [i64; 3] {
        let [k, n] = self.shape;
        [(n + 2 * PANEL - 1) / (2 * PANEL) * 2, k, PANEL]
    }

    fn packed_bytes(&self) -> i64 {
        self.packed_shape().iter().product::<i64>() * self.dtype.size() as i64
    }

    fn binding(&self, access: Access) -> Binding {
        Binding { dtype: self.dtype, access, is_invariant: access == Access::Read }
    }

    /// The map that fills the copy, with zeros beyond the last column.
    fn packer(&self) -> Kernel {
        let [k, n] = self.shape;
        let (rows, cols) = (Expr::from(self.packed_shape()[0] * k), Expr::from(PANEL));
        let (row, col) = (Expr::var(Var::Row, rows), Expr::var(Var::Col, cols));
        let column = row / k * PANEL + col;
        let offset = row % k * self.strides[0] + column * self.strides[1] + self.offset;
        let inside = Some(Expr::from(n - 1) - column).filter(|bound| !bound.is_non_negative());
        let load = Scalar::Load { buffer: 0, offset, guard: Vec::from_iter(inside) };
        Kernel {
            name: "pack".to_owned(),
            skeleton: Skeleton::Map,
            rows,
            cols,
            segments: Expr::ONE,
            partials: Expr::ZERO,
            bindings: vec![self.binding(Access::Read), self.binding(Access::WriteState)],
            body: vec![Value { op: load, dtype: self.dtype }],
            stores: vec![Store::Point { buffer: 1, offset: row * PANEL + col, value: 0 }],
            wide: true,
        }
    }
}
