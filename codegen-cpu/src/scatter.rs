//! A scatter's source and epilogue, as the runtime's driver calls them.

use tensorweld_ir::kernel::{Kernel, Scalar, Scatter, Value, ValueId};
use tensorweld_ir::{DType, Expr, Var};

pub fn is_column(scatter: &Scatter) -> bool {
    scatter.shape.cols == Expr::ONE
}

/// A kernel of one column as one of one row, which vectorises.
pub fn as_row(kernel: &Kernel) -> Kernel {
    let turned = |e: Expr| e.with(Var::Row, Expr::var(Var::Col, kernel.rows));
    Kernel { rows: Expr::ONE, cols: kernel.rows, ..kernel.map_expressions(&turned, &turned) }
}

pub fn source(kernel: &Kernel, scatter: &Scatter) -> Kernel {
    let mut map = kernel.source().expect("a scatter has one");
    if is_column(scatter) {
        return as_row(&map);
    }
    let total = map.body.len() as ValueId;
    let combined =
        [Scalar::Accumulator(0), Scalar::Binary(scatter.op.combiner(), total, total - 1)];
    map.body.extend(combined.map(|op| Value { op, dtype: DType::F32 }));
    map
}
