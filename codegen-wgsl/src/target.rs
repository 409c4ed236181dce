//! The kernels that WebGPU offers.

use tensorweld_ir::Expr;
use tensorweld_ir::target::{Candidate, Device, Problem, Rates, Target};

use crate::{attention, matmul, row, scan, scatter, sparse};

/// How many threads keep a large card busy.
pub const BUSY_THREADS: i64 = 1 << 17;

/// A desktop card, without its tensor cores. Choices do not depend on the adapter that is found later.
const CARD: Device = Device {
    processors: 64,
    shared_bytes: 16 << 10,
    bandwidth: 1e6,
    sector_bytes: 32,
    rates: Rates { scalar: 10e6, f32: 20e6, tf32: 20e6, half: 20e6 },
    largest_tile: 128 * 64,
    launch: 4.0,
    alignment: Some(16),
    overwrites_operands: false,
};

pub struct WebGpu;

impl Target for WebGpu {
    fn device(&self) -> &Device {
        &CARD
    }

    fn candidates(&self, problem: &Problem) -> Vec<Candidate> {
        let parts: Option<Expr> = match *problem {
            Problem::Matmul(product) => Some(matmul::splits(&product).into()),
            Problem::Matvec { product, .. } => row::matvec_teams(&product).map(Expr::from),
            Problem::Attention(shape) => attention::is_offered(&shape).then_some(Expr::ONE),
            Problem::Reduce(lines) => Some(row::pieces(lines).into()),
            Problem::PrefixScan(lines) => Some(scan::parts(lines).into()),
            Problem::Scatter(shape) => Some(scatter::splits(shape).into()),
            Problem::Segments { shape, .. } => scatter::sorts_first(shape).then_some(Expr::ZERO),
            Problem::Sparse(shape) => sparse::scratch_words(shape),
            Problem::Window { window, channels } => {
                Some(crate::window::splits(window, channels).into())
            }
            Problem::SumOfProducts(_)
            | Problem::PairOfProducts(_)
            | Problem::Quantised(_)
            | Problem::Gates { .. }
            | Problem::Rows { .. }
            | Problem::MatmulWithSums(_)
            | Problem::Totals(_)
            | Problem::Foreign(_) => None,
        };
        Vec::from_iter(parts.map(|parts| CARD.candidate(problem, parts)))
    }
}

/// The least power of two that is at least `count`, up to `most`.
pub fn power_of_two(count: i64, most: i64) -> i64 {
    (count.clamp(1, most.max(1)) as u64).next_power_of_two() as i64
}
