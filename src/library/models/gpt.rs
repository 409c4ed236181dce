/// A decoder-only transformer in the manner of GPT-2.
///
/// [`mappings::gpt2`](crate::models::mappings::gpt2) reads Hugging Face's checkpoints of it.
#[tensorweld::model]
pub mod gpt {
    use tensorweld::nn::{
        Dropout, Embedding, KvCache, LayerNorm, Linear, merge_heads, normal, split_heads,
    };
    use tensorweld::prelude::*;

    use crate::library::models::settings::settings::{
        require, require_number, require_unquantized,
    };

    /// The size of a [`Gpt`].
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Config {
        /// How many different tokens there are.
        pub vocab: usize,
        /// The most positions in a sequence.
        pub context: usize,
        /// How many blocks there are.
        pub layers: usize,
        /// How many heads attention has.
        pub heads: usize,
        /// The width of the residual stream, a multiple of `heads`.
        pub width: usize,
        /// The dropout on the embeddings and on each residual branch.
        pub dropout: f64,
    }

    impl Config {
        /// The sizes in a Hugging Face `config.json` of GPT-2. Any other architecture, and any
        /// setting that this one lacks, fails the build.
        pub fn from_json(json: &Json) -> Self {
            let activations = [r#""gelu_new""#, r#""gelu_pytorch_tanh""#, r#""gelu_fast""#];
            require(json, "model_type", &[r#""gpt2""#]);
            require(json, "activation_function", &activations);
            require(json, "scale_attn_weights", &["true"]);
            require(json, "scale_attn_by_inverse_layer_idx", &["false"]);
            require(json, "tie_word_embeddings", &["true"]);
            require(json, "add_cross_attention", &["false"]);
            require(json, "is_causal", &["true"]);
            require_number(json, "layer_norm_epsilon", 1e-5);
            require_unquantized(json);
            // transformers lets the name that other models use override GPT-2's own.
            let size = |common, own| json.get(common).unwrap_or_else(|| json.at(own)).usize();
            let width = size("hidden_size", "n_embd");
            require_number(json, "n_inner", 4.0 * width as f64);
            Self {
                vocab: json.at("vocab_size").usize(),
                context: size("max_position_embeddings", "n_positions"),
                layers: size("num_hidden_layers", "n_layer"),
                heads: size("num_attention_heads", "n_head"),
                width,
                dropout: json.get("resid_pdrop").map_or(0.0, |p| p.f64()),
            }
        }
    }

    /// The network. Its output layer shares the token embedding's weight.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Gpt {
        /// A vector for each token.
        pub tokens: Embedding,
        /// A vector for each position.
        pub positions: Embedding,
        /// Applied to their sum.
        pub dropout: Dropout,
        /// The layers, first to last.
        pub blocks: Vec<Block>,
        /// The norm before the output layer.
        pub norm: LayerNorm,
    }

    impl Gpt {
        /// A network whose weights start normal with a deviation of 0.02, and whose biases are zero.
        pub fn new(config: Config) -> Self {
            Self {
                tokens: Embedding::from_param(normal((config.vocab, config.width), 0.02)),
                positions: Embedding::from_param(normal((config.context, config.width), 0.02)),
                dropout: Dropout::new(config.dropout),
                blocks: (0..config.layers).map(|_| Block::new(config)).collect(),
                norm: LayerNorm::new(config.width),
            }
        }

        /// Maps ids `[batch, length]` to the final hidden states `[batch, length, width]`.
        pub fn hidden(&self, ids: Tensor) -> Tensor {
            let positions = self.positions.weight.get().narrow(0, 0, ids.size(1));
            let x = self.dropout.forward(self.tokens.forward(ids) + positions);
            self.norm.forward(self.blocks.iter().fold(x, |x, block| block.forward(x)))
        }

        /// An empty cache for each block, of the weights' type.
        pub fn cache(&self, batch: usize, capacity: usize) -> Vec<KvCache> {
            let width = self.tokens.weight.shape()[1];
            let empty =
                |block: &Block| KvCache::new((batch, block.heads, capacity, width / block.heads));
            let cache: Vec<KvCache> = self.blocks.iter().map(empty).collect();
            cache.to_dtype(self.tokens.weight.dtype());
            cache
        }

        /// [`hidden`](Self::hidden) for ids that follow the first `start` positions in `cache`, and
        /// are added to it. `start` is an integer scalar.
        pub fn hidden_cached(&self, ids: Tensor, cache: &[KvCache], start: Tensor) -> Tensor {
            let positions = self.positions.weight.get().narrow_at(0, start, ids.size(1));
            let mut x = self.dropout.forward(self.tokens.forward(ids) + positions);
            for (block, cache) in self.blocks.iter().zip(cache) {
                x = block.apply(x, |q, k, v| cache.attend(start, q, k, v));
            }
            self.norm.forward(x)
        }

        /// Maps hidden states `[.., width]` to logits `[.., vocab]`.
        pub fn logits(&self, hidden: Tensor) -> Tensor {
            hidden.linear(self.tokens.weight.get(), None)
        }

        /// Maps ids `[batch, length]` to the next token's logits `[batch, length, vocab]`.
        pub fn forward(&self, ids: Tensor) -> Tensor {
            self.logits(self.hidden(ids))
        }

        /// The mean cross-entropy of predicting `targets` from `ids`, both `[batch, length]`.
        pub fn loss(&self, ids: Tensor, targets: Tensor) -> Tensor {
            self.forward(ids).flatten(0, 1).cross_entropy(targets.flatten(0, 1))
        }
    }

    /// Causal self-attention and a feed-forward network, each after a norm.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Block {
        /// How many heads attention has.
        pub heads: usize,
        /// The norm before attention.
        pub norm1: LayerNorm,
        /// The norm before the feed-forward network.
        pub norm2: LayerNorm,
        /// Makes the queries, keys and values, side by side.
        pub qkv: Linear,
        /// Mixes the heads' results.
        pub proj: Linear,
        /// Widens four times.
        pub up: Linear,
        /// Narrows again.
        pub down: Linear,
        /// Applied to each branch before it is added.
        pub dropout: Dropout,
    }

    impl Block {
        /// One layer of a [`Gpt`].
        pub fn new(config: Config) -> Self {
            let Config { heads, width, .. } = config;
            assert!(
                heads > 0 && width.is_multiple_of(heads),
                "a width of {width} does not divide into {heads} heads"
            );
            Self {
                heads,
                norm1: LayerNorm::new(width),
                norm2: LayerNorm::new(width),
                qkv: linear(width, 3 * width),
                proj: linear(width, width),
                up: linear(width, 4 * width),
                down: linear(4 * width, width),
                dropout: Dropout::new(config.dropout),
            }
        }

        /// Maps `[batch, length, width]` to the same shape.
        pub fn forward(&self, x: Tensor) -> Tensor {
            self.apply(x, Tensor::causal_attention)
        }

        fn apply(
            &self,
            x: Tensor,
            attend: impl FnOnce(Tensor, Tensor, Tensor) -> Tensor,
        ) -> Tensor {
            let parts = self.qkv.forward(self.norm1.forward(x)).chunk(3, -1);
            let [q, k, v] = [0, 1, 2].map(|part| split_heads(parts[part], self.heads));
            let x = x + self.dropout.forward(self.proj.forward(merge_heads(attend(q, k, v))));
            let wide = self.up.forward(self.norm2.forward(x)).gelu_tanh();
            x + self.dropout.forward(self.down.forward(wide))
        }
    }

    fn linear(inputs: usize, outputs: usize) -> Linear {
        Linear::from_params(
            normal((outputs, inputs), 0.02),
            Some(Param::new(Tensor::zeros(outputs))),
        )
    }
}
