//! Trains a byte-level GPT on a text, prints a sample, and ends with its best validation loss.
//!
//! ```text
//! cargo run --release --example char_gpt -- --text shakespeare.txt --size small
//! ```

use std::error::Error;
use std::f64::consts::PI;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use gpt::{Model, Size};
use indicatif::{ProgressBar, ProgressStyle};
use tensorweld::{Builder, Device, model};

/// What is learnt when no text is given: the source of some of Tensorweld's own layers.
const DEFAULT_TEXT: &str = concat!(
    include_str!("../src/library/nn/attention.rs"),
    include_str!("../src/library/nn/conv.rs"),
    include_str!("../src/library/optim/adam.rs"),
    include_str!("../src/library/optim/momentum.rs"),
    include_str!("../src/library/nn/linear.rs"),
    include_str!("../src/library/nn/norm.rs"),
    include_str!("../src/library/models/gpt.rs"),
);
const DEFAULT_TEXT_STEPS: usize = 400;
const STEPS_PER_VALIDATION: usize = 250;
/// Reading a loss waits for the device, so it is done only now and then.
const STEPS_PER_REPORT: usize = 10;

/// Trains a byte-level GPT.
#[derive(Parser)]
struct Options {
    /// The text to learn [default: some of Tensorweld's source]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    #[arg(long, value_enum, default_value = "small")]
    size: Size,
    /// [default: 2000 for small and 3000 for mini, or 400 without --text]
    #[arg(long)]
    steps: Option<usize>,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// auto, cpu, cuda, cuda:N, or remote://HOST:PORT with the `remote` feature
    #[arg(long, default_value = "auto")]
    device: String,
    /// Saves the run here at each validation, and resumes it if the file exists
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// The windows in each process's step [default and most: 12 for small and 64 for mini]
    #[arg(long)]
    batch: Option<usize>,
    /// How many bytes of text to write at the end
    #[arg(long, value_name = "BYTES", default_value_t = 300)]
    sample: usize,
    /// Trains as one rank of a job that mpirun or Slurm started; needs the `mpi` or `nccl` feature
    #[arg(long)]
    distributed: bool,
    /// Serves the model at HOST:PORT, or at PORT on loopback, to clients with the same
    /// TENSORWELD_TOKEN; needs the `remote` feature
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["distributed", "checkpoint", "text"])]
    serve: Option<String>,
    /// Serves with TLS, from these PEM files
    #[arg(long, num_args = 2, value_names = ["CERTIFICATE", "KEY"], requires = "serve")]
    tls: Vec<PathBuf>,
}

/// This process's part of each step's windows.
struct Shard {
    rank: usize,
    ranks: usize,
}

#[model]
mod gpt {
    use tensorweld::models::gpt::{Config, Gpt};
    use tensorweld::{optim::AdamW, prelude::*};

    #[derive(Clone, Copy, clap::ValueEnum)]
    pub enum Size {
        /// 4 layers, 128 wide, in f32: minutes on a CPU
        Small,
        /// 6 layers, 384 wide, in bf16: for a GPU
        #[model(precision = bf16)]
        Mini,
    }

    pub struct Recipe {
        /// The most windows in a step. A window is `context + 1` bytes.
        pub batch: Dim,
        pub context: Dim,
        pub steps: usize,
    }

    const SMALL_B: Dim = Dim::up_to(12);
    const SMALL_T: Dim = Dim::up_to(64);
    const MINI_B: Dim = Dim::up_to(64);
    const MINI_T: Dim = Dim::up_to(256);

    impl Size {
        pub fn recipe(self) -> Recipe {
            match self {
                Size::Small => Recipe { batch: SMALL_B, context: SMALL_T, steps: 2000 },
                Size::Mini => Recipe { batch: MINI_B, context: MINI_T, steps: 3000 },
            }
        }
    }

    /// The lowest validation loss so far, kept here so that checkpoints have it.
    type Best = Buffer;

    #[init]
    fn init(size: Size) -> (Gpt, AdamW, Best, Recipe) {
        let (layers, heads, width, dropout) = match size {
            Size::Small => (4, 4, 128, 0.0),
            Size::Mini => (6, 6, 384, 0.2),
        };
        let context = size.recipe().context.bound();
        let gpt = Gpt::new(Config { vocab: 256, context, layers, heads, width, dropout });
        let optimizer = AdamW::new(gpt.params()).betas(0.9, 0.99).weight_decay(0.1);
        (gpt, optimizer, Buffer::new(Tensor::full((), f64::INFINITY)), size.recipe())
    }

    fn loss_of(gpt: &Gpt, windows: Tensor) -> Tensor {
        let context = windows.size(1) - 1;
        gpt.loss(windows.narrow(1, 0, context), windows.narrow(1, 1, context))
    }

    #[train]
    fn learn(
        gpt: &Gpt,
        optimizer: &AdamW,
        recipe: &Recipe,
        windows: Tensor![u8; recipe.batch, recipe.context.bound() + 1],
        lr: Tensor![f32],
    ) -> Tensor {
        let loss = loss_of(gpt, windows);
        optimizer.step(loss.backward().all_reduce().clip_norm(1.0), lr);
        loss.all_reduce()
    }

    #[forward]
    fn loss(
        gpt: &Gpt,
        recipe: &Recipe,
        windows: Tensor![u8; recipe.batch, recipe.context.bound() + 1],
    ) -> Tensor {
        loss_of(gpt, windows)
    }

    #[forward]
    fn next_byte(gpt: &Gpt, recipe: &Recipe, context: Tensor![u8; 1, recipe.context]) -> Tensor {
        gpt.logits(gpt.hidden(context).select(1, -1)).sample(0.8).to_dtype(DType::U8)
    }
}

impl Size {
    fn batch(self) -> usize {
        self.recipe().batch.bound()
    }

    fn context(self) -> usize {
        self.recipe().context.bound()
    }
}

fn main() -> ExitCode {
    start(&Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn start(options: &Options) -> Result<(), Box<dyn Error>> {
    let builder = Model::builder(options.size).seed(options.seed);
    if let Some(address) = &options.serve {
        return serve(builder, address, options);
    }
    if !options.distributed {
        return run(builder, &options.device.parse()?, &Shard { rank: 0, ranks: 1 }, options);
    }
    #[cfg(feature = "mpi")]
    {
        let ranks = tensorweld::Ranks::join()?;
        let device = if options.device == "auto" { ranks.device() } else { options.device.parse() };
        let shard = Shard { rank: ranks.rank(), ranks: ranks.count() };
        run(builder.ranks(&ranks), &device?, &shard, options)?;
        Ok(ranks.finish()?)
    }
    #[cfg(not(feature = "mpi"))]
    Err("--distributed needs `--features mpi`, or `--features nccl` for GPUs".into())
}

#[cfg(feature = "remote")]
fn serve(builder: Builder<Model>, address: &str, options: &Options) -> Result<(), Box<dyn Error>> {
    let device: Device = options.device.parse()?;
    let server = tensorweld::remote::Server::new(builder, &device).address(address);
    let (server, secure) = match &options.tls[..] {
        [.., certificate, key] => (server.tls(certificate, key), "s"),
        _ => (server, ""),
    };
    let serving = server.start()?;
    let address = serving.address();
    println!("serving {device:?} as remote{secure}://{address}");
    println!("watch it at http{secure}://{address}/");
    serving.wait()
}

#[cfg(not(feature = "remote"))]
fn serve(_: Builder<Model>, _: &str, _: &Options) -> Result<(), Box<dyn Error>> {
    Err("--serve needs `--features remote`".into())
}

fn run(
    builder: Builder<Model>,
    device: &Device,
    shard: &Shard,
    options: &Options,
) -> Result<(), Box<dyn Error>> {
    let size = options.size;
    if options.batch.is_some_and(|batch| batch == 0 || batch > size.batch()) {
        return Err(format!("this size takes a batch of 1 to {}", size.batch()).into());
    }
    let (text, usual_steps) = match &options.text {
        Some(path) => {
            let text =
                std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
            (text, size.recipe().steps)
        }
        None => (DEFAULT_TEXT.into(), DEFAULT_TEXT_STEPS),
    };
    let (learnt, held) = text.split_at(text.len() * 9 / 10);
    if held.len() <= size.context() {
        let (length, least) = (text.len(), 10 * size.context() + 1);
        return Err(format!("the text has {length} bytes, and this size needs {least}").into());
    }

    eprintln!("device {device}: {}", device.name());
    let mut model = builder.build(device)?;
    if let Some(path) = options.checkpoint.as_ref().filter(|path| path.exists()) {
        model.load_state(path)?;
        eprintln!("resuming from {}", path.display());
    }
    train(&mut model, learnt, held, options.steps.unwrap_or(usual_steps), shard, options)?;
    if shard.rank > 0 {
        return Ok(model.sync()?);
    }

    let best = validate(&mut model, size, held)?.min(model.get("Best")?.item()?);
    println!("{}", sample(&mut model, size, options.sample)?);
    println!("val_loss {best:.4}");
    Ok(())
}

fn train(
    model: &mut Model,
    learnt: &[u8],
    held: &[u8],
    steps: usize,
    shard: &Shard,
    options: &Options,
) -> Result<(), Box<dyn Error>> {
    let size = options.size;
    let taken = usize::try_from(model.get::<i64>("AdamW.steps")?.item()?)?;
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg} eta {eta}")?;
    let bar = ProgressBar::new(steps as u64).with_style(style).with_position(taken as u64);
    let (rows, mut start, mut tokens) = (options.batch.unwrap_or(size.batch()), Instant::now(), 0);
    for step in taken + 1..=steps {
        let windows =
            batch(size, learnt, options.seed, step, shard.rank * rows..(shard.rank + 1) * rows);
        let loss = model.learn(&windows, rate(step, steps))?;
        // The first rank reports, validates and saves for all.
        if shard.rank > 0 {
            continue;
        }
        tokens += shard.ranks * rows * size.context();
        let validates = step % STEPS_PER_VALIDATION == 0 || step == steps;
        if step % STEPS_PER_REPORT == 0 || validates {
            let loss = loss.item()?;
            let speed = tokens as f64 / start.elapsed().as_secs_f64();
            bar.set_message(format!("loss {loss:.3}, {speed:.0} tokens/s"));
            bar.set_position(step as u64);
        }
        if validates {
            let validation = validate(model, size, held)?;
            let best = validation.min(model.get("Best")?.item()?);
            model.set::<f32>("Best", best)?;
            let line = format!("step {step}: {}, validation loss {validation:.4}", bar.message());
            bar.suspend(|| eprintln!("{line}"));
            if let Some(path) = &options.checkpoint {
                model.save_state(path)?;
            }
            (start, tokens) = (Instant::now(), 0);
        }
    }
    bar.finish_and_clear();
    Ok(())
}

/// A warm-up of 100 steps, and half a cosine wave from 1e-3 to 1e-4.
fn rate(step: usize, steps: usize) -> f32 {
    let cosine = 0.5 * (1.0 + (PI * step as f64 / steps as f64).cos());
    ((step as f64 / 100.0).min(1.0) * (1e-4 + 9e-4 * cosine)) as f32
}

/// Random windows that depend only on the seed and the step, so that a resumed run sees the same.
fn batch(size: Size, text: &[u8], seed: u64, step: usize, rows: Range<usize>) -> Vec<u8> {
    let window = |row: usize| {
        let mut hasher = DefaultHasher::new();
        (seed, step, row).hash(&mut hasher);
        let start = hasher.finish() % (text.len() - size.context()) as u64;
        &text[start as usize..][..=size.context()]
    };
    rows.flat_map(window).copied().collect()
}

/// The mean loss over all of `text`.
fn validate(model: &mut Model, size: Size, text: &[u8]) -> tensorweld::Result<f32> {
    let windows: Vec<&[u8]> = text.windows(size.context() + 1).step_by(size.context()).collect();
    let mut total = 0.0;
    for batch in windows.chunks(size.batch()) {
        total += f64::from(model.loss(batch.concat())?.item()?) * batch.len() as f64;
    }
    Ok((total / windows.len() as f64) as f32)
}

fn sample(model: &mut Model, size: Size, length: usize) -> tensorweld::Result<String> {
    let mut bytes = vec![b'\n'];
    for _ in 0..length {
        let context = &bytes[bytes.len().saturating_sub(size.context())..];
        bytes.push(model.next_byte(context)?.item()?);
    }
    // An untrained model draws control bytes, which would upset a terminal.
    let is_shown = |c: &char| !c.is_control() || matches!(c, '\n' | '\t');
    Ok(String::from_utf8_lossy(&bytes).chars().filter(is_shown).collect())
}
