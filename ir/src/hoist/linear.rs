//! Makes a scan parallel if its step is linear in its carries.
//!
//! A stretch of such steps takes `h` to `gain * h + total`, where `total` is what it makes of zero. So
//! the gain is carried too, and stretches can be run apart and joined. With two carries, as for a
//! complex number, the gain is a matrix.

use crate::graph::{Graph, Join, Op, PrefixScan, Region};
use crate::record::Outcome;
use crate::{BinaryOp, DType, Literal, Tensor, UnaryOp};

/// The gains grow with the square of this.
const MOST_CARRIES: usize = 2;

/// `dtypes` are those of the step's arguments. The new carries follow the old ones.
pub(super) fn joinable(scan: &PrefixScan, dtypes: &[DType]) -> Outcome<Option<PrefixScan>> {
    let count = scan.carries;
    let Some(shape) = Linear::of(scan).filter(|own| count == 1 || !own.resets) else {
        return Ok(None);
    };
    let diagonal = (0..count * count).map(|at| f32::from(at / count == at % count));
    let identity = vec![0.0; count].into_iter().chain(diagonal).chain(shape.resets.then_some(1.0));
    let identity = Vec::from_iter(identity.map(Literal::Float));
    let (carries, gains) = (identity.len(), count..count + count * count);

    let all_dtypes = [&vec![DType::F32; carries], &dtypes[count..]].concat();
    let step = Region::record(&all_dtypes, |arguments| {
        let own = [&arguments[..count], &arguments[carries..]].concat();
        let (mut results, (slopes, reaches)) = (scan.step.apply(&own)?, shape.slopes(scan, &own)?);
        let mut added = product(&slopes, &arguments[gains.clone()], count);
        added.extend(shape.resets.then(|| reaches.where_cond(arguments[gains.end], 0.0)));
        results.splice(count..count, added);
        Ok(results)
    })?;
    let combine = Region::record(&vec![DType::F32; 2 * carries], |both| {
        let (earlier, later) = both.split_at(carries);
        let total = |row: usize| {
            let terms = earlier[..count].iter().zip(&later[count + row * count..]);
            // A gain may overflow where the loop's carry is still zero.
            let terms = terms.map(|(&h, &gain)| (gain * h).masked_fill(h.eq(0.0), 0.0));
            let total = terms.fold(later[row], |sum, term| sum + term);
            // What a reset drops must not come back as NaN.
            later
                .get(gains.end)
                .map_or(total, |reaches| reaches.eq(0.0).where_cond(later[row], total))
        };
        let gain = product(&later[gains.clone()], &earlier[gains.clone()], count);
        let reaches = shape.resets.then(|| earlier[gains.end] * later[gains.end]);
        Ok((0..count).map(total).chain(gain).chain(reaches).collect())
    })?;
    Ok(Some(PrefixScan { carries, step, join: Some(Join { identity, combine }), ..*scan }))
}

/// Of two square matrices, with zero for zero times infinity. A gain that is truly infinite or NaN
/// shows in its stretch's total.
fn product(left: &[Tensor], right: &[Tensor], side: usize) -> Vec<Tensor> {
    let element = |at: usize| {
        let factors = (0..side).map(|k| (left[at / side * side + k], right[k * side + at % side]));
        let terms = factors.map(|(a, b)| (a * b).masked_fill(a.eq(0.0) | b.eq(0.0), 0.0));
        terms.reduce(|sum, term| sum + term)
    };
    (0..side * side).filter_map(element).collect()
}

/// A step whose next carries are linear in the last ones.
struct Linear {
    /// For each of its nodes, whether that depends on a carry.
    is_carried: Vec<bool>,
    /// It may choose a value that depends on none.
    resets: bool,
}

impl Linear {
    fn of(scan: &PrefixScan) -> Option<Linear> {
        let mut own = Linear { is_carried: Vec::new(), resets: false };
        for node in &scan.step.0.nodes {
            let inputs = Vec::from_iter(node.inputs.iter().map(|&input| own.is_carried[input]));
            let is_carried = inputs.contains(&true)
                || matches!(node.op, Op::Input(number) if number < scan.carries);
            let is_linear = match (&node.op, &inputs[..]) {
                (Op::Input(_) | Op::Unary(UnaryOp::Neg), _)
                | (Op::Binary(BinaryOp::Add | BinaryOp::Sub), _)
                | (Op::Binary(BinaryOp::Mul), [false, _] | [_, false])
                | (Op::Binary(BinaryOp::Div), [_, false])
                | (Op::Select, [false, ..]) => node.dtype == DType::F32,
                _ => false,
            };
            (is_linear || !is_carried).then_some(())?;
            own.resets |= is_carried && node.op == Op::Select && inputs[1] != inputs[2];
            own.is_carried.push(is_carried);
        }
        (scan.carries <= MOST_CARRIES).then_some(own)
    }

    /// The derivative of each next carry by each last one, and whether the first depends on any.
    fn slopes(&self, scan: &PrefixScan, arguments: &[Tensor]) -> Outcome<(Vec<Tensor>, Tensor)> {
        let (graph, count) = (&scan.step.0, scan.carries);
        let every_node = Graph { outputs: graph.ids().collect(), ..graph.clone() };
        let values = Region(every_node).apply(arguments)?;
        let constant = |value: bool, dtype| Tensor::splat(f64::from(value), dtype, &[]);
        let (mut slopes, mut reaches) = (Vec::<Vec<Tensor>>::new(), Vec::<Tensor>::new());
        for (node, &is_carried) in graph.nodes.iter().zip(&self.is_carried) {
            let value = |side: usize| values[node.inputs[side]];
            let by = |carry: usize| {
                let slope = |side: usize| slopes[node.inputs[side]][carry];
                match node.op {
                    _ if !is_carried => constant(false, DType::F32),
                    Op::Input(number) => constant(number == carry, DType::F32),
                    Op::Binary(BinaryOp::Add) => slope(0) + slope(1),
                    Op::Binary(BinaryOp::Sub) => slope(0) - slope(1),
                    Op::Binary(BinaryOp::Div) => slope(0) / value(1),
                    Op::Binary(_) if self.is_carried[node.inputs[0]] => slope(0) * value(1),
                    Op::Binary(_) => value(0) * slope(1),
                    Op::Select => value(0).where_cond(slope(1), slope(2)),
                    _ => -slope(0),
                }
            };
            slopes.push((0..count).map(by).collect());
            let inputs = Vec::from_iter(node.inputs.iter().map(|&input| reaches[input]));
            reaches.push(match inputs[..] {
                [a, b] if is_carried => a | b,
                [a] if is_carried => a,
                [_, a, b] if is_carried => value(0).where_cond(a, b),
                _ => constant(is_carried, DType::Bool),
            });
        }
        let next = &graph.outputs[..count];
        Ok((next.iter().flat_map(|&id| slopes[id].clone()).collect(), reaches[next[0]]))
    }
}
