//! What a model runs and where its time goes, for people.

mod explain;
mod html;
mod limits;
mod origin;
mod profile;

use tensorweld_ir::plan::{Cost, Location};

pub(crate) use explain::{explain, resident_bytes};
pub(crate) use limits::Limits;
pub(crate) use profile::launches;
pub use profile::{LaunchProfile, Profile};

use crate::Result;
use crate::backend::{Address, Frame};

/// What any backend can say of one step of a routine.
#[derive(Clone)]
pub(crate) struct Summary {
    pub kernel: String,
    pub cost: Cost,
    /// The states that it is given.
    pub states: Vec<usize>,
}

impl Summary {
    pub fn new(kernel: &str, cost: &Cost, buffers: impl Iterator<Item = Location>) -> Summary {
        let states = buffers
            .filter_map(|at| if let Location::State(state) = at { Some(state) } else { None });
        Summary { kernel: kernel.to_owned(), cost: cost.clone(), states: states.collect() }
    }

    /// The step as it has just run: without the work for the empty part of a cache.
    pub fn without_empty_slots(
        mut self,
        frame: &Frame,
        read: impl Fn(Address) -> Result<i64>,
    ) -> Result<Summary> {
        for cache in std::mem::take(&mut self.cost.caches) {
            let [queries, slots, starts] =
                [cache.queries, cache.slots, cache.starts].map(|size| frame.sizes.eval(size));
            let mut empty = 0;
            for sequence in 0..starts {
                let offset = frame.sizes.count(cache.offset + cache.pitch * sequence);
                let start = read(frame.address(cache.start) + offset * size_of::<i64>())?;
                empty += slots - start.saturating_add(queries).clamp(0, slots);
            }
            self.cost.bytes = self.cost.bytes - cache.bytes_per_slot * empty;
            self.cost.flops = self.cost.flops - cache.flops_per_slot * empty;
        }
        Ok(self)
    }
}

/// Three significant figures and a metric prefix, as in `1.25 GB`.
fn metric(value: f64, unit: &str) -> String {
    let power = (value.max(1.0).log10() as i32 / 3).min(5);
    let (scaled, prefix) =
        (value / 1000f64.powi(power), ["", "k", "M", "G", "T", "P"][power as usize]);
    let decimals = if power == 0 { 0 } else { 2usize.saturating_sub(scaled.log10() as usize) };
    format!("{scaled:.decimals$} {prefix}{unit}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_keep_three_figures() {
        let texts = [0.0, 999.0, 1250.0, 4.56e7, 7.89e11].map(|value| super::metric(value, "B"));
        assert_eq!(texts, ["0 B", "999 B", "1.25 kB", "45.6 MB", "789 GB"]);
    }
}
