//! `generate` and `chat`.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::Arc;
use std::time::Instant;

use crate::Result;
use crate::engine::{Engine, Refusal, Request, Sampling};
use crate::network::Network;
use crate::text::{Message, Variables, Vocabulary, Writer};

#[derive(clap::Args)]
pub struct Writing {
    /// The most tokens to write [default: until the model ends its text, or its context is full]
    #[arg(long, visible_alias = "max-tokens", value_parser = at_least_one)]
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

fn at_least_one(text: &str) -> std::result::Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("it must be a whole number, at least 1")
}

/// The reader of standard output has had enough, as `head` does. That is no failure.
#[derive(Debug)]
pub struct ReaderLeft;

impl std::fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ReaderLeft {}

fn show(text: &str) -> Result<()> {
    let mut output = io::stdout();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        Err(error) => Err(format!("cannot write to standard output: {error}").into()),
    }
}

/// Text from standard input, without a byte order mark.
pub fn input(read: io::Result<String>) -> Result<String> {
    match read {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            Err("standard input is not UTF-8 text; convert it to that encoding".into())
        }
        Err(error) => Err(format!("cannot read standard input: {error}").into()),
    }
}

/// Names a setting as the command line does.
fn by_flag(refusal: Refusal) -> Refusal {
    match refusal {
        Refusal::Invalid("temperature", why) => Refusal::Invalid("--temperature", why),
        Refusal::Invalid("top_p", why) => Refusal::Invalid("--top-p", why),
        other => other,
    }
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
        let message = |role, content| Message { role, content, name: None };
        let mut messages = Vec::from_iter(system.map(|text| message("system", text)));
        let is_typed = io::stdin().is_terminal();
        let invite = || _ = io::stderr().write_all(if is_typed { b"> " } else { b"" });
        invite();
        for line in io::stdin().lines() {
            messages.push(message("user", input(line)?));
            let prompt = self.vocabulary.encode_chat(
                &messages,
                Variables::new(),
                self.engine.limits.context,
            );
            match prompt.map_err(Into::into).and_then(|prompt| self.write(prompt, false)) {
                Ok(text) => messages.push(message("assistant", text)),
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
        let (asked, answer) =
            (Instant::now(), self.engine.submit(vec![request]).map_err(by_flag)?.remove(0));
        let mut writer = Writer::new(answer, self.vocabulary.clone(), Vec::new(), continues);
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let (mut text, mut count, mut first) = (String::new(), 0, None);
        while let Some(piece) = runtime.block_on(writer.next()) {
            let piece = piece.map_err(|_| runtime.block_on(self.engine.failure()))?;
            first.get_or_insert((Instant::now(), length - piece.token.cached));
            show(&piece.text)?;
            (text, count) = (text + &piece.text, count + 1);
        }
        show("\n")?;
        if let Some((first, read)) = first {
            let reading = read as f64 / (first - asked).as_secs_f64();
            let writing = f64::from(count - 1) / first.elapsed().as_secs_f64();
            let _ = writeln!(
                io::stderr(),
                "read {read} tokens at {reading:.1} tokens/s, wrote {count} at {writing:.1} tokens/s"
            );
        }
        Ok(text)
    }
}
