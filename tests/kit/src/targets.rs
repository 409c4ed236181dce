//! Targets with extreme habits, so that small graphs reach every path of the scheduler.

use tensorweld_ir::graph::Sparse;
use tensorweld_ir::kernel::Limit;
use tensorweld_ir::target::{Candidate, Device, Problem, Rates, Target};

#[derive(Clone, Copy, Debug)]
pub struct ToyTarget {
    device: Device,
    fuses_attention: bool,
    /// Into how many parts it divides anything longer than four.
    splits: i64,
    /// How many partial sums a kernel leaves for each column, if it can sum columns.
    partials: Option<i64>,
}

/// A device that moves a byte in a microsecond.
const fn device(alignment: Option<i64>, operations: f64, launch: f64) -> Device {
    Device {
        processors: 4,
        shared_bytes: 0,
        bandwidth: 1.0,
        sector_bytes: 16,
        rates: Rates { scalar: operations, f32: operations, tf32: operations, half: operations },
        largest_tile: 1 << 10,
        launch,
        alignment,
        overwrites_operands: alignment.is_some(),
    }
}

pub const TARGETS: [ToyTarget; 4] = [
    // Launches are free and arithmetic is dear, so nearly everything is stored.
    ToyTarget { device: device(None, 1.0, 0.0), fuses_attention: false, splits: 1, partials: None },
    // The opposite, with the demands of a GPU.
    ToyTarget {
        device: device(Some(16), 64.0, 4e6),
        fuses_attention: true,
        splits: 3,
        partials: Some(2),
    },
    ToyTarget {
        device: device(Some(16), 1e6, 200.0),
        fuses_attention: true,
        splits: 1,
        partials: Some(1),
    },
    ToyTarget {
        device: device(None, 4.0, 2000.0),
        fuses_attention: true,
        splits: 2,
        partials: Some(3),
    },
];

impl Target for ToyTarget {
    fn device(&self) -> &Device {
        &self.device
    }

    fn candidates(&self, problem: &Problem) -> Vec<Candidate> {
        let pieces = |length: i64| Some(if length > 4 { self.splits } else { 1 });
        let parts = match *problem {
            Problem::Matmul(product) => pieces(product.k.at_bounds()),
            Problem::SumOfProducts(_) => (self.splits == 1).then_some(1),
            Problem::PairOfProducts(_) | Problem::Gates { .. } => self.device.alignment.map(|_| 1),
            Problem::Quantised(_) => self.partials.and(Some(self.splits)),
            Problem::Matvec { product, .. } => {
                let most = if self.splits == 2 { 4 } else { 1 };
                (product.m.as_const().is_some_and(|m| m <= most)).then_some(1)
            }
            Problem::Attention(shape) => {
                let row_bytes = shape.width * shape.dtype.size() as i64;
                let is_aligned = row_bytes % self.device.alignment.unwrap_or(1) == 0;
                let is_plain = shape.limit == Limit::None
                    && shape.modifiers == 0
                    && shape.width == shape.value_width;
                (self.fuses_attention && is_plain && is_aligned).then_some(1)
            }
            Problem::Reduce(lines) | Problem::PrefixScan(lines) => pieces(lines.length),
            Problem::Scatter(shape) => pieces(shape.count.at_bounds()),
            Problem::Segments { .. } => (self.partials == Some(1)).then_some(0),
            Problem::Sparse(shape) => {
                let is_few = shape.count.as_const().is_some_and(|count| count <= 4);
                let is_optional = match shape.op {
                    Sparse::Sort { descending, .. } => descending && is_few,
                    op => op == Sparse::Overwrite,
                };
                (!is_optional || self.device.alignment.is_none()).then_some(0)
            }
            Problem::Window { .. } => Some(self.splits),
            Problem::Rows { reach, .. } => self.partials.filter(|_| reach == 0 || self.splits == 1),
            Problem::MatmulWithSums(_) => self.partials,
            Problem::Totals(_) | Problem::Foreign(_) => None,
        };
        Vec::from_iter(parts.map(|parts| self.device.candidate(problem, parts)))
    }
}
