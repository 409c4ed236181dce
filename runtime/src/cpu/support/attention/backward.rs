//! The backward pass. A task has whole heads, so it adds up their keys' gradients alone.

use super::{Attention, Heads, KEYS, QUERIES, kept_in};
use crate::cpu::support::gemm::multiply;
use crate::cpu::support::matrix::{View, sized, with_scratch};
use crate::cpu::support::modifiers::{Patch, scale_by};
use crate::cpu::support::softmax::differentiate;
use crate::cpu::support::{Call, Operand, ceil_div, fold, piece, span};

pub struct AttentionGradients {
    /// `dk` and `dv` have a head for each query head, which makes for more tasks.
    pub is_spread: bool,
    pub d_out: Heads,
    pub dq: Heads,
    pub dk: Heads,
    pub dv: Heads,
    /// Dense `[batch, heads, queries, keys]`.
    pub d_scores: Option<Operand>,
}

/// # Safety
/// See the [module](crate::cpu::support).
pub unsafe fn attention_backward(call: &Call, a: &Attention, gradients: &AttentionGradients) {
    let parts = if gradients.is_spread { a.heads } else { a.kv_heads };
    let (group, [width, value_width]) =
        (a.heads / parts, [a.width, a.value_width].map(|n| n as usize));
    call.for_each(a.batch * parts, a.work().saturating_mul(2), &|task| {
        let (batch, part) = (task / parts, task % parts);
        let kv_head = part / (parts / a.kv_heads);
        // SAFETY: every block is within its tensor, and no other task has this group of heads.
        with_scratch(
            |[dq, dk, dv, weights, d_scores, slopes, factors, spare, q, k, v, d_out]| unsafe {
                let (dk, dv) =
                    (sized(dk, a.keys as usize * width), sized(dv, a.keys as usize * value_width));
                dk.fill(0.0);
                dv.fill(0.0);
                let (sight, [mut padding, mut flags]) =
                    (a.sight(call, batch), [[false; KEYS as usize]; 2]);
                let blocks = ceil_div(a.queries, QUERIES);
                for index in 0..group * blocks {
                    let (head, queries) =
                        (part * group + index / blocks, piece(index % blocks, QUERIES, a.queries));
                    let (problem, gradient) =
                        (batch * a.heads + head, gradients.d_out.of(call, batch, head));
                    let mut means = [0.0; QUERIES as usize];
                    for (mean, query) in means.iter_mut().zip(queries.clone()) {
                        let products = sized(spare, value_width);
                        a.out.of(call, batch, head).zip_row(query, 0, products, |p, x| *p = x);
                        gradient.zip_row(query, 0, products, |p, x| *p *= x);
                        *mean = fold(products, 0.0, |a, b| a + b);
                    }
                    let q = a.q.of(call, batch, head).block(queries.clone(), 0..a.width, q);
                    let d_out = gradient.block(queries.clone(), 0..a.value_width, d_out);
                    let dq = sized(dq, span(&queries) * width);
                    dq.fill(0.0);
                    for keys in sight.key_blocks(&queries) {
                        let mut patch =
                            Patch { call, head: problem, queries: queries.clone(), keys };
                        let (mask, keys) = (patch.trim(&a.modifiers, spare), &patch.keys);
                        if keys.is_empty() {
                            continue;
                        }
                        let k = a.k.of(call, batch, kv_head).block(keys.clone(), 0..a.width, k);
                        let v =
                            a.v.of(call, batch, kv_head).block(keys.clone(), 0..a.value_width, v);
                        let (shape, kept) =
                            ([span(&queries), span(keys)], sight.kept(keys, &mut padding));
                        let [weights, d_scores] =
                            [&mut *weights, &mut *d_scores].map(|s| sized(s, shape[0] * shape[1]));
                        multiply(call.isa, q, k.transposed(), weights, false);
                        multiply(call.isa, d_out, v.transposed(), d_scores, false);
                        let slopes = a.modifiers.slope.map(|slope| {
                            let room = sized(slopes, weights.len());
                            room.copy_from_slice(weights);
                            patch.change(slope, room);
                            &*room
                        });
                        a.modifiers.score.inspect(|&score| patch.change(score, weights));
                        let (mask, factors) =
                            (patch.values(mask, spare), patch.values(a.modifiers.factor, factors));
                        scale_by(d_scores, factors);
                        for (row, query) in queries.clone().enumerate() {
                            let (own, lse) =
                                (row * shape[1]..(row + 1) * shape[1], a.lse(call, problem, query));
                            let (weights, d_scores) =
                                (&mut weights[own.clone()], &mut d_scores[own.clone()]);
                            if a.modifiers.score.is_some() {
                                let peak = *lse.sub(1);
                                weights.iter_mut().for_each(|score| *score -= peak);
                            }
                            let (visible, kept) =
                                (sight.visible(query, keys), kept_in(mask, own, kept, &mut flags));
                            differentiate(
                                call.isa,
                                weights,
                                d_scores,
                                visible,
                                kept,
                                a.unit(),
                                *lse,
                                means[row],
                            );
                        }
                        if let Some(all) = gradients.d_scores {
                            let first = problem * a.queries * a.keys + keys.start;
                            all.matrix(call, first, [a.keys, 1]).store(
                                queries.start,
                                shape[1],
                                d_scores,
                            );
                        }
                        if a.modifiers.score.is_some() {
                            scale_by(d_scores, slopes.unwrap_or_default());
                            d_scores.iter_mut().for_each(|own| *own *= a.scale);
                        }
                        scale_by(weights, factors);
                        let [weights, d_scores] =
                            [weights, d_scores].map(|own| View::dense(own, shape));
                        let first = keys.start as usize;
                        multiply(
                            call.isa,
                            weights.transposed(),
                            d_out,
                            &mut dv[first * value_width..],
                            true,
                        );
                        multiply(
                            call.isa,
                            d_scores.transposed(),
                            q,
                            &mut dk[first * width..],
                            true,
                        );
                        multiply(call.isa, d_scores, k, dq, true);
                    }
                    gradients.dq.of(call, batch, head).store(queries.start, width, dq);
                }
                gradients.dk.of(call, batch, part).store(0, width, dk);
                gradients.dv.of(call, batch, part).store(0, value_width, dv);
            },
        );
    });
}
