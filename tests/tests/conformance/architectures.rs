//! Tiny ViT, RoBERTa, T5 and Whisper models against transformers', which
//! `tests/cases/architectures.py` recorded: their results, their caches and every weight's gradient.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use tensorweld::models::mappings;
use tensorweld::{Array, Builder, ErrorKind, Instance, Mapping, Result, model};
use tensorweld_tests::{Backend, assert_close, on_each_device};

use crate::case::Stored;

on_each_device!(vit_matches, roberta_matches, t5_matches, gated_t5_matches, whisper_matches);

#[model]
mod descent {
    use tensorweld::prelude::*;

    pub fn descend(loss: Tensor) {
        for (weight, gradient) in loss.backward() {
            weight.set(weight.get() - gradient);
        }
    }
}

#[model]
mod vit {
    use tensorweld::models::vit::{Config, Vit};
    use tensorweld::prelude::*;

    use super::descent::descend;

    #[init]
    fn init() -> Vit {
        Vit::new(Config::from_json(&Json::parse(include_str!(
            "../../cases/architectures/vit.json"
        ))))
    }

    #[forward]
    fn learn(net: &Vit, images: Tensor![f32; 2, 3, 7, 7], labels: Tensor![i64; 2]) -> Tensor {
        let logits = net.forward(images);
        descend(logits.cross_entropy(labels));
        logits
    }
}

#[model]
mod roberta {
    use tensorweld::models::roberta::{Config, Roberta};
    use tensorweld::prelude::*;

    use super::descent::descend;

    #[init]
    fn init() -> Roberta {
        let config = include_str!("../../cases/architectures/roberta.json");
        Roberta::new(Config::from_json(&Json::parse(config)))
    }

    #[forward]
    fn learn(net: &Roberta, ids: Tensor![i64; 3, 5]) -> Tensor {
        let hidden = ids.ne(1).unsqueeze(-1).where_cond(net.forward(ids, ids.ne(1)), 0.0);
        descend(hidden.sin().mean_all());
        hidden
    }
}

#[model]
mod t5 {
    use tensorweld::models::t5::{Config, T5};
    use tensorweld::{models::transformer::Cache, prelude::*};

    use super::descent::descend;

    const S: Dim = Dim::up_to(23);
    const T: Dim = Dim::up_to(18);

    #[init]
    fn init() -> (T5, Cache) {
        let config = include_str!("../../cases/architectures/t5.json");
        let net = T5::new(Config::from_json(&Json::parse(config)));
        let cache = net.cache(2, 23, 20);
        (net, cache)
    }

    #[forward]
    fn read(net: &T5, cache: &Cache, source: Tensor![i64; 2, S]) {
        net.remember(net.encode(source, source.ne(0)), source.ne(0), cache);
    }

    #[forward]
    fn write(net: &T5, cache: &Cache, ids: Tensor![i64; 2, T], start: Tensor![i64]) -> Tensor {
        net.logits(net.hidden_cached(ids, cache, start))
    }

    #[forward]
    fn learn(
        net: &T5,
        source: Tensor![i64; 2, 19],
        ids: Tensor![i64; 2, 18],
        targets: Tensor![i64; 2, 18],
    ) {
        descend(net.loss(source, source.ne(0), ids, targets));
    }
}

#[model]
mod flan {
    use tensorweld::models::t5::{Config, T5};
    use tensorweld::prelude::*;

    #[init]
    fn init() -> T5 {
        T5::new(Config::from_json(&Json::parse(include_str!(
            "../../cases/architectures/flan.json"
        ))))
    }

    #[forward]
    fn logits(net: &T5, source: Tensor![i64; 2, 19], ids: Tensor![i64; 2, 18]) -> Tensor {
        net.forward(source, source.ne(0), ids)
    }
}

#[model]
mod whisper {
    use tensorweld::models::whisper::{Config, Whisper, log_mel};
    use tensorweld::{models::transformer::Cache, prelude::*};

    use super::descent::descend;

    const T: Dim = Dim::up_to(18);

    #[init]
    fn init() -> (Whisper, Cache) {
        let config = include_str!("../../cases/architectures/whisper.json");
        let net = Whisper::new(Config::from_json(&Json::parse(config)));
        let cache = net.cache(2, 20);
        (net, cache)
    }

    #[forward]
    fn listen(net: &Whisper, cache: &Cache, sound: Tensor![f32; 2, 1600]) -> Tensor {
        let spectrogram = log_mel(sound, net.config.mels);
        net.remember(net.encode(spectrogram), cache);
        spectrogram
    }

    #[forward]
    fn write(net: &Whisper, cache: &Cache, ids: Tensor![i64; 2, T], start: Tensor![i64]) -> Tensor {
        net.logits(net.hidden_cached(ids, cache, start))
    }

    #[forward]
    fn learn(
        net: &Whisper,
        spectrogram: Tensor![f32; 2, 16, 10],
        ids: Tensor![i64; 2, 18],
        targets: Tensor![i64; 2, 18],
    ) {
        descend(net.loss(spectrogram, ids, targets));
    }
}

type Tensors = BTreeMap<String, Vec<f32>>;

fn read(path: &Path) -> Tensors {
    let bytes = std::fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(key, it)| (key, it.data().chunks(4).map(f32::decode_one).collect())).collect()
}

/// What transformers did with one model.
struct Run {
    /// Holds `start.safetensors`.
    folder: tempfile::TempDir,
    mapping: Mapping,
    recorded: Tensors,
}

/// The files are in the binary, which may run on another machine.
macro_rules! run {
    ($name:literal, $mapping:ident) => {
        Run::new(
            include_bytes!(concat!("../../cases/architectures/", $name, ".safetensors")),
            include_bytes!(concat!("../../cases/architectures/", $name, "-run.safetensors")),
            mappings::$mapping(),
        )
    };
}

impl Run {
    fn new(start: &[u8], recorded: &[u8], mapping: Mapping) -> Run {
        let folder = tempfile::tempdir().unwrap();
        let other = folder.path().join("run.safetensors");
        std::fs::write(&other, recorded).unwrap();
        let run = Run { folder, mapping, recorded: read(&other) };
        std::fs::write(run.start(), start).unwrap();
        run
    }

    fn start(&self) -> PathBuf {
        self.folder.path().join("start.safetensors")
    }

    fn build<M>(&self, backend: Backend, builder: Builder<M>) -> M {
        backend.build(builder.checkpoint_with(self.start(), &self.mapping))
    }

    fn floats(&self, name: &str) -> &[f32] {
        &self.recorded[&format!("inputs.{name}")]
    }

    fn integers(&self, name: &str) -> Vec<i64> {
        self.floats(name).iter().map(|&it| it as i64).collect()
    }

    fn check_result(&self, result: Result<Array<f32>>) {
        assert_close("the result", &result.unwrap().to_vec().unwrap(), &self.recorded["out"], 2e-5);
    }

    /// Feeds a decoder its two sequences of 18 ids in pieces.
    fn check_decoding(&self, mut write: impl FnMut(Vec<i64>, i64) -> Result<Array<f32>>) {
        fn cut<T: Copy>(all: &[T], positions: &Range<usize>) -> Vec<T> {
            let each = all.chunks(all.len() / 36).enumerate();
            each.filter(|(at, _)| positions.contains(&(at % 18)))
                .flat_map(|it| it.1)
                .copied()
                .collect()
        }
        let ids = self.integers("ids");
        for positions in [0..3, 3..4, 4..17, 17..18] {
            let logits = write(cut(&ids, &positions), positions.start as i64).unwrap();
            let wanted = cut(&self.recorded["out"], &positions);
            assert_close(&format!("{positions:?}"), &logits.to_vec().unwrap(), &wanted, 2e-5);
        }
        let overflow = write(cut(&ids, &(0..3)), 18).and_then(|logits| logits.to_vec());
        assert_eq!(overflow.unwrap_err().kind(), ErrorKind::Index);
    }

    /// The model's weights as it saves them, which must be under transformers' keys.
    fn saved<M>(&self, model: &mut Instance<M>) -> Tensors {
        let path = self.folder.path().join("saved.safetensors");
        model.save_with(&path, &self.mapping).unwrap();
        let saved = read(&path).into_iter();
        // transformers adds this prefix only to a model with a head.
        let saved = Tensors::from_iter(saved.map(|(key, it)| (key.replace("roberta.", ""), it)));
        assert_eq!(Vec::from_iter(saved.keys()), Vec::from_iter(read(&self.start()).keys()));
        saved
    }

    fn check_step<M>(&self, model: &mut Instance<M>) {
        let start = read(&self.start());
        let steps = |end: &Tensors| {
            let pairs = start.iter().flat_map(|(key, start)| start.iter().zip(&end[key]));
            Vec::from_iter(pairs.map(|(start, end)| start - end))
        };
        assert_close("the gradients", &steps(&self.saved(model)), &steps(&self.recorded), 1e-4);
    }
}

fn vit_matches(backend: Backend) {
    let run = run!("vit", vit);
    let mut model = run.build(backend, vit::Model::builder());
    run.check_result(model.learn(run.floats("images"), run.integers("labels")));
    run.check_step(&mut model);
}

fn roberta_matches(backend: Backend) {
    let run = run!("roberta", roberta);
    let mut model = run.build(backend, roberta::Model::builder());
    run.check_result(model.learn(run.integers("ids")));
    run.check_step(&mut model);
}

fn t5_matches(backend: Backend) {
    let run = run!("t5", t5);
    let mut model = run.build(backend, t5::Model::builder());
    // Nothing of a longer source may stay in the cache.
    model.read(vec![7_i64; 2 * 23]).unwrap();
    model.write(vec![7_i64; 2 * 18], 0).unwrap();
    model.read(run.integers("source")).unwrap();
    run.check_decoding(|ids, start| model.write(ids, start));
    model.learn(run.integers("source"), run.integers("ids"), run.integers("targets")).unwrap();
    run.check_step(&mut model);
}

fn gated_t5_matches(backend: Backend) {
    let run = run!("flan", t5);
    let mut model = run.build(backend, flan::Model::builder());
    run.check_result(model.logits(run.integers("source"), run.integers("ids")));
    assert_eq!(run.saved(&mut model), read(&run.start()));
}

fn whisper_matches(backend: Backend) {
    let run = run!("whisper", whisper);
    let mut model = run.build(backend, whisper::Model::builder());
    let spectrogram = model.listen(run.floats("sound")).unwrap().to_vec().unwrap();
    assert_close("the spectrogram", &spectrogram, run.floats("spectrogram"), 2e-5);
    run.check_decoding(|ids, start| model.write(ids, start));
    model.learn(spectrogram, run.integers("ids"), run.integers("targets")).unwrap();
    run.check_step(&mut model);
}
