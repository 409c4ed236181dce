//! Gives prefix scans three axes, and cuts those that have too few lines to fill the device.

use crate::analysis::Lines;
use crate::graph::PrefixScan;
use crate::record::Outcome;
use crate::target::{Problem, Target};
use crate::{Expr, Tensor};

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
    let problem = Problem::PrefixScan(lines.at_bounds());
    let parts = if scan.join.is_some() { target.parts(&problem) } else { 1 };
    let (scan, step) = (PrefixScan { axis: 1, parts, ..scan.clone() }, &scan.step.0);
    match lines.length {
        Expr::ZERO => {
            let empty = |&id: &usize| Tensor::splat(0.0, step.nodes[id].dtype, &lines.shape());
            Ok(first.into_iter().chain(step.outputs[scan.carries..].iter().map(empty)).collect())
        }
        Expr::ONE => scan.step.apply(&[first, sequences].concat()),
        _ => scan.emit(&first, &sequences),
    }
}
