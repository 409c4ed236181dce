//! Attention and its gradient, one query at a time in f64.

use super::{Elements, Value};
use crate::{DType, Literal};

/// From three operands, the result and the log-sum-exp; from six, the three gradients. A limit
/// may follow.
pub(super) fn evaluate(
    operands: &[&Value],
    causal: bool,
    scale: Literal,
    dtype: DType,
) -> Vec<Elements> {
    let (operands, limit) = operands.split_at(operands.len() / 3 * 3);
    let limit = |at: usize| limit.first().map(|limit| limit.elements[at].as_i64());
    let floats = |value: &&Value| value.elements.iter().map(|x| f64::from(x.as_f32())).collect();
    let data: Vec<Vec<f64>> = operands.iter().map(floats).collect();
    let (q, k, v) = (&data[0], &data[1], &data[2]);
    let (own, other) = (&operands[0].shape, &operands[1].shape);
    let (queries, keys, width, group) = (own[2], other[2], own[3], own[1] / other[1]);
    let scale = f64::from(scale.as_f32());
    let dot = |a: &[f64], i: usize, b: &[f64], j: usize| -> f64 {
        (0..width).map(|d| a[i * width + d] * b[j * width + d]).sum()
    };
    let add = |sum: &mut [f64], i: usize, factor: f64, b: &[f64], j: usize| {
        (0..width).for_each(|d| sum[i * width + d] += factor * b[j * width + d]);
    };

    let (mut out, mut lse) = (vec![0.0; q.len()], Vec::new());
    let (mut dq, mut dk, mut dv) = (out.clone(), vec![0.0; k.len()], vec![0.0; k.len()]);
    for query in 0..own[0] * own[1] * queries {
        let first = query / queries / group * keys;
        let is_seen = |key: &usize| match causal {
            true => (key - first) as i64 - (query % queries) as i64 <= limit(0).unwrap_or(0),
            false => limit(query / queries / own[1] * keys + key - first) != Some(0),
        };
        let seen = (first..first + keys).filter(is_seen);
        let scores: Vec<f64> = seen.clone().map(|key| dot(q, query, k, key) * scale).collect();
        let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total = peak + scores.iter().map(|score| (score - peak).exp()).sum::<f64>().ln();
        lse.push(if scores.is_empty() { 0.0 } else { total });
        for (key, score) in seen.zip(scores) {
            let weight = (score - total).exp();
            add(&mut out, query, weight, v, key);
            if let [_, _, _, result, _, g] = &data[..] {
                let d_score = weight * (dot(g, query, v, key) - dot(g, query, result, query));
                add(&mut dq, query, d_score * scale, k, key);
                add(&mut dk, key, d_score * scale, q, query);
                add(&mut dv, key, weight, g, query);
            }
        }
    }
    let rounded = |values: Vec<f64>, dtype| values.iter().map(|&x| Literal::of(x, dtype)).collect();
    if operands.len() == 3 {
        vec![rounded(out, dtype), rounded(lse, DType::F32)]
    } else {
        [dq, dk, dv].map(|gradient| rounded(gradient, dtype)).into()
    }
}
