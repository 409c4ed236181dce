//! Attention and its gradient, one query at a time in f64.

use super::value::{Elements, Value, apply};
use crate::graph::{Attention, Limit, Modifier};
use crate::{DType, Literal};

/// The results of attention, or of its gradient.
pub(super) fn evaluate(op: &Attention, operands: &[&Value], dtype: DType) -> Vec<Elements> {
    assert!(!op.modifiers.contains(&Modifier::Page), "pages are not part of a recorded graph");
    let operands = op.operands(operands);
    let floats =
        |value: &Value| Vec::from_iter(value.elements.iter().map(|x| f64::from(x.as_f32())));
    let [q, k, v] = &[operands.q, operands.k, operands.v].map(floats);
    let forward = operands.forward.map(|own| [own.out, own.d_out].map(floats));
    let limit =
        |at: usize| operands.limit.map_or(0, |own| own.elements[at % own.elements.len()].as_i64());
    let modifier = |kind, at: usize, otherwise: f64| {
        operands
            .get(kind)
            .map_or(otherwise, |own| own.elements[at].cast(DType::F32).as_f32().into())
    };
    let (own, other, value_width) = (&operands.q.shape, &operands.k.shape, operands.v.shape[3]);
    let (queries, keys, width, group) = (own[2], other[2], own[3], own[1] / other[1]);
    let scale = f64::from(op.scale.as_f32());
    let dot = |width: usize, a: &[f64], i: usize, b: &[f64], j: usize| -> f64 {
        (0..width).map(|d| a[i * width + d] * b[j * width + d]).sum()
    };
    let add = |width: usize, sum: &mut [f64], i: usize, factor: f64, b: &[f64], j: usize| {
        (0..width).for_each(|d| sum[i * width + d] += factor * b[j * width + d]);
    };
    let slopes =
        op.score.as_ref().map(|score| score.slopes(1 + operands.all(Modifier::Score).count()));

    let rows = own[0] * own[1] * queries;
    let (mut out, mut lse) = (vec![0.0; rows * value_width], Vec::new());
    let (mut dq, mut dk, mut dv) = (vec![0.0; q.len()], vec![0.0; k.len()], vec![0.0; v.len()]);
    let mut d_scores = vec![0.0; if op.gives_scores { rows * keys } else { 0 }];
    for query in 0..rows {
        let (first, at) = (query / queries / group * keys, |key: usize| query * keys + key);
        let is_seen = |&key: &usize| {
            let is_kept = match op.limit {
                Limit::Mask => limit(query / queries / own[1] * keys + key) != 0,
                _ => {
                    !op.causal
                        || key as i64 - (query % queries) as i64 <= limit(query / queries / own[1])
                }
            };
            is_kept && modifier(Modifier::Mask, at(key), 1.0) != 0.0
        };
        let product = |key: usize| dot(width, q, query, k, first + key) * scale;
        let applied = |region, key: usize| {
            let captured = operands.all(Modifier::Score).map(|x| x.elements[at(key)]);
            let arguments = [Literal::Float(product(key) as f32)].into_iter().chain(captured);
            f64::from(apply(region, &Vec::from_iter(arguments))[0].as_f32())
        };
        let score = |key| op.score.as_ref().map_or_else(|| product(key), |own| applied(own, key));
        let scores = (0..keys).filter(is_seen).map(|key| (key, score(key)));
        let scores = Vec::from_iter(
            scores.filter(|&(_, score)| score != f64::NEG_INFINITY || op.score.is_none()),
        );
        let sink = modifier(Modifier::Sink, query, f64::NEG_INFINITY);
        let all = || scores.iter().map(|own| own.1).chain([sink]);
        let is_blind = scores.is_empty() && sink == f64::NEG_INFINITY;
        let peak = if is_blind { 0.0 } else { all().fold(f64::NEG_INFINITY, f64::max) };
        let total = if is_blind { 1.0 } else { all().map(|score| (score - peak).exp()).sum() };
        lse.extend(if op.score.is_some() {
            vec![peak, total.ln()]
        } else {
            vec![peak + total.ln()]
        });
        if is_blind && op.is_strict && keys > 0 {
            out[query * value_width..][..value_width].fill(f64::NAN);
        }
        for &(key, score) in &scores {
            let (weight, factor) =
                ((score - peak).exp() / total, modifier(Modifier::Factor, at(key), 1.0));
            add(value_width, &mut out, query, weight * factor, v, first + key);
            let Some([result, g]) = &forward else { continue };
            let d_score = weight
                * (dot(value_width, g, query, v, first + key) * factor
                    - dot(value_width, g, query, result, query));
            let d_product = d_score * slopes.as_ref().map_or(1.0, |own| applied(own, key)) * scale;
            add(width, &mut dq, query, d_product, k, first + key);
            add(width, &mut dk, first + key, d_product, q, query);
            add(value_width, &mut dv, first + key, weight * factor, g, query);
            d_scores.get_mut(at(key)).into_iter().for_each(|own| *own = d_score);
        }
    }
    let rounded = |values: Vec<f64>, dtype| values.iter().map(|&x| Literal::of(x, dtype)).collect();
    if forward.is_none() {
        return vec![rounded(out, dtype), rounded(lse, DType::F32)];
    }
    let gradients = [dq, dk, dv].into_iter().chain(op.gives_scores.then_some(d_scores));
    gradients.map(|gradient| rounded(gradient, dtype)).collect()
}
