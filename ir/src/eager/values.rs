//! Computes nodes on demand, and remembers the latest.
//!
//! Any tensor may be read at any time, so none can be known to be dead. But the graph is pure, and
//! a value that has been forgotten can be computed again.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use rustc_hash::FxHashMap;

use crate::graph::{Graph, Node, NodeId, Op};
use crate::interpret::{Value, compute};
use crate::{CheckSpec, decode_fault};

/// The most elements of one tensor. The interpreter takes 16 bytes for each.
const MOST_ELEMENTS: i64 = 1 << 28;
/// How many elements are remembered at first.
const FIRST_ROOM: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Values {
    /// For each node that has been computed, its value if something still holds it.
    known: Vec<Option<Weak<Value>>>,
    /// The values that were used last, oldest first, and the sum of their [`cost`]s.
    recent: VecDeque<Rc<Value>>,
    filled: usize,
    /// How often the room for those has been doubled.
    doublings: u32,
}

impl Values {
    /// The value of `wanted`, or why it has none.
    pub fn get(
        &mut self,
        graph: &Graph,
        checks: &[CheckSpec],
        wanted: NodeId,
    ) -> Result<Rc<Value>, String> {
        self.known.resize(graph.nodes.len(), None);
        // Each value is held until its last reader has run.
        let mut readers = FxHashMap::from_iter([(wanted, 1)]);
        let (mut live, mut missing, mut pending) = (FxHashMap::default(), Vec::new(), vec![wanted]);
        while let Some(id) = pending.pop() {
            if let Some(value) = self.known[id].as_ref().and_then(Weak::upgrade) {
                live.insert(id, value);
                continue;
            }
            let node = &graph.nodes[id];
            if node.count().at_bounds() > MOST_ELEMENTS {
                return Err(format!(
                    "outside a model a tensor has at most {MOST_ELEMENTS} elements, not {:?}",
                    node.shape
                ));
            }
            missing.push(id);
            for &input in operands(node) {
                let count = readers.entry(input).or_insert(0);
                pending.extend((*count == 0).then_some(input));
                *count += 1;
            }
        }
        missing.sort_unstable();

        let mut repeated = 0;
        for id in missing {
            let node = &graph.nodes[id];
            let given = Vec::from_iter(operands(node).iter().map(|input| &*live[input]));
            let value = match node.op {
                Op::Detach | Op::Rule(_) => live[&node.inputs[0]].clone(),
                _ => compute(graph, id, &given, &|_| unreachable!("sizes are constant"), &[], &[])
                    .map_err(|fault| describe(fault, checks))?
                    .into(),
            };
            if self.known[id].replace(Rc::downgrade(&value)).is_some() {
                repeated += cost(&value);
            }
            live.insert(id, value);
            for input in operands(node) {
                if *readers.entry(*input).and_modify(|count| *count -= 1).or_default() == 0 {
                    live.remove(input).into_iter().for_each(|value| self.remember(value));
                }
            }
        }
        // A loop's step does not fit, and each would otherwise repeat all those before it.
        if repeated > self.room() {
            self.doublings += 1;
        }
        self.remember(live[&wanted].clone());
        Ok(live[&wanted].clone())
    }

    pub fn free_from(&mut self, start: NodeId) {
        self.known.truncate(start);
    }

    fn room(&self) -> usize {
        FIRST_ROOM << self.doublings
    }

    fn remember(&mut self, value: Rc<Value>) {
        while self.filled > self.room() {
            self.filled -= self.recent.pop_front().map_or(0, |oldest| cost(&oldest));
        }
        self.filled += cost(&value);
        self.recent.push_back(value);
    }
}

/// The inputs whose values a node needs.
fn operands(node: &Node) -> &[NodeId] {
    if node.is_mark() { &node.inputs[..1] } else { &node.inputs }
}

/// The memory that a value takes, in elements.
fn cost(value: &Value) -> usize {
    const HEADER: usize = 8;
    HEADER + value.elements.len() + value.results.iter().map(Vec::len).sum::<usize>()
}

fn describe(fault: u64, checks: &[CheckSpec]) -> String {
    let (check, index) = decode_fault(fault).unwrap_or_default();
    let CheckSpec { subject, bound, .. } = &checks[check];
    format!("{subject} {index} is out of range 0..{bound}")
}
