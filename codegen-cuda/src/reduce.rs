//! Reductions over a row, by the team of threads that shares it.

use std::collections::BTreeMap;

use tensorweld_ir::kernel::{Kernel, Scalar, Store, ValueId};
use tensorweld_ir::loops::{Block, Place, Point, Statement, Term, Type};
use tensorweld_ir::{BinaryOp, DType, ReduceOp};

use crate::thread::Thread;

/// The reductions of one pass over the row, gathered by operation and type, each with its operand.
pub type Pass = BTreeMap<(ReduceOp, DType), Vec<(ValueId, ValueId)>>;

/// More statements for an item whose values have been computed.
pub type Then<'a> = &'a dyn Fn(&Thread, &mut Block);

pub fn passes(kernel: &Kernel) -> Vec<Pass> {
    let mut passes: BTreeMap<usize, Pass> = BTreeMap::new();
    for ((id, value), stage) in (0..).zip(&kernel.body).zip(kernel.stages()) {
        if let Scalar::RowReduce(op, operand) = value.op {
            passes
                .entry(stage)
                .or_default()
                .entry((op, value.dtype))
                .or_default()
                .push((id, operand));
        }
    }
    passes.into_values().collect()
}

pub fn operands(pass: &Pass) -> Vec<ValueId> {
    pass.values().flatten().map(|&(_, operand)| operand).collect()
}

/// The most bytes that a thread shares with its team at once.
pub fn shared_bytes(passes: &[Pass]) -> i64 {
    passes
        .iter()
        .flatten()
        .map(|((_, dtype), members)| members.len() * dtype.size())
        .max()
        .unwrap_or(0) as i64
}

/// Defines a pass's reductions. `walk` computes some values at each of the thread's points.
pub fn reduce<'v>(
    thread: &mut Thread<'v>,
    block: &mut Block,
    pass: &Pass,
    walk: impl FnOnce(&mut Thread<'v>, &mut Block, &[ValueId], Then),
) {
    let totals = |dtype: DType, members: &[(ValueId, ValueId)]| {
        Place::array(
            format!("r{}", members[0].0),
            Type::holding(dtype),
            [(members.len() as i64).into()],
        )
    };
    for (&(op, dtype), members) in pass {
        let totals = totals(dtype, members);
        block.declare(&totals);
        (0..members.len() as i64)
            .for_each(|at| block.assign(&totals.at(at), Term::literal(op.identity(dtype), dtype)));
    }
    walk(thread, block, &operands(pass), &|thread, block| {
        for (&(op, dtype), members) in pass {
            for (number, &(id, operand)) in (0..).zip(members) {
                let (total, at) = (totals(dtype, members).at(number), thread.at_value(id));
                let combined = match fused_product(&thread.vectors.kernel, op, operand) {
                    Some((a, b)) => at.value(a).mul_add(at.value(b), total.get()),
                    None => total.get().binary(op.combiner(), at.value(operand)),
                };
                accumulate(thread, block, &total, combined);
            }
        }
    });
    for (&(op, dtype), members) in pass {
        let totals = totals(dtype, members);
        block.push(Statement::Reduce {
            op,
            totals: totals.clone(),
            workers: Term::given("Threads", Type::Opaque),
        });
        (0..)
            .zip(members)
            .for_each(|(number, &(id, _))| thread.define(block, id, totals.at(number).get()));
    }
}

/// Sets `total` to `combined` for each lane of an item that exists.
pub fn accumulate(thread: &Thread, block: &mut Block, total: &Place, combined: Term) {
    thread.each_lane(block, |block, lane| {
        let lane = if thread.vectors.is_ragged() { lane } else { 0.into() };
        block.when(lane.lt(Term::named("count")), |block| block.assign(total, combined));
    });
}

/// The factors of a product that is summed and has no other use, and so is not rounded.
fn fused_product(kernel: &Kernel, op: ReduceOp, operand: ValueId) -> Option<(ValueId, ValueId)> {
    let &Scalar::Binary(BinaryOp::Mul, a, b) = kernel.op(operand) else { return None };
    let users = kernel
        .body
        .iter()
        .flat_map(|value| value.op.operands())
        .chain(kernel.stores.iter().map(Store::value));
    ((op, kernel.dtype(operand)) == (ReduceOp::Sum, DType::F32)
        && users.filter(|&id| id == operand).count() == 1)
        .then_some((a, b))
}
