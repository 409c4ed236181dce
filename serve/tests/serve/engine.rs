//! A request's answer does not depend on what else the engine is doing.

use std::collections::VecDeque;

use tensorweld::models::decoder::Config;
use tensorweld::{Device, ErrorKind, Result};
use tensorweld_serve::__private::{Drawn, Rows, Sampler};
use tensorweld_serve::step::Limits;
use tensorweld_serve::{Answer, Engine, Finish, Network, Refusal, Request, Token};

use crate::families::Run;
use crate::models::{
    Reference, chat_program, eventually, hybrid_on_cpu, hybrid_on_gpu, hybrid_program, metric,
    path, references,
};

/// Has the engine queue a step before it reads the last one, as it does on a GPU. It fails on the
/// prompt `[FATAL]`.
struct Overlapped(Box<dyn Network>);

const FATAL: u32 = 263;

impl Network for Overlapped {
    fn config(&self) -> Config {
        self.0.config()
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn prefill(&mut self, ids: &[u32], rows: &Rows) -> Result<Drawn> {
        self.0.prefill(if ids == [FATAL] { &[FATAL + 1] } else { ids }, rows)
    }

    fn decode(&mut self, rows: &Rows) -> Result<Drawn> {
        self.0.decode(rows)
    }

    fn sampler(&mut self) -> &mut dyn Sampler {
        self.0.sampler()
    }
}

fn engine(overlaps: bool) -> Engine {
    let network = chat_program().load(&path("model"), &Device::cpu(), None).unwrap();
    Engine::start(if overlaps { Box::new(Overlapped(network)) } else { network }, 58).unwrap()
}

fn greedy(prompt: &[u32], count: usize) -> Request {
    let mut request = Request::new(prompt.to_vec());
    (request.most_tokens, request.sampling.temperature, request.alternatives) =
        (Some(count), 0.0, Some(2));
    request
}

fn tokens(mut answer: Answer) -> Vec<Token> {
    Vec::from_iter(std::iter::from_fn(|| answer.wait()))
}

fn run(engine: &Engine, requests: Vec<Request>) -> Vec<Vec<Token>> {
    engine.submit(requests).unwrap().into_iter().map(tokens).collect()
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

#[track_caller]
fn check(tokens: &[Token], reference: &Reference) {
    assert_eq!(ids(tokens), reference.answer[..tokens.len()]);
    for (scores, wanted) in tokens.iter().map(|token| &token.scores).zip(&reference.logprobs) {
        assert!(
            scores.as_ref().is_none_or(|own| (own.own - wanted).abs() < 2e-4),
            "{scores:?} is not {wanted}"
        );
    }
}

#[test]
fn greedy_text_is_transformers_alone_in_a_batch_from_a_prefix_and_when_recomputed() {
    for overlaps in [false, true] {
        let all = references();
        for reference in &all {
            let alone = &run(&engine(overlaps), vec![greedy(&reference.ids, 80)])[0];
            assert_eq!(
                (alone.len(), alone[0].cached, alone[79].finish),
                (80, 0, Some(Finish::Length))
            );
            check(alone, reference);
        }
        let engine = engine(overlaps);
        let together =
            run(&engine, all.iter().cycle().take(28).map(|own| greedy(&own.ids, 80)).collect());
        for (answer, reference) in together.iter().zip(all.iter().cycle()) {
            assert_eq!(answer.len(), 80);
            check(answer, reference);
        }
        let count = |name| metric(&engine.metrics(), name);
        assert!(
            count("cached_tokens_total") > 0 && count("preemptions_total") > 0,
            "{}",
            engine.metrics()
        );
        assert!(2 * count("steps_total") < count("generated_tokens_total"));
    }
}

#[test]
fn a_conversation_finds_its_earlier_answers_in_the_cache() {
    let (engine, reference) = (engine(true), &references()[5]);
    run(&engine, vec![greedy(&reference.ids, 70)]);
    let next =
        &run(&engine, vec![greedy(&[&reference.ids, &reference.answer[..70]].concat(), 10)])[0];
    assert_eq!((next[0].cached, ids(next)), (128, reference.answer[70..].to_vec()));
    // The last token's logits are needed, so its page is read again.
    let whole_pages = [&reference.ids, &reference.answer[..64]].concat();
    assert_eq!(
        (whole_pages.len(), run(&engine, vec![greedy(&whole_pages, 1)])[0][0].cached),
        (128, 64)
    );
}

/// Each has other settings, and so needs other calls.
fn sampled(reference: &Reference, seed: u64) -> Request {
    let mut request = Request::new(reference.ids.clone());
    (request.most_tokens, request.sampling.seed, request.ends) = (Some(70), seed, vec![40, 41]);
    match seed % 5 {
        0 => request.sampling.top_k = 7,
        1 => (request.sampling.top_p, request.alternatives) = (0.8, Some(3)),
        2 => (request.sampling.frequency_penalty, request.sampling.presence_penalty) = (0.7, 0.5),
        3 => request.sampling.biases = vec![(9, 3.0)],
        _ => request.sampling.temperature = 1.3,
    }
    request
}

#[test]
fn a_seed_gives_the_same_text_in_any_batch() {
    let requests = Vec::from_iter(
        references().iter().cycle().zip(0..20).map(|(own, seed)| sampled(own, seed)),
    );
    let (plain, overlapped) = (engine(false), engine(true));
    let alone = Vec::from_iter(requests.iter().map(|own| ids(&run(&plain, vec![own.clone()])[0])));
    assert_eq!(Vec::from_iter(run(&overlapped, requests).iter().map(|own| ids(own))), alone);
    assert!(alone.iter().any(|own| own.len() < 70) && alone.iter().any(|own| own.len() == 70));
}

#[test]
fn tokens_are_drawn_with_the_probabilities_that_the_settings_leave() {
    const DRAWS: usize = 1024;
    let (engine, prompt) = (engine(false), references()[1].ids.clone());
    let mut first = greedy(&prompt, 1);
    first.alternatives = Some(20);
    let best = run(&engine, vec![first])[0][0].scores.clone().unwrap().alternatives;
    let three: f32 = best[..3].iter().map(|own| own.1.exp()).sum();
    // The last entry is all other tokens.
    for (temperature, top_k, top_p, kept) in
        [(1.0, 0, 1.0, 21), (0.5, 6, 1.0, 6), (1.0, 0, three + 1e-4, 4)]
    {
        let mut weights = Vec::from_iter(best.iter().map(|own| (own.1 / temperature).exp()));
        weights.push(1.0 - weights.iter().sum::<f32>());
        weights.truncate(kept);
        let mut counts = vec![0.0; kept];
        for seeds in (0..DRAWS as u64).step_by(64) {
            let request = |seed| {
                let mut request = greedy(&prompt, 1);
                let own = &mut request.sampling;
                (own.temperature, own.top_k, own.top_p, own.seed, request.alternatives) =
                    (temperature, top_k, top_p, seed, None);
                request
            };
            for answer in run(&engine, (seeds..seeds + 64).map(request).collect()) {
                counts[best.iter().position(|own| own.0 == answer[0].id).unwrap_or(20)] += 1.0;
            }
        }
        let total: f32 = weights.iter().sum();
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = DRAWS as f32 * weight / total;
            assert!(
                (count - expected).abs() < 4.0 * expected.sqrt(),
                "{count} draws, for {expected}"
            );
        }
    }
}

#[test]
fn penalties_and_biases_move_the_logits_by_their_amounts() {
    let mut request = greedy(&references()[1].ids, 60);
    (request.sampling.presence_penalty, request.sampling.frequency_penalty) = (0.4, 0.3);
    let favourite = references()[1].answer[0];
    (request.sampling.biases, request.alternatives) = (vec![(favourite, 0.6)], Some(20));
    let answer = &run(&engine(true), vec![request])[0];
    for (at, token) in answer.iter().enumerate() {
        let nudged = |&(id, logprob): &(u32, f32)| {
            let count = answer[..at].iter().filter(|own| own.id == id).count() as f32;
            logprob - 0.4 * count.min(1.0) - 0.3 * count + if id == favourite { 0.6 } else { 0.0 }
        };
        let alternatives = &token.scores.as_ref().unwrap().alternatives;
        assert_eq!(
            token.id,
            alternatives.iter().max_by(|a, b| nudged(a).total_cmp(&nudged(b))).unwrap().0
        );
    }
    assert_ne!(ids(answer), references()[1].answer[..60]);
}

#[test]
fn mixed_requests_of_which_some_are_cancelled_leave_the_others_alone() {
    let (engine, all, mut random) = (engine(true), references(), fastrand::Rng::with_seed(1));
    let mut open = VecDeque::new();
    for count in 0..300 {
        let (reference, length) = (&all[random.usize(..all.len())], random.usize(1..=80));
        open.push_back((
            engine.submit(vec![greedy(&reference.ids, length)]).unwrap().remove(0),
            reference,
            length,
        ));
        while open.len() > if count < 299 { 12 } else { 0 } {
            let (mut answer, reference, length) = open.remove(random.usize(..open.len())).unwrap();
            let wanted = if random.bool() { length } else { random.usize(..length) };
            check(&Vec::from_iter((0..wanted).map(|_| answer.wait().unwrap())), reference);
        }
    }
    eventually(|| {
        ["pages_used", "requests_running", "requests_waiting"]
            .map(|name| metric(&engine.metrics(), name))
            == [0; 3]
    });
}

#[test]
fn a_full_queue_refuses_and_a_failed_model_ends_its_answers() {
    let engine = engine(true);
    let held = engine.submit(vec![greedy(&[1], 1); 63]).unwrap();
    assert_eq!(engine.submit(vec![greedy(&[1], 1); 2]).err(), Some(Refusal::Busy));
    drop(held);
    assert_eq!(run(&engine, vec![greedy(&[1], 1); 64]).len(), 64);
    assert_eq!(run(&engine, vec![greedy(&[FATAL], 1)]), [[]]);
    eventually(|| engine.submit(vec![greedy(&[1], 1)]).err() == Some(Refusal::Stopped));
}

/// Sequences that start, end and are recomputed at different times each keep their own recurrent state.
fn hybrid_matches_transformers(device: &Device, gpu_layers: Option<usize>) {
    // A GPU machine has only the binary.
    let weights = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&weights, include_bytes!("../families/qwen3_5/model.safetensors")).unwrap();
    let network = hybrid_program().load(weights.path(), device, gpu_layers).unwrap();
    let (engine, reference, starts) = (
        Engine::start(network, 8).unwrap(),
        Run::of(include_bytes!("../families/qwen3_5.run")),
        [58, 60, 59, 66],
    );
    let request = |start: usize| {
        let mut request = greedy(&reference.ids[..start], 70 - start);
        (request.sampling.temperature, request.sampling.top_k, request.sampling.biases) =
            (1.0, 1, vec![(0, 0.0)]);
        request
    };
    for (answer, start) in run(&engine, starts.map(request).into()).iter().zip(starts) {
        assert_eq!(ids(answer), reference.ids[start..]);
        for (token, logits) in answer.iter().zip(&reference.logits[start - 1..]) {
            let wanted =
                logits[token.id as usize] - logits.iter().map(|x| x.exp()).sum::<f32>().ln();
            assert!((token.scores.as_ref().unwrap().own - wanted).abs() < 2e-4);
        }
    }
    assert_eq!(metric(&engine.metrics(), "cached_tokens_total"), 0);
}

fn emulated() -> Device {
    Device::emulated_cuda(1 << 28).unwrap()
}

#[test]
fn hybrid_on_the_cpu() {
    hybrid_matches_transformers(&Device::cpu(), None);
    let refusal =
        hybrid_program().load(&path("families/qwen3_5"), &Device::cpu(), Some(1)).err().unwrap();
    assert!(refusal.to_string().contains("needs a GPU"));
}

#[test]
fn hybrid_emulated() {
    hybrid_matches_transformers(&emulated(), None);
}

#[test]
fn a_download_reports_its_own_bad_index_and_a_model_only_runs_where_it_was_compiled_for() {
    let mut model = hybrid_on_gpu::Model::new(&emulated()).unwrap();
    let mut call = |id: u32| model.prefill([id], [0i64], [0i64], [0, 0], [0, 0], [0.0]).unwrap().1;
    let good = call(3);
    assert_eq!(good.download().unwrap().wait().unwrap(), good.to_vec().unwrap());
    assert_eq!(call(24).download().unwrap().wait().unwrap_err().kind(), ErrorKind::Index);
    assert_eq!(call(3).download().unwrap().wait().unwrap(), good.to_vec().unwrap());
    for refusal in [
        hybrid_on_gpu::Model::new(&Device::cpu()).err(),
        hybrid_on_cpu::Model::new(&emulated()).err(),
    ] {
        assert!(refusal.unwrap().to_string().contains("without code for this device"));
    }
}

#[test]
fn hybrid_half_emulated() {
    hybrid_matches_transformers(&emulated(), Some(1));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_runs_the_hybrid_whole_and_in_part() {
    for layers in [None, Some(1)] {
        hybrid_matches_transformers(&Device::cuda(0).unwrap(), layers);
    }
}
