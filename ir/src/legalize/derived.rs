//! Derived state: what would otherwise be computed from the weights alone on every call.
//!
//! A product's narrowed weight is kept even if it is trained, since the kernel that writes the one
//! can write the other. Of weights that no entry point writes, a product's rearranged operand is
//! kept too, such as a filter with its channels last or merged siblings, and
//! a vector that is worked out only to be broadcast, such as a batch norm's scale, and a product of
//! such weights alone, such as a projected table of positions.
//!
//! The entry points' own graphs decide what is kept. Their size classes share it, and add nothing.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::siblings::merge_siblings;
use crate::analysis::{behind_views, is_from_state, is_streamed, is_strided};
use crate::graph::{Graph, Module, Node, NodeId, Op};
use crate::record::{emit, rebuild};
use crate::target::Target;
use crate::window::Domain;
use crate::{Expr, Role, Site, Tensor, TensorSpec};

pub struct Derived {
    pub states: Vec<TensorSpec>,
    /// What each of them is made from.
    pub sources: Vec<Vec<usize>>,
    /// The module's entries, reading the derived state and keeping it current.
    pub entries: Vec<Graph>,
    /// The graphs of the size classes, likewise.
    pub classes: Vec<Graph>,
    pub refresh: Graph,
}

/// How a derived state is computed. Equal values of different entries have equal recipes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Recipe {
    /// Without sites. The last is the value.
    nodes: Vec<Node>,
    /// The value is a right operand, and is kept with k as its last axis.
    is_transposed: bool,
}

pub fn derive(module: &Module, classes: &[Graph], target: &dyn Target) -> Derived {
    let written = module.entries.iter().flat_map(|graph| &graph.writes);
    let written: BTreeSet<usize> = written.map(|&(state, _)| state).collect();
    // A quantised weight must stay small, and forks share only what comes from the weights.
    let is_invariant = |state: usize| {
        let spec = &module.schema.states[state];
        !written.contains(&state) && spec.role == Role::Group(0) && spec.tensor.dtype.is_float()
    };
    let entries: Vec<Graph> =
        module.entries.iter().map(|graph| merge_siblings(graph, &is_invariant, target)).collect();
    let kept: Vec<_> =
        entries.iter().map(|graph| worth_keeping(graph, &is_invariant, target)).collect();

    let recipes: BTreeSet<&Recipe> = kept.iter().flat_map(BTreeMap::values).collect();
    let numbers: BTreeMap<&Recipe, usize> =
        recipes.into_iter().zip(module.schema.states.len()..).collect();
    let entry = |(graph, kept): (&Graph, &BTreeMap<NodeId, Recipe>)| {
        let read = |id: NodeId, _: &[Tensor]| kept.get(&id).map(|own| vec![own.read(numbers[own])]);
        let written: BTreeMap<usize, NodeId> = graph.writes.iter().copied().collect();
        rebuild(graph, read, |moved| {
            let is_stale = |recipe: &Recipe| recipe.sources().any(|s| written.contains_key(&s));
            let value_of = |state| written.get(&state).map(|&id| moved[id]);
            let stale = numbers.iter().filter(|(recipe, _)| is_stale(recipe));
            stale.map(|(recipe, &number)| (number, recipe.compute(&value_of))).collect()
        })
    };
    let class = |graph: &Graph| {
        let is_kept = |recipe: &Recipe| numbers.contains_key(recipe);
        let merged = merge_siblings(graph, &is_invariant, target);
        let wanted = worth_keeping(&merged, &is_invariant, target);
        // Siblings that are not kept side by side would be joined on every call.
        let (graph, mut wanted) = match wanted.values().all(|own| is_kept(own) || !own.joins()) {
            true => (&merged, wanted),
            false => (graph, worth_keeping(graph, &is_invariant, target)),
        };
        wanted.retain(|_, recipe| is_kept(recipe));
        entry((graph, &wanted))
    };
    let refresh = rebuild(
        &Graph::default(),
        |_, _| None,
        |_| numbers.iter().map(|(recipe, &number)| (number, recipe.compute(&|_| None))).collect(),
    );
    Derived {
        states: numbers.keys().map(|recipe| recipe.spec(module)).collect(),
        sources: numbers.keys().map(|recipe| recipe.sources().collect()).collect(),
        entries: entries.iter().zip(&kept).map(entry).collect(),
        classes: classes.iter().map(class).collect(),
        refresh,
    }
}

fn worth_keeping(
    graph: &Graph,
    is_invariant: &dyn Fn(usize) -> bool,
    target: &dyn Target,
) -> BTreeMap<NodeId, Recipe> {
    let mut kept = BTreeMap::new();
    let base = |id| behind_views(graph, id);
    let is_computed = |id: NodeId| {
        matches!(graph.nodes[base(id)].op, Op::Unary(_) | Op::Binary(_) | Op::Concat { .. })
    };
    let recipe = |id, is_transposed| {
        is_from_state(graph, id, is_invariant).then(|| (id, Recipe::of(graph, id, is_transposed)))
    };
    let products = fixed_products(graph, is_invariant);
    let mut is_needed = vec![false; graph.nodes.len()];
    graph.roots().for_each(|root| is_needed[root] = true);
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if !is_needed[id] {
            continue;
        }
        let whole = products.contains(&id).then(|| Recipe::of(graph, id, false));
        if let Some(recipe) = whole.filter(Recipe::is_compact) {
            kept.insert(id, recipe);
            continue;
        }
        node.inputs.iter().for_each(|&input| is_needed[input] = true);
        match node.op {
            Op::Matmul { .. } => {
                for (side, &operand) in node.inputs.iter().enumerate() {
                    // Only tiles need strides.
                    let is_awkward =
                        || !is_strided(graph, operand) && !is_streamed(graph, id, target);
                    let is_made = side == 1 && (is_computed(operand) || is_awkward());
                    let whole = is_made.then(|| recipe(operand, true)).flatten();
                    let whole = whole.filter(|(_, recipe)| recipe.is_compact());
                    kept.extend(whole.or_else(|| narrowed(graph, operand)));
                }
            }
            Op::GroupedMatmul { .. } => kept.extend(narrowed(graph, node.inputs[1])),
            // A body treats only state as weights.
            Op::Loop(ref own) => {
                let captured = &node.inputs[own.carries + own.sequences..];
                let recipes = captured.iter().filter_map(|&operand| recipe(operand, false));
                kept.extend(recipes.filter(|(_, own)| own.is_compact() && own.moves_elements()));
            }
            // A filter, with its channels last.
            Op::Window(ref window) => {
                let filters = node
                    .inputs
                    .iter()
                    .zip(&window.operands)
                    .filter(|(_, own)| **own == Domain::Taps);
                kept.extend(
                    filters
                        .filter_map(|(&filter, _)| recipe(filter, false))
                        .filter(|(_, own)| own.nodes.len() > 1),
                );
            }
            Op::Broadcast if is_computed(node.inputs[0]) => {
                let vector = base(node.inputs[0]);
                let axes = graph.nodes[vector].shape.iter().filter(|&&size| size != Expr::ONE);
                kept.extend((axes.count() == 1).then(|| recipe(vector, false)).flatten());
            }
            _ => {}
        }
    }
    kept
}

/// The products that are a few steps from weights that nothing writes, and from nothing else.
fn fixed_products(graph: &Graph, is_invariant: &dyn Fn(usize) -> bool) -> BTreeSet<NodeId> {
    const MOST_DEPTH: usize = 64;
    let (mut depths, mut products) = (Vec::<Option<usize>>::new(), BTreeSet::new());
    for (id, node) in graph.nodes.iter().enumerate() {
        let is_fixed = match node.op {
            Op::Read(state) => is_invariant(state),
            Op::Slice { start, .. } => start.as_const().is_some(),
            Op::Const(_) | Op::Matmul { .. } | Op::Reduce { .. } => true,
            ref op => op.is_view() || op.is_elementwise(),
        };
        let deepest =
            node.inputs.iter().try_fold(0, |most: usize, &own| Some(most.max(depths[own]?)));
        let is_fixed = is_fixed && node.shape.iter().all(|size| size.as_const().is_some());
        depths.push(deepest.filter(|&depth| is_fixed && depth < MOST_DEPTH).map(|depth| depth + 1));
        if depths[id].is_some() && matches!(node.op, Op::Matmul { .. }) {
            products.insert(id);
        }
    }
    products
}

/// The cast behind an operand's views, if it narrows a state.
fn narrowed(graph: &Graph, mut id: NodeId) -> Option<(NodeId, Recipe)> {
    while graph.nodes[id].op.is_view() {
        id = graph.nodes[id].inputs[0];
    }
    let node = &graph.nodes[id];
    let source = &graph.nodes[*node.inputs.first()?];
    let is_narrower = node.dtype.size() < source.dtype.size();
    (node.op == Op::Cast && matches!(source.op, Op::Read(_)) && is_narrower)
        .then(|| (id, Recipe::of(graph, id, false)))
}

impl Recipe {
    fn of(graph: &Graph, id: NodeId, is_transposed: bool) -> Recipe {
        let mut recipe = Recipe { nodes: Vec::new(), is_transposed };
        recipe.add(graph, id, &mut FxHashMap::default());
        recipe
    }

    fn add(&mut self, graph: &Graph, id: NodeId, places: &mut FxHashMap<NodeId, NodeId>) -> NodeId {
        if let Some(&place) = places.get(&id) {
            return place;
        }
        let node = &graph.nodes[id];
        let inputs = node.inputs.iter().map(|&input| self.add(graph, input, places)).collect();
        self.nodes.push(Node { inputs, site: Site::default(), ..node.clone() });
        places.insert(id, self.nodes.len() - 1);
        self.nodes.len() - 1
    }

    fn value(&self) -> &Node {
        &self.nodes[self.nodes.len() - 1]
    }

    /// Whether the value is no larger than what it is made from.
    fn is_compact(&self) -> bool {
        let bytes = |node: &Node| node.bytes().at_bounds();
        let read = self.nodes.iter().filter(|node| matches!(node.op, Op::Read(_)));
        bytes(self.value()) <= read.map(bytes).sum()
    }

    fn moves_elements(&self) -> bool {
        self.nodes.iter().any(|node| !matches!(node.op, Op::Read(_) | Op::Reshape))
    }

    fn joins(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Concat { .. }))
    }

    fn sources(&self) -> impl Iterator<Item = usize> {
        let source = |node: &Node| if let Op::Read(state) = node.op { Some(state) } else { None };
        self.nodes.iter().filter_map(source)
    }

    /// Turns the value into what is kept, or back.
    fn turned(&self, tensor: Tensor) -> Tensor {
        if self.is_transposed { tensor.t() } else { tensor }
    }

    fn kept_shape(&self) -> Vec<Expr> {
        let mut shape = self.value().shape.clone();
        if self.is_transposed {
            shape.swap(1, 2);
        }
        shape
    }

    fn read(&self, number: usize) -> Tensor {
        self.turned(emit(Op::Read(number), &[], self.value().dtype, &self.kept_shape()))
    }

    /// What is kept, from the states as they are, except where `value_of` has a newer value.
    fn compute(&self, value_of: &dyn Fn(usize) -> Option<Tensor>) -> Tensor {
        let mut made: Vec<Tensor> = Vec::new();
        for node in &self.nodes {
            let newer = if let Op::Read(state) = node.op { value_of(state) } else { None };
            let inputs: Vec<Tensor> = node.inputs.iter().map(|&input| made[input]).collect();
            made.push(
                newer.unwrap_or_else(|| emit(node.op.clone(), &inputs, node.dtype, &node.shape)),
            );
        }
        self.turned(made[made.len() - 1])
    }

    fn spec(&self, module: &Module) -> TensorSpec {
        let names: Vec<&str> =
            self.sources().map(|state| &*module.schema.states[state].tensor.name).collect();
        let (names, dtype) = (names.join(", "), self.value().dtype);
        let name = match self.nodes.len() {
            2 if self.value().op == Op::Cast => format!("{names} as {dtype}"),
            _ => format!("from {names}"),
        };
        TensorSpec { name, dtype, shape: self.kept_shape() }
    }
}
