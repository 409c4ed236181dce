//! Finds tiles by changing one product's at a time and timing the whole step. A short product's
//! own time says little: it overlaps its neighbours, and may share their launch.

use std::collections::BTreeMap;

use tensorweld_codegen_cuda::{Choice, HopperTile, Key, Tile};

use crate::job::Job;
use crate::timing::{batch, median, step_time};
use crate::{Result, build};

/// A smaller share of the step's time is noise.
const LEAST_GAIN: f64 = 0.002;

/// Prints the choices after `rounds` rounds, and on standard error how the time went down.
pub fn descend(mut job: Job) -> Result<()> {
    let mut current = BTreeMap::new();
    for _ in 0..job.get("rounds", 1) {
        build::each(&[job.clone()], &mut |_, built| {
            current = built.code.products.iter().map(|&choice| (choice.key, choice)).collect();
            Ok(())
        })?;
        let tried: Vec<Choice> = current.values().flat_map(|&own| neighbours(own, &job)).collect();
        let mut winners: BTreeMap<Key, (f64, Choice)> = BTreeMap::new();
        for (choice, time) in tried.iter().zip(times(&job, &tried)?) {
            let best = winners.entry(choice.key).or_insert((time, *choice));
            *best = if time < best.0 { (time, *choice) } else { *best };
        }
        // Each is timed again beside what it would replace, with the changes kept so far.
        winners.retain(|key, (_, choice)| current[key] != *choice);
        for (key, (_, choice)) in winners {
            let rounds = times(&job, &[current[&key], choice].repeat(3))?;
            let times =
                [0, 1].map(|side| median(rounds.iter().skip(side).step_by(2).copied().collect()));
            eprintln!("{choice}: from {:.1} to {:.1} us", times[0], times[1]);
            if times[1] < times[0] * (1.0 - LEAST_GAIN) {
                job.tuning.table.choices.insert(0, choice);
                current.insert(key, choice);
            }
        }
    }
    current.values().for_each(|choice| println!("{choice}"));
    Ok(())
}

/// With `short=1`, only the tiles that can share a launch.
fn neighbours(choice: Choice, job: &Job) -> Vec<Choice> {
    let [_, m, n, _] = choice.key.sizes;
    let fits = |tile: &HopperTile| {
        (tile.is_sociable() || job.get("short", 0) == 0)
            && tile.m <= m.max(128)
            && tile.n <= n.max(64)
    };
    let tiles = HopperTile::all()
        .into_iter()
        .filter(fits)
        .map(|tile| Choice { tile: Tile::Hopper(tile), ..choice });
    let splits = [choice.splits / 2, choice.splits * 2].into_iter();
    let splits = splits.filter(|&splits| splits > 1 && choice.splits > 1);
    tiles.chain(splits.map(|splits| Choice { splits, ..choice })).collect()
}

/// The step's time with each choice in turn; infinite if it cannot run.
fn times(job: &Job, choices: &[Choice]) -> Result<Vec<f64>> {
    let with = |&choice: &Choice| {
        let mut variant = job.clone();
        variant.tuning.table.choices.insert(0, choice);
        variant
    };
    let mut times = vec![f64::INFINITY; choices.len()];
    build::each(&choices.iter().map(with).collect::<Vec<_>>(), &mut |number, built| {
        let model = &mut built.load()?;
        batch(model, 2)?;
        times[number] = step_time(job, model)?;
        Ok(())
    })?;
    Ok(times)
}
