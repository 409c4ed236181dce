//! Attention and rotary embeddings, as opset 23 has them.

use tensorweld_ir::{DType, Dim, Tensor};

use crate::Result;
use crate::call::Call;

operators! { |call|
    Attention("is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision") => attention(call)?;
    RotaryEmbedding("interleaved num_heads rotary_embedding_dim") => rotate(call)?;
}

/// An input as `[batch, heads, positions, width]`. One with three axes has its heads side by side.
fn by_head(call: &Call, input: usize, heads: &str) -> Result<Tensor> {
    let x = call.tensor(input)?;
    Ok(if x.rank() == 3 { x.unflatten(2, (call.count(heads, 0)?, -1)).transpose(1, 2) } else { x })
}

/// The inverse, for a result that is shaped like the first input.
fn like_input(call: &Call, x: Tensor) -> Result<Tensor> {
    Ok(if call.value(0)?.rank() == 3 { x.transpose(1, 2).flatten(2, 3) } else { x })
}

fn attention(call: &Call) -> Result<Vec<Tensor>> {
    let q = by_head(call, 0, "q_num_heads")?;
    let with_past = |input: usize| {
        let present = by_head(call, input, "kv_num_heads")?;
        Ok::<_, String>(Tensor::cat(call.optional(input + 3).into_iter().chain([present]), 2))
    };
    let (k, v) = (with_past(1)?, with_past(2)?);
    let keys = Tensor::arange(k.size(2));

    let (mut bias, mut masks) = (None, Vec::new());
    if let Some(mask) = call.optional(3) {
        // Since opset 24, a mask may end before the keys do.
        let missing = if call.scope.opset < 24 { 0.into() } else { k.size(2) - mask.size(-1) };
        match mask.dtype() {
            DType::Bool => masks.push(mask.pad(-1, 0, missing, 0)),
            _ => bias = Some(mask.to_dtype(DType::F32).pad(-1, 0, missing, f64::NEG_INFINITY)),
        }
    }
    if call.flag("is_causal", false) {
        if call.has(6) {
            refuse!("`is_causal` with `nonpad_kv_seqlen` is not supported");
        }
        let past = call.optional(4).map_or(Dim::from(0), |past| past.size(2));
        masks.push(keys.le((Tensor::arange(q.size(2)) + past).unsqueeze(1)));
    }
    masks.extend(call.optional(6).map(|lengths| keys.lt(lengths.reshape((-1, 1, 1, 1)))));

    let (scale, cap) =
        (call.float("scale", (q.size(3).bound() as f64).powf(-0.5)), call.float("softcap", 0.0));
    let hidden = |scores| {
        masks.iter().fold(scores, |scores, keep| keep.where_cond(scores, f64::NEG_INFINITY))
    };
    let biased = |products: Tensor| bias.map_or(products * scale, |bias| products * scale + bias);
    let capped = |scores: Tensor| if cap > 0.0 { (scores / cap).tanh() * cap } else { scores };
    let score = |products| hidden(capped(biased(products)));
    let mut results = vec![like_input(call, q.attention_with(k, v, None, 0.0, score))?, k, v];
    if call.wants(3) {
        let products =
            q.matmul(k.repeat_interleave(q.size(1) / k.size(1), 1).t()).to_dtype(DType::F32);
        let stage = match call.int("qk_matmul_output_mode", 0) {
            0 => products * scale,
            1 => hidden(biased(products)),
            2 => score(products),
            3 => score(products).softmax(-1),
            other => refuse!("`qk_matmul_output_mode` cannot be {other}"),
        };
        results.push(stage.to_dtype(q.dtype()));
    }
    Ok(results)
}

fn rotate(call: &Call) -> Result<Tensor> {
    let x = by_head(call, 0, "num_heads")?;
    let width = match call.int("rotary_embedding_dim", 0) {
        0 => x.size(3),
        width => width.into(),
    };
    let table = |input| {
        let cache = call.tensor(input)?;
        let rows = call.optional(3).map_or(cache, |positions| cache.embedding(positions));
        Ok::<_, String>(rows.narrow(-1, 0, width / 2).unsqueeze(1))
    };
    let (cos, sin) = (table(1)?, table(2)?);
    let (pair_axis, sizes) =
        if call.flag("interleaved", false) { (4, [-1, 2]) } else { (3, [2, -1]) };
    let pairs = x.narrow(3, 0, width).unflatten(3, sizes);
    let (a, b) = (pairs.select(pair_axis, 0), pairs.select(pair_axis, 1));
    let turned = Tensor::stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(3, 4);
    like_input(
        call,
        Tensor::cat([turned.to_dtype(x.dtype()), x.narrow(3, width, x.size(3) - width)], 3),
    )
}
