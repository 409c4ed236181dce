//! Times three of the GPU workloads on burn's wgpu backend, as `gate` times ours. In this folder:
//! `cargo run --release -- head encoder decode-135m`.

mod data;
mod inference;
mod training;

use std::time::Instant;

use burn::tensor::wgpu::WgpuBackend;
use burn::tensor::{DType, Device, Tensor, capture};
use clap::{Parser, ValueEnum};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Queues a step, and gives its result.
type Step = Box<dyn FnMut() -> Tensor<2>>;

/// How many numbers are printed, of those that `expected.json` has for a workload.
const SHOWN: usize = 4;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    Head,
    Encoder,
    #[value(name = "decode-135m")]
    Decode,
}

#[derive(Parser)]
struct Options {
    #[arg(required = true)]
    workloads: Vec<Workload>,
    /// Runs `encoder` and `decode-135m` in f16
    #[arg(long)]
    f16: bool,
    /// Also times those two as captured graphs. AdamW counts its steps on the host, so `head` has none
    #[arg(long)]
    replay: bool,
    /// Writes attention as products and a softmax for burn to fuse, in place of its own operation
    #[arg(long)]
    composed_attention: bool,
    /// Further steps before the timing, in which burn settles on its kernels
    #[arg(long, default_value_t = 10)]
    warmup: u32,
    /// Steps in each of the seven timed batches [default: those of 0.15 s]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    steps: Option<u32>,
    /// Texts in the encoder's batch
    #[arg(long, default_value_t = 32)]
    texts: usize,
}

fn main() -> Outcome<()> {
    let options = Options::parse();
    let device = Device::wgpu_options().graphics_api(WgpuBackend::Vulkan).init()?;
    options.workloads.iter().try_for_each(|&workload| run(workload, &options, &device))
}

fn run(workload: Workload, options: &Options, device: &Device) -> Outcome<()> {
    let (start, trains) = (Instant::now(), workload == Workload::Head);
    let dtype = if options.f16 && !trains { DType::F16 } else { DType::F32 };
    let attend = if options.composed_attention { inference::composed } else { inference::fused };
    let mut step = match workload {
        Workload::Head => training::head(device),
        Workload::Encoder => inference::encoder(device, dtype, attend, options.texts),
        Workload::Decode => inference::decode(device, dtype, attend),
    };
    let first = match trains {
        true => (0..SHOWN).map(|_| Ok(samples(&step())?[0])).collect::<Outcome<_>>()?,
        false => samples(&step())?,
    };
    let identity = device.identity().ok_or("the adapter has no name")?;
    let name = workload.to_possible_value().ok_or("the workload has no name")?;
    // burn falls back on WGSL if the adapter lacks what its SPIR-V needs. WGSL has no bytes.
    let compiler = if device.supports_dtype(DType::U8) { "spirv" } else { "wgsl" };
    let report = |peer: &str, us: f64, result: &[f32]| {
        println!(
            r#"{{"workload": "{}", "peer": "{peer}", "us": {us:.1}, "device": {:?}, "compiler": "{compiler}", "dtype": "{dtype:?}", "seconds": {:.1}, "result": {result:?}}}"#,
            name.get_name(),
            identity.name,
            start.elapsed().as_secs_f64(),
        );
    };

    let us = microseconds(options, |steps| {
        // burn leaves out work whose result is dropped before it has run.
        let _results = Vec::from_iter((0..steps).map(|_| step()));
        Ok(device.sync()?)
    })?;
    report("burn", us, &first);

    if options.replay && !trains {
        let mut graph = capture(device, step);
        if !graph.is_hardware() {
            return Err("burn could not capture the step".into());
        }
        let us = microseconds(options, |steps| {
            for _ in 0..steps {
                // SAFETY: the step owns all of its tensors, and only this thread uses the device.
                unsafe { graph.replay() };
            }
            Ok(device.sync()?)
        })?;
        report("burn-replay", us, &samples(graph.output())?);
    }
    Ok(())
}

/// The median over seven batches of the wall time of a step. `run` queues steps and waits for them.
fn microseconds(options: &Options, mut run: impl FnMut(u32) -> Outcome<()>) -> Outcome<f64> {
    let mut per_step = |steps: u32| {
        let start = Instant::now();
        run(steps).map(|()| start.elapsed().as_secs_f64() * 1e6 / f64::from(steps))
    };
    per_step(options.warmup)?;
    let steps = match options.steps {
        Some(steps) => steps,
        None => ((150_000.0 / per_step(3)?) as u32).max(2),
    };
    let mut times = (0..7).map(|_| per_step(steps)).collect::<Outcome<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[3])
}

/// The first of 32 evenly spaced elements.
fn samples(result: &Tensor<2>) -> Outcome<Vec<f32>> {
    let values = result.try_to_vec_as::<f32>()?;
    if !values.iter().all(|value| value.is_finite()) {
        return Err("a result is not finite".into());
    }
    Ok((0..SHOWN).map(|at| values[at * (values.len() - 1) / 31]).collect())
}
