//! `tensorweld new`: a crate that is compiled for one language model.

use std::fs;
use std::path::{Path, PathBuf};

use tensorweld::Mapping;
use tensorweld::models::decoder::{Config, PAGE};
use tensorweld::models::read_config;
use tensorweld::prelude::Json;
use tensorweld_hub::{Result, Source};

use crate::dependency::Dependency;

const USUAL_CONTEXT: usize = 8192;

#[derive(clap::Args)]
pub struct Options {
    /// Where to write it. The program takes the folder's name
    folder: PathBuf,
    /// A name on the Hugging Face hub, a folder or a GGUF file
    #[arg(long)]
    model: String,
    /// Where the crate gets Tensorweld [default: where this command was installed from]
    #[arg(long, value_name = "PATH_OR_GIT_URL")]
    dependency: Option<String>,
    /// Stores the matrices in fewer bits, as they are loaded
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = ["Q8_0", "Q6_K", "Q5_K", "Q5_0", "Q4_K", "Q4_0"])]
    quantize: Option<String>,
    /// The most tokens in a prompt and its answer [default: 8192, or the model's if that is less]
    #[arg(long, value_name = "TOKENS")]
    context: Option<usize>,
}

/// The usual limits on one kind of device.
struct Budget {
    sequences: usize,
    chunk: usize,
    cache_bytes: usize,
    element_bytes: usize,
}

const GPU: Budget = Budget { sequences: 64, chunk: 2048, cache_bytes: 4 << 30, element_bytes: 2 };
const CPU: Budget = Budget { sequences: 32, chunk: 256, cache_bytes: 1 << 30, element_bytes: 4 };

impl Budget {
    /// The fields of a `Limits`, and the bytes of a position in its cache.
    fn limits(&self, config: &Config, context: usize) -> [String; 2] {
        let (each, longest) =
            (config.cached_per_position() * self.element_bytes, context.next_multiple_of(PAGE));
        let positions =
            (self.cache_bytes / each.max(1) / PAGE * PAGE).clamp(longest, self.sequences * longest);
        let fields = [
            ("sequences", self.sequences),
            ("context", context),
            ("chunk", self.chunk.min(context)),
            ("positions", positions),
        ];
        [
            fields.map(|(name, value)| format!("        {name}: {value},")).join("\n"),
            each.to_string(),
        ]
    }
}

/// Nothing is written until all has been checked.
pub fn write(Options { folder, model, dependency, quantize, context }: &Options) -> Result<()> {
    let name = package_name(folder)?;
    if folder.exists() && folder.read_dir().map_or(true, |mut entries| entries.next().is_some()) {
        return Err(
            format!("{} exists already, and is not an empty folder", folder.display()).into()
        );
    }
    let dependency = dependency.as_deref().map_or_else(Dependency::own, Dependency::named)?;
    let source = Source::open(model)?;
    let settings = source.config()?;
    let config =
        read_config(&settings, Config::from_json).map_err(|error| format!("`{model}`: {error}"))?;
    source.check_tokenizer()?;
    if quantize.is_some()
        && let Some(kind) = read_config(&settings, quantized_type)?
    {
        return Err(format!(
            "`{model}` has matrices in {kind} already; --quantize is for a model of floats"
        )
        .into());
    }
    let context = context.unwrap_or(config.context.min(USUAL_CONTEXT));
    if !(2..=config.context).contains(&context) {
        return Err(format!(
            "--context is {context}, but `{model}` is for 2 to {} tokens",
            config.context
        )
        .into());
    }
    let is_local = Path::new(model).exists();
    if is_local {
        Mapping::check_files(&source.weights()?)?;
    } else {
        source.check_weights()?;
    }

    // The program may run in any folder.
    let whole = if is_local { std::path::absolute(model)? } else { model.into() };
    let whole = whole.to_str().ok_or("the model's path is not Unicode")?;
    let quantization = quantize
        .as_ref()
        .map_or("None".into(), |own| format!("Some(Quantization::{})", own.to_uppercase()));
    let ([gpu, gpu_cache], [cpu, cpu_cache]) =
        (GPU.limits(&config, context), CPU.limits(&config, context));
    let program = include_str!("main.rs.in")
        .replace("$GPU_LIMITS", &gpu)
        .replace("$GPU_CACHE", &gpu_cache)
        .replace("$CPU_LIMITS", &cpu)
        .replace("$CPU_CACHE", &cpu_cache)
        .replace("$QUANTIZATION", &quantization)
        .replace("$MODEL", &format!("{whole:?}"));
    let manifest = format!(
        "[package]\nname = \"{name}\"\nversion = \"0.1.0\"\nedition = \"2024\"\npublish = false\n\n{}\n\
         # It belongs to no workspace around it.\n[workspace]\n",
        dependency.tables()
    );
    let mut files = vec![
        ("Cargo.toml", manifest),
        ("config.json", settings),
        ("src/main.rs", program),
        (".gitignore", "/target\n".into()),
    ];
    if let Some(lock_file) = dependency.lock_file() {
        files.push(("Cargo.lock", fs::read_to_string(lock_file)?));
    }
    let written = fs::create_dir_all(folder.join("src")).and_then(|()| {
        files.iter().try_for_each(|(file, text)| fs::write(folder.join(file), text))
    });
    written.map_err(|error| format!("cannot write to {}: {error}", folder.display()))?;
    eprintln!(
        "wrote {} for {model} ({}, {} layers, a context of {context} tokens). In that folder:\n\n    cargo run --release -- serve",
        folder.display(),
        config.family,
        config.layer_count(),
    );
    Ok(())
}

/// The type of the first matrix that a GGUF file has quantised.
fn quantized_type(settings: &Json) -> Option<String> {
    let types = settings.get("tensor_types")?;
    let mut all = types.keys().into_iter().map(|name| types.at(&name).string());
    all.find(|kind| !["F32", "F16", "BF16"].contains(&kind.as_str()))
}

/// The folder's name, as far as cargo allows it.
fn package_name(folder: &Path) -> Result<String> {
    const TAKEN: [&str; 6] = ["build", "deps", "examples", "incremental", "test", "tensorweld"];
    let whole = std::path::absolute(folder)?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    let is_usable = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && !TAKEN.contains(&&*name)
        && !name.starts_with("tensorweld-");
    Ok(if is_usable { name } else { format!("llm-{name}").trim_end_matches('-').into() })
}
