//! The map skeleton: each thread takes a few neighbouring points.

use tensorweld_ir::Expr;
use tensorweld_ir::kernel::Kernel;
use tensorweld_ir::loops::Block;

use crate::draft::Draft;
use crate::points::{At, Points, lanes};

pub fn draft(kernel: &Kernel) -> Draft<'_> {
    let lanes = lanes(kernel, kernel.rows * kernel.cols);
    let runs = kernel.cols / lanes;
    let (draft, mut run, number) = Draft::for_each(kernel, kernel.rows * runs);
    let row = draft.coordinate(&mut run, "row", &number / runs, kernel.rows);
    let own = draft.coordinate(&mut run, "run", number % runs, runs);
    let points = At::new(row, Expr::ZERO).run(own, lanes);
    Points::new(&draft, kernel).store(&mut run, &points, |_| true);
    draft.run(&run)
}

/// For a step that the runtime does itself.
pub fn nothing(kernel: &Kernel) -> Draft<'_> {
    Draft::new(kernel, 1, Expr::ZERO).run(&Block::default())
}
