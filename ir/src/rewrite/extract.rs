//! Picks a node for each class of a saturated e-graph, by predicted time.
//!
//! A node that several others read is counted once, which makes the best choice NP-hard. So the
//! search starts from the graph as written, and keeps each move that makes it faster.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::egraph::Rewriter;
use crate::analysis::{is_streamed, product};
use crate::graph::{Graph, NodeId, Op};
use crate::target::{Problem, Target};

/// Several small products run further from their roofline than one large one, so a new one must win
/// by this factor.
const MARGIN: f64 = 1.25;
/// Times that differ by less than this share of a launch are equal.
const NEGLIGIBLE: f64 = 1e-3;

/// What the rules have noted about the choices that they added.
pub(super) struct Choices {
    /// The nodes below this are the graph's own.
    written: usize,
    /// For each product, the slices of it that have another form. It is saved only if all change.
    families: BTreeMap<NodeId, Vec<NodeId>>,
    /// The slices whose readers cannot be in their product's kernel, though they otherwise could.
    unfused: FxHashSet<NodeId>,
}

/// A class goes by its first node.
struct Search<'a> {
    graph: &'a Graph,
    leaders: Vec<NodeId>,
    /// For each class that has several nodes, all of them.
    forms: BTreeMap<NodeId, Vec<NodeId>>,
    times: Vec<f64>,
    picked: Vec<NodeId>,
    readers: Vec<usize>,
    total: f64,
}

impl Choices {
    pub fn new(written: usize) -> Choices {
        Choices { written, families: BTreeMap::new(), unfused: FxHashSet::default() }
    }

    pub fn add_slice(&mut self, product: NodeId, slice: NodeId, is_streamed: bool) {
        self.families.entry(product).or_default().push(slice);
        self.unfused.extend(is_streamed.then_some(slice));
    }

    /// The graph for `roots`, if there is a faster one than that which was written.
    pub fn extract(
        &self,
        rewriter: &Rewriter,
        roots: &Graph,
        target: &dyn Target,
    ) -> Option<Graph> {
        let (graph, leaders) = (&rewriter.graph, rewriter.leaders());
        let mut forms: BTreeMap<NodeId, Vec<NodeId>> = BTreeMap::new();
        for id in graph.ids().filter(|&id| leaders[id] != id && !rewriter.is_superseded[id]) {
            forms.entry(leaders[id]).or_insert_with(|| vec![leaders[id]]).push(id);
        }
        let times = graph.ids().map(|id| self.time(graph, id, target)).collect();
        let (picked, readers) = (graph.ids().collect(), vec![0; graph.nodes.len()]);
        let mut search = Search { graph, leaders, forms, times, picked, readers, total: 0.0 };
        roots.roots().for_each(|root| search.count(root, true));

        let singles = search
            .forms
            .iter()
            .flat_map(|(&class, forms)| forms.iter().map(move |&form| vec![(class, form)]));
        let families = self.families.values().map(|slices| {
            let changed = |&slice: &NodeId| {
                Some((search.leaders[slice], *search.forms.get(&search.leaders[slice])?.last()?))
            };
            slices.iter().filter_map(changed).collect()
        });
        let moves: Vec<Vec<(NodeId, NodeId)>> = families.chain(singles).collect();
        let (least_gain, mut is_changed) = (NEGLIGIBLE * target.device().launch, false);
        while moves.iter().filter(|changes| search.attempt(changes, least_gain)).count() > 0 {
            is_changed = true;
        }
        is_changed.then(|| search.picked_graph(roots))
    }

    fn time(&self, graph: &Graph, id: NodeId, target: &dyn Target) -> f64 {
        let (node, device) = (&graph.nodes[id], target.device());
        match node.op {
            Op::Matmul { .. } => {
                match device.candidate(&Problem::Matmul(product(graph, id)), 1).time {
                    // Such products share a launch with each other, or with their readers.
                    time if is_streamed(graph, id, target) => time - device.launch,
                    time if id >= self.written => time * MARGIN,
                    time => time,
                }
            }
            _ if self.unfused.contains(&id) => device.launch,
            ref op if op.is_elementwise() => node.count().at_bounds() as f64 / device.rates.scalar,
            _ => 0.0,
        }
    }
}

impl Search<'_> {
    /// Adds a reader to a node's class, or takes one away.
    fn count(&mut self, id: NodeId, is_added: bool) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            let class = self.leaders[id];
            self.readers[class] =
                if is_added { self.readers[class] + 1 } else { self.readers[class] - 1 };
            if self.readers[class] == usize::from(is_added) {
                let form = self.picked[class];
                self.total += if is_added { self.times[form] } else { -self.times[form] };
                pending.extend(&self.graph.nodes[form].inputs);
            }
        }
    }

    /// Gives the form that the class had.
    fn pick(&mut self, class: NodeId, form: NodeId) -> NodeId {
        let old = std::mem::replace(&mut self.picked[class], form);
        if self.readers[class] > 0 {
            self.total += self.times[form] - self.times[old];
            self.graph.nodes[form].inputs.iter().for_each(|&input| self.count(input, true));
            self.graph.nodes[old].inputs.iter().for_each(|&input| self.count(input, false));
        }
        old
    }

    /// Makes the changes, and keeps them if they pay.
    fn attempt(&mut self, changes: &[(NodeId, NodeId)], least_gain: f64) -> bool {
        let (before, mut undo, mut known) = (self.total, Vec::new(), FxHashMap::default());
        for &(class, form) in changes {
            if self.readers[class] > 0 && self.picked[class] != form {
                self.added_time(form, &mut known, &mut undo);
                undo.push((class, self.pick(class, form)));
            }
        }
        let pays = self.total < before - least_gain;
        if !pays {
            undo.into_iter().rev().for_each(|(class, form)| _ = self.pick(class, form));
            self.total = before;
        }
        pays
    }

    /// What a form would add, once each class that nothing reads yet has picked its own fastest.
    fn added_time(
        &mut self,
        form: NodeId,
        known: &mut FxHashMap<NodeId, f64>,
        undo: &mut Vec<(NodeId, NodeId)>,
    ) -> f64 {
        let mut time = self.times[form];
        for class in
            Vec::from_iter(self.graph.nodes[form].inputs.iter().map(|&input| self.leaders[input]))
        {
            if self.readers[class] == 0 && !known.contains_key(&class) {
                known.insert(class, f64::INFINITY);
                let forms = self.forms.get(&class).cloned().unwrap_or_else(|| vec![class]);
                let timed =
                    forms.into_iter().map(|form| (self.added_time(form, known, undo), form));
                let (least, fastest) =
                    timed.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((0.0, class));
                undo.push((class, self.pick(class, fastest)));
                known.insert(class, least);
            }
            time += known.get(&class).unwrap_or(&0.0);
        }
        time
    }

    /// The picked nodes, in the order in which they were written as far as that can be.
    fn picked_graph(&self, roots: &Graph) -> Graph {
        let (mut graph, mut moved) = (Graph::default(), vec![None; self.picked.len()]);
        let mut pending =
            Vec::from_iter(self.graph.ids().rev().filter(|&class| self.readers[class] > 0));
        while let Some(&class) = pending.last() {
            let form = self.picked[class];
            let inputs = self.graph.nodes[form].inputs.iter().map(|&input| self.leaders[input]);
            if let Some(missing) = inputs.rev().find(|&input| moved[input].is_none()) {
                pending.push(missing);
                continue;
            }
            pending.pop();
            for (class, form) in [(class, form)]
                .into_iter()
                .chain(self.graph.results(form).map(|own| (self.leaders[own], own)))
            {
                if moved[class].is_none() {
                    let node = self.graph.nodes[form]
                        .renumbered(|input| moved[self.leaders[input]].unwrap_or_default());
                    moved[class] = Some(graph.push(node));
                }
            }
        }
        roots.with_nodes(graph.nodes, |root| moved[self.leaders[root]].unwrap_or_default())
    }
}
