//! Simplifies graphs without changing a bit of what they compute.
//!
//! Nodes enter an e-graph in order. Each new one meets the [rules](RULES) at once, while its
//! operands are already in their simplest forms, and joins the class of whatever it simplifies to.
//! So the e-graph stays acyclic, one pass saturates it, and the node that founded a class is its
//! cheapest. Extraction keeps those, which shares every common subexpression.

mod casts;
mod layout;
mod scalars;
mod views;

use std::rc::Rc;

use egg::{EGraph, Id, Language};
use rustc_hash::FxHashMap;

use crate::graph::{Graph, Module, Node, Op, Scan};
use crate::{DType, Expr, Literal, Site};

/// A rule gives a simpler equal of a node, if it knows one.
type Rule = fn(&mut Rewriter, &Form) -> Option<Id>;

const RULES: [&[Rule]; 4] = [scalars::RULES, views::RULES, casts::RULES, layout::RULES];

/// How many rules may be in progress at once. Only a long chain of views comes near it.
const MOST_NESTED: usize = 32;

/// The module with each of its graphs simplified.
pub fn rewrite(module: &Module) -> Module {
    Module {
        schema: module.schema.clone(),
        inits: module.inits.iter().map(simplified).collect(),
        entries: module.entries.iter().map(simplified).collect(),
    }
}

fn simplified(graph: &Graph) -> Graph {
    let mut rewriter = Rewriter::default();
    let mut classes: Vec<Id> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        rewriter.site = node.site;
        let inputs: Vec<Id> = node.inputs.iter().map(|&input| classes[input]).collect();
        let op = match &node.op {
            Op::Scan(scan) => {
                Op::Scan(Scan { body: simplified(&scan.body), ..Scan::clone(scan) }.into())
            }
            op => op.clone(),
        };
        classes.push(rewriter.add(op, &inputs, node.dtype, &node.shape));
    }
    let node = |(form, site): (Form, Site)| Node {
        op: form.op.clone(),
        inputs: form.inputs.iter().map(|&input| input.into()).collect(),
        dtype: form.dtype,
        shape: form.shape.clone(),
        site,
    };
    let nodes = rewriter.founders.into_iter().map(node).collect();
    let mut extracted = graph.with_nodes(nodes, |id| classes[id].into());
    extracted.checks.sort_unstable();
    extracted.checks.dedup();
    extracted.pruned()
}

/// A node without its operands.
#[derive(PartialEq, Eq, Hash)]
struct Head {
    op: Op,
    dtype: DType,
    shape: Vec<Expr>,
}

/// A node as the rules see it.
#[derive(Clone)]
struct Form {
    head: Rc<Head>,
    inputs: Rc<[Id]>,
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
struct Rewriter {
    egraph: EGraph<Term, ()>,
    heads: FxHashMap<Rc<Head>, usize>,
    /// For each id, the node that it was made for.
    founders: Vec<(Form, Site)>,
    site: Site,
    nesting: usize,
}

impl Rewriter {
    /// The class of this node, simplified.
    fn add(&mut self, op: Op, inputs: &[Id], dtype: DType, shape: &[Expr]) -> Id {
        let head = Rc::new(Head { op, dtype, shape: shape.to_vec() });
        let count = self.heads.len();
        let number = *self.heads.entry(head.clone()).or_insert(count);
        let id = self.egraph.add(Term { head: number, inputs: inputs.to_vec() });
        if usize::from(id) < self.founders.len() {
            return id;
        }
        let form = Form { head, inputs: inputs.into() };
        self.founders.push((form.clone(), self.site));
        if inputs.is_empty() || self.nesting == MOST_NESTED {
            return id;
        }
        self.nesting += 1;
        let simpler = RULES.into_iter().flatten().find_map(|rule| rule(self, &form));
        self.nesting -= 1;
        let Some(simpler) = simpler else { return id };
        // The new node has no users yet, so the simpler class keeps its id and nothing needs repair.
        self.egraph.union(simpler, id);
        simpler
    }

    /// The simplest node of a class.
    fn form(&self, id: Id) -> Form {
        self.founders[usize::from(id)].0.clone()
    }

    /// A node with the type and shape of `like`.
    fn like(&mut self, like: &Form, op: Op, inputs: &[Id]) -> Id {
        self.add(op, inputs, like.dtype, &like.shape)
    }

    fn constant(&self, id: Id) -> Option<Literal> {
        if let Op::Const(value) = self.founders[usize::from(id)].0.op { Some(value) } else { None }
    }

    /// The operand of a class whose node is `op`.
    fn operand_of(&self, id: Id, op: &Op) -> Option<Id> {
        let form = &self.founders[usize::from(id)].0;
        (form.op == *op).then(|| form.inputs[0])
    }
}
