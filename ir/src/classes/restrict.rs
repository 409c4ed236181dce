//! A graph as it is within a size class.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::graph::{Call, Graph, Loop, Node, Op, OpaqueKernel, Window};
use crate::window::WindowAxis;
use crate::{Expr, Name, SharedBound, SizeClass};

/// Gives each run-time size the tighter bounds of a class.
pub(super) struct Restriction<'c> {
    class: &'c SizeClass,
    known: RefCell<FxHashMap<Expr, Expr>>,
}

impl Restriction<'_> {
    pub fn to(class: &SizeClass) -> Restriction<'_> {
        Restriction { class, known: RefCell::default() }
    }

    pub fn expr(&self, expr: Expr) -> Expr {
        if expr.as_const().is_some() {
            return expr;
        }
        let restricted = || expr.substitute_sizes(&|name, max| self.size(name, max));
        *self.known.borrow_mut().entry(expr).or_insert_with(restricted)
    }

    fn size(&self, name: Name, max: i64) -> Expr {
        let SizeClass { ones, products, rows } = self.class;
        if ones.contains(&name) {
            return Expr::ONE;
        }
        let is_bounded = products.iter().any(|names| names.contains(&name));
        let shared = products.iter().zip(0..u32::BITS);
        let shared = shared.filter(|(names, _)| names.len() > 1 && names.contains(&name));
        let products = shared.fold(0, |bits, (_, number)| bits | 1 << number);
        let shared = (products != 0).then_some(SharedBound { products, max: *rows });
        Expr::size_sharing(name, if is_bounded { max.min(*rows) } else { max }, shared)
    }

    fn all(&self, sizes: &[Expr]) -> Vec<Expr> {
        sizes.iter().map(|&size| self.expr(size)).collect()
    }

    pub fn graph(&self, graph: &Graph) -> Graph {
        let node = |node: &Node| Node {
            op: self.op(&node.op),
            inputs: node.inputs.clone(),
            shape: self.all(&node.shape),
            ..*node
        };
        graph.with_nodes(graph.nodes.iter().map(node).collect(), |id| id)
    }

    fn op(&self, op: &Op) -> Op {
        match op {
            &Op::Size(size) => Op::Size(self.expr(size)),
            &Op::Slice { axis, start } => Op::Slice { axis, start: self.expr(start) },
            &Op::Check { check, bound } => Op::Check { check, bound: self.expr(bound) },
            Op::Window(own) => {
                let axis = |axis: &WindowAxis| WindowAxis {
                    inputs: self.expr(axis.inputs),
                    windows: self.expr(axis.windows),
                    ..*axis
                };
                let (batch, axes) = (self.expr(own.batch), own.axes.iter().map(axis).collect());
                Op::Window(Window { batch, axes, ..Window::clone(own) }.into())
            }
            Op::Loop(own) => {
                let (body, length) = (self.graph(&own.body), self.expr(own.length));
                Op::Loop(Loop { body, length, ..**own }.into())
            }
            Op::Call(own) => {
                let kernel = own.kernel.as_ref().map(|kernel| OpaqueKernel {
                    sizes: self.all(&kernel.sizes),
                    ..kernel.clone()
                });
                Op::Call(Call { body: self.graph(&own.body), kernel }.into())
            }
            _ => op.clone(),
        }
    }
}
