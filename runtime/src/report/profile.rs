//! Timed launches.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use serde_json::json;
use tensorweld_ir::Precision;
use tensorweld_ir::plan::Plan;

use super::origin::{self, Origin};
use super::{Limits, Summary, html, metric, resident_bytes};
use crate::Device;
use crate::backend::{EntryRoutine, Sizes};

/// The launches of some calls, each timed by itself. It displays as a table for each entry point,
/// slowest first, with the share of the device's roofline that each kernel reaches.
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
    pub(crate) entry: String,
    pub(crate) layers: Vec<String>,
    /// The first launch of a call has those of its entry point.
    pub(crate) cliffs: Vec<String>,
}

/// The launches of one kernel with the same amount of work.
pub(super) struct Total<'a> {
    pub first: &'a LaunchProfile,
    pub launches: usize,
    pub microseconds: f64,
    pub origin: Origin<'a>,
}

/// The launches of one call, from its steps and their times.
pub(crate) fn launches(
    timed: Vec<(Summary, f64)>,
    plan: &Plan<Summary>,
    call: EntryRoutine,
    sizes: Sizes,
) -> Vec<LaunchProfile> {
    let (schema, resident_bytes) = (sizes.schema, resident_bytes(plan, call, sizes).iter().sum());
    let mut cliffs = origin::cliffs(call.of(plan), schema);
    let launch = |(step, microseconds): (Summary, f64)| LaunchProfile {
        microseconds,
        bytes: sizes.eval(step.cost.bytes),
        flops: sizes.eval(step.cost.flops),
        sites: origin::sites(&step, schema).map(str::to_owned).collect(),
        temporary_bytes: sizes.eval(step.cost.live_bytes),
        resident_bytes,
        precision: step.cost.precision,
        entry: schema.entries[call.entry].name.clone(),
        layers: origin::layers(&step, schema, plan).into_iter().map(str::to_owned).collect(),
        cliffs: std::mem::take(&mut cliffs),
        function: step.kernel,
    };
    timed.into_iter().map(launch).collect()
}

impl LaunchProfile {
    pub(super) fn work(&self) -> (&str, &str, i64, i64) {
        (&self.entry, &self.function, self.bytes, self.flops)
    }
}

impl Total<'_> {
    /// Bytes and floating-point operations per second.
    pub fn rates(&self) -> [f64; 2] {
        let seconds = (self.microseconds / self.launches as f64).max(1e-3) * 1e-6;
        [self.first.bytes, self.first.flops].map(|amount| amount as f64 / seconds)
    }

    /// The least time that its bytes or its operations need, over the time that it took.
    fn roofline_share(&self, limits: Limits) -> f64 {
        let [bytes, flops] = self.rates();
        (bytes / limits.bytes).max(flops / limits.flops(self.first.precision))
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
        html::page(self, self.limits())
    }

    fn limits(&self) -> Option<Limits> {
        self.device.as_ref()?.backend().ok()?.limits()
    }

    pub(super) fn device_name(&self) -> &str {
        self.device.as_ref().map_or("no device", Device::name)
    }

    /// Slowest first.
    pub(super) fn totals(&self) -> Vec<Total<'_>> {
        let mut totals = HashMap::new();
        for first in &self.launches {
            let none = Total { first, launches: 0, microseconds: 0.0, origin: Origin::default() };
            let total = totals.entry(first.work()).or_insert(none);
            total.launches += 1;
            total.microseconds += first.microseconds;
            total.origin.sites.extend(first.sites.iter().map(String::as_str));
            total.origin.layers.extend(first.layers.iter().map(String::as_str));
        }
        let mut totals: Vec<Total> = totals.into_values().collect();
        totals.sort_unstable_by(|a, b| {
            b.microseconds.total_cmp(&a.microseconds).then(a.first.work().cmp(&b.first.work()))
        });
        totals
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (totals, limits) = (self.totals(), self.limits());
        for entry in BTreeSet::from_iter(self.launches.iter().map(|launch| &*launch.entry)) {
            writeln!(
                f,
                "{:>10} {:>5} {:>9} {:>33}  {entry}",
                "µs", "times", "µs each", "roofline"
            )?;
            for total in totals.iter().filter(|total| total.first.entry == *entry) {
                let Total { first, launches, microseconds, origin } = total;
                let (each, [bytes, flops]) = (microseconds / *launches as f64, total.rates());
                let (bytes, flops) = (metric(bytes, "B/s"), metric(flops, "FLOP/s"));
                let share = limits.map_or(String::new(), |limits| {
                    format!("{:.0}%", 100.0 * total.roofline_share(limits))
                });
                let (rates, name) =
                    (format!("{bytes:>10} {flops:>13} {share:>8}"), &first.function);
                writeln!(
                    f,
                    "{microseconds:>10.1} {launches:>5} {each:>9.1} {rates}  {name}  {origin}"
                )?;
            }
            let own = self.launches.iter().filter(|launch| launch.entry == *entry);
            BTreeSet::from_iter(own.flat_map(|launch| &launch.cliffs).map(String::as_str))
                .iter()
                .try_for_each(|cliff| writeln!(f, "  {cliff}"))?;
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
