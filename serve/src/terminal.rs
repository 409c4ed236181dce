//! `generate` and `chat`.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::time::Instant;

use serde_json::{Map, json};

use crate::Result;
use crate::engine::{Engine, Refusal, Request, Sampling};
use crate::network::Network;
use crate::text::{Vocabulary, Writer};

#[derive(clap::Args)]
pub struct Writing {
    /// The most tokens to write [default: until the model ends its text, or its context is full]
    #[arg(long, visible_alias = "max-tokens")]
    tokens: Option<usize>,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.7)]
    temperature: f32,
    /// Draws among this many of the likeliest tokens; 0 is all
    #[arg(long, default_value_t = 0)]
    top_k: u32,
    /// Draws among the fewest tokens whose probabilities add up to this
    #[arg(long, default_value_t = 1.0)]
    top_p: f32,
    /// Gives the same text again [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Writes on past the model's end token
    #[arg(long)]
    ignore_eos: bool,
}

pub struct Terminal {
    engine: Engine,
    vocabulary: Arc<Vocabulary>,
    writing: Writing,
}

impl Terminal {
    pub fn new(
        network: Box<dyn Network>,
        vocabulary: Vocabulary,
        writing: Writing,
    ) -> Result<Terminal> {
        Ok(Terminal {
            engine: Engine::start(network, 0)?,
            vocabulary: Arc::new(vocabulary),
            writing,
        })
    }

    pub fn generate(&self, prompt: &str) -> Result<()> {
        self.write(self.vocabulary.encode(prompt, self.engine.limits.context)?, true).map(drop)
    }

    /// Answers each line of standard input.
    pub fn chat(&self, system: Option<String>) -> Result<()> {
        let mut messages =
            Vec::from_iter(system.map(|text| json!({"role": "system", "content": text})));
        let is_typed = io::stdin().is_terminal();
        let invite = || eprint!("{}", if is_typed { "> " } else { "" });
        invite();
        for line in io::stdin().lines() {
            messages.push(json!({"role": "user", "content": line?.trim_start_matches('\u{feff}')}));
            let prompt = self.vocabulary.encode_chat(
                messages.clone(),
                Map::new(),
                self.engine.limits.context,
            );
            match prompt.map_err(Into::into).and_then(|prompt| self.write(prompt, false)) {
                Ok(text) => messages.push(json!({"role": "assistant", "content": text})),
                // A shorter message may still fit.
                Err(error)
                    if is_typed && matches!(error.downcast_ref(), Some(Refusal::TooLong(_))) =>
                {
                    eprintln!("error: {error}");
                    messages.pop();
                }
                Err(error) => return Err(error),
            }
            invite();
        }
        Ok(())
    }

    /// Prints the answer as it comes, and then its speed.
    fn write(&self, prompt: Vec<u32>, continues: bool) -> Result<String> {
        let Writing { tokens, temperature, top_k, top_p, seed, ignore_eos } = self.writing;
        let (length, seed) = (prompt.len(), seed.unwrap_or_else(|| fastrand::u64(..)));
        let request = Request {
            most_tokens: tokens,
            ends: if ignore_eos { Vec::new() } else { self.vocabulary.ends.clone() },
            sampling: Sampling { temperature, top_k, top_p, seed, ..Sampling::default() },
            ..Request::new(prompt)
        };
        let (asked, answer) = (Instant::now(), self.engine.submit(vec![request])?.remove(0));
        let mut writer = Writer::new(answer, self.vocabulary.clone(), Vec::new(), continues);
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let (mut text, mut count, mut first, mut output) = (String::new(), 0, None, io::stdout());
        while let Some(piece) = runtime.block_on(writer.next()) {
            let piece = piece.map_err(|_| runtime.block_on(self.engine.failure()))?;
            first.get_or_insert((Instant::now(), length - piece.token.cached));
            output.write_all(piece.text.as_bytes()).and_then(|()| output.flush())?;
            (text, count) = (text + &piece.text, count + 1);
        }
        writeln!(output)?;
        if let Some((first, read)) = first {
            let reading = read as f64 / (first - asked).as_secs_f64();
            let writing = f64::from(count - 1) / first.elapsed().as_secs_f64();
            eprintln!(
                "read {read} tokens at {reading:.1} tokens/s, wrote {count} at {writing:.1} tokens/s"
            );
        }
        Ok(text)
    }
}
