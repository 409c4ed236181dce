//! Each family against transformers, on the checkpoints that `families.py` saved.

use std::fs;
use std::path::Path;
use std::path::PathBuf;

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tensorweld::Device;
use tensorweld::models::decoder::Config;
use tensorweld::models::{mappings, read_config};

const PROMPT: usize = 58;

fn folder(name: &str) -> PathBuf {
    crate::models::path("families").join(name)
}

/// A prompt with its greedy continuation, and transformers' logits after each token.
pub struct Run {
    pub ids: Vec<u32>,
    pub logits: Vec<Vec<f32>>,
}

impl Run {
    pub fn of(bytes: &[u8]) -> Run {
        let file = SafeTensors::deserialize(bytes).unwrap();
        let [ids, logits] = ["ids", "logits"].map(|key| {
            let words = file.tensor(key).unwrap().data().as_chunks().0;
            Vec::from_iter(words.iter().copied().map(f32::from_le_bytes))
        });
        let logits = logits.chunks(logits.len() / ids.len()).map(<[f32]>::to_vec).collect();
        Run { ids: ids.iter().map(|&id| id as u32).collect(), logits }
    }

    #[track_caller]
    pub fn check(&self, first: usize, logits: &[f32]) {
        let wanted = self.logits[first..].concat();
        let largest = wanted.iter().fold(0.0, |largest, x| x.abs().max(largest));
        assert!(!logits.is_empty() && logits.len() <= wanted.len());
        for (got, wanted) in logits.iter().zip(wanted) {
            assert!(
                (got - wanted).abs() <= 1e-4 * largest,
                "from position {first}, {got} is not {wanted}"
            );
        }
    }
}

macro_rules! families {
    ($($variant:ident $name:ident $file:tt,)*) => {
        #[tensorweld::model(only = cpu)]
        pub mod net {
            use tensorweld::models::decoder::{Batch, Config, Decoder, LayerCache};
            use tensorweld::prelude::*;

            const T: Dim = Dim::up_to(64);

            #[derive(Clone, Copy)]
            pub enum Family {
                $($variant,)*
            }

            pub fn config(family: Family) -> Config {
                Config::from_json(&Json::parse(match family {
                    $(Family::$variant => include_str!($file),)*
                }))
            }

            type Cache = Vec<LayerCache>;

            #[init]
            fn init(family: Family) -> (Decoder, Cache) {
                let net = Decoder::new(config(family), DType::F32);
                let cache = net.cache(3, 2);
                (net, cache)
            }

            #[forward]
            fn read(net: &Decoder, cache: &Cache, ids: Tensor![i64; 1, T], starts: Tensor![i64; 1], pages: Tensor![i64; 1, 2]) -> Tensor {
                net.logits(net.hidden_cached(ids, cache, &Batch { slots: starts.ones_like(), starts, pages }))
            }

            #[forward]
            fn uncached(net: &Decoder, ids: Tensor![i64; 1, 24]) -> Tensor {
                net.forward(ids)
            }
        }

        $(#[test]
        fn $name() {
            let name = stringify!($name);
            check_against_transformers(net::Family::$variant, name, &folder(name));
        })*
    };
}

families! {
    Llama llama "../families/llama/config.json",
    Mistral mistral "../families/mistral/config.json",
    Qwen2 qwen2 "../families/qwen2/config.json",
    Qwen3 qwen3 "../families/qwen3/config.json",
    Gemma2 gemma2 "../families/gemma2/config.json",
    Gemma3 gemma3 "../families/gemma3/config.json",
    Phi3 phi3 "../families/phi3/config.json",
    Smollm3 smollm3 "../families/smollm3/config.json",
    Granite granite "../families/granite/config.json",
    Mixtral mixtral "../families/mixtral/config.json",
    Qwen2Moe qwen2_moe "../families/qwen2_moe/config.json",
    Qwen3Moe qwen3_moe "../families/qwen3_moe/config.json",
    GraniteMoe granitemoe "../families/granitemoe/config.json",
    Qwen35 qwen3_5 "../families/qwen3_5/config.json",
    Qwen35Moe qwen3_5_moe "../families/qwen3_5_moe/config.json",
}

pub fn check_against_transformers(family: net::Family, name: &str, weights: &Path) {
    let run = Run::of(&fs::read(folder(&format!("{name}.run"))).unwrap());
    let mapping = mappings::decoder(&net::config(family).family);
    let builder = net::Model::builder(family).checkpoint_with(weights, &mapping);
    let mut model = builder.build(&Device::cpu()).unwrap();
    run.check(0, &model.uncached(&run.ids[..24]).unwrap().to_vec().unwrap());
    // The second pass finds what the first has left in the cache.
    for (lengths, pages) in [([PROMPT, 11, 1], [2, 0]), ([1, 19, 50], [0, 1])] {
        let mut start = 0;
        for length in lengths {
            let logits = model.read(&run.ids[start..][..length], [start as i64], pages).unwrap();
            run.check(start, &logits.to_vec().unwrap());
            start += length;
        }
    }
}

#[test]
fn experts_are_saved_one_by_one_as_they_were_loaded() {
    let (mapping, saved) =
        (mappings::decoder("qwen2_moe"), tempfile::NamedTempFile::new().unwrap());
    let builder =
        net::Model::builder(net::Family::Qwen2Moe).checkpoint_with(folder("qwen2_moe"), &mapping);
    builder.build(&Device::cpu()).unwrap().save_with(&saved, &mapping).unwrap();
    let files =
        [saved.path(), &folder("qwen2_moe/model.safetensors")].map(|path| fs::read(path).unwrap());
    let [ours, theirs] = files.each_ref().map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    let experts = Vec::from_iter(theirs.iter().filter(|(key, _)| key.contains(".experts.")));
    assert_eq!((experts.len(), ours.len()), (12, theirs.len()));
    experts.into_iter().for_each(|(key, tensor)| assert_eq!(ours.tensor(key).unwrap(), tensor));
}

pub fn settings(name: &str, changes: Value) -> tensorweld::Result<String> {
    let mut all: Value =
        serde_json::from_slice(&fs::read(folder(name).join("config.json")).unwrap()).unwrap();
    all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    read_config(&all.to_string(), |json| format!("{:?}", Config::from_json(json)))
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    for (name, changes, blamed) in [
        ("llama", json!({"model_type": "deepseek_v3"}), "deepseek_v3"),
        ("llama", json!({"hidden_act": "relu"}), "hidden_act"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"quantization_config": {"quant_method": "awq"}}), "quantization_config"),
        ("llama", json!({"num_attention_heads": 0}), "num_attention_heads"),
        ("mistral", json!({"layer_types": ["full_attention"]}), "layer_types"),
        ("qwen3", json!({"layer_types": ["chunked_attention"]}), "chunked_attention"),
        ("gemma2", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("mixtral", json!({"num_experts_per_tok": 4}), "4 of 3 experts"),
        ("qwen3_5", json!({"linear_conv_kernel_dim": 3}), "linear_conv_kernel_dim"),
        ("qwen3_5", json!({"linear_num_key_heads": 7}), "cannot share 7"),
        ("llama", json!({"head_dim": 0}), "`head_dim` is 0"),
        ("llama", json!({"head_dim": 7}), "turn pairs"),
        ("llama", json!({"rope_parameters": {"rope_theta": 0}}), "`rope_theta` is 0"),
        ("llama", json!({"rope_scaling": {"type": "linear", "factor": 0}}), "`factor` is 0"),
        ("llama", json!({"rms_norm_eps": -1}), "`rms_norm_eps` is -1"),
        ("granite", json!({"logits_scaling": 0}), "`logits_scaling` is 0"),
        ("gemma2", json!({"final_logit_softcapping": 0}), "`final_logit_softcapping` is 0"),
    ] {
        let error = settings(name, changes).unwrap_err().to_string();
        assert!(error.contains(blamed), "{error}");
    }
}

/// Published files are older than those that `families.py` saves, and leave more to defaults.
#[test]
fn older_files_mean_the_same() {
    let gemma3 = json!({
        "model_type": "gemma3_text", "vocab_size": 24, "hidden_size": 16, "intermediate_size": 24,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
        "max_position_embeddings": 512, "query_pre_attn_scalar": 12, "sliding_window": 9,
        "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    });
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128});
    for (name, changes) in [
        ("gemma3", json!({"text_config": gemma3})),
        ("qwen3", json!({"rope_parameters": null, "rope_theta": 100, "rope_scaling": yarn})),
        ("gemma2", json!({"layer_types": null})),
        ("qwen2", json!({"layer_types": null, "dtype": null, "torch_dtype": "bfloat16"})),
        ("smollm3", json!({"layer_types": null, "no_rope_layers": null})),
        ("qwen3_5", json!({"layer_types": null, "full_attention_interval": 2})),
    ] {
        assert_eq!(settings(name, changes).unwrap(), settings(name, json!({})).unwrap());
    }
}
