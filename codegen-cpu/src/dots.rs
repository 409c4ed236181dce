//! Finds a row kernel's sums that are a matrix's row times a vector that all rows share.
//!
//! The runtime has routines for those which keep up with memory, even for quantised weights.

use tensorweld_ir::kernel::{Kernel, Scalar, ValueId};
use tensorweld_ir::{BinaryOp, DType, Expr, INT4_GROUP, Quantization, ReduceOp, Var};

/// A shorter row is not worth a call.
const SHORTEST: i64 = 32;

pub struct Dot {
    pub total: ValueId,
    /// The vector's element.
    pub factor: ValueId,
    pub weights: Weights,
}

pub enum Weights {
    /// f32 or bf16.
    Plain(RowStart),
    Int8 {
        codes: RowStart,
        scale: ValueId,
    },
    Int4 {
        codes: RowStart,
        scales: RowStart,
    },
}

pub struct RowStart {
    pub buffer: usize,
    pub offset: Expr,
}

struct Matcher<'a> {
    kernel: &'a Kernel,
    by_row: Vec<bool>,
    by_col: Vec<bool>,
    stages: Vec<usize>,
}

pub fn find(kernel: &Kernel) -> Vec<Dot> {
    let matcher = Matcher::new(kernel);
    let values = (0..kernel.body.len() as ValueId).filter(|_| kernel.cols.typical() >= SHORTEST);
    values.filter_map(|id| matcher.dot(id)).collect()
}

/// The kind, codes and scales of an unpacker's rows, if they are plainly quantised.
pub fn quantised(unpacker: &Kernel) -> Option<(Quantization, [RowStart; 2])> {
    let matcher = Matcher::new(unpacker);
    match matcher.weights(unpacker.body.len() as ValueId - 1)? {
        Weights::Plain(_) => None,
        Weights::Int8 { codes, scale } => {
            let scales = matcher.row_start(scale, DType::F32, Expr::ZERO, Expr::ZERO)?;
            Some((Quantization::Int8, [codes, scales]))
        }
        Weights::Int4 { codes, scales } => Some((Quantization::Int4, [codes, scales])),
    }
}

impl<'a> Matcher<'a> {
    fn new(kernel: &'a Kernel) -> Self {
        let [by_row, by_col] = [Var::Row, Var::Col].map(|var| kernel.varies_with(var));
        Matcher { kernel, by_row, by_col, stages: kernel.stages() }
    }

    fn dot(&self, total: ValueId) -> Option<Dot> {
        let &Scalar::RowReduce(ReduceOp::Sum, term) = self.op(total, DType::F32)? else {
            return None;
        };
        self.product(term, |weight, factor| {
            let is_shared = self.by_row[weight as usize] && !self.by_row[factor as usize];
            Some(Dot { total, factor, weights: self.weights(weight).filter(|_| is_shared)? })
        })
    }

    fn weights(&self, id: ValueId) -> Option<Weights> {
        let plain = self.adjacent(id, DType::F32);
        let plain = plain.or_else(|| self.adjacent(self.widened(id)?, DType::BF16));
        plain.map(Weights::Plain).or_else(|| {
            self.product(id, |code, scale| {
                self.int8(code, scale).or_else(|| self.int4(code, scale))
            })
        })
    }

    fn int8(&self, code: ValueId, scale: ValueId) -> Option<Weights> {
        let codes = self.adjacent(self.widened(code)?, DType::I8)?;
        (!self.by_col[scale as usize] && self.stages[scale as usize] == 0)
            .then_some(Weights::Int8 { codes, scale })
    }

    /// The form that unpacking [`Quantization::Int4`] takes.
    fn int4(&self, code: ValueId, scale: ValueId) -> Option<Weights> {
        let nibble = self.widened(self.with_constant(code, BinaryOp::Sub, 8.0, DType::F32)?)?;
        let &Scalar::Select(is_low, low, high) = self.op(nibble, DType::U8)? else { return None };
        let byte = self.with_constant(low, BinaryOp::And, 15.0, DType::U8)?;
        let half = self.with_constant(is_low, BinaryOp::Eq, 0.0, DType::Bool)?;
        let &Scalar::Index(half) = self.op(half, DType::I64)? else { return None };

        let (size, bytes) = (INT4_GROUP as i64, INT4_GROUP as i64 / 2);
        let group = Expr::var(Var::Probe(0), self.kernel.cols.exact_div(size)?);
        let [own_half, place] =
            [(1, 2), (2, bytes)].map(|(n, end)| Expr::var(Var::Probe(n), end.into()));
        let col = group * size + own_half * bytes + place;
        let codes = self.row_start(byte, DType::U8, col, group * bytes + place)?;
        let scales = self.row_start(self.widened(scale)?, DType::F16, col, group)?;
        let is_same_byte = self.with_constant(high, BinaryOp::Div, 16.0, DType::U8)? == byte;
        (is_same_byte && half.with(Var::Col, col) == own_half)
            .then_some(Weights::Int4 { codes, scales })
    }

    fn adjacent(&self, id: ValueId, dtype: DType) -> Option<RowStart> {
        let col = Expr::var(Var::Probe(0), self.kernel.cols);
        self.row_start(id, dtype, col, col)
    }

    /// If the value is a load whose column `col` lies `distance` into its row.
    fn row_start(&self, id: ValueId, dtype: DType, col: Expr, distance: Expr) -> Option<RowStart> {
        let load @ &Scalar::Load { buffer, offset, ref guard } = self.op(id, dtype)? else {
            return None;
        };
        let start = offset.with(Var::Col, Expr::ZERO);
        let is_plain = guard.is_empty() && load.operands().is_empty();
        (is_plain && offset.with(Var::Col, col) == start + distance)
            .then_some(RowStart { buffer, offset: start })
    }

    fn widened(&self, id: ValueId) -> Option<ValueId> {
        if let &Scalar::Cast(narrow) = self.op(id, DType::F32)? { Some(narrow) } else { None }
    }

    /// The other operand, if the value is `op` of it and this constant.
    fn with_constant(
        &self,
        id: ValueId,
        op: BinaryOp,
        constant: f32,
        dtype: DType,
    ) -> Option<ValueId> {
        let is_it = |id: ValueId| matches!(self.kernel.body[id as usize].op, Scalar::Const(own) if own.as_f32() == constant);
        match *self.op(id, dtype)? {
            Scalar::Binary(own, a, b) if own == op && is_it(b) => Some(a),
            Scalar::Binary(own @ (BinaryOp::And | BinaryOp::Eq), a, b) if own == op && is_it(a) => {
                Some(b)
            }
            _ => None,
        }
    }

    /// What `find` makes of the factors of an f32 product, in either order.
    fn product<T>(&self, id: ValueId, find: impl Fn(ValueId, ValueId) -> Option<T>) -> Option<T> {
        match *self.op(id, DType::F32)? {
            Scalar::Binary(BinaryOp::Mul, a, b) => find(a, b).or_else(|| find(b, a)),
            _ => None,
        }
    }

    fn op(&self, id: ValueId, dtype: DType) -> Option<&Scalar> {
        let value = &self.kernel.body[id as usize];
        (value.dtype == dtype).then_some(&value.op)
    }
}
