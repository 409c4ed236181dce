//! Einstein summation, as matrix products taken from left to right.

use super::broadcast_shapes;
use crate::record::{Outcome, attempt, mistake};
use crate::{Expr, Tensor};

/// The name of an axis.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of `...`, counted from its last.
    Unnamed(std::cmp::Reverse<usize>),
    Letter(char),
}

struct Labelled {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// Multiplies `operands` and sums over the axes that the result leaves out, as in
    /// `Tensor::einsum("bij,bjk->bik", [a, b])`. `...` stands for axes that broadcast.
    pub fn einsum(equation: &str, operands: impl IntoIterator<Item = Tensor>) -> Tensor {
        let (equation, tensors) = (equation.replace(' ', ""), Vec::from_iter(operands));
        attempt("einsum", || {
            let (inputs, output) = match equation.split_once("->") {
                Some((inputs, output)) => (inputs, Some(output)),
                None => (&*equation, None),
            };
            if inputs.split(',').count() != tensors.len() {
                let count = tensors.len();
                return Err(mistake(format!(
                    "`{equation}` is not an equation for {count} operands"
                )));
            }
            let operands = inputs.split(',').zip(&tensors).map(|(term, &x)| Labelled::new(term, x));
            let mut operands = operands.collect::<Outcome<Vec<_>>>()?;
            let wanted = result_labels(output, &operands)?;
            let mut product = operands.remove(0).without_repeats()?;
            while !operands.is_empty() {
                let next = operands.remove(0).without_repeats()?;
                let later = operands.iter().flat_map(|operand| &operand.labels);
                let needed = Vec::from_iter(wanted.iter().chain(later).copied());
                let is_swapped = product.goes_after(&next, &needed);
                let (left, right) = if is_swapped { (next, product) } else { (product, next) };
                product = left.times(right, &needed)?;
            }
            Ok(product.summed_to(&wanted).ordered(&wanted))
        })
    }
}

/// The labels that `term` spells, with `unnamed` axes for its `...`.
fn parse(term: &str, unnamed: usize) -> Outcome<Vec<Label>> {
    let (before, after, unnamed) = match term.split_once("...") {
        Some((before, after)) => (before, after, unnamed),
        None => (term, "", 0),
    };
    if !before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic()) {
        return Err(mistake(format!("`{term}` is not made of letters and at most one `...`")));
    }
    let middle = (0..unnamed).rev().map(|place| Label::Unnamed(std::cmp::Reverse(place)));
    Ok(before
        .chars()
        .map(Label::Letter)
        .chain(middle)
        .chain(after.chars().map(Label::Letter))
        .collect())
}

fn result_labels(term: Option<&str>, operands: &[Labelled]) -> Outcome<Vec<Label>> {
    let all: Vec<Label> = operands.iter().flat_map(|operand| operand.labels.clone()).collect();
    let count = |list: &[Label], label: &Label| list.iter().filter(|known| *known == label).count();
    let mut distinct = all.clone();
    distinct.sort();
    distinct.dedup();
    let is_unnamed = |label: &Label| matches!(label, Label::Unnamed(_));
    let Some(term) = term else {
        distinct.retain(|label| is_unnamed(label) || count(&all, label) == 1);
        return Ok(distinct);
    };
    let labels = parse(term, distinct.iter().copied().filter(is_unnamed).count())?;
    if labels.iter().any(|label| !all.contains(label) || count(&labels, label) > 1) {
        return Err(mistake(format!(
            "the result `{term}` repeats an axis, or has one of no operand"
        )));
    }
    Ok(labels)
}

impl Labelled {
    fn new(term: &str, tensor: Tensor) -> Outcome<Labelled> {
        let shape = tensor.sizes()?;
        let labels = parse(term, shape.len().saturating_sub(term.len().saturating_sub(3)))?;
        if labels.len() != shape.len() {
            return Err(mistake(format!("`{term}` does not name each axis of {shape:?}")));
        }
        Ok(Labelled { tensor, labels })
    }

    fn place(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    /// Takes the diagonal of axes that have one name.
    fn without_repeats(mut self) -> Outcome<Labelled> {
        for second in (0..self.labels.len()).rev() {
            let Some(first) = self.place(self.labels[second]).filter(|&first| first < second)
            else {
                continue;
            };
            let (dtype, shape) = self.tensor.layout()?;
            if shape[first] != shape[second] {
                return Err(mistake(format!(
                    "axes {first} and {second} of {shape:?} have one name"
                )));
            }
            let along = |axis: usize| Tensor::arange(shape[axis]).along(axis, shape.len());
            let diagonal = along(first)?.eq(along(second)?).where_cond(self.tensor, 0);
            self.tensor = diagonal.sum(second as i64).to_dtype(dtype);
            self.labels.remove(second);
        }
        Ok(self)
    }

    fn summed_to(self, kept: &[Label]) -> Labelled {
        let gone = (0..).zip(&self.labels).filter(|(_, label)| !kept.contains(label));
        let gone: Vec<i64> = gone.map(|(axis, _)| axis).collect();
        let tensor = if gone.is_empty() { self.tensor } else { self.tensor.sum(gone) };
        Labelled { tensor, labels: self.labels.into_iter().filter(|l| kept.contains(l)).collect() }
    }

    fn ordered(&self, labels: &[Label]) -> Tensor {
        self.tensor
            .permuted(&labels.iter().filter_map(|&label| self.place(label)).collect::<Vec<_>>())
    }

    fn sizes(&self, labels: &[Label]) -> Outcome<Vec<Expr>> {
        let shape = self.tensor.sizes()?;
        Ok(labels.iter().filter_map(|&label| Some(shape[self.place(label)?])).collect())
    }

    /// Whether a batch of products is better taken with this on the right: so that the result lies as it
    /// is `needed`, and so that attention is recognised.
    fn goes_after(&self, other: &Labelled, needed: &[Label]) -> bool {
        let is_in = |operand: &Labelled, label: &Label| operand.labels.contains(label);
        let is_batched = needed.iter().any(|label| is_in(self, label) && is_in(other, label));
        let has_last = needed.last().is_some_and(|last| is_in(self, last) && !is_in(other, last));
        let [own, others] = [self, other].map(|operand| operand.tensor.is_attention_weights());
        !own && (others || is_batched && has_last)
    }

    /// The product, summed over every axis that is not `needed`.
    fn times(self, other: Labelled, needed: &[Label]) -> Outcome<Labelled> {
        let left = self.summed_to(&[needed, &other.labels].concat());
        let right = other.summed_to(&[needed, &left.labels].concat());
        let (shared, mut rows): (Vec<Label>, Vec<Label>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        let (mut batch, inner): (Vec<Label>, Vec<Label>) =
            shared.iter().partition(|label| needed.contains(label));
        let mut columns: Vec<Label> =
            right.labels.iter().filter(|l| !shared.contains(l)).copied().collect();
        if !left.tensor.is_attention_weights() {
            for labels in [&mut batch, &mut rows, &mut columns] {
                labels.sort_by_key(|label| needed.iter().position(|own| own == label));
            }
        }

        let shapes = (left.tensor.sizes()?, right.tensor.sizes()?);
        let common = |labels: &[Label]| {
            broadcast_shapes(&left.sizes(labels)?, &right.sizes(labels)?).map_err(|_| {
                mistake(format!("axes with one name differ in {:?} and {:?}", shapes.0, shapes.1))
            })
        };
        let (batch_sizes, inner_sizes) = (common(&batch)?, common(&inner)?);
        let (row_sizes, column_sizes) = (left.sizes(&rows)?, right.sizes(&columns)?);
        let matrices = |operand: &Labelled, labels: [&[Label]; 3], sizes: [&[Expr]; 3]| {
            let whole = operand.ordered(&labels.concat()).broadcast(&sizes.concat());
            whole.reshaped(&sizes.map(Expr::product))
        };
        let a = matrices(&left, [&batch, &rows, &inner], [&batch_sizes, &row_sizes, &inner_sizes]);
        let b = matrices(
            &right,
            [&batch, &inner, &columns],
            [&batch_sizes, &inner_sizes, &column_sizes],
        );
        let product = if inner.is_empty() { a * b } else { a.matmul(b) };
        Ok(Labelled {
            tensor: product.reshaped(&[batch_sizes, row_sizes, column_sizes].concat()),
            labels: [batch, rows, columns].concat(),
        })
    }
}
