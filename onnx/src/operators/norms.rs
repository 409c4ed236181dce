//! Softmax and the norms.

use tensorweld_ir::{DType, Tensor};

use super::pointwise::in_f32;
use crate::Result;
use crate::call::Call;
use crate::value::along;

operators! { |call|
    Softmax("axis") => along_axis(call, Tensor::softmax)?;
    LogSoftmax("axis") => along_axis(call, Tensor::log_softmax)?;
    Hardmax("axis") => along_axis(call, |x, axis| {
        x.argmax(axis).one_hot(x.size(axis)).movedim(-1, axis).to_dtype(x.dtype())
    })?;
    LayerNormalization("axis epsilon stash_type") => layer_norm(call)?;
    RMSNormalization("axis epsilon stash_type") => {
        let (x, rows) = (call.tensor(0)?, rows(call)?);
        let normal = rows.rms_norm(None, epsilon(call)).reshape(x.shape());
        (normal * call.tensor(1)?).to_dtype(x.dtype())
    };
    BatchNormalization("epsilon momentum training_mode spatial") => batch_norm(call)?;
    InstanceNormalization("epsilon") => {
        let x = call.tensor(0)?;
        x.group_norm(x.size(1).bound(), call.optional(1), call.optional(2), epsilon(call))
    };
    GroupNormalization("epsilon num_groups stash_type") => {
        let (x, groups) = (call.tensor(0)?, call.count("num_groups", 0)?);
        // Before opset 21, there is a scale and a bias for each group.
        let copies = if call.scope.opset < 21 { x.size(1) / groups } else { 1.into() };
        let [scale, bias] = [1, 2].map(|input| Some(call.optional(input)?.repeat_interleave(copies, 0)));
        x.group_norm(groups as usize, scale, bias, epsilon(call))
    };
    MeanVarianceNormalization("axes") => in_f32(call, |x| {
        let axes = call.list("axes").unwrap_or(&[0, 2, 3]).to_vec();
        let centred = x - x.mean_keepdim(axes.clone());
        centred / (centred.square().mean_keepdim(axes).sqrt() + 1e-9)
    })?;
    LpNormalization("axis p") => {
        let (x, axis) = (call.tensor(0)?, call.int("axis", -1));
        let length = match call.int("p", 2) {
            1 => x.abs().sum_keepdim(axis),
            2 => x.norm_keepdim(axis),
            other => refuse!("`p` cannot be {other}"),
        };
        x / length
    };
    LRN("alpha beta bias size") => {
        let size = call.count("size", 0)?;
        in_f32(call, |x| {
            let squares = x.square().pad(1, (size - 1) / 2, size / 2, 0).unfold(1, size as usize, 1);
            let base = squares.mean(-1) * call.float("alpha", 1e-4) + call.float("bias", 1.0);
            x * base.pow(-call.float("beta", 0.75))
        })?
    };
}

fn epsilon(call: &Call) -> f64 {
    call.float("epsilon", 1e-5)
}

/// Before opset 13, the axis stands for itself and all that follow it.
fn along_axis(call: &Call, function: fn(Tensor, i64) -> Tensor) -> Result<Tensor> {
    let x = call.tensor(0)?;
    Ok(match call.scope.opset {
        ..13 => function(x.flatten(call.int("axis", 1), -1), -1).reshape(x.shape()),
        _ => function(x, call.int("axis", -1)),
    })
}

/// The input in f32, with the axes that are normalised together as one.
fn rows(call: &Call) -> Result<Tensor> {
    Ok(call.tensor(0)?.to_dtype(DType::F32).flatten(call.int("axis", -1), -1))
}

fn layer_norm(call: &Call) -> Result<Vec<Tensor>> {
    let (x, rows) = (call.tensor(0)?, rows(call)?);
    let scaled = rows.layer_norm(None, None, epsilon(call)).reshape(x.shape()) * call.tensor(1)?;
    let mut results =
        vec![call.optional(2).map_or(scaled, |bias| scaled + bias).to_dtype(x.dtype())];
    if call.wants(1) || call.wants(2) {
        let statistics = [rows.mean(-1), (rows.var(-1, 0) + epsilon(call)).rsqrt()];
        results.extend(statistics.map(|own| along(own.unsqueeze(-1), own.rank(), x.rank())));
    }
    Ok(results)
}

fn batch_norm(call: &Call) -> Result<Vec<Tensor>> {
    let (x, stored) = (call.tensor(0)?, [call.tensor(3)?, call.tensor(4)?]);
    let normalised = |[mean, variance]: [Tensor; 2]| {
        x.batch_norm(mean, variance, call.optional(1), call.optional(2), epsilon(call))
    };
    // Before opset 14, further outputs are what asks for training.
    if !call.flag("spatial", true) || (call.scope.opset < 14 && call.node.output.len() > 1) {
        refuse!("this form is not supported; export the model with opset 14 or later");
    }
    if !call.flag("training_mode", false) {
        return Ok(vec![normalised(stored)]);
    }
    let axes = Vec::from_iter((0..x.rank() as i64).filter(|&axis| axis != 1));
    let wide = x.to_dtype(DType::F32);
    let measured = [wide.mean(axes.clone()), wide.var(axes, 0)];
    let running = |at: usize| {
        measured[at].lerp(stored[at], call.float("momentum", 0.9)).to_dtype(stored[at].dtype())
    };
    Ok(vec![normalised(measured), running(0), running(1)])
}
