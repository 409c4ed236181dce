//! The scalar code of a kernel.

use crate::{
    Atom, BinaryOp, DType, Expr, Literal, Quantization, QuantizedParts, ReduceOp, UnaryOp, Var,
};

/// A place in a kernel's body.
pub type ValueId = u32;

/// A bf16 or f16 value is computed in f32 and then rounded to its type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub op: Scalar,
    pub dtype: DType,
}

/// Holds when none of its expressions is negative.
pub type Guard = Vec<Expr>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Const(Literal),
    /// One of the call's i64 immediates.
    Immediate(usize),
    /// The expression's value, as an i64.
    Index(Expr),
    Holds(Guard),
    /// Zero, without touching memory, where the guard fails.
    Load {
        buffer: usize,
        offset: Expr,
        guard: Guard,
    },
    /// The i64 operand clamped to `0..extent`. Expressions name it with [`Var::Value`].
    Position {
        index: ValueId,
        extent: Expr,
    },
    Unary(UnaryOp, ValueId),
    Binary(BinaryOp, ValueId, ValueId),
    /// `a * b + c` in f32, rounded once where the hardware can.
    MulAdd(ValueId, ValueId, ValueId),
    Select(ValueId, ValueId, ValueId),
    Cast(ValueId),
    /// `((byte >> shift) & (2^bits - 1)) - bias` as an f32: the code of a quantised weight.
    Field {
        byte: ValueId,
        shift: Expr,
        bits: u8,
        bias: u8,
    },
    /// [`uniform`](crate::scalar::uniform) of a key, a stream and a counter.
    Random(ValueId, ValueId, ValueId),
    /// A result of a matmul, scatter, scan or window skeleton.
    Accumulator(usize),
    /// An operand of a region that a skeleton inlines.
    Argument(usize),
    /// The operand reduced over the row's columns, in an order that is the same on every run.
    RowReduce(ReduceOp, ValueId),
    /// The f32 sum of `matrix * vector` over the columns of a matvec.
    Dot {
        matrix: ValueId,
        vector: ValueId,
        /// Where `matrix` comes from, for a target that has routines for whole rows.
        stored: Option<StoredRows>,
    },
    /// The operand this many rows on, in the same column; anything where there is no such row.
    /// Only in the row kernels of a target that offers to slide.
    Shifted(ValueId, i64),
}

/// Element `(i, j, ..)` is at `offset + i * strides[0] + j * strides[1] + ..`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    pub buffer: usize,
    /// In a matmul or a scatter this may use [`Var::Batch`].
    pub offset: Expr,
    pub strides: Vec<Expr>,
}

/// A matrix whose rows each lie in one stretch of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoredRows {
    Dense(RowStart),
    Quantized { format: Quantization, parts: QuantizedParts<RowStart> },
}

/// The first element of row [`Var::Row`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowStart {
    pub buffer: usize,
    pub offset: Expr,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Store {
    /// Once for each point.
    Point { buffer: usize, offset: Expr, value: ValueId },
    /// Once for each row, even if there are no columns. Row, matvec and scan kernels only.
    Row { buffer: usize, offset: Expr, value: ValueId },
    /// Fills dense f32 `[segments, partials, cols]` with rows that add up to the value's sum over
    /// the segment's rows. The generator deals the rows out, the same way on every run.
    ColumnSum { buffer: usize, value: ValueId },
    /// Where the i64 is outside `0..bound`, sets the fault word, unless it is set already, to
    /// [`encode_fault`](crate::encode_fault). Map kernels only.
    Check { check: u32, index: ValueId, bound: Expr },
}

impl Scalar {
    /// Whether it takes a pass over the row.
    pub fn is_reduction(&self) -> bool {
        matches!(self, Scalar::RowReduce(..) | Scalar::Dot { .. })
    }

    /// The index expressions that it evaluates.
    pub fn expressions(&self) -> Vec<Expr> {
        match self {
            Scalar::Index(e) | Scalar::Field { shift: e, .. } => vec![*e],
            Scalar::Holds(guard) => guard.clone(),
            Scalar::Load { offset, guard, .. } => guard.iter().chain([offset]).copied().collect(),
            _ => Vec::new(),
        }
    }

    /// The values that it uses, those named inside index expressions included.
    pub fn operands(&self) -> Vec<ValueId> {
        let mut operands = match *self {
            Scalar::Position { index: a, .. }
            | Scalar::Field { byte: a, .. }
            | Scalar::Unary(_, a)
            | Scalar::Cast(a)
            | Scalar::Shifted(a, _)
            | Scalar::RowReduce(_, a) => vec![a],
            Scalar::Binary(_, a, b) | Scalar::Dot { matrix: a, vector: b, .. } => vec![a, b],
            Scalar::MulAdd(a, b, c) | Scalar::Select(a, b, c) | Scalar::Random(a, b, c) => {
                vec![a, b, c]
            }
            _ => Vec::new(),
        };
        operands.extend(self.expressions().into_iter().flat_map(values_named_in));
        operands
    }
}

/// The positions that an expression names.
pub fn values_named_in(e: Expr) -> Vec<ValueId> {
    let mut named = Vec::new();
    e.for_each_leaf(&mut |atom| {
        if let Atom::Var(Var::Value(id), _) = atom {
            named.push(id);
        }
    });
    named
}

impl Store {
    pub fn is_per_row(&self) -> bool {
        matches!(self, Store::Row { .. })
    }

    pub fn value(&self) -> ValueId {
        match *self {
            Store::Point { value, .. }
            | Store::Row { value, .. }
            | Store::ColumnSum { value, .. } => value,
            Store::Check { index, .. } => index,
        }
    }

    pub fn buffer(&self) -> Option<usize> {
        match *self {
            Store::Point { buffer, .. }
            | Store::Row { buffer, .. }
            | Store::ColumnSum { buffer, .. } => Some(buffer),
            Store::Check { .. } => None,
        }
    }

    pub fn offset(&self) -> Option<Expr> {
        match *self {
            Store::Point { offset, .. } | Store::Row { offset, .. } => Some(offset),
            Store::ColumnSum { .. } | Store::Check { .. } => None,
        }
    }

    /// Its value, and those named inside its offset.
    pub fn operands(&self) -> Vec<ValueId> {
        let named = self.offset().into_iter().flat_map(values_named_in);
        [self.value()].into_iter().chain(named).collect()
    }
}
