//! The skeletons of scatters, and of the [sparse operations](Sparse).

use super::body::{Strided, Value};
use crate::graph::Sparse;
use crate::{DType, Expr, ReduceOp, Var};

/// A batch of problems, each of which sends `count` rows of `cols` elements to `slots` slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScatterShape {
    pub batch: Expr,
    pub slots: Expr,
    pub count: Expr,
    pub cols: Expr,
}

/// Accumulator 0 at row `b * slots + s`, column `j`, is the f32 sum or maximum of the source's
/// elements `(i, j)` over those `i` of problem `b` for which `index[i] == s`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    pub op: ReduceOp,
    pub shape: ScatterShape,
    /// `[count]`, i64. An index outside `0..slots` matches nothing.
    pub index: Strided,
    /// The last is the source's f32 element at [`ScatterShape::point`].
    pub source: Vec<Value>,
    /// `[slots + 1]`, i32: how many indices are below each slot. With these the indices are i32, ascend,
    /// and lie in `0..=slots`.
    pub starts: Option<Strided>,
    /// The binding of the f32 scratch space that the target asked for, if it did.
    pub scratch: Option<usize>,
}

impl ScatterShape {
    /// The position in the source of column [`Var::Col`] of row [`Var::Row`] of problem [`Var::Batch`].
    pub fn point(&self) -> Expr {
        let row = Expr::var(Var::Batch, self.batch) * self.count + Expr::var(Var::Row, self.count);
        row * self.cols + Expr::var(Var::Col, self.cols)
    }
}

/// The first operand is `[rows, length]`, of `dtype`, and the result is `[rows, count]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SparseShape {
    pub op: Sparse,
    pub dtype: DType,
    pub rows: Expr,
    pub length: Expr,
    pub count: Expr,
}

/// The bindings of a sparse operation, whose matrices are dense.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SparseCall {
    pub shape: SparseShape,
    pub operands: Vec<usize>,
    pub result: usize,
    /// The i32 scratch space that the target asked for, if it did.
    pub scratch: Option<usize>,
}

impl SparseShape {
    /// How many columns an operand has.
    pub fn columns(&self, operand: usize) -> Expr {
        match (self.op, operand) {
            (_, 0) | (Sparse::Overwrite, 1) => self.length,
            _ => self.count,
        }
    }
}
