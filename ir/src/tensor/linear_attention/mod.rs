//! Linear attention: the method, and how it and its gradient are put together from passes.

mod passes;

use passes::Operands;

use super::flattened;
use super::matmul::{allows_tf32, product_dtype};
use crate::autodiff::with_joint_rule;
use crate::graph::ChunkOperand::*;
use crate::graph::{CHUNK, ChunkPass, ChunkShape};
use crate::record::{Outcome, mistake, try_attempt};
use crate::{DType, Expr, Tensor};

/// Its exponential is zero in f32. Lower ones would only cost the running totals their digits.
const LOWEST_LOG_DECAY: f64 = -104.0;

impl Tensor {
    /// Attention through a state of fixed size, as in Mamba-2 and the gated delta rule. Gives the results
    /// and the last state.
    ///
    /// Queries, keys and values are `[batch, heads, positions, width]`. Queries and keys may have fewer
    /// heads than the values, each serving a group of them. A head's f32 state, `[value width, width]`,
    /// starts as `state` or as zeros. At each position it is multiplied by the exponential of `log_decays`,
    /// it gains `value × keyᵀ`, and the result is `state × query`. With `rates` it follows the delta rule,
    /// and gains `rate * (value - state × key) × keyᵀ`.
    ///
    /// `log_decays` and `rates` broadcast to `[batch, heads, positions]`. Log-decays are at most zero,
    /// and minus infinity forgets everything before.
    pub fn linear_attention(
        self,
        keys: Tensor,
        values: Tensor,
        log_decays: Tensor,
        rates: Option<Tensor>,
        state: Option<Tensor>,
    ) -> (Tensor, Tensor) {
        let results = try_attempt("linear_attention", || {
            let shape = shape_of([self, keys, values], rates.is_some())?;
            let (sizes, width) = (values.sizes()?, shape.width.into());
            let wanted = [sizes[0], sizes[1], sizes[3], width];
            if let Some(given) = state.map(Tensor::sizes).transpose()?.filter(|own| *own != wanted)
            {
                return Err(mistake(format!("the state is {given:?}, not {wanted:?}"))
                    .help("it is [batch, heads, value width, key width]"));
            }
            let gate = |x: Tensor| x.to_dtype(DType::F32).expand(sizes[..3].to_vec());
            let (log_decays, rates) = (gate(log_decays), rates.map(gate));
            rates.iter().chain([&log_decays]).try_for_each(|gate| gate.id().map(drop))?;
            let [q, k, v] = [self, keys, values].map(|x| x.to_dtype(shape.dtype));
            let state = state.map(|own| own.to_dtype(DType::F32));
            let own = LinearAttention { shape, q, k, v, log_decays, rates, state };
            if sizes[2] == Expr::ONE { Ok(own.step()) } else { own.in_chunks() }
        });
        results.unwrap_or((Tensor::POISON, Tensor::POISON))
    }
}

fn shape_of(operands: [Tensor; 3], corrects: bool) -> Outcome<ChunkShape> {
    let (queries, keys, values) =
        (operands[0].sizes()?, operands[1].sizes()?, operands[2].sizes()?);
    let mismatch = |help: &str| {
        let shapes =
            format!("the queries are {queries:?}, the keys {keys:?} and the values {values:?}");
        Err(mistake(shapes).help(help))
    };
    if keys.len() != 4 || values.len() != 4 {
        return mismatch("each must be [batch, heads, positions, width]");
    }
    if queries != keys || [keys[0], keys[2]] != [values[0], values[2]] {
        return mismatch("queries and keys share a shape, and values their batch and positions");
    }
    let [Some(heads @ 1..), Some(key_heads @ 1..), Some(width @ 1..), Some(value_width @ 1..)] =
        [values[1], keys[1], keys[3], values[3]].map(Expr::as_const)
    else {
        return mismatch("the heads and the widths must be constants above zero");
    };
    if heads % key_heads != 0 {
        return mismatch("the values' heads must be a multiple of the keys'");
    }
    let dtype = product_dtype(&operands)?;
    Ok(ChunkShape {
        dtype,
        tf32: allows_tf32(dtype),
        heads,
        key_heads,
        width,
        value_width,
        corrects,
    })
}

/// With its checked operands.
struct LinearAttention {
    shape: ChunkShape,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decays: Tensor,
    rates: Option<Tensor>,
    state: Option<Tensor>,
}

impl LinearAttention {
    /// One position, by the plain recurrence. That is one kernel over the state's rows.
    fn step(self) -> (Tensor, Tensor) {
        let group = self.shape.heads / self.shape.key_heads;
        let [q, k] = [self.q, self.k].map(|x| x.to_dtype(DType::F32).repeat_interleave(group, 1));
        let state = self.state.map(|own| own * self.log_decays.exp().unsqueeze(-1));
        let mut update = self.v.to_dtype(DType::F32).t();
        if let Some(rates) = self.rates {
            let error = state.map_or(update, |state| update - (state * k).sum_keepdim(-1));
            update = error * rates.unsqueeze(-1);
        }
        let state = state.map_or(update * k, |state| state + update * k);
        ((state * q).sum(-1).unsqueeze(2).to_dtype(self.shape.dtype), state)
    }

    fn in_chunks(self) -> Outcome<(Tensor, Tensor)> {
        let sizes = self.v.sizes()?;
        let mut given = Operands::new(self.shape, sizes[0], sizes[2]);
        let chunks = sizes[2].div_ceil(CHUNK);
        let chunked = |gate: Tensor| {
            gate.pad(2, 0, chunks * CHUNK - sizes[2], 0.0).unflatten(2, (chunks, CHUNK))
        };
        for (name, sequence) in [(Queries, self.q), (Keys, self.k), (Values, self.v)] {
            given.set(name, Some(sequence.transpose(1, 2)));
        }
        given.set(Decays, Some(chunked(self.log_decays.maximum(LOWEST_LOG_DECAY)).cumsum(3)));
        given.set(Rates, self.rates.map(chunked));
        given.set(First, self.state);
        if self.shape.corrects {
            given.set(Inverses, Some(given.run(ChunkPass::Invert)?[0]));
        }
        let sources = [Queries, Keys, Values, Decays, Rates, First].map(|name| given.find(name));
        let results = given.run(ChunkPass::Forward)?;
        let results = with_joint_rule(&results, &flattened(&sources), move |later| {
            let d_out = later[0].unwrap_or_else(|| given.get(Values).zeros_like());
            let flows = gradients(given.clone(), d_out, later[1])?;
            Ok(sources.iter().zip(flows).filter_map(|(source, flow)| source.and(flow)).collect())
        })?;
        Ok((results[0].transpose(1, 2), results[1]))
    }
}

/// Those of the queries, keys, values, decays, rates and first state.
fn gradients(
    mut given: Operands,
    d_out: Tensor,
    d_last: Option<Tensor>,
) -> Outcome<[Option<Tensor>; 6]> {
    let (shape, values) = (given.shape, given.get(Values));
    let replayed = given.run(ChunkPass::Replay)?;
    given.set(First, d_last);
    given.set(OutGradients, Some(d_out.to_dtype(shape.dtype)));
    let reversed = given.run(ChunkPass::Reverse)?;
    given.set(States, Some(replayed[0]));
    given.set(Values, Some(replayed.get(1).copied().unwrap_or(values)));
    given.set(StateGradients, Some(reversed[0]));
    given.set(ValueGradients, shape.corrects.then_some(reversed[1]));
    let of_keys = given.run(ChunkPass::Keys)?;

    let runs = (shape.key_heads, shape.heads / shape.key_heads / shape.sharing());
    let [dq, dk] = [0, 1].map(|at| of_keys[at].unflatten(2, runs).sum(3));
    let (mut dv, mut d_rates) = (reversed[1], None);
    if let Some(rates) = given.find(Rates) {
        let (length, padded) = (dv.size(1), rates.flatten(2, 3));
        let direct =
            (dv.to_dtype(DType::F32) * values).sum(3).t().pad(2, 0, padded.size(2) - length, 0.0);
        d_rates = Some(of_keys[3].sum(0) + direct.reshape(rates.shape()));
        dv = (dv * padded.narrow(2, 0, length).t().unsqueeze(3)).to_dtype(shape.dtype);
    }
    Ok([Some(dq), Some(dk), Some(dv), Some(of_keys[2].sum(0)), d_rates, Some(reversed[2])])
}
