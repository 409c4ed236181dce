//! Timed launches.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::json;
use tensorweld_ir::Precision;
use tensorweld_ir::plan::Cost;

use super::{html, metric, source_lines};
use crate::Device;
use crate::backend::Sizes;

/// The launches of some calls, each timed by itself. It displays as a table, slowest first.
///
/// On a GPU they add up to more than the calls take as graphs, in which launches overlap.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub(crate) device: Option<Device>,
    pub(crate) launches: Vec<LaunchProfile>,
}

/// One timed launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaunchProfile {
    /// The kernel's name, which says what it fuses.
    pub function: String,
    /// How long it took.
    pub microseconds: f64,
    /// How many bytes it must read and write.
    pub bytes: i64,
    /// The floating-point operations of its matrix products.
    pub flops: i64,
    /// The source lines that it was fused from.
    pub sites: Vec<String>,
    /// The bytes of the intermediate values that are alive while it runs.
    pub temporary_bytes: i64,
    /// The bytes of the state, arguments and results of its call.
    pub resident_bytes: i64,
    pub(crate) precision: Precision,
}

/// The launches of one kernel with the same amount of work.
pub(super) struct Total<'a> {
    pub first: &'a LaunchProfile,
    pub launches: usize,
    pub microseconds: f64,
    pub sites: BTreeSet<&'a str>,
}

impl LaunchProfile {
    pub(crate) fn new(function: &str, microseconds: f64, cost: &Cost, sizes: Sizes) -> Self {
        let (bytes, flops) = (sizes.eval(cost.bytes), sizes.eval(cost.flops));
        LaunchProfile {
            function: function.to_owned(),
            microseconds,
            bytes,
            flops,
            sites: source_lines(cost, sizes),
            temporary_bytes: sizes.eval(cost.live_bytes),
            resident_bytes: 0,
            precision: cost.precision,
        }
    }

    pub(super) fn work(&self) -> (&str, i64, i64) {
        (&self.function, self.bytes, self.flops)
    }
}

impl Total<'_> {
    /// Bytes and floating-point operations per second.
    pub fn rates(&self) -> [f64; 2] {
        let seconds = (self.microseconds / self.launches as f64).max(1e-3) * 1e-6;
        [self.first.bytes, self.first.flops].map(|amount| amount as f64 / seconds)
    }
}

impl Profile {
    /// In the order in which they ran.
    pub fn launches(&self) -> &[LaunchProfile] {
        &self.launches
    }

    /// The time of all of them.
    pub fn microseconds(&self) -> f64 {
        self.launches.iter().fold(0.0, |sum, launch| sum + launch.microseconds)
    }

    /// JSON for Perfetto or `chrome://tracing`, with the launches end to end.
    pub fn chrome_trace(&self) -> String {
        let mut clock = 0.0;
        let event = |launch: &LaunchProfile| {
            let LaunchProfile { function, microseconds, bytes, flops, sites, .. } = launch;
            let start = clock;
            clock += microseconds;
            let details = json!({ "bytes": bytes, "flops": flops, "source": sites });
            json!({ "name": function, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": microseconds, "args": details })
        };
        json!({ "traceEvents": self.launches.iter().map(event).collect::<Vec<_>>() }).to_string()
    }

    /// A page that needs no other file: a timeline, the memory in use along it, and each kernel
    /// against the device's limits and beside its source lines. The lines are quoted if their
    /// files can be read from the current directory. A CPU's limits are measured, in about 0.3 s.
    pub fn html(&self) -> String {
        html::page(self, self.device.as_ref().and_then(|device| device.backend().ok()?.limits()))
    }

    pub(super) fn device_name(&self) -> &str {
        self.device.as_ref().map_or("no device", Device::name)
    }

    /// Slowest first.
    pub(super) fn totals(&self) -> Vec<Total<'_>> {
        let mut totals = BTreeMap::new();
        for first in &self.launches {
            let none = Total { first, launches: 0, microseconds: 0.0, sites: BTreeSet::new() };
            let total = totals.entry(first.work()).or_insert(none);
            total.launches += 1;
            total.microseconds += first.microseconds;
            total.sites.extend(first.sites.iter().map(String::as_str));
        }
        let mut totals: Vec<Total> = totals.into_values().collect();
        totals.sort_by(|a, b| b.microseconds.total_cmp(&a.microseconds));
        totals
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{:>10} {:>5} {:>9} {:>10} {:>13}  kernel", "µs", "times", "µs each", "", "")?;
        for total in self.totals() {
            let Total { first, launches, microseconds, ref sites } = total;
            let (each, [bytes, flops]) = (microseconds / launches as f64, total.rates());
            let (bytes, flops) = (metric(bytes, "B/s"), metric(flops, "FLOP/s"));
            write!(
                f,
                "{microseconds:>10.1} {launches:>5} {each:>9.1} {bytes:>10} {flops:>13}  {} ",
                first.function
            )?;
            let short = |site: &str| {
                let (file, line) = html::places(site).last().unwrap_or((site, 0));
                format!("{}:{line}", file.rsplit(['/', '\\']).next().unwrap_or(file))
            };
            BTreeSet::from_iter(sites.iter().map(|site| short(site)))
                .iter()
                .try_for_each(|site| write!(f, " {site}"))?;
            writeln!(f)?;
        }
        write!(
            f,
            "{:>10.1} {:>5}  on {}",
            self.microseconds(),
            self.launches.len(),
            self.device_name()
        )
    }
}
