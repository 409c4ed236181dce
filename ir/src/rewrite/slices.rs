//! A slice of a product is the product of slices of its operands.
//!
//! That skips the rows and columns that nothing reads. For a matvec it also puts results that a
//! rotation or a gate pairs up in one row of one kernel.

use egg::Id;

use super::egraph::Rewriter;
use crate::graph::{Graph, Node, NodeId, Op};
use crate::{DType, Expr};

const MOST_STEPS: usize = 12;

/// If the node is a slice of a product: that product, and each node from there to this one.
pub(super) fn chain(graph: &Graph, id: NodeId) -> Option<Vec<NodeId>> {
    let mut chain = Vec::from_iter(matches!(graph.nodes[id].op, Op::Slice { .. }).then_some(id));
    while chain.len() < MOST_STEPS {
        let node = &graph.nodes[*chain.last()?];
        match node.op {
            Op::Matmul { .. } if node.shape[0] == Expr::ONE => {
                return Some(chain.into_iter().rev().collect());
            }
            Op::Slice { .. } | Op::Reshape | Op::Permute(_) | Op::Cast | Op::Unary(_) => {}
            Op::Binary(_) if graph.nodes[node.inputs[1]].op.costs_nothing() => {}
            _ => return None,
        }
        chain.push(node.inputs[0]);
    }
    None
}

/// A product's two operands, each with the axes of a view of the product and then k. An axis that
/// runs along one has size one in the other.
struct Factors {
    sides: [Id; 2],
    /// The elementwise steps that follow the product, each with its second operand.
    steps: Vec<(Op, DType, Option<Id>)>,
}

/// The last node of the chain, from a product that computes nothing more.
pub(super) fn through_product(rewriter: &mut Rewriter, chain: &[NodeId]) -> Option<Id> {
    let nodes = Vec::from_iter(chain.iter().map(|&id| rewriter.graph.nodes[id].clone()));
    let (product, last) = (&nodes[0], &nodes[nodes.len() - 1]);
    rewriter.site = product.site;
    let [left, right] = [0, 1].map(|side| Id::from(product.inputs[side]));
    let (one, m, n, k) =
        (Expr::ONE, product.shape[1], product.shape[2], rewriter.form(left).shape[2]);
    let right = rewriter.permuted(right, &[0, 2, 1]);
    let sides = [(left, [one, m, one, k]), (right, [one, one, n, k])]
        .map(|(side, shape)| rewriter.view(Op::Reshape, side, &shape));
    let mut factors = Factors { sides, steps: Vec::new() };
    nodes[1..].iter().try_for_each(|node| factors.follow(rewriter, node, k))?;

    let [rows, cols] = factors.shapes(rewriter);
    let left = rewriter.view(Op::Reshape, factors.sides[0], &[one, Expr::product(&rows), k]);
    let right = rewriter.view(Op::Reshape, factors.sides[1], &[one, Expr::product(&cols), k]);
    let right = rewriter.permuted(right, &[0, 2, 1]);
    let narrower = rewriter.product(&product.op, left, right);
    let mut order = Vec::from_iter(0..rows.len());
    order.sort_by_key(|&axis| rows[axis] == one);
    let narrower = rewriter.view(
        Op::Reshape,
        narrower,
        &Vec::from_iter(order.iter().map(|&axis| last.shape[axis])),
    );
    let mut back = Vec::from_iter(0..order.len());
    back.sort_by_key(|&axis| order[axis]);
    let step = |rewriter: &mut Rewriter, value: Id, (op, dtype, other): (Op, DType, Option<Id>)| {
        rewriter.add(op, &Vec::from_iter([value].into_iter().chain(other)), dtype, &last.shape)
    };
    let first = rewriter.permuted(narrower, &back);
    Some(factors.steps.into_iter().fold(first, |value, own| step(rewriter, value, own)))
}

impl Factors {
    /// Without k.
    fn shapes(&self, rewriter: &Rewriter) -> [Vec<Expr>; 2] {
        self.sides.map(|side| {
            rewriter.form(side).shape.split_last().map_or(Vec::new(), |(_, rest)| rest.to_vec())
        })
    }

    fn follow(&mut self, rewriter: &mut Rewriter, node: &Node, k: Expr) -> Option<()> {
        if !node.op.is_view() {
            self.steps.push((
                node.op.clone(),
                node.dtype,
                node.inputs.get(1).map(|&other| other.into()),
            ));
            return Some(());
        }
        let [rows, cols] = self.shapes(rewriter);
        match &node.op {
            Op::Permute(order) => {
                self.sides = self
                    .sides
                    .map(|side| rewriter.permuted(side, &[&order[..], &[order.len()]].concat()));
            }
            &Op::Slice { axis, .. } => {
                let (side, mut shape) =
                    [rows, cols].into_iter().enumerate().find(|(_, own)| own[axis] != Expr::ONE)?;
                shape[axis] = node.shape[axis];
                self.sides[side] =
                    rewriter.view(node.op.clone(), self.sides[side], &[shape, vec![k]].concat());
            }
            _ => {
                // A reshape must keep the rows' axes, which come first, apart from the columns'.
                let end =
                    rows.iter().rposition(|&size| size != Expr::ONE).map_or(0, |last| last + 1);
                let count = Some(Expr::product(&rows))
                    .filter(|_| Expr::product(&cols[..end]) == Expr::ONE)?;
                let split = (0..=node.shape.len())
                    .find(|&split| Expr::product(&node.shape[..split]) == count)?;
                for (side, is_first) in self.sides.iter_mut().zip([true, false]) {
                    let own = |(axis, &size): (usize, &Expr)| {
                        if (axis < split) == is_first { size } else { Expr::ONE }
                    };
                    let shape = Vec::from_iter(node.shape.iter().enumerate().map(own).chain([k]));
                    *side = rewriter.view(Op::Reshape, *side, &shape);
                }
            }
        }
        for other in self.steps.iter_mut().filter_map(|step| step.2.as_mut()) {
            *other = rewriter.view(node.op.clone(), *other, &node.shape);
        }
        Some(())
    }
}
