//! Continues a prompt with GPT-2 or SmolLM2, or holds a conversation.
//!
//! ```text
//! cargo run --release --example generate -- --model smollm2-135m --prompt "The moon is"
//! ```

mod adapter;
mod models;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use models::LanguageModel;
use tensorweld_pretrained::{Result, Source};
use tokenizers::Tokenizer;

/// How SmolLM2's conversations begin.
const INTRODUCTION: &str =
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face";
const END_OF_TURN: &str = "<|im_end|>";

/// Writes the continuation of a prompt to standard output.
#[derive(clap::Parser)]
struct Options {
    /// gpt2, smollm2-135m, or a Hugging Face name or folder with the architecture of either
    #[arg(long, default_value = "smollm2-135m")]
    model: String,
    #[arg(long, default_value = "The tallest mountain in the world is")]
    prompt: String,
    /// The most tokens to write
    #[arg(long, default_value_t = 100)]
    tokens: usize,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.7)]
    temperature: f32,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Answers each line of standard input
    #[arg(long, conflicts_with = "prompt")]
    chat: bool,
    /// A LoRA adapter for SmolLM2, from the `lora` example or from PEFT
    #[arg(long, value_name = "FOLDER")]
    adapter: Option<String>,
    /// Stores SmolLM2's matrices in fewer bits
    #[arg(long, value_enum, conflicts_with = "adapter")]
    quantize: Option<models::Bits>,
    /// Prints the perplexity of this text instead of writing any
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "chat"])]
    perplexity: Option<PathBuf>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: String,
}

struct Writer<'a> {
    model: &'a mut dyn LanguageModel,
    tokenizer: &'a Tokenizer,
    /// How many positions the model has read.
    read: usize,
    temperature: f32,
}

impl Writer<'_> {
    /// Has the model read `prompt` and write up to `most` tokens, all of which it reads too.
    fn extend(&mut self, prompt: &str, most: usize, output: &mut dyn Write) -> Result<()> {
        let ids = self.tokenizer.encode(prompt, false)?.get_ids().to_vec();
        let (count, room) = (ids.len(), self.model.capacity() - self.read);
        if !(1..=room).contains(&count) {
            return Err(format!(
                "the prompt has {count} tokens, and the cache has room for 1 to {room}"
            )
            .into());
        }
        let ends = ["<|endoftext|>", END_OF_TURN].map(|name| self.tokenizer.token_to_id(name));
        let (mut token, _) = self.model.prefill(&ids, self.read, self.temperature)?;
        self.read += count;

        let (mut text, mut written, mut start) = (self.tokenizer.decode_stream(true), 0, None);
        while written < most {
            let id = u32::try_from(token.item()?)?;
            start.get_or_insert_with(Instant::now);
            if ends.contains(&Some(id)) {
                break;
            }
            // The device works on the next token while this one is printed.
            let is_full = self.read == self.model.capacity();
            if !is_full {
                (token, _) = self.model.step(&token, self.read, self.temperature)?;
                self.read += 1;
            }
            write!(output, "{}", text.step(id)?.unwrap_or_default())?;
            output.flush()?;
            written += 1;
            if is_full {
                eprint!("\nthe cache is full");
                break;
            }
        }
        token.item()?;
        let speed = start.map_or(0.0, |start| written as f64 / start.elapsed().as_secs_f64());
        eprintln!("\n{written} tokens, {speed:.1} tokens/s");
        Ok(())
    }
}

/// Over windows as long as the cache, each read from its start.
fn perplexity(model: &mut dyn LanguageModel, tokenizer: &Tokenizer, text: &str) -> Result<f64> {
    let ids = tokenizer.encode(text.trim_start_matches('\u{feff}'), false)?.get_ids().to_vec();
    if ids.len() < 2 {
        return Err("a perplexity needs at least two tokens".into());
    }
    let (mut total, length) = (0.0, model.capacity());
    for start in (0..ids.len() - 1).step_by(length) {
        let window = &ids[start..ids.len().min(start + length + 1)];
        total += f64::from(model.loss(window)?) * (window.len() - 1) as f64;
    }
    Ok((total / (ids.len() - 1) as f64).exp())
}

fn generate(options: Options) -> Result<()> {
    if !(0.0..f32::INFINITY).contains(&options.temperature) {
        return Err(format!("the temperature cannot be {}", options.temperature).into());
    }
    let (source, device) =
        (Source::new(&options.model), tensorweld_pretrained::device(&options.device)?);
    let mut model: Box<dyn LanguageModel> = if source.json("config.json")?["model_type"] == "gpt2" {
        if options.chat || options.adapter.is_some() || options.quantize.is_some() {
            return Err("--chat, --adapter and --quantize are for SmolLM2, not GPT-2".into());
        }
        Box::new(models::load_gpt2(&source, &device, options.seed)?)
    } else if let Some(bits) = options.quantize {
        models::load_quantized(&source, &device, options.seed, bits)?
    } else {
        let mut model = models::load_smollm2(&source, &device, options.seed)?;
        if let Some(folder) = &options.adapter {
            adapter::merge(&mut model, &Source::new(folder))?;
        }
        Box::new(model)
    };

    let (tokenizer, temperature) = (&source.tokenizer()?, options.temperature);
    if let Some(path) = &options.perplexity {
        let text = std::fs::read_to_string(path)
            .map_err(|error| format!("{}: {error}", path.display()))?;
        println!("perplexity {:.3}", perplexity(&mut *model, tokenizer, &text)?);
        return Ok(());
    }
    let mut writer = Writer { model: &mut *model, tokenizer, read: 0, temperature };
    if !options.chat {
        return writer.extend(&options.prompt, options.tokens, &mut io::stdout());
    }
    eprint!("> ");
    for line in io::stdin().lines() {
        let before = if writer.read == 0 { INTRODUCTION } else { "" };
        let turn = format!(
            "{before}{END_OF_TURN}\n<|im_start|>user\n{}{END_OF_TURN}\n<|im_start|>assistant\n",
            line?
        );
        writer.extend(&turn, options.tokens, &mut io::stdout())?;
        println!();
        eprint!("> ");
    }
    Ok(())
}

fn main() -> ExitCode {
    tensorweld_pretrained::run(generate)
}
