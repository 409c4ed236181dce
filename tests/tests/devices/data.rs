//! Batches, and the thread that loads them.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::channel;

use tensorweld::data::{Batch, Batches, prefetch};
use tensorweld::{Array, ErrorKind};
use tensorweld_tests::{Backend, on_each_device};

use crate::models::{INPUTS, assert_mentions, examples, mlp, snapshot};

on_each_device!(prefetched_training_resumes_bit_for_bit);

fn indices(batches: Batches, count: usize) -> Vec<Vec<usize>> {
    batches.take(count).map(|batch| batch.indices).collect()
}

#[test]
fn each_epoch_has_every_sample_once() {
    let plain = Batches::new(5, 2).unwrap();
    assert_eq!(indices(plain.clone(), 4), [vec![0, 1], vec![2, 3], vec![4], vec![0, 1]]);
    assert_eq!(indices(plain.drop_last().unwrap(), 3), [[0, 1], [2, 3], [0, 1]]);
    for samples in [1, 2, 7, 256, 257, 1500] {
        let batches = Batches::new(samples, 16).unwrap().shuffle(3);
        let steps = batches.per_epoch();
        let mut epochs =
            [0, 1].map(|at| indices(batches.clone().start_at(at * steps), steps).concat());
        assert!(samples < 7 || epochs[0] != epochs[1]);
        epochs.iter_mut().for_each(|epoch| epoch.sort_unstable());
        assert!(epochs.iter().all(|epoch| epoch.iter().copied().eq(0..samples)));
    }
}

#[test]
fn every_order_is_equally_likely() {
    let mut counts = BTreeMap::<_, f64>::new();
    for order in indices(Batches::new(4, 4).unwrap().shuffle(0), 24 * 100) {
        *counts.entry(order).or_default() += 1.0;
    }
    let chi_square: f64 = counts.values().map(|count| (count - 100.0).powi(2) / 100.0).sum();
    // One fair shuffle in a thousand passes 49.7.
    assert!(counts.len() == 24 && chi_square < 49.7, "{counts:?}");
}

/// A run that was saved by an earlier release must go on with the same samples.
#[test]
fn the_order_never_changes() {
    let batch = Batches::new(1000, 4).unwrap().shuffle(7).start_at(251).next().unwrap();
    assert_eq!((batch.epoch, batch.position), (1, 251));
    assert_eq!((batch.indices, batch.seed), (vec![443, 758, 795, 759], 16567977356126598325));
}

#[test]
fn ranks_share_the_batches_of_one_process() {
    let shard = |rank| Batches::new(20, 2).unwrap().shuffle(1).shard(rank, 3).unwrap();
    let whole = indices(Batches::new(20, 6).unwrap().shuffle(1), 8);
    let ranks = [0, 1, 2].map(|rank| Vec::from_iter(shard(rank).take(8)));
    for (step, mut wanted) in whole.iter().cloned().enumerate() {
        // Two are left for three ranks.
        if wanted.len() == 2 {
            wanted.push(whole[step - 3][0]);
        }
        for (rank, own) in ranks.iter().enumerate() {
            assert!(own[step].indices.iter().eq(wanted[rank..].iter().step_by(3)));
        }
    }
    assert_eq!(BTreeSet::from_iter(ranks.iter().flatten().map(|batch| batch.seed)).len(), 24);
}

#[test]
fn extreme_settings_work_or_are_errors() {
    let refused = |made: tensorweld::Result<Batches>, part| {
        assert_mentions(made.unwrap_err(), ErrorKind::Input, &[part]);
    };
    let small = || Batches::new(5, 4).unwrap();
    refused(Batches::new(0, 4), "from 0 samples");
    refused(Batches::new(4, 0), "batches of 0");
    refused(small().shard(2, 2), "no rank 2 among 2");
    refused(small().drop_last().unwrap().shard(0, 2), "for each of 2 ranks");
    refused(small().shard(0, 2).unwrap().drop_last(), "`drop_last` leaves none");
    assert_eq!(indices(Batches::new(2, usize::MAX).unwrap(), 2), [[0, 1]; 2]);
    assert_eq!(indices(Batches::new(2, 8).unwrap().shard(4, 5).unwrap(), 1), [[0]]);
    let huge = Batches::new(usize::MAX, 3).unwrap().shuffle(1).shard(6, 7).unwrap();
    assert_eq!(huge.start_at(usize::MAX - 2).map(|batch| batch.indices.len()).sum::<usize>(), 6);
}

#[test]
fn the_loader_is_one_item_ahead_and_ends_when_dropped() {
    let (sender, started) = channel();
    let mut items = prefetch((0..).inspect(move |&item| sender.send(item).unwrap())).unwrap();
    assert_eq!(items.next(), Some(0));
    assert_eq!([started.recv(), started.recv()], [Ok(0), Ok(1)]);
    drop(items);
    assert_eq!(started.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
}

#[test]
fn errors_and_panics_reach_the_caller_in_their_turn() {
    let texts = ["1", "x", "3"].into_iter().map(str::parse::<u8>);
    assert_eq!(Vec::from_iter(prefetch(texts.clone()).unwrap()), Vec::from_iter(texts));

    let faulty = || prefetch((0..).inspect(|&item| assert!(item < 1, "no item {item}"))).unwrap();
    let mut items = faulty();
    assert_eq!(items.next(), Some(0));
    let cause = catch_unwind(AssertUnwindSafe(|| items.next())).unwrap_err();
    assert_eq!(cause.downcast_ref::<String>().unwrap(), "no item 1");
    assert_eq!(items.next(), None);
    assert_eq!(faulty().next(), Some(0));
}

fn prefetched_training_resumes_bit_for_bit(backend: Backend) {
    let batches = Batches::new(10, 4).unwrap().shuffle(2);
    let pick = |batch: Batch| {
        let (x, y) = examples(10);
        let rows = batch.indices.iter().flat_map(|index| &x[index * INPUTS..][..INPUTS]);
        (Vec::from_iter(rows.copied()), Vec::from_iter(batch.indices.iter().map(|&at| y[at])))
    };
    let mut plain = backend.build(mlp::Model::builder());
    for (x, y) in batches.clone().take(7).map(pick) {
        plain.learn(x, y, 1e-2).unwrap();
    }

    let train_until = |model: &mut mlp::Model, end: usize| {
        let taken = model.get::<i64>("AdamW.steps").unwrap().item().unwrap() as usize;
        let device = backend.device();
        let upload = move |(x, y): (Vec<f32>, Vec<i64>)| {
            (Array::new(&device, (x, [y.len(), INPUTS])).unwrap(), Array::new(&device, y).unwrap())
        };
        let rest = batches.clone().start_at(taken).take(end - taken);
        for (x, y) in prefetch(rest.map(pick).map(upload)).unwrap() {
            model.learn(x, y, 1e-2).unwrap();
        }
    };
    let folder = tempfile::tempdir().unwrap();
    let [mut first, mut second] =
        [0, 9].map(|seed| backend.build(mlp::Model::builder().seed(seed)));
    train_until(&mut first, 4);
    first.save_state(folder.path().join("run")).unwrap();
    second.load_state(folder.path().join("run")).unwrap();
    train_until(&mut second, 7);
    assert_eq!(snapshot(&mut second), snapshot(&mut plain));
}
