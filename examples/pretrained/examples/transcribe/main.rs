//! Writes down what is said in a WAV file, with Whisper.
//!
//! ```text
//! cargo run --release --example transcribe -- speech.wav
//! ```

mod decoding;
mod sound;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use decoding::Transcriber;
use tensorweld::model;
use tensorweld_pretrained::{Result, Source};

const WHISPER_TINY: &str = "openai/whisper-tiny";

#[model]
mod listener {
    use tensorweld::models::transformer::Cache;
    use tensorweld::models::whisper::{Config, HOP, Whisper, log_mel};
    use tensorweld::prelude::*;

    pub const CONFIG: &str = include_str!("../../configs/whisper-tiny.json");
    /// How many frames of a spectrogram it hears at a time, which is 30 seconds.
    pub const FRAMES: usize = 3000;
    pub const MELS: usize = 80;
    /// How many tokens it can write about them.
    pub const CAPACITY: usize = 448;

    #[init]
    fn init() -> (Whisper, Cache) {
        let net = Whisper::new(Config::from_json(&Json::parse(CONFIG)));
        let cache = net.cache(1, CAPACITY);
        (net, cache)
    }

    #[forward]
    fn spectrogram(sound: Tensor![f32; FRAMES * HOP]) -> Tensor {
        log_mel(sound.unsqueeze(0), MELS).t()
    }

    #[forward]
    fn listen(net: &Whisper, cache: &Cache, frames: Tensor![f32; 1, FRAMES, MELS]) {
        net.remember(net.encode(frames.t()), cache);
    }

    /// The logits of what follows `token`, which follows `start` others.
    #[forward]
    fn step(net: &Whisper, cache: &Cache, token: Tensor![i64], start: Tensor![i64]) -> Tensor {
        net.logits(net.hidden_cached(token.reshape((1, 1)), cache, start))
    }
}

/// Prints what is said in a recording.
#[derive(clap::Parser)]
struct Options {
    /// A WAV file
    recording: PathBuf,
    /// The language spoken, such as en or de; otherwise the first 30 seconds decide
    #[arg(long)]
    language: Option<String>,
    /// A Hugging Face name or a folder, with whisper-tiny's sizes
    #[arg(long, default_value = WHISPER_TINY)]
    model: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: String,
}

fn transcribe(options: Options) -> Result<()> {
    let sound = sound::read(&options.recording)
        .map_err(|error| format!("{}: {error}", options.recording.display()))?;
    let (source, device) =
        (Source::new(&options.model), tensorweld_pretrained::device(&options.device)?);
    let tokenizer = source.tokenizer()?;
    Transcriber::load(&source, &device)?.transcribe(&sound, options.language.as_deref(), |tokens| {
        Ok(writeln!(std::io::stdout(), "{}", tokenizer.decode(tokens, true)?.trim())?)
    })
}

fn main() -> ExitCode {
    tensorweld_pretrained::run(transcribe)
}
