//! What the scheduler needs to know about the CPU. No answer depends on the number of threads, so
//! neither does any result.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::{AttentionShape, Product, Skeleton};
use tensorweld_ir::schedule::Target;

/// Work is divided until it could keep this many threads busy.
const TASKS: i64 = 32;

/// The fewest elements that are worth a task of their own.
const GRAIN: i64 = 1 << 14;

/// The fewest rows that are worth a partial sum of their own.
const STRIP: i64 = 32;

pub struct Cpu;

impl Target for Cpu {
    fn operand_alignment(&self) -> Option<i64> {
        None
    }

    fn fuses_attention(&self, _: &AttentionShape) -> bool {
        true
    }

    fn stores_at_positions(&self) -> bool {
        true
    }

    fn gathers_operands(&self) -> bool {
        true
    }

    fn unpacks_operands(&self) -> bool {
        true
    }

    fn spreads_gradients(&self, shape: &AttentionShape) -> bool {
        shape.heads > shape.kv_heads && shape.batch.typical() * shape.kv_heads < TASKS
    }

    fn matmul_splits(&self, product: &Product) -> i64 {
        let outputs = (product.batch * product.m * product.n).typical();
        (TASKS / (outputs / 1024).max(1)).min(product.k.typical() / 4096).max(1)
    }

    fn reduction_splits(&self, outputs: i64, length: i64, across: bool) -> i64 {
        // Rows that lie side by side are summed one column after another, which loses accuracy.
        let (tasks, longest) = if across { (outputs / 64, 1 << 10) } else { (outputs, 1 << 18) };
        let for_threads = (TASKS / tasks.max(1)).min(outputs.saturating_mul(length) / GRAIN);
        for_threads.min(length / STRIP).max(length / longest).max(1)
    }

    fn scatter_splits(&self, _: i64, _: i64) -> i64 {
        1
    }

    fn strips(&self, skeleton: &Skeleton, rows: Expr, _: Expr) -> Option<Expr> {
        let strips = (rows.typical() / STRIP).clamp(1, TASKS).max(rows.typical() >> 12);
        matches!(skeleton, Skeleton::Row { across: false }).then_some(strips.into())
    }

    fn operations_per_byte(&self) -> i64 {
        2
    }

    fn launch_bytes(&self) -> i64 {
        4096
    }
}
