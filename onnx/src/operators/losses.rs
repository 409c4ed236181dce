//! Classification losses.

use tensorweld_ir::{DType, Tensor};

use crate::Result;
use crate::call::Call;

operators! { |call|
    NegativeLogLikelihoodLoss("ignore_index reduction") => likelihood(call, call.tensor(0)?)?;
    SoftmaxCrossEntropyLoss("ignore_index reduction") => {
        let logarithms = call.tensor(0)?.log_softmax(1);
        vec![likelihood(call, logarithms)?, logarithms]
    };
}

/// `logarithms` are `[batch, classes, ..]`.
fn likelihood(call: &Call, logarithms: Tensor) -> Result<Tensor> {
    let labels = call.tensor(1)?.to_dtype(DType::I64);
    let is_ignored = labels.eq(call.int("ignore_index", i64::MIN));
    let labels = labels.masked_fill(is_ignored, 0);
    let weights = match call.optional(2) {
        Some(weights) => weights.index_select(0, labels.reshape(-1)).reshape(labels.shape()),
        None => Tensor::ones(labels.shape()),
    };
    let picked = logarithms.gather(1, labels.unsqueeze(1)).squeeze(1).to_dtype(DType::F32);
    let losses = (-picked * weights).masked_fill(is_ignored, 0);
    let reduced = match call.text("reduction", "mean") {
        "none" => losses,
        "sum" => losses.sum_all(),
        "mean" => {
            losses.sum_all() / weights.to_dtype(DType::F32).masked_fill(is_ignored, 0).sum_all()
        }
        other => refuse!("the reduction `{other}` is not supported"),
    };
    Ok(reduced.to_dtype(logarithms.dtype()))
}
