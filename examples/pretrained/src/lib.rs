//! What the examples share: finding a model's files, and ending with a readable error.

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::Value;
use tensorweld::models::{bert, gpt, llama, read_config, resnet, roberta, t5, vit, whisper};
use tensorweld::{Device, prelude::Json};
use tokenizers::Tokenizer;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const GPT2: &str = "openai-community/gpt2";
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Has the manual's programs that need other crates compiled as tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!(concat!(env!("OUT_DIR"), "/tutorial.md"))]
    struct Tutorial;

    #[doc = include_str!("../../../docs/recipes.md")]
    struct Recipes;
}

/// Parses the command line, runs the example, and prints its error if it has one.
pub fn run<Options: clap::Parser>(example: fn(Options) -> Result<()>) -> ExitCode {
    match example(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The device that `name` chooses, which is announced.
pub fn device(name: &str) -> Result<Device> {
    let device: Device = name.parse()?;
    eprintln!("device {device}: {}", device.name());
    Ok(device)
}

/// A local folder, or else the name of a model on the Hugging Face hub.
pub struct Source(String);

impl Source {
    pub fn new(name: &str) -> Source {
        Source(match name {
            "gpt2" => GPT2.into(),
            "smollm2-135m" => SMOLLM2.into(),
            _ => name.into(),
        })
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    /// One of its files, downloaded with a progress bar unless it has been before.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.files()?.file(name)
    }

    /// What to load the weights from, which may be shards.
    pub fn weights(&self) -> Result<PathBuf> {
        self.files()?.weights()
    }

    fn files(&self) -> Result<tensorweld_hub::Source> {
        tensorweld_hub::Source::open(&self.0)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.file("tokenizer.json")?;
        Ok(Tokenizer::from_file(&path).map_err(|error| format!("{}: {error}", path.display()))?)
    }

    pub fn json(&self, name: &str) -> Result<Value> {
        let path = self.file(name)?;
        let read = || -> Result<Value> {
            let strict = read_config(&std::fs::read_to_string(&path)?, Json::to_string)?;
            Ok(serde_json::from_str(&strict)?)
        };
        Ok(read().map_err(|error| format!("{}: {error}", path.display()))?)
    }

    /// [`json`](Self::json), or `null` if the model has no such file.
    pub fn optional_json(&self, name: &str) -> Result<Value> {
        self.files()?.find(name)?.map_or(Ok(Value::Null), |_| self.json(name))
    }

    /// Refuses a model whose settings are not those that the example was `built` with. Loading
    /// checks the weights' shapes, but cannot see a setting such as the number of heads.
    pub fn check_config(&self, built: &str) -> Result<()> {
        let given = self.json("config.json")?;
        let built: Value = serde_json::from_str(&read_config(built, Json::to_string)?)?;
        let differs = |found: &str, wanted: &str| {
            let help = "put its config.json in examples/pretrained/configs and build again";
            Err(format!(
                "`{}` has {found}, but this program was built for {wanted}; {help}",
                self.0
            )
            .into())
        };
        for (key, wanted) in built.as_object().into_iter().flatten() {
            if given[key].as_f64().zip(wanted.as_f64()).is_some_and(|(a, b)| a != b) {
                return differs(&format!("{key} = {}", given[key]), &wanted.to_string());
            }
        }
        // The library's reader knows the defaults, and every other setting that matters.
        let describe: fn(&Json) -> String = match built["model_type"].as_str() {
            Some("gpt2") => |json| format!("{:#?}", gpt::Config::from_json(json)),
            Some("bert") => |json| format!("{:#?}", bert::Config::from_json(json)),
            Some("roberta") => |json| format!("{:#?}", roberta::Config::from_json(json)),
            Some("t5") => |json| format!("{:#?}", t5::Config::from_json(json)),
            Some("vit") => |json| format!("{:#?}", vit::Config::from_json(json)),
            Some("whisper") => |json| format!("{:#?}", whisper::Config::from_json(json)),
            None if built["architecture"].is_string() => {
                |json| format!("{:#?}", resnet::Config::from_json(json))
            }
            _ => |json| format!("{:#?}", llama::Config::from_json(json)),
        };
        let found = read_config(&given.to_string(), describe)
            .map_err(|error| format!("`{}`: {error}", self.0))?;
        let wanted = read_config(&built.to_string(), describe)?;
        let mut fields = found.lines().zip(wanted.lines());
        match fields.find(|(found, wanted)| found != wanted && !found.contains("dropout")) {
            Some((found, wanted)) => {
                differs(found.trim_matches([' ', ',', '(']), wanted.trim_matches([' ', ',', '(']))
            }
            None => Ok(()),
        }
    }
}

/// What transformers or timm gives, as `references.py` recorded it.
pub fn reference(name: &str) -> Value {
    let all: Value = serde_json::from_str(include_str!("../references.json")).expect("it is JSON");
    all[name].clone()
}

/// Holds every `stride`th value to within 1e-4 of the largest of the reference's.
#[track_caller]
pub fn assert_matches(values: &[f32], stride: usize, reference: &Value) {
    let wanted: Vec<f64> = serde_json::from_value(reference.clone()).expect("it is numbers");
    let largest = wanted.iter().fold(0.0, |largest, x| x.abs().max(largest));
    assert_eq!(values.len().div_ceil(stride), wanted.len());
    for (&got, wanted) in values.iter().step_by(stride).zip(wanted) {
        assert!((f64::from(got) - wanted).abs() <= 1e-4 * largest, "{got} is not {wanted}");
    }
}
