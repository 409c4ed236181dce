//! Times the CPU workloads in candle, as `peers/measure.py` times the others:
//! `cargo run --release --package tensorweld-candle-peer -- head mixer`.

mod inference;
mod training;

use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor, bail};

type Step = Box<dyn FnMut() -> Result<Tensor>>;

const CPU: &Device = &Device::Cpu;

fn main() -> Result<()> {
    for name in std::env::args().skip(1) {
        let mut step = match name.as_str() {
            "head" => training::head(),
            "gpt-mini" => training::gpt_mini(),
            "lora" => training::lora(),
            "mixer" => training::mixer(),
            "decode-135m" => inference::decode(),
            "encoder" => inference::encoder(),
            "resnet18" => inference::resnet18(),
            _ => bail!("there is no workload named {name}"),
        }?;
        if !step()?.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()?.is_finite() {
            bail!("the result of {name} is not finite");
        }
        let mut per_step = |steps: u32| -> Result<f64> {
            let start = Instant::now();
            (0..steps).try_for_each(|_| step().map(drop))?;
            Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(steps))
        };
        let steps = ((150_000.0 / per_step(3)?) as u32).max(2);
        let mut times: Vec<f64> = (0..7).map(|_| per_step(steps)).collect::<Result<_>>()?;
        times.sort_by(f64::total_cmp);
        println!(r#"{{"workload": "{name}", "peer": "candle", "us": {:.1}}}"#, times[3]);
    }
    Ok(())
}

fn noise(shape: &[usize], deviation: f32) -> Result<Tensor> {
    Tensor::randn(0.0, deviation, shape, CPU)
}

fn ids(shape: &[usize], vocab: usize) -> Result<Tensor> {
    Tensor::rand(0.0, vocab as f32 - 1.0, shape, CPU)?.to_dtype(DType::U32)
}

/// `[batch, length, width]` to `[batch, heads, length, width / heads]`.
fn split_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    let (batch, length, width) = x.dims3()?;
    x.reshape((batch, length, heads, width / heads))?.transpose(1, 2)?.contiguous()
}

fn merge_heads(x: &Tensor) -> Result<Tensor> {
    x.transpose(1, 2)?.flatten_from(2)
}

/// The cosines and sines of SmolLM2's rotary positions.
fn rotary(length: usize) -> Result<(Tensor, Tensor)> {
    let angle = |i: usize| (i / 32) as f32 / 1e5f32.powf((i % 32) as f32 / 32.0);
    let angles = Tensor::from_iter((0..length * 32).map(angle), CPU)?.reshape((length, 32))?;
    Ok((angles.cos()?, angles.sin()?))
}
