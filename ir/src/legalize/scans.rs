//! Splits prefix scans that have too few lines to fill the device.

use super::reductions::in_pieces;
use crate::analysis::Lines;
use crate::graph::{Graph, Join, Op, PrefixScan, Region};
use crate::record::{Outcome, emit};
use crate::target::{Problem, Target};
use crate::{DType, Expr, Literal, Tensor};

/// Each result has the right elements, in any shape.
pub(super) fn legalize(
    scan: &PrefixScan,
    operands: &[Tensor],
    target: &dyn Target,
) -> Outcome<Vec<Tensor>> {
    let (first, sequences) = operands.split_at(scan.carries);
    let lines = Lines::of(&sequences[0].sizes()?, scan.axis, scan.axis + 1);
    let shaped = |tensors: &[Tensor], length: Expr| {
        Vec::from_iter(tensors.iter().map(|x| x.reshaped(&Lines { length, ..lines }.shape())))
    };
    let (first, sequences) = (shaped(first, Expr::ONE), shaped(sequences, lines.length));
    let (scan, step) = (PrefixScan { axis: 1, ..scan.clone() }, &scan.step.0);
    let parts = target.parts(&Problem::PrefixScan(lines.at_bounds()));
    match (lines.length, &scan.join) {
        (Expr::ZERO, _) => {
            let empty = |&id: &usize| Tensor::splat(0.0, step.nodes[id].dtype, &lines.shape());
            Ok(first.into_iter().chain(step.outputs[scan.carries..].iter().map(empty)).collect())
        }
        (Expr::ONE, _) => scan.step.apply(&[first, sequences].concat()),
        (length, Some(join)) if parts > 1 && length.div_ceil(parts).at_bounds() > 1 => {
            in_parts(&scan, join, &first, &sequences, lines, parts.into())
        }
        _ => scan.emit(&first, &sequences),
    }
}

/// Finds the totals of each piece of a line, scans those, and runs each piece from its own carries.
fn in_parts(
    scan: &PrefixScan,
    join: &Join,
    first: &[Tensor],
    sequences: &[Tensor],
    Lines { outer, length, inner }: Lines,
    parts: Expr,
) -> Outcome<Vec<Tensor>> {
    let (count, piece) = (scan.carries, length.div_ceil(parts));
    let (mut scan, mut sequences) = (scan.clone(), sequences.to_vec());
    if piece * parts != length {
        scan.step = skipping(&scan, &[first, &sequences].concat())?;
        sequences.push(Tensor::splat(1.0, DType::Bool, &[outer, length, inner]));
    }
    let cut = |&x: &Tensor| in_pieces(x, parts, piece, Literal::of(0.0, x.dtype()));
    let pieces = sequences.iter().map(cut).collect::<Outcome<Vec<_>>>()?;
    let (of_pieces, of_lines) = ([outer * parts, Expr::ONE, inner], [outer, parts, inner]);
    let reshaped = |tensors: &[Tensor], shape: &[Expr]| {
        Vec::from_iter(tensors.iter().map(|x| x.reshaped(shape)))
    };

    let constant = |&value: &Literal| emit(Op::Const(value), &[], first[0].dtype(), &of_pieces);
    let identity = Vec::from_iter(join.identity.iter().map(constant));
    let outputs = scan.step.0.outputs[..count].to_vec();
    let step = Region(Graph { outputs, ..scan.step.0.clone() }.pruned());
    let totals = PrefixScan { step, ..scan.clone() }.emit(&identity, &pieces)?;

    let step = Region::record(&vec![first[0].dtype(); 2 * count], |both| {
        Ok([&join.combine.apply(both)?, &both[..count]].concat())
    })?;
    let mut last =
        PrefixScan { step, ..scan.clone() }.emit(first, &reshaped(&totals, &of_lines))?;
    let starts = reshaped(&last.split_off(count), &of_pieces);

    let results = reshaped(&scan.emit(&starts, &pieces)?[count..], &[outer, parts * piece, inner]);
    Ok(last.into_iter().chain(results.iter().map(|x| x.sliced(1, Expr::ZERO, length))).collect())
}

/// The step with one more argument. Where that is false it leaves the carries as they are.
fn skipping(scan: &PrefixScan, operands: &[Tensor]) -> Outcome<Region> {
    let dtypes = operands.iter().map(|x| x.dtype()).chain([DType::Bool]);
    Region::record(&Vec::from_iter(dtypes), |arguments| {
        let (mut results, is_real) = (scan.step.apply(arguments)?, arguments[operands.len()]);
        for (number, &carry) in arguments[..scan.carries].iter().enumerate() {
            let (next, kept) = (results[number], is_real.where_cond(results[number], carry));
            // A result that is a running total stays one.
            let own = results.iter_mut().enumerate();
            let own =
                own.filter(|(at, x)| *at == number || (*at >= scan.carries && x.node == next.node));
            own.for_each(|(_, result)| *result = kept);
        }
        Ok(results)
    })
}
