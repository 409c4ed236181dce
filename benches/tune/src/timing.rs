//! Times a job's step, as a whole and launch by launch.

use std::collections::BTreeSet;
use std::time::Instant;

use tensorweld::Instance;
use tensorweld_runtime::embed;

use crate::Result;
use crate::build::{Built, Model};
use crate::job::Job;

/// The microseconds that each of `count` steps takes.
pub fn batch(model: &mut Instance<Model>, count: usize) -> Result<f64> {
    let start = Instant::now();
    (0..count).try_for_each(|_| embed::call_dynamic(model, 0, &[]).map(drop))?;
    model.sync()?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
}

/// A step's microseconds, as the median of seven batches.
pub fn step_time(job: &Job, model: &mut Instance<Model>) -> Result<f64> {
    let count = (job.get("milliseconds", 10) as f64 * 1e3 / batch(model, 2)?).max(2.0) as usize;
    Ok(median((0..7).map(|_| batch(model, count)).collect::<Result<_>>()?))
}

pub fn report(built: &Built) -> Result<()> {
    let (Built { job, code, .. }, model) = (built, &mut built.load()?);
    batch(model, 3)?;
    let digest: Vec<f32> = embed::call_dynamic(model, 1, &[])?.remove(0).typed().to_vec()?;
    let time = step_time(job, model)?;
    let (launches, peak) = (code.plan.entries[0].steps.len(), model.peak_bytes() >> 20);
    println!("{}: {:.1} us, {launches} launches, {peak} MiB, digest {digest:.4?}", job.line, time);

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

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
