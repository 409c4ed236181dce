//! What the compiler's middle knows of a backend: a profile of its device, and the kernels that it
//! offers for a problem. Times are in microseconds.

use crate::graph::{OpaqueKernel, Window};
use crate::kernel::{AttentionShape, Matmul, Product, ScatterShape, SparseShape};
use crate::{DType, Expr};

pub trait Target {
    fn device(&self) -> &Device;

    /// The ways in which it can do the problem. With none, the compiler does it another way; every
    /// target has some for a plain product, a reduction, a scatter, a scan and a window.
    fn candidates(&self, problem: &Problem) -> Vec<Candidate>;

    /// The target as a loop's body finds it, if that differs.
    fn in_loop(&self) -> Option<Box<dyn Target + '_>> {
        None
    }

    /// The fastest candidate, or the first of those.
    fn best(&self, problem: &Problem) -> Option<Candidate> {
        self.candidates(problem).into_iter().min_by(|a, b| a.time.total_cmp(&b.time))
    }

    /// Into how many parts the best candidate divides the problem.
    fn parts(&self, problem: &Problem) -> i64 {
        self.best(problem).map_or(1, |best| best.parts.at_bounds())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Device {
    /// Multiprocessors, or the threads that work is divided for.
    pub processors: i64,
    /// The most that one block can have.
    pub shared_bytes: i64,
    /// Bytes of memory traffic in a microsecond.
    pub bandwidth: f64,
    /// Memory moves in aligned pieces of this size, however little of one is used.
    pub sector_bytes: i64,
    pub rates: Rates,
    /// The results in a product's largest tile. Zero where tiles follow each call's own sizes.
    pub largest_tile: i64,
    /// What a kernel takes beyond its work.
    pub launch: f64,
    /// The bytes to which the operands of products and attention must be aligned, with one stride
    /// of one. `None` takes any strides.
    pub alignment: Option<i64>,
    /// A map or row kernel may store a result where an operand lies, if it loads that only where the
    /// same point stores, or once for a row, from that row, before its first reduction.
    pub overwrites_operands: bool,
}

/// Operations in a microsecond: simple ones in scalar code, and those of each type of product.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub scalar: f64,
    pub f32: f64,
    pub tf32: f64,
    pub half: f64,
}

/// Something that one kernel might do. Each says what its [parts](Candidate::parts) are.
#[derive(Clone, Copy, Debug)]
pub enum Problem<'a> {
    /// Split-K partial sums.
    Matmul(Product),
    /// Several products that share accumulators, whose k add up to this one's. It has one part.
    SumOfProducts(Product),
    /// Two such products of one left operand. It has one part.
    PairOfProducts(Product),
    /// One with few rows, whose right operand is the rows of a quantised weight. It is taken in place
    /// of a matvec. Split-K partial sums.
    Quantised(Product),
    /// `count` of them that would otherwise be one, with a kernel after it. It has one part.
    Gates { each: Product, count: i64 },
    /// The `m` vectors with each of `matrices`. With `reduces`, the prologue that computes the
    /// vectors has reductions, as a norm does. Each part repeats the prologue.
    Matvec { product: Product, matrices: i64, reduces: bool },
    /// For a gradient, the partial sums that each key head's gradients are left in.
    Attention(AttentionShape),
    /// Pieces of each line, whose results are reduced in turn.
    Reduce(Reduction),
    /// Pieces of each line, which are scanned side by side and then joined.
    PrefixScan(Reduction),
    /// Pieces of the rows, each scattered into slots of its own.
    Scatter(ScatterShape),
    /// A whole scatter of rows in any order, which is offered where that pays. Words of scratch space.
    Totals(ScatterShape),
    /// A scatter whose rows are sorted by slot first, which is offered where that pays for all the
    /// `sharers` of its indices, itself among them. Words of scratch space.
    Segments { shape: ScatterShape, sharers: &'a [ScatterShape] },
    /// Words of scratch space. A target need not offer to overwrite, or to find a few largest keys
    /// in short rows.
    Sparse(SparseShape),
    /// For a result in the taps' domain, partial sums.
    Window { window: &'a Window, channels: Expr },
    /// A row kernel that has values up to `reach` rows away at hand. Partial sums of its columns.
    Rows { rows: Expr, cols: Expr, reach: i64 },
    /// A product whose epilogue sums columns. Partial sums.
    MatmulWithSums(&'a Matmul),
    /// A kernel in place of a call's body. It has one part.
    Foreign(&'a OpaqueKernel),
}

/// Sizes at their bounds.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub lines: i64,
    pub length: i64,
    /// Neighbouring lines, rather than a line's elements, are adjacent in memory.
    pub across: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub parts: Expr,
    pub time: f64,
}

impl Device {
    /// The time to move `count` elements that lie `stride` apart.
    pub fn moving(&self, count: i64, dtype: DType, stride: i64) -> f64 {
        let size = dtype.size() as i64;
        let each = size.saturating_mul(stride).clamp(size, self.sector_bytes.max(size));
        count.max(0) as f64 * each as f64 / self.bandwidth
    }

    /// How many bytes could be moved in the time that a launch takes.
    pub fn launch_bytes(&self) -> i64 {
        (self.launch * self.bandwidth).round() as i64
    }

    /// The least that a kernel can take, which moves these bytes and does these operations.
    pub fn roofline(&self, bytes: f64, operations: f64, rate: f64) -> f64 {
        self.launch + (bytes / self.bandwidth).max(operations / rate)
    }

    /// The problem in `parts`, taking its [roofline](Self::roofline). Partial results cost a trip
    /// through memory and a launch.
    pub fn candidate(&self, problem: &Problem, parts: impl Into<Expr>) -> Candidate {
        let parts = parts.into();
        let count = |sizes: &[Expr]| {
            sizes.iter().map(|size| size.at_bounds().max(0) as f64).product::<f64>()
        };
        let product = |product: &Product, matrices: f64| {
            let Product { batch, m, n, k, dtype, .. } = *product;
            let operands = count(&[batch, m, k]) + matrices * count(&[batch, k, n]);
            let results = count(&[batch, m, n]);
            let bytes = (operands + results) * dtype.size() as f64;
            (
                self.roofline(bytes, 2.0 * matrices * count(&[batch, m, n, k]), self.rate(product)),
                results,
            )
        };
        let streaming = |elements: f64| self.roofline(4.0 * elements, elements, self.rates.scalar);
        let (whole, partial) = match *problem {
            Problem::Matmul(own) | Problem::SumOfProducts(own) | Problem::Quantised(own) => {
                product(&own, 1.0)
            }
            Problem::PairOfProducts(own) => product(&own, 2.0),
            Problem::Gates { each, count } => product(&each, count as f64),
            Problem::Matvec { product: own, matrices, .. } => {
                (product(&own, matrices as f64).0, 0.0)
            }
            Problem::MatmulWithSums(own) => (product(&own.whole(), 1.0).0, count(&[own.product.n])),
            Problem::Attention(shape) => {
                let keys =
                    count(&[shape.batch, shape.kv_heads.into(), shape.keys, shape.width.into()]);
                let rate = match shape.dtype {
                    DType::F32 if shape.tf32 => self.rates.tf32,
                    DType::F32 => self.rates.f32,
                    _ => self.rates.half,
                };
                let bytes = 2.0 * keys * shape.dtype.size() as f64;
                (self.roofline(bytes, count(&[shape.flops()]), rate), keys)
            }
            Problem::Reduce(own) | Problem::PrefixScan(own) => {
                (streaming(own.lines as f64 * own.length as f64), own.lines as f64)
            }
            Problem::Scatter(ScatterShape { batch, slots, count: rows, cols }) => {
                (streaming(count(&[batch, slots + rows, cols])), count(&[batch, slots, cols]))
            }
            Problem::Totals(own) | Problem::Segments { shape: own, .. } => {
                (self.candidate(&Problem::Scatter(own), 1).time, 0.0)
            }
            Problem::Sparse(own) => (streaming(count(&[own.rows, own.length + own.count])), 0.0),
            Problem::Window { window, channels } => {
                let taps = window.axes.iter().map(|axis| axis.taps as f64).product::<f64>();
                let terms = count(&[window.terms(), channels]);
                (
                    self.roofline(8.0 * terms / taps, terms, self.rates.scalar),
                    taps * count(&[channels]),
                )
            }
            Problem::Rows { rows, cols, .. } => (streaming(count(&[rows, cols])), count(&[cols])),
            Problem::Foreign(_) => (self.launch, 0.0),
        };
        let is_split = parts != Expr::ONE && partial > 0.0;
        let joining = if is_split { streaming(2.0 * partial * count(&[parts])) } else { 0.0 };
        Candidate { parts, time: whole + joining }
    }

    pub(crate) fn rate(&self, product: &Product) -> f64 {
        match (product.dtype, product.tf32) {
            (DType::F32, false) => self.rates.f32,
            (DType::F32, true) => self.rates.tf32,
            _ => self.rates.half,
        }
    }
}
