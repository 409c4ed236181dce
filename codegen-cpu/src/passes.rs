//! What each pass over a kernel's points does with its values.

use std::collections::BTreeSet;

use tensorweld_ir::kernel::{Kernel, Scalar, Store, ValueId, values_named_in};
use tensorweld_ir::{BinaryOp, Expr, ReduceOp, UnaryOp};

/// A value that costs this much is kept from one pass over a row to the next, not recomputed.
const WORTH_KEEPING: i64 = 20;

/// The values that are variables where code is being written.
pub type Scope = BTreeSet<ValueId>;

/// Something that is done with a value at each point.
#[derive(Clone, Copy)]
pub struct Sink {
    pub value: ValueId,
    pub action: Action,
}

#[derive(Clone, Copy)]
pub enum Action {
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
    /// It is first multiplied by `factor`, if there is one.
    Reduce {
        op: ReduceOp,
        total: ValueId,
        factor: Option<ValueId>,
    },
    /// It goes to the row's scratch space.
    Keep {
        slot: usize,
    },
    /// It goes to the `Factor` that the rows of a matrix are multiplied by.
    Share,
    /// It goes to the tile's room.
    Fill,
}

/// The [`cost`] of a function such as `exp`.
pub const CALL: i64 = 20;

/// About how many simple operations a value takes.
pub fn cost(op: &Scalar) -> i64 {
    use UnaryOp::{Cos, Erf, Exp, Log, Log1p, Rsqrt, Sigmoid, Sin, Sqrt, Tanh};
    match op {
        Scalar::Const(_) | Scalar::Immediate(_) => 0,
        Scalar::Unary(Sin | Cos, _) | Scalar::Binary(BinaryOp::Pow, ..) => 50,
        Scalar::Unary(Exp | Log | Log1p | Tanh | Sigmoid | Erf, _) | Scalar::Random(..) => CALL,
        Scalar::Unary(Sqrt | Rsqrt, _) | Scalar::Binary(BinaryOp::Div | BinaryOp::Rem, ..) => 5,
        _ => 1,
    }
}

/// The stores that are made once for each row, or else the others.
pub fn stores(kernel: &Kernel, is_per_row: bool) -> Vec<Sink> {
    let sink = |store: &Store| {
        let action = match *store {
            Store::Point { buffer, offset, .. } | Store::Row { buffer, offset, .. } => {
                Action::Store { buffer, offset }
            }
            Store::ColumnSum { buffer, .. } => Action::SumColumn { buffer },
            Store::Check { check, bound, .. } => Action::Check { check, bound },
        };
        Sink { value: store.value(), action }
    };
    kernel.stores.iter().filter(|store| store.is_per_row() == is_per_row).map(sink).collect()
}

/// The reductions of each pass, but for those that are `done` some other way.
pub fn reductions(kernel: &Kernel, done: &[ValueId]) -> Vec<Vec<Sink>> {
    let stages = kernel.stages();
    let mut passes = vec![Vec::new(); stages.iter().copied().max().unwrap_or(0)];
    for (total, stage) in kernel.ids().zip(stages).filter(|(id, _)| !done.contains(id)) {
        let (op, value, factor) = match *kernel.op(total) {
            Scalar::RowReduce(op, value) => (op, value, None),
            Scalar::Dot { matrix, vector, .. } => (ReduceOp::Sum, matrix, Some(vector)),
            _ => continue,
        };
        passes[stage - 1].push(Sink { value, action: Action::Reduce { op, total, factor } });
    }
    passes
}

pub fn roots(sinks: &[Sink]) -> Vec<ValueId> {
    let others = |sink: &Sink| match sink.action {
        Action::Store { offset, .. } => values_named_in(offset),
        Action::Reduce { factor, .. } => Vec::from_iter(factor),
        _ => Vec::new(),
    };
    sinks.iter().map(|sink| sink.value).chain(sinks.iter().flat_map(others)).collect()
}

pub fn totals(sinks: &[Sink]) -> Vec<(ReduceOp, ValueId)> {
    let total = |sink: &Sink| {
        if let Action::Reduce { op, total, .. } = sink.action { Some((op, total)) } else { None }
    };
    sinks.iter().filter_map(total).collect()
}

/// The values outside `scope` that `roots` are made from, stopping at totals and at `kept`.
pub fn needed(kernel: &Kernel, roots: &[ValueId], scope: &Scope, kept: &[ValueId]) -> Scope {
    let (mut needed, mut pending) = (Scope::new(), roots.to_vec());
    while let Some(id) = pending.pop() {
        let is_leaf = kept.contains(&id) || kernel.op(id).is_reduction();
        if !scope.contains(&id) && needed.insert(id) && !is_leaf {
            pending.extend(kernel.op(id).operands());
        }
    }
    needed
}

/// Has each pass keep the costly values that a later one needs, and says how many there are.
pub fn plan_keeping(
    kernel: &Kernel,
    passes: &mut [Vec<Sink>],
    is_per_lane: impl Fn(ValueId) -> bool,
) -> usize {
    let mut kept = Vec::new();
    for pass in 0..passes.len() {
        let later: Vec<ValueId> =
            passes[pass + 1..].iter().flat_map(|sinks| roots(sinks)).collect();
        for id in needed(kernel, &roots(&passes[pass]), &Scope::new(), &kept).into_iter().rev() {
            let is_costly = cost(kernel.op(id)) >= WORTH_KEEPING
                && is_per_lane(id)
                && kernel.dtype(id).is_float();
            if is_costly
                && !kept.contains(&id)
                && needed(kernel, &later, &Scope::new(), &kept).contains(&id)
            {
                passes[pass].push(Sink { value: id, action: Action::Keep { slot: kept.len() } });
                kept.push(id);
            }
        }
    }
    kept.len()
}
