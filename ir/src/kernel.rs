//! Kernel descriptions: what the scheduler hands to every code generator.
//!
//! A kernel covers `rows × cols` points, named by [`Var::Row`] and [`Var::Col`]. Its skeleton does
//! the heavy part; its body is a list of scalar values, evaluated at each point; its stores say
//! which of them reach memory. Offsets and strides count elements.
//!
//! A buffer that is both loaded and stored is loaded only at the offset at which the same point
//! stores, so a generator must finish a point's loads before that point's stores, and no more.

use crate::{Atom, BinaryOp, DType, Expr, Literal, ReduceOp, UnaryOp, Var};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// An identifier that says what was fused. It need not be unique.
    pub name: String,
    pub skeleton: Skeleton,
    pub rows: Expr,
    pub cols: Expr,
    /// How many partial results each [`Store::ColumnSum`] has.
    pub strips: Expr,
    pub bindings: Vec<Binding>,
    /// Operands come before their users.
    pub body: Vec<Value>,
    pub stores: Vec<Store>,
    /// Some index does not fit in 32 bits.
    pub wide: bool,
}

/// A buffer parameter. No two of a kernel's written bindings overlap any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub dtype: DType,
    pub access: Access,
    /// It is state that no kernel of the routine writes.
    pub is_steady: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
    /// Stores are skipped if the fault word was set when the kernel began.
    WriteState,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Skeleton {
    /// Every point is independent.
    Map,
    /// The body may hold [`Scalar::RowReduce`]. With `across`, neighbouring rows, rather than
    /// neighbouring columns, are adjacent in memory.
    Row {
        across: bool,
    },
    Matmul(Matmul),
    Scatter(Scatter),
    /// Has no body.
    Attention(Attention),
    /// Has no body.
    AttentionBackward(Attention, Box<AttentionGradients>),
}

/// Element `(i, j, ..)` is at `offset + i * strides[0] + j * strides[1] + ..`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    pub buffer: usize,
    /// In a matmul or a scatter this may use [`Var::Batch`].
    pub offset: Expr,
    pub strides: Vec<Expr>,
}

/// The sizes and types of a batch of products `[m, k] × [k, n]`, accumulated in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub batch: Expr,
    pub m: Expr,
    pub n: Expr,
    pub k: Expr,
    /// Of both operands.
    pub dtype: DType,
    /// f32 operands may be rounded to tf32.
    pub tf32: bool,
    /// How many partial products there are; the generator divides `k` among them as it likes.
    pub splits: i64,
}

/// [`Scalar::Accumulator`] at row `(split * batch + b) * m + i`, column `j`, is element `(i, j)`
/// of that part of product `b`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub product: Product,
    /// `[m, k]`.
    pub a: Strided,
    /// `[k, n]`.
    pub b: Strided,
    /// A second right operand, with `b`'s strides, whose product with `a` is accumulator 1. Then
    /// there is one batch and one split, and nothing is gathered or added.
    pub twin: Option<Strided>,
    /// Where `a` is, if no strides describe it.
    pub gathered: Option<Gathered>,
    /// If `b` is not in memory, the body of the [map](Kernel::unpacker) that computes it from state.
    /// Only `b`'s strides then mean anything, and there is one batch and nothing gathered or added.
    pub unpacked: Vec<Value>,
    /// Further products that go into the same accumulators. Then there is one batch and one split.
    pub addends: Vec<Addend>,
}

/// A product with a [`Matmul`]'s `m`, `n` and types.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Addend {
    pub k: Expr,
    pub a: Strided,
    pub b: Strided,
}

impl Matmul {
    /// Whether `b` is computed.
    pub fn unpacks(&self) -> bool {
        !self.unpacked.is_empty()
    }

    /// How many accumulators each point has.
    pub fn accumulators(&self) -> i64 {
        1 + i64::from(self.twin.is_some())
    }

    /// The rows and columns of `b` as its strides lay it out.
    fn b_lines(&self) -> [Expr; 2] {
        let Product { n, k, .. } = self.product;
        if self.b.strides[0] == Expr::ONE { [n, k] } else { [k, n] }
    }

    /// The element of `b` that a point of the unpacker is.
    pub fn unpacked_at(&self) -> [Expr; 2] {
        let [rows, cols] = self.b_lines();
        let [row, col] = [Expr::var(Var::Row, rows), Expr::var(Var::Col, cols)];
        if self.b.strides[0] == Expr::ONE { [col, row] } else { [row, col] }
    }

    /// The one product that is as much work as this, its twin and its addends.
    pub fn whole(&self) -> Product {
        let k = self.addends.iter().fold(self.product.k, |k, addend| k + addend.k);
        Product { n: self.product.n * self.accumulators(), k, ..self.product }
    }
}

/// A left operand that is read in aligned runs along the axis whose stride is given as one: an
/// implicit convolution. [`Var::Col`] counts runs, and [`Var::Row`] is the other axis. Only for a
/// target that takes any strides may there be a [`Var::Batch`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gathered {
    /// How many elements a run has.
    pub run: i64,
    pub offset: Expr,
    /// Where it fails the run is zeros.
    pub guard: Guard,
}

/// [`Scalar::Accumulator`] at row `b * slots + s`, column `j`, is the f32 sum, in order, of
/// `source[i, j]` over those `i` of problem `b` for which `index[i] == s`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    pub batch: Expr,
    pub slots: Expr,
    pub count: Expr,
    /// `[count]`, i64. An index outside `0..slots` matches nothing.
    pub index: Strided,
    /// `[count, cols]`, of any floating type.
    pub source: Strided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    pub batch: Expr,
    pub heads: i64,
    /// Query head `h` uses key and value head `h / (heads / kv_heads)`.
    pub kv_heads: i64,
    pub queries: Expr,
    pub keys: Expr,
    /// Of queries, keys and values alike.
    pub width: i64,
    pub dtype: DType,
    /// Query `i` sees the keys `0..=i`.
    pub causal: bool,
    /// Multiplies the scores.
    pub scale: Literal,
    pub limit: Limit,
    pub is_gradient: bool,
}

/// What else decides which keys a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Limit {
    None,
    /// A bool for each batch and key: whether to keep it.
    Mask,
    /// An i64 that is added to each causal query's position.
    Start,
}

/// Tensors are `[batch, head, position, width]`, and their last stride is 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub shape: AttentionShape,
    pub q: Strided,
    pub k: Strided,
    pub v: Strided,
    /// Written by the forward kernel and read by the backward one, like `lse`.
    pub out: Strided,
    /// The binding of the scores' log-sum-exp: dense f32 `[batch, heads, queries]`.
    pub lse: usize,
    /// `[keys]`, with an offset that may use [`Var::Batch`], or the one start.
    pub limit: Option<Strided>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionGradients {
    pub d_out: Strided,
    pub dq: Strided,
    pub dk: Strided,
    pub dv: Strided,
    /// The binding of scratch space as large as `lse`.
    pub scratch: usize,
}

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
    /// The i64 operand clamped to `0..extent`; expressions name it with [`Var::Value`].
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
    /// [`uniform`](crate::scalar::uniform) of a key, a stream and a counter.
    Random(ValueId, ValueId, ValueId),
    /// One of the f32 results of a matmul or scatter skeleton.
    Accumulator(usize),
    /// The operand reduced over the row's columns, in an order that is the same on every run.
    RowReduce(ReduceOp, ValueId),
    /// The operand this many rows on, in the same column; anything where there is no such row.
    /// Only in the row kernels of a target that has a window of rows.
    Shifted(ValueId, i64),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Store {
    /// Once for each point.
    Point { buffer: usize, offset: Expr, value: ValueId },
    /// Once for each row, even if there are no columns. Row kernels only.
    Row { buffer: usize, offset: Expr, value: ValueId },
    /// Fills dense f32 `[strips, cols]` so that the strips add up to the value's sum over all
    /// rows. The generator deals the rows out to the strips, the same way on every run.
    ColumnSum { buffer: usize, value: ValueId },
    /// Where the i64 is outside `0..bound`, sets the fault word, unless it is set already, to
    /// [`encode_fault`](crate::encode_fault). Map kernels only.
    Check { check: u32, index: ValueId, bound: Expr },
}

impl Scalar {
    /// The index expressions that it evaluates.
    pub fn expressions(&self) -> Vec<Expr> {
        match self {
            Scalar::Index(e) => vec![*e],
            Scalar::Holds(guard) => guard.clone(),
            Scalar::Load { offset, guard, .. } => guard.iter().chain([offset]).copied().collect(),
            _ => Vec::new(),
        }
    }

    /// The values it uses, those named inside index expressions included.
    pub fn operands(&self) -> Vec<ValueId> {
        match *self {
            Scalar::Position { index: a, .. }
            | Scalar::Unary(_, a)
            | Scalar::Cast(a)
            | Scalar::Shifted(a, _)
            | Scalar::RowReduce(_, a) => vec![a],
            Scalar::Binary(_, a, b) => vec![a, b],
            Scalar::MulAdd(a, b, c) | Scalar::Select(a, b, c) | Scalar::Random(a, b, c) => {
                vec![a, b, c]
            }
            _ => {
                let mut named = Vec::new();
                for e in self.expressions() {
                    e.for_each_leaf(&mut |atom| {
                        if let Atom::Var(Var::Value(id), _) = atom {
                            named.push(id);
                        }
                    });
                }
                named
            }
        }
    }
}

impl Store {
    /// Its value, and those named inside its offset.
    pub fn operands(&self) -> Vec<ValueId> {
        let (Store::Point { offset, .. } | Store::Row { offset, .. }) = *self else {
            return vec![self.value()];
        };
        [vec![self.value()], Scalar::Index(offset).operands()].concat()
    }
    pub fn value(&self) -> ValueId {
        match *self {
            Store::Point { value, .. }
            | Store::Row { value, .. }
            | Store::ColumnSum { value, .. } => value,
            Store::Check { index, .. } => index,
        }
    }
}

impl Kernel {
    /// For a product with an [unpacked](Matmul::unpacked) operand, a map without stores whose last
    /// value is that operand. Its columns run along the first axis whose stride is one.
    pub fn unpacker(&self) -> Option<Kernel> {
        let Skeleton::Matmul(matmul) = &self.skeleton else { return None };
        let [rows, cols] = matmul.b_lines();
        matmul.unpacks().then(|| Kernel {
            skeleton: Skeleton::Map,
            rows,
            cols,
            body: matmul.unpacked.clone(),
            stores: Vec::new(),
            ..self.clone()
        })
    }

    /// Whether a row uses values of its neighbours.
    pub fn slides(&self) -> bool {
        self.body.iter().any(|value| matches!(value.op, Scalar::Shifted(..)))
    }
    /// For each value, whether it changes with `var`, which is `Row`, `Col` or `Lane`.
    pub fn varies_with(&self, var: Var) -> Vec<bool> {
        let mut varies: Vec<bool> = Vec::with_capacity(self.body.len());
        for value in &self.body {
            varies.push(match &value.op {
                Scalar::Accumulator(_) => true,
                Scalar::RowReduce(..) => var == Var::Row,
                op => {
                    op.expressions().iter().any(|e| e.uses(var))
                        || op.operands().iter().any(|&v| varies[v as usize])
                }
            });
        }
        varies
    }

    /// For each value, how many passes over the row must finish before it is known.
    pub fn stages(&self) -> Vec<usize> {
        let mut stages: Vec<usize> = Vec::with_capacity(self.body.len());
        for value in &self.body {
            let latest = value.op.operands().iter().map(|&v| stages[v as usize]).max().unwrap_or(0);
            stages.push(latest + usize::from(matches!(value.op, Scalar::RowReduce(..))));
        }
        stages
    }

    /// What must be evaluated, in order, to get `roots` when the `known` values are at hand.
    pub fn needed_for(
        &self,
        roots: impl IntoIterator<Item = ValueId>,
        known: &[bool],
    ) -> Vec<ValueId> {
        let mut needed = vec![false; self.body.len()];
        let mut stack: Vec<ValueId> = roots.into_iter().collect();
        while let Some(id) = stack.pop() {
            if !known[id as usize] && !std::mem::replace(&mut needed[id as usize], true) {
                stack.extend(self.body[id as usize].op.operands());
            }
        }
        (0..).zip(needed).filter_map(|(id, needed)| needed.then_some(id)).collect()
    }

    /// The kernel with `rewrite` applied to each offset and index of its body and stores, and
    /// `rewrite_guard` to each guard expression.
    pub fn map_expressions(
        &self,
        rewrite: &dyn Fn(Expr) -> Expr,
        rewrite_guard: &dyn Fn(Expr) -> Expr,
    ) -> Kernel {
        let mut kernel = self.clone();
        let guarded = |guard: &mut Guard| guard.iter_mut().for_each(|e| *e = rewrite_guard(*e));
        for value in &mut kernel.body {
            match &mut value.op {
                Scalar::Index(e) => *e = rewrite(*e),
                Scalar::Holds(guard) => guarded(guard),
                Scalar::Load { offset, guard, .. } => {
                    *offset = rewrite(*offset);
                    guarded(guard);
                }
                _ => {}
            }
        }
        for store in &mut kernel.stores {
            if let Store::Point { offset, .. } | Store::Row { offset, .. } = store {
                *offset = rewrite(*offset);
            }
        }
        kernel
    }
}
