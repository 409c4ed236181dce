//! Fine-tunes SmolLM2 on a text with LoRA, and saves the adapters as PEFT does.
//!
//! ```text
//! cargo run --release --example lora -- --text FILE --output adapter
//! cargo run --release --example generate -- --adapter adapter
//! ```

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};
use tensorweld::{Device, model, models::mappings};
use tensorweld_pretrained::{Result, Source};

#[model(precision = bf16)]
mod tuner {
    use tensorweld::models::llama::{Config, Llama};
    use tensorweld::{optim::AdamW, prelude::*};

    pub const CONFIG: &str = include_str!("../configs/smollm2-135m.json");
    pub const RANK: usize = 16;
    pub const ALPHA: f64 = 32.0;
    const B: Dim = Dim::up_to(16);
    const T: Dim = Dim::up_to(512);

    #[init]
    fn init() -> (Llama, AdamW) {
        let mut llama = Llama::new(Config::from_json(&Json::parse(CONFIG)));
        llama.freeze();
        llama.to_dtype(DType::BF16);
        for block in &mut llama.model.layers {
            block.self_attn.q_proj.add_lora(RANK, ALPHA);
            block.self_attn.v_proj.add_lora(RANK, ALPHA);
        }
        let optimizer = AdamW::new(llama.params());
        (llama, optimizer)
    }

    #[train]
    fn learn(
        llama: &Llama,
        optimizer: &AdamW,
        windows: Tensor![i64; B, T + 1],
        lr: Tensor![f32],
    ) -> Tensor {
        let loss = llama.loss(windows.narrow(1, 0, T), windows.narrow(1, 1, T));
        optimizer.step(loss.backward().clip_norm(1.0), lr);
        loss
    }
}

/// Trains LoRA adapters for the queries and values of a frozen bf16 SmolLM2.
#[derive(clap::Parser)]
struct Options {
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Where the adapters go
    #[arg(long, value_name = "FOLDER", default_value = "adapter")]
    output: PathBuf,
    #[arg(long, default_value_t = 100)]
    steps: u64,
    /// Sequences in a step
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=16))]
    batch: u16,
    /// Tokens in a sequence
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=512))]
    length: u16,
    #[arg(long, default_value_t = 1e-3)]
    lr: f32,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// A Hugging Face name or a folder, with SmolLM2-135M's architecture
    #[arg(long, default_value = "smollm2-135m")]
    model: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: String,
}

fn load(source: &Source, device: &Device, seed: u64) -> Result<tuner::Model> {
    source.check_config(tuner::CONFIG)?;
    let builder =
        tuner::Model::builder().checkpoint_with(source.weights()?, &mappings::without_adapters());
    Ok(builder.seed(seed).build(device)?)
}

fn save(model: &mut tuner::Model, base: &Source, folder: &Path) -> Result<()> {
    model.save_with(folder.join("adapter_model.safetensors"), &mappings::peft_adapters())?;
    let config = serde_json::json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name(),
        "r": tuner::RANK,
        "lora_alpha": tuner::ALPHA,
        "target_modules": ["q_proj", "v_proj"],
    });
    Ok(fs::write(folder.join("adapter_config.json"), format!("{config:#}\n"))?)
}

fn tune(options: Options) -> Result<()> {
    let blame = |path: &Path, error| format!("{}: {error}", path.display());
    let text = fs::read_to_string(&options.text).map_err(|error| blame(&options.text, error))?;
    let (source, window) = (Source::new(&options.model), usize::from(options.length) + 1);
    let encoding = source.tokenizer()?.encode(text.trim_start_matches('\u{feff}'), false)?;
    let windows: Vec<&[u32]> = encoding.get_ids().windows(window).collect();
    if windows.is_empty() {
        return Err(
            format!("the text has {} tokens, and --length needs {window}", encoding.len()).into()
        );
    }
    fs::create_dir_all(&options.output).map_err(|error| blame(&options.output, error))?;

    let mut model = load(&source, &tensorweld_pretrained::device(&options.device)?, options.seed)?;
    let bar = ProgressBar::new(options.steps)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} eta {eta}")?);
    let (mut rng, mut losses) = (fastrand::Rng::with_seed(options.seed), Vec::new());
    for step in 1..=options.steps {
        let batch: Vec<u32> =
            (0..options.batch).flat_map(|_| windows[rng.usize(..windows.len())]).copied().collect();
        let lr = options.lr * (1.0 - (step - 1) as f32 / options.steps as f32);
        losses.push(model.learn((batch, [options.batch.into(), window]), lr)?.item()?);
        bar.inc(1);
        if step % 10 == 0 || step == options.steps {
            let mean = losses.iter().sum::<f32>() / losses.len() as f32;
            bar.suspend(|| println!("step {step}: loss {mean:.4}"));
            losses.clear();
        }
    }
    bar.finish_and_clear();
    save(&mut model, &source, &options.output)?;
    eprintln!("saved the adapters in {}", options.output.display());
    Ok(())
}

fn main() -> ExitCode {
    tensorweld_pretrained::run(tune)
}

#[test]
#[ignore = "downloads the weights"]
fn published_smollm2_learns_and_only_its_adapters_are_saved() -> Result<()> {
    let (source, wanted) =
        (Source::new("smollm2-135m"), tensorweld_pretrained::reference("smollm2"));
    let ids =
        source.tokenizer()?.encode(wanted["prompt"].as_str().unwrap(), false)?.get_ids().to_vec();
    let mut model = load(&source, &Device::cpu(), 0)?;
    let losses = (0..4).map(|_| model.learn((&ids, [1, ids.len()]), 1e-3)?.item());
    let losses = losses.collect::<tensorweld::Result<Vec<f32>>>()?;
    // The weights and the activations are bf16 here, and f32 in the reference.
    assert!((f64::from(losses[0]) - wanted["loss"].as_f64().unwrap()).abs() < 0.05, "{losses:?}");
    assert!(losses[3] < 0.8 * losses[0], "{losses:?}");

    let folder = tempfile::tempdir()?;
    save(&mut model, &source, folder.path())?;
    let bytes = fs::read(folder.path().join("adapter_model.safetensors"))?;
    let file = safetensors::SafeTensors::deserialize(&bytes)?;
    assert_eq!(file.len(), 30 * 2 * 2);
    assert_eq!(
        file.tensor("base_model.model.model.layers.29.self_attn.v_proj.lora_B.weight")?.shape(),
        [192, 16]
    );
    Ok(())
}
