//! Predicts how long a call takes on kernels that were chosen for larger sizes, without scheduling
//! anything. Times are in microseconds.

use rustc_hash::FxHashMap;

use crate::analysis::{
    Lines, attention_shape, has_quantised_rows, is_from_state, is_transposed, product,
};
use crate::graph::{Graph, Limit, NodeId, Op};
use crate::kernel::{AttentionShape, Product};
use crate::target::{Candidate, Problem, Reduction, Target};
use crate::{Atom, Expr, Name};

/// How many times as long an operation takes on a kernel for more [`Rows`]. That pads
/// the rows, and fuses less of what is around it, such as norms, rotations and cache writes.
const MISFIT_SLOWDOWN: f64 = 1.35;

/// How many of a cache's positions a call is taken to read. Its capacity says little about that.
const FILLED_POSITIONS: f64 = 1024.0;

/// The kinds of kernel that a product or attention has, by how many rows they are for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rows {
    /// A matvec, an outer product, or attention of one query.
    One,
    /// A matvec of several vectors.
    Few,
    /// A [`Problem::Quantised`] with more rows than that.
    Dozens,
    Tiles,
}

/// An operation whose kernel depends on its sizes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Operation {
    /// With `is_weight`, the right operand is one that a matvec can stream.
    Product {
        product: Product,
        is_weight: bool,
        is_quantised: bool,
    },
    Attention(AttentionShape),
    /// Along `lines` lines of this `length`.
    Reduce {
        lines: Expr,
        length: Expr,
        across: bool,
    },
}

/// What a target does with an operation of constant sizes.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    operation: Operation,
    time: f64,
    parts: i64,
    rows: Rows,
}

/// An entry point's work, on one target.
pub(super) struct Estimator<'t> {
    target: &'t dyn Target,
    /// Each distinct operation, and how often a call does it.
    operations: Vec<(Operation, Expr)>,
    /// The traffic of arguments, results and new state, which no choice of kernels changes.
    bytes: Expr,
    known: FxHashMap<Operation, Choice>,
}

/// The choices for a call's own sizes, with how often each runs, and the time of all else.
pub(super) struct CallWork {
    choices: Vec<(Choice, f64)>,
    fixed_time: f64,
}

impl<'t> Estimator<'t> {
    pub fn new(graph: &Graph, target: &'t dyn Target) -> Self {
        let inputs = graph.ids().filter(|&id| matches!(graph.nodes[id].op, Op::Input(_)));
        let written = graph.writes.iter().map(|&(_, value)| value);
        let replaced = written.filter(|&id| !matches!(graph.nodes[id].op, Op::Update { .. }));
        // State is read and then written.
        let moved =
            inputs.chain(graph.outputs.iter().copied()).chain(replaced.flat_map(|id| [id; 2]));
        let bytes = moved.fold(Expr::ZERO, |sum, id| sum + graph.nodes[id].bytes());
        let mut estimator =
            Estimator { target, operations: Vec::new(), bytes, known: FxHashMap::default() };
        estimator.add(graph, Expr::ONE);
        estimator
    }

    fn add(&mut self, graph: &Graph, turns: Expr) {
        for (id, node) in graph.nodes.iter().enumerate() {
            match &node.op {
                Op::Loop(own) => self.add(&own.body, turns * own.length),
                Op::Call(own) => self.add(&own.body, turns),
                _ => {}
            }
            let Some(operation) = Operation::of(graph, id) else { continue };
            match self.operations.iter_mut().find(|(known, _)| *known == operation) {
                Some((_, count)) => *count = *count + turns,
                None => self.operations.push((operation, turns)),
            }
        }
    }

    /// The sets of sizes that count the rows of a layer: of a product with a matrix of constant
    /// size, or failing that, of any operation.
    pub fn row_sizes(&self) -> Vec<Vec<Name>> {
        let of_layer = |operation: Operation| match operation {
            Operation::Product { product: Product { batch, m, n, k, .. }, .. } => {
                k.as_const().and(m.as_const().or(n.as_const())).map(|_| batch * m * n)
            }
            _ => None,
        };
        let of_any = |operation: Operation| match operation {
            Operation::Product { product, .. } => Some(product.batch * product.m),
            Operation::Attention(shape) => Some(shape.batch * shape.queries),
            Operation::Reduce { lines, length, .. } => {
                Some(if lines.as_const().is_some() { length } else { lines })
            }
        };
        let sets = |rows_of: &dyn Fn(Operation) -> Option<Expr>| {
            let rows = self.operations.iter().filter_map(|&(operation, _)| rows_of(operation));
            Vec::from_iter(rows.map(Expr::size_names).filter(|names| !names.is_empty()))
        };
        Some(sets(&of_layer)).filter(|sets| !sets.is_empty()).unwrap_or_else(|| sets(&of_any))
    }

    /// The sizes that gain more by being one than by a bound on their product with others: the
    /// queries of attention over a cache, a layer's whole rows, as in a recurrent network, and a batch
    /// of downsampled images, whose rows no such bound reaches.
    pub fn unit_sizes(&self) -> Vec<Name> {
        let alone = |size: Expr| Some(size.size_names()).filter(|names| names.len() == 1);
        let of = |&(operation, _): &(Operation, Expr)| match operation {
            Operation::Attention(shape) if shape.queries != shape.keys => alone(shape.queries),
            Operation::Product { product, .. } => alone(product.m).or_else(|| {
                let factors = product.m.terms().into_iter().next()?.atoms.into_iter();
                let name =
                    |atom| if let Atom::Size { name, .. } = atom { Some(name) } else { None };
                (product.m.divisions() > 0).then(|| factors.filter_map(name).collect())
            }),
            _ => None,
        };
        self.operations.iter().filter_map(of).flatten().collect()
    }

    /// How many distinct operations there are, which is about how many kernels a plan has to build.
    pub fn distinct_operations(&self) -> usize {
        self.operations.len()
    }

    /// The choice for each operation, when its sizes are as `value` says.
    pub fn choices(&mut self, value: &dyn Fn(Expr) -> i64) -> Vec<Choice> {
        let choose = |&(operation, _): &(Operation, Expr)| {
            let operation = operation.with_sizes(&|size| value(size).max(1).into());
            *self.known.entry(operation).or_insert_with(|| operation.choice(self.target))
        };
        self.operations.iter().map(choose).collect()
    }

    pub fn call(&mut self, value: &dyn Fn(Expr) -> i64) -> CallWork {
        let choices = self.choices(value).into_iter();
        let share = |operation| match operation {
            Operation::Attention(own) if own.limit == Limit::Start => {
                let filled = FILLED_POSITIONS.max(value(own.queries) as f64);
                (filled / value(own.keys).max(1) as f64).min(1.0)
            }
            _ => 1.0,
        };
        let counts =
            self.operations.iter().map(|&(own, count)| value(count).max(0) as f64 * share(own));
        let fixed_time = value(self.bytes).max(0) as f64 / self.target.device().bandwidth;
        CallWork { choices: choices.zip(counts).collect(), fixed_time }
    }

    /// The call's time on a plan that has made these choices.
    pub fn time(&self, call: &CallWork, plan: &[Choice]) -> f64 {
        let each = |(&(own, count), planned): (&(Choice, f64), &Choice)| {
            count * own.time_as(planned, self.target)
        };
        call.fixed_time + call.choices.iter().zip(plan).map(each).sum::<f64>()
    }
}

impl Operation {
    fn of(graph: &Graph, id: NodeId) -> Option<Operation> {
        let node = &graph.nodes[id];
        match &node.op {
            Op::GroupedMatmul { .. } => Some(Operation::Product {
                product: product(graph, id),
                is_weight: false,
                is_quantised: false,
            }),
            Op::Matmul { .. } => {
                let is_weight = is_transposed(graph, node.inputs[1])
                    && is_from_state(graph, node.inputs[1], &|state| !graph.writes_to(state));
                let is_quantised = has_quantised_rows(graph, id);
                Some(Operation::Product { product: product(graph, id), is_weight, is_quantised })
            }
            Op::Attention(_) | Op::AttentionGrad(_) => {
                attention_shape(graph, id).map(Operation::Attention)
            }
            Op::Reduce { axes, .. } => {
                let shape = &graph.nodes[node.inputs[0]].shape;
                let length = axes.iter().fold(Expr::ONE, |all, &axis| all * shape[axis]);
                let across = Lines::of(shape, 0, axes.last()? + 1).inner != Expr::ONE;
                Some(Operation::Reduce { lines: node.count(), length, across })
            }
            _ => None,
        }
    }

    fn with_sizes(self, value: &dyn Fn(Expr) -> Expr) -> Operation {
        match self {
            Operation::Product { product: own, is_weight, is_quantised } => {
                let [batch, m, n, k] = [own.batch, own.m, own.n, own.k].map(value);
                Operation::Product {
                    product: Product { batch, m, n, k, ..own },
                    is_weight,
                    is_quantised,
                }
            }
            Operation::Attention(own) => {
                let [batch, queries, keys] = [own.batch, own.queries, own.keys].map(value);
                Operation::Attention(AttentionShape { batch, queries, keys, ..own })
            }
            Operation::Reduce { lines, length, across } => {
                Operation::Reduce { lines: value(lines), length: value(length), across }
            }
        }
    }

    fn problem(self) -> Problem<'static> {
        match self {
            Operation::Product { product, .. } => Problem::Matmul(product),
            Operation::Attention(shape) => Problem::Attention(shape),
            Operation::Reduce { lines, length, across } => {
                let [lines, length] = [lines, length].map(Expr::at_bounds);
                Problem::Reduce(Reduction { lines, length, across })
            }
        }
    }

    fn choice(self, target: &dyn Target) -> Choice {
        let rows = match self {
            Operation::Product { product, .. }
                if [product.m, product.n, product.k].contains(&Expr::ONE) =>
            {
                Rows::One
            }
            Operation::Product { product, is_weight: true, is_quantised }
                if product.batch == Expr::ONE =>
            {
                let matvec = Problem::Matvec { product, matrices: 1, reduces: false };
                match target.best(&matvec) {
                    Some(_) => Rows::Few,
                    None if is_quantised && target.best(&Problem::Quantised(product)).is_some() => {
                        Rows::Dozens
                    }
                    None => Rows::Tiles,
                }
            }
            Operation::Attention(shape) if shape.queries == Expr::ONE && !shape.is_gradient => {
                Rows::One
            }
            _ => Rows::Tiles,
        };
        let best = if rows == Rows::Tiles { target.best(&self.problem()) } else { None };
        let Candidate { parts, time } =
            best.unwrap_or_else(|| target.device().candidate(&self.problem(), 1));
        Choice { operation: self, time, parts: parts.at_bounds().max(1), rows }
    }
}

impl Choice {
    /// The time of this operation on the kernel that was `planned` for a larger one.
    fn time_as(&self, planned: &Choice, target: &dyn Target) -> f64 {
        let device = target.device();
        let misfit = if self.rows < planned.rows { MISFIT_SLOWDOWN } else { 1.0 };
        // Partial results that it has no need of are still stored and added up.
        let with_parts = device.candidate(&self.operation.problem(), planned.parts).time;
        // With too few blocks to fill the device, it takes as long as one block of the larger one.
        let one_block = match planned.operation {
            _ if planned.rows < Rows::Tiles => 0.0,
            Operation::Product { product, .. } => {
                let tile = device.largest_tile.min((product.m * product.n).at_bounds());
                let results = (tile * device.processors) as f64;
                let terms = product.k.at_bounds() as f64 / planned.parts as f64;
                device.roofline(0.0, 2.0 * results * terms, device.rate(&product))
            }
            Operation::Reduce { .. } if self.parts > planned.parts => {
                let alone = device.candidate(&self.operation.problem(), 1).time - device.launch;
                device.launch + alone * self.parts as f64 / planned.parts as f64
            }
            _ => 0.0,
        };
        (self.time * misfit).max(with_parts.max(one_block).min(planned.time))
    }
}
