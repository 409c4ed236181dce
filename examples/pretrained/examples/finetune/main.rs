//! Fine-tunes ResNet-18 on a folder of pictures that has one subfolder for each class.
//!
//! ```text
//! cargo run --release --example finetune -- pictures --output run
//! ```
//!
//! `run` gets the best weights, the classes' names and a plot of the loss. The same command resumes.

mod folder;
mod picture;
mod plot;
mod progress;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use folder::{Folder, Sample};
use indicatif::{ProgressBar, ProgressStyle};
use progress::{Epoch, Progress, Settings};
use rayon::prelude::*;
use tensorweld::data::{Batch, Batches, prefetch};
use tensorweld::{Array, Device, Mapping, model};
use tensorweld_pretrained::{Result, Source};
use tuner::{MOST_PICTURES, Model, SIDE};

const RESNET18: &str = "timm/resnet18.a1_in1k";
/// The most work that an interruption loses.
const TIME_BETWEEN_SAVES: Duration = Duration::from_secs(60);
/// Reading a loss waits for the device, so it is done only now and then.
const STEPS_PER_REPORT: usize = 4;

#[model]
mod tuner {
    use tensorweld::models::resnet::{Config, ResNet};
    use tensorweld::{optim::AdamW, prelude::*};

    pub const CONFIG: &str = include_str!("../../configs/resnet18.json");
    pub const SIDE: usize = 224;
    pub const MOST_PICTURES: usize = 32;
    /// The head has this many rows, of which a folder's classes use the first.
    pub const MOST_CLASSES: usize = 1000;
    const B: Dim = Dim::up_to(MOST_PICTURES);

    #[init]
    fn init() -> (ResNet, AdamW) {
        let config = Config::from_json(&Json::parse(CONFIG));
        let net = ResNet::new(Config { classes: MOST_CLASSES, ..config });
        let head = net.fc.params();
        let body = net.params().into_iter().filter(|param| !head.contains(param));
        // The head starts from nothing, and so has further to go.
        let optimizer = AdamW::new(body).group(net.fc.params()).lr_scale(10.0);
        (net, optimizer)
    }

    /// The mean loss, and how many pictures get their own class.
    fn judge(net: &ResNet, pixels: Tensor, labels: Tensor, classes: Tensor) -> (Tensor, Tensor) {
        let mean = Tensor::from_values([0.485, 0.456, 0.406]);
        let deviation = Tensor::from_values([0.229, 0.224, 0.225]);
        let logits = net.forward(((pixels / 255.0 - mean) / deviation).movedim(-1, 1));
        let is_unused = Tensor::arange(MOST_CLASSES).ge(classes);
        let logits = logits.masked_fill(is_unused, f64::NEG_INFINITY);
        (logits.cross_entropy(labels), logits.argmax(-1).eq(labels).sum_all())
    }

    #[train]
    fn learn(
        net: &ResNet,
        optimizer: &AdamW,
        pixels: Tensor![u8; B, SIDE, SIDE, 3],
        labels: Tensor![i64; B],
        classes: Tensor![i64],
        rate: Tensor![f32],
    ) -> Tensor {
        let (loss, _) = judge(net, pixels, labels, classes);
        optimizer.step(loss.backward(), rate);
        loss
    }

    #[forward]
    fn evaluate(
        net: &ResNet,
        pixels: Tensor![u8; B, SIDE, SIDE, 3],
        labels: Tensor![i64; B],
        classes: Tensor![i64],
    ) -> (Tensor, Tensor) {
        judge(net, pixels, labels, classes)
    }
}

/// Fine-tunes ResNet-18 on your pictures.
#[derive(clap::Parser)]
struct Options {
    /// A folder with a subfolder of JPEG or PNG files for each class
    pictures: PathBuf,
    /// The folder for the results, from which a run resumes
    #[arg(long, default_value = "finetuned")]
    output: PathBuf,
    /// The most epochs
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    epochs: u16,
    /// Stops after this many epochs without a lower validation loss
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    patience: u16,
    /// The pictures in each step, at most 32
    #[arg(long, default_value_t = 16)]
    batch: usize,
    /// The learning rate; the new head's is ten times this
    #[arg(long, default_value_t = 1e-3)]
    rate: f32,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// A Hugging Face name or a folder, with timm's ResNet-18
    #[arg(long, default_value = RESNET18)]
    model: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: String,
}

/// A batch's pixels and labels, on the device.
type Loaded = (Array<u8>, Array<i64>);

/// Loads each batch while the one before is in use. Training pictures are cropped at random.
fn load(
    samples: &Arc<[Sample]>,
    batches: impl Iterator<Item = Batch> + Send + 'static,
    is_training: bool,
    device: &Device,
) -> Result<impl Iterator<Item = Result<Loaded>> + 'static> {
    let (samples, device) = (samples.clone(), device.clone());
    Ok(prefetch(batches.map(move |Batch { indices, seed, .. }| {
        let pixels = indices.par_iter().map(|&index| {
            let seed = is_training.then(|| seed.wrapping_add(index as u64));
            Ok(picture::crop(&picture::open(&samples[index].path)?, seed))
        });
        let pixels = pixels.collect::<Result<Vec<_>>>()?.concat();
        let labels = Vec::from_iter(indices.iter().map(|&index| samples[index].label));
        let shape = [labels.len(), SIDE, SIDE, 3];
        Ok((Array::new(&device, (pixels, shape))?, Array::new(&device, labels)?))
    }))?)
}

/// The mean loss and the accuracy on the pictures that are held out.
fn validate(model: &mut Model, folder: &Folder) -> Result<(f32, f32)> {
    let batches = Batches::new(folder.held_out.len(), MOST_PICTURES)?;
    let (steps, mut total, mut right) = (batches.per_epoch(), 0.0, 0);
    for batch in load(&folder.held_out, batches.take(steps), false, model.device())? {
        let (pixels, labels) = batch?;
        let (loss, hits) = model.evaluate(pixels, &labels, folder.classes.len() as i64)?;
        total += loss.item()? * labels.shape()[0] as f32;
        right += hits.item()?;
    }
    let count = folder.held_out.len() as f32;
    Ok((total / count, right as f32 / count))
}

/// Takes the steps that are left of the current epoch.
fn train(
    model: &mut Model,
    folder: &Folder,
    progress: &mut Progress,
    options: &Options,
) -> Result<()> {
    // Batch norm would learn little from a last batch of one or two pictures.
    let size = options.batch.min(folder.learnt.len());
    let batches = Batches::new(folder.learnt.len(), size)?.shuffle(options.seed).drop_last()?;
    let (length, taken) = (batches.per_epoch(), progress.losses.len());
    let left = (progress.epochs.len() + 1) * length - taken;
    let style =
        ProgressStyle::with_template("epoch {prefix} {bar:30} {pos}/{len} {msg} eta {eta}")?;
    let bar =
        ProgressBar::new(length as u64).with_style(style).with_position((length - left) as u64);
    bar.set_prefix((progress.epochs.len() + 1).to_string());

    let (mut unread, mut saved) = (Vec::new(), Instant::now());
    let loaded = load(&folder.learnt, batches.start_at(taken).take(left), true, model.device())?;
    for (step, batch) in (1..).zip(loaded) {
        let (pixels, labels) = batch?;
        unread.push(model.learn(pixels, labels, folder.classes.len() as i64, options.rate)?);
        if step % STEPS_PER_REPORT == 0 || step == left {
            for loss in unread.drain(..) {
                progress.losses.push(finite(loss.item()?)?);
                bar.set_message(format!("loss {:.3}", loss.item()?));
            }
            if saved.elapsed() > TIME_BETWEEN_SAVES {
                progress.save(model, &options.output)?;
                saved = Instant::now();
            }
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(())
}

fn finite(loss: f32) -> Result<f32> {
    let advice = "start again with a lower --rate, in another --output";
    if loss.is_finite() {
        Ok(loss)
    } else {
        Err(format!("the loss became {loss}; {advice}").into())
    }
}

/// The model as the run left it, or else the published one with a new head.
fn start(progress: &Progress, options: &Options) -> Result<Model> {
    let device = tensorweld_pretrained::device(&options.device)?;
    let builder = Model::builder().seed(options.seed);
    if let Some(state) = progress.state(&options.output) {
        eprintln!("resuming after {} steps", progress.losses.len());
        let mut model = builder.build(&device)?;
        model.load_state(state)?;
        return Ok(model);
    }
    let source = Source::new(&options.model);
    source.check_config(tuner::CONFIG)?;
    let new_head = Mapping::new().fresh(|name| name.starts_with("fc."));
    Ok(builder.checkpoint_with(source.weights()?, &new_head).build(&device)?)
}

fn finetune(options: Options) -> Result<()> {
    let Options { ref output, batch, rate, seed, .. } = options;
    if !(1..=MOST_PICTURES).contains(&batch) {
        return Err(format!("--batch is from 1 to {MOST_PICTURES}, not {batch}").into());
    }
    if !(rate > 0.0 && rate.is_finite()) {
        return Err(format!("--rate is a positive number, not {rate}").into());
    }
    let folder = Folder::read(&options.pictures, output, |problem| eprintln!("skipped {problem}"))?;
    let (learnt, held_out) = (folder.learnt.len(), folder.held_out.len());
    eprintln!(
        "{} classes; {learnt} pictures to learn, {held_out} to validate",
        folder.classes.len()
    );
    let settings =
        Settings { pictures: folder.digest, model: options.model.clone(), batch, rate, seed };
    let mut progress = Progress::open(output, settings)?;
    let mut model = start(&progress, &options)?;
    fs::write(output.join("classes.json"), serde_json::to_string_pretty(&folder.classes)?)?;

    while progress.epochs.len() < options.epochs.into()
        && progress.stalled() < options.patience.into()
    {
        train(&mut model, &folder, &mut progress, &options)?;
        let (loss, accuracy) = validate(&mut model, &folder)?;
        progress.epochs.push(Epoch { steps: progress.losses.len(), loss: finite(loss)?, accuracy });
        eprintln!(
            "epoch {}: {}",
            progress.epochs.len(),
            progress.epochs[progress.epochs.len() - 1]
        );
        if progress.stalled() == 0 {
            model.save(output.join("best.safetensors"))?;
        }
        plot::draw(&progress, &output.join("loss.svg"))?;
        progress.save(&mut model, output)?;
    }
    if progress.stalled() >= options.patience.into() {
        eprintln!("stopped early: no lower validation loss since epoch {}", progress.best() + 1);
    }
    println!("best: epoch {}, {}", progress.best() + 1, progress.epochs[progress.best()]);
    println!("{} has best.safetensors, classes.json and loss.svg", output.display());
    Ok(())
}

fn main() -> ExitCode {
    tensorweld_pretrained::run(finetune)
}
