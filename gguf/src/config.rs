//! A file's settings, as transformers' `config.json` has them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use serde_json::{Map, Value, json};
use tensorweld_ir::DType;

use crate::blocks::Form;
use crate::family::Family;
use crate::metadata::{self, Metadata, decimal};
use crate::weight::Weight;
use crate::{Error, Gguf, Result, unreadable};

/// Settings that need only another name.
const SIZES: [(&str, &str); 6] = [
    ("feed_forward_length", "intermediate_size"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("full_attention_interval", "full_attention_interval"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
];
const NUMBERS: [(&str, &str); 7] = [
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];

struct Config<'a> {
    family: Family<'a>,
    weights: BTreeMap<String, Weight>,
    json: Map<String, Value>,
}

impl Gguf {
    /// The text of the model's `config.json`. A further key, `tensor_types`, has the type of each
    /// matrix by its name in transformers, as in `{"lm_head.weight": "Q6_K"}`.
    pub fn config(&self) -> Result<String> {
        let family = Family::of(self)?;
        let mut config = Config { weights: family.weights()?, family, json: Map::new() };
        config.sizes()?;
        config.tensors()?;
        config.layers()?;
        config.rotary()?;
        config.set("bos_token_id", self.token_id("bos")?);
        config.set("eos_token_id", self.stop_tokens()?);
        Ok(format!("{:#}\n", Value::Object(config.json)))
    }
}

impl Config<'_> {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.json.insert(key.to_owned(), value.into());
    }

    fn sizes(&mut self) -> Result<()> {
        let Family { model_type, layers, width, heads, kv_heads, head_width, delta, .. } =
            self.family;
        self.set("model_type", model_type);
        self.set("num_hidden_layers", layers);
        self.set("hidden_size", width);
        self.set("num_attention_heads", heads);
        self.set("num_key_value_heads", kv_heads);
        self.set("head_dim", head_width);
        self.set("max_position_embeddings", self.family.needed("context_length", Metadata::size)?);
        self.set(
            "rms_norm_eps",
            self.family.needed("attention.layer_norm_rms_epsilon", Metadata::number)?,
        );
        for (key, name) in SIZES {
            self.family.get(key, Metadata::size)?.inspect(|&size| self.set(name, size));
        }
        for (key, name) in NUMBERS {
            self.family.get(key, Metadata::number)?.inspect(|&number| self.set(name, number));
        }
        if self.family.get("attention.causal", Metadata::flag)? == Some(false) {
            self.set("is_causal", false);
        }
        if self.family.is_gemma() {
            // No file says so. As in llama.cpp, the 27B models are known by their depth.
            let is_largest = [("gemma2", 46), ("gemma3_text", 62)].contains(&(model_type, layers));
            self.set("query_pre_attn_scalar", if is_largest { width / heads } else { head_width });
        }
        if let Some(delta) = delta {
            self.set("linear_num_key_heads", delta.groups);
            self.set("linear_num_value_heads", delta.heads);
            self.set("linear_key_head_dim", delta.key_width);
            self.set("linear_value_head_dim", delta.head_width);
        }
        Ok(())
    }

    /// What the weights show.
    fn tensors(&mut self) -> Result<()> {
        let shape = |end: &str| {
            self.weights.iter().find(|own| own.0.ends_with(end)).map(|own| own.1.shape.clone())
        };
        let last = |end| shape(end).and_then(|shape| shape.last().copied());
        let table =
            shape("embed_tokens.weight").ok_or(Error("it lacks `token_embd.weight`".into()))?;
        let mut settings = json!({
            "vocab_size": table[0],
            "tie_word_embeddings": shape("lm_head.weight").is_none(),
            "attention_bias": shape("o_proj.bias").is_some(),
            "mlp_bias": shape("down_proj.bias").is_some(),
        });
        let model_type = self.family.model_type;
        if let Some(hidden) = last("experts.down_proj").filter(|_| model_type.starts_with("qwen")) {
            settings["num_experts"] = self.json.remove("num_local_experts").into();
            settings["moe_intermediate_size"] = hidden.into();
            settings["norm_topk_prob"] = (model_type != "qwen2_moe").into();
        }
        if let Some(hidden) = last("shared_expert.down_proj.weight") {
            settings["shared_expert_intermediate_size"] = hidden.into();
        }
        if model_type == "qwen2_moe" {
            settings["qkv_bias"] = shape("q_proj.bias").is_some().into();
        }
        let matrices = self.weights.iter().filter(|(_, weight)| weight.shape.len() > 1);
        settings["tensor_types"] =
            matrices.map(|(name, weight)| (name, weight.nearest_kind().name())).collect();
        self.json.extend(settings.as_object_mut().map(std::mem::take).unwrap_or_default());
        Ok(())
    }

    /// How the layers differ.
    fn layers(&mut self) -> Result<()> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let Family { architecture, layers, gguf, .. } = self.family;
        let flags =
            |config: &Self, key: &str| match config.family.get(key, Metadata::numbers)? {
                Some(flags) if flags.len() < layers => {
                    Err(Error(format!("its `{architecture}.{key}` is too short")))
                }
                flags => Ok(flags
                    .map(|flags| Vec::from_iter(flags[..layers].iter().map(|&flag| flag != 0.0)))),
            };
        let kinds = |flags: Vec<bool>, kind| {
            Vec::from_iter(flags.into_iter().map(|flag| if flag { kind } else { "full_attention" }))
        };
        let window = self.family.get("attention.sliding_window", Metadata::size)?;
        let window = window.or((architecture == "gemma2").then_some(4096)).filter(|&size| size > 0);
        if self.family.is_gemma() {
            let slides = match gguf.metadata.0.get(&format!("{architecture}.{PATTERN}")) {
                Some(metadata::Value::Numbers(_)) => flags(self, PATTERN)?.unwrap_or_default(),
                _ => {
                    let usual = if architecture == "gemma2" { 2 } else { 6 };
                    let period = self.family.get(PATTERN, Metadata::size)?.unwrap_or(usual);
                    (1..=layers)
                        .map(|layer| window.is_some() && !layer.is_multiple_of(period))
                        .collect()
                }
            };
            self.set("layer_types", kinds(slides, "sliding_attention"));
        }
        if self.family.is_gemma() || architecture == "phi3" {
            self.set("sliding_window", window);
        }
        if self.family.delta.is_some() {
            let is_recurrent = |layer| gguf.tensors.contains_key(&format!("blk.{layer}.ssm_a"));
            self.set(
                "layer_types",
                kinds((0..layers).map(is_recurrent).collect(), "linear_attention"),
            );
        }
        if let Some(turns) = flags(self, "attention.rope_pattern")? {
            if architecture != "smollm3" && turns.contains(&false) {
                return Err(Error("some of its layers have no rotary positions".into()));
            }
            self.set("no_rope_layers", Vec::from_iter(turns.into_iter().map(u8::from)));
        }
        Ok(())
    }

    fn rotary(&mut self) -> Result<()> {
        let Family { head_width, architecture, .. } = self.family;
        let number = |key: &str| self.family.get(&format!("rope.scaling.{key}"), Metadata::number);
        let flag = |key: &str| self.family.get(&format!("rope.scaling.{key}"), Metadata::flag);
        if architecture.starts_with("granite") && flag("finetuned")? == Some(false) {
            return Err(Error("its layers have no rotary positions".into()));
        }
        let turned = self.family.get("rope.dimension_count", Metadata::size)?.unwrap_or(head_width);
        let factor =
            number("factor")?.or(self.family.get("rope.scale_linear", Metadata::number)?);
        let factor = factor.filter(|&factor| factor != 0.0 && factor != 1.0);
        let [each, long, short] = ["rope_freqs", "rope_factors_long", "rope_factors_short"]
            .map(|name| self.divisors(name, turned / 2));
        let scaling = match (
            self.family.get("rope.scaling.type", Metadata::text)?,
            factor,
            each?,
            long?.zip(short?),
        ) {
            (None | Some("none" | "linear"), None, None, None) | (Some("none"), _, None, None) => {
                Value::Null
            }
            (None | Some("linear"), Some(factor), None, None) => {
                json!({ "rope_type": "linear", "factor": factor })
            }
            (Some("yarn"), factor, None, None) => json!({
                "rope_type": "yarn",
                "factor": factor.unwrap_or(1.0),
                "original_max_position_embeddings": self.family.needed("rope.scaling.original_context_length", Metadata::size)?,
                "attention_factor": number("yarn_attn_factor")?,
                "beta_fast": number("yarn_beta_fast")?.unwrap_or(32.0),
                "beta_slow": number("yarn_beta_slow")?.unwrap_or(1.0),
                "truncate": flag("yarn_truncate")?.unwrap_or(true),
            }),
            // Llama 3's scaling is stored as its outcome, a divisor for each frequency. Of
            // transformers' scalings, only LongRoPE takes those.
            (None | Some("none"), None, Some(each), None) => {
                self.json.remove("original_max_position_embeddings");
                json!({ "rope_type": "longrope", "short_factor": each, "long_factor": each, "factor": 1.0, "attention_factor": 1.0 })
            }
            (None | Some("longrope"), None, None, Some((long, short))) => json!({
                "rope_type": "longrope",
                "short_factor": short,
                "long_factor": long,
                "attention_factor": number("attn_factor")?.unwrap_or(1.0),
            }),
            (kind, ..) => {
                let kind = kind.unwrap_or("linear");
                return Err(Error(format!(
                    "its rotary scaling, `{kind:.100}`, is unknown or does not fit its tensors"
                )));
            }
        };
        self.set("rope_scaling", scaling);
        self.set("rope_theta", self.family.get("rope.freq_base", Metadata::number)?.unwrap_or(1e4));
        if turned != head_width || self.family.delta.is_some() {
            self.set("partial_rotary_factor", turned as f64 / head_width as f64);
        }
        Ok(())
    }

    /// A tensor with a number for each of `count` frequencies.
    fn divisors(&self, name: &str, count: usize) -> Result<Option<Vec<f64>>> {
        let (gguf, name) = (self.family.gguf, format!("{name}.weight"));
        let Some(stored) = gguf.tensors.get(&name) else { return Ok(None) };
        let weight = Weight::new(&name, stored.clone())?;
        if weight.shape != [count] || count > self.family.width {
            return Err(Error(format!("`{name}` is {:?}, not [{count}]", weight.shape)));
        }
        let fetch = |file: usize, offset, length| -> io::Result<Vec<u8>> {
            let (mut file, mut bytes) = (File::open(&gguf.files[file])?, vec![0; length]);
            file.seek(SeekFrom::Start(offset))?;
            file.read_exact(&mut bytes).map(|()| bytes)
        };
        let bytes =
            weight.read(0..weight.rows(), Form::Floats(DType::F32), fetch).map_err(unreadable)?;
        Ok(Some(bytes.as_chunks().0.iter().map(|&own| decimal(f32::from_le_bytes(own))).collect()))
    }
}
