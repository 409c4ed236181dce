//! Splitting the variable of a kernel's innermost loop, so that no address divides it.
//!
//! An address such as `col / 64 * 1024 + col % 64` would be gathered one element at a time. With
//! `col * 64 + lane` in place of `col` it is `col * 1024 + lane`, which loads whole vectors.

use tensorweld_ir::kernel::{Kernel, Store};
use tensorweld_ir::{Atom, Expr, Var};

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
        let mut periods = divisors(kernel, inner);
        periods.retain(|period| period.typical() >= SHORTEST && !period.has_vars());
        // A period may be zero only where the axis then has no points.
        periods
            .retain(|&period| (period - 1).is_non_negative() || extent.exact_div(period).is_some());
        periods.sort_by_key(|&period| (-period.typical(), period));
        periods.dedup();
        let candidates = [None].into_iter().chain(periods.into_iter().map(Some)).map(with_period);
        let best = candidates.min_by_key(|lanes| divisors(&lanes.kernel, Var::Lane).len());
        best.expect("not splitting is always a candidate")
    }
}

/// What the kernel's index expressions divide `var` by, once for each division.
fn divisors(kernel: &Kernel, var: Var) -> Vec<Expr> {
    let offsets = kernel.stores.iter().filter_map(|store| match *store {
        Store::Point { offset, .. } | Store::Row { offset, .. } => Some(offset),
        Store::ColumnSum { .. } | Store::Check { .. } => None,
    });
    let mut pending: Vec<Expr> =
        kernel.body.iter().flat_map(|value| value.op.expressions()).chain(offsets).collect();
    let mut divisors = Vec::new();
    while let Some(expr) = pending.pop() {
        for atom in expr.terms().into_iter().flat_map(|term| term.atoms) {
            match atom {
                Atom::Div(a, b) | Atom::Mod(a, b) if a.uses(var) => {
                    divisors.push(b);
                    pending.push(a);
                }
                Atom::Min(a, b) => pending.extend([a, b]),
                _ => {}
            }
        }
    }
    divisors
}
