//! Sorts, searches, selections and tallies, a row at a time.

use std::cmp::Ordering;

use super::value::{Elements, Value};
use crate::Literal;
use crate::graph::Sparse;

/// The result has `count` columns.
pub(super) fn evaluate(op: Sparse, operands: &[&Value], count: usize) -> Elements {
    let of_row = |row: usize| {
        let rows = operands.iter().map(|x| &x.elements[row * x.shape[1]..][..x.shape[1]]);
        sparse_row(op, &Vec::from_iter(rows), count)
    };
    (0..operands[0].shape[0]).flat_map(of_row).collect()
}

/// A row of the result, which has `count` columns, from that row of each operand.
pub fn sparse_row(op: Sparse, operands: &[&[Literal]], count: usize) -> Elements {
    let first = operands[0];
    let integers = |all: Vec<usize>| all.into_iter().map(|n| Literal::Int(n as i64)).collect();
    let hits = first.iter().map(|index| index.as_i64() as usize).enumerate();
    let hits = hits.filter(|&(_, slot)| slot < count);
    let mut tallies = vec![0; count];
    match op {
        Sparse::Sort { descending, .. } => integers(order(first, descending)[..count].to_vec()),
        Sparse::Search { right } => {
            let place = |&key: &Literal| {
                let is_before = |own: Ordering| own.is_lt() || (right && own.is_eq());
                first.partition_point(|&own| is_before(compare(own, key)))
            };
            integers(operands[1].iter().map(place).collect())
        }
        Sparse::Threshold { by_mass } => vec![threshold(first, operands[1][0].as_f32(), by_mass)],
        Sparse::Count => {
            hits.for_each(|(_, slot)| tallies[slot] += 1);
            integers(tallies)
        }
        Sparse::Last => {
            hits.for_each(|(position, slot)| tallies[slot] = position + 1);
            integers(tallies)
        }
        Sparse::Overwrite => {
            let mut result = operands[2].to_vec();
            hits.for_each(|(position, slot)| result[slot] = operands[1][position]);
            result
        }
    }
}

fn compare(a: Literal, b: Literal) -> Ordering {
    match (a, b) {
        (Literal::Float(a), Literal::Float(b)) => {
            a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
        }
        _ => a.as_i64().cmp(&b.as_i64()),
    }
}

fn order(keys: &[Literal], descending: bool) -> Vec<usize> {
    let mut order = Vec::from_iter(0..keys.len());
    order.sort_by(
        |&a, &b| {
            if descending { compare(keys[b], keys[a]) } else { compare(keys[a], keys[b]) }
        },
    );
    order
}

fn threshold(keys: &[Literal], wanted: f32, by_mass: bool) -> Literal {
    let weight = |key: Literal| if by_mass { f64::from(key.as_f32().min(0.0)).exp() } else { 1.0 };
    let whole = if by_mass { keys.iter().map(|&key| weight(key)).sum() } else { 1.0 };
    let (mut sum, mut last) = (0.0, Literal::Float(f32::NAN));
    for position in order(keys, true) {
        (sum, last) = (sum + weight(keys[position]), keys[position]);
        if sum >= f64::from(wanted) * whole {
            break;
        }
    }
    last
}
