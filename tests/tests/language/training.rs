//! The tools around an optimizer, loops, sampling and caches, each against its definition.

use tensorweld::{ErrorKind, model};
use tensorweld_tests::{Backend, assert_close, on_each_device};

on_each_device!(
    groups_and_accumulation,
    weight_averages,
    schedules,
    sampling,
    loops,
    cached_decoding
);

#[model]
mod tools {
    use tensorweld::optim::{Accumulator, Schedule, Sgd, WeightAverage};
    use tensorweld::prelude::*;

    const T: Dim = Dim::up_to(4096);

    struct Averages {
        equal: WeightAverage,
        moving: WeightAverage,
    }

    #[init]
    fn init() -> ([Param; 2], Sgd, Accumulator, Averages) {
        let pair = [1.0, 2.0].map(|start| Param::new(Tensor::full((), start)));
        let sgd =
            Sgd::new([pair[0]]).weight_decay(0.5).group([pair[1]]).weight_decay(0.0).lr_scale(10.0);
        let (equal, moving) =
            (WeightAverage::new([pair[0]]), WeightAverage::new([pair[1]]).decay(0.75));
        (pair, sgd, Accumulator::new(pair), Averages { equal, moving })
    }

    fn both(pair: &[Param; 2]) -> Tensor {
        Tensor::stack(pair.map(Param::get), 0)
    }

    #[train]
    fn accumulate(pair: &[Param; 2], sums: &Accumulator, slopes: Tensor![f32; 2]) {
        sums.add((both(pair) * slopes).sum_all().backward());
    }

    #[train]
    fn step(pair: &[Param; 2], sgd: &Sgd, sums: &Accumulator) -> Tensor {
        sgd.step(sums.take(), 0.1);
        both(pair)
    }

    #[train]
    fn visit(pair: &[Param; 2], averages: &Averages, value: Tensor![f32]) {
        pair.iter().for_each(|param| param.set(value));
        averages.equal.update();
        averages.moving.update();
    }

    #[forward]
    fn swap(pair: &[Param; 2], averages: &Averages) -> Tensor {
        averages.equal.swap();
        averages.moving.swap();
        both(pair)
    }

    #[forward]
    fn rates(step: Tensor![i64]) -> Tensor {
        let schedules = [
            Schedule::constant(2.0).warmup(4),
            Schedule::linear(2.0, 1.0, 10),
            Schedule::cosine(2.0, 1.0, 10),
            Schedule::stepped(2.0, 0.5, 5),
        ];
        Tensor::stack(schedules.map(|schedule| schedule.at(step)), 0)
    }

    /// How often each token is drawn, and each side of a die comes up.
    #[forward]
    fn shares(
        logits: Tensor![f32; 5],
        temperature: Tensor![f32],
        k: Tensor![i64],
        p: Tensor![f32],
    ) -> (Tensor, Tensor) {
        let kept = logits.keep_top_k(k).keep_top_p(p, temperature).expand((20_000, 5));
        let die = Tensor::randint(-2, 4, 20_000) + 2;
        (kept.sample(temperature).one_hot(5).mean(0), die.one_hot(6).mean(0))
    }

    /// The running sum of the table's rows that `ids` names, each dropped at random.
    #[train]
    fn tally(table: Tensor![f32; 3], ids: Tensor![i64; T]) -> (Tensor, Tensor, Tensor) {
        let (total, sums) = scan(Tensor::zeros(1), ids, |sum, id| {
            let sum = sum + table.index_select(0, id.unsqueeze(0)).dropout(0.5);
            (sum, sum)
        });
        (total, sums, grad(total, table))
    }
}

fn groups_and_accumulation(backend: Backend) {
    let mut model = backend.build(tools::Model::builder());
    model.accumulate([1.0, 2.0]).unwrap();
    model.accumulate([3.0, -1.0]).unwrap();
    assert_close("a step", &model.step().unwrap().to_vec().unwrap(), &[0.75, 1.5], 1e-6);
    assert_close("empty sums", &model.step().unwrap().to_vec().unwrap(), &[0.75, 1.5], 1e-6);
}

fn weight_averages(backend: Backend) {
    let mut model = backend.build(tools::Model::builder());
    assert_eq!(model.swap().unwrap().to_vec().unwrap(), [1.0, 2.0]);
    [4.0, 8.0, 0.0].into_iter().for_each(|value| model.visit(value).unwrap());
    assert_close("the averages", &model.swap().unwrap().to_vec().unwrap(), &[4.0, 3.75], 1e-6);
    assert_eq!(model.swap().unwrap().to_vec().unwrap(), [0.0, 0.0]);
}

fn schedules(backend: Backend) {
    let mut model = backend.build(tools::Model::builder());
    let wanted = [(0, [0.5, 2.0, 2.0, 2.0]), (5, [2.0, 1.5, 1.5, 1.0]), (12, [2.0, 1.0, 1.0, 0.5])];
    for (step, rates) in wanted {
        assert_close("the rates", &model.rates(step).unwrap().to_vec().unwrap(), &rates, 1e-6);
    }
}

fn sampling(backend: Backend) {
    let mut model = backend.build(tools::Model::builder());
    let logits = [0.1, 0.4, 0.05, 0.25, 0.2].map(f32::ln);
    let settings: [(f32, i64, f32, [f32; 5]); 5] = [
        (1.0, 9, 1.0, [0.1, 0.4, 0.05, 0.25, 0.2]),
        (0.5, 5, 1.0, [0.01, 0.16, 0.0025, 0.0625, 0.04]),
        (1.0, 3, 1.0, [0.0, 0.4, 0.0, 0.25, 0.2]),
        (1.0, 5, 0.6, [0.0, 0.4, 0.0, 0.25, 0.0]),
        (0.0, 5, 0.9, [0.0, 1.0, 0.0, 0.0, 0.0]),
    ];
    for (temperature, k, p, weights) in settings {
        let (tokens, sides) = model.shares(logits, temperature, k, p).unwrap();
        let total: f32 = weights.iter().sum();
        for (share, weight) in tokens.to_vec().unwrap().into_iter().zip(weights) {
            // Four standard deviations of a share of 20,000 draws are at most 0.014.
            assert!(
                (share - weight / total).abs() < 0.014 && (share > 0.0) == (weight > 0.0),
                "{share}"
            );
        }
        assert_close("a die", &sides.to_vec().unwrap(), &[1.0 / 6.0; 6], 0.04);
    }
}

fn loops(backend: Backend) {
    let mut model = backend.build(tools::Model::builder());
    let table = [1.0, 1024.0, 0.0];
    for length in [0, 1, 13, 200] {
        let ids: Vec<i64> = (0..length).map(|at| at % 2).collect();
        let (total, sums, slopes) = model.tally(table, &ids).unwrap();
        let (total, slopes) = (total.item().unwrap(), slopes.to_vec().unwrap());
        assert_eq!(sums.to_vec().unwrap().last(), (length > 0).then_some(&total));
        assert_eq!(
            total,
            slopes[0] + 1024.0 * slopes[1],
            "the backward pass drops what the forward one did"
        );
        assert!(
            length < 200 || (60.0..140.0).contains(&slopes[0]),
            "each turn draws anew: {slopes:?}"
        );
    }
    let outcome = model.tally(table, [0, 3, 1]).and_then(|results| results.0.item());
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Index);
}

#[model]
mod decoder {
    use tensorweld::models::llama::{Config, Llama};
    use tensorweld::{nn::KvCache, prelude::*};

    const T: Dim = Dim::up_to(6);

    #[init]
    fn init() -> (Llama, Vec<KvCache>) {
        let llama = Llama::new(Config {
            vocab: 10,
            layers: 2,
            width: 16,
            heads: 4,
            kv_heads: 2,
            head_width: 4,
            hidden: 8,
            eps: 1e-5,
            rope_base: 100.0,
            rope_scaling: None,
            tied: false,
        });
        // Small weights would attend evenly, whatever the positions.
        llama.params().into_iter().for_each(|param| param.set(Tensor::randn(param.shape()) * 0.5));
        let cache = llama.cache(1, 6);
        (llama, cache)
    }

    #[forward]
    fn whole(llama: &Llama, ids: Tensor![i64; 1, 6]) -> Tensor {
        llama.forward(ids)
    }

    #[forward]
    fn extend(
        llama: &Llama,
        cache: &Vec<KvCache>,
        ids: Tensor![i64; 1, T],
        start: Tensor![i64],
    ) -> Tensor {
        llama.logits(llama.hidden_cached(ids, cache, start))
    }
}

fn cached_decoding(backend: Backend) {
    let mut model = backend.build(decoder::Model::builder());
    let ids: [i64; 6] = [3, 1, 4, 1, 5, 9];
    let pieces =
        [0..3, 3..4, 4..6].map(|at| model.extend(&ids[at.clone()], at.start as i64).unwrap());
    let whole = model.whole(ids).unwrap().to_vec().unwrap();
    assert_close("the logits", &pieces.map(|piece| piece.to_vec().unwrap()).concat(), &whole, 1e-5);
    let error = model.extend([1_i64, 2], 5).and_then(|logits| logits.to_vec()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Index, "{error}");
}
