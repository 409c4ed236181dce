//! Whole training steps: parity between devices, and what must and must not change on a replay.

use std::collections::BTreeMap;
use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use tensorweld::{Device, ErrorKind};
use tensorweld_tests::{Backend, assert_close, on_each_cuda_device, on_each_device};

use crate::models::{assert_mentions, examples, gpt_bf16, gpt_f32, mlp, snapshot};

on_each_device!(
    a_network_learns,
    one_seed_gives_the_same_bits,
    each_step_sees_its_learning_rate,
    each_call_draws_a_new_mask,
    a_resumed_run_is_bit_equal,
    loading_weights_refreshes_their_narrow_copies,
);
on_each_cuda_device!(
    f32_matches_the_cpu,
    bf16_matches_the_cpu,
    replay_is_bit_equal_to_plain_launches
);

/// The loss of each step, and the state after the last.
type History = (Vec<f32>, BTreeMap<String, Vec<f32>>);

/// Trains a GPT on batches of these shapes.
macro_rules! train {
    ($model:expr, $shapes:expr, $lr:expr) => {{
        let model = &mut $model;
        let step = |shape: [usize; 2]| {
            let text: Vec<i64> = (0..=shape[0] * shape[1]).map(|i| (i * i % 37) as i64).collect();
            let (ids, targets) = (&text[..text.len() - 1], &text[1..]);
            model.learn((ids, shape), (targets, shape), $lr).unwrap().item().unwrap()
        };
        let history: History = ($shapes.map(step).to_vec(), snapshot(model));
        history
    }};
}

/// The first is repeated, so that its graph is replayed, and comes back after another.
const SHAPES: [[usize; 2]; 4] = [[2, 20], [2, 20], [3, 7], [2, 20]];

fn a_network_learns(backend: Backend) {
    let (mut model, (x, y)) = (backend.build(mlp::Model::builder()), examples(32));
    let losses: Vec<f32> =
        (0..30).map(|_| model.learn(&x, &y, 3e-2).unwrap().item().unwrap()).collect();
    assert!(losses[0] > 1.4 && losses[29] < 0.2, "{losses:?}");
    let steps = model.names().find(|name| name.ends_with("steps")).unwrap().to_owned();
    assert_eq!(model.get::<i64>(&steps).unwrap().item().unwrap(), 30);
}

/// With no learning rate, Adam's moments are the gradients and their squares.
fn assert_same_gradients(got: &History, wanted: &History, tolerance: f32) {
    assert_close("losses", &got.0, &wanted.0, tolerance / 10.0);
    for (name, wanted) in &wanted.1 {
        assert_close(
            name,
            &got.1[name],
            wanted,
            if name.ends_with("square") { 2.0 * tolerance } else { tolerance },
        );
    }
}

fn f32_matches_the_cpu(backend: Backend) {
    let history =
        |backend: Backend| train!(backend.build(gpt_f32::Model::builder()), [[3, 48], [1, 5]], 0.0);
    assert_same_gradients(&history(backend), &history(Backend::Cpu), 1e-4);
}

fn bf16_matches_the_cpu(backend: Backend) {
    let history = |backend: Backend| {
        train!(backend.build(gpt_bf16::Model::builder()), [[3, 48], [1, 5]], 0.0)
    };
    assert_same_gradients(&history(backend), &history(Backend::Cpu), 5e-2);
}

fn replay_is_bit_equal_to_plain_launches(backend: Backend) {
    let history = |plain| {
        train!(backend.build(gpt_bf16::Model::builder().plain_launches(plain)), SHAPES, 1e-2)
    };
    assert!(history(false) == history(true));
}

fn one_seed_gives_the_same_bits(backend: Backend) {
    let history =
        |seed| train!(backend.build(gpt_bf16::Model::builder().seed(seed)), [[2, 9]; 2], 1e-2);
    let first = history(1);
    assert!(first == history(1));
    assert_ne!(first.0, history(2).0);
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let history = |threads| {
        train!(
            gpt_f32::Model::new(&Device::cpu_with(threads, "")).unwrap(),
            [[8, 48], [5, 31]],
            1e-2
        )
    };
    let alone = history(1);
    assert!([2, 3, 7].into_iter().all(|threads| history(threads) == alone));
}

#[test]
fn every_instruction_set_gives_the_same_gradients() {
    let history = |cap| {
        train!(gpt_f32::Model::new(&Device::cpu_with(2, cap)).unwrap(), [[3, 48], [1, 3]], 0.0)
    };
    let baseline = history("baseline");
    for cap in ["avx2", "avx512"] {
        assert_same_gradients(&history(cap), &baseline, 1e-4);
    }
    let error = gpt_f32::Model::new(&Device::cpu_with(1, "sse")).unwrap_err();
    assert_mentions(error, ErrorKind::Device, &["TENSORWELD_CPU_ISA", "`sse`"]);
}

fn each_step_sees_its_learning_rate(backend: Backend) {
    let (mut model, (x, y)) = (backend.build(mlp::Model::builder()), examples(8));
    let mut weights = model.get::<f32>("out.weight").unwrap().to_vec().unwrap();
    for lr in [1e-2, 1e-2, 0.0, 1e-4, 0.0, 1e-2] {
        model.learn(&x, &y, lr).unwrap();
        let updated = model.get::<f32>("out.weight").unwrap().to_vec().unwrap();
        let moved =
            updated.iter().zip(&weights).map(|(new, old)| (new - old).abs()).fold(0.0, f32::max);
        assert!((0.5 * lr..=1.5 * lr).contains(&moved), "a rate of {lr} moved a weight by {moved}");
        weights = updated;
    }
}

fn each_call_draws_a_new_mask(backend: Backend) {
    let masks = |model: &mut mlp::Model| {
        [(); 4].map(|()| {
            let (dropped, gradient) = model.thin(vec![1.0; 240]).unwrap();
            let dropped = dropped.to_vec().unwrap();
            assert_eq!(dropped, gradient.to_vec().unwrap(), "the backward pass has another mask");
            dropped
        })
    };
    let mut model = backend.build(mlp::Model::builder().seed(3));
    let first = masks(&mut model);
    assert!((1..4).all(|call| !first[..call].contains(&first[call])));
    assert_eq!(first, masks(&mut Backend::Cpu.build(mlp::Model::builder().seed(3))));

    model.reseed(4).unwrap();
    assert_ne!(masks(&mut model), first);
    model.reseed(3).unwrap();
    assert_eq!(masks(&mut model), first);
}

fn a_resumed_run_is_bit_equal(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let mut model = backend.build(gpt_bf16::Model::builder().seed(5));
    train!(model, [[2, 9]], 1e-2);
    model.save_state(&path).unwrap();
    let uninterrupted = train!(model, [[2, 9]; 2], 1e-2);

    let mut fresh = backend.build(gpt_bf16::Model::builder());
    for model in [&mut fresh, &mut model] {
        model.load_state(&path).unwrap();
        assert!(train!(*model, [[2, 9]; 2], 1e-2) == uninterrupted);
    }
}

/// The test runs itself again, saving after every step, and kills that process wherever it is.
#[test]
fn a_killed_run_resumes_bit_for_bit() {
    const TARGET: &str = "TENSORWELD_TEST_TRAIN_TO";
    let new = |seed| mlp::Model::builder().seed(seed).build(&Device::cpu()).unwrap();
    let step = |model: &mut mlp::Model, number: i64| {
        let (x, y) = examples(3 + number as usize % 5);
        model.learn(x, y, 1e-2).unwrap();
    };
    if let Some(path) = env::var_os(TARGET) {
        let mut model = new(3);
        for number in 0.. {
            step(&mut model, number);
            model.save_state(&path).unwrap();
            println!("saved");
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["a_killed_run_resumes", "--nocapture"]).env(TARGET, &path).stdout(Stdio::piped());
    let mut child = child.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.by_ref().map(Result::unwrap).filter(|line| line == "saved").nth(4).unwrap();
    child.kill().unwrap();
    assert!(!child.wait().unwrap().success());

    let (mut resumed, mut uninterrupted) = (new(0), new(3));
    resumed.load_state(&path).unwrap();
    let done = resumed.get::<i64>("AdamW.steps").unwrap().item().unwrap();
    (done..done + 5).for_each(|number| step(&mut resumed, number));
    (0..done + 5).for_each(|number| step(&mut uninterrupted, number));
    assert!(done >= 5 && snapshot(&mut resumed) == snapshot(&mut uninterrupted));
}

fn loading_weights_refreshes_their_narrow_copies(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    let mut source = backend.build(gpt_bf16::Model::builder().seed(1));
    source.save(&path).unwrap();
    let wanted = train!(source, [[1, 9]], 0.0).0;

    let mut model = backend.build(gpt_bf16::Model::builder().seed(2));
    assert_ne!(train!(model, [[1, 9]], 0.0).0, wanted);
    model.load(&path).unwrap();
    model.reseed(1).unwrap();
    assert_eq!(train!(model, [[1, 9]], 0.0).0, wanted);
}
