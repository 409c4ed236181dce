//! Records the body of a loop or a call.
//!
//! The body is recorded once, on placeholders. What depends on them moves into a graph of its own,
//! and the rest stays outside, as further operands.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::autodiff::{or_zeros, pull, sources};
use crate::graph::{Graph, Node, NodeId, Op};
use crate::record::{Outcome, Substitution, as_template, placeholder, with};
use crate::{BinaryOp, Expr, Tensor};

pub(super) struct Body {
    /// One for each placeholder, and then what the body captures from outside.
    pub operands: Vec<Tensor>,
    pub placeholders: Vec<Tensor>,
    template: Range<NodeId>,
    outputs: Vec<Tensor>,
    /// Values that follow its outputs, so that the gradient need not compute them again.
    pub kept: Vec<Tensor>,
}

impl Body {
    /// The operands from `whole` on are seen a slice at a time.
    pub fn open(operands: Vec<Tensor>, whole: usize) -> Outcome<Body> {
        let start = with(|recorder| recorder.graph.nodes.len());
        let stand_in = |(place, operand): (usize, &Tensor)| {
            let (dtype, shape) = operand.layout()?;
            Ok(placeholder(dtype, &shape[usize::from(place >= whole)..]))
        };
        let placeholders = operands.iter().enumerate().map(stand_in).collect::<Outcome<_>>()?;
        let (outputs, kept) = Default::default();
        Ok(Body { operands, placeholders, template: start..start, outputs, kept })
    }

    /// Runs the user's closure. `turn` is the number of a loop's turn, with how many there are.
    pub fn record<T>(
        body: Option<&Body>,
        turn: Option<(Tensor, Expr)>,
        closure: impl FnOnce() -> T,
    ) -> T {
        let (outer, open) = with(|recorder| (recorder.turn, recorder.placeholders.len()));
        let turn = match (outer, turn) {
            (Some(outer), Some((own, count))) => outer * crate::Dim::from(count) + own,
            (Some(only), None) | (None, Some((only, _))) => only,
            (None, None) => Tensor::full((), 0),
        };
        with(|recorder| {
            recorder.turn = Some(turn);
            recorder.placeholders.extend(body.iter().flat_map(|body| &body.placeholders));
        });
        let result = as_template(closure);
        with(|recorder| {
            recorder.turn = outer;
            recorder.placeholders.truncate(open);
        });
        result
    }

    pub fn captured(&self) -> &[Tensor] {
        &self.operands[self.placeholders.len()..]
    }

    /// Keeps the products that depend on the first `carries` placeholders, if together they are no
    /// larger than all the placeholders.
    pub fn keep_products(&mut self, outputs: &[Tensor], carries: usize) -> Outcome<()> {
        let outputs = outputs.iter().map(|x| x.id()).collect::<Outcome<Vec<_>>>()?;
        let inputs = Vec::from_iter(self.placeholders.iter().map(|x| x.node as NodeId));
        self.kept = with(|recorder| {
            let nodes = &recorder.graph.nodes;
            let found = products(nodes, self.template.start, &inputs[..carries], &outputs);
            let bytes = |ids: &[NodeId]| {
                ids.iter().map(|&id| nodes[id].bytes().at_bounds()).fold(0, i64::saturating_add)
            };
            let fits = bytes(&found) <= bytes(&inputs);
            found.into_iter().filter(|_| fits).map(|id| recorder.tensor(id)).collect()
        });
        Ok(())
    }

    /// The nodes that belong inside. What they use from outside joins the operands.
    pub fn close(&mut self, outputs: Vec<Tensor>) -> Outcome<Graph> {
        let roots =
            outputs.iter().chain(&self.kept).map(|x| x.id()).collect::<Outcome<Vec<_>>>()?;
        self.outputs = outputs;
        let number_of = |id| self.placeholders.iter().position(|x| x.node as NodeId == id);
        Ok(with(|recorder| {
            let (outer, start) = (&recorder.graph.nodes, self.template.start);
            self.template.end = outer.len();
            let mut varies = vec![false; self.template.len()];
            self.placeholders.iter().for_each(|x| varies[x.node as NodeId - start] = true);
            for id in self.template.clone() {
                // A gradient rule may use what varies even though its value does not.
                varies[id - start] |= matches!(outer[id].op, Op::Rule(_))
                    || outer[id]
                        .inputs
                        .iter()
                        .any(|&input| input >= start && varies[input - start]);
            }
            let is_inside =
                |id: NodeId| id >= start && (varies[id - start] || outer[id].op.costs_nothing());
            let checks = recorder.graph.checks.extract_if(.., |&mut id| is_inside(id)).collect();
            let wanted = Graph { outputs: roots, checks, ..Graph::default() };
            let is_given = |id: NodeId| {
                !is_inside(id) || (outer[id].op == Op::Detach && number_of(id).is_some())
            };
            let number = |id: NodeId| {
                number_of(id).unwrap_or_else(|| {
                    self.operands.push(recorder.tensor(id));
                    self.operands.len() - 1
                })
            };
            recorder.graph.part(&wanted, is_given, number).pruned()
        }))
    }

    /// The operands as gradients reach them. One that only gives a rule its value is detached, since
    /// that rule's gradient goes around it.
    pub fn smooth_operands(&self) -> Vec<Tensor> {
        let mut pending = Vec::from_iter(self.outputs.iter().map(|x| x.node as NodeId));
        let captured = FxHashSet::from_iter(self.captured().iter().map(|x| x.node as NodeId));
        let mut reached = FxHashSet::default();
        while let Some(id) = pending.pop() {
            if reached.insert(id) && !captured.contains(&id) {
                with(|recorder| pending.extend(sources(&recorder.graph.nodes[id])));
            }
        }
        let smooth =
            |x: &Tensor| if reached.contains(&(x.node as NodeId)) { *x } else { x.detach() };
        let given = self.operands[..self.placeholders.len()].iter().copied();
        given.chain(self.captured().iter().map(smooth)).collect()
    }

    /// Whether something that it captures can differ from one run of it to the next.
    pub fn captures_a_variable(&self) -> bool {
        with(|recorder| {
            let mut pending = Vec::from_iter(self.captured().iter().map(|x| x.node as NodeId));
            let mut seen = FxHashSet::default();
            while let Some(id) = pending.pop() {
                let node = &recorder.graph.nodes[id];
                match node.op {
                    _ if !seen.insert(id) => {}
                    Op::Input(_) | Op::Read(_) => return true,
                    Op::Rule(_) => pending.push(node.inputs[0]),
                    _ => pending.extend(&node.inputs),
                }
            }
            recorder.placeholders.iter().any(|x| seen.contains(&(x.node as NodeId)))
        })
    }

    /// Runs the body again on `inputs`, which end with what it kept, and gives each operand's
    /// gradient from the outputs'.
    pub fn pull_back(
        &self,
        mut inputs: Vec<Tensor>,
        gradients: impl IntoIterator<Item = Option<Tensor>>,
    ) -> Outcome<Vec<Tensor>> {
        let kept = inputs.split_off(self.placeholders.len());
        let aliases = self.captured().iter().map(|x| x.alias());
        let fresh: Vec<Tensor> = inputs.into_iter().chain(aliases).collect();
        let pairs = self.placeholders.iter().chain(self.captured()).copied().zip(fresh.clone());
        let substitution = Substitution::new(self.template.clone(), pairs);
        for (&old, value) in self.kept.iter().zip(kept) {
            // The gradient goes the way that the value was computed, which is then dead code.
            let computed = substitution.apply(&[old])?;
            substitution.replace(old, value.with_rule(&computed, |gradient| vec![gradient])?);
        }
        let outputs = substitution.apply(&self.outputs)?;
        let seeds = outputs.into_iter().zip(gradients);
        let seeds = seeds.filter_map(|(y, g)| Some((y, g.filter(|_| y.dtype().is_float())?)));
        Ok(or_zeros(pull(&seeds.collect::<Vec<_>>(), &fresh)?, &fresh))
    }
}

/// The products from `start` on that lie between `carries` and `outputs`. Each is followed through
/// what is only added to it, so that its addends need not be kept too.
fn products(nodes: &[Node], start: NodeId, carries: &[NodeId], outputs: &[NodeId]) -> Vec<NodeId> {
    let read = |id: NodeId| {
        let node = &nodes[id];
        node.inputs.iter().copied().take(if node.is_mark() { 1 } else { usize::MAX })
    };
    let mut users = FxHashMap::from_iter(outputs.iter().map(|&id| (id, vec![None])));
    for id in (start..nodes.len()).rev() {
        if users.contains_key(&id) {
            read(id).for_each(|input| users.entry(input).or_default().push(Some(id)));
        }
    }
    let (mut carried, mut found) = (FxHashSet::from_iter(carries.iter().copied()), BTreeSet::new());
    for id in (start..nodes.len()).filter(|id| users.contains_key(id)) {
        if !read(id).any(|input| carried.contains(&input)) {
            continue;
        }
        carried.insert(id);
        let onward = |id: &NodeId| match users[id][..] {
            [Some(user)] => {
                matches!(nodes[user].op, Op::Reshape | Op::Cast | Op::Binary(BinaryOp::Add))
                    .then_some(user)
            }
            _ => None,
        };
        if let Op::Matmul { .. } = nodes[id].op {
            found.extend(std::iter::successors(Some(id), onward).last());
        }
    }
    Vec::from_iter(found)
}

/// Keeps a loop or a call whose body has checks, even if none of its results is used.
pub(super) fn keep_for_checks(node: Tensor) {
    with(|recorder| {
        let id = node.node as NodeId;
        let has_checks =
            recorder.graph.nodes[id].op.body().is_some_and(|body| !body.checks.is_empty());
        recorder.graph.checks.extend(has_checks.then_some(id));
    });
}
