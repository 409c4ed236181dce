//! The recorder that [`Tensor`] operations append to.
//!
//! It is thread-local so that tensors can be `Copy` handles and models need pass no context.
//! Operations never fail: a mistake is noted as a [`Diagnostic`] and gives a poisoned tensor, which
//! later operations pass on in silence, so one build reports every independent mistake.
//! [Outside a model](crate::eager) the first mistake is a panic instead.

mod digest;
mod hazards;
mod keys;
mod module;
#[cfg(feature = "compiler")]
mod rebuild;
mod region;
mod shortcut;
mod tap;
mod template;

use std::cell::RefCell;
use std::rc::Rc;

pub use digest::{Difference, Digest};
pub use module::{Recording, state_name};
#[cfg(feature = "compiler")]
pub(crate) use rebuild::{copied, expanding, rebuild, replacing};
pub(crate) use shortcut::{
    Shortcut, as_template, can_bypass, note_stored_scores, undo_shortcuts_past,
};
pub(crate) use template::{Substitution, placeholder};

use crate::eager::{Eager, check_constant};
use crate::graph::{Graph, Node, NodeId, Op, Sparse};
use crate::state::SlotData;
use crate::{CheckSpec, DType, Expr, Precision, Requirement, Site, Tensor};

/// A mistake in a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub message: String,
    /// What to change.
    pub help: Option<String>,
    pub site: Site,
}

/// Why an operation has no result.
pub(crate) enum Problem {
    /// An operand is the result of a mistake that has been reported.
    Poisoned,
    Mistake {
        message: String,
        help: Option<String>,
    },
}

pub(crate) type Outcome<T = Tensor> = Result<T, Problem>;

/// From a result's gradient, those of the operands.
pub(crate) type GradientRule = Rc<dyn Fn(Tensor) -> Vec<Tensor>>;

#[derive(Default)]
pub(crate) struct Recorder {
    pub graph: Graph,
    /// Counts graphs, so that a tensor kept from an earlier one is recognised.
    pub epoch: u32,
    pub site: Site,
    pub precision: Precision,
    pub training: bool,
    pub initialising: bool,
    /// The outermost operation in progress: the one that the user called.
    pub operation: Option<&'static str>,
    pub diagnostics: Vec<Diagnostic>,
    pub slots: Vec<SlotData>,
    pub rules: Vec<GradientRule>,
    /// The rules of the softmaxes that run along a last axis.
    pub softmaxes: Vec<usize>,
    pub shortcuts: Vec<Shortcut>,
    /// The first node of the innermost body or gradient rule that is being recorded.
    pub template_start: NodeId,
    /// For [`Schema::notes`](crate::Schema::notes).
    pub notes: Vec<(u32, String)>,
    pub checks: Vec<CheckSpec>,
    pub requirements: Vec<Requirement>,
    pub taps: Vec<(String, Tensor)>,
    /// The seed and the count of draws, once something is random.
    pub random_slots: Option<[usize; 2]>,
    pub random_key: Option<Tensor>,
    pub streams: i64,
    /// How many nodes differentiation has looked at.
    pub visits: usize,
    /// While the body of a loop or a call is being recorded, a number for each time that it runs.
    pub turn: Option<Tensor>,
    /// Those of the bodies that are being recorded.
    pub placeholders: Vec<Tensor>,
    /// While this is set, a change of state takes effect only in the calls where it is true.
    pub guard: Option<Tensor>,
    /// Set while no model is being recorded.
    pub eager: Option<Box<Eager>>,
}

thread_local! {
    static RECORDER: RefCell<Recorder> = RefCell::new(Recorder::outside());
}

/// `action` must not call tensor operations.
pub(crate) fn with<T>(action: impl FnOnce(&mut Recorder) -> T) -> T {
    RECORDER.with_borrow_mut(action)
}

/// Like [`with`], for an action that runs the interpreter, which may record regions of its own.
pub(crate) fn aside<T>(action: impl FnOnce(&mut Recorder) -> T) -> T {
    struct Taken(Recorder);

    impl Drop for Taken {
        fn drop(&mut self) {
            with(|recorder| std::mem::swap(recorder, &mut self.0));
        }
    }

    action(&mut Taken(with(std::mem::take)).0)
}

/// Sets the place that later nodes and diagnostics are blamed on.
pub fn set_site(site: Site) {
    with(|recorder| recorder.site = site);
}

/// How many mistakes have been noted so far.
pub fn mistakes() -> usize {
    with(|recorder| recorder.diagnostics.len())
}

/// The one of those mistakes that follows so many `others`.
pub fn mistake_after(others: usize) -> Option<String> {
    with(|recorder| recorder.diagnostics.get(others).map(|mistake| mistake.message.clone()))
}

/// How many nodes the graph that is being recorded has.
pub fn nodes() -> usize {
    with(|recorder| recorder.graph.nodes.len())
}

/// How many nodes differentiation has looked at since the last call.
pub fn take_visits() -> usize {
    with(|recorder| std::mem::take(&mut recorder.visits))
}

/// Whether the running entry point is a `#[train]` one. Outside a model, it is what
/// `eager::set_training` was last given.
pub fn is_training() -> bool {
    with(|recorder| recorder.training)
}

pub(crate) fn mistake(message: impl Into<String>) -> Problem {
    Problem::Mistake { message: message.into(), help: None }
}

impl Problem {
    pub(crate) fn help(self, help: impl Into<String>) -> Problem {
        match self {
            Problem::Mistake { message, .. } => {
                Problem::Mistake { message, help: Some(help.into()) }
            }
            Problem::Poisoned => self,
        }
    }
}

/// Runs an operation, noting its mistake if it makes one.
pub(crate) fn try_attempt<T>(
    name: &'static str,
    operation: impl FnOnce() -> Outcome<T>,
) -> Option<T> {
    let running = Running::begin(name);
    let outcome = operation();
    running.end(outcome.as_ref().err());
    outcome.ok()
}

/// An operation in progress. It ends also in a panic, which a test may catch and go on from.
struct Running {
    /// That of the operation which the user called.
    name: &'static str,
    is_outermost: bool,
}

// Every operation has a copy of `try_attempt`, so what is in these would be much of a build.
impl Running {
    #[inline(never)]
    fn begin(name: &'static str) -> Running {
        with(|recorder| {
            let is_outermost = recorder.operation.is_none();
            Running { name: recorder.operation.get_or_insert(name), is_outermost }
        })
    }

    #[inline(never)]
    fn end(self, problem: Option<&Problem>) {
        let is_eager = with(|recorder| {
            if let Some(Problem::Mistake { message, help }) = problem {
                let message = format!("{}: {message}", self.name);
                let diagnostic = Diagnostic { message, help: help.clone(), site: recorder.site };
                recorder.diagnostics.push(diagnostic);
            }
            recorder.eager.is_some()
        });
        if is_eager
            && self.is_outermost
            && let Some(message) = aside(Recorder::settle)
        {
            panic!("{message}");
        }
    }
}

impl Drop for Running {
    #[inline(never)]
    fn drop(&mut self) {
        if self.is_outermost {
            with(|recorder| recorder.operation = None);
        }
    }
}

pub(crate) fn attempt(name: &'static str, operation: impl FnOnce() -> Outcome) -> Tensor {
    try_attempt(name, operation).unwrap_or(Tensor::POISON)
}

/// Appends a node, whose operands the caller has checked.
pub(crate) fn emit(op: Op, inputs: &[Tensor], dtype: DType, shape: &[Expr]) -> Tensor {
    /// Far more than any device holds, and small enough for byte counts not to overflow.
    const MOST_ELEMENTS: i64 = 1 << 48;
    const MOST_AXES: usize = 64;
    attempt("tensor", || {
        let inputs = inputs.iter().map(|input| input.id()).collect::<Outcome<_>>()?;
        if shape.len() > MOST_AXES {
            return Err(mistake(format!("a tensor cannot have more than {MOST_AXES} axes")));
        }
        if shape.iter().fold(1, |count: i64, size| count.saturating_mul(size.range().1.max(1)))
            > MOST_ELEMENTS
        {
            return Err(mistake(format!("the shape {shape:?} has too many elements")));
        }
        with(|recorder| {
            if recorder.eager.is_some() {
                check_constant(&op, shape)?;
            }
            recorder.graph.nodes.push(Node {
                op,
                inputs,
                dtype,
                shape: shape.to_vec(),
                site: recorder.site,
            });
            Ok(recorder.tensor(recorder.graph.nodes.len() - 1))
        })
    })
}

/// A node of the graph that is being recorded.
pub(crate) fn recorded(id: NodeId) -> Node {
    with(|recorder| recorder.graph.nodes[id].clone())
}

pub(crate) fn tensor_at(id: NodeId) -> Tensor {
    with(|recorder| recorder.tensor(id))
}

/// Appends an operation with results of these types and shapes. Gives its node, and theirs.
pub(crate) fn emit_results(
    op: Op,
    inputs: &[Tensor],
    layouts: &[(DType, Vec<Expr>)],
) -> Outcome<(Tensor, Vec<Tensor>)> {
    let node = emit(op, inputs, DType::Bool, &[]);
    let result = |(number, (dtype, shape)): (usize, &(DType, Vec<Expr>))| {
        let result = emit(Op::Result(number), &[node], *dtype, shape);
        result.id().map(|_| result)
    };
    node.id()?;
    Ok((node, layouts.iter().enumerate().map(result).collect::<Outcome<_>>()?))
}

/// Demands that `value` is not negative: now if that can be decided, otherwise on each call.
pub(crate) fn require(value: Expr, message: impl FnOnce() -> String) -> Outcome<()> {
    if value.is_non_negative() {
        return Ok(());
    }
    if value.range().1 < 0 {
        return Err(mistake(message()));
    }
    let message = message();
    with(|recorder| {
        if recorder.requirements.iter().all(|known| known.value != value) {
            let message = format!("{}: {message}", recorder.operation.unwrap_or("tensor"));
            recorder.requirements.push(Requirement { value, message, site: recorder.site.0 });
        }
    });
    Ok(())
}

/// Has each call fail if an element of `index`, the operation's `what`, is outside `0..bound`.
pub(crate) fn check_range(index: Tensor, bound: Expr, what: &str) -> Outcome<()> {
    let (shape, id) = (index.sizes()?, index.id()?);
    // State is written only after every check. So one that depends on a cache's new value, as a choice
    // of experts does, has the whole cache copied, and is worth leaving out if it cannot fail.
    let length =
        with(|recorder| recorder.eager.is_none().then(|| sorted_length(&recorder.graph, id)));
    if length.flatten().is_some_and(|length| (bound - length).is_non_negative()) {
        return Ok(());
    }
    let check = with(|recorder| {
        let subject = format!("{}: {what}", recorder.operation.unwrap_or("tensor"));
        let spec = CheckSpec { subject, bound, site: recorder.site.0 };
        recorder.checks.iter().position(|known| *known == spec).unwrap_or_else(|| {
            recorder.checks.push(spec);
            recorder.checks.len() - 1
        })
    });
    let node =
        emit(Op::Check { check: check as u32, bound }, &[index], DType::Bool, &shape).id()?;
    with(|recorder| recorder.graph.checks.push(node));
    Ok(())
}

/// If the node's elements are positions that a sort gave, the length of what was sorted.
fn sorted_length(graph: &Graph, mut id: NodeId) -> Option<Expr> {
    loop {
        let node = &graph.nodes[id];
        match node.op {
            Op::Sparse { op: Sparse::Sort { .. }, .. } => {
                return Some(graph.nodes[node.inputs[0]].shape[1]);
            }
            Op::Result(_) | Op::Detach => {}
            ref op if op.is_simple_view() => {}
            _ => return None,
        }
        id = node.inputs[0];
    }
}

impl Recorder {
    /// What a thread has while it records no model.
    pub fn outside() -> Recorder {
        Recorder { initialising: true, eager: Some(Box::new(Eager::new())), ..Recorder::default() }
    }

    pub fn tensor(&self, node: NodeId) -> Tensor {
        let epoch = self.eager.as_ref().map_or(self.epoch, |eager| eager.epoch_of(node));
        Tensor { epoch, node: node as u32 }
    }

    /// What the slots that it makes are marked with.
    pub fn home(&self) -> u32 {
        self.eager.as_ref().map_or(0, |eager| eager.home)
    }
}
