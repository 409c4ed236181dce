mod blocks;
mod cache;
mod config;
mod network;
mod rotary;
mod weights;

/// One decoder for the common language models, whose differences are its settings.
///
/// It computes Llama 2 and 3, Mistral, Mixtral, Qwen 2, 3 and 3.5 and their mixtures of experts,
/// Gemma 2 and 3, Phi-3, SmolLM3, Granite and GraniteMoE. Its weights have transformers' names, and
/// [`mappings::decoder`](crate::models::mappings::decoder) reads them as they are published.
#[tensorweld::model]
pub mod decoder {
    pub use super::blocks::blocks::{Attention, Block, Mlp};
    pub use super::cache::cache::{Batch, LayerCache, PAGE};
    pub use super::config::config::Config;
    pub use super::network::network::{Body, Decoder};
}
