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
    /// The mean cross-entropy of each of `ids` but the first, given those before it.
    fn loss(&mut self, ids: &[u32]) -> Result<f32>;
}

macro_rules! language_model {
    ($name:ident: $library:ident::$net:ident, $config:literal, |$made:ident| $prepare:block) => {
        #[model]
        pub mod $name {
            use tensorweld::models::$library::{Config, $net};
            use tensorweld::{nn::KvCache, prelude::*};

            pub const CONFIG: &str = include_str!($config);
            pub const CAPACITY: usize = 1024;
            const T: Dim = Dim::up_to(CAPACITY);

            type Cache = Vec<KvCache>;

            #[init]
            fn init() -> ($net, Cache) {
                let $made = $net::new(Config::from_json(&Json::parse(CONFIG)));
                $prepare;
                let cache = $made.cache(1, CAPACITY);
                ($made, cache)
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

            #[forward]
    fn loss(net: &$net, ids: Tensor![i64; 1, T + 1]) -> Tensor {
                net.loss(ids.narrow(1, 0, T), ids.narrow(1, 1, T))
            }
        }

        impl LanguageModel for $name::Model {
            fn capacity(&self) -> usize {
                $name::CAPACITY
            }

            fn prefill(&mut self, ids: &[u32], start: usize, temperature: f32) -> Result<Next> {
                Ok(self.prefill(ids, start as i64, temperature)?)
            }

            fn step(&mut self, token: &Array<i64>, start: usize, temperature: f32) -> Result<Next> {
                Ok(self.step(token, start as i64, temperature)?)
            }

            fn loss(&mut self, ids: &[u32]) -> Result<f32> {
                Ok(self.loss(ids)?.item()?)
            }
        }
    };
}

language_model!(gpt2: gpt::Gpt, "../../configs/gpt2.json", |gpt| {});
language_model!(smollm2: llama::Llama, "../../configs/smollm2-135m.json", |llama| {});
language_model!(smollm2_int8: llama::Llama, "../../configs/smollm2-135m.json", |llama| {
    llama.quantize(Quantization::Int8);
});
language_model!(smollm2_int4: llama::Llama, "../../configs/smollm2-135m.json", |llama| {
    // Four bits are too few for the table that the logits come from.
    llama.lm_head.quantize(Quantization::Int8);
    llama.quantize(Quantization::Int4);
});
language_model!(smollm2_q4_k: llama::Llama, "../../configs/smollm2-135m.json", |llama| {
    llama.quantize_mixed(Quantization::Q4_K);
});

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Bits {
    Int8,
    Int4,
    #[value(name = "q4_k")]
    Q4K,
}

pub fn load_gpt2(source: &Source, device: &Device, seed: u64) -> Result<gpt2::Model> {
    source.check_config(gpt2::CONFIG)?;
    let builder = gpt2::Model::builder().checkpoint_with(source.weights()?, &mappings::gpt2());
    Ok(builder.seed(seed).build(device)?)
}

pub fn load_smollm2(source: &Source, device: &Device, seed: u64) -> Result<smollm2::Model> {
    source.check_config(smollm2::CONFIG)?;
    Ok(smollm2::Model::builder().checkpoint(source.weights()?).seed(seed).build(device)?)
}

pub fn load_quantized(
    source: &Source,
    device: &Device,
    seed: u64,
    bits: Bits,
) -> Result<Box<dyn LanguageModel>> {
    source.check_config(smollm2::CONFIG)?;
    let weights = source.weights()?;
    Ok(match bits {
        Bits::Int8 => {
            Box::new(smollm2_int8::Model::builder().checkpoint(weights).seed(seed).build(device)?)
        }
        Bits::Int4 => {
            Box::new(smollm2_int4::Model::builder().checkpoint(weights).seed(seed).build(device)?)
        }
        Bits::Q4K => {
            Box::new(smollm2_q4_k::Model::builder().checkpoint(weights).seed(seed).build(device)?)
        }
    })
}
