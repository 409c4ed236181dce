//! Runs a graph's nodes in order, and lists those that cannot be run.

use std::cell::Cell;
use std::collections::HashMap;

use tensorweld_ir::record::{mistake_after, mistakes};

use crate::call::Call;
use crate::known::Known;
use crate::operators::{self, Lowering};
use crate::proto::{Graph, Node};
use crate::value::Value;
use crate::{Result, patterns, sizes};

/// The values of one run of a graph.
pub struct Scope<'g> {
    pub opset: i64,
    outer: Option<&'g Scope<'g>>,
    entries: HashMap<&'g str, Entry>,
    producers: HashMap<&'g str, &'g Node>,
    /// Of the outermost scope: how many turns of loops have been unrolled.
    turns: Cell<usize>,
}

enum Entry {
    Ready(Value),
    /// A tensor that is an error of each node that reads it.
    Unreadable(String),
    /// The result of a node whose error has been listed.
    Failed,
}

/// Each reason for refusing nodes, with their names.
#[derive(Default)]
struct Refusals(Vec<(String, Vec<String>)>);

impl<'g> Scope<'g> {
    pub fn new(opset: i64) -> Scope<'g> {
        Scope {
            opset,
            outer: None,
            entries: HashMap::new(),
            producers: HashMap::new(),
            turns: Cell::new(0),
        }
    }

    /// The scope of a subgraph, which sees this one's values too.
    pub fn nested(&'g self) -> Scope<'g> {
        Scope { outer: Some(self), ..Scope::new(self.opset) }
    }

    /// Counts a turn of a loop, and gives how many all loops have had.
    pub fn count_turn(&self) -> usize {
        self.outer.map_or_else(|| self.turns.replace(self.turns.get() + 1) + 1, Scope::count_turn)
    }

    pub fn define(&mut self, name: &'g str, value: Value) {
        self.entries.insert(name, Entry::Ready(value));
    }

    pub fn value(&self, name: &str) -> Result<&Value> {
        match self.entry(name) {
            Some(Entry::Ready(value)) => Ok(value),
            Some(Entry::Unreadable(why)) => refuse!("`{name}`: {why}"),
            _ => refuse!("nothing before it makes `{name}`"),
        }
    }

    /// The node of this graph that made the value.
    pub fn producer(&self, name: &str) -> Option<&'g Node> {
        self.producers.get(name).copied()
    }

    fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name).or_else(|| self.outer?.entry(name))
    }

    /// The graph's outputs, or a line for each reason why there are none.
    pub fn run(mut self, graph: &'g Graph, inputs: Vec<Value>) -> Result<Vec<Value>> {
        if inputs.len() != graph.input.len() {
            refuse!("its graph has {} inputs, not {}", graph.input.len(), inputs.len());
        }
        for tensor in graph.initializer.iter().filter(|tensor| !tensor.is_external) {
            let entry = Known::read(tensor).map(|known| Entry::Ready(known.into()));
            self.entries.insert(&tensor.name, entry.unwrap_or_else(Entry::Unreadable));
        }
        graph.input.iter().zip(inputs).for_each(|(input, value)| self.define(&input.name, value));

        let (mut refusals, earlier_mistakes) = (Refusals::default(), mistakes());
        for node in &graph.node {
            let has_failed = |name: &&str| matches!(self.entry(name), Some(Entry::Failed));
            // Only the first mistake of a `Tensor` operation can be read, so none is risked after it.
            let can_run = mistakes() == earlier_mistakes && !node.reads().iter().any(has_failed);
            let results = match operators::find(node) {
                Ok(lowering) if can_run => self.lower(node, lowering),
                Ok(_) => {
                    node.subgraphs().for_each(|inner| refusals.add_unsupported(inner));
                    Ok(Vec::new())
                }
                Err(why) => Err(why),
            };
            let mut results =
                results.inspect_err(|why| refusals.add(node, why)).into_iter().flatten();
            for name in &node.output {
                self.entries.insert(name, results.next().map_or(Entry::Failed, Entry::Ready));
                self.producers.insert(name, node);
            }
        }
        if !refusals.0.is_empty() {
            return Err(refusals.lines().join("\n"));
        }
        let output = |name| self.value(name).cloned().map_err(|why| format!("an output: {why}"));
        graph.output.iter().map(|own| output(&own.name)).collect()
    }

    fn lower(&self, node: &Node, lowering: Lowering) -> Result<Vec<Value>> {
        let (call, before) = (Call::new(self, node)?, mistakes());
        let shortcut = sizes::fold(&call).map(Value::from);
        let results = match shortcut.or_else(|| patterns::recognise(&call).map(Value::from)) {
            Some(value) => Ok(vec![value]),
            None => lowering(&call),
        };
        // A subgraph's error already quotes the mistake.
        let is_own = results.is_ok() || node.subgraphs().next().is_none();
        if let Some(mistake) = mistake_after(before).filter(|_| is_own) {
            return Err(mistake);
        }
        let results = results?;
        if let Some(place) = (results.len()..node.output.len()).find(|&place| call.wants(place)) {
            refuse!("its output {place} is not supported");
        }
        Ok(results)
    }
}

/// A line for each operator and attribute that is not supported, whatever its operands.
pub fn unsupported_nodes(graph: &Graph) -> Vec<String> {
    let mut refusals = Refusals::default();
    refusals.add_unsupported(graph);
    refusals.lines()
}

impl Refusals {
    fn add(&mut self, node: &Node, why: &str) {
        let domain =
            if node.domain.is_empty() { String::new() } else { format!("{}.", node.domain) };
        let reason = format!("{domain}{}: {}", node.op_type, why.replace('\n', "; "));
        // Nodes need not have names, but their outputs do.
        let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
        let name = format!("`{}`", name.map_or("", String::as_str));
        match self.0.iter_mut().find(|(own, _)| *own == reason) {
            Some((_, names)) => names.push(name),
            None => self.0.push((reason, vec![name])),
        }
    }

    fn add_unsupported(&mut self, graph: &Graph) {
        for node in &graph.node {
            let _ = operators::find(node).inspect_err(|why| self.add(node, why));
            node.subgraphs().for_each(|inner| self.add_unsupported(inner));
        }
    }

    fn lines(&self) -> Vec<String> {
        self.0.iter().map(|(reason, names)| format!("{reason} (at {})", names.join(", "))).collect()
    }
}
