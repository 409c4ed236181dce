/// A decoder's blocks.
#[tensorweld::model]
pub mod blocks {
    use tensorweld::nn::{
        Experts, GatedDeltaNet, Linear, MixtureOfExperts, RmsNorm, merge_heads, split_heads,
    };
    use tensorweld::prelude::*;

    use crate::library::models::decoder::cache::cache::{Batch, LayerCache, PAGE};
    use crate::library::models::decoder::config::config::{Config, Layer, Mixer, Routing};
    use crate::library::models::decoder::weights::weights::{Weights, listed_types};

    /// Attention or the gated delta rule, and then a feed-forward network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Block {
        /// The norm before the first branch.
        pub input_layernorm: RmsNorm,
        /// The first branch, if it is attention.
        pub self_attn: Option<Attention>,
        /// The first branch, if it is the gated delta rule.
        pub linear_attn: Option<GatedDeltaNet>,
        /// The norm before the second branch; in Gemma, that after the first.
        pub post_attention_layernorm: RmsNorm,
        /// Gemma's norm before the second branch.
        pub pre_feedforward_layernorm: Option<RmsNorm>,
        /// The second branch.
        pub mlp: Mlp,
        /// Gemma's norm after it.
        pub post_feedforward_layernorm: Option<RmsNorm>,
        config: Config,
        settings: Layer,
        dtype: DType,
    }

    /// The weights around attention. It has the first three, or else the fourth.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Attention {
        /// Makes the queries.
        pub q_proj: Option<Linear>,
        /// Makes the keys.
        pub k_proj: Option<Linear>,
        /// Makes the values.
        pub v_proj: Option<Linear>,
        /// Makes all three.
        pub qkv_proj: Option<Linear>,
        /// Of each head's queries.
        pub q_norm: Option<RmsNorm>,
        /// Of each head's keys.
        pub k_norm: Option<RmsNorm>,
        /// Mixes the heads' results.
        pub o_proj: Linear,
    }

    /// A gated feed-forward network, or a mixture of them.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub enum Mlp {
        /// `down(activation(gate(x)) * up(x))`.
        Dense {
            /// Makes the gates.
            gate_proj: Linear,
            /// Makes what they let through.
            up_proj: Linear,
            /// Narrows again.
            down_proj: Linear,
        },
        /// The same, with two of the matrices joined.
        Fused {
            /// Makes the gates, and then what they let through.
            gate_up_proj: Linear,
            /// Narrows again.
            down_proj: Linear,
        },
        /// A [`MixtureOfExperts`].
        Routed {
            /// The router.
            gate: Linear,
            /// What it chooses among.
            experts: Experts,
            /// An expert for every token.
            shared_expert: Option<Box<Mlp>>,
            /// Weighs that one.
            shared_expert_gate: Option<Linear>,
        },
    }

    impl Block {
        /// The block with this number, for arithmetic in `dtype`.
        pub fn new(config: &Config, layer: usize, dtype: DType) -> Self {
            let (settings, width) = (config.layers[layer].clone(), config.width);
            // A block has no use for the other blocks' settings.
            let config = Config { layers: Vec::new(), ..config.clone() };
            let weights =
                Weights { config: config.clone(), dtype, prefix: format!("model.layers.{layer}.") };
            let extra_norm =
                || if config.norms_branches { Some(weights.norm(width)) } else { None };
            let (self_attn, linear_attn) = match settings.mixer {
                Mixer::Attention { .. } => (Some(Attention::new(&weights)), None),
                Mixer::Delta { heads, head_width, key_width, groups } => {
                    let mut mixer = GatedDeltaNet::new(width, heads, head_width, key_width, groups);
                    let (inner, keys) = (heads * head_width, groups * key_width);
                    mixer.in_proj_qkv =
                        weights.linear("linear_attn.in_proj_qkv", width, 2 * keys + inner, false);
                    mixer.in_proj_z = weights.linear("linear_attn.in_proj_z", width, inner, false);
                    mixer.in_proj_b = weights.gates("linear_attn.in_proj_b", heads);
                    mixer.in_proj_a = weights.gates("linear_attn.in_proj_a", heads);
                    mixer.out_proj = weights.linear("linear_attn.out_proj", inner, width, false);
                    mixer.norm.eps = config.eps;
                    (None, Some(mixer))
                }
            };
            Self {
                input_layernorm: weights.norm(width),
                self_attn,
                linear_attn,
                post_attention_layernorm: weights.norm(width),
                pre_feedforward_layernorm: extra_norm(),
                mlp: match settings.routing {
                    Some(routing) => Mlp::routed(&weights, routing),
                    None => Mlp::dense(&weights, "mlp", config.hidden),
                },
                post_feedforward_layernorm: extra_norm(),
                config,
                settings,
                dtype,
            }
        }

        /// Each block's kind, counting from zero. Those of one kind differ only in their weights' values.
        pub fn kinds(config: &Config) -> Vec<usize> {
            let (mut known, mut kinds) = (Vec::new(), Vec::new());
            for layer in 0..config.layers.len() {
                let own = (config.layers[layer].clone(), listed_types(config, layer));
                kinds.push(known.iter().position(|other| *other == own).unwrap_or(known.len()));
                if !known.contains(&own) {
                    known.push(own);
                }
            }
            kinds
        }

        /// An empty cache with this many pages, or with a state for this many sequences.
        pub fn cache(&self, pages: usize, slots: usize) -> LayerCache {
            match &self.linear_attn {
                Some(mixer) => LayerCache::recurrent(mixer, slots),
                None => LayerCache::paged(
                    [pages, self.config.kv_heads, PAGE, self.config.head_width],
                    self.dtype,
                ),
            }
        }

        /// Maps `[batch, length, width]` to the same shape. With a cache, the positions follow those in
        /// it, and are added to it.
        pub fn forward(&self, x: Tensor, cached: Option<(&LayerCache, &Batch)>) -> Tensor {
            let config = &self.config;
            let add = |x: Tensor, branch: Tensor| x + scaled(branch, config.branch_scale);
            let h = normed(config, &self.input_layernorm, x);
            let mixed = match (&self.self_attn, &self.linear_attn, cached) {
                (Some(attention), _, _) => {
                    attention.forward(config, &self.settings.mixer, h, cached)
                }
                (None, Some(mixer), Some((cache, batch))) => cache.resume(batch, mixer, h),
                (None, Some(mixer), None) => mixer.forward(h),
                (None, None, _) => panic!("a block needs `self_attn` or `linear_attn`"),
            };
            let (x, before) = match &self.pre_feedforward_layernorm {
                Some(norm) => (add(x, normed(config, &self.post_attention_layernorm, mixed)), norm),
                None => (add(x, mixed), &self.post_attention_layernorm),
            };
            let fed = self.mlp.forward(config, self.settings.routing, normed(config, before, x));
            add(x, perhaps_normed(config, &self.post_feedforward_layernorm, fed))
        }
    }

    impl Attention {
        fn new(weights: &Weights) -> Self {
            let config = &weights.config;
            let (queries, keys) =
                (config.heads * config.head_width, config.kv_heads * config.head_width);
            let projection =
                |name: &str, outputs: usize, is_fused: bool| match is_fused == config.is_fused {
                    true => Some(weights.linear(
                        &format!("self_attn.{name}"),
                        config.width,
                        outputs,
                        config.qkv_bias,
                    )),
                    false => None,
                };
            let norm =
                || if config.norms_heads { Some(weights.norm(config.head_width)) } else { None };
            Self {
                q_proj: projection(
                    "q_proj",
                    if config.gates_attention { 2 * queries } else { queries },
                    false,
                ),
                k_proj: projection("k_proj", keys, false),
                v_proj: projection("v_proj", keys, false),
                qkv_proj: projection("qkv_proj", queries + 2 * keys, true),
                q_norm: norm(),
                k_norm: norm(),
                o_proj: weights.linear(
                    "self_attn.o_proj",
                    queries,
                    config.width,
                    config.output_bias,
                ),
            }
        }

        fn project(&self, config: &Config, x: Tensor) -> Vec<Tensor> {
            let (queries, keys) =
                (config.heads * config.head_width, config.kv_heads * config.head_width);
            match (&self.q_proj, &self.k_proj, &self.v_proj, &self.qkv_proj) {
                (Some(q), Some(k), Some(v), None) => vec![q.forward(x), k.forward(x), v.forward(x)],
                (None, None, None, Some(all)) => all.forward(x).split([queries, keys, keys], -1),
                _ => panic!("attention needs `q_proj`, `k_proj` and `v_proj`, or else `qkv_proj`"),
            }
        }

        fn forward(
            &self,
            config: &Config,
            mixer: &Mixer,
            x: Tensor,
            cached: Option<(&LayerCache, &Batch)>,
        ) -> Tensor {
            let Mixer::Attention { window, rotary } = mixer else {
                panic!("this block's settings have no attention")
            };
            let projected = self.project(config, x);
            let queries = split_heads(projected[0], config.heads);
            let queries = if config.gates_attention { queries.chunk(2, -1) } else { vec![queries] };
            let mut positions = Tensor::arange(x.size(1)).reshape((1, 1, x.size(1)));
            if let Some((_, batch)) = cached {
                positions += batch.starts.reshape((x.size(0), 1, 1));
            }
            let placed = |x: Tensor, norm: &Option<RmsNorm>| {
                let x = perhaps_normed(config, norm, x);
                rotary.as_ref().map_or(x, |rotary| rotary.forward(x, positions))
            };
            let q = placed(queries[0], &self.q_norm);
            let k = placed(split_heads(projected[1], config.kv_heads), &self.k_norm);
            let v = split_heads(projected[2], config.kv_heads);

            let score = |products: Tensor| {
                let mut scores = capped(products * config.attention_scale, config.attention_cap);
                let (keys, is_causal) = (products.size(-1), cached.is_some());
                let age = positions.unsqueeze(-1) - Tensor::arange(keys);
                if !is_causal {
                    scores = scores.masked_fill(age.lt(0), f64::NEG_INFINITY);
                }
                match window.filter(|window| *window < keys.bound()) {
                    Some(window) => scores.masked_fill(age.ge(window as i64), f64::NEG_INFINITY),
                    None => scores,
                }
            };
            let mut mixed = match cached {
                Some((cache, batch)) => cache.attend(batch, [q, k, v], score),
                None => q.attention_with(k, v, None, 0.0, score),
            };
            if config.gates_attention {
                mixed *= queries[1].sigmoid();
            }
            self.o_proj.forward(merge_heads(mixed))
        }
    }

    impl Mlp {
        fn dense(weights: &Weights, path: &str, hidden: usize) -> Self {
            let (width, has_bias) = (weights.config.width, weights.config.mlp_bias);
            let linear = |name: &str, inputs: usize, outputs: usize| {
                weights.linear(&format!("{path}.{name}"), inputs, outputs, has_bias)
            };
            let down_proj = linear("down_proj", hidden, width);
            if weights.config.is_fused {
                return Self::Fused {
                    gate_up_proj: linear("gate_up_proj", width, 2 * hidden),
                    down_proj,
                };
            }
            Self::Dense {
                gate_proj: linear("gate_proj", width, hidden),
                up_proj: linear("up_proj", width, hidden),
                down_proj,
            }
        }

        fn routed(weights: &Weights, Routing { experts, hidden, shared, .. }: Routing) -> Self {
            let (width, quantization) = (weights.config.width, weights.config.quantization);
            Self::Routed {
                gate: weights.gates("mlp.gate", experts),
                experts: Experts {
                    gate_up_proj: weights.matrix(
                        "mlp.experts.gate_up_proj",
                        vec![experts, 2 * hidden, width],
                        quantization,
                    ),
                    down_proj: weights.matrix(
                        "mlp.experts.down_proj",
                        vec![experts, width, hidden],
                        quantization,
                    ),
                },
                shared_expert: shared
                    .map(|hidden| Box::new(Self::dense(weights, "mlp.shared_expert", hidden))),
                shared_expert_gate: shared.map(|_| weights.gates("mlp.shared_expert_gate", 1)),
            }
        }

        fn forward(&self, config: &Config, routing: Option<Routing>, x: Tensor) -> Tensor {
            match self {
                Self::Dense { gate_proj, up_proj, down_proj } => down_proj
                    .forward(config.activation.forward(gate_proj.forward(x)) * up_proj.forward(x)),
                Self::Fused { gate_up_proj, down_proj } => {
                    let halves = gate_up_proj.forward(x).chunk(2, -1);
                    down_proj.forward(config.activation.forward(halves[0]) * halves[1])
                }
                Self::Routed { gate, experts, shared_expert, shared_expert_gate } => {
                    let Some(Routing { top_k, normalizes, .. }) = routing else {
                        panic!("this block's settings have no experts")
                    };
                    let (gate, experts) = (gate.clone(), experts.clone());
                    let mixed =
                        MixtureOfExperts { gate, experts, shared_experts: None, top_k, normalizes }
                            .forward(x);
                    match (shared_expert, shared_expert_gate) {
                        (Some(expert), Some(gate)) => {
                            mixed + gate.forward(x).sigmoid() * expert.forward(config, None, x)
                        }
                        _ => mixed,
                    }
                }
            }
        }
    }

    pub fn normed(config: &Config, norm: &RmsNorm, x: Tensor) -> Tensor {
        match config.norms_add_one {
            true => x.rms_norm(Some(norm.weight.get() + 1.0), norm.eps),
            false => norm.forward(x),
        }
    }

    fn perhaps_normed(config: &Config, norm: &Option<RmsNorm>, x: Tensor) -> Tensor {
        norm.as_ref().map_or(x, |norm| normed(config, norm, x))
    }

    pub fn scaled(x: Tensor, scale: f64) -> Tensor {
        if scale == 1.0 { x } else { x * scale }
    }

    pub fn capped(x: Tensor, cap: Option<f64>) -> Tensor {
        cap.map_or(x, |cap| (x * cap.recip()).tanh() * cap)
    }
}
