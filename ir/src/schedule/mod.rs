//! Takes a module through the stages, for one target.
//!
//! ```text
//! Graph ─legalize→ Legal ─lay out→ LaidOut ─fuse→ Fused ─bufferize→ Tasks ─select→ Selected
//! ```

mod masks;
mod nested;
mod rows;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::analysis::MOST_QUADRATIC_BYTES;
use crate::bufferize::bufferize;
use crate::classes::classes;
use crate::fuse::fuse;
use crate::graph::{Graph, Module};
use crate::hoist::hoist;
use crate::kernel::Kernel;
use crate::layout::lay_out;
use crate::legalize::{derive, in_strips, legalize, missed_kernels, resolve_calls};
use crate::plan::{ClassRoutine, Location, Plan, Routine, Wave};
use crate::select::{Selected, select};
use crate::target::Target;
use crate::{Expr, Literal, SizeClass};

/// A module's distinct kernels and the plan that calls them.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub kernels: Vec<Kernel>,
    pub plan: Plan<Wave>,
}

impl Schedule {
    /// The kernels that an entry point calls in a loop.
    pub fn repeated_kernels(&self) -> BTreeSet<usize> {
        let classes = self.plan.classes.iter().map(|class| &class.routine);
        let bodies = self.plan.entries.iter().chain(classes).flat_map(|routine| {
            routine.repeats.iter().flat_map(|repeat| &routine.steps[repeat.steps.clone()])
        });
        bodies.flatten().map(|call| call.kernel).collect()
    }
}

pub fn schedule(module: &Module, target: &dyn Target) -> Schedule {
    schedule_showing(module, target, &mut |_, _| {})
}

/// Every form of every routine, as text.
pub fn stages(module: &Module, target: &dyn Target) -> String {
    let mut text = String::new();
    schedule_showing(module, target, &mut |name, form| text += &format!("== {name}\n{form}\n"));
    text
}

/// Is given the name and the text of each form.
pub type Show<'a> = &'a mut dyn FnMut(&str, &dyn Display);

fn schedule_showing(module: &Module, target: &dyn Target, show: Show) -> Schedule {
    let module = &*hoist(module, target);
    let of_entry = |(entry, graph): (usize, &Graph)| {
        let own = classes(&module.schema, entry, &graph.alone(), target);
        own.into_iter().map(move |(class, graph)| ((entry, class), graph))
    };
    let (classes, class_graphs): (Vec<_>, Vec<_>) =
        module.entries.iter().enumerate().flat_map(of_entry).unzip();
    let derived = derive(module, &class_graphs, target);
    let mut catalog =
        Catalog { target, show, kernels: FxHashMap::default(), tables: FxHashMap::default() };
    let joint = Vec::from_iter(
        (0..derived.entries.len()).filter(|&entry| derived.entries[entry].spans_ranks()),
    );
    let alone = derived.entries.iter().map(Graph::alone);
    let graphs = alone.chain(joint.iter().map(|&entry| Cow::Borrowed(&derived.entries[entry])));
    let mut routine = |name: &str, graph: &Graph| {
        (catalog.show)(name, graph);
        catalog.routine(graph, false)
    };
    let numbers = (0..derived.entries.len()).chain(joint.iter().copied());
    let entries = numbers
        .zip(graphs)
        .map(|(entry, graph)| routine(&module.schema.entries[entry].name, &graph))
        .collect();
    let inits = module.inits.iter().map(|graph| routine("init", graph)).collect();
    let refresh = routine("derived state", &derived.refresh);
    let class_routine = |((entry, class), graph): ((usize, SizeClass), &Graph)| {
        let name = format!("{} where {class}", module.schema.entries[entry].name);
        ClassRoutine { entry, routine: routine(&name, graph), class }
    };
    let classes = classes.into_iter().zip(&derived.classes).map(class_routine).collect();
    let tables = in_order(catalog.tables).iter().map(|values| words(values)).collect();
    let (derived, sources) = (derived.states, derived.sources);
    let plan = Plan { derived, sources, tables, inits, refresh, entries, joint, classes };
    Schedule { kernels: in_order(catalog.kernels), plan }
}

/// Takes a graph without loops or calls through the stages, and has `show` look at each form.
pub fn straight(graph: &Graph, target: &dyn Target, show: Show) -> Selected {
    let legal = legalize(graph, target);
    show("legal", &legal);
    let laid = lay_out(&legal, target.device());
    show("laid out", &laid);
    let fused = fuse(&laid, target);
    show("fused", &fused);
    let tasks = bufferize(&fused);
    show("tasks", &tasks);
    let mut selected = select(tasks, target.device());
    selected.routine.cliffs = legal.cliffs;
    show("selected", &selected);
    selected
}

/// The kernels and tables that a module's routines share, each with its number.
struct Catalog<'t> {
    target: &'t dyn Target,
    show: Show<'t>,
    kernels: FxHashMap<Kernel, usize>,
    tables: FxHashMap<Arc<[Literal]>, usize>,
}

impl Catalog<'_> {
    /// With `repeats`, the graph is in a loop's body.
    fn routine(&mut self, graph: &Graph, repeats: bool) -> Routine<Wave> {
        let resolved = if has_bodies(graph) { &resolve_calls(graph, self.target) } else { graph };
        let stripped = in_strips(resolved, MOST_QUADRATIC_BYTES);
        let mut routine = self.resolved(stripped.as_ref().unwrap_or(resolved), repeats);
        routine.cliffs.extend(missed_kernels(graph, self.target));
        routine
    }

    /// For a graph whose calls have no kernels.
    fn resolved(&mut self, graph: &Graph, repeats: bool) -> Routine<Wave> {
        if has_bodies(graph) {
            return nested::routine(graph, self.target.device().alignment, &mut |piece, turns| {
                self.routine(piece, repeats || turns != Expr::ONE)
            });
        }
        let in_loop = self.target.in_loop().filter(|_| repeats);
        let target = in_loop.as_deref().unwrap_or(self.target);
        let Selected { kernels, tables, mut routine } = straight(graph, target, self.show);
        let (kernels, tables) =
            (numbered(&mut self.kernels, kernels), numbered(&mut self.tables, tables));
        for call in routine.steps.iter_mut().flatten() {
            call.kernel = kernels[call.kernel];
            for location in call.locations_mut() {
                if let Location::Table(table) = location {
                    *table = tables[*table];
                }
            }
        }
        routine
    }
}

fn has_bodies(graph: &Graph) -> bool {
    graph.nodes.iter().any(|node| node.op.body().is_some())
}

fn numbered<T: std::hash::Hash + Eq>(known: &mut FxHashMap<T, usize>, items: Vec<T>) -> Vec<usize> {
    let number = |item| {
        let next = known.len();
        *known.entry(item).or_insert(next)
    };
    items.into_iter().map(number).collect()
}

fn in_order<T>(numbered: FxHashMap<T, usize>) -> Vec<T> {
    let mut items = Vec::from_iter(numbered);
    items.sort_by_key(|&(_, number)| number);
    items.into_iter().map(|(item, _)| item).collect()
}

/// A table of f32 or i64 as it lies in memory.
fn words(values: &[Literal]) -> Vec<u64> {
    let bits = |value: &Literal| u64::from(value.as_f32().to_bits());
    match values.first() {
        Some(Literal::Float(_)) => values
            .chunks(2)
            .map(|pair| bits(&pair[0]) | pair.get(1).map_or(0, bits) << 32)
            .collect(),
        _ => values.iter().map(|value| value.as_i64() as u64).collect(),
    }
}
