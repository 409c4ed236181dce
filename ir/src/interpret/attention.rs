//! Attention and its gradient, one query at a time in f64.

use super::value::{Elements, Value, apply};
use crate::graph::{Attention, Limit};
use crate::{DType, Literal};

/// The results of attention, or of its gradient.
pub(super) fn evaluate(op: &Attention, operands: &[&Value], dtype: DType) -> Vec<Elements> {
    let operands = op.operands(operands);
    let floats =
        |value: &Value| Vec::from_iter(value.elements.iter().map(|x| f64::from(x.as_f32())));
    let [q, k, v] = &[operands.q, operands.k, operands.v].map(floats);
    let forward = operands.forward.map(|own| [own.out, own.d_out].map(floats));
    let limit = |at: usize| operands.limit.map_or(0, |limit| limit.elements[at].as_i64());
    let (own, other, value_width) = (&operands.q.shape, &operands.k.shape, operands.v.shape[3]);
    let (queries, keys, width, group) = (own[2], other[2], own[3], own[1] / other[1]);
    let scale = f64::from(op.scale.as_f32());
    let dot = |width: usize, a: &[f64], i: usize, b: &[f64], j: usize| -> f64 {
        (0..width).map(|d| a[i * width + d] * b[j * width + d]).sum()
    };
    let add = |width: usize, sum: &mut [f64], i: usize, factor: f64, b: &[f64], j: usize| {
        (0..width).for_each(|d| sum[i * width + d] += factor * b[j * width + d]);
    };
    let slopes = op.score.as_ref().map(|score| score.slopes(1 + op.captured));

    let rows = own[0] * own[1] * queries;
    let (mut out, mut lse) = (vec![0.0; rows * value_width], Vec::new());
    let (mut dq, mut dk, mut dv) = (vec![0.0; q.len()], vec![0.0; k.len()], vec![0.0; v.len()]);
    let mut d_captured = vec![vec![0.0; rows * keys]; op.captured];
    for query in 0..rows {
        let first = query / queries / group * keys;
        let captured = |key: usize| {
            Vec::from_iter(operands.captured.iter().map(|x| x.elements[query * keys + key]))
        };
        let is_seen = |&key: &usize| {
            let is_kept = match op.limit {
                Limit::Mask => limit(query / queries / own[1] * keys + key) != 0,
                _ => !op.causal || key as i64 - (query % queries) as i64 <= limit(0),
            };
            is_kept
                && op.mask.as_ref().is_none_or(|mask| apply(mask, &captured(key))[0].as_i64() != 0)
        };
        let product = |key: usize| dot(width, q, query, k, first + key) * scale;
        let arguments =
            |key: usize| [vec![Literal::Float(product(key) as f32)], captured(key)].concat();
        let score = |key: usize| {
            op.score
                .as_ref()
                .map_or(product(key), |score| apply(score, &arguments(key))[0].as_f32().into())
        };
        let scores = (0..keys).filter(is_seen).map(|key| (key, score(key)));
        let scores = Vec::from_iter(
            scores.filter(|&(_, score)| score != f64::NEG_INFINITY || op.score.is_none()),
        );
        let peak = scores.iter().fold(f64::NEG_INFINITY, |peak, &(_, score)| peak.max(score));
        let total = peak + scores.iter().map(|(_, score)| (score - peak).exp()).sum::<f64>().ln();
        lse.push(if scores.is_empty() { 0.0 } else { total });
        for (key, score) in scores {
            let weight = (score - total).exp();
            add(value_width, &mut out, query, weight, v, first + key);
            let Some([result, g]) = &forward else { continue };
            let d_score = weight
                * (dot(value_width, g, query, v, first + key)
                    - dot(value_width, g, query, result, query));
            let slopes = slopes
                .as_ref()
                .map_or(vec![Literal::Float(1.0)], |slopes| apply(slopes, &arguments(key)));
            let flows =
                Vec::from_iter(slopes.iter().map(|slope| d_score * f64::from(slope.as_f32())));
            add(width, &mut dq, query, flows[0] * scale, k, first + key);
            add(width, &mut dk, first + key, flows[0] * scale, q, query);
            add(value_width, &mut dv, first + key, weight, g, query);
            d_captured
                .iter_mut()
                .zip(&flows[1..])
                .for_each(|(all, &flow)| all[query * keys + key] = flow);
        }
    }
    let rounded = |values: Vec<f64>, dtype| values.iter().map(|&x| Literal::of(x, dtype)).collect();
    if forward.is_none() {
        return vec![rounded(out, dtype), rounded(lse, DType::F32)];
    }
    let of_captured = d_captured.into_iter().map(|gradient| rounded(gradient, DType::F32));
    [dq, dk, dv].into_iter().map(|gradient| rounded(gradient, dtype)).chain(of_captured).collect()
}
