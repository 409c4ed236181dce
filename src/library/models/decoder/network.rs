/// The blocks between an embedding and an output layer.
#[tensorweld::model]
pub mod network {
    use tensorweld::nn::{Embedding, Linear, RmsNorm};
    use tensorweld::prelude::*;

    use crate::library::models::decoder::blocks::blocks::{Block, capped, normed, scaled};
    use crate::library::models::decoder::cache::cache::{Batch, LayerCache};
    use crate::library::models::decoder::config::config::Config;
    use crate::library::models::decoder::weights::weights::Weights;

    /// The network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Decoder {
        /// Its settings.
        pub config: Config,
        /// Everything before the output layer.
        pub model: Body,
        /// Maps hidden states to logits.
        pub lm_head: Linear,
        dtype: DType,
    }

    /// A [`Decoder`] without its output layer.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Body {
        /// A vector for each token.
        pub embed_tokens: Embedding,
        /// The blocks, first to last.
        pub layers: Vec<Block>,
        /// The norm after them.
        pub norm: RmsNorm,
    }

    impl Decoder {
        /// A network for arithmetic in `dtype`, whose matrices start normal with a deviation of 0.02.
        /// For f32 they are stored in the checkpoint's type, and widened as they are read.
        pub fn new(config: Config, dtype: DType) -> Self {
            let weights = Weights { config: config.clone(), dtype, prefix: "".to_string() };
            let table = weights.table("model.embed_tokens.weight");
            let model = Body {
                embed_tokens: Embedding::from_param(table),
                layers: (0..config.layers.len())
                    .map(|layer| Block::new(&config, layer, dtype))
                    .collect(),
                norm: weights.norm(config.width),
            };
            let head = if config.tied { table } else { weights.table("lm_head.weight") };
            Self { config, model, lm_head: Linear::from_params(head, None), dtype }
        }

        /// An empty cache for each block: this many pages, or a state for this many sequences.
        pub fn cache(&self, pages: usize, slots: usize) -> Vec<LayerCache> {
            self.model.layers.iter().map(|block| block.cache(pages, slots)).collect()
        }

        /// Maps ids `[..]` to what the first block takes, `[.., width]`.
        pub fn embed(&self, ids: Tensor) -> Tensor {
            scaled(
                self.model.embed_tokens.forward(ids).to_dtype(self.dtype),
                self.config.embedding_scale,
            )
        }

        /// Maps ids `[batch, length]`, which follow those in `cache` and are added to it, to what the
        /// last block gives.
        pub fn hidden_cached(&self, ids: Tensor, cache: &[LayerCache], batch: &Batch) -> Tensor {
            let blocks = self.model.layers.iter().zip(cache);
            blocks.fold(self.embed(ids), |x, (block, cache)| block.forward(x, Some((cache, batch))))
        }

        /// Maps what the last block gives, `[.., width]`, to f32 logits `[.., vocab]`.
        pub fn logits(&self, hidden: Tensor) -> Tensor {
            let logits = self.lm_head.forward(normed(&self.config, &self.model.norm, hidden));
            capped(
                scaled(logits.to_dtype(DType::F32), self.config.logit_scale),
                self.config.logit_cap,
            )
        }

        /// Maps ids `[batch, length]` to the next token's logits `[batch, length, vocab]`.
        pub fn forward(&self, ids: Tensor) -> Tensor {
            self.logits(
                self.model.layers.iter().fold(self.embed(ids), |x, block| block.forward(x, None)),
            )
        }
    }
}
