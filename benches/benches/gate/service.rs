//! What matters to a service beside the time of a step: how soon it answers, and whether it grows.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::json;
use tensorweld::Device;
use tensorweld_benches::{Data, Outcome};

use crate::workloads::Start;
use crate::{hardware, median};

const STARTS: usize = 5;

/// Prints the median time from starting a process to its first result. This process has the device
/// open meanwhile, so the driver is awake, as it is on a server.
pub fn startup(device: &Device, name: &str) -> Outcome<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--first-result", "--device", &device.to_string(), name]).stdout(Stdio::piped());
    let once = |_| -> Outcome<f64> {
        let start = Instant::now();
        let mut child = command.spawn()?;
        let answer = child.stdout.take().and_then(|output| BufReader::new(output).lines().next());
        let seconds = start.elapsed().as_secs_f64();
        let answered = child.wait()?.success() && answer.is_some();
        if answered { Ok(seconds) } else { Err(format!("{name} gave no result").into()) }
    };
    let seconds = median((0..STARTS).map(once).collect::<Outcome<_>>()?);
    println!(
        "{}",
        json!({ "workload": name, "device": hardware(device), "first_result_s": seconds })
    );
    Ok(())
}

pub fn first_result(device: &Device, start: Start) -> Outcome<()> {
    let mut workload = start(device, false, &mut Data::new(device))?;
    workload.time(1)?;
    println!("done");
    Ok(())
}

/// Prints the memory that is held after the longest prompt, after enough lengths to fill the cache
/// of graphs, and after each round of all lengths.
#[cfg(feature = "extras")]
pub fn prompt_lengths(device: &Device) -> Outcome<()> {
    const LENGTHS: usize = 1000;
    let mut model = crate::workloads::serving::prefill::compiled::Model::new(device)?;
    let ids: Vec<i64> = (0..LENGTHS as i64).collect();
    for (round, count) in [1, LENGTHS / 10, LENGTHS, LENGTHS].into_iter().enumerate() {
        let start = Instant::now();
        // 617 shares no factor with the count, so this is every length, out of order.
        for length in (0..count).map(|i| LENGTHS - i * 617 % LENGTHS) {
            model.step(&ids[..length], 0_i64)?.0.item()?;
        }
        let ms_each = start.elapsed().as_secs_f64() * 1e3 / count as f64;
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let host = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).map(str::trim);
        let peak_mib = model.peak_bytes() >> 20;
        println!(
            "{}",
            json!({ "round": round, "prompts": count, "ms_each": ms_each, "peak_mib": peak_mib, "host": host })
        );
    }
    Ok(())
}
