/// T5, an encoder and a decoder of text: the original, and the gated form of v1.1 and Flan-T5.
///
/// [`mappings::t5`](crate::models::mappings::t5) reads Hugging Face's checkpoints of it.
#[tensorweld::model]
pub mod t5 {
    use tensorweld::nn::{
        Activation, Dropout, Embedding, KvCache, Linear, MultiheadAttention, RmsNorm, normal,
    };
    use tensorweld::prelude::*;

    use crate::library::models::settings::settings::{
        activation, require, require_encoder_decoder, require_unquantized,
    };
    use crate::library::models::transformer::transformer::{
        Block, Cache, Cross, FeedForward, Stack, Widen,
    };

    /// The size of a [`T5`].
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Config {
        /// How many different tokens there are.
        pub vocab: usize,
        /// How many blocks the encoder has.
        pub encoder_layers: usize,
        /// How many blocks the decoder has.
        pub decoder_layers: usize,
        /// The width of the residual stream.
        pub width: usize,
        /// How many heads attention has.
        pub heads: usize,
        /// The width of a head.
        pub head_width: usize,
        /// The width inside the feed-forward network.
        pub hidden: usize,
        /// The function inside it.
        pub activation: Activation,
        /// Whether that function's result gates a second projection.
        pub gated: bool,
        /// Into how many buckets the offsets from a query to a key fall.
        pub buckets: usize,
        /// The distance from which all share a bucket.
        pub max_distance: usize,
        /// What the norms add to the mean square.
        pub eps: f64,
        /// The dropout around each stack, on each residual branch and in the feed-forward network.
        pub dropout: f64,
        /// Whether the output layer shares the embedding's weight.
        pub tied: bool,
        /// Whether the output layer's input is divided by the square root of the width.
        pub scaled: bool,
    }

    impl Config {
        /// The sizes in a Hugging Face `config.json` of T5. Any other architecture, and any setting
        /// that this one lacks, fails the build.
        pub fn from_json(json: &Json) -> Self {
            require(json, "model_type", &[r#""t5""#]);
            require(json, "is_decoder", &["false"]);
            require_encoder_decoder(json);
            require_unquantized(json);
            let size = |key: &str, usual: usize| json.get(key).map_or(usual, |size| size.usize());
            let flag = |key: &str, usual: bool| json.get(key).map_or(usual, |flag| flag.bool());
            let form = json.get("feed_forward_proj").map_or("relu".to_string(), |it| it.string());
            let function = match (json.get("dense_act_fn"), form.as_str()) {
                (Some(name), _) => activation("dense_act_fn", &name.string()),
                (None, "gated-gelu") => Activation::GeluTanh,
                (None, "gated-relu") => Activation::Relu,
                (None, "gated-silu") => Activation::Silu,
                (None, name) => activation("feed_forward_proj", name),
            };
            // transformers 5 saves every T5 as tied, and an untied one as not scaled.
            let is_said_tied = flag("tie_word_embeddings", true);
            let scaled = flag("scale_decoder_outputs", is_said_tied);
            let layers = json.at("num_layers").usize();
            Self {
                vocab: json.at("vocab_size").usize(),
                encoder_layers: layers,
                decoder_layers: size("num_decoder_layers", layers),
                width: json.at("d_model").usize(),
                heads: json.at("num_heads").usize(),
                head_width: json.at("d_kv").usize(),
                hidden: json.at("d_ff").usize(),
                activation: function,
                gated: flag("is_gated_act", form.starts_with("gated-")),
                buckets: size("relative_attention_num_buckets", 32),
                max_distance: size("relative_attention_max_distance", 128),
                eps: json.get("layer_norm_epsilon").map_or(1e-6, |eps| eps.f64()),
                dropout: json.get("dropout_rate").map_or(0.1, |p| p.f64()),
                tied: is_said_tied && scaled,
                scaled,
            }
        }

        /// Which of `count` buckets each of `distances` is in. The first half hold one distance each,
        /// and the rest grow geometrically.
        fn bucket(&self, distances: Tensor, count: usize) -> Tensor {
            let exact = count / 2;
            let growth =
                (self.max_distance as f64 / exact as f64).powf(1.0 / (count - exact) as f64);
            // Comparing integers gives the same buckets on every device, which a logarithm would not.
            (1..count - exact).fold(distances.clamp(0, exact as i64), |bucket, step| {
                let first = (exact as f64 * growth.powi(step as i32) - 1e-9).ceil() as i64;
                bucket + distances.ge(first).to_dtype(DType::I64)
            })
        }
    }

    /// The network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct T5 {
        /// Its size.
        pub config: Config,
        /// A vector for each token, on both sides.
        pub tokens: Embedding,
        /// What the encoder's self-attention adds to its scores, for each bucket and head.
        pub encoder_bias: Embedding,
        /// The encoder's blocks.
        pub encoder: Stack<RmsNorm>,
        /// What the decoder's self-attention adds to its scores.
        pub decoder_bias: Embedding,
        /// The decoder's blocks.
        pub decoder: Stack<RmsNorm>,
        /// Maps hidden states to logits.
        pub head: Linear,
    }

    /// A layer that keeps the variance of `inputs` values, over `shrink`.
    fn linear(inputs: usize, outputs: usize, shrink: usize) -> Linear {
        let deviation = ((inputs * shrink) as f64).sqrt().recip();
        Linear::from_params(normal((outputs, inputs), deviation), None)
    }

    fn stack(config: Config, layers: usize, is_decoder: bool) -> Stack<RmsNorm> {
        let Config { width, heads, head_width, hidden, .. } = config;
        let (inner, dropout) = (heads * head_width, Dropout::new(config.dropout));
        let norm = || RmsNorm::new(width).eps(config.eps);
        let attention = || MultiheadAttention {
            // The scores are not scaled, so the queries start small.
            q_proj: linear(width, inner, head_width),
            k_proj: linear(width, inner, 1),
            v_proj: linear(width, inner, 1),
            out_proj: linear(inner, width, 1),
            heads,
        };
        let wide = || linear(width, hidden, 1);
        let block = |_| Block {
            norm1: norm(),
            attention: attention(),
            cross: is_decoder.then(|| Cross { norm: norm(), attention: attention() }),
            norm2: norm(),
            mlp: FeedForward {
                widen: match config.gated {
                    true => Widen::Gated { gate: wide(), value: wide() },
                    false => Widen::Plain { up: wide() },
                },
                activation: config.activation,
                dropout,
                down: linear(hidden, width, 1),
            },
        };
        Stack { dropout, blocks: (0..layers).map(block).collect(), norm: norm() }
    }

    /// How far each key is behind each query, `[queries, keys]`.
    fn ages(queries: Tensor, keys: Dim) -> Tensor {
        queries.unsqueeze(1) - Tensor::arange(keys)
    }

    /// Attention with unscaled scores, to the keys where `seen` holds.
    fn attend(q: Tensor, k: Tensor, v: Tensor, bias: Option<Tensor>, seen: Tensor) -> Tensor {
        q.attention_with(k, v, None, 0.0, |products| {
            bias.map_or(products, |bias| products + bias).masked_fill(!seen, f64::NEG_INFINITY)
        })
    }

    impl T5 {
        /// A network with random weights.
        pub fn new(config: Config) -> Self {
            let Config { vocab, width, buckets, max_distance, .. } = config;
            assert!(
                buckets >= 4 && max_distance > buckets / 2,
                "T5 needs at least 4 buckets and a longest distance of over half their number, not \
                 {buckets} and {max_distance}"
            );
            let table = normal((vocab, width), 1.0);
            let deviation = (width as f64).sqrt().recip();
            let bias = || Embedding::from_param(normal((buckets, config.heads), deviation));
            Self {
                config,
                tokens: Embedding::from_param(table),
                encoder_bias: bias(),
                encoder: stack(config, config.encoder_layers, false),
                decoder_bias: bias(),
                decoder: stack(config, config.decoder_layers, true),
                head: match config.tied {
                    true => Linear::from_params(table, None),
                    false => linear(width, vocab, 1),
                },
            }
        }

        /// Maps the source's ids `[batch, length]` to `[batch, length, width]`. `keep`, shaped like the
        /// ids, is false for padding.
        pub fn encode(&self, source: Tensor, keep: Tensor) -> Tensor {
            let (ages, half) =
                (ages(Tensor::arange(source.size(1)), source.size(1)), self.config.buckets / 2);
            let ahead = ages.lt(0).to_dtype(DType::I64) * half as i64;
            let buckets = self.config.bucket(ages.abs(), half) + ahead;
            let bias = self.encoder_bias.forward(buckets).movedim(-1, 0);
            let seen = keep.unsqueeze(1).unsqueeze(1);
            let x = self.tokens.forward(source);
            let encoded = self.encoder.encode(x, |q, k, v| attend(q, k, v, Some(bias), seen));
            self.encoder.dropout.forward(encoded)
        }

        /// Maps the decoder's ids `[batch, length]` to its final hidden states `[batch, length,
        /// width]`, given what [`encode`](Self::encode) made and the same `keep`.
        pub fn hidden(&self, encoded: Tensor, keep: Tensor, ids: Tensor) -> Tensor {
            let ages = ages(Tensor::arange(ids.size(1)), ids.size(1));
            let bias = self.decoder_biases(ages);
            self.decode(&self.decoder.memory(encoded), keep, ids, |_, q, k, v| {
                attend(q, k, v, Some(bias), ages.ge(0))
            })
        }

        /// An empty cache, of the weights' type, for sources of up to `sources` tokens and up to
        /// `capacity` tokens of the decoder's.
        pub fn cache(&self, batch: usize, sources: usize, capacity: usize) -> Cache {
            let keep = Buffer::new(Tensor::zeros((batch, sources)).to_dtype(DType::Bool));
            Cache { keep: Some(keep), ..self.decoder.cache(batch, sources, capacity) }
        }

        /// Puts what [`encode`](Self::encode) made in `cache`, in place of the source before.
        pub fn remember(&self, encoded: Tensor, keep: Tensor, cache: &Cache) {
            cache.remember(self.decoder.memory(encoded));
            let kept = cache.keep.expect("the cache is a T5's");
            kept.set(keep.pad(1, 0, kept.shape()[1] - keep.size(1), 0));
        }

        /// [`hidden`](Self::hidden) for the remembered source, and ids that follow the first `start`
        /// positions in `cache` and are added to it. `start` is an integer scalar.
        pub fn hidden_cached(&self, ids: Tensor, cache: &Cache, start: Tensor) -> Tensor {
            let positions = Tensor::arange(ids.size(1)) + start;
            let keep = cache.keep.expect("the cache is a T5's").get();
            let pages = Tensor::arange(ids.size(0)).unsqueeze(1);
            self.decode(&cache.remembered(), keep, ids, |layer, q, k, v| {
                let KvCache { keys, values } = cache.past[layer];
                keys.set(keys.get().write_at(2, start, k));
                values.set(values.get().write_at(2, start, v));
                let bias = self.decoder_biases(ages(positions, keys.shape()[2]));
                // With a page for each sequence, this reads only the filled part of the cache.
                let starts = start.expand(ids.size(0));
                q.paged_attention(keys.get(), values.get(), pages, starts, None, |it| it + bias)
            })
        }

        /// Maps hidden states `[.., width]` to logits `[.., vocab]`.
        pub fn logits(&self, hidden: Tensor) -> Tensor {
            let Config { width, scaled, .. } = self.config;
            self.head.forward(if scaled { hidden * (width as f64).sqrt().recip() } else { hidden })
        }

        /// The next token's logits `[batch, length, vocab]` after each of `ids`, given `source`.
        pub fn forward(&self, source: Tensor, keep: Tensor, ids: Tensor) -> Tensor {
            self.logits(self.hidden(self.encode(source, keep), keep, ids))
        }

        /// The mean cross-entropy of predicting `targets` from `ids`, both `[batch, length]`. Targets
        /// of -100 are left out.
        pub fn loss(&self, source: Tensor, keep: Tensor, ids: Tensor, targets: Tensor) -> Tensor {
            self.forward(source, keep, ids).flatten(0, 1).cross_entropy(targets.flatten(0, 1))
        }

        /// `[heads, queries, keys]`.
        fn decoder_biases(&self, ages: Tensor) -> Tensor {
            self.decoder_bias.forward(self.config.bucket(ages, self.config.buckets)).movedim(-1, 0)
        }

        fn decode(
            &self,
            memory: &[(Tensor, Tensor)],
            keep: Tensor,
            ids: Tensor,
            mix: impl Fn(usize, Tensor, Tensor, Tensor) -> Tensor,
        ) -> Tensor {
            let (x, seen) = (self.tokens.forward(ids), keep.unsqueeze(1).unsqueeze(1));
            let decoded = self.decoder.run(x, memory, mix, |q, k, v| attend(q, k, v, None, seen));
            self.decoder.dropout.forward(decoded)
        }
    }
}
