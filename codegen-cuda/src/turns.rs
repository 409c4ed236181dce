//! Finds a kernel's transposed accesses.
//!
//! Such a kernel deals its points out in tiles, so that a warp uses whole sectors in both directions.

use tensorweld_ir::kernel::{Kernel, Scalar, Store};
use tensorweld_ir::{Atom, Expr, Var};

/// Some of a kernel's accesses are far apart along a row, but adjacent `step` points on.
#[derive(Clone, Copy)]
pub struct Turn {
    pub step: Expr,
    /// How many of their elements fill a sector.
    pub per_sector: i64,
}

pub fn turn_of(kernel: &Kernel) -> Option<Turn> {
    const SECTOR_BYTES: i64 = 32;
    let loads = kernel.body.iter().filter_map(|value| match value.op {
        Scalar::Load { buffer, offset, .. } => Some((buffer, offset)),
        _ => None,
    });
    let stores = kernel.stores.iter().filter_map(|store| match *store {
        Store::Point { buffer, offset, .. } => Some((buffer, offset)),
        _ => None,
    });
    let cols = kernel.cols.at_bounds().max(1);
    let by_rows = kernel.divisors_of(Var::Row).into_iter().chain([Expr::ONE]);
    let steps =
        Vec::from_iter(by_rows.map(|rows| rows * kernel.cols).chain(kernel.divisors_of(Var::Col)));
    loads.chain(stores).find_map(|(buffer, offset)| {
        let at = |point: i64| {
            offset.eval(&|atom| match atom {
                Atom::Size { max, .. } => max,
                Atom::Var(Var::Row, _) => point / cols,
                Atom::Var(Var::Col, _) => point % cols,
                _ => 0,
            })
        };
        let per_sector = SECTOR_BYTES / kernel.bindings[buffer].dtype.size() as i64;
        let step = *steps.iter().find(|step| at(step.at_bounds()) - at(0) == 1)?;
        ((at(1) - at(0)).abs() >= per_sector).then_some(Turn { step, per_sector })
    })
}
