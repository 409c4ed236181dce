//! Times the steps of a model with random weights, or serves it.

use std::ops::DerefMut;
use std::time::Instant;

use clap::Parser;
use tensorweld::models::decoder::PAGE;
use tensorweld::{Device, Instance};
use tensorweld_serve::__private::{Drawn, Rows};
use tensorweld_serve::{Network, Result, Server, ServerOptions, Vocabulary};

/// Prints the microseconds of a step of decoding and of a chunk of a prompt.
#[derive(Parser)]
struct Options {
    /// How many sequences to decode together
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "1,8,32,64")]
    batches: Vec<usize>,
    /// How many positions each has had
    #[arg(long, default_value_t = 256)]
    position: usize,
    /// The lengths of the prompts
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "32,128,1000,2048")]
    chunks: Vec<usize>,
    /// Prints each kernel's time, bandwidth, FLOP/s and source lines
    #[arg(long)]
    profile: bool,
    /// Prints the plans
    #[arg(long)]
    explain: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Serves the model as `random`, whose tokens are the words t0, t1 and so on
    Serve(ServerOptions),
}

pub fn main<M>(build: fn(&Device) -> tensorweld::Result<M>) -> Result<()>
where
    M: Network + DerefMut<Target = Instance<M>> + 'static,
{
    let options = Options::parse();
    let mut model = build(&Device::cuda(0)?)?;
    if let Some(Command::Serve(options)) = options.command {
        let words = tokenizer(model.config().vocab);
        let vocabulary =
            Vocabulary::read(|file| Ok((file == "tokenizer.json").then(|| words.clone())))?;
        return Server::bind(options)?.run("random", Box::new(model), vocabulary);
    }
    let model = &mut model;
    if options.explain {
        println!("{}", model.explain());
    }
    let (limits, vocab) = (model.limits(), model.config().vocab as u32);
    let ids = Vec::from_iter((0..limits.context).map(|_| fastrand::u32(..vocab)));
    for &batch in &options.batches {
        // Real keys and values, since a GPU's power and so its clock depend on the data.
        for slot in 0..batch {
            for (at, chunk) in
                ids[..options.position.min(ids.len())].chunks(limits.chunk).enumerate()
            {
                model.prefill(
                    chunk,
                    &rows(model, slot..slot + 1, at * limits.chunk, options.position),
                )?;
            }
        }
        let rows = rows(model, 0..batch, options.position, options.position);
        let name = format!("decode {batch} at {}", options.position);
        time(model, &name, batch, options.profile, |model| model.decode(&rows))?;
    }
    for &length in &options.chunks {
        let (rows, chunk) =
            (rows(model, 0..1, 0, length), ids.get(..length).ok_or("the chunk is too long")?);
        time(model, &format!("prefill {length}"), length, options.profile, |model| {
            model.prefill(chunk, &rows)
        })?;
    }
    Ok(())
}

fn tokenizer(vocab: usize) -> String {
    let words = Vec::from_iter((0..vocab).map(|id| format!(r#""t{id}": {id}"#))).join(", ");
    let model = format!(r#"{{"type": "WordLevel", "unk_token": "t0", "vocab": {{{words}}}}}"#);
    format!(r#"{{"pre_tokenizer": {{"type": "WhitespaceSplit"}}, "model": {model}}}"#)
}

/// Sequences at `start`, each with its own pages up to position `last`.
fn rows(model: &impl Network, slots: std::ops::Range<usize>, start: usize, last: usize) -> Rows {
    let (table, own, count) = (model.limits().table(), last / PAGE + 1, slots.len());
    let pages = |slot: usize| (0..table).map(move |page| (slot * own + page.min(own - 1)) as i32);
    Rows {
        slots: slots.clone().map(|slot| slot as i64).collect(),
        starts: vec![start as i64; count],
        pages: slots.flat_map(pages).collect(),
        keys: (0..2 * count).map(|_| fastrand::i32(..)).collect(),
        temperatures: vec![1.0; count],
    }
}

/// Prints the median of seven runs of calls that are queued together.
fn time<M: DerefMut<Target = Instance<M>>>(
    model: &mut M,
    name: &str,
    tokens: usize,
    profiles: bool,
    call: impl Fn(&mut M) -> tensorweld::Result<Drawn>,
) -> Result<()> {
    const CALLS: u32 = 10;
    let mut run = |_| -> Result<f64> {
        model.sync()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call(model).map(drop))?;
        model.sync()?;
        Ok((start.elapsed() / CALLS).as_secs_f64() * 1e6)
    };
    run(0)?;
    let mut times = (0..7).map(run).collect::<Result<Vec<f64>>>()?;
    times.sort_by(f64::total_cmp);
    println!("{name:<20} {:>9.0} µs {:>9.0} tokens/s", times[3], tokens as f64 * 1e6 / times[3]);
    if profiles {
        model.start_profile();
        call(model)?;
        eprintln!("{}\n", model.finish_profile());
    }
    Ok(())
}
