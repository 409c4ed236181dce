//! Attention: the methods, and the one operation that they record.

mod decomposition;
mod gradients;
mod pages;
mod recognition;
mod scoring;
mod weights;

pub(super) use recognition::as_attention;
use scoring::Scoring;
pub(super) use weights::is_softmax;

use super::matmul::{allows_tf32, product_dtype};
use crate::graph::{Attention, AttentionOperands, Limit, Modifier, Op};
use crate::record::{
    Outcome, Shortcut, attempt, emit_results, mistake, note_stored_scores, recorded, try_attempt,
};
use crate::{DType, Expr, Literal, Tensor};

impl Tensor {
    /// `softmax(q × kᵀ / sqrt(width)) × v` for tensors `[batch, heads, positions, width]`.
    ///
    /// Keys and values may have fewer heads than the queries, each serving a group of them.
    pub fn attention(self, keys: Tensor, values: Tensor) -> Tensor {
        attempt("attention", || Attending::new(self, keys, values, false)?.whole())
    }

    /// [`attention`](Self::attention) in which query `i` sees only the keys `0..=i`.
    pub fn causal_attention(self, keys: Tensor, values: Tensor) -> Tensor {
        attempt("causal_attention", || Attending::new(self, keys, values, true)?.whole())
    }

    /// [`attention`](Self::attention) to the keys where `keep`, a bool tensor that broadcasts to
    /// `[batch, heads, queries, keys]`, holds. A query that sees no key gives zeros.
    pub fn masked_attention(self, keys: Tensor, values: Tensor, keep: Tensor) -> Tensor {
        attempt("masked_attention", || {
            let attention = Attending::new(self, keys, values, false)?;
            let ((dtype, shape), sizes) = (keep.layout()?, keys.sizes()?);
            if dtype != DType::Bool {
                return Err(mistake(format!("the mask is {dtype}, not bool"))
                    .help("compare it first, or add it to the scores with `biased_attention`"));
            }
            let is_padding = shape.len() <= 4
                && shape.iter().rev().skip(1).take(2).all(|&size| size == Expr::ONE);
            if !is_padding {
                return attention.modified(Modifier::Mask, keep)?.whole();
            }
            let keep = keep.expand(vec![sizes[0], Expr::ONE, Expr::ONE, sizes[2]]);
            attention.limited(Limit::Mask, keep.reshaped(&[sizes[0], sizes[2]])).whole()
        })
    }

    /// [`attention`](Self::attention) with `bias`, which broadcasts to `[batch, heads, queries,
    /// keys]`, added to the scores. Minus infinity hides a key. As in PyTorch, bools are a mask.
    pub fn biased_attention(self, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor {
        attempt("biased_attention", || {
            if bias.layout()?.0 == DType::Bool {
                return Ok(self.masked_attention(keys, values, bias));
            }
            let attention = Attending::new(self, keys, values, false)?;
            let (products, scale) = (attention.products()?, attention.scale());
            let scores = products * scale + bias.expand(products.sizes()?);
            attention.with_scores(products, scores)
        })
    }

    /// [`attention`](Self::attention) in which query `i` sees the last `window` keys up to `i`.
    pub fn sliding_attention(self, keys: Tensor, values: Tensor, window: usize) -> Tensor {
        attempt("sliding_attention", || {
            let attention = Attending::new(self, keys, values, true)?;
            let age = Tensor::arange(self.size(2)).unsqueeze(1) - Tensor::arange(keys.size(2));
            let window = i64::try_from(window).unwrap_or(i64::MAX);
            attention.modified(Modifier::Mask, age.lt(window))?.whole()
        })
    }

    /// [`attention`](Self::attention) to a cache, for queries that begin at position `start`, an
    /// integer scalar: query `i` sees the keys `0..=start + i`.
    pub fn cached_attention(self, keys: Tensor, values: Tensor, start: Tensor) -> Tensor {
        attempt("cached_attention", || {
            let start = start.as_offset()?.reshaped(&[Expr::ONE; 2]);
            Attending::new(self, keys, values, true)?.limited(Limit::Start, start).whole()
        })
    }

    /// [`attention`](Self::attention) with scores of your own.
    ///
    /// `score` is given the unscaled f32 products `[batch, heads, queries, keys]`. It may scale them,
    /// and combine them element by element with any tensors that broadcast to them. Minus infinity
    /// hides a key, and a query that sees none gives zeros. `sinks`, `[heads]`, are the scores of a
    /// further key whose value is zeros. [`dropout`](Self::dropout) applies to the probabilities.
    pub fn attention_with(
        self,
        keys: Tensor,
        values: Tensor,
        sinks: Option<Tensor>,
        dropout: f64,
        score: impl FnOnce(Tensor) -> Tensor,
    ) -> Tensor {
        let begin = || Attending::new(self, keys, values, false);
        Attending::scored("attention_with", begin, sinks, dropout, score)
    }
}

/// Attention with its checked operands.
#[derive(Clone)]
pub(crate) struct Attending {
    /// Its list of modifiers is brought up to date when it is recorded.
    pub op: Attention,
    pub operands: AttentionOperands<Tensor>,
}

impl Attending {
    pub fn of(op: &Attention, inputs: &[Tensor]) -> Attending {
        Attending { op: op.clone(), operands: op.operands(inputs) }
    }

    fn new(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Outcome<Attending> {
        Attending::in_type(q, k, v, causal, None)
    }

    /// With its products in `dtype`, or else as the model's precision has them.
    fn in_type(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        dtype: Option<DType>,
    ) -> Outcome<Attending> {
        let (queries, keys, values) = (q.sizes()?, k.sizes()?, v.sizes()?);
        let mismatch = |help: &str| {
            Err(mistake(format!(
                "the queries are {queries:?}, the keys {keys:?} and the values {values:?}"
            ))
            .help(help))
        };
        if [&queries, &keys, &values].iter().any(|shape| shape.len() != 4) {
            return mismatch("each must be [batch, heads, positions, width]");
        }
        if queries[0] != keys[0] || queries[3] != keys[3] || keys[..3] != values[..3] {
            return mismatch(
                "all share a batch, queries and keys a width, and keys and values their heads and positions",
            );
        }
        let [Some(heads), Some(kv_heads @ 1..), Some(width)] =
            [queries[1], keys[1], queries[3]].map(Expr::as_const)
        else {
            return mismatch("the heads and the width must be constants");
        };
        if heads % kv_heads != 0 {
            return mismatch("the queries' heads must be a multiple of the keys'");
        }
        let dtype = dtype.unwrap_or(product_dtype(&[q, k, v])?);
        let op = Attention {
            scale: Literal::of((width as f64).sqrt().recip(), DType::F32),
            tf32: allows_tf32(dtype),
            causal,
            limit: Limit::None,
            modifiers: Vec::new(),
            score: None,
            is_strict: false,
            gives_scores: false,
            gives_keys: true,
        };
        Ok(Attending::of(&op, &[q, k, v].map(|operand| operand.to_dtype(dtype))))
    }

    /// The operation `name`, with the scores that a model's function makes of the products.
    fn scored(
        name: &'static str,
        begin: impl FnOnce() -> Outcome<Attending>,
        sinks: Option<Tensor>,
        dropout: f64,
        score: impl FnOnce(Tensor) -> Tensor,
    ) -> Tensor {
        let begun = try_attempt(name, || {
            let attention = begin()?;
            Ok((attention.products()?, attention))
        });
        let Some((products, mut attention)) = begun else { return Tensor::POISON };
        let scores = score(products);
        attempt(name, || {
            let (shape, given) = (products.sizes()?, scores.sizes()?);
            if given != shape {
                return Err(mistake(format!(
                    "the products are {shape:?} but the scores {given:?}"
                )));
            }
            if !scores.dtype().is_float() {
                return Err(mistake(format!("the scores are {}, not floats", scores.dtype()))
                    .help("to hide keys, use `masked_fill` with `f64::NEG_INFINITY`"));
            }
            if let Some(sinks) = sinks {
                if sinks.sizes()? != shape[1..2] {
                    return Err(mistake(format!("the sinks are {sinks:?}, not [{}]", shape[1]))
                        .help("each head has one"));
                }
                let sinks = sinks.to_dtype(DType::F32).along(1, 4)?;
                let each = sinks.broadcast(&[&shape[..3], &[Expr::ONE]].concat());
                attention.operands.modifiers.push((Modifier::Sink, each));
            }
            if let Some(factor) = super::dropout::factor(&shape, dropout, true)? {
                attention = attention.modified(Modifier::Factor, factor)?;
            }
            attention.with_scores(products, scores.to_dtype(DType::F32))
        })
    }

    fn limited(mut self, limit: Limit, operand: Tensor) -> Attending {
        (self.op.limit, self.operands.limit) = (limit, Some(operand));
        self
    }

    /// With an operand that broadcasts to the scores.
    fn modified(mut self, kind: Modifier, operand: Tensor) -> Outcome<Attending> {
        self.operands.modifiers.push((kind, operand.expand(self.scores_shape()?)));
        Ok(self)
    }

    fn scale(&self) -> f64 {
        self.op.scale.as_f32().into()
    }

    fn scores_shape(&self) -> Outcome<Vec<Expr>> {
        Ok([&self.operands.q.sizes()?[..3], &self.operands.k.sizes()?[2..3]].concat())
    }

    /// The result for `scores` that were made from this attention's [`products`](Self::products).
    fn with_scores(self, products: Tensor, scores: Tensor) -> Outcome {
        let written = self.weigh(self.hidden(scores, f64::NEG_INFINITY)?)?[0];
        match Scoring::of(products.id()?, scores.id()?) {
            Ok(mut scoring) => {
                let AttentionOperands { q, k, v, .. } = self.operands;
                for operand in [q, k, v].into_iter().chain(self.operands.get(Modifier::Sink)) {
                    scoring.operands.push(operand.id()?);
                }
                self.in_place_of(written, scoring)
            }
            Err(why) => {
                note_stored_scores(&recorded(products.id()?), why);
                Ok(written)
            }
        }
    }

    fn in_place_of(mut self, written: Tensor, scoring: Scoring) -> Outcome {
        let shape = self.scores_shape()?;
        (self.op.scale, self.op.score) = (Literal::Float(scoring.scale), scoring.region);
        let mask = scoring.masks.into_iter().map(|own| own.reshaped(&shape)).reduce(|a, b| a & b);
        self.operands.modifiers.extend(mask.map(|mask| (Modifier::Mask, mask)));
        let captured = scoring.captured.iter().map(|own| (Modifier::Score, own.reshaped(&shape)));
        self.operands.modifiers.extend(captured);
        Shortcut::take(
            [self.whole()?, written],
            scoring.products,
            scoring.operands,
            scoring.bypassed,
        )
    }

    fn whole(self) -> Outcome {
        Ok(self.record(1)?[0])
    }

    /// Records the operation, or its gradient, and gives the results. Each key head's gradients are
    /// left in `partials` sums, as further heads.
    pub fn record(&self, partials: i64) -> Outcome<Vec<Tensor>> {
        let AttentionOperands { q, k, v, ref modifiers, forward, .. } = self.operands;
        let modifiers = modifiers.iter().map(|own| own.0).collect();
        let (op, (dtype, shape)) = (Attention { modifiers, ..self.op.clone() }, q.layout()?);
        let of_queries = |last: Expr| [&shape[..3], &[last]].concat();
        let (op, layouts) = if forward.is_none() {
            let lse = (DType::F32, of_queries(op.lse_parts().into()));
            (Op::Attention(op.into()), vec![(dtype, of_queries(v.sizes()?[3])), lse])
        } else {
            let mut shapes = vec![shape.clone(), k.sizes()?, v.sizes()?];
            shapes[1..].iter_mut().for_each(|own| own[1] = own[1] * partials);
            shapes.extend(op.gives_scores.then_some(self.scores_shape()?));
            (Op::AttentionGrad(op.into()), shapes.into_iter().map(|own| (dtype, own)).collect())
        };
        Ok(emit_results(op, &self.operands.to_vec(), &layouts)?.1)
    }
}
