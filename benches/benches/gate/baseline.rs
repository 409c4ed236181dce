//! The saved times of one device.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tensorweld::Device;
use tensorweld_benches::Outcome;

use crate::{hardware, kind, median};

/// How many times a workload is measured for a baseline.
pub const REPEATS: usize = 5;

/// One run cannot see how machines of a kind differ, so no tolerance is tighter than this.
const LEAST_TOLERANCE: f64 = 0.05;

#[derive(Serialize, Deserialize)]
pub struct Baseline {
    device: String,
    workloads: BTreeMap<String, Saved>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    us: f64,
    /// How much slower a run may be, as a fraction: three times the spread that was measured.
    tolerance: f64,
}

impl Baseline {
    pub fn read(device: &Device, path: Option<&Path>) -> Outcome<Baseline> {
        let text = match (path, kind(device)) {
            (Some(path), _) => {
                &fs::read_to_string(path).map_err(|e| format!("{}: {e}", path.display()))?
            }
            (None, "cpu") => include_str!("../../baselines/cpu.json"),
            (None, _) if device.to_string().starts_with("wgpu") => {
                include_str!("../../baselines/wgpu.json")
            }
            (None, _) => include_str!("../../baselines/cuda.json"),
        };
        Ok(serde_json::from_str(text)
            .map_err(|error| format!("the baseline is unreadable: {error}"))?)
    }

    pub fn write(&self, path: &Path) -> Outcome<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        Ok(fs::write(path, text).map_err(|error| format!("{}: {error}", path.display()))?)
    }

    /// Makes this the device's baseline. Another device's times are forgotten.
    pub fn adopt(&mut self, device: &Device) {
        if self.device != hardware(device) {
            *self = Baseline { device: hardware(device), workloads: BTreeMap::new() };
        }
    }

    /// Saves the median of the times, and returns it.
    pub fn record(&mut self, name: &str, times: Vec<f64>) -> f64 {
        let us = median(times.clone());
        let spread = times.iter().map(|time| (time / us - 1.0).abs()).fold(0.0, f64::max);
        let tolerance = ((3.0 * spread).max(LEAST_TOLERANCE) * 100.0).ceil() / 100.0;
        self.workloads.insert(name.to_owned(), Saved { us: (us * 10.0).round() / 10.0, tolerance });
        us
    }

    pub fn check_device(&self, device: &Device) -> Result<(), String> {
        let (saved, here) = (&self.device, hardware(device));
        if *saved == here {
            return Ok(());
        }
        Err(format!(
            "the baseline is for {saved}, not {here}; `--save FILE` makes one for `--baseline FILE`"
        ))
    }

    pub fn check_time(&self, device: &Device, name: &str, us: f64) -> Result<(), String> {
        match self.workloads.get(name) {
            // That has been reported, and the times say nothing.
            _ if self.check_device(device).is_err() => Ok(()),
            None => Err("the baseline has no time for it".to_owned()),
            Some(&Saved { us: saved, tolerance }) if us > saved * (1.0 + tolerance) => {
                Err(format!(
                    "{us:.1} µs is more than {:.0}% over the baseline's {saved}",
                    tolerance * 100.0
                ))
            }
            Some(_) => Ok(()),
        }
    }
}
