//! The heavy part of a kernel, for which each target has code of its own.

use std::sync::Arc;

use super::body::{Guard, StoredRows, Strided, Value, ValueId};
use super::sparse::{Scatter, SparseCall};
use crate::graph::{Grouping, Limit, Modifier, OpaqueKernel};
use crate::window::{Domain, WindowAxis, WindowReduction};
use crate::{DType, Expr, Literal, Var};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Skeleton {
    /// Every point is independent.
    Map,
    /// The body may hold `RowReduce`. With `across`, neighbouring rows, rather than neighbouring
    /// columns, are adjacent in memory.
    Row {
        across: bool,
    },
    /// The rows and columns are those of one or more matrices, and [`Var::Batch`] counts the
    /// vectors. The body holds a `Dot` for each matrix. What comes before a dot's vector is the
    /// prologue, which may hold `RowReduce`; what comes after the dots is stored once for each row
    /// and vector.
    Matvec {
        vectors: Expr,
    },
    Matmul(Matmul),
    Scatter(Scatter),
    /// Has no body.
    Sparse(SparseCall),
    Scan(Scan),
    Window(Window),
    /// Has no body.
    Attention(Attention),
    /// Has no body.
    AttentionBackward(Attention, Box<AttentionGradients>),
    /// A model's own kernel, with the bindings that are its arguments. Has no body.
    Foreign(Arc<OpaqueKernel>, Vec<usize>),
    /// The runtime averages the one binding's `cols` floats over the ranks. Has no body.
    AllReduce,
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
    /// The split-K factor: how many partial products there are. The generator divides `k` among
    /// them as it likes.
    pub splits: i64,
}

impl Product {
    /// Whether its operands are f32 and must keep that precision.
    pub fn is_exact_f32(&self) -> bool {
        self.dtype == DType::F32 && !self.tf32
    }
}

/// Accumulator 0 at row `(split * batch + b) * m + i`, column `j`, is element `(i, j)` of that
/// part of product `b`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub product: Product,
    /// `[m, k]`.
    pub a: Strided,
    /// `[k, n]`.
    pub b: Strided,
    /// More right operands, with `b`'s strides, whose products with `a` are the further accumulators.
    /// Then there is one batch and one split, and nothing is gathered or added.
    pub paired: Vec<Strided>,
    /// Where `a` is, if no strides describe it.
    pub gathered: Option<Gathered>,
    /// How `b` is computed, if it is not in memory. Only its strides then mean anything, and
    /// nothing is gathered or added. There is one batch, or else `groups` and matrices that follow each other.
    pub unpacked: Option<Unpacked>,
    /// Further products that go into the same accumulators. Then there is one batch and one split.
    pub addends: Vec<Addend>,
    /// Which matrices each product reads, if not those of its own number. Then there is one split, and
    /// nothing is paired, gathered or added.
    pub groups: Option<Groups>,
}

/// A table of dense i64s that chooses a [`Matmul`]'s operands, whose offsets' [`Var::Batch`] then counts
/// what it chooses among.
///
/// By rows, it has the right matrix of each product, or one past the last for a product of zeros. By sums,
/// a product adds up those of the pairs of matrices from its own entry to the next one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    pub grouping: Grouping,
    pub table: usize,
    /// How many there are to choose from.
    pub matrices: Expr,
}

/// A product with a [`Matmul`]'s `m`, `n` and types.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Addend {
    pub k: Expr,
    pub a: Strided,
    pub b: Strided,
}

/// A left operand that is read in aligned runs along the axis whose stride is given as one: an
/// implicit convolution. [`Var::Col`] counts runs, and [`Var::Row`] is the other axis. The groups
/// of a convolution are a [`Var::Batch`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gathered {
    /// How many elements a run has.
    pub run: i64,
    pub offset: Expr,
    /// Where it fails the run is zeros.
    pub guard: Guard,
}

/// A right operand that is widened from narrower state on its way into a tile.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unpacked {
    /// The last is the operand's element at [`Matmul::unpacked_at`].
    pub values: Vec<Value>,
    pub stored: Option<StoredRows>,
    /// The quantised rows that it is the 16-bit rounding of.
    pub rounded: Option<StoredRows>,
}

impl Matmul {
    /// How many accumulators each point has.
    pub fn accumulators(&self) -> i64 {
        1 + self.paired.len() as i64
    }

    /// `b`, and those that are paired with it.
    pub fn rights(&self) -> impl Iterator<Item = &Strided> {
        [&self.b].into_iter().chain(&self.paired)
    }

    /// Whether nothing is gathered, unpacked, added or grouped.
    pub fn is_plain(&self) -> bool {
        let Matmul { product: _, a: _, b: _, paired: _, gathered, unpacked, addends, groups } =
            self;
        gathered.is_none() && unpacked.is_none() && addends.is_empty() && groups.is_none()
    }

    /// How many matrices `a` and `b` have.
    pub fn matrices(&self) -> [Expr; 2] {
        match self.groups {
            Some(Groups { grouping: Grouping::Rows, matrices, .. }) => {
                [self.product.batch, matrices]
            }
            Some(Groups { grouping: Grouping::Sums, matrices, .. }) => [matrices; 2],
            None => [self.product.batch; 2],
        }
    }

    /// The rows and columns of all `b`'s matrices, as its strides lay them out.
    pub fn b_lines(&self) -> [Expr; 2] {
        let Product { n, k, .. } = self.product;
        let [rows, cols] = if self.b.strides[0] == Expr::ONE { [n, k] } else { [k, n] };
        [self.matrices()[1] * rows, cols]
    }

    /// The element of `b`, in row-major order, that a point of the unpacker is.
    pub fn unpacked_at(&self) -> Expr {
        let ([rows, cols], Product { n, k, .. }) = (self.b_lines(), self.product);
        let [row, col] = [Expr::var(Var::Row, rows), Expr::var(Var::Col, cols)];
        if self.b.strides[0] == Expr::ONE {
            (row / n * k + col) * n + row % n
        } else {
            row * n + col
        }
    }

    /// The one product that is as much work as this with its pair and its addends.
    pub fn whole(&self) -> Product {
        let k = self.addends.iter().fold(self.product.k, |k, addend| k + addend.k);
        let k = match self.groups {
            Some(Groups { grouping: Grouping::Sums, matrices, .. }) => {
                k * matrices / self.product.batch
            }
            _ => k,
        };
        Product { n: self.product.n * self.accumulators(), k, ..self.product }
    }
}

/// A [prefix scan](crate::graph::PrefixScan) along each row, from its first column to its last.
///
/// At a point, the accumulators after the carries are the step's other results. Those before are
/// the last carries, which are only ever stored as they are, once for a row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    /// As in [`Skeleton::Row`].
    pub across: bool,
    /// The first carries, which do not vary along the row.
    pub first: Vec<ValueId>,
    /// The step's arguments after the carries. They use no accumulator.
    pub operands: Vec<ValueId>,
    pub step: Function,
    pub join: Option<Join>,
    pub parts: Option<Parts>,
}

/// The pieces that the target cuts a scan's lines into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Parts {
    pub most: i64,
    /// The binding of scratch space with the carries of that many, for each line. Floats are f32.
    pub totals: usize,
}

/// As in the [graph](crate::graph::Join).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Join {
    pub identity: Vec<Literal>,
    pub combine: Function,
}

/// Scalar arithmetic on arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    pub values: Vec<Value>,
    pub results: Vec<ValueId>,
}

impl Scan {
    /// If each of a point's results is a next carry, which those are.
    pub fn totals(&self) -> Option<Vec<usize>> {
        let (next, others) = self.step.results.split_at(self.first.len());
        others.iter().map(|result| next.iter().position(|own| own == result)).collect()
    }
}

/// A [window operation](crate::graph::Window). The columns are the channels. The rows are the
/// batch and the result's positions, or the splits and the taps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub batch: Expr,
    pub axes: Vec<WindowAxis>,
    /// Each has strides for the batch, the axes and the channels, and the last is one.
    pub operands: Vec<(Domain, Strided)>,
    pub result: Domain,
    /// The last value is the term. The arguments are the operands and then the tap's number.
    pub term: Vec<Value>,
    pub reduction: WindowReduction,
    /// How many partial sums each tap has. The generator divides the windows as it likes.
    pub splits: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    pub batch: Expr,
    pub heads: i64,
    /// Query head `h` uses key and value head `h / (heads / kv_heads)`.
    pub kv_heads: i64,
    pub queries: Expr,
    pub keys: Expr,
    /// With [`Modifier::Page`], how many keys a page has. Their first stride is then that of the pages.
    pub page: i64,
    /// Of queries and keys.
    pub width: i64,
    pub value_width: i64,
    pub dtype: DType,
    /// f32 operands may be rounded to tf32.
    pub tf32: bool,
    /// Query `i` sees the keys `0..=i`.
    pub causal: bool,
    /// Multiplies the scores.
    pub scale: Literal,
    pub limit: Limit,
    /// A bit for each [`Modifier`].
    pub modifiers: u8,
    /// A query that sees none of the keys gives NaN.
    pub is_strict: bool,
    pub is_gradient: bool,
    /// The gradients of the keys or of the values are needed.
    pub gives_keys: bool,
}

impl AttentionShape {
    pub fn has(&self, modifier: Modifier) -> bool {
        self.modifiers >> modifier as u8 & 1 == 1
    }

    /// With a cache, those for a full one. Scores that a mask hides are counted.
    pub fn flops(&self) -> Expr {
        let (widths, is_triangle) =
            (self.width + self.value_width, self.causal && self.limit == Limit::None);
        let products = if self.is_gradient { 2 * widths + self.width } else { widths };
        let per_score = products * if is_triangle { 1 } else { 2 };
        self.batch * self.heads * self.queries * self.keys * per_score
    }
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
    /// The binding of the scores' log-sum-exp: dense f32 `[batch, heads, queries, parts]`.
    pub lse: usize,
    /// `[keys]` or the start, with an offset that may use [`Var::Batch`].
    pub limit: Option<Strided>,
    /// The last of each one's values is its f32 element. [`Var::Batch`] counts the heads of all batches,
    /// [`Var::Row`] the queries and [`Var::Col`] the keys, or their tiles. Accumulator 0 is the product.
    pub modifiers: Vec<(Modifier, Vec<Value>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AttentionGradients {
    pub d_out: Strided,
    pub dq: Strided,
    pub dk: Strided,
    pub dv: Strided,
    /// The heads of `dk` and `dv`: the keys' own, or the queries', which leaves partial sums.
    pub heads: i64,
    /// The binding of scratch space as large as `lse`.
    pub scratch: usize,
    /// The binding of the scores' gradient: dense `[batch, heads, queries, keys]`.
    pub d_scores: Option<usize>,
}
