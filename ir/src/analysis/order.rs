//! The order in which a tensor's elements lie, relative to its row-major one.

use crate::Expr;
use crate::graph::{Graph, NodeId, Op, inverse};

/// A row-major position is a number whose digits have these `sizes`. In memory the digits come in
/// another order. Channels-last is `[batch, channels, pixels]` in the order `[0, 2, 1]`.
///
/// It says nothing of axes, so a reshape leaves it as it is.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Order {
    pub sizes: Vec<Expr>,
    /// The digits, from the outermost in memory to the innermost.
    pub digits: Vec<usize>,
}

impl Order {
    pub fn row_major(count: Expr) -> Order {
        Order { sizes: vec![count], digits: vec![0] }.simplified()
    }

    pub fn is_row_major(&self) -> bool {
        self.digits.is_sorted()
    }

    /// The sizes of the digits as they lie.
    pub fn shape(&self) -> Vec<Expr> {
        self.digits.iter().map(|&digit| self.sizes[digit]).collect()
    }

    /// How far apart in row-major order the elements are that are neighbours in memory.
    pub fn inner_stride(&self) -> Expr {
        self.digits.last().map_or(Expr::ONE, |&digit| Expr::product(&self.sizes[digit + 1..]))
    }

    /// With as few digits as can be, so that equal orders compare equal.
    pub fn simplified(&self) -> Order {
        let own = self.keeping(&Vec::from_iter(
            (0..self.sizes.len()).filter(|&digit| self.sizes[digit] != Expr::ONE),
        ));
        let follows = |digit: usize| {
            own.digits.windows(2).any(|pair| pair[0] + 1 == digit && pair[1] == digit)
        };
        let (mut sizes, mut leaders) = (own.sizes.clone(), Vec::new());
        for digit in 0..sizes.len() {
            match leaders.last() {
                Some(&leader) if follows(digit) => sizes[leader] = sizes[leader] * sizes[digit],
                _ => leaders.push(digit),
            }
        }
        Order { sizes, ..own }.keeping(&leaders)
    }

    /// The order of the tensor that has just these digits, in this sequence.
    fn keeping(&self, kept: &[usize]) -> Order {
        let digits =
            self.digits.iter().filter_map(|digit| kept.iter().position(|own| own == digit));
        Order {
            sizes: kept.iter().map(|&digit| self.sizes[digit]).collect(),
            digits: digits.collect(),
        }
    }

    /// The same order with no digit that spans two axes of `shape`, and the axis of each digit.
    pub fn along(&self, shape: &[Expr]) -> Option<(Order, Vec<usize>)> {
        let (mut sizes, mut axes, mut origins) = (Vec::new(), Vec::new(), Vec::new());
        let mut long = shape.iter().copied().enumerate().filter(|&(_, size)| size != Expr::ONE);
        let mut current = long.next();
        for (digit, &(mut rest)) in self.sizes.iter().enumerate() {
            while rest != Expr::ONE {
                let (axis, left) =
                    current.filter(|&(_, left)| left.at_bounds() > 0 && rest.at_bounds() > 0)?;
                let size = if rest.exact_div(left).is_some() { left } else { rest };
                let left = left.exact_div(size)?;
                current = if left == Expr::ONE { long.next() } else { Some((axis, left)) };
                rest = rest.exact_div(size)?;
                sizes.push(size);
                axes.push(axis);
                origins.push(digit);
            }
        }
        let parts = |&digit: &usize| {
            Vec::from_iter((0..origins.len()).filter(|&part| origins[part] == digit))
        };
        current
            .is_none()
            .then(|| (Order { sizes, digits: self.digits.iter().flat_map(parts).collect() }, axes))
    }

    /// Of the tensor whose axes are these of one of `shape`.
    fn selecting(
        &self,
        shape: &[Expr],
        selected: impl IntoIterator<Item = usize>,
    ) -> Option<Order> {
        let (own, axes) = self.along(shape)?;
        let of_axis =
            |axis: usize| Vec::from_iter((0..axes.len()).filter(|&digit| axes[digit] == axis));
        Some(own.keeping(&Vec::from_iter(selected.into_iter().flat_map(of_axis))).simplified())
    }

    /// Of what is left of a tensor of `shape` without the axes that are one long in `small`.
    pub fn shrunk(&self, shape: &[Expr], small: &[Expr]) -> Option<Order> {
        self.selecting(shape, (0..shape.len()).filter(|&axis| small[axis] != Expr::ONE))
    }

    /// Of a tensor like one of `shape`, but `length` long along `axis`. With the digit that is that axis.
    pub fn resized(&self, shape: &[Expr], axis: usize, length: Expr) -> Option<(Order, usize)> {
        let (mut own, axes) = self.along(shape)?;
        let [digit] = Vec::from_iter((0..axes.len()).filter(|&digit| axes[digit] == axis))[..]
        else {
            return None;
        };
        own.sizes[digit] = length;
        Some((own, digit))
    }

    /// The nearest order in which the axis is one digit, if that keeps the same elements near each other.
    /// A strided convolution's gradient lies by phases, and is then cropped. Shuffled channels are split.
    fn with_whole_axis(&self, shape: &[Expr], axis: usize) -> Option<Order> {
        let (mut own, axes) = self.along(shape)?;
        let digits = Vec::from_iter((0..axes.len()).filter(|&digit| axes[digit] == axis));
        if let [first, rest @ ..] = &digits[..]
            && !rest.is_empty()
        {
            let innermost = own.digits.iter().rev().take_while(|own| digits.contains(own)).count();
            if ![0, digits.len()].contains(&innermost) {
                return None;
            }
            own.sizes[*first] = shape[axis];
            rest.iter().for_each(|&digit| own.sizes[digit] = Expr::ONE);
        }
        Some(own.simplified())
    }

    /// From the order of a view's input to that of the view, or with `backwards` the other way.
    pub fn through(
        &self,
        graph: &Graph,
        view: NodeId,
        input: NodeId,
        backwards: bool,
    ) -> Option<Order> {
        let [from, to] =
            if backwards { [view, input] } else { [input, view] }.map(|id| &graph.nodes[id].shape);
        match graph.nodes[view].op {
            Op::Reshape | Op::Flip { .. } => Some(self.clone()),
            Op::Permute(ref axes) if backwards => self.selecting(from, inverse(axes)),
            Op::Permute(ref axes) => self.selecting(from, axes.iter().copied()),
            Op::Slice { .. } | Op::Concat { .. } if self.is_row_major() => {
                Some(Order::row_major(Expr::product(to)))
            }
            Op::Slice { axis, .. } | Op::Concat { axis } => {
                let (own, _) = self.with_whole_axis(from, axis)?.resized(from, axis, to[axis])?;
                Some(own.simplified())
            }
            _ => None,
        }
    }
}
