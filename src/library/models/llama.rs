/// The Llama family: RMS norms, rotary positions, grouped queries and a gated feed-forward network.
///
/// Its weights have the names that Hugging Face's checkpoints give them.
#[tensorweld::model]
pub mod llama {
    use std::f64::consts::TAU;

    use tensorweld::nn::{
        Embedding, KvCache, Linear, RmsNorm, Rope, merge_heads, normal, split_heads,
    };
    use tensorweld::prelude::*;

    use crate::library::models::mixture::mixture::{fitting, for_sensitive, for_table};
    use crate::library::models::settings::settings::{
        require, require_number, require_unquantized,
    };

    /// The size of a [`Llama`].
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Config {
        /// How many different tokens there are.
        pub vocab: usize,
        /// How many blocks there are.
        pub layers: usize,
        /// The width of the residual stream.
        pub width: usize,
        /// How many heads the queries have.
        pub heads: usize,
        /// How many heads the keys and values have.
        pub kv_heads: usize,
        /// The width of a head.
        pub head_width: usize,
        /// The width inside the feed-forward network.
        pub hidden: usize,
        /// What the norms add to the mean square.
        pub eps: f64,
        /// The base of the rotary frequencies.
        pub rope_base: f64,
        /// Llama 3's change to them.
        pub rope_scaling: Option<RopeScaling>,
        /// Whether the output layer shares the embedding's weight.
        pub tied: bool,
    }

    /// Slows the low rotary frequencies, for a longer context than the model first had.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct RopeScaling {
        /// How much slower they become.
        pub factor: f64,
        /// What turns fewer times than this in the first context is slowed in full.
        pub low_turns: f64,
        /// What turns more times than this is left alone.
        pub high_turns: f64,
        /// The first context's length.
        pub context: f64,
    }

    impl Config {
        /// The sizes in a Hugging Face `config.json` of a Llama, or of a Mistral without a sliding
        /// window. Any other architecture, and any setting that this one lacks, fails the build.
        pub fn from_json(json: &Json) -> Self {
            require(json, "model_type", &[r#""llama""#, r#""mistral""#]);
            require(json, "hidden_act", &[r#""silu""#, r#""swish""#]);
            require(json, "attention_bias", &["false"]);
            require(json, "mlp_bias", &["false"]);
            require(json, "is_causal", &["true"]);
            require_number(json, "partial_rotary_factor", 1.0);
            require_unquantized(json);
            let kind = json.get("model_type").map(|kind| kind.string());
            let is_mistral = kind.as_deref() == Some("mistral");
            // A Mistral's `null` differs from its default.
            let size = |key: &str, mistrals: usize| match json.keys().contains(&key.to_string()) {
                true => json.get(key).map(|size| size.usize()),
                false => is_mistral.then_some(mistrals),
            };
            if let Some(window) = kind.and_then(|_| size("sliding_window", 4096)) {
                assert!(
                    json.get("max_position_embeddings").is_some_and(|most| most.usize() <= window),
                    "`sliding_window` is {window}, but this network attends to every position; \
                     set it to null if no sequence is longer"
                );
            }
            let (width, heads) =
                (json.at("hidden_size").usize(), json.at("num_attention_heads").usize());
            assert!(heads > 0, "`num_attention_heads` is 0");
            let scaling = json.get("rope_scaling").filter(|rope| !rope.keys().is_empty());
            let rope = scaling.or(json.get("rope_parameters"));
            let base =
                rope.as_ref().and_then(|rope| rope.get("rope_theta")).or(json.get("rope_theta"));
            Self {
                vocab: json.at("vocab_size").usize(),
                layers: json.at("num_hidden_layers").usize(),
                width,
                heads,
                kv_heads: size("num_key_value_heads", 8).unwrap_or(heads),
                head_width: json.get("head_dim").map_or(width / heads, |width| width.usize()),
                hidden: json.at("intermediate_size").usize(),
                eps: json.get("rms_norm_eps").map_or(1e-6, |eps| eps.f64()),
                rope_base: base.map_or(10_000.0, |base| base.f64()),
                rope_scaling: rope.and_then(|rope| RopeScaling::from_json(&rope, json)),
                tied: json.get("tie_word_embeddings").is_some_and(|flag| flag.bool()),
            }
        }

        fn frequencies(&self) -> Tensor {
            let plain = Rope::frequencies(self.head_width, self.rope_base);
            self.rope_scaling.map_or(plain, |scaling| scaling.slow(plain))
        }
    }

    impl RopeScaling {
        pub(crate) fn slow(self, plain: Tensor) -> Tensor {
            let Self { factor, low_turns, high_turns, context } = self;
            let kept = (plain * (context / TAU) - low_turns) / (high_turns - low_turns);
            (plain / factor).lerp(plain, kept.clamp(0.0, 1.0))
        }

        pub(crate) fn llama3(json: &Json, model: &Json) -> Self {
            const CONTEXT: &str = "original_max_position_embeddings";
            Self {
                factor: json.at("factor").f64(),
                low_turns: json.at("low_freq_factor").f64(),
                high_turns: json.at("high_freq_factor").f64(),
                context: model
                    .get(CONTEXT)
                    .or(json.get(CONTEXT))
                    .unwrap_or_else(|| model.at("max_position_embeddings"))
                    .f64(),
            }
        }

        fn from_json(json: &Json, model: &Json) -> Option<Self> {
            for key in json.keys() {
                assert!(
                    !key.ends_with("_attention"),
                    "this network has one rotary scaling, and none for `{key}` layers"
                );
            }
            require_number(json, "partial_rotary_factor", 1.0);
            match json.get("rope_type").or(json.get("type"))?.string().as_str() {
                "default" => None,
                "llama3" => Some(Self::llama3(json, model)),
                other => panic!(
                    "`rope_type` is \"{other}\", but this network has only the rotary scaling \"llama3\""
                ),
            }
        }
    }

    /// The network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Llama {
        /// Its size.
        pub config: Config,
        /// Everything before the output layer.
        pub model: Decoder,
        /// Maps hidden states to logits.
        pub lm_head: Linear,
    }

    /// A [`Llama`] without its output layer.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Decoder {
        /// A vector for each token.
        pub embed_tokens: Embedding,
        /// The blocks, first to last.
        pub layers: Vec<Block>,
        /// The norm after them.
        pub norm: RmsNorm,
    }

    /// Attention and a feed-forward network, each after a norm.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Block {
        /// The norm before attention.
        pub input_layernorm: RmsNorm,
        /// The projections around attention.
        pub self_attn: Attention,
        /// The norm before the feed-forward network.
        pub post_attention_layernorm: RmsNorm,
        /// The feed-forward network.
        pub mlp: Mlp,
    }

    /// The projections around attention.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Attention {
        /// Makes the queries.
        pub q_proj: Linear,
        /// Makes the keys.
        pub k_proj: Linear,
        /// Makes the values.
        pub v_proj: Linear,
        /// Mixes the heads' results.
        pub o_proj: Linear,
    }

    /// `down(silu(gate(x)) * up(x))`.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Mlp {
        /// Makes the gates.
        pub gate_proj: Linear,
        /// Makes what they let through.
        pub up_proj: Linear,
        /// Narrows again.
        pub down_proj: Linear,
    }

    fn linear(inputs: usize, outputs: usize) -> Linear {
        Linear::from_params(normal((outputs, inputs), 0.02), None)
    }

    impl Llama {
        /// A network whose weights start normal with a deviation of 0.02.
        pub fn new(config: Config) -> Self {
            let Config { vocab, width, .. } = config;
            let table = normal((vocab, width), 0.02);
            let model = Decoder {
                embed_tokens: Embedding::from_param(table),
                layers: (0..config.layers).map(|_| Block::new(config)).collect(),
                norm: RmsNorm::new(width).eps(config.eps),
            };
            let lm_head =
                if config.tied { Linear::from_params(table, None) } else { linear(width, vocab) };
            Self { config, model, lm_head }
        }

        /// Quantises its matrices as a GGUF file's mixtures do. The embedding and the output layer get
        /// six bits at least. With `Q4_K` and `Q5_K`, `v_proj` and `down_proj` get one more than the rest.
        /// A matrix whose rows do not divide into a form's blocks gets a finer one.
        pub fn quantize_mixed(&self, quantization: Quantization) {
            let store = |weight: Param, wanted: Quantization| {
                if let Some(form) = fitting(wanted, weight.shape()[1].bound()) {
                    weight.quantize(form);
                }
            };
            store(self.model.embed_tokens.weight, for_table(quantization));
            store(self.lm_head.weight, for_table(quantization));
            for Block { self_attn: own, mlp, .. } in &self.model.layers {
                store(own.v_proj.weight, for_sensitive(quantization));
                store(mlp.down_proj.weight, for_sensitive(quantization));
                for other in [&own.q_proj, &own.k_proj, &own.o_proj, &mlp.gate_proj, &mlp.up_proj] {
                    store(other.weight, quantization);
                }
            }
        }

        /// An empty cache for each block, of the weights' type.
        pub fn cache(&self, batch: usize, capacity: usize) -> Vec<KvCache> {
            let shape = (batch, self.config.kv_heads, capacity, self.config.head_width);
            let cache: Vec<KvCache> =
                self.model.layers.iter().map(|_| KvCache::new(shape)).collect();
            cache.to_dtype(self.lm_head.weight.dtype());
            cache
        }

        /// Maps ids `[batch, length]` to the final hidden states `[batch, length, width]`.
        pub fn hidden(&self, ids: Tensor) -> Tensor {
            self.run(ids, Tensor::arange(ids.size(1)), |_, q, k, v| q.causal_attention(k, v))
        }

        /// [`hidden`](Self::hidden) for ids that follow the first `start` positions in `cache`, and
        /// are added to it. `start` is an integer scalar.
        pub fn hidden_cached(&self, ids: Tensor, cache: &[KvCache], start: Tensor) -> Tensor {
            let positions = Tensor::arange(ids.size(1)) + start;
            self.run(ids, positions, |layer, q, k, v| cache[layer].attend(start, q, k, v))
        }

        /// Maps hidden states `[.., width]` to logits `[.., vocab]`.
        pub fn logits(&self, hidden: Tensor) -> Tensor {
            self.lm_head.forward(hidden)
        }

        /// Maps ids `[batch, length]` to the next token's logits `[batch, length, vocab]`.
        pub fn forward(&self, ids: Tensor) -> Tensor {
            self.logits(self.hidden(ids))
        }

        /// The mean cross-entropy of predicting `targets` from `ids`, both `[batch, length]`.
        pub fn loss(&self, ids: Tensor, targets: Tensor) -> Tensor {
            self.forward(ids).flatten(0, 1).cross_entropy(targets.flatten(0, 1))
        }

        fn run(
            &self,
            ids: Tensor,
            positions: Tensor,
            attend: impl Fn(usize, Tensor, Tensor, Tensor) -> Tensor,
        ) -> Tensor {
            let Config { heads, kv_heads, .. } = self.config;
            let rope = Rope::new(positions, self.config.frequencies());
            let mut x = self.model.embed_tokens.forward(ids);
            for (layer, block) in self.model.layers.iter().enumerate() {
                let Block { self_attn: attention, mlp, .. } = block;
                let h = block.input_layernorm.forward(x);
                let q = rope.forward(split_heads(attention.q_proj.forward(h), heads));
                let k = rope.forward(split_heads(attention.k_proj.forward(h), kv_heads));
                let v = split_heads(attention.v_proj.forward(h), kv_heads);
                x += attention.o_proj.forward(merge_heads(attend(layer, q, k, v)));
                let h = block.post_attention_layernorm.forward(x);
                x +=
                    mlp.down_proj.forward(mlp.gate_proj.forward(h).silu() * mlp.up_proj.forward(h));
            }
            self.model.norm.forward(x)
        }
    }

    impl Block {
        fn new(config: Config) -> Self {
            let Config { width, hidden, heads, kv_heads, head_width, eps, .. } = config;
            Self {
                input_layernorm: RmsNorm::new(width).eps(eps),
                self_attn: Attention {
                    q_proj: linear(width, heads * head_width),
                    k_proj: linear(width, kv_heads * head_width),
                    v_proj: linear(width, kv_heads * head_width),
                    o_proj: linear(heads * head_width, width),
                },
                post_attention_layernorm: RmsNorm::new(width).eps(eps),
                mlp: Mlp {
                    gate_proj: linear(width, hidden),
                    up_proj: linear(width, hidden),
                    down_proj: linear(hidden, width),
                },
            }
        }
    }
}
