//! Loops that are not unrolled.
//!
//! The body is recorded once, on placeholders. What depends on them moves into a graph of its own,
//! and the rest stays outside the loop. The gradient is a second loop, run backwards, that
//! recomputes each step from the carries that the first one kept.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::autodiff::{or_zeros, pull, with_joint_rule};
use crate::graph::{Graph, Node, NodeId, Op, Scan, UserKernel};
use crate::record::{Outcome, Substitution, emit, mistake, placeholder, try_attempt, with};
use crate::tensor::{flattened, refilled};
use crate::{DType, Dim, Expr, Shape, Tensor, Tensors};

/// A recurrence over the first axis of `xs`, whose length may be a run-time size.
///
/// `body` maps the carry and one slice of `xs` to the next carry and a result. `scan` gives the
/// last carry, and the results stacked along a new first axis. Each of the three is a tensor, or a
/// tuple, array or `Vec` of them. The body is compiled once however long the loop is. It may read
/// state but not `set` it, and may not hold another loop.
pub fn scan<C: Tensors, X: Tensors, Y: Tensors>(
    carry: C,
    xs: X,
    body: impl FnOnce(C, X) -> (C, Y),
) -> (C, Y) {
    run("scan", None, carry, xs, body)
}

/// `block(inputs)`, without keeping what lies between: the backward pass computes that again,
/// which trades time for memory. The block is held to the rules of a [`scan`]'s body.
pub fn checkpoint<X: Tensors, Y: Tensors>(inputs: X, block: impl FnOnce(X) -> Y) -> Y {
    once("checkpoint", None, inputs, block)
}

/// A CUDA kernel of your own. Where there is no GPU, and for gradients, `fallback` stands for it;
/// [`Tensor::with_gradient`] can give it a gradient of its own.
///
/// `source` includes nothing, and defines `__device__ void run(..)`. That takes a pointer for each
/// of `inputs`, one for each result of `fallback`, and a `long long` for each of `sizes`. Tensors
/// are dense and row-major, a half-precision element is an `unsigned short` and a bool an
/// `unsigned char`. `grid` is the number of blocks and the constant number of threads in each. The
/// kernel must write all of its results and nothing else; nothing checks that it does.
pub fn cuda_kernel<X: Tensors, Y: Tensors>(
    source: &str,
    grid: (impl Into<Dim>, usize),
    sizes: impl Into<Shape>,
    inputs: X,
    fallback: impl FnOnce(X) -> Y,
) -> Y {
    let threads = try_attempt("cuda_kernel", || match grid.1 {
        threads @ 1..=1024 => Ok(threads as u32),
        other => Err(mistake(format!("a block has 1 to 1024 threads, not {other}"))),
    });
    let kernel = threads.map(|threads| UserKernel {
        source: source.to_owned(),
        blocks: grid.0.into().expr(),
        threads,
        inputs: flattened(&inputs).into_iter().map(Tensor::dtype).collect(),
        results: Vec::new(),
        sizes: sizes.into().0,
    });
    once("cuda_kernel", kernel, inputs, fallback)
}

/// `block(inputs)`, as a loop of one turn.
fn once<X: Tensors, Y: Tensors>(
    name: &'static str,
    kernel: Option<UserKernel>,
    inputs: X,
    block: impl FnOnce(X) -> Y,
) -> Y {
    let inputs = inputs.map_tensors(&mut |x| x.unsqueeze(0));
    let ((), results) = run(name, kernel, (), inputs, |(), inputs| ((), block(inputs)));
    results.map_tensors(&mut |y| y.squeeze(0))
}

fn run<C: Tensors, X: Tensors, Y: Tensors>(
    name: &'static str,
    kernel: Option<UserKernel>,
    carry: C,
    xs: X,
    body: impl FnOnce(C, X) -> (C, Y),
) -> (C, Y) {
    let open = try_attempt(name, || Loop::open(flattened(&carry), flattened(&xs)));
    let (carries, slices) = open.as_ref().map(|own| own.stand_ins()).unwrap_or_default();
    let outer = with(|recorder| recorder.turn);
    with(|recorder| recorder.turn = slices.last().copied().or(outer));
    let (next, ys) = body(refilled(carry.clone(), carries), refilled(xs, slices));
    with(|recorder| recorder.turn = outer);
    let results = open
        .and_then(|own| try_attempt(name, || own.close(flattened(&next), flattened(&ys), kernel)));
    let mut results = results.unwrap_or_default().into_iter();
    (refilled(carry, results.by_ref()), refilled(ys, results))
}

/// A loop whose body is being recorded, or has been.
struct Loop {
    length: Expr,
    carries: usize,
    /// The first carries, the sequences with the turn's number last, and then what the body uses
    /// from outside.
    operands: Vec<Tensor>,
    /// A placeholder for each carry and sequence.
    placeholders: Vec<Tensor>,
    template: Range<NodeId>,
    /// The next carries, the results, and then the carries as they came in.
    outputs: Vec<Tensor>,
}

impl Loop {
    fn open(carries: Vec<Tensor>, mut sequences: Vec<Tensor>) -> Outcome<Loop> {
        if with(|recorder| recorder.turn.is_some()) {
            return Err(mistake(
                "a `scan`, `checkpoint` or `cuda_kernel` cannot be inside another",
            ));
        }
        let shapes = sequences.iter().map(|x| x.sizes()).collect::<Outcome<Vec<_>>>()?;
        let length = shapes.first().and_then(|shape| shape.first());
        let Some(&length) = length.filter(|_| shapes.iter().all(|s| s.first() == length)) else {
            return Err(mistake(format!("the sequences {shapes:?} have no first axis in common"))
                .help("a loop runs along axis 0; to only count steps, pass `Tensor::arange(T)`"));
        };
        sequences.push(Tensor::arange(length));
        let (count, operands) = (carries.len(), [carries, sequences].concat());
        let start = with(|recorder| recorder.graph.nodes.len());
        let stand_in = |(place, operand): (usize, &Tensor)| {
            let (dtype, shape) = operand.layout()?;
            Ok(placeholder(dtype, &shape[usize::from(place >= count)..]))
        };
        let placeholders = operands.iter().enumerate().map(stand_in).collect::<Outcome<_>>()?;
        let (template, outputs) = (start..start, Vec::new());
        Ok(Loop { length, carries: count, operands, placeholders, template, outputs })
    }

    fn stand_ins(&self) -> (Vec<Tensor>, Vec<Tensor>) {
        let (carries, slices) = self.placeholders.split_at(self.carries);
        (carries.to_vec(), slices.to_vec())
    }

    /// The last carries, and then the stacked results.
    fn close(
        mut self,
        next: Vec<Tensor>,
        ys: Vec<Tensor>,
        kernel: Option<UserKernel>,
    ) -> Outcome<Vec<Tensor>> {
        let (carried, _) = self.stand_ins();
        next.iter().try_for_each(|carry| carry.id().map(drop))?;
        if next.len() != carried.len() {
            let (before, after) = (carried.len(), next.len());
            return Err(mistake(format!("{before} tensors are carried in but {after} out")));
        }
        for (old, new) in carried.iter().zip(next) {
            let ((dtype, shape), (own, own_shape)) = (old.layout()?, new.layout()?);
            if shape != own_shape || (dtype != own && !(dtype.is_float() && own.is_float())) {
                let change = format!("from {dtype} {shape:?} to {own} {own_shape:?}");
                return Err(mistake(format!("the body changes a carry {change}")));
            }
            self.outputs.push(new.to_dtype(dtype));
        }
        let results = ys.iter().map(|y| y.dtype()).collect();
        self.outputs.extend(ys.into_iter().chain(carried));
        self.template.end = with(|recorder| recorder.graph.nodes.len());

        let scan = Scan {
            body: self.body()?,
            length: self.length,
            carries: self.carries,
            sequences: self.placeholders.len() - self.carries,
            kernel: kernel.map(|kernel| UserKernel { results, ..kernel }),
        };
        if scan.kernel.is_some() && self.uses_a_variable() {
            return Err(mistake("the fallback uses a tensor that the kernel is not given")
                .help("add it to the inputs"));
        }
        let has_checks = !scan.body.checks.is_empty();
        let (node, results) = scan.emit(&self.operands, |count, _| count)?;
        with(|recorder| recorder.graph.checks.extend(has_checks.then_some(node.node as NodeId)));
        let (operands, kept) = (self.operands.clone(), results.len() - self.carries);
        // The history has a gradient too, in a second derivative, so the rule needs its final form.
        let history = Rc::new(OnceCell::<Vec<Tensor>>::new());
        let shared = history.clone();
        let mut results = with_joint_rule(&results, &operands, move |gradients| {
            self.backward(shared.get().map_or(&[], Vec::as_slice), gradients)
        })?;
        history.get_or_init(|| results.split_off(kept));
        results.truncate(kept);
        Ok(results)
    }

    /// Whether an input, a state or a random number reaches the body from outside.
    fn uses_a_variable(&self) -> bool {
        let outputs = self.operands[self.placeholders.len()..].iter().map(|x| x.node as NodeId);
        let nodes = with(|recorder| recorder.graph.nodes.clone());
        let shared = Graph { nodes, outputs: outputs.collect(), ..Graph::default() }.pruned();
        shared.nodes.iter().any(|node| matches!(node.op, Op::Input(_) | Op::Read(_)))
    }

    /// The nodes that belong in the loop. What they use from outside joins the operands.
    fn body(&mut self) -> Outcome<Graph> {
        let roots = self.outputs.iter().map(|x| x.id()).collect::<Outcome<Vec<_>>>()?;
        let mut numbers: FxHashMap<NodeId, usize> =
            self.placeholders.iter().enumerate().map(|(at, x)| (x.node as NodeId, at)).collect();
        with(|recorder| {
            let (outer, start) = (&recorder.graph.nodes, self.template.start);
            let mut varies = vec![false; self.template.len()];
            for id in self.template.clone() {
                // A gradient rule may use what varies even though its value does not.
                varies[id - start] = numbers.contains_key(&id)
                    || matches!(outer[id].op, Op::Rule(_))
                    || outer[id]
                        .inputs
                        .iter()
                        .any(|&input| input >= start && varies[input - start]);
            }
            let is_inside =
                |id: NodeId| id >= start && (varies[id - start] || outer[id].op.costs_nothing());
            let checks = recorder.graph.checks.extract_if(.., |&mut id| is_inside(id)).collect();
            let whole = Graph { outputs: roots, checks, ..Graph::default() };

            let mut used = std::collections::BTreeSet::new();
            let mut pending: Vec<NodeId> = whole.roots().collect();
            while let Some(id) = pending.pop() {
                if used.insert(id) && is_inside(id) && !numbers.contains_key(&id) {
                    pending.extend(&outer[id].inputs);
                }
            }
            let places: FxHashMap<NodeId, NodeId> = used.iter().copied().zip(0..).collect();
            let mut nodes = Vec::new();
            for id in used {
                if !is_inside(id) {
                    numbers.insert(id, self.operands.len());
                    self.operands.push(Tensor { epoch: recorder.epoch, node: id as u32 });
                }
                let node = outer[id].clone();
                nodes.push(match numbers.get(&id) {
                    Some(&number) => Node { op: Op::Input(number), inputs: Vec::new(), ..node },
                    None => {
                        Node { inputs: node.inputs.iter().map(|x| places[x]).collect(), ..node }
                    }
                });
            }
            Ok(whole.with_nodes(nodes, |id| places[&id]).pruned())
        })
    }

    /// The operands' gradients, from those of the last carries, the results and the history.
    fn backward(&self, history: &[Tensor], given: Vec<Option<Tensor>>) -> Outcome<Vec<Tensor>> {
        let (carries, varying) = (self.carries, self.placeholders.len());
        let shared = &self.operands[varying..];
        let reversed = |tensors: &[Tensor]| tensors.iter().map(|x| x.flip(0)).collect::<Vec<_>>();
        let inputs = reversed(&[history, &self.operands[carries..varying]].concat());
        let stacked: Vec<Option<Tensor>> =
            given[carries..].iter().map(|g| g.map(|g| g.flip(0))).collect();
        // With one turn there is nothing to add up.
        let sums = (self.length != Expr::ONE).then(|| {
            shared.iter().map(|x| x.zeros_like().to_dtype(DType::F32)).collect::<Vec<_>>()
        });
        let last = or_zeros(given[..carries].to_vec(), &self.operands);

        let turn = |(later, sums): (Vec<Tensor>, Option<Vec<Tensor>>), (inputs, stacked)| {
            let flows = try_attempt("backward", || self.turn_back(inputs, later, stacked));
            let mut flows = flows.unwrap_or_else(|| vec![Tensor::POISON; self.operands.len()]);
            let sums = sums.map(|sums| {
                sums.into_iter().zip(flows.split_off(varying)).map(|(a, b)| a + b).collect()
            });
            let rest = flows.split_off(carries);
            ((flows, sums), rest)
        };
        let ((first, sums), rest) = run("backward", None, (last, sums), (inputs, stacked), turn);
        let (sequences, unsummed) = rest.split_at(varying - carries);
        let totals = sums.unwrap_or_else(|| unsummed.iter().map(|g| g.squeeze(0)).collect());
        let totals = totals.iter().zip(shared).map(|(g, x)| g.to_dtype(x.dtype())).collect();
        Ok([first, reversed(sequences), totals].concat())
    }

    /// Runs one turn again, and gives the gradient of each of its inputs.
    fn turn_back(
        &self,
        inputs: Vec<Tensor>,
        carried: Vec<Tensor>,
        stacked: Vec<Option<Tensor>>,
    ) -> Outcome<Vec<Tensor>> {
        let shared = &self.operands[self.placeholders.len()..];
        let fresh: Vec<Tensor> =
            inputs.into_iter().chain(shared.iter().map(|x| x.alias())).collect();
        let pairs = self.placeholders.iter().chain(shared).copied().zip(fresh.clone());
        let outputs = Substitution::new(self.template.clone(), pairs).apply(&self.outputs)?;
        let seeds = outputs.into_iter().zip(carried.into_iter().map(Some).chain(stacked));
        let seeds = seeds.filter_map(|(y, g)| Some((y, g.filter(|_| y.dtype().is_float())?)));
        Ok(or_zeros(pull(&seeds.collect::<Vec<_>>(), &fresh)?, &fresh))
    }
}

impl Scan {
    /// Records the loop, and gives its node and its results. A stacked result is a view of rows,
    /// whose length `pitch` gives from the count and type of one turn's elements.
    pub(crate) fn emit(
        self,
        operands: &[Tensor],
        pitch: impl Fn(Expr, DType) -> Expr,
    ) -> Outcome<(Tensor, Vec<Tensor>)> {
        let scan = Arc::new(self);
        let node = emit(Op::Scan(scan.clone()), operands, DType::Bool, &[]);
        node.id()?;
        let result = |(number, &output): (usize, &NodeId)| {
            let own = &scan.body.nodes[output];
            let extra = |shape: &[Expr]| emit(Op::Extra(number), &[node], own.dtype, shape);
            if number < scan.carries {
                return extra(&own.shape);
            }
            let rows = extra(&[scan.length, pitch(own.count(), own.dtype)]);
            rows.sliced(1, Expr::ZERO, own.count())
                .reshaped(&[&[scan.length], &own.shape[..]].concat())
        };
        Ok((node, scan.body.outputs.iter().enumerate().map(result).collect()))
    }
}
