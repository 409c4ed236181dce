//! The forward pass, with a running softmax for each query.

use std::ops::Range;

use super::{Attention, KEYS, kept_in};
use crate::cpu::support::gemm::{Panels, ROWS, Strips, multiply, multiply_panels};
use crate::cpu::support::matrix::{View, sized, with_scratch};
use crate::cpu::support::modifiers::{Patch, scale_by};
use crate::cpu::support::prefetch::Wanted;
use crate::cpu::support::softmax::{RunningSoftmax, absorb};
use crate::cpu::support::{Call, ceil_div, piece, span};

/// Going forward, keys and values are packed once for up to this many strips of queries. A short
/// strip keeps its scores in the first cache, and wastes little beside a causal diagonal.
const STRIP: i64 = 4 * ROWS as i64;
const MOST_STRIPS: i64 = 11;

/// # Safety
/// See the [module](crate::cpu::support).
pub unsafe fn attention(call: &Call, a: &Attention) {
    let (problems, strips) = (a.batch * a.heads, ceil_div(a.queries, STRIP));
    if problems <= 0 || strips <= 0 {
        return;
    }
    let for_threads = ceil_div(4 * call.threads_for(a.work()), problems);
    let height = ceil_div(strips, ceil_div(strips, MOST_STRIPS).max(for_threads)) * STRIP;
    let (blocks, width) = (ceil_div(a.queries, height), a.value_width as usize);
    call.for_each(problems * blocks, a.work(), &|task| {
        let (problem, queries) = (task / blocks, piece(task % blocks, height, a.queries));
        let (batch, head) = (problem / a.heads, problem % a.heads);
        let patch = |queries: &Range<i64>, keys| Patch {
            call,
            head: problem,
            queries: queries.clone(),
            keys,
        };
        // SAFETY: every block is within its tensor, and no other task has these queries.
        with_scratch(|[out, scores, q, k, v, packed_k, packed_v, packed_left, spare, ..]| unsafe {
            let out = sized(out, span(&queries) * width);
            out.fill(0.0);
            let (sight, [mut padding, mut flags]) =
                (a.sight(call, batch), [[false; KEYS as usize]; 2]);
            let mut softmaxes = [RunningSoftmax::EMPTY; (MOST_STRIPS * STRIP) as usize];
            let mut product = |left: View,
                               right: View,
                               panels: Option<Panels>,
                               c: &mut [f32],
                               add| match panels {
                Some(panels) => {
                    let (left, panels) =
                        (Strips::of(left, packed_left), panels.narrowed(right.shape[1]));
                    multiply_panels(call.isa, left, panels, c, add, &mut Wanted::default());
                }
                None => multiply(call.isa, left, right, c, add),
            };
            for keys in sight.key_blocks(&queries) {
                let mut whole = patch(&queries, keys);
                whole.trim(&a.modifiers, spare);
                let keys = &whole.keys;
                if keys.is_empty() {
                    continue;
                }
                let k = a.attended(&whole, a.k, a.width, [k, spare]);
                let v = a.attended(&whole, a.v, a.value_width, [v, spare]);
                let [packed_k, packed_v] = [(k.transposed(), &mut *packed_k), (v, &mut *packed_v)]
                    .map(|(view, room)| {
                        (a.queries > ROWS as i64).then(|| Panels::pack(call.isa, view, room))
                    });
                let kept = sight.kept(keys, &mut padding);
                for first in queries.clone().step_by(STRIP as usize) {
                    let strip = first..queries.end.min(first + STRIP);
                    let reached = sight.visible(strip.end - 1, keys) as i64;
                    let mut patch = patch(&strip, keys.start..keys.start + reached);
                    let (mask, seen) = (patch.trim(&a.modifiers, spare), span(&patch.keys));
                    if seen == 0 {
                        continue;
                    }
                    let [k, v] = [k, v].map(|view| View { shape: [seen, view.shape[1]], ..view });
                    let q = a.q.of(call, batch, head).block(strip.clone(), 0..a.width, q);
                    let (done, scores) =
                        ((first - queries.start) as usize, sized(scores, span(&strip) * seen));
                    let out = &mut out[done * width..];
                    product(q, k.transposed(), packed_k, scores, false);
                    a.modifiers.score.inspect(|&score| patch.change(score, scores));
                    let mask = patch.values(mask, spare);
                    for (row, scores) in scores.chunks_mut(seen).enumerate() {
                        let visible = sight.visible(first + row as i64, &patch.keys);
                        let kept = kept_in(mask, row * seen..(row + 1) * seen, kept, &mut flags);
                        let (softmax, out) =
                            (&mut softmaxes[done + row], &mut out[row * width..][..width]);
                        absorb(call.isa, softmax, scores, visible, kept, a.unit(), out);
                    }
                    scale_by(scores, patch.values(a.modifiers.factor, spare));
                    product(View::dense(scores, [span(&strip), seen]), v, packed_v, out, true);
                }
            }
            let sinks = patch(&queries, 0..1).values(a.modifiers.sink, spare);
            for (row, query) in queries.clone().enumerate() {
                let share = a.finish(a.lse(call, problem, query), softmaxes[row], sinks.get(row));
                out[row * width..][..width].iter_mut().for_each(|x| *x *= share);
            }
            a.out.of(call, batch, head).store(queries.start, width, out);
        });
    });
}
