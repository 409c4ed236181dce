//! Finds the fastest tile for each product, timed in its place among the other kernels.

use std::collections::BTreeMap;

use tensorweld_codegen_cuda::{Choice, HopperTile, Key};

use crate::Result;
use crate::build::Built;
use crate::timing::{batch, median};

/// The rate, in bytes per microsecond, at which a later kernel adds up partial products.
const SUMMING_RATE: f64 = 2.5e6;
/// The microseconds that its launch adds.
const LAUNCH: f64 = 1.0;

/// Each job with each tile, and with the two likeliest splits of k. With `short=1`, only the
/// tiles that can share a launch; with `whole=1`, only the likeliest split.
pub fn variants(jobs: &[String]) -> Vec<String> {
    let mut variants = Vec::new();
    for job in jobs {
        let is_short = job.contains("short=1");
        for tile in HopperTile::all().into_iter().filter(|tile| !is_short || tile.is_sociable()) {
            variants
                .extend((0..if job.contains("whole=1") { 1 } else { 2 }).map(|rank| {
                    format!("{job} tile={tile} split_rank={rank} grouped_megabytes=0")
                }));
        }
    }
    variants
}

#[derive(Default)]
pub struct Table(BTreeMap<Key, Vec<(Choice, Vec<f64>)>>);

impl Table {
    pub fn measure(&mut self, built: &Built) -> Result<()> {
        let (code, model) = (built.code, &mut built.load()?);
        batch(model, 1)?;
        model.start_profile();
        batch(model, 3)?;
        for launch in model.finish_profile().launches() {
            let Some(&choice) = code.choices.get(&launch.function) else { continue };
            let [batch, m, n, _] = choice.key.sizes;
            let partial_bytes =
                if choice.splits > 1 { 4 * choice.splits * batch * m * n } else { 0 };
            let summing =
                if partial_bytes > 0 { LAUNCH + partial_bytes as f64 / SUMMING_RATE } else { 0.0 };
            let time = launch.microseconds + summing;
            let tried = self.0.entry(choice.key).or_default();
            match tried.iter_mut().find(|(known, _)| *known == choice) {
                Some((_, times)) => times.push(time),
                None => tried.push((choice, vec![time])),
            }
        }
        Ok(())
    }

    /// The table on standard output, and each product's best few on standard error.
    pub fn print(self) {
        let is_whole =
            |tried: &[(Choice, Vec<f64>)]| tried.iter().any(|(choice, _)| choice.splits == 1);
        let whole: Vec<[i64; 4]> =
            self.0.iter().filter(|(_, tried)| is_whole(tried)).map(|(key, _)| key.sizes).collect();
        // Splitting moves the epilogue to another kernel, so those times do not compare.
        for (_, tried) in
            self.0.into_iter().filter(|(key, tried)| is_whole(tried) || !whole.contains(&key.sizes))
        {
            let mut tried: Vec<(Choice, f64)> =
                tried.into_iter().map(|(choice, times)| (choice, median(times))).collect();
            tried.sort_by(|a, b| a.1.total_cmp(&b.1));
            println!("{}", tried[0].0);
            tried.iter().take(4).for_each(|(choice, time)| eprintln!("{choice} {time:.1} us"));
        }
    }
}
