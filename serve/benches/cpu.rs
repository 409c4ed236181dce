//! Tokens per second on the CPU: reading a prompt, and decoding 1 to 32 sequences.
//!
//! `MODEL_CONFIG=/path/config.json cargo bench -p tensorweld-serve --bench cpu -- /path/model.gguf`,
//! with the `config.json` that `tensorweld new` writes for that file.

use std::env;
use std::time::Instant;

use tensorweld::Device;
use tensorweld_serve::__private::Rows;
use tensorweld_serve::{Network, Result, Whole};

const PROMPT: usize = 512;
const STEPS: usize = 32;
const ROUNDS: usize = 3;

#[tensorweld::model]
mod settings {
    use tensorweld::models::decoder::Config;
    use tensorweld::prelude::*;
    use tensorweld_serve::step::Limits;

    pub const LIMITS: Limits =
        Limits { dtype: DType::F32, sequences: 32, context: 1024, chunk: 512, positions: 2048 };

    pub fn config() -> Config {
        Config::from_json(&Json::parse(include_str!(env!("MODEL_CONFIG"))))
    }
}

tensorweld_serve::network!(net, cpu, settings::{config, LIMITS});

/// Sequences at one position, each of whose pages start at its own number.
fn rows(count: usize, start: usize) -> Rows {
    let table = settings::LIMITS.table() as i32;
    Rows {
        slots: (0..count as i64).collect(),
        starts: vec![start as i64; count],
        pages: (0..count as i32).flat_map(|first| first..first + table).collect(),
        keys: (0..2 * count).map(|_| fastrand::i32(..)).collect(),
        temperatures: vec![1.0; count],
    }
}

/// Prints the rate of the quickest round.
fn report(name: &str, tokens: usize, mut round: impl FnMut() -> Result<()>) -> Result<()> {
    let mut least = f64::INFINITY;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        round()?;
        least = least.min(start.elapsed().as_secs_f64());
    }
    println!("{name:<10}{:>8.1}", tokens as f64 / least);
    Ok(())
}

fn main() -> Result<()> {
    let path = env::args().nth(1).filter(|own| own != "--bench").ok_or("name the model's file")?;
    let model: &mut dyn Network = &mut <net::Model as Whole>::load(path.as_ref(), &Device::cpu())?;
    let vocab = model.config().vocab as u32;
    let prompt = Vec::from_iter((0..PROMPT).map(|_| fastrand::u32(..vocab)));
    report("prefill", PROMPT, || Ok(model.prefill(&prompt, &rows(1, 0)).map(drop)?))?;
    for count in [1, 4, 8, 32] {
        report(&format!("decode {count}"), count * STEPS, || {
            Ok((0..STEPS).try_for_each(|step| model.decode(&rows(count, step)).map(drop))?)
        })?;
    }
    Ok(())
}
