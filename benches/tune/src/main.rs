//! Compiles and times variants of the CUDA kernels: one job for each line of standard input.
//!
//! A job names a subject and then settings, such as `gpt layers=1 tile=128x256x1x2x2x1 profile=1`.
//! The subjects and their sizes are in `subjects.rs`; other settings go to the generator's
//! `Tuning`. With `--dry FOLDER` nothing runs: each job's launches are listed, and its sources,
//! cubins and compiler logs are left in the folder. `--descend` prints lines for the generator's
//! `table.txt`, which it judges by the whole step's time.

mod build;
mod descent;
mod job;
mod sparse;
mod subjects;
mod timing;

use std::path::Path;
use std::{env, fs, io};

use build::Built;
use job::Job;
use tensorweld_ir::Var;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let mut lines: Vec<String> = io::stdin().lines().collect::<io::Result<_>>()?;
    lines.retain(|line| !line.trim().is_empty());
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => build::each(&parse(&lines)?, &mut |_, built| timing::report(built)),
        ["--dry", folder] => build::each(&parse(&lines)?, &mut |number, built| {
            list(built, &Path::new(folder).join(number.to_string()))
        }),
        ["--descend"] => parse(&lines)?.into_iter().try_for_each(descent::descend),
        _ => Err("usage: tune [--descend | --dry FOLDER] < JOBS".into()),
    }
}

fn parse(lines: &[String]) -> Result<Vec<Job>> {
    lines.iter().map(|line| Job::parse(line)).collect()
}

fn list(built: &Built, folder: &Path) -> Result<()> {
    let Built { job, code, .. } = built;
    let step = &code.plan.entries[0];
    println!(
        "{}: {} launches, arena {} MiB",
        job.line,
        step.steps.len(),
        step.arena_bytes.at_bounds() >> 20
    );
    for launch in &step.steps {
        let (blocks, megabytes) = (
            launch.blocks.with(Var::Processors, 132.into()).at_bounds(),
            launch.cost.bytes.at_bounds() as f64 / 1e6,
        );
        println!(
            "  {:<44} unit {:<2} {blocks:>6} x {:<4} {megabytes:>8.2} MB",
            launch.function, launch.unit, launch.threads
        );
    }
    fs::create_dir_all(folder)?;
    for (number, unit) in code.units.iter().enumerate() {
        fs::write(folder.join(format!("{number}.cu")), unit)?;
        if !job.compiles() {
            continue;
        }
        let compiled = built.cubin(unit)?;
        fs::write(folder.join(format!("{number}.cubin")), &compiled.image)?;
        fs::write(folder.join(format!("{number}.log")), &compiled.log)?;
    }
    Ok(())
}
