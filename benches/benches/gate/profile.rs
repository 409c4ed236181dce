//! Where a step's time goes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use tensorweld_benches::{Outcome, Workload};

use crate::median;

const RUNS: usize = 5;

#[derive(Default)]
struct Total<'a> {
    launches: usize,
    us: f64,
    lines: BTreeSet<&'a str>,
}

/// A line for each kernel and amount of work, slowest first. Launches are timed one by one, so they
/// add up to more than a step takes as a graph.
pub fn table(workload: &mut dyn Workload) -> Outcome<String> {
    let runs: Vec<_> = (0..RUNS).map(|_| workload.profile()).collect::<Outcome<_>>()?;
    let mut totals: BTreeMap<_, Total> = BTreeMap::new();
    for (index, launch) in runs[0].iter().enumerate() {
        let total = totals.entry((&launch.function, launch.bytes, launch.flops)).or_default();
        total.launches += 1;
        total.us += median(runs.iter().map(|run| run[index].microseconds).collect());
        let files = launch.sites.iter().filter_map(|site| site.rsplit(['/', '\\']).next());
        total.lines.extend(files.map(|line| line.trim_end_matches(')')));
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by(|a, b| b.1.us.total_cmp(&a.1.us));

    let mut table = format!(
        "{:>10} {:>5} {:>9} {:>7} {:>8}  kernel\n",
        "µs", "times", "µs each", "GB/s", "TFLOP/s"
    );
    for ((function, bytes, flops), Total { launches, us, lines }) in &totals {
        let each = us / *launches as f64;
        let (bandwidth, rate) = (*bytes as f64 / each / 1e3, *flops as f64 / each / 1e6);
        let lines = Vec::from_iter(lines.iter().copied()).join(" ");
        writeln!(
            table,
            "{us:>10.1} {launches:>5} {each:>9.1} {bandwidth:>7.0} {rate:>8.3}  {function}  {lines}"
        )?;
    }
    writeln!(
        table,
        "{:>10.1} {:>5}",
        totals.iter().map(|(_, total)| total.us).sum::<f64>(),
        runs[0].len()
    )?;
    Ok(table)
}
