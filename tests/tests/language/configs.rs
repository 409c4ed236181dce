//! What the libraries' networks make of a `config.json`.

use tensorweld::models::{bert, gpt, llama, read_config, resnet, roberta, t5, vit, whisper};
use tensorweld::nn::Activation;
use tensorweld::prelude::Json;

const LLAMA: &str = r#""model_type": "llama", "hidden_size": 64, "num_attention_heads": 16,
    "num_hidden_layers": 2, "intermediate_size": 128, "vocab_size": 100"#;
const GPT2: &str = r#""n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 32, "vocab_size": 9"#;
const BERT: &str = r#""hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1,
    "intermediate_size": 8, "vocab_size": 9, "max_position_embeddings": 4, "type_vocab_size": 2"#;
const T5: &str =
    r#""d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 3, "vocab_size": 9"#;
const WHISPER: &str = r#""d_model": 8, "num_mel_bins": 4, "vocab_size": 9, "encoder_layers": 1,
    "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "max_source_positions": 4, "decoder_layers": 1,
    "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "max_target_positions": 4"#;
const RESNET: &str = r#""architecture": "resnet18", "num_classes": 10"#;

/// A later key replaces an earlier one.
fn read<C: Send>(base: &str, changes: &str, from_json: fn(&Json) -> C) -> Result<C, String> {
    read_config(&format!("{{{base}, {changes}}}"), from_json).map_err(|error| error.to_string())
}

/// Each line is the name that the error must have, and the settings.
fn assert_refused<C: Send + std::fmt::Debug>(base: &str, from_json: fn(&Json) -> C, lines: &str) {
    read(base, r#""unused": 1"#, from_json).unwrap();
    for (name, changes) in lines.lines().map(|line| line.trim().split_once(' ').unwrap()) {
        let error = read(base, changes, from_json).expect_err(changes);
        assert!(error.contains(name), "{changes}: {error}");
    }
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    assert_refused(
        LLAMA,
        llama::Config::from_json,
        r#"granite "model_type": "granite"
        smollm3 "model_type": "smollm3"
        helium "model_type": "helium"
        ernie4_5 "model_type": "ernie4_5"
        sliding_window "model_type": "mistral"
        sliding_window "model_type": "mistral", "sliding_window": 16, "max_position_embeddings": 17
        hidden_act "hidden_act": "gelu"
        mlp_bias "mlp_bias": true
        is_causal "is_causal": false
        yarn "rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_type": "default"}
        rope_scaling "rope_scaling": "linear"
        full_attention "rope_parameters": {"full_attention": {"rope_theta": 5}}
        partial_rotary_factor "rope_parameters": {"partial_rotary_factor": 0.5}
        quantization_config "quantization_config": {"quant_method": "bitnet"}
        num_attention_heads "num_attention_heads": 0
        hidden_size "hidden_size": 64.5
        rms_norm_eps "rms_norm_eps": NaN"#,
    );
    assert_refused(
        GPT2,
        gpt::Config::from_json,
        r#"gpt_bigcode "model_type": "gpt_bigcode"
        scale_attn_weights "scale_attn_weights": false
        scale_attn_by_inverse_layer_idx "scale_attn_by_inverse_layer_idx": true
        tie_word_embeddings "tie_word_embeddings": false
        activation_function "activation_function": "relu"
        layer_norm_epsilon "layer_norm_epsilon": 1e-6
        n_inner "n_inner": 100"#,
    );
    assert_refused(
        BERT,
        bert::Config::from_json,
        r#"roberta "model_type": "roberta"
        is_decoder "is_decoder": true
        position_embedding_type "position_embedding_type": "relative_key""#,
    );
    assert_refused(
        BERT,
        roberta::Config::from_json,
        r#"model_type "model_type": "bert"
        roberta-prelayernorm "model_type": "roberta-prelayernorm"
        is_causal "is_causal": true
        is_decoder "is_decoder": true"#,
    );
    assert_refused(
        BERT,
        vit::Config::from_json,
        r#"deit "model_type": "deit"
        hidden_act "hidden_act": "quick_gelu"
        image_size "image_size": [224, 112]"#,
    );
    assert_refused(
        T5,
        t5::Config::from_json,
        r#"umt5 "model_type": "umt5"
        feed_forward_proj "feed_forward_proj": "gated-mish"
        dense_act_fn "dense_act_fn": "tanh"
        is_causal "is_causal": false
        is_encoder_decoder "is_encoder_decoder": false"#,
    );
    assert_refused(
        WHISPER,
        whisper::Config::from_json,
        r#"speech_to_text "model_type": "speech_to_text"
        activation_function "activation_function": "relu"
        scale_embedding "scale_embedding": true
        tie_word_embeddings "tie_word_embeddings": false"#,
    );
    assert_refused(
        RESNET,
        resnet::Config::from_json,
        r#"global_pool "global_pool": "max"
        act_layer "model_args": {"drop_rate": 0.1, "act_layer": "silu"}
        output_stride "model_args": {"output_stride": 8}"#,
    );
}

#[test]
fn a_gated_t5_reads_alike_from_each_release_of_transformers() {
    let read = |changes| read(T5, changes, t5::Config::from_json).unwrap();
    let old = read(r#""feed_forward_proj": "gated-gelu", "tie_word_embeddings": false"#);
    assert_eq!((old.activation, old.decoder_layers), (Activation::GeluTanh, 3));
    assert!(old.gated && !old.tied && !old.scaled);
    let new = r#""feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu_new", "is_gated_act": true,
        "tie_word_embeddings": true, "scale_decoder_outputs": false"#;
    assert_eq!(read(new), old);
}

#[test]
fn files_as_python_saves_them_read_like_clean_ones() {
    let read = |changes| read(LLAMA, changes, llama::Config::from_json).unwrap();
    for changes in [
        r#""intermediate_size": 128.0, "vocab_size": 1e2"#,
        r#""limit": [0.0, Infinity, -Infinity], "note": "\\", "best": NaN, "quote": "\" NaN""#,
        r#""rope_scaling": {}, "head_dim": null, "hidden_act": "swish""#,
        r#""model_type": "mistral", "sliding_window": null, "num_key_value_heads": 16"#,
        r#""model_type": null, "sliding_window": 4"#,
    ] {
        assert_eq!(read(changes), read(r#""rms_norm_eps": 1e-6"#), "{changes}");
    }
    assert_eq!(read(r#""model_type": "mistral", "sliding_window": null"#).kv_heads, 8);
    assert_eq!(read(r#""rope_theta": 1, "rope_parameters": {"rope_theta": 2}"#).rope_base, 2.0);
    let quoted = read_config(r#"["\\\" Infinity"]"#, |json| json.items()[0].string());
    assert_eq!(quoted.unwrap(), r#"\" Infinity"#);
}
