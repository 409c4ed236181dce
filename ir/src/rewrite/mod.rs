//! Rewrites graphs, in an e-graph.
//!
//! [`rewrite`] simplifies, without changing a bit of what a graph computes. Its rules always pay, so
//! one pass saturates them, and shares every common subexpression on the way.
//!
//! [`choose`] is for what only costs can decide. Its rules add equal forms of products until nothing
//! is new or a count is reached, and extraction then picks those that the target is fastest at.

mod casts;
mod chains;
mod egraph;
mod extract;
mod scalars;
mod slices;
mod views;

use egraph::Rewriter;
use extract::Choices;

use crate::analysis::is_streamed;
use crate::graph::{Graph, Module, Op};
use crate::target::Target;
use crate::verify::verified;

/// The groups of rules. A measurement may leave some out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rules {
    Scalars,
    Views,
    Casts,
    Slices,
    Chains,
}

impl Rules {
    pub const ALL: [Rules; 5] =
        [Rules::Scalars, Rules::Views, Rules::Casts, Rules::Slices, Rules::Chains];
}

/// Each round of [`chains`] reaches one factor further.
const MOST_ROUNDS: usize = 8;
/// How many nodes saturation may add, beyond as many as the graph has.
const MOST_NEW_NODES: usize = 2000;

/// The module with each of its graphs simplified.
pub fn rewrite(module: &Module) -> Module {
    rewrite_with(module, &Rules::ALL)
}

pub fn rewrite_with(module: &Module, rules: &[Rules]) -> Module {
    let each = |graphs: &[Graph]| graphs.iter().map(|graph| simplified(graph, rules)).collect();
    Module {
        schema: module.schema.clone(),
        inits: each(&module.inits),
        entries: each(&module.entries),
    }
}

/// The module with its entry points' products in their cheapest forms.
pub fn choose(module: &Module, target: &dyn Target, rules: &[Rules]) -> Module {
    let entries = module.entries.iter().map(|graph| chosen(graph, target, rules)).collect();
    Module { schema: module.schema.clone(), inits: module.inits.clone(), entries }
}

/// One graph, [simplified](rewrite) and then in its [cheapest form](choose).
pub(crate) fn rewrite_graph(graph: &Graph, target: &dyn Target) -> Graph {
    chosen(&simplified(graph, &Rules::ALL), target, &Rules::ALL)
}

fn rewriter(rules: &[Rules]) -> Rewriter {
    let simplifying = rules.iter().flat_map(|group| match group {
        Rules::Scalars => scalars::RULES,
        Rules::Views => views::RULES,
        Rules::Casts => casts::RULES,
        Rules::Slices | Rules::Chains => &[],
    });
    Rewriter::new(simplifying.copied().collect())
}

fn with_bodies(graph: &Graph, change: impl Fn(&Graph) -> Graph) -> Graph {
    let mut graph = graph.clone();
    for node in graph.nodes.iter_mut().filter(|node| node.op.body().is_some()) {
        node.op = node.op.map_body(&change);
    }
    graph
}

fn simplified(graph: &Graph, rules: &[Rules]) -> Graph {
    let mut rewriter = rewriter(rules);
    let classes = rewriter.add_graph(&with_bodies(graph, |body| simplified(body, rules)), true);
    let mut extracted = graph.with_nodes(rewriter.graph.nodes, |id| classes[id].into());
    extracted.checks.sort_unstable();
    extracted.checks.dedup();
    verified("rewrite", extracted.pruned(), Graph::verify)
}

fn chosen(graph: &Graph, target: &dyn Target, rules: &[Rules]) -> Graph {
    let graph = with_bodies(graph, |body| chosen(body, target, rules));
    let has_choice = |id| slices::chain(&graph, id).is_some() || chains::is_nested(&graph, id);
    if !graph.ids().any(has_choice) {
        return graph;
    }
    let mut rewriter = rewriter(rules);
    let classes = rewriter.add_graph(&graph, false);
    let mut choices = Choices::new(rewriter.graph.nodes.len());
    for id in rewriter.graph.ids().filter(|_| rules.contains(&Rules::Slices)) {
        let Some(chain) = slices::chain(&rewriter.graph, id) else { continue };
        let Some(narrower) = slices::through_product(&mut rewriter, &chain) else { continue };
        rewriter.equate(id.into(), narrower);
        choices.add_slice(chain[0], id, is_streamed(&rewriter.graph, chain[0], target));
    }
    let limit = rewriter.graph.nodes.len() + graph.nodes.len() + MOST_NEW_NODES;
    for _ in (0..MOST_ROUNDS).filter(|_| rules.contains(&Rules::Chains)) {
        rewriter.restore_congruence();
        let is_product = |&id: &usize| matches!(rewriter.graph.nodes[id].op, Op::Matmul { .. });
        let products = Vec::from_iter(rewriter.graph.ids().filter(is_product));
        if !chains::reassociate(&mut rewriter, &products, limit) {
            break;
        }
    }
    rewriter.restore_congruence();
    let roots = graph.with_nodes(Vec::new(), |id| classes[id].into());
    choices.extract(&rewriter, &roots, target).map_or(graph, |better| simplified(&better, rules))
}
