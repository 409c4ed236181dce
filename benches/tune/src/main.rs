//! Compiles and times variants of the CUDA kernels: one job for each line of standard input.
//!
//! A job names a subject and then settings, such as `gpt layers=1 tile=128x256x1x2x2x1 profile=1`.
//! The subjects and their sizes are in `subjects.rs`; other settings go to the generator's
//! `Tuning`. With `--dry FOLDER` nothing runs: each job's launches are listed, and its sources,
//! cubins and compiler logs are left in the folder. With `--table` each job is tried with every
//! tile, and the fastest for each product is printed as a line of the generator's `table.txt`.

mod job;
mod subjects;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Instant;
use std::{env, fs, io};

use job::Job;
use table::Table;
use tensorweld::{Device, Instance};
use tensorweld_codegen_cuda::{Compiled, Tier, compile_tuned};
use tensorweld_ir::rewrite::rewrite;
use tensorweld_nvrtc::{Architecture, Cache, Nvrtc, on_all_cores};
use tensorweld_runtime::embed::{self, CudaCode, Image, Program};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Cubins<'a> = BTreeMap<&'a str, Result<tensorweld_nvrtc::Compiled>>;

struct Model(Instance<Model>);

fn main() -> Result<()> {
    let (folder, fills_table) = match &env::args().collect::<Vec<_>>()[1..] {
        [] => (None, false),
        [flag] if flag == "--table" => (None, true),
        [flag, folder] if flag == "--dry" => (Some(folder.clone()), false),
        _ => return Err("usage: tune [--table | --dry FOLDER] < JOBS".into()),
    };
    let mut lines: Vec<String> = io::stdin().lines().collect::<io::Result<_>>()?;
    if fills_table {
        lines = table::variants(&lines);
    }
    let mut table = Table::default();
    let jobs = lines.iter().filter(|line| !line.trim().is_empty()).map(|line| Job::parse(line));
    let jobs: Vec<Job> = jobs.collect::<Result<_>>()?;
    let generated = on_all_cores(&jobs, |job| {
        let module = rewrite(&subjects::record(job)?);
        Ok((
            serde_json::to_string(&module.schema)?,
            compile_tuned(&module, job.tier(), &job.tuning),
        ))
    });
    let generated: Vec<(String, Compiled)> = generated.into_iter().collect::<Result<_>>()?;

    let units: BTreeSet<&str> =
        generated.iter().flat_map(|(_, code)| &code.units).map(|unit| &**unit).collect();
    let (units, nvrtc, cache) = (Vec::from_iter(units), Nvrtc::find()?, Cache::of_user());
    let compile = |unit: &&str| {
        Ok(nvrtc.compile_all(&[unit], Architecture::Sm90a, cache.as_ref())?.remove(0))
    };
    let cubins: Cubins = units.iter().copied().zip(on_all_cores(&units, compile)).collect();

    for (number, (job, (schema, code))) in jobs.iter().zip(&generated).enumerate() {
        let outcome = match &folder {
            Some(folder) => list(job, code, &cubins, &Path::new(folder).join(number.to_string())),
            None if fills_table => load(job, schema, code, &cubins)
                .and_then(|mut model| table.measure(&mut model, code)),
            None => {
                load(job, schema, code, &cubins).and_then(|mut model| time(job, &mut model, code))
            }
        };
        if let Err(error) = outcome {
            eprintln!("{}: {error}", job.line);
        }
    }
    table.print();
    Ok(())
}

fn cubin<'a>(cubins: &'a Cubins, unit: &str) -> Result<&'a tensorweld_nvrtc::Compiled> {
    Ok(cubins[unit].as_ref().map_err(|error| error.to_string())?)
}

fn list(job: &Job, code: &Compiled, cubins: &Cubins, folder: &Path) -> Result<()> {
    let step = &code.plan.entries[0];
    println!(
        "{}: {} launches, arena {} MiB",
        job.line,
        step.steps.len(),
        step.arena_bytes.typical() >> 20
    );
    for launch in &step.steps {
        let (blocks, megabytes) =
            (launch.blocks.typical(), launch.cost.bytes.typical() as f64 / 1e6);
        println!(
            "  {:<44} unit {:<2} {blocks:>6} x {:<4} {megabytes:>8.2} MB",
            launch.function, launch.unit, launch.threads
        );
    }
    fs::create_dir_all(folder)?;
    for (number, unit) in code.units.iter().enumerate() {
        fs::write(folder.join(format!("{number}.cu")), unit)?;
        let compiled = cubin(cubins, unit)?;
        fs::write(folder.join(format!("{number}.cubin")), &compiled.image)?;
        fs::write(folder.join(format!("{number}.log")), &compiled.log)?;
    }
    Ok(())
}

fn load(job: &Job, schema: &str, code: &Compiled, cubins: &Cubins) -> Result<Instance<Model>> {
    let images = code.units.iter().map(|unit| Ok(&*cubin(cubins, unit)?.image.clone().leak()));
    let image = Image { architecture: "sm_90a", units: images.collect::<Result<Vec<_>>>()?.leak() };
    let tier = CudaCode {
        plan: serde_json::to_string(&code.plan)?.leak(),
        units: &[],
        images: vec![image].leak(),
    };
    let mut program = Program { schema: schema.to_owned().leak(), ..Program::EMPTY };
    *(if job.tier() == Tier::Sm90a { &mut program.sm90a } else { &mut program.portable }) = tier;
    Ok(embed::builder(Box::leak(Box::new(program)), Model).build(&Device::cuda(0)?)?.0)
}

/// The microseconds that each of `count` steps takes.
fn batch(model: &mut Instance<Model>, count: usize) -> Result<f64> {
    let start = Instant::now();
    (0..count).try_for_each(|_| embed::call_dynamic(model, 0, &[]).map(drop))?;
    model.sync()?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
}

fn time(job: &Job, model: &mut Instance<Model>, code: &Compiled) -> Result<()> {
    batch(model, 3)?;
    let digest: Vec<f32> = embed::call_dynamic(model, 1, &[])?.remove(0).typed().to_vec()?;
    let count = (job.get("milliseconds", 10) as f64 * 1e3 / batch(model, 2)?).max(2.0) as usize;
    let times = (0..7).map(|_| batch(model, count)).collect::<Result<Vec<f64>>>()?;
    let (launches, peak) = (code.plan.entries[0].steps.len(), model.peak_bytes() >> 20);
    println!(
        "{}: {:.1} us, {launches} launches, {peak} MiB, digest {digest:.4?}",
        job.line,
        median(times)
    );

    if job.get("profile", 0) == 1 {
        model.start_profile();
        batch(model, 5)?;
        let profile = model.finish_profile().launches().to_vec();
        let mut seen = BTreeSet::new();
        for launch in profile.iter().filter(|launch| seen.insert(&launch.function)) {
            let same = profile.iter().filter(|other| other.function == launch.function);
            let times: Vec<f64> = same.map(|other| other.microseconds).collect();
            let (calls, each) = (times.len() / 5, median(times));
            let (gigabytes, teraflops) =
                (launch.bytes as f64 / each / 1e3, launch.flops as f64 / each / 1e6);
            println!(
                "  {:<40} {calls:>3} x {each:>7.1} us {gigabytes:>5.0} GB/s {teraflops:>4.0} TF/s",
                launch.function
            );
        }
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
