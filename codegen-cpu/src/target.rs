//! The kernels that the CPU offers. Nothing here depends on the number of threads, so neither does
//! any result.

use tensorweld_ir::Expr;
use tensorweld_ir::graph::Sparse;
use tensorweld_ir::kernel::SparseShape;
use tensorweld_ir::target::{Candidate, Device, Problem, Rates, Reduction, Target};

/// Work is divided until it could keep this many threads busy.
const TASKS: i64 = 32;
/// The fewest elements that are worth a task of their own.
const GRAIN: i64 = 1 << 14;
/// The fewest rows that are worth a partial sum of their own.
const FEWEST_ROWS: i64 = 32;
/// With more terms, a sum that is taken in order loses accuracy.
const LONGEST_SUM: i64 = 1 << 12;
/// A shorter row is not worth a call to a matvec's routine.
const SHORTEST_DOT: i64 = 32;
/// A longer sort has its scratch space in the arena.
const LONG_SORT: i64 = 1 << 15;

/// One core with AVX2.
const CORE: Device = Device {
    processors: TASKS,
    shared_bytes: 0,
    bandwidth: 16e3,
    sector_bytes: 64,
    rates: Rates { scalar: 32e3, f32: 80e3, tf32: 80e3, half: 80e3 },
    largest_tile: 0,
    launch: 0.256,
    alignment: None,
    overwrites_operands: false,
};

pub struct Cpu;

impl Target for Cpu {
    fn device(&self) -> &Device {
        &CORE
    }

    fn candidates(&self, problem: &Problem) -> Vec<Candidate> {
        let parts = match *problem {
            Problem::Matmul(product) => {
                let outputs = (product.batch * product.m * product.n).at_bounds();
                (TASKS / (outputs / 1024).max(1)).min(product.k.at_bounds() / 4096)
            }
            Problem::Matvec { product, reduces: false, .. } if product.m == Expr::ONE => {
                let lines = Reduction {
                    lines: product.n.at_bounds(),
                    length: product.k.at_bounds(),
                    across: false,
                };
                if lines.length < SHORTEST_DOT || pieces(lines) > 1 {
                    return Vec::new();
                }
                TASKS
            }
            Problem::Attention(shape)
                if shape.is_gradient && shape.batch.at_bounds() * shape.kv_heads < TASKS =>
            {
                shape.heads / shape.kv_heads
            }
            Problem::Attention(_) | Problem::Scatter(_) => 1,
            Problem::Sparse(SparseShape { op, rows, length, count, .. }) => {
                let is_long = matches!(op, Sparse::Sort { .. }) && count.at_bounds() >= LONG_SORT;
                let words = if is_long { rows * length * 4 } else { Expr::ZERO };
                return vec![CORE.candidate(problem, words)];
            }
            Problem::Reduce(lines) => pieces(lines),
            Problem::PrefixScan(_) => 1,
            Problem::Window { window, .. } => {
                let windows = window
                    .axes
                    .iter()
                    .fold(window.batch, |count, axis| count * axis.windows)
                    .at_bounds();
                (windows / 256).min(8).max(windows / LONGEST_SUM)
            }
            Problem::Rows { rows, reach: 0, .. } => {
                (rows.at_bounds() / FEWEST_ROWS).min(TASKS).max(rows.at_bounds() / LONGEST_SUM)
            }
            Problem::SumOfProducts(_)
            | Problem::PairOfProducts(_)
            | Problem::Quantised(_)
            | Problem::Gates { .. }
            | Problem::Matvec { .. }
            | Problem::Rows { .. }
            | Problem::MatmulWithSums(_)
            | Problem::Totals(_)
            | Problem::Segments { .. }
            | Problem::Foreign(_) => return Vec::new(),
        };
        vec![CORE.candidate(problem, parts.max(1))]
    }
}

fn pieces(Reduction { lines, length, across }: Reduction) -> i64 {
    // Rows that lie side by side are summed one column after another, which loses accuracy.
    let (tasks, longest) = if across { (lines / 64, 1 << 10) } else { (lines, 1 << 18) };
    let for_threads = (TASKS / tasks.max(1)).min(lines.saturating_mul(length) / GRAIN);
    for_threads.min(length / FEWEST_ROWS).max(length / longest)
}
