//! The e-graph that rules work on.
//!
//! Each new node meets the simplifying rules at once, while its operands are already in their
//! simplest forms, and joins the class of whatever it simplifies to. An id stands for the node that it
//! was made for as well as for its class. Those nodes form a graph in topological order.

use std::rc::Rc;

use egg::{EGraph, Id, Language};
use rustc_hash::FxHashMap;

use crate::graph::{Graph, Node, NodeId, Op};
use crate::{DType, Expr, Literal, Site};

/// A simplifying rule gives a simpler equal of a node, if it knows one.
pub(super) type Rule = fn(&mut Rewriter, &Form) -> Option<Id>;

/// How many rules may be in progress at once. Only a long chain of views comes near it.
const MOST_NESTED: usize = 32;

/// A node without its operands.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Head {
    pub op: Op,
    pub dtype: DType,
    pub shape: Vec<Expr>,
}

/// A node as the rules see it.
#[derive(Clone)]
pub(super) struct Form {
    head: Rc<Head>,
    pub inputs: Rc<[Id]>,
}

impl std::ops::Deref for Form {
    type Target = Head;

    fn deref(&self) -> &Head {
        &self.head
    }
}

/// A node as the e-graph sees it: its head is a number.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Term {
    head: usize,
    inputs: Vec<Id>,
}

impl Language for Term {
    type Discriminant = usize;

    fn discriminant(&self) -> usize {
        self.head
    }

    fn matches(&self, other: &Term) -> bool {
        self.head == other.head && self.inputs.len() == other.inputs.len()
    }

    fn children(&self) -> &[Id] {
        &self.inputs
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.inputs
    }
}

#[derive(Default)]
pub(super) struct Rewriter {
    egraph: EGraph<Term, ()>,
    rules: Rc<[Rule]>,
    heads: FxHashMap<Rc<Head>, usize>,
    forms: Vec<Form>,
    /// For each id, the node that it was made for.
    pub graph: Graph,
    /// For each id, whether a rule has simplified its node.
    pub is_superseded: Vec<bool>,
    /// What new nodes are blamed on.
    pub site: Site,
    nesting: usize,
}

impl Rewriter {
    pub fn new(rules: Vec<Rule>) -> Rewriter {
        Rewriter { rules: rules.into(), ..Rewriter::default() }
    }

    /// Adds a graph's nodes, simplified if asked, and gives the class of each.
    pub fn add_graph(&mut self, graph: &Graph, simplifies: bool) -> Vec<Id> {
        self.nesting = if simplifies { 0 } else { MOST_NESTED };
        let mut classes: Vec<Id> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            self.site = node.site;
            let inputs: Vec<Id> = node.inputs.iter().map(|&input| classes[input]).collect();
            classes.push(self.add(node.op.clone(), &inputs, node.dtype, &node.shape));
        }
        self.nesting = 0;
        classes
    }

    /// The class of this node, simplified.
    pub fn add(&mut self, op: Op, inputs: &[Id], dtype: DType, shape: &[Expr]) -> Id {
        let head = Rc::new(Head { op, dtype, shape: shape.to_vec() });
        let count = self.heads.len();
        let number = *self.heads.entry(head.clone()).or_insert(count);
        let id = self.egraph.add(Term { head: number, inputs: inputs.to_vec() });
        if usize::from(id) < self.forms.len() {
            return id;
        }
        let (op, places) = (head.op.clone(), inputs.iter().map(|&input| input.into()).collect());
        self.graph.push(Node { op, inputs: places, dtype, shape: shape.to_vec(), site: self.site });
        let form = Form { head, inputs: inputs.into() };
        self.forms.push(form.clone());
        self.is_superseded.push(false);
        if inputs.is_empty() || self.nesting == MOST_NESTED {
            return id;
        }
        self.nesting += 1;
        let simpler = self.rules.clone().iter().find_map(|rule| rule(self, &form));
        self.nesting -= 1;
        let Some(simpler) = simpler else { return id };
        // The new node has no users yet, so the simpler class keeps its id and nothing needs repair.
        self.egraph.union(simpler, id);
        self.is_superseded[usize::from(id)] = true;
        simpler
    }

    /// Makes two classes one, and says whether they were apart.
    pub fn equate(&mut self, first: Id, second: Id) -> bool {
        self.egraph.union(first, second)
    }

    /// Joins the classes that have become equal because their operands have.
    pub fn restore_congruence(&mut self) {
        self.egraph.rebuild();
    }

    /// For each id, the first of those in its class.
    pub fn leaders(&self) -> Vec<NodeId> {
        let mut first: FxHashMap<Id, NodeId> = FxHashMap::default();
        let standing = self.graph.ids().filter(|&id| !self.is_superseded[id]);
        standing.for_each(|id| _ = first.entry(self.egraph.find(id.into())).or_insert(id));
        self.graph.ids().map(|id| first[&self.egraph.find(id.into())]).collect()
    }

    pub fn form(&self, id: Id) -> Form {
        self.forms[usize::from(id)].clone()
    }

    /// A node with the type and shape of `like`.
    pub fn like(&mut self, like: &Form, op: Op, inputs: &[Id]) -> Id {
        self.add(op, inputs, like.dtype, &like.shape)
    }

    pub fn view(&mut self, op: Op, input: Id, shape: &[Expr]) -> Id {
        self.add(op, &[input], self.form(input).dtype, shape)
    }

    pub fn permuted(&mut self, input: Id, order: &[usize]) -> Id {
        let form = self.form(input);
        self.view(
            Op::Permute(order.to_vec()),
            input,
            &Vec::from_iter(order.iter().map(|&axis| form.shape[axis])),
        )
    }

    /// The f32 product of two batches of matrices.
    pub fn product(&mut self, op: &Op, left: Id, right: Id) -> Id {
        let (a, b) = (self.form(left), self.form(right));
        self.add(op.clone(), &[left, right], DType::F32, &[a.shape[0], a.shape[1], b.shape[2]])
    }

    pub fn constant(&self, id: Id) -> Option<Literal> {
        if let Op::Const(value) = self.forms[usize::from(id)].op { Some(value) } else { None }
    }

    /// The operand of a class whose node is `op`.
    pub fn operand_of(&self, id: Id, op: &Op) -> Option<Id> {
        let form = &self.forms[usize::from(id)];
        (form.op == *op).then(|| form.inputs[0])
    }
}
