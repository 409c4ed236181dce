//! The regression gate: checks each workload's results against PyTorch's, times it, and compares
//! the time with the saved baseline.

mod baseline;
mod expected;
mod service;
#[path = "../workloads/mod.rs"]
mod workloads;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use baseline::Baseline;
use clap::Parser;
use serde_json::json;
use tensorweld::Device;
use tensorweld_benches::{Data, Outcome, Workload};
use workloads::Start;

#[derive(Parser)]
struct Options {
    /// All of them, if none is named.
    workloads: Vec<String>,
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Prints a line of JSON for each workload.
    #[arg(long)]
    json: bool,
    /// Prints each kernel's time, bandwidth, FLOP/s and source lines.
    #[arg(long)]
    profile: bool,
    /// Also writes each profile as a page in this folder.
    #[arg(long, value_name = "FOLDER", requires = "profile")]
    html: Option<PathBuf>,
    /// Uses the portable CUDA tier, or no optional features of WebGPU.
    #[arg(long)]
    portable: bool,
    /// Compares with this file rather than with the one in benches/baselines.
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Measures times and their noise, and writes them as a baseline rather than comparing.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Writes weights, inputs and results for peers/follow.py, and times nothing.
    #[arg(long, value_name = "FOLDER")]
    export: Option<PathBuf>,
    /// Times a new process from its start to the first result of each workload, and no steps.
    #[arg(long)]
    startup: bool,
    /// Reports memory before and after 1,000 different prompt lengths, and runs no workload.
    #[cfg(feature = "extras")]
    #[arg(long)]
    prompt_lengths: bool,
    /// What `--startup` starts.
    #[arg(long, hide = true)]
    first_result: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let failures = run(&Options::parse()).unwrap_or_else(|error| vec![error.to_string()]);
    for failure in &failures {
        eprintln!("FAILED: {failure}");
    }
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(options: &Options) -> Outcome<Vec<String>> {
    #[cfg(feature = "extras")]
    if options.prompt_lengths {
        return service::prompt_lengths(&options.device).map(|()| Vec::new());
    }
    let chosen = choose(options)?;
    if options.export.is_some() || options.startup || options.first_result {
        for (name, start) in chosen {
            match &options.export {
                Some(folder) => export(options, name, start, folder)?,
                None if options.startup => service::startup(&options.device, name)?,
                None => service::first_result(&options.device, start)?,
            }
        }
        return Ok(Vec::new());
    }
    let mut baseline = Baseline::read(&options.device, options.baseline.as_deref())?;
    let mut failures = Vec::new();
    if options.save.is_some() {
        baseline.adopt(&options.device);
    }
    failures.extend(baseline.check_device(&options.device).err());
    for (name, start) in chosen {
        let problems =
            gate(options, name, start, &mut baseline).unwrap_or_else(|e| vec![e.to_string()]);
        failures.extend(problems.into_iter().map(|problem| format!("{name}: {problem}")));
    }
    if let Some(path) = &options.save {
        baseline.write(path)?;
    }
    Ok(failures)
}

fn choose(options: &Options) -> Outcome<Vec<(&'static str, Start)>> {
    let mut chosen = workloads::available(&options.device);
    let names: Vec<&str> = chosen.iter().map(|&(name, _)| name).collect();
    if let Some(name) = options.workloads.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(format!(
            "`{name}` is not one of this build's workloads for {}: {names:?}",
            options.device
        )
        .into());
    } else if chosen.is_empty() {
        return Err(format!("this build has no workloads for {}", options.device).into());
    }
    chosen.retain(|(name, _)| {
        options.workloads.is_empty() || options.workloads.iter().any(|w| w == name)
    });
    Ok(chosen)
}

/// What is wrong with the workload.
fn gate(
    options: &Options,
    name: &str,
    start: Start,
    baseline: &mut Baseline,
) -> Outcome<Vec<String>> {
    let device = &options.device;
    let workload = &mut *start(device, options.portable, &mut Data::new(device))?;
    let mut problems =
        Vec::from_iter(expected::check(kind(device), name, &workload.observe()?).err());

    let us = if options.save.is_some() {
        let repeats = (0..baseline::REPEATS).map(|_| microseconds(workload));
        baseline.record(name, repeats.collect::<Outcome<_>>()?)
    } else {
        microseconds(workload)?
    };
    problems.extend(baseline.check_time(device, name, us).err());

    let (kernels, peak_mib, device) =
        (workload.kernels(), workload.peak_bytes() >> 20, hardware(device));
    if options.json {
        let us = (us * 10.0).round() / 10.0;
        println!(
            "{}",
            json!({ "workload": name, "device": device, "us": us, "kernels": kernels, "peak_mib": peak_mib })
        );
    } else {
        println!("{name:<12} {us:>11.1} µs {kernels:>5} kernels {peak_mib:>6} MiB   {device}");
    }
    if options.profile {
        let mut profiles: Vec<_> = (0..5).map(|_| workload.profile()).collect::<Outcome<_>>()?;
        profiles.sort_by(|a, b| a.microseconds().total_cmp(&b.microseconds()));
        eprintln!("{}\n", profiles[2]);
        if let Some(folder) = &options.html {
            fs::write(folder.join(format!("{name}.html")), profiles[2].html())?;
        }
    }
    Ok(problems)
}

/// The median over seven batches of the wall time of a step, as the peers are timed.
fn microseconds(workload: &mut dyn Workload) -> Outcome<f64> {
    let mut per_step = |steps: u64| Ok(workload.time(steps)?.as_secs_f64() * 1e6 / steps as f64);
    per_step(2)?;
    let steps = ((150_000.0 / per_step(3)?) as u64).max(2);
    Ok(median((0..7).map(|_| per_step(steps)).collect::<Outcome<_>>()?))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn export(options: &Options, name: &str, start: Start, folder: &Path) -> Outcome<()> {
    let (device, folder) = (&options.device, folder.join(name));
    let mut data = Data::new(device);
    let mut workload = start(device, options.portable, &mut data)?;
    fs::create_dir_all(&folder)?;
    data.save(&folder.join("inputs.safetensors"))?;
    workload.save_weights(&folder.join("weights.safetensors"))?;
    let results = json!({ "kind": kind(device), "series": workload.observe()? });
    Ok(fs::write(folder.join("results.json"), results.to_string())?)
}

fn kind(device: &Device) -> &'static str {
    if *device == Device::cpu() { "cpu" } else { "cuda" }
}

/// The device's name, with the processor's where that is known.
fn hardware(device: &Device) -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    match model.filter(|_| kind(device) == "cpu") {
        Some((_, model)) => device.name().replacen("CPU", model, 1),
        None => device.name().to_owned(),
    }
}
