//! Finds each product's fastest tile and split.
//!
//! All products try their second-best candidate in one variant, their third-best in the next, and so
//! on, each timed by itself. Whole calls then decide which of the winners to keep, since a short
//! product overlaps its neighbours and may share their launch.

use std::collections::BTreeMap;

use tensorweld_codegen_cuda::{Choice, Key};

use super::trial::{Bench, Call, median};
use crate::Result;

/// For the best split of k and the runners-up, how many tiles are tried.
const TILES_TRIED: [i64; 3] = [7, 2, 1];
/// A smaller gain is noise.
const LEAST_GAIN: f64 = 0.02;
/// Bytes of partial products that a later kernel adds up in a microsecond.
const SUMMING_RATE: f64 = 2.5e6;
/// In microseconds.
const SHORT_PRODUCT: f64 = 40.0;

/// Every product's choice, and the calls' microseconds before and after.
pub(super) fn search(bench: &Bench) -> Result<(Vec<Choice>, [f64; 2])> {
    let untuned = bench.trial(&[], &[])?;
    let (calls, usual) = (bench.calls(&untuned)?, untuned.code.products.clone());
    let times = candidate_times(bench, &calls)?;
    let time_of = |choice: &Choice| {
        times.get(&choice.key)?.iter().find(|own| own.0 == *choice).map(|own| own.1)
    };
    let winners = |may_replace: &dyn Fn(&Choice, &Choice, f64) -> bool| {
        let winner = |old: &Choice| {
            let before = time_of(old)?;
            let rivals = times[&old.key].iter().filter(|(new, time)| {
                // Splitting moves the epilogue to another kernel, so those times do not compare.
                (new.splits == 1) == (old.splits == 1)
                    && *time < before * (1.0 - LEAST_GAIN)
                    && may_replace(old, new, before)
            });
            Some(rivals.min_by(|a, b| a.1.total_cmp(&b.1))?.0)
        };
        Vec::from_iter(usual.iter().map(|old| winner(old).unwrap_or(*old)))
    };
    let mut finalists = vec![
        winners(&|_, _, time| time > SHORT_PRODUCT),
        winners(&|old, new, time| {
            time > SHORT_PRODUCT || (new.tile.is_sociable() && new.splits == old.splits)
        }),
        winners(&|_, _, _| true),
    ];
    finalists.dedup();
    finalists.retain(|choices| *choices != usual);
    let others = finalists.iter().map(|choices| bench.trial(choices, &[]));
    let mut trials = [Ok(untuned)].into_iter().chain(others).collect::<Result<Vec<_>>>()?;

    // Rounds take turns, because a GPU's clock drifts.
    let mut rounds = vec![Vec::new(); trials.len()];
    for _ in 0..3 {
        for (trial, own) in trials.iter().zip(&mut rounds) {
            own.push(bench.whole_times(trial, &calls)?);
        }
    }
    let medians = |rounds: &Vec<Vec<f64>>| {
        Vec::from_iter(
            (0..calls.len()).map(|call| median(rounds.iter().map(|own| own[call]).collect())),
        )
    };
    let medians = Vec::from_iter(rounds.iter().map(medians));
    // Each call counts alike, however short.
    let score = |trial: usize| medians[trial].iter().map(|time| time.ln()).sum::<f64>();
    let best = (0..trials.len()).min_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap_or(0);
    Ok((trials.swap_remove(best).code.products, [0, best].map(|trial| medians[trial].iter().sum())))
}

/// The microseconds of each choice that was tried, with those of adding up its partial products.
fn candidate_times(bench: &Bench, calls: &[Call]) -> Result<BTreeMap<Key, Vec<(Choice, f64)>>> {
    let ranks =
        (0..).zip(TILES_TRIED).flat_map(|(split, tiles)| (0..tiles).map(move |tile| (split, tile)));
    let modelled =
        ranks.map(|(split, tile)| vec![("table", 0), ("split_rank", split), ("tile_rank", tile)]);
    let (mut samples, mut seen) = (BTreeMap::<Key, Vec<(Choice, Vec<f64>)>>::new(), Vec::new());
    for mut constants in [Vec::new()].into_iter().chain(modelled) {
        constants.push(("grouped_megabytes", 0));
        let trial = bench.trial(&[], &constants)?;
        if trial.code.products.iter().all(|choice| seen.contains(choice)) {
            continue;
        }
        seen.extend(&trial.code.products);
        for (choice, time) in bench.product_times(&trial, calls)? {
            let tried = samples.entry(choice.key).or_default();
            match tried.iter_mut().find(|(known, _)| *known == choice) {
                Some((_, times)) => times.push(time),
                None => tried.push((choice, vec![time])),
            }
        }
    }
    let time = |(choice, times): (Choice, Vec<f64>)| {
        let [batch, m, n, _] = choice.key.sizes;
        let partial_bytes = if choice.splits > 1 { 4 * choice.splits * batch * m * n } else { 0 };
        (choice, median(times) + partial_bytes as f64 / SUMMING_RATE)
    };
    Ok(samples
        .into_iter()
        .map(|(key, tried)| (key, tried.into_iter().map(time).collect()))
        .collect())
}
