//! The workloads without gradients, with candle's fused norms, softmax and rotation.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::ops::{layer_norm, rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope;
use candle_nn::{Conv2d, Conv2dConfig, Linear};

use crate::{CPU, Step, ids, merge_heads, noise, rotary, split_heads};

fn linear(inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
    let bias = bias.then(|| noise(&[outputs], 0.02)).transpose()?;
    Ok(Linear::new(noise(&[outputs, inputs], 0.02)?, bias))
}

pub fn decode() -> Result<Step> {
    const POSITION: usize = 512;
    let mut blocks = Vec::new();
    for _ in 0..30 {
        let cache = [noise(&[1, 3, 1024, 64], 1.0)?, noise(&[1, 3, 1024, 64], 1.0)?];
        let attention = (linear(576, 960, false)?, linear(576, 576, false)?);
        blocks.push((cache, attention, linear(576, 3072, false)?, linear(1536, 576, false)?));
    }
    let (table, gain) = (linear(576, 49152, false)?, Tensor::ones(576, DType::F32, CPU)?);
    let (mut token, (cos, sin)) = (ids(&[1], 49152)?, rotary(1024)?);
    Ok(Box::new(move || {
        let (cos, sin) = (cos.narrow(0, POSITION, 1)?, sin.narrow(0, POSITION, 1)?);
        let mut x = table.weight().embedding(&token)?;
        for ([keys, values], (qkv, out), gate_up, down) in &blocks {
            let heads = rms_norm(&x, &gain, 1e-5)?.apply(qkv)?.reshape((1, 15, 1, 64))?;
            let rotated = rope(&heads.narrow(1, 0, 12)?, &cos, &sin)?;
            keys.slice_set(&rotated.narrow(1, 9, 3)?, 2, POSITION)?;
            values.slice_set(&heads.narrow(1, 12, 3)?, 2, POSITION)?;
            let q = (rotated.narrow(1, 0, 9)?.reshape((1, 3, 3, 64))? * 0.125)?;
            let weights = softmax_last_dim(&q.matmul(&keys.narrow(2, 0, POSITION + 1)?.t()?)?)?;
            let mixed = weights.matmul(&values.narrow(2, 0, POSITION + 1)?)?.reshape((1, 576))?;
            x = (x + mixed.apply(out)?)?;
            let halves = rms_norm(&x, &gain, 1e-5)?.apply(gate_up)?.chunk(2, 1)?;
            x = (x + (halves[0].silu()? * &halves[1])?.apply(down)?)?;
        }
        token = table.forward(&rms_norm(&x, &gain, 1e-5)?)?.argmax(1)?;
        Ok(token.clone())
    }))
}

pub fn encoder() -> Result<Step> {
    let block = |_| {
        [(384, 1152), (384, 384), (384, 1536), (1536, 384)]
            .into_iter()
            .map(|(i, o)| linear(i, o, true))
            .collect()
    };
    let blocks: Vec<Vec<Linear>> = (0..6).map(block).collect::<Result<_>>()?;
    let (tokens, positions) = (noise(&[30522, 384], 0.02)?, noise(&[128, 384], 0.02)?);
    let (gain, shift, text) = (noise(&[384], 1.0)?, noise(&[384], 0.02)?, ids(&[8 * 128], 30522)?);
    let kept = (0..8 * 128).map(|i| f32::from(i % 128 < 128 - i / 128 * 4));
    let kept = Tensor::from_iter(kept, CPU)?.reshape((8, 128, 1))?;
    Ok(Box::new(move || {
        let norm = |x: Tensor| layer_norm(&x, &gain, &shift, 1e-5);
        let mask = kept.log()?.reshape((8, 1, 1, 128))?;
        let mut x =
            norm(tokens.embedding(&text)?.reshape((8, 128, 384))?.broadcast_add(&positions)?)?;
        for layers in &blocks {
            let parts = x.apply(&layers[0])?.chunk(3, 2)?;
            let heads = |part: usize| split_heads(&parts[part], 12);
            let scores =
                (heads(0)? / 32f64.sqrt())?.matmul(&heads(1)?.t()?)?.broadcast_add(&mask)?;
            let mixed = merge_heads(&softmax_last_dim(&scores)?.matmul(&heads(2)?)?)?;
            x = norm((x + mixed.apply(&layers[1])?)?)?;
            x = norm((x.apply(&layers[2])?.gelu_erf()?.apply(&layers[3])? + x)?)?;
        }
        let pooled = x.broadcast_mul(&kept)?.sum(1)?;
        pooled.broadcast_div(&pooled.sqr()?.sum_keepdim(1)?.sqrt()?)
    }))
}

/// A convolution with its batch norm folded in, as `Conv2d::absorb_bn` leaves it.
fn conv(inputs: usize, outputs: usize, size: usize, stride: usize) -> Result<Conv2d> {
    let config = Conv2dConfig { stride, padding: size / 2, ..Default::default() };
    let weight = noise(&[outputs, inputs, size, size], 0.02)?;
    Ok(Conv2d::new(weight, Some(noise(&[outputs], 0.02)?), config))
}

pub fn resnet18() -> Result<Step> {
    let (mut blocks, mut inputs) = (Vec::new(), 64);
    for outputs in [64, 64, 128, 128, 256, 256, 512, 512] {
        let stride = outputs / inputs;
        let shortcut = (stride > 1).then(|| conv(inputs, outputs, 1, stride)).transpose()?;
        blocks.push((conv(inputs, outputs, 3, stride)?, conv(outputs, outputs, 3, 1)?, shortcut));
        inputs = outputs;
    }
    let (stem, classes) = (conv(3, 64, 7, 2)?, linear(512, 1000, true)?);
    let images = noise(&[2, 3, 224, 224], 1.0)?;
    Ok(Box::new(move || {
        let padded =
            images.apply(&stem)?.relu()?.pad_with_zeros(2, 1, 1)?.pad_with_zeros(3, 1, 1)?;
        let mut x = padded.max_pool2d_with_stride(3, 2)?;
        for (first, second, shortcut) in &blocks {
            x = (x.apply(first)?.relu()?.apply(second)? + x.apply(&shortcut.as_ref())?)?.relu()?;
        }
        x.flatten_from(2)?.mean(2)?.apply(&classes)
    }))
}
