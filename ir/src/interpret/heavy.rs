//! Operations that combine many elements into each of their own. Sums are taken in f64.

use super::value::{Elements, Value, apply, coordinates, position};
use crate::graph::{Grouping, Op, PrefixScan, Window};
use crate::window::{Domain, WindowReduction};
use crate::{DType, Expr, Literal, ReduceOp};

pub(super) fn reduce(op: ReduceOp, source: &Value, shape: &[usize], dtype: DType) -> Elements {
    let mut lines = vec![Vec::new(); shape.iter().product()];
    for (flat, &element) in source.elements.iter().enumerate() {
        let mut at = coordinates(flat, &source.shape);
        at.iter_mut().zip(shape).for_each(|(at, size)| *at %= size);
        lines[position(&at, shape)].push(element);
    }
    let total = |line: Elements| match op {
        ReduceOp::Sum if dtype.is_float() => {
            Literal::of(line.iter().fold(0.0, |sum, x| sum + f64::from(x.as_f32())), dtype)
        }
        _ => line.into_iter().fold(op.identity(dtype), |a, b| op.combiner().apply(a, b, dtype)),
    };
    lines.into_iter().map(total).collect()
}

/// Each of the `splits` partial sums has every so many terms.
pub(super) fn product(left: &Value, right: &Value, splits: usize) -> Elements {
    let ([batch, rows, depth], cols) = ([0, 1, 2].map(|axis| left.shape[axis]), right.shape[2]);
    let [left, right] =
        [left, right].map(|own| Vec::from_iter(own.elements.iter().map(|x| f64::from(x.as_f32()))));
    let mut sums = vec![0.0; splits * batch * rows * cols];
    for (number, line) in sums.chunks_mut(cols.max(1)).enumerate() {
        let (split, row) = (number / (batch * rows), number % (batch * rows));
        for k in (split..depth).step_by(splits) {
            let (factor, terms) =
                (left[row * depth + k], &right[(row / rows * depth + k) * cols..]);
            line.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
        }
    }
    sums.into_iter().map(|sum| Literal::of(sum, DType::F32)).collect()
}

pub(super) fn scatter(op: ReduceOp, source: &Value, index: &Value, shape: &[usize]) -> Elements {
    let (slots, cols) = (shape[1], shape[2]);
    let mut totals = vec![f64::from(op.identity(DType::F32).as_f32()); shape.iter().product()];
    for (row, slot) in index.elements.iter().map(|slot| slot.as_i64()).enumerate() {
        if (0..slots as i64).contains(&slot) {
            let target = row / index.shape[1] * slots + slot as usize;
            for (col, total) in totals[target * cols..][..cols].iter_mut().enumerate() {
                let value = f64::from(source.elements[row * cols + col].as_f32());
                if op == ReduceOp::Sum {
                    *total += value;
                } else if value > *total || value.is_nan() {
                    *total = value;
                }
            }
        }
    }
    totals.into_iter().map(|total| Literal::of(total, DType::F32)).collect()
}

pub(super) fn prefix_scan(scan: &PrefixScan, operands: &[&Value]) -> Vec<Elements> {
    let (first, sequences) = operands.split_at(scan.carries);
    let shape = &sequences[0].shape;
    let (length, inner) = (shape[scan.axis], shape[scan.axis + 1..].iter().product::<usize>());
    let mut last = Vec::from_iter(first.iter().map(|carry| carry.elements.clone()));
    let mut results = vec![sequences[0].elements.clone(); scan.step.0.outputs.len() - scan.carries];
    for line in 0..shape[..scan.axis].iter().product::<usize>() * inner {
        for step in 0..length {
            let at = (line / inner * length + if scan.reverse { length - 1 - step } else { step })
                * inner
                + line % inner;
            let elements = sequences.iter().map(|sequence| sequence.elements[at]);
            let arguments = Vec::from_iter(last.iter().map(|carry| carry[line]).chain(elements));
            let mut made = apply(&scan.step, &arguments).into_iter();
            last.iter_mut().zip(&mut made).for_each(|(carry, next)| carry[line] = next);
            results.iter_mut().zip(made).for_each(|(result, value)| result[at] = value);
        }
    }
    [last, results].concat()
}

/// `shape` is the result's. All of a sum goes to the first split.
pub(super) fn window(
    window: &Window,
    operands: &[&Value],
    shape: &[usize],
    size: &dyn Fn(Expr) -> i64,
) -> Vec<Elements> {
    let (axes, channels) = (&window.axes, shape[shape.len() - 1]);
    let windows = axes.iter().map(|axis| size(axis.windows).max(0) as usize);
    let windows =
        Vec::from_iter([size(window.batch) as usize].into_iter().chain(windows).chain([channels]));
    let taps = Vec::from_iter(axes.iter().map(|axis| axis.taps as usize));
    let (term, count) = (&window.term.0, shape.iter().product());
    let dtype = term.nodes[term.outputs[0]].dtype;
    let (mut sums, mut largest) =
        (vec![0.0; count], vec![(ReduceOp::Max.identity(dtype), -1); count]);
    for (flat, number) in (0..windows.iter().product())
        .flat_map(|flat| (0..taps.iter().product()).map(move |tap| (flat, tap)))
    {
        let (own, tap) = (coordinates(flat, &windows), coordinates(number, &taps));
        let place = |domain: Domain| {
            let mut at = own.clone();
            for (number, axis) in axes.iter().enumerate() {
                let input = own[number + 1] as i64 * axis.stride
                    + tap[number] as i64 * axis.dilation
                    - axis.padding;
                match domain {
                    Domain::Windows => {}
                    Domain::Taps => (at[0], at[number + 1]) = (0, tap[number]),
                    Domain::Inputs => {
                        at[number + 1] =
                            (0..size(axis.inputs)).contains(&input).then_some(input)? as usize
                    }
                }
            }
            Some(at)
        };
        let Some(at) = place(window.result).map(|at| position(&at, shape)) else { continue };
        let element = |(number, (operand, &domain)): (usize, (&&Value, &Domain))| {
            let dtype = term
                .nodes
                .iter()
                .find(|node| node.op == Op::Input(number))
                .map_or(dtype, |node| node.dtype);
            place(domain).map_or(Literal::of(0.0, dtype), |at| operand.at(&at))
        };
        let elements = operands.iter().zip(&window.operands).enumerate().map(element);
        let value =
            apply(&window.term, &Vec::from_iter(elements.chain([Literal::Int(number as i64)])))[0];
        sums[at] += f64::from(value.as_f32());
        let (best, chosen) = largest[at];
        let is_larger = match (value, best) {
            (Literal::Float(value), Literal::Float(best)) => {
                value > best || (value.is_nan() && !best.is_nan())
            }
            _ => value.as_i64() > best.as_i64(),
        };
        if place(Domain::Inputs).is_some() && (chosen < 0 || is_larger) {
            largest[at] = (value, number as i64);
        }
    }
    match window.reduction {
        WindowReduction::Sum => vec![sums.into_iter().map(|sum| Literal::of(sum, dtype)).collect()],
        WindowReduction::ArgMax => <[Elements; 2]>::from(
            largest
                .into_iter()
                .map(|(value, tap)| (value, Literal::Int(tap)))
                .unzip::<_, _, Elements, Elements>(),
        )
        .into(),
    }
}

/// One element of an [`Op::GroupedMatmul`](crate::graph::Op).
pub(super) fn grouped_product(grouping: Grouping, operands: &[&Value], at: &[usize]) -> Literal {
    let (a, b, owners, depth) =
        (operands[0], operands[1], &operands[2].elements, operands[0].shape[2]);
    let owner = |block: usize| owners[block].as_i64().max(0) as usize;
    let matrices = |k: usize| match grouping {
        Grouping::Rows => (owner(at[0]) < b.shape[0]).then(|| [at[0], owner(at[0])]),
        Grouping::Sums => (owner(k / (depth / owners.len())) == at[0]).then_some([0, 0]),
    };
    let term = |k: usize| {
        let [left, right] = matrices(k)?;
        Some(
            f64::from(a.at(&[left, at[1], k]).as_f32())
                * f64::from(b.at(&[right, k, at[2]]).as_f32()),
        )
    };
    Literal::of((0..depth).filter_map(term).fold(0.0, |sum, term| sum + term), DType::F32)
}
