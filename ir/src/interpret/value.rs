//! The interpreter's tensors.

use crate::Literal;
use crate::graph::{Op, Region};

/// A tensor's elements in row-major order.
pub type Elements = Vec<Literal>;

pub(crate) struct Value {
    pub shape: Vec<usize>,
    pub elements: Elements,
    /// For an operation that has those in place of elements.
    pub results: Vec<Elements>,
}

impl Value {
    pub fn at(&self, coordinates: &[usize]) -> Literal {
        self.elements[position(coordinates, &self.shape)]
    }

    /// The elements of a view in which each axis steps along one of this value's, or stands still.
    pub fn rearranged(&self, shape: &[usize], along: impl Fn(usize) -> Option<usize>) -> Elements {
        let mut places = vec![0];
        for (axis, &size) in shape.iter().enumerate() {
            let stride: usize = along(axis).map_or(0, |own| self.shape[own + 1..].iter().product());
            places = places
                .iter()
                .flat_map(|at| (0..size).map(move |step| at + step * stride))
                .collect();
        }
        places.into_iter().map(|at| self.elements[at]).collect()
    }
}

pub(super) fn position(coordinates: &[usize], shape: &[usize]) -> usize {
    coordinates.iter().zip(shape).fold(0, |flat, (at, size)| flat * size + at)
}

pub(super) fn coordinates(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut at = vec![0; shape.len()];
    for (at, size) in at.iter_mut().zip(shape).rev() {
        (*at, flat) = (flat % size, flat / size);
    }
    at
}

/// A region's results.
pub fn apply(Region(graph): &Region, arguments: &[Literal]) -> Vec<Literal> {
    let mut made: Vec<Literal> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let input = |number: usize| made[node.inputs[number]];
        made.push(match node.op {
            Op::Input(number) => arguments[number],
            Op::Const(literal) => literal,
            Op::Unary(op) => op.apply(input(0), node.dtype),
            Op::Binary(op) => op.apply(input(0), input(1), node.dtype),
            Op::Select => input(if input(0).as_i64() != 0 { 1 } else { 2 }),
            _ => input(0).cast(node.dtype),
        });
    }
    graph.outputs.iter().map(|&output| made[output]).collect()
}
