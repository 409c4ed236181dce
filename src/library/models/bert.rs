/// BERT's encoder, which sentence embedders such as MiniLM share.
///
/// [`mappings::bert`](crate::models::mappings::bert) reads Hugging Face's checkpoints of it.
#[tensorweld::model]
pub mod bert {
    use tensorweld::nn::{Dropout, Embedding, LayerNorm, Linear, MultiheadAttention, normal};
    use tensorweld::prelude::*;

    use crate::library::models::settings::settings::{require, require_unquantized};

    /// The size of a [`Bert`].
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Config {
        /// How many different tokens there are.
        pub vocab: usize,
        /// The most positions in a sequence.
        pub context: usize,
        /// How many kinds of segment there are.
        pub segments: usize,
        /// How many blocks there are.
        pub layers: usize,
        /// How many heads attention has.
        pub heads: usize,
        /// The width of the hidden states.
        pub width: usize,
        /// The width inside the feed-forward network.
        pub hidden: usize,
        /// What the norms add to the variance.
        pub eps: f64,
        /// The dropout on the embeddings and on each residual branch.
        pub dropout: f64,
    }

    impl Config {
        /// The sizes in a Hugging Face `config.json` of BERT. Any other architecture, and any
        /// setting that this one lacks, fails the build.
        pub fn from_json(json: &Json) -> Self {
            require(json, "model_type", &[r#""bert""#]);
            Self::of_any_type(json)
        }

        /// [`from_json`](Self::from_json), whatever the `model_type`.
        pub(crate) fn of_any_type(json: &Json) -> Self {
            require(json, "hidden_act", &[r#""gelu""#, r#""gelu_python""#]);
            require(json, "position_embedding_type", &[r#""absolute""#]);
            require(json, "is_decoder", &["false"]);
            require(json, "add_cross_attention", &["false"]);
            require_unquantized(json);
            Self {
                vocab: json.at("vocab_size").usize(),
                context: json.at("max_position_embeddings").usize(),
                segments: json.at("type_vocab_size").usize(),
                layers: json.at("num_hidden_layers").usize(),
                heads: json.at("num_attention_heads").usize(),
                width: json.at("hidden_size").usize(),
                hidden: json.at("intermediate_size").usize(),
                eps: json.get("layer_norm_eps").map_or(1e-12, |eps| eps.f64()),
                dropout: json.get("hidden_dropout_prob").map_or(0.1, |p| p.f64()),
            }
        }
    }

    /// The network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Bert {
        /// A vector for each token.
        pub tokens: Embedding,
        /// A vector for each position.
        pub positions: Embedding,
        /// A vector for each kind of segment.
        pub segments: Embedding,
        /// Applied to their sum.
        pub norm: LayerNorm,
        /// Applied after that, and to each branch before it is added.
        pub dropout: Dropout,
        /// The layers, first to last.
        pub blocks: Vec<Block>,
    }

    /// Self-attention and a feed-forward network, each before a norm.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Block {
        /// The self-attention.
        pub attention: MultiheadAttention,
        /// The norm after it.
        pub norm1: LayerNorm,
        /// Widens.
        pub up: Linear,
        /// Narrows again.
        pub down: Linear,
        /// The norm after that.
        pub norm2: LayerNorm,
    }

    impl Bert {
        /// A network with random weights.
        pub fn new(config: Config) -> Self {
            let Config { width, hidden, eps, .. } = config;
            let table = |rows: usize| Embedding::from_param(normal((rows, width), 0.02));
            let block = |_| Block {
                attention: MultiheadAttention::new(width, config.heads),
                norm1: LayerNorm::new(width).eps(eps),
                up: Linear::new(width, hidden),
                down: Linear::new(hidden, width),
                norm2: LayerNorm::new(width).eps(eps),
            };
            Self {
                tokens: table(config.vocab),
                positions: table(config.context),
                segments: table(config.segments),
                norm: LayerNorm::new(width).eps(eps),
                dropout: Dropout::new(config.dropout),
                blocks: (0..config.layers).map(block).collect(),
            }
        }

        /// Maps ids `[batch, length]` to hidden states `[batch, length, width]`. `keep`, shaped like
        /// the ids, is false for padding. Without `segments` every token is in the first.
        pub fn forward(&self, ids: Tensor, keep: Tensor, segments: Option<Tensor>) -> Tensor {
            self.run(ids, keep, segments, self.positions.weight.get().narrow(0, 0, ids.size(1)))
        }

        /// [`forward`](Self::forward) with these vectors for the positions.
        pub(crate) fn run(
            &self,
            ids: Tensor,
            keep: Tensor,
            segments: Option<Tensor>,
            positions: Tensor,
        ) -> Tensor {
            let segments = match segments {
                Some(segments) => self.segments.forward(segments),
                None => self.segments.weight.get().select(0, 0),
            };
            let mut x = self
                .dropout
                .forward(self.norm.forward(self.tokens.forward(ids) + segments + positions));
            let seen = keep.unsqueeze(1).unsqueeze(1);
            for block in &self.blocks {
                let mixed = block.attention.attend(x, x, |q, k, v| q.masked_attention(k, v, seen));
                x = block.norm1.forward(x + self.dropout.forward(mixed));
                let fed = block.down.forward(block.up.forward(x).gelu());
                x = block.norm2.forward(x + self.dropout.forward(fed));
            }
            x
        }

        /// A vector of length one for each sequence, `[batch, width]`: the direction of the mean of
        /// its hidden states, which is sentence-transformers' `mean` pooling. A model that was trained
        /// with another needs that applied to [`forward`](Self::forward).
        pub fn embed(&self, ids: Tensor, keep: Tensor) -> Tensor {
            keep.unsqueeze(-1).where_cond(self.forward(ids, keep, None), 0.0).sum(1).normalize(-1)
        }
    }
}
