//! Splitting the variable of a kernel's innermost loop, so that no address divides it.
//!
//! An address such as `col / 64 * 1024 + col % 64` would be gathered one element at a time. With
//! `col * 64 + lane` in place of `col` it is `col * 1024 + lane`, which loads whole vectors.

use tensorweld_ir::kernel::Kernel;
use tensorweld_ir::{Expr, Var};

/// Shorter loops gain less from vectors than they lose in starting.
const SHORTEST: i64 = 4;

/// A kernel whose inner variable counts periods, with [`Var::Lane`] the place within one.
pub struct Lanes {
    pub kernel: Kernel,
    /// None if the lane covers the whole axis.
    pub period: Option<Expr>,
}

impl Lanes {
    pub fn split(kernel: &Kernel, inner: Var) -> Lanes {
        let extent = if inner == Var::Row { kernel.rows } else { kernel.cols };
        let with_period = |period: Option<Expr>| {
            let lane = Expr::var(Var::Lane, period.unwrap_or(extent));
            let start = period.map_or(Expr::ZERO, |p| Expr::var(inner, extent.div_ceil(p)) * p);
            let split = |expr: Expr| expr.with(inner, start + lane);
            Lanes { kernel: kernel.map_expressions(&split, &split), period }
        };
        let mut periods = kernel.divisors_of(inner);
        periods.retain(|period| period.at_bounds() >= SHORTEST && !period.has_vars());
        // A period may be zero only where the axis then has no points.
        periods
            .retain(|&period| (period - 1).is_non_negative() || extent.exact_div(period).is_some());
        periods.sort_by_key(|&period| (-period.at_bounds(), period));
        periods.dedup();
        let candidates = [None].into_iter().chain(periods.into_iter().map(Some)).map(with_period);
        let best = candidates.min_by_key(|lanes| lanes.kernel.divisors_of(Var::Lane).len());
        best.expect("not splitting is always a candidate")
    }
}
