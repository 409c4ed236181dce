//! Code that is recorded once, on placeholders, and then copied for real values.
//!
//! A model's closures run only while the model is being evaluated, so a gradient rule or the body
//! of a loop has to be kept as nodes.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Outcome, emit, recorded, tensor_at, with};
use crate::graph::{NodeId, Op};
use crate::{DType, Expr, Tensor};

/// A stand-in for a value. Where it is never replaced it is zeros.
pub(crate) fn placeholder(dtype: DType, shape: &[Expr]) -> Tensor {
    Tensor::splat(0.0, dtype, shape).detach()
}

/// One use of a template: what each of its nodes has become.
#[derive(Clone)]
pub(crate) struct Substitution {
    template: Range<NodeId>,
    moved: Rc<RefCell<FxHashMap<NodeId, Tensor>>>,
}

impl Substitution {
    /// For the nodes of `template`, with the first tensor of each pair replaced by the second.
    pub fn new(
        template: Range<NodeId>,
        pairs: impl IntoIterator<Item = (Tensor, Tensor)>,
    ) -> Substitution {
        let moved = pairs.into_iter().map(|(old, new)| (old.node as NodeId, new)).collect();
        Substitution { template, moved: Rc::new(RefCell::new(moved)) }
    }

    /// Has `new` stand for `old` in what is copied from now on.
    pub fn replace(&self, old: Tensor, new: Tensor) {
        self.moved.borrow_mut().insert(old.node as NodeId, new);
    }

    /// What `results` become. Nodes that depend on nothing replaced are shared.
    pub fn apply(&self, results: &[Tensor]) -> Outcome<Vec<Tensor>> {
        let roots = results.iter().map(|result| result.id()).collect::<Outcome<Vec<_>>>()?;
        for id in self.unvisited(roots.clone()) {
            if self.moved.borrow().contains_key(&id) {
                continue;
            }
            let node = recorded(id);
            let inputs: Vec<Tensor> = node.inputs.iter().map(|&input| self.get(input)).collect();
            let changed =
                inputs.iter().zip(&node.inputs).any(|(new, &old)| new.node as NodeId != old);
            let caller = with(|recorder| std::mem::replace(&mut recorder.site, node.site));
            let copy = match node.op {
                // A rule may use values of the template that its operands do not.
                Op::Rule(rule) if changed || self.template.contains(&id) => {
                    inputs[0].with_rule(&inputs[1..], self.clone().adapted(rule))?
                }
                op if changed => emit(op, &inputs, node.dtype, &node.shape),
                _ => self.get(id),
            };
            // Every result follows its operation, even one that has been replaced.
            for result in with(|recorder| recorder.graph.results(id)) {
                let own = recorded(result);
                let made = if changed {
                    emit(own.op, &[copy], own.dtype, &own.shape)
                } else {
                    self.get(result)
                };
                self.moved.borrow_mut().entry(result).or_insert(made);
            }
            super::set_site(caller);
            self.moved.borrow_mut().insert(id, copy);
        }
        Ok(roots.into_iter().map(|root| self.get(root)).collect())
    }

    fn get(&self, id: NodeId) -> Tensor {
        self.moved.borrow().get(&id).copied().unwrap_or_else(|| tensor_at(id))
    }

    /// The nodes behind `pending` that may need copying, inputs first.
    fn unvisited(&self, mut pending: Vec<NodeId>) -> Vec<NodeId> {
        let (moved, mut found) = (self.moved.borrow(), FxHashSet::default());
        while let Some(id) = pending.pop() {
            if id >= self.template.start && !moved.contains_key(&id) && found.insert(id) {
                with(|recorder| pending.extend(&recorder.graph.nodes[id].inputs));
            }
        }
        let mut found = Vec::from_iter(found);
        found.sort_unstable();
        found
    }

    /// A rule of the template, for this use of it.
    fn adapted(self, rule: usize) -> impl Fn(Tensor) -> Vec<Tensor> {
        move |gradient| {
            let stand_in = gradient.detach();
            self.moved.borrow_mut().insert(stand_in.node as NodeId, gradient);
            let flows = with(|recorder| recorder.rules[rule].clone())(stand_in);
            self.apply(&flows).unwrap_or_else(|_| vec![Tensor::POISON; flows.len()])
        }
    }
}
