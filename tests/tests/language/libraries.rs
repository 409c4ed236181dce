//! Models that import libraries: from another crate, from another module, and Tensorweld's own.

use tensorweld::model;

agree_with_rustc!(across_crates, layers, transformers, images);

#[model]
mod helpers {
    pub use tensorweld_test_library::blocks::*;

    pub fn scales() -> Vec<f64> {
        config().at("scales").items().iter().map(|scale| scale.f64()).collect()
    }
}

#[model(__graph_only)]
mod across_crates {
    use tensorweld::prelude::*;
    use tensorweld_test_library::blocks::{self, Residual as Block};

    use super::helpers::{Gate, WIDTH, scales, squash};

    #[init]
    fn init() -> Vec<Block> {
        let config = blocks::config();
        assert!(config.get("unset").is_none() && config.at("name").at("gated").bool());
        assert_eq!(config.at("name").at("kind").string(), "residual");
        let gates = scales().into_iter().map(Gate::Scaled).take(config.at("depth").usize());
        let mut net: Vec<Block> = gates.chain([Gate::Open]).map(Block::new).collect();
        net.freeze();
        net[1].inner.add_lora(2, 4.0);
        net
    }

    #[forward]
    fn run(net: &Vec<Block>, x: Tensor![f32; 2, WIDTH]) -> Tensor {
        squash(net.iter().fold(x, |x, block| block.forward(x))).sum_all().backward().norm()
    }
}

#[test]
fn state_is_named_by_its_path() {
    let states = across_crates::__record().unwrap().schema.states;
    let names: Vec<&str> = states.iter().map(|state| &*state.tensor.name).collect();
    for name in ["0.inner.weight", "2.inner.bias", "1.inner.lora.a", "1.inner.lora.b"] {
        assert!(names.contains(&name), "{names:?} lacks {name}");
    }
}

#[model(__graph_only)]
mod layers {
    use tensorweld::nn::*;
    use tensorweld::optim::{Adam, Schedule};
    use tensorweld::prelude::*;

    type Net = Vec<Box<dyn Layer>>;

    #[init]
    fn init() -> (Net, Adam) {
        let padded = ConvOptions { padding: 1, ..Default::default() };
        let starts = [
            xavier_uniform((6, 6)),
            xavier_normal((6, 6)),
            kaiming_uniform((6, 6)),
            kaiming_normal((6, 6)),
        ];
        let net: Net = vec![
            Box::new(Conv2d::new(2, 4, 3, ConvOptions { groups: 2, ..padded })),
            Box::new(GroupNorm::new(2, 4)),
            Box::new(ConvTranspose2d::new(4, 6, 2, ConvOptions { stride: 2, ..padded })),
            Box::new(Pool2d::Average(2)),
            Box::new(Pool2d::Global),
            Box::new(starts.map(|weight| Linear::from_params(weight, None)).to_vec()),
            Box::new(Activation::LeakyRelu(0.2)),
            Box::new(Dropout::new(0.1)),
        ];
        let optimizer = Adam::new(net.params());
        (net, optimizer)
    }

    #[train]
    fn learn(net: &Net, optimizer: &Adam, x: Tensor![f32; 2, 2, 4, 4]) {
        let lr = Schedule::linear(1e-2, 0.0, 10).at(optimizer.0.steps.get());
        optimizer.step(net.forward(x).mean_all().backward(), lr);
    }
}

#[model(__graph_only, precision = tf32)]
mod transformers {
    use tensorweld::models::{bert, gpt, llama};
    use tensorweld::nn::KvCache;
    use tensorweld::prelude::*;

    const T: Dim = Dim::up_to(8);
    const LLAMA: &str = r#"{
        "hidden_act": "silu", "hidden_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2,
        "vocab_size": 11, "num_hidden_layers": 2, "intermediate_size": 12, "rms_norm_eps": 1e-5,
        "rope_theta": 500000, "tie_word_embeddings": true,
        "rope_scaling": {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    }"#;

    struct Nets(gpt::Gpt, llama::Llama, bert::Bert);

    #[init]
    fn init() -> (Nets, [Vec<KvCache>; 2]) {
        let (vocab, context, layers, heads, width, dropout) = (11, 8, 2, 2, 8, 0.1);
        let bert = bert::Config {
            vocab,
            context,
            segments: 2,
            layers,
            heads,
            width,
            hidden: 5,
            eps: 1e-12,
            dropout,
        };
        let nets = Nets(
            gpt::Gpt::new(gpt::Config { vocab, context, layers, heads, width, dropout }),
            llama::Llama::new(llama::Config::from_json(&Json::parse(LLAMA))),
            bert::Bert::new(bert),
        );
        let caches = [nets.0.cache(1, 8), nets.1.cache(1, 8)];
        (nets, caches)
    }

    #[train]
    fn learn(nets: &Nets, ids: Tensor![i64; 3, T]) -> Tensor {
        let embedded = nets.2.embed(ids, ids.gt(0)).sum_all();
        (nets.0.loss(ids, ids) + nets.1.loss(ids, ids) + embedded).backward().norm()
    }

    #[forward]
    fn extend(
        nets: &Nets,
        caches: &[Vec<KvCache>; 2],
        ids: Tensor![i64; 1, T],
        start: Tensor![i64],
    ) -> Tensor {
        nets.0.hidden_cached(ids, &caches[0], start) + nets.1.hidden_cached(ids, &caches[1], start)
    }
}

#[model(__graph_only)]
mod images {
    use tensorweld::models::resnet::{Config, ResNet};
    use tensorweld::prelude::*;

    const H: Dim = Dim::up_to(64);

    #[init]
    fn init() -> ResNet {
        ResNet::new(Config { depths: [1, 2, 1, 1], ..Config::standard(50, 7) })
    }

    #[forward]
    fn classify(net: &ResNet, images: Tensor![f32; 1, 3, H, 32]) -> Tensor {
        net.forward(images)
    }
}

#[model]
mod started {
    use tensorweld::{nn::MultiheadAttention, prelude::*};

    #[init]
    fn init() -> MultiheadAttention {
        MultiheadAttention::xavier(96, 2)
    }

    #[forward]
    fn bounds(layer: &MultiheadAttention) -> Tensor {
        Tensor::stack(layer.params().iter().map(|param| param.get().reshape(-1).abs().amax(0)), 0)
    }
}

#[test]
fn attention_can_start_as_pytorchs_does() {
    let mut model = started::Model::new(&tensorweld::Device::cpu()).unwrap();
    let (joint, output) = ((6.0_f32 / (96.0 + 3.0 * 96.0)).sqrt(), 96_f32.sqrt().recip());
    let wanted = [joint, 0.0, joint, 0.0, joint, 0.0, output, 0.0];
    for (found, bound) in model.bounds().unwrap().to_vec().unwrap().into_iter().zip(wanted) {
        assert!((0.99 * bound..=bound).contains(&found), "{found} is not just below {bound}");
    }
}
