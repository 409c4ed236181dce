//! What can be timed. Each subject keeps its data as state, so its entry points take no arguments:
//! `step` does the work, and `digest` sums up what it left, for comparing variants.

use tensorweld::__private::named_slots;
use tensorweld::models::gpt::{Config, Gpt};
use tensorweld::models::{bert, llama, resnet};
use tensorweld::nn::{Linear, MixtureOfExperts};
use tensorweld::optim::AdamW;
use tensorweld::prelude::*;
use tensorweld_benches::model::{self, descend};
use tensorweld_ir::rewrite::Rules;
use tensorweld_ir::{Module, Precision, Recording};

use crate::job::Job;
use crate::{Result, sparse};

/// A subject's step, and the tensors that it changes.
type Step = (Box<dyn Fn()>, Vec<Buffer>);

type Subject = fn(&mut Setup) -> Step;

macro_rules! zoo_subjects {
    ($($name:ident: $precision:ident, $library:ident::$net:ident $arguments:tt, $x:tt, $y:tt, $below:tt;)*) => {
        /// Each one's name and precision.
        const ZOO: &[(&str, &str, Subject)] = &[$((stringify!($name), stringify!($precision), |state| {
            let net = state.keep(tensorweld_benches::zoo::$library::$net::new $arguments);
            let optimizer = state.keep(AdamW::new(net.params()));
            let [x, y] = [zoo_subjects!(@ state, $x, $below), zoo_subjects!(@ state, $y, $below)];
            let result = state.normal(DType::F32, ());
            let step = move || {
                let loss = net.loss(x.get(), y.get()).to_dtype(DType::F32);
                optimizer.step(loss.backward(), 3e-4);
                result.set(loss);
            };
            (Box::new(step), vec![result])
        })),*];
    };
    (@ $state:ident, [f32; $($size:tt),*], $below:tt) => { $state.normal(DType::F32, [$($size),*]) };
    (@ $state:ident, [i64; $($size:tt),*], $below:tt) => { $state.tokens($below, [$($size),*]) };
}

tensorweld_benches::with_zoo!(gpu, zoo_subjects);

/// `precision` is 0 for f32, 1 for tf32 or 2 for bf16, in place of the subject's own.
pub fn record(job: &Job) -> Result<Module> {
    let of_zoo = ZOO.iter().find(|(name, ..)| *name == job.subject);
    let precision = match of_zoo.map_or(&*job.subject, |(_, precision, _)| precision) {
        "bf16" | "gpt" | "lora" | "rules" => Precision::Bf16,
        "tf32" | "mlp" => Precision::Tf32,
        _ => Precision::F32,
    };
    let chosen = [Precision::F32, Precision::Tf32, Precision::Bf16]
        .get(job.get("precision", 3) as usize)
        .copied();
    let precision = chosen.unwrap_or(precision);
    let mut state = Setup { recording: Recording::begin(precision), slots: Vec::new() };
    let (step, results) = match &*job.subject {
        "product" => product(job, &mut state),
        "attention" => attention(job, &mut state),
        "linear_attention" => linear_attention(job, &mut state),
        "gpt" => gpt(job, &mut state),
        "mlp" => mlp(job, &mut state),
        "decode" => decode(job, &mut state),
        "experts" => experts(job, &mut state),
        "lora" => lora(job, &mut state),
        "resnet" => resnet(job, &mut state),
        "encoder" => encoder(job, &mut state),
        "mixer" => mixer(job, &mut state),
        "rules" => rules(job, &mut state)?,
        _ if let Some(operation) = sparse::operation(job) => alone(operation, job, &mut state),
        other => of_zoo.ok_or(format!("`{other}` is not a subject"))?.2(&mut state),
    };
    let Setup { mut recording, slots } = state;
    recording.name_state(vec![slots]);
    recording.begin_entry("step", job.subject != "resnet" || job.get("train", 0) == 1);
    step();
    recording.end_entry(&[]);
    recording.begin_entry("digest", false);
    let digests = results.iter().map(|result| {
        let values = result.get().to_dtype(DType::F32).reshape(-1);
        (values.abs() * (Tensor::arange(values.size(0)) % 13 + 1).to_dtype(DType::F32)).mean_all()
            / 7.0
    });
    recording.end_entry(&[Tensor::stack(digests, 0)]);
    Ok(recording.finish(vec![job.subject.clone()]).map_err(|mistakes| format!("{mistakes:?}"))?)
}

struct Setup {
    recording: Recording,
    slots: Vec<(String, tensorweld_ir::Slot)>,
}

impl Setup {
    fn keep<T: State>(&mut self, value: T) -> T {
        self.slots.extend(named_slots(1, &format!("s{}", self.slots.len()), &value));
        value
    }

    fn tokens(&mut self, vocab: usize, shape: impl Into<Shape>) -> Buffer {
        let tokens = (Tensor::rand(shape) * vocab as f64).to_dtype(DType::I64);
        self.keep(Buffer::new(tokens.minimum(vocab as i64 - 1)))
    }

    fn normal(&mut self, dtype: DType, shape: impl Into<Shape>) -> Buffer {
        self.keep(Buffer::new(Tensor::randn(shape).to_dtype(dtype)))
    }
}

/// `transposed` has a bit for each operand whose k is not its last axis. `siblings` products share
/// the left one. With a `precision` of 0 or 1, they are of f32.
fn product(job: &Job, state: &mut Setup) -> Step {
    let [m, n, k] = ["m", "n", "k"].map(|name| job.get(name, 4096));
    let flipped = [2, 1].map(|bit| job.get("transposed", 0) & bit != 0);
    let dtype = if job.get("precision", 2) < 2 { DType::F32 } else { DType::BF16 };
    let a = state.normal(dtype, if flipped[0] { (k, m) } else { (m, k) });
    let sibling = |_| {
        let b = state.normal(dtype, if flipped[1] { (k, n) } else { (n, k) });
        (b, state.normal(dtype, (m, n)))
    };
    let siblings: Vec<(Buffer, Buffer)> = (0..job.get("siblings", 1)).map(sibling).collect();
    let results = siblings.iter().map(|&(_, result)| result).collect();
    let step = move || {
        let a = if flipped[0] { a.get().t() } else { a.get() };
        for (b, result) in &siblings {
            result.set(a.matmul(if flipped[1] { b.get() } else { b.get().t() }));
        }
    };
    (Box::new(step), results)
}

/// Causal unless `causal=0`. A variant is set as in `window=1`: that, `documents`, `alibi`, `cap`, `bias`,
/// `buckets`, `dropout` or `written`. With a `precision` of 0 or 1, it is of f32. `backward=0` leaves out the gradients.
/// `chain` is a number of plain passes that each feed the next, and so share one copy of the result.
fn attention(job: &Job, state: &mut Setup) -> Step {
    let [batch, length, heads, width] =
        [("batch", 16), ("length", 1024), ("heads", 12), ("width", 64)]
            .map(|(name, default)| job.get(name, default));
    let dtype = if job.get("precision", 2) < 2 { DType::F32 } else { DType::BF16 };
    let [q, k, v, upstream, results @ ..] =
        [(); 8].map(|()| state.normal(dtype, (batch, length, heads, width)));
    let variants = ["window", "documents", "alibi", "cap", "bias", "buckets", "dropout", "written"];
    let variant = variants.into_iter().find(|name| job.get(name, 0) == 1);
    let side = if variant == Some("bias") { length } else { 1 };
    let learned =
        if variant == Some("buckets") { vec![32, heads] } else { vec![heads, side, side] };
    let [bias, d_bias] = [(); 2].map(|()| state.normal(DType::F32, learned.clone()));
    let document = Tensor::rand((batch, 1, length)).lt(1.0 / 512.0).cumsum(2);
    let (document, is_causal) = (state.keep(Buffer::new(document)), job.get("causal", 1) == 1);
    let (chain, is_backward) = (job.get("chain", 1), job.get("backward", 1) == 1);
    let step = move || {
        let [q, k, v, upstream] = [q, k, v, upstream].map(|tensor| tensor.get().transpose(1, 2));
        let (age, bias) =
            (Tensor::arange(length).unsqueeze(1) - Tensor::arange(length), bias.get());
        let score = |products: Tensor| {
            let scores = products / (width as f64).sqrt();
            let slopes = ((Tensor::arange(heads) + 1) * (-8.0 / heads as f64)).exp2();
            let [own, other] = [3, 2].map(|axis| document.get().unsqueeze(axis));
            let scores = match variant {
                Some("window") => scores.masked_fill(age.ge(512), f64::NEG_INFINITY),
                Some("documents") => scores.masked_fill(own.ne(other), f64::NEG_INFINITY),
                Some("alibi") => scores - slopes.reshape((heads, 1, 1)) * age,
                Some("cap") => (scores / 30.0).tanh() * 30.0,
                Some("bias") => scores + bias,
                Some("buckets") => {
                    let far = (age.maximum(1) / 16.0).log() * (16.0 / 8_f64.ln()) + 16.0;
                    let bucket =
                        age.lt(16).where_cond(age.maximum(0), far.to_dtype(DType::I64).minimum(31));
                    scores
                        + bias
                            .index_select(0, bucket.flatten(0, 1))
                            .t()
                            .unflatten(1, (length, length))
                }
                _ => scores,
            };
            if is_causal { scores.masked_fill(age.lt(0), f64::NEG_INFINITY) } else { scores }
        };
        let out = match variant {
            None if is_causal => (0..chain).fold(q, |q, _| q.causal_attention(k, v)),
            None => (0..chain).fold(q, |q, _| q.attention(k, v)),
            Some("written") => score(q.matmul(k.t())).softmax(-1).matmul(v),
            Some(own) => {
                q.attention_with(k, v, None, if own == "dropout" { 0.1 } else { 0.0 }, score)
            }
        };
        if !is_backward {
            return results[0].set(out.transpose(1, 2));
        }
        let [dq, dk, dv, of_bias] = grad((out * upstream).sum_all(), [q, k, v, bias]);
        for (result, value) in results.iter().zip([out, dq, dk, dv]) {
            result.set(value.transpose(1, 2));
        }
        if matches!(variant, Some("bias" | "buckets")) {
            d_bias.set(of_bias);
        }
    };
    (Box::new(step), results.into())
}

/// The delta rule, unless `delta=0`. With `backward=0` it resumes from a state and has no gradients.
fn linear_attention(job: &Job, state: &mut Setup) -> Step {
    let [batch, length, heads, width, values] =
        [("batch", 8), ("length", 2048), ("heads", 16), ("width", 128), ("values", 128)]
            .map(|(name, default)| job.get(name, default));
    let dtype = if job.get("precision", 2) < 2 { DType::F32 } else { DType::BF16 };
    let sides = (batch, length, job.get("groups", heads), width);
    let side = |()| (Tensor::randn(sides) / (width as f64).sqrt()).to_dtype(dtype);
    let [q, k, dq, dk] = [(); 4].map(side).map(|own| state.keep(Buffer::new(own)));
    let [v, upstream, out, dv] =
        [(); 4].map(|()| state.normal(dtype, (batch, length, heads, values)));
    let [steps, rates, d_steps, d_rates] =
        [(); 4].map(|()| state.normal(DType::F32, (batch, length, heads)));
    let last = state.normal(DType::F32, (batch, heads, values, width));
    let (corrects, is_backward) = (job.get("delta", 1) == 1, job.get("backward", 1) == 1);
    let step = move || {
        let given = [q, k, v, steps, rates].map(|own| own.get());
        let [q, k, v, steps, rates] = given.map(|own| own.transpose(1, 2));
        let (rates, first) =
            (corrects.then(|| rates.sigmoid()), (!is_backward).then(|| last.get()));
        let (mixed, next) = q.linear_attention(k, v, steps.sigmoid() * -0.1, rates, first);
        out.set(mixed.transpose(1, 2));
        if !is_backward {
            return last.set(next);
        }
        let gradients = grad((mixed.transpose(1, 2) * upstream.get()).sum_all(), given);
        [dq, dk, dv, d_steps, d_rates]
            .iter()
            .zip(gradients)
            .for_each(|(own, value)| own.set(value));
    };
    (Box::new(step), vec![out, dq, dk, dv, d_steps, d_rates])
}

fn gpt(job: &Job, state: &mut Setup) -> Step {
    let size = |name, default| job.get(name, default) as usize;
    let (vocab, context, width) = (size("vocab", 50304), size("length", 1024), size("width", 768));
    let dropout = job.get("dropout_percent", 0) as f64 / 100.0;
    let config =
        Config { vocab, context, layers: size("layers", 12), heads: width / 64, width, dropout };
    let net = state.keep(Gpt::new(config));
    let optimizer = state.keep(AdamW::new(net.params()));
    let tokens = [(); 2].map(|()| state.tokens(vocab, (size("batch", 16), context)));
    training(state, optimizer, move || net.loss(tokens[0].get(), tokens[1].get()))
}

fn training(state: &mut Setup, optimizer: AdamW, loss: impl Fn() -> Tensor + 'static) -> Step {
    let result = state.normal(DType::F32, ());
    (Box::new(move || result.set(descend(loss(), &optimizer))), vec![result])
}

fn mlp(job: &Job, state: &mut Setup) -> Step {
    let [batch, inputs, width] =
        [("batch", 64), ("inputs", 768), ("width", 256)].map(|(name, n)| job.get(name, n) as usize);
    let layers = [(inputs, width), (width, width), (width, 1)]
        .map(|(from, to)| state.keep(Linear::new(from, to)));
    let optimizer = state.keep(AdamW::new(layers.iter().flat_map(Linear::params)));
    let [x, y] = [inputs, 1].map(|width| state.normal(DType::F32, (batch, width)));
    let result = state.normal(DType::F32, ());
    let step = move || {
        let hidden = layers[1].forward(layers[0].forward(x.get()).gelu()).gelu();
        let loss = layers[2].forward(hidden).mse_loss(y.get());
        optimizer.step(loss.backward(), 3e-4);
        result.set(loss);
    };
    (Box::new(step), vec![result])
}

/// The program for one group of rewrite rules, by its number.
fn rules(job: &Job, state: &mut Setup) -> Result<Step> {
    let group = Rules::ALL.get(job.get("group", 0) as usize).ok_or("there is no such group")?;
    let (shapes, program) = tensorweld_benches::program_for(*group);
    let inputs =
        Vec::from_iter(shapes.iter().map(|shape| state.normal(DType::F32, shape.to_vec())));
    let results = move || program(&Vec::from_iter(inputs.iter().map(|input| input.get())));
    let kept = Vec::from_iter(results().iter().map(|own| state.normal(own.dtype(), own.shape())));
    let buffers = kept.clone();
    Ok((
        Box::new(move || buffers.iter().zip(results()).for_each(|(buffer, own)| buffer.set(own))),
        kept,
    ))
}

fn alone(operation: sparse::Operation, job: &Job, state: &mut Setup) -> Step {
    let shape = (job.get("rows", 1), job.get("length", 32768));
    let (x, ids) =
        (state.normal(DType::F32, shape), state.tokens(job.get("below", 32) as usize, shape));
    let run = move || operation(x.get(), ids.get());
    let result = state.keep(Buffer::new(run().zeros_like()));
    (Box::new(move || result.set(run())), vec![result])
}

fn mixer(job: &Job, state: &mut Setup) -> Step {
    let width = job.get("width", 2048);
    let shape = (job.get("batch", 8), job.get("length", 2048), width);
    let [x, gate, upstream, out, dx, d_gate] = [(); 6].map(|()| state.normal(DType::BF16, shape));
    let [scale, d_scale] = [(); 2].map(|()| state.normal(DType::F32, width));
    let [taps, d_taps] = [(); 2].map(|()| state.normal(DType::F32, (4, width)));
    let results = vec![out, dx, d_gate, d_scale, d_taps];
    let step = move || {
        let made = model::mixer(x.get(), gate.get(), scale.get(), taps.get(), upstream.get());
        let values = <[Tensor; 5]>::from(made);
        for (result, value) in [out, dx, d_gate, d_scale, d_taps].iter().zip(values) {
            result.set(value);
        }
    };
    (Box::new(step), results)
}

/// A bf16 Llama, by default of SmolLM2-135M's shape.
fn llama(job: &Job) -> llama::Llama {
    let size = |name, default| job.get(name, default) as usize;
    let net = llama::Llama::new(llama::Config {
        vocab: size("vocab", 49152),
        layers: size("layers", 30),
        width: size("width", 576),
        heads: size("width", 576) / size("head_width", 64),
        kv_heads: size("kv_heads", 3),
        head_width: size("head_width", 64),
        hidden: size("hidden", 1536),
        eps: 1e-5,
        rope_base: 1e5,
        rope_scaling: None,
        tied: true,
    });
    net.to_dtype(DType::BF16);
    if let Some(format) = quantization(job) {
        net.quantize(format);
    }
    net
}

/// `format` counts through [`Quantization::ALL`], from one.
fn quantization(job: &Job) -> Option<Quantization> {
    Quantization::ALL.get((job.get("format", 0) as usize).wrapping_sub(1)).copied()
}

fn decode(job: &Job, state: &mut Setup) -> Step {
    let net = state.keep(llama(job));
    let (batch, length) = (job.get("batch", 1) as usize, job.get("length", 1));
    let cache = state.keep(net.cache(batch, job.get("capacity", 1024) as usize));
    let ids = state.tokens(net.config.vocab, (batch, length));
    let position = state.keep(Buffer::new(Tensor::full((), job.get("position", 512))));
    let step = move || {
        let hidden = net.hidden_cached(ids.get(), &cache, position.get());
        ids.set(net.logits(hidden.narrow(1, length - 1, 1)).argmax(-1).expand((batch, length)));
    };
    (Box::new(step), vec![ids])
}

/// `layers` bf16 mixtures of experts, by default of Qwen3-30B-A3B's shape, on a few `tokens`.
fn experts(job: &Job, state: &mut Setup) -> Step {
    let size = |name, default| job.get(name, default) as usize;
    let width = size("width", 2048);
    let layer = |_| {
        let own =
            MixtureOfExperts::new(width, size("hidden", 768), size("experts", 128), size("top", 8));
        own.to_dtype(DType::BF16);
        if let Some(format) = quantization(job) {
            own.experts.gate_up_proj.quantize(format);
            own.experts.down_proj.quantize(format);
        }
        state.keep(own)
    };
    let layers = Vec::from_iter((0..size("layers", 4)).map(layer));
    let [x, result] = [(); 2].map(|()| state.normal(DType::BF16, (size("tokens", 1), width)));
    let step = move || result.set(layers.iter().fold(x.get(), |x, layer| x + layer.forward(x)));
    (Box::new(step), vec![result])
}

fn lora(job: &Job, state: &mut Setup) -> Step {
    let mut net = llama(job);
    net.freeze();
    for block in &mut net.model.layers {
        block.self_attn.q_proj.add_lora(16, 32.0);
        block.self_attn.v_proj.add_lora(16, 32.0);
    }
    let net = state.keep(net);
    let adapters = net
        .model
        .layers
        .iter()
        .flat_map(|block| [&block.self_attn.q_proj, &block.self_attn.v_proj]);
    let optimizer = state.keep(AdamW::new(
        adapters.flat_map(|layer| layer.lora.iter().flat_map(|lora| [lora.a, lora.b])),
    ));
    let shape = (job.get("batch", 4), job.get("length", 512));
    let tokens = [(); 2].map(|()| state.tokens(net.config.vocab, shape));
    training(state, optimizer, move || net.loss(tokens[0].get(), tokens[1].get()))
}

fn encoder(job: &Job, state: &mut Setup) -> Step {
    let size = |name, default| job.get(name, default) as usize;
    let (width, context, batch) = (size("width", 384), size("length", 128), size("batch", 32));
    let net = bert::Bert::new(bert::Config {
        vocab: 30522,
        context,
        segments: 2,
        layers: size("layers", 6),
        heads: size("heads", 12),
        width,
        hidden: 4 * width,
        eps: 1e-12,
        dropout: 0.0,
    });
    net.to_dtype(DType::BF16);
    let (net, ids) = (state.keep(net), state.tokens(30522, (batch, context)));
    let lengths = (Tensor::rand((batch, 1)) * 0.25 + 0.75) * context as f64;
    let keep = state.keep(Buffer::new(Tensor::arange(context).to_dtype(DType::F32).lt(lengths)));
    let result = state.normal(DType::BF16, (batch, width));
    (Box::new(move || result.set(net.embed(ids.get(), keep.get()))), vec![result])
}

fn resnet(job: &Job, state: &mut Setup) -> Step {
    let net = resnet::ResNet::new(resnet::Config::standard(job.get("layers", 18) as usize, 1000));
    net.to_dtype(DType::BF16);
    let (net, batch) = (state.keep(net), job.get("batch", 32));
    let images = state.normal(DType::BF16, (batch, 224, 224, 3));
    let result = state.normal(DType::BF16, (batch, 1000));
    let logits = move |net: &resnet::ResNet| net.forward(images.get().permute([0, 3, 1, 2]));
    if job.get("train", 0) == 1 {
        let (optimizer, labels) = (state.keep(AdamW::new(net.params())), state.tokens(1000, batch));
        return training(state, optimizer, move || logits(&net).cross_entropy(labels.get()));
    }
    (Box::new(move || result.set(logits(&net))), vec![result])
}
