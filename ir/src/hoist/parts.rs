//! A loop with its operands, while it is being changed.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, Loop, Node, NodeId, Op};
use crate::record::{Outcome, Problem, emit, recorded, set_site, with};
use crate::{Expr, Tensor};

pub(super) struct Parts {
    /// It has one input node for each operand, and these come first.
    pub body: Graph,
    /// How many readers each of its nodes has.
    pub uses: Vec<usize>,
    pub length: Expr,
    pub reverse: bool,
    pub carries: usize,
    pub sequences: usize,
    pub operands: Vec<Tensor>,
}

/// What a loop has become.
pub(super) struct Ran {
    /// The loop that is left, if one is.
    pub node: Option<Tensor>,
    /// The last carries, and then the stacked results.
    pub results: Vec<Tensor>,
}

/// What some of a body's nodes stand for in the graph that is being recorded.
pub(super) type Known = FxHashMap<NodeId, Tensor>;

/// The operands of a new loop, each with the node of an old body that it stands for, if any.
#[derive(Default)]
pub(super) struct Operands {
    pub carries: Vec<(Option<NodeId>, Tensor)>,
    pub sequences: Vec<(Option<NodeId>, Tensor)>,
    pub captured: Vec<(Option<NodeId>, Tensor)>,
}

impl Parts {
    pub fn of(own: &Loop, operands: &[Tensor]) -> Parts {
        let Loop { length, reverse, carries, sequences, .. } = *own;
        let mut body = Graph::default();
        for (number, operand) in operands.iter().enumerate() {
            let old = recorded(operand.node as NodeId);
            let is_sliced = (carries..carries + sequences).contains(&number);
            let shape = old.shape[usize::from(is_sliced)..].to_vec();
            body.push(Node { op: Op::Input(number), inputs: Vec::new(), shape, ..old });
        }
        let mut moved: Vec<NodeId> = Vec::new();
        for node in &own.body.nodes {
            moved.push(match node.op {
                Op::Input(number) => number,
                _ => body.push(node.renumbered(|input| moved[input])),
            });
        }
        let body = own.body.with_nodes(body.nodes, |id| moved[id]);
        let (uses, operands) = (body.uses(), operands.to_vec());
        Parts { body, uses, length, reverse, carries, sequences, operands }
    }

    /// The loop's own operands, for a new one that starts from them.
    pub fn own_operands(&self) -> Operands {
        let mut all = Vec::from_iter((0..).map(Some).zip(self.operands.iter().copied()));
        let captured = all.split_off(self.carries + self.sequences);
        let sequences = all.split_off(self.carries);
        Operands { carries: all, sequences, captured }
    }

    /// The first carries and what every turn sees whole, by their nodes.
    pub fn at_start(&self) -> Known {
        let Operands { carries, captured, .. } = self.own_operands();
        carries.into_iter().chain(captured).filter_map(|(id, x)| Some((id?, x))).collect()
    }

    /// For each node, whether it depends on one of the first `count` operands.
    pub fn depends_on(&self, count: usize) -> Vec<bool> {
        let mut depends: Vec<bool> = Vec::with_capacity(self.body.nodes.len());
        for (id, node) in self.body.nodes.iter().enumerate() {
            depends.push(id < count || node.inputs.iter().any(|&input| depends[input]));
        }
        depends
    }

    /// For each node, whether it may differ from turn to turn.
    pub fn varies(&self) -> Vec<bool> {
        self.depends_on(self.carries + self.sequences)
    }

    /// Records the `wanted` nodes of the body, from those that are `known`.
    pub fn replay(&self, known: &mut Known, wanted: &[NodeId]) -> Vec<Tensor> {
        let mut is_needed = vec![false; self.body.nodes.len()];
        wanted.iter().for_each(|&id| is_needed[id] = true);
        for (id, node) in self.body.nodes.iter().enumerate().rev() {
            if is_needed[id] && !known.contains_key(&id) {
                let others = node.inputs.iter().copied().chain(self.body.results(id));
                others.for_each(|other| is_needed[other] = true);
            }
        }
        for (id, node) in self.body.nodes.iter().enumerate() {
            if is_needed[id] && !known.contains_key(&id) {
                set_site(node.site);
                let inputs = Vec::from_iter(node.inputs.iter().map(|input| known[input]));
                known.insert(id, emit(node.op.clone(), &inputs, node.dtype, &node.shape));
            }
        }
        wanted.iter().map(|id| known[id]).collect()
    }

    /// Another loop over the same turns, with this one's checks. `outputs` records its body, from the
    /// old nodes that its inputs stand for and from all of its inputs.
    pub fn with(
        &self,
        operands: Operands,
        outputs: impl FnOnce(&mut Known, &[Tensor]) -> Vec<Tensor>,
    ) -> Outcome<Parts> {
        let (carries, sequences) = (operands.carries.len(), operands.sequences.len());
        let all = [operands.carries, operands.sequences, operands.captured].concat();
        let mut layouts = all.iter().map(|(_, x)| x.layout()).collect::<Outcome<Vec<_>>>()?;
        layouts[carries..][..sequences].iter_mut().for_each(|(_, shape)| _ = shape.remove(0));

        let outer = with(std::mem::take);
        let input = |(number, (dtype, shape)): (usize, &(_, Vec<Expr>))| {
            emit(Op::Input(number), &[], *dtype, shape)
        };
        let inputs = Vec::from_iter(layouts.iter().enumerate().map(input));
        let mut known = all.iter().zip(&inputs).filter_map(|(own, &x)| Some((own.0?, x))).collect();
        let outputs = outputs(&mut known, &inputs);
        let checks = self.replay(&mut known, &self.body.checks);
        let inner = with(|recorder| std::mem::replace(recorder, outer));
        if !inner.diagnostics.is_empty() || outputs.iter().any(|x| x.node == Tensor::POISON.node) {
            return Err(Problem::Poisoned);
        }
        let [outputs, checks] =
            [outputs, checks].map(|all| all.iter().map(|x| x.node as NodeId).collect());
        let body = Graph { outputs, checks, ..inner.graph };
        let operands = all.into_iter().map(|(_, x)| x).collect();
        Ok(Parts { uses: body.uses(), body, carries, sequences, operands, ..*self })
    }

    pub fn emit(self) -> Outcome<Ran> {
        let Parts { body, length, reverse, carries, sequences, operands, .. } = self;
        let own = Loop { body: body.pruned(), length, reverse, carries, sequences };
        let (node, results) = own.emit(&operands, |count, _| count)?;
        Ok(Ran { node: Some(node), results })
    }
}
