//! The language models, each with a cache and a sampler on the device.

use tensorweld::models::mappings;
use tensorweld::{Array, Device, model};
use tensorweld_pretrained::{Result, Source};

/// The next token, and the logits that it was drawn from.
pub type Next = (Array<i64>, Array<f32>);

pub trait LanguageModel: Send {
    /// How many positions its cache holds.
    fn capacity(&self) -> usize;
    /// Reads `ids`, which follow `start` positions that it has read before.
    fn prefill(&mut self, ids: &[u32], start: usize, temperature: f32) -> Result<Next>;
    /// `prefill` for one token that is still on the device.
    fn step(&mut self, token: &Array<i64>, start: usize, temperature: f32) -> Result<Next>;
}

macro_rules! language_model {
    ($name:ident: $library:ident::$net:ident, $config:literal, $capacity:literal) => {
        #[model]
        pub mod $name {
            use tensorweld::models::$library::{Config, $net};
            use tensorweld::{nn::KvCache, prelude::*};

            pub const CONFIG: &str = include_str!($config);
            const T: Dim = Dim::up_to($capacity);

            type Cache = Vec<KvCache>;

            #[init]
            fn init() -> ($net, Cache) {
                let net = $net::new(Config::from_json(&Json::parse(CONFIG)));
                let cache = net.cache(1, $capacity);
                (net, cache)
            }

            #[forward]
            fn prefill(
                net: &$net,
                cache: &Cache,
        ids: Tensor![i64; T],
                start: Tensor![i64],
                temperature: Tensor![f32],
            ) -> (Tensor, Tensor) {
                let hidden = net.hidden_cached(ids.unsqueeze(0), cache, start);
                let logits = net.logits(hidden.select(1, -1));
                (logits.sample(temperature), logits)
            }

            #[forward]
            fn step(
                net: &$net,
                cache: &Cache,
        token: Tensor![i64; 1],
                start: Tensor![i64],
                temperature: Tensor![f32],
            ) -> (Tensor, Tensor) {
                let logits =
                    net.logits(net.hidden_cached(token.unsqueeze(0), cache, start).squeeze(1));
                (logits.sample(temperature), logits)
            }
        }

        impl LanguageModel for $name::Model {
            fn capacity(&self) -> usize {
                $capacity
            }

            fn prefill(&mut self, ids: &[u32], start: usize, temperature: f32) -> Result<Next> {
                Ok(self.prefill(ids, start as i64, temperature)?)
            }

            fn step(&mut self, token: &Array<i64>, start: usize, temperature: f32) -> Result<Next> {
                Ok(self.step(token, start as i64, temperature)?)
            }
        }
    };
}

language_model!(gpt2: gpt::Gpt, "../../configs/gpt2.json", 1024);
language_model!(smollm2: llama::Llama, "../../configs/smollm2-135m.json", 1024);

pub fn load_gpt2(source: &Source, device: &Device, seed: u64) -> Result<gpt2::Model> {
    source.check_config(gpt2::CONFIG)?;
    let builder = gpt2::Model::builder().checkpoint_with(source.weights()?, &mappings::gpt2());
    Ok(builder.seed(seed).build(device)?)
}

pub fn load_smollm2(source: &Source, device: &Device, seed: u64) -> Result<smollm2::Model> {
    source.check_config(smollm2::CONFIG)?;
    Ok(smollm2::Model::builder().checkpoint(source.weights()?).seed(seed).build(device)?)
}
