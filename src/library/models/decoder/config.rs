/// What a `config.json` says, with each family's defaults as transformers has them.
#[tensorweld::model]
pub mod config {
    use tensorweld::nn::Activation;
    use tensorweld::prelude::*;

    use crate::library::models::decoder::rotary::rotary::{Rotary, above_zero};
    use crate::library::models::settings::settings::{activation, require, require_unquantized};

    const FAMILIES: [&str; 15] = [
        "gemma2",
        "gemma3_text",
        "granite",
        "granitemoe",
        "llama",
        "mistral",
        "mixtral",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_moe",
        "smollm3",
    ];

    /// The settings of a [`Decoder`](crate::models::decoder::Decoder).
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Config {
        /// The `model_type`, or that of the text model inside one that also sees images.
        pub family: String,
        /// How many different tokens there are.
        pub vocab: usize,
        /// The width of the residual stream.
        pub width: usize,
        /// The longest sequence that the model is for.
        pub context: usize,
        /// How to store the matrices that the checkpoint has as floats. Some get more bits, as in
        /// [`Llama::quantize_mixed`](crate::models::llama::Llama::quantize_mixed).
        pub quantization: Option<Quantization>,
        pub(crate) tensor_types: Option<Json>,
        /// The type that the checkpoint has its matrices in.
        pub(crate) stored: DType,
        pub(crate) layers: Vec<Layer>,
        pub(crate) heads: usize,
        pub(crate) kv_heads: usize,
        pub(crate) head_width: usize,
        pub(crate) hidden: usize,
        pub(crate) eps: f64,
        pub(crate) activation: Activation,
        pub(crate) tied: bool,
        pub(crate) qkv_bias: bool,
        pub(crate) output_bias: bool,
        pub(crate) mlp_bias: bool,
        /// Projections of one input are one matrix.
        pub(crate) is_fused: bool,
        /// Each head's queries and keys have a norm.
        pub(crate) norms_heads: bool,
        /// So has what each branch adds to the stream.
        pub(crate) norms_branches: bool,
        /// A norm's scale is one more than its weight.
        pub(crate) norms_add_one: bool,
        /// The queries come with a gate for attention's result.
        pub(crate) gates_attention: bool,
        pub(crate) embedding_scale: f64,
        pub(crate) attention_scale: f64,
        pub(crate) branch_scale: f64,
        pub(crate) logit_scale: f64,
        pub(crate) attention_cap: Option<f64>,
        pub(crate) logit_cap: Option<f64>,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub struct Layer {
        pub mixer: Mixer,
        pub routing: Option<Routing>,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub enum Mixer {
        Attention { window: Option<usize>, rotary: Option<Rotary> },
        Delta { heads: usize, head_width: usize, key_width: usize, groups: usize },
    }

    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Routing {
        pub experts: usize,
        pub top_k: usize,
        pub hidden: usize,
        pub normalizes: bool,
        /// The hidden width of an expert that every token uses.
        pub shared: Option<usize>,
    }

    /// A family's settings.
    struct Settings {
        json: Json,
        family: String,
    }

    impl Settings {
        fn is(&self, families: &[&str]) -> bool {
            families.contains(&self.family.as_str())
        }

        fn is_gemma(&self) -> bool {
            self.family.starts_with("gemma")
        }

        fn is_hybrid(&self) -> bool {
            self.family.starts_with("qwen3_5")
        }

        fn size(&self, key: &str, usual: usize) -> usize {
            self.json.get(key).map_or(usual, |size| size.usize())
        }

        fn nonzero(&self, key: &str, usual: usize) -> usize {
            let size = self.size(key, usual);
            assert!(size > 0, "`{key}` is 0");
            size
        }

        /// Only Gemma's files leave sizes out.
        fn positive(&self, key: &str, gemmas: usize) -> usize {
            self.nonzero(key, if self.is_gemma() { gemmas } else { self.json.at(key).usize() })
        }

        /// A scale, a divisor or a base.
        fn number(&self, key: &str, usual: f64) -> f64 {
            above_zero(&self.json, key, usual)
        }

        fn flag(&self, key: &str, usual: bool) -> bool {
            self.json.get(key).map_or(usual, |flag| flag.bool())
        }

        /// A number whose `null` differs from its default.
        fn optional(&self, key: &str, usual: Option<f64>) -> Option<f64> {
            match self.json.keys().contains(&key.to_string()) {
                true => self.json.get(key).map(|number| number.f64()),
                false => usual,
            }
        }

        fn list(&self, key: &str, layers: usize) -> Option<Vec<Json>> {
            let items = self.json.get(key)?.items();
            assert!(
                items.len() >= layers,
                "`{key}` has {} items, for {layers} layers",
                items.len()
            );
            Some(items)
        }

        fn window(&self) -> Option<usize> {
            let is_asked = self.family.starts_with("qwen") || self.is(&["smollm3"]);
            let is_used = match is_asked {
                true => self.flag("use_sliding_window", false),
                false => self.is_gemma() || self.is(&["mistral", "mixtral", "phi3"]),
            };
            let usual = (!self.is(&["mixtral", "phi3", "smollm3"])).then_some(4096.0);
            let window = self.optional("sliding_window", usual).filter(|_| is_used)?;
            assert!(window >= 1.0, "`sliding_window` is {window}");
            Some(window as usize)
        }

        /// What `layer_types` says, or would say.
        fn layer_types(&self, turns: &[bool]) -> Vec<String> {
            let (count, slides) = (turns.len(), self.window().is_some());
            let is_alike = self.is(&["llama", "mistral", "mixtral", "phi3", "qwen3_moe"])
                || self.family.starts_with("granite");
            let listed = self.list("layer_types", count);
            let kind = |layer: usize| {
                if let Some(listed) = listed.as_ref().filter(|_| !is_alike) {
                    return listed[layer].string();
                }
                let is_every =
                    |key: &str, usual: usize| (layer + 1).is_multiple_of(self.size(key, usual));
                if self.is_hybrid() && !is_every("full_attention_interval", 4) {
                    return "linear_attention".to_string();
                }
                let is_local = match self.family.as_str() {
                    "gemma2" => layer.is_multiple_of(2),
                    "gemma3_text" => !is_every("sliding_window_pattern", 6),
                    "qwen2" | "qwen3" => layer >= self.size("max_window_layers", 28),
                    "qwen2_moe" => {
                        layer.is_multiple_of(2) && layer < self.size("max_window_layers", 28)
                    }
                    "smollm3" => !turns[layer],
                    _ => true,
                };
                let kind = if slides && is_local { "sliding_attention" } else { "full_attention" };
                if let Some(listed) = &listed {
                    let given = listed[layer].string();
                    assert!(
                        given == kind,
                        "`layer_types` has \"{given}\", but this family's layers are all alike"
                    );
                }
                kind.to_string()
            };
            (0..count).map(kind).collect()
        }

        /// Whether each layer has rotary positions.
        fn turns(&self, count: usize) -> Vec<bool> {
            if !self.is(&["smollm3"]) {
                return vec![true; count];
            }
            let (listed, interval) =
                (self.list("no_rope_layers", count), self.size("no_rope_layer_interval", 4));
            let turns = |layer: usize| match &listed {
                Some(listed) => listed[layer].usize() != 0,
                None => !(layer + 1).is_multiple_of(interval),
            };
            (0..count).map(turns).collect()
        }

        fn rotary(&self, kind: &str, head_width: usize) -> Rotary {
            let json = &self.json;
            let mut own = json
                .get("rope_scaling")
                .filter(|rope| !rope.keys().is_empty())
                .or(json.get("rope_parameters"));
            let mut base = match self.family.as_str() {
                "gemma3_text" | "mixtral" => self.number("rope_theta", 1e6),
                "smollm3" => self.number("rope_theta", 2e6),
                _ => self.number("rope_theta", 1e4),
            };
            if self.is(&["gemma3_text"]) {
                let by_kind = json.get("rope_parameters").and_then(|all| all.get(kind));
                if kind == "sliding_attention" {
                    (own, base) = (by_kind, self.number("rope_local_base_freq", 1e4));
                } else {
                    base = by_kind.as_ref().map_or(base, |own| above_zero(own, "rope_theta", base));
                    own = json.get("rope_scaling").or(by_kind);
                }
            }
            let own = own.unwrap_or_else(|| Json::parse("{}"));
            let share = own.get("partial_rotary_factor").or(json.get("partial_rotary_factor"));
            let share = share.map_or(if self.is_hybrid() { 0.25 } else { 1.0 }, |it| it.f64());
            assert!(
                share == 1.0
                    || (0.0 < share && share < 1.0 && (self.is_hybrid() || self.is(&["phi3"]))),
                "`partial_rotary_factor` is {share}, which this family cannot have"
            );
            let usual = if self.is(&["gemma3_text"]) { 131_072 } else { 8192 };
            let context = self.positive("max_position_embeddings", usual);
            Rotary::new(&own, json, base, (head_width as f64 * share) as usize, context)
        }

        fn delta(&self) -> Mixer {
            require(&self.json, "linear_conv_kernel_dim", &["4"]);
            let heads = self.nonzero("linear_num_value_heads", 32);
            let groups = self.nonzero("linear_num_key_heads", 16);
            assert!(
                heads.is_multiple_of(groups),
                "{heads} linear heads cannot share {groups} heads of keys"
            );
            Mixer::Delta {
                heads,
                head_width: self.nonzero("linear_value_head_dim", 128),
                key_width: self.nonzero("linear_key_head_dim", 128),
                groups,
            }
        }

        fn routing(&self, layer: usize) -> Option<Routing> {
            if !self.family.contains("moe") && !self.is(&["mixtral"]) {
                return None;
            }
            let json = &self.json;
            let experts =
                json.get("num_experts").unwrap_or_else(|| json.at("num_local_experts")).usize();
            let is_optional = self.is(&["qwen2_moe", "qwen3_moe"]);
            let dense = json.get("mlp_only_layers").map_or(Vec::new(), |list| list.items());
            let is_dense = experts == 0
                || dense.iter().any(|own| own.usize() == layer)
                || !(layer + 1).is_multiple_of(self.size("decoder_sparse_step", 1));
            if is_optional && is_dense {
                return None;
            }
            let top_k = json.at("num_experts_per_tok").usize();
            assert!(
                0 < top_k && top_k <= experts,
                "a token cannot use {top_k} of {experts} experts"
            );
            let hidden = if self.family.starts_with("qwen") {
                "moe_intermediate_size"
            } else {
                "intermediate_size"
            };
            let shares = self.is(&["qwen2_moe", "qwen3_5_moe_text"]);
            Some(Routing {
                experts,
                top_k,
                hidden: self.positive(hidden, 0),
                normalizes: !is_optional || self.flag("norm_topk_prob", false),
                shared: if shares {
                    Some(json.at("shared_expert_intermediate_size").usize())
                } else {
                    None
                },
            })
        }

        fn layers(&self, head_width: usize) -> Vec<Layer> {
            let turns = self.turns(self.positive("num_hidden_layers", 26));
            let full = self.rotary("full_attention", head_width);
            let (local, window) = (self.rotary("sliding_attention", head_width), self.window());
            let layer = |(at, kind): (usize, &String)| {
                let attention = |window: Option<usize>, rotary: &Rotary| Mixer::Attention {
                    window,
                    rotary: turns[at].then_some(rotary.clone()),
                };
                let mixer = match kind.as_str() {
                    "full_attention" => attention(None, &full),
                    "sliding_attention" if window.is_some() => attention(window, &local),
                    "linear_attention" if self.is_hybrid() => self.delta(),
                    other => {
                        panic!("`layer_types` has \"{other}\", which these settings cannot have")
                    }
                };
                Layer { mixer, routing: self.routing(at) }
            };
            self.layer_types(&turns).iter().enumerate().map(layer).collect()
        }

        fn activation(&self) -> Activation {
            if self.is_gemma() {
                let name = self.json.get("hidden_activation").map(|name| name.string());
                return activation(
                    "hidden_activation",
                    name.as_deref().unwrap_or("gelu_pytorch_tanh"),
                );
            }
            require(&self.json, "hidden_act", &[r#""silu""#, r#""swish""#]);
            Activation::Silu
        }
    }

    impl Config {
        /// Reads a Hugging Face `config.json`. Another architecture, and any setting that this network
        /// lacks, fails the build.
        ///
        /// A further key, `tensor_types`, may say how each matrix is stored, as a GGUF file does:
        /// `{"lm_head.weight": "Q6_K"}`.
        pub fn from_json(whole: &Json) -> Self {
            let kind = whole.at("model_type").string();
            let (json, family) = match kind.as_str() {
                "gemma3" | "qwen3_5" | "qwen3_5_moe" => {
                    (whole.at("text_config"), format!("{kind}_text"))
                }
                _ => (whole.clone(), kind),
            };
            let all = FAMILIES[1..].iter().fold(FAMILIES[0].to_string(), |all, it| all + ", " + it);
            assert!(
                FAMILIES.contains(&family.as_str()),
                "`model_type` is \"{family}\", but this network computes only {all}"
            );
            require_unquantized(whole);
            require(&json, "is_causal", &["true"]);
            require(&json, "use_bidirectional_attention", &["false"]);
            let own = Settings { json, family };
            let (is_gemma, is_granite) = (own.is_gemma(), own.family.starts_with("granite"));
            if !own.is(&["gemma2"]) {
                require(&own.json, "attn_logit_softcapping", &["null"]);
            }
            if own.is_hybrid() {
                require(&own.json, "attn_output_gate", &["true"]);
            }

            let (width, heads) =
                (own.positive("hidden_size", 2304), own.positive("num_attention_heads", 8));
            let (kv_heads, head_width) = match own.family.as_str() {
                "gemma2" | "gemma3_text" | "qwen3_5_text" | "qwen3_5_moe_text" => (4, 256),
                "mistral" | "mixtral" => (8, width / heads),
                "qwen3" => (heads, 128),
                _ => (heads, width / heads),
            };
            let kv_heads = own
                .optional("num_key_value_heads", Some(kv_heads as f64))
                .map_or(heads, |it| it as usize);
            assert!(
                kv_heads > 0 && heads.is_multiple_of(kv_heads),
                "{heads} heads cannot share {kv_heads} heads of keys"
            );
            let head_width = own.nonzero("head_dim", head_width);
            let granites = |key: &str| if is_granite { own.number(key, 1.0) } else { 1.0 };
            let cap = |key: &str, usual: f64| {
                let given = own.optional(key, own.is(&["gemma2"]).then_some(usual));
                given.filter(|_| is_gemma).map(|_| own.number(key, usual))
            };
            let may_bias = !own.is(&["mistral", "mixtral", "phi3", "qwen2", "qwen2_moe"]);
            let has_bias = may_bias && own.flag("attention_bias", false);
            let stored = whole.get("dtype").or(whole.get("torch_dtype")).or(own.json.get("dtype"));
            let tied = whole.get("tie_word_embeddings").or(own.json.get("tie_word_embeddings"));
            Self {
                vocab: own
                    .positive("vocab_size", if own.is(&["gemma2"]) { 256_000 } else { 262_208 }),
                width,
                context: own.rotary("full_attention", head_width).context,
                quantization: None,
                tensor_types: whole.get("tensor_types"),
                stored: match stored.map(|name| name.string()).as_deref() {
                    Some("bfloat16") => DType::BF16,
                    Some("float16") => DType::F16,
                    _ => DType::F32,
                },
                layers: own.layers(head_width),
                heads,
                kv_heads,
                head_width,
                hidden: if own.is(&["qwen3_5_moe_text"]) {
                    0
                } else {
                    own.positive("intermediate_size", 9216)
                },
                eps: own
                    .number("rms_norm_eps", if own.is(&["mixtral", "phi3"]) { 1e-5 } else { 1e-6 }),
                activation: own.activation(),
                tied: tied.map_or(is_gemma || own.is(&["smollm3"]), |flag| flag.bool()),
                qkv_bias: has_bias
                    || own.is(&["qwen2"])
                    || (own.is(&["qwen2_moe"]) && own.flag("qkv_bias", true)),
                output_bias: has_bias,
                mlp_bias: own.is(&["granite", "llama", "smollm3"]) && own.flag("mlp_bias", false),
                is_fused: own.is(&["phi3"]),
                norms_heads: own.is(&["gemma3_text"]) || own.family.starts_with("qwen3"),
                norms_branches: is_gemma,
                norms_add_one: is_gemma || own.is_hybrid(),
                gates_attention: own.is_hybrid(),
                embedding_scale: if is_gemma {
                    (width as f64).sqrt()
                } else {
                    granites("embedding_multiplier")
                },
                attention_scale: match (is_granite, is_gemma) {
                    (true, _) => granites("attention_multiplier"),
                    (_, true) => own.number("query_pre_attn_scalar", 256.0).sqrt().recip(),
                    _ => (head_width as f64).sqrt().recip(),
                },
                branch_scale: granites("residual_multiplier"),
                logit_scale: granites("logits_scaling").recip(),
                attention_cap: cap("attn_logit_softcapping", 50.0),
                logit_cap: cap("final_logit_softcapping", 30.0),
                family: own.family.clone(),
            }
        }

        /// How many blocks there are.
        pub fn layer_count(&self) -> usize {
            self.layers.len()
        }

        /// How many numbers a cache holds for each position, in all its layers.
        pub fn cached_per_position(&self) -> usize {
            2 * self.kv_heads * self.head_width * self.attention_layers()
        }

        /// Whether some layers keep a state for each sequence, in place of pages.
        pub fn is_recurrent(&self) -> bool {
            self.attention_layers() < self.layers.len()
        }

        fn attention_layers(&self) -> usize {
            self.layers
                .iter()
                .filter(|layer| matches!(layer.mixer, Mixer::Attention { .. }))
                .count()
        }
    }
}
