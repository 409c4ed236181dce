//! The workloads with gradients. candle's fused norms, softmax and rotation have none, so these
//! use the composed forms, as its own training examples do.

use candle_core::{D, DType, Module, Result, Tensor, Var};
use candle_nn::ops::{layer_norm_slow, rms_norm_slow, softmax};
use candle_nn::rotary_emb::rope_slow;
use candle_nn::{AdamW, Linear, Optimizer, loss};

use crate::{CPU, Step, ids, merge_heads, noise, rotary, split_heads};

#[derive(Default)]
struct Params(Vec<Var>);

impl Params {
    fn add(&mut self, value: Tensor) -> Result<Tensor> {
        let var = Var::from_tensor(&value)?;
        self.0.push(var.clone());
        Ok(var.into_inner())
    }

    fn linear(&mut self, inputs: usize, outputs: usize) -> Result<Linear> {
        let bias = self.add(Tensor::zeros(outputs, DType::F32, CPU)?)?;
        Ok(Linear::new(self.add(noise(&[outputs, inputs], 0.02)?)?, Some(bias)))
    }

    fn norm(&mut self, width: usize) -> Result<impl Fn(&Tensor) -> Result<Tensor> + use<>> {
        let gain = self.add(Tensor::ones(width, DType::F32, CPU)?)?;
        let shift = self.add(gain.zeros_like()?)?;
        Ok(move |x: &Tensor| layer_norm_slow(x, &gain, &shift, 1e-5))
    }

    fn train(self, clip: bool, loss: impl Fn() -> Result<Tensor> + 'static) -> Result<Step> {
        let mut optimizer = AdamW::new_lr(self.0.clone(), 3e-4)?;
        Ok(Box::new(move || {
            let loss = loss()?;
            let mut grads = loss.backward()?;
            if clip {
                let own: Vec<_> =
                    self.0.iter().filter_map(|var| Some((var, grads.remove(var)?))).collect();
                let squares = own.iter().map(|(_, grad)| grad.sqr()?.sum_all()?.to_scalar::<f32>());
                let scale = (1.0 / (squares.sum::<Result<f32>>()?.sqrt() + 1e-6)).min(1.0);
                for (var, grad) in own {
                    grads.insert(var, (grad * f64::from(scale))?);
                }
            }
            optimizer.step(&grads)?;
            Ok(loss)
        }))
    }
}

fn causal_mask(length: usize) -> Result<Tensor> {
    let bias = |i: usize| if i % length > i / length { f32::NEG_INFINITY } else { 0.0 };
    Tensor::from_iter((0..length * length).map(bias), CPU)?.reshape((length, length))
}

fn attend(q: &Tensor, k: &Tensor, v: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let scores = (q * 0.125)?.matmul(&k.t()?)?.broadcast_add(mask)?;
    merge_heads(&softmax(&scores, D::Minus1)?.matmul(v)?)
}

pub fn head() -> Result<Step> {
    let mut params = Params::default();
    let layers = [params.linear(768, 256)?, params.linear(256, 256)?, params.linear(256, 1)?];
    let (x, y) = (noise(&[64, 768], 1.0)?, noise(&[64, 1], 1.0)?);
    params.train(false, move || {
        let hidden = x.apply(&layers[0])?.gelu_erf()?.apply(&layers[1])?.gelu_erf()?;
        loss::mse(&hidden.apply(&layers[2])?, &y)
    })
}

pub fn gpt_mini() -> Result<Step> {
    let (mut params, mut blocks) = (Params::default(), Vec::new());
    let (tokens, positions) =
        (params.add(noise(&[128, 384], 0.02)?)?, params.add(noise(&[256, 384], 0.02)?)?);
    for _ in 0..6 {
        let attention = (params.norm(384)?, params.linear(384, 1152)?, params.linear(384, 384)?);
        blocks.push((
            attention,
            params.norm(384)?,
            params.linear(384, 1536)?,
            params.linear(1536, 384)?,
        ));
    }
    let (norm, mask) = (params.norm(384)?, causal_mask(256)?);
    let (text, targets) = (ids(&[512], 128)?, ids(&[512], 128)?);
    params.train(true, move || {
        let mut x = tokens.embedding(&text)?.reshape((2, 256, 384))?.broadcast_add(&positions)?;
        for ((norm1, qkv, proj), norm2, up, down) in &blocks {
            let parts = norm1(&x)?.apply(qkv)?.chunk(3, 2)?;
            let heads = |part: usize| split_heads(&parts[part], 6);
            x = (x + attend(&heads(0)?, &heads(1)?, &heads(2)?, &mask)?.apply(proj)?)?;
            x = (norm2(&x)?.apply(up)?.gelu()?.apply(down)? + x)?;
        }
        loss::cross_entropy(&norm(&x)?.flatten_to(1)?.matmul(&tokens.t()?)?, &targets)
    })
}

pub fn lora() -> Result<Step> {
    let frozen = |inputs, outputs| noise(&[outputs, inputs], 0.02).map(|w| Linear::new(w, None));
    let (mut params, mut blocks) = (Params::default(), Vec::new());
    let mut factor = |inputs, outputs| {
        params.add(noise(&[outputs, inputs], 0.02)?).map(|w| Linear::new(w, None))
    };
    for _ in 0..30 {
        let adapters = [[factor(576, 16)?, factor(16, 576)?], [factor(576, 16)?, factor(16, 192)?]];
        blocks.push((
            adapters,
            frozen(576, 960)?,
            frozen(576, 576)?,
            frozen(576, 3072)?,
            frozen(1536, 576)?,
        ));
    }
    let (table, gain) = (frozen(576, 49152)?, Tensor::ones(576, DType::F32, CPU)?);
    let (mask, (cos, sin)) = (causal_mask(128)?, rotary(128)?);
    let (text, targets) = (ids(&[128], 49152)?, ids(&[128], 49152)?);
    params.train(true, move || {
        let norm = |x: &Tensor| rms_norm_slow(x, &gain, 1e-5);
        let rotated = |x: &Tensor, heads| rope_slow(&split_heads(x, heads)?, &cos, &sin);
        let repeated = |x: Tensor| Tensor::cat(&[&x; 3], 2)?.reshape((1, 9, 128, 64));
        let mut x = table.weight().embedding(&text)?.unsqueeze(0)?;
        for ([for_q, for_v], qkv, out, gate_up, down) in &blocks {
            let h = norm(&x)?;
            let change = |[a, b]: &[Linear; 2]| h.apply(a)?.apply(b)? * 2.0;
            let parts = h.apply(qkv)?;
            let q = rotated(&(parts.narrow(2, 0, 576)? + change(for_q)?)?, 9)?;
            let k = repeated(rotated(&parts.narrow(2, 576, 192)?, 3)?)?;
            let v = repeated(split_heads(&(parts.narrow(2, 768, 192)? + change(for_v)?)?, 3)?)?;
            x = (x + attend(&q, &k, &v, &mask)?.apply(out)?)?;
            let halves = norm(&x)?.apply(gate_up)?.chunk(2, 2)?;
            x = (x + (halves[0].silu()? * &halves[1])?.apply(down)?)?;
        }
        loss::cross_entropy(&table.forward(&norm(&x)?.squeeze(0)?)?, &targets)
    })
}

pub fn mixer() -> Result<Step> {
    let leaf = |shape: &[usize]| Var::from_tensor(&noise(shape, 1.0)?);
    let (x, gate) = (leaf(&[1, 1024, 1024])?, leaf(&[1, 1024, 1024])?);
    let (scale, taps, upstream) =
        (leaf(&[1024])?, leaf(&[4, 1024])?, noise(&[1, 1024, 1024], 1.0)?);
    Ok(Box::new(move || {
        let normed = rms_norm_slow(&x, &scale, 1e-5)?.pad_with_zeros(1, 3, 0)?;
        let tap = |i| normed.narrow(1, i, 1024)?.broadcast_mul(&taps.get(i)?);
        let mixed = (1..4).try_fold(tap(0)?, |sum, i| sum + tap(i)?)?;
        let out = (x.as_tensor() + (mixed.silu()? * gate.as_tensor())?)?;
        (&out * &upstream)?.backward()?;
        Ok(out)
    }))
}
