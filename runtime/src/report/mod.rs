//! What a model runs and where its time goes, for people.

mod explain;
mod html;
mod limits;
mod profile;

use tensorweld_ir::plan::Cost;

pub(crate) use explain::{explain, resident_bytes};
pub(crate) use limits::Limits;
pub use profile::{LaunchProfile, Profile};

use crate::backend::Sizes;

/// What any backend can say of one step of a routine.
#[derive(Clone)]
pub(crate) struct Summary {
    pub kernel: String,
    pub cost: Cost,
}

fn source_lines(cost: &Cost, sizes: Sizes) -> Vec<String> {
    cost.sites.iter().filter_map(|&site| sizes.schema.sites.get(site as usize).cloned()).collect()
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
