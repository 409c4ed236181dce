//! A summary of a recording, by which a second recording of the same module is judged.
//!
//! The macro's evaluator and the compiled Rust each record the module, perhaps on different
//! machines. So nothing here depends on the width of a pointer, on `std`'s hashes, or on the order
//! of independent operations, and numbers may differ as two maths libraries do.

use std::slice;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Recorder;
use crate::graph::{Code, Graph, Node, NodeId, Op};
use crate::mixer::Mixer;
use crate::{Literal, Site};

/// What `#[init]` and each entry point recorded.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Digest(pub(super) Vec<Section>);

/// Where two recordings part.
#[derive(Debug, PartialEq, Eq)]
pub struct Difference {
    pub function: String,
    pub site: Site,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Section {
    function: String,
    /// A hash of everything that leaves the function, without its floats.
    form: u64,
    /// The bits of those floats, in the order of a walk from the roots.
    floats: Vec<u32>,
    /// These say where two sections differ, and play no part in whether they do.
    steps: Vec<Step>,
    roots: Vec<Step>,
    end: u32,
}

/// A value's hash, its site, and whether a root depends on it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Step(u32, u32, bool);

/// Something that leaves a function: a result, a write, a check, or a fact with no value.
pub(super) struct Root {
    pub label: Mixer,
    pub node: Option<NodeId>,
    pub site: Site,
}

impl Digest {
    /// The first of this digest's functions that `other` has differently, or does not have.
    pub fn first_difference(&self, other: &Digest) -> Option<Difference> {
        self.0.iter().enumerate().find_map(|(index, section)| {
            let site = match other.0.get(index) {
                Some(theirs) if section.agrees_with(theirs) => return None,
                Some(theirs) => section.parting(theirs),
                None => section.end,
            };
            Some(Difference { function: section.function.clone(), site: Site(site) })
        })
    }

    /// Drops the steps that cannot be the first to differ, for a digest that is to be embedded.
    pub fn thinned(mut self) -> Digest {
        for section in &mut self.0 {
            let mut seen = rustc_hash::FxHashSet::default();
            section.steps.retain(|step| step.1 != INNER && seen.insert(step.0));
        }
        self
    }
}

/// The site of a value that the same line goes on to use, and so passes any difference on.
const INNER: u32 = u32::MAX;

impl Section {
    /// Summarises the recorder's graph before it is pruned: a dead value may show where a
    /// difference starts.
    pub(super) fn new(function: &str, recorder: &Recorder, mut roots: Vec<Root>) -> Section {
        let graph = &recorder.graph;
        let mut hashed = Hashed::new(graph, recorder);
        roots.extend(graph.checks.iter().map(|&node| Root {
            label: Mixer::of("check"),
            node: Some(node),
            site: graph.nodes[node].site,
        }));
        let hash = |root: &Root, of: &[u64]| root.label.word(root.node.map_or(0, |n| of[n])).0;
        roots.sort_by_cached_key(|root| hash(root, &hashed.forms));
        let form = roots.iter().fold(Mixer(0), |all, root| all.word(hash(root, &hashed.forms))).0;
        let mut floats = Vec::new();
        hashed.walk(roots.iter().filter_map(|root| root.node).collect(), &mut floats);

        let step = |root| Step(hash(root, &hashed.values) as u32, root.site.0, true);
        let mut roots: Vec<Step> = roots.iter().map(step).collect();
        roots.sort_by_key(|root| root.1);
        let (function, end) = (function.to_owned(), recorder.site.0);
        Section { function, form, floats, steps: hashed.steps(), roots, end }
    }

    fn agrees_with(&self, other: &Section) -> bool {
        (&self.function, self.form) == (&other.function, other.form)
            && self.floats.len() == other.floats.len()
            && self.floats.iter().zip(&other.floats).all(|(&ours, &theirs)| is_close(ours, theirs))
    }

    /// The first value that `other` lacks. If it has them all, the last that only one of the two
    /// uses; failing that, the first root that it lacks.
    fn parting(&self, other: &Section) -> u32 {
        let mut is_live: FxHashMap<u32, bool> = FxHashMap::default();
        for step in other.steps.iter().chain(&other.roots) {
            *is_live.entry(step.0).or_default() |= step.2;
        }
        let is_absent = |step: &&Step| !is_live.contains_key(&step.0);
        let steps = || self.steps.iter().filter(|step| step.1 != INNER);
        (steps().find(is_absent))
            .or_else(|| steps().rfind(|step| is_live[&step.0] != step.2))
            .or_else(|| self.roots.iter().find(is_absent))
            .map_or(self.end, |step| step.1)
    }
}

/// Whether two floats could be one expression, computed by two maths libraries. Where terms
/// cancel, as in `cos(PI / 3.0) - 0.5`, an f64's rounding error is all that is left.
fn is_close(ours: u32, theirs: u32) -> bool {
    const ULPS: u32 = 8;
    let [a, b] = [ours, theirs].map(f32::from_bits);
    // Such an error is a few last places of an f64, which an epsilon such as 1e-20 is not.
    let is_rounding = |x: f32| {
        let places = f64::from(x) / f64::EPSILON * 256.0;
        places.abs() <= 4096.0 && places.fract() == 0.0
    };
    // No rounding error turns one count into another, or changes the sign of a zero.
    let is_count = |x: f32| x.fract() == 0.0 && x.abs() < (1 << f32::MANTISSA_DIGITS) as f32;
    if is_count(a) && is_count(b) {
        return ours == theirs;
    }
    ours == theirs
        || (a.is_finite() && b.is_finite() && ours.abs_diff(theirs) <= ULPS)
        || (is_rounding(a) && is_rounding(b))
}

/// A graph with two hashes of each node, which cover all that the node depends on.
struct Hashed<'a> {
    graph: &'a Graph,
    forms: Vec<u64>,
    /// With the floats.
    values: Vec<u64>,
    live: Vec<bool>,
    subgraphs: FxHashMap<NodeId, Vec<Hashed<'a>>>,
}

impl<'a> Hashed<'a> {
    fn new(graph: &'a Graph, recorder: &Recorder) -> Hashed<'a> {
        let count = graph.nodes.len();
        let (mut forms, mut values) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let mut subgraphs: FxHashMap<NodeId, Vec<Hashed>> = FxHashMap::default();
        for (id, node) in graph.nodes.iter().enumerate() {
            let own = operation(&node.op, recorder).tensor(node.dtype, &node.shape);
            let (mut form, mut value) = (own, floats(node).fold(own, |all, x| all.word(x.into())));
            for &input in operands(node) {
                (form, value) = (form.word(forms[input]), value.word(values[input]));
            }
            for (name, inner) in node.op.subgraphs() {
                let hashed = Hashed::new(inner, recorder);
                form =
                    inner.roots().fold(form.text(name), |all, root| all.word(hashed.forms[root]));
                value = inner.roots().fold(value, |all, root| all.word(hashed.values[root]));
                subgraphs.entry(id).or_default().push(hashed);
            }
            if node.is_mark() {
                (form.0, value.0) = (forms[node.inputs[0]], values[node.inputs[0]]);
            }
            forms.push(form.0);
            values.push(value.0);
        }
        Hashed { graph, forms, values, live: vec![false; count], subgraphs }
    }

    /// Marks what `roots` depend on, depth first, and collects its floats.
    fn walk(&mut self, mut pending: Vec<NodeId>, found: &mut Vec<u32>) {
        while let Some(id) = pending.pop() {
            if std::mem::replace(&mut self.live[id], true) {
                continue;
            }
            let node = &self.graph.nodes[id];
            found.extend(floats(node));
            pending.extend_from_slice(operands(node));
            for inner in self.subgraphs.get_mut(&id).into_iter().flatten() {
                inner.walk(inner.graph.roots().collect(), found);
            }
        }
    }

    /// Every node in the order of recording, a loop's body before the loop.
    fn steps(&self) -> Vec<Step> {
        let nodes = &self.graph.nodes;
        let mut is_inner = vec![false; nodes.len()];
        let mut line_start = 0;
        for (id, node) in nodes.iter().enumerate() {
            if node.site != nodes[line_start].site {
                line_start = id;
            }
            for &input in operands(node) {
                is_inner[input] |= input >= line_start;
            }
        }
        let mut steps = Vec::with_capacity(nodes.len());
        for (id, node) in nodes.iter().enumerate() {
            if node.op.body().is_some() {
                steps.extend(self.subgraphs[&id][0].steps());
            }
            let site =
                if is_inner[id] || matches!(node.op, Op::Input(_)) { INNER } else { node.site.0 };
            steps.push(Step(self.values[id] as u32, site, self.live[id]));
        }
        steps
    }
}

/// The inputs that a node's value depends on.
fn operands(node: &Node) -> &[NodeId] {
    if matches!(node.op, Op::Rule(_)) { &node.inputs[..1] } else { &node.inputs }
}

/// The bits of the floats in an operation. Machines differ in the NaNs that they make.
fn floats(node: &Node) -> impl Iterator<Item = u32> {
    let literals: &[Literal] = match &node.op {
        Op::Const(literal) => slice::from_ref(literal),
        Op::Table(values) => values,
        Op::Attention(own) | Op::AttentionGrad(own) => slice::from_ref(&own.scale),
        _ => &[],
    };
    literals.iter().filter_map(|literal| match *literal {
        Literal::Float(x) => Some(if x.is_nan() { f32::NAN } else { x }.to_bits()),
        Literal::Int(_) => None,
    })
}

/// A hash of an operation without its floats. State and checks go by what they are, since their
/// numbers follow the order in which they were made.
fn operation(op: &Op, recorder: &Recorder) -> Mixer {
    let kind = |number| Mixer(0).word(number);
    match *op {
        Op::Input(number) => kind(0).count(number),
        Op::Read(slot) => kind(1).text(recorder.slots[slot].name()),
        Op::Const(Literal::Float(_)) => kind(2),
        Op::Const(Literal::Int(value)) => kind(3).word(value as u64),
        Op::Size(size) => kind(4).size(size),
        Op::Iota => kind(5),
        Op::Random { stream } => kind(6).word(stream as u64),
        Op::Unary(op) => kind(7).word(op as u64),
        Op::Binary(op) => kind(8).word(op as u64),
        Op::Cast => kind(9),
        Op::Select => kind(10),
        Op::Reshape => kind(11),
        Op::Permute(ref axes) => axes.iter().fold(kind(12), |all, &axis| all.count(axis)),
        Op::Broadcast => kind(13),
        Op::Slice { axis, start } => kind(14).count(axis).size(start),
        Op::Flip { axis } => kind(15).count(axis),
        Op::Unfold { axis, stride, dilation } => {
            kind(16).count(axis).word(stride as u64).word(dilation as u64)
        }
        Op::Concat { axis } => kind(17).count(axis),
        Op::Reduce { op, ref axes } => {
            axes.iter().fold(kind(18).word(op as u64), |all, &axis| all.count(axis))
        }
        Op::Gather => kind(19),
        Op::Scatter { op, .. } => kind(20).word(op as u64),
        Op::Update { axis } => kind(21).count(axis),
        Op::GroupedMatmul { tf32, grouping } => kind(37).word(tf32.into()).word(grouping as u64),
        Op::Matmul { tf32, splits } => kind(22).word(tf32.into()).word(splits as u64),
        Op::Attention(ref own) | Op::AttentionGrad(ref own) => {
            let kind = kind(if let Op::Attention(_) = op { 23 } else { 24 });
            let plain = kind.word(own.causal.into()).word(own.limit as u64);
            let modifiers = own.modifiers.iter().map(|&modifier| modifier as u64);
            modifiers.chain(own.is_strict.then_some(u64::MAX)).fold(plain, Mixer::word)
        }
        Op::Loop(ref own) => {
            let turns = kind(25).size(own.length).word(own.reverse.into());
            turns.count(own.carries).count(own.sequences)
        }
        Op::Result(number) => kind(26).count(number),
        Op::Check { check, bound } => {
            kind(27).text(&recorder.checks[check as usize].subject).size(bound)
        }
        Op::AllReduce => kind(28),
        Op::Copy => kind(29),
        Op::Call(ref own) => own.kernel.iter().fold(kind(30), |all, kernel| {
            let code = match &kernel.code {
                Code::User { source, threads } => all.text(source).word((*threads).into()),
                Code::Chunked(own) => all.text(&format!("{own:?}")),
            };
            code.sizes(&kernel.sizes)
        }),
        Op::Table(ref values) => values.iter().fold(kind(31), |all, value| match *value {
            Literal::Int(value) => all.word(value as u64),
            Literal::Float(_) => all,
        }),
        Op::Decode(format) => kind(32).word(format as u64),
        Op::Sparse { op, .. } => kind(33).text(&format!("{op:?}")),
        Op::Window(ref own) => {
            own.axes.iter().fold(kind(34).word(own.reduction as u64), |all, axis| {
                all.sizes(&[axis.taps, axis.stride, axis.dilation, axis.padding].map(Into::into))
            })
        }
        Op::PrefixScan(ref own) => kind(35).count(own.axis).word(own.reverse.into()),
        // Marks are seen through, and only later stages make the others.
        Op::Detach | Op::Rule(_) | Op::Matvec | Op::Foreign(_) | Op::PartialSums => kind(36),
    }
}
