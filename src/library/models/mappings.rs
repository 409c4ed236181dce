//! How published checkpoints name and lay out the weights of these models, for
//! [`Builder::checkpoint_with`](crate::Builder::checkpoint_with) and its kin. Llama and ResNet need
//! no mapping.

use crate::Mapping;

/// Renames each part of a name, between its dots, that `table` lists.
fn renamed(name: &str, table: &[(&str, &str)]) -> String {
    let keys = name
        .split('.')
        .map(|part| table.iter().find(|row| row.0 == part).map_or(part, |row| row.1));
    keys.filter(|key| !key.is_empty()).collect::<Vec<_>>().join(".")
}

fn renaming(table: &'static [(&str, &str)]) -> Mapping {
    Mapping::new().rename(move |name| renamed(name, table))
}

/// Hugging Face's GPT-2, for a [`Gpt`](crate::models::gpt::Gpt).
pub fn gpt2() -> Mapping {
    const MATRICES: [&str; 4] = ["qkv.weight", "proj.weight", "up.weight", "down.weight"];
    const EXTRAS: [&str; 2] = [".attn.bias", ".attn.masked_bias"];
    renaming(&[
        ("tokens", "wte"),
        ("positions", "wpe"),
        ("blocks", "h"),
        ("norm", "ln_f"),
        ("norm1", "ln_1"),
        ("norm2", "ln_2"),
        ("qkv", "attn.c_attn"),
        ("proj", "attn.c_proj"),
        ("up", "mlp.c_fc"),
        ("down", "mlp.c_proj"),
    ])
    .transpose(|name| MATRICES.iter().any(|end| name.ends_with(end)))
    .strip_prefix("transformer.")
    .alias("wte.weight", "lm_head.weight")
    .ignore(|key| EXTRAS.iter().any(|end| key.ends_with(end)))
}

/// Hugging Face's BERT without its heads, for a [`Bert`](crate::models::bert::Bert).
pub fn bert() -> Mapping {
    const EXTRAS: [&str; 4] = ["pooler.", "cls.", "classifier.", "embeddings.position_ids"];
    renaming(&[
        ("tokens", "embeddings.word_embeddings"),
        ("positions", "embeddings.position_embeddings"),
        ("segments", "embeddings.token_type_embeddings"),
        ("norm", "embeddings.LayerNorm"),
        ("blocks", "encoder.layer"),
        ("q_proj", "self.query"),
        ("k_proj", "self.key"),
        ("v_proj", "self.value"),
        ("out_proj", "output.dense"),
        ("norm1", "attention.output.LayerNorm"),
        ("up", "intermediate.dense"),
        ("down", "output.dense"),
        ("norm2", "output.LayerNorm"),
    ])
    .strip_prefix("bert.")
    .alias("LayerNorm.weight", "LayerNorm.gamma")
    .alias("LayerNorm.bias", "LayerNorm.beta")
    .ignore(|key| EXTRAS.iter().any(|start| key.starts_with(start)))
}

/// Hugging Face's RoBERTa without its heads, for a [`Roberta`](crate::models::roberta::Roberta).
pub fn roberta() -> Mapping {
    const HEADS: [&str; 2] = ["lm_head.", "qa_outputs."];
    bert()
        .rename(|key| key.replacen("bert.", "roberta.", 1))
        .strip_prefix("roberta.")
        .ignore(|key| HEADS.iter().any(|start| key.starts_with(start)))
}

/// Hugging Face's `ViTForImageClassification`, for a [`Vit`](crate::models::vit::Vit). For a
/// checkpoint with no classifier or another, add `.fresh(|name| name.starts_with("head."))`.
pub fn vit() -> Mapping {
    renaming(&[
        ("patches", "vit.embeddings.patch_embeddings.projection"),
        ("class_token", "vit.embeddings.cls_token"),
        ("positions", "vit.embeddings.position_embeddings"),
        ("encoder", "vit"),
        ("blocks", "encoder.layer"),
        ("norm1", "layernorm_before"),
        ("q_proj", "attention.query"),
        ("k_proj", "attention.key"),
        ("v_proj", "attention.value"),
        ("out_proj", "output.dense"),
        ("norm2", "layernorm_after"),
        ("mlp", ""),
        ("widen", ""),
        ("up", "intermediate.dense"),
        ("down", "output.dense"),
        ("norm", "layernorm"),
        ("head", "classifier"),
    ])
    .strip_prefix("vit.")
    .ignore(|key| key.starts_with("pooler."))
}

/// Hugging Face's `T5ForConditionalGeneration`, for a [`T5`](crate::models::t5::T5).
pub fn t5() -> Mapping {
    const NAMES: &[(&str, &str)] = &[
        ("tokens", "shared"),
        ("encoder_bias", "encoder.block.0.layer.0.SelfAttention.relative_attention_bias"),
        ("decoder_bias", "decoder.block.0.layer.0.SelfAttention.relative_attention_bias"),
        ("blocks", "block"),
        ("norm1", "layer.0.layer_norm"),
        ("attention", "layer.0.SelfAttention"),
        ("q_proj", "q"),
        ("k_proj", "k"),
        ("v_proj", "v"),
        ("out_proj", "o"),
        ("widen", ""),
        ("up", "wi"),
        ("gate", "wi_0"),
        ("value", "wi_1"),
        ("down", "wo"),
        ("norm", "final_layer_norm"),
        ("head", "lm_head"),
    ];
    let key = |name: &str| {
        // A block's parts are numbered, and a decoder's has one more.
        let last = if name.starts_with("decoder.") { 2 } else { 1 };
        let name = name
            .replace(".cross.norm.", ".layer.1.layer_norm.")
            .replace(".cross.attention.", ".layer.1.EncDecAttention.")
            .replace(".norm2.", &format!(".layer.{last}.layer_norm."))
            .replace(".mlp.", &format!(".layer.{last}.DenseReluDense."));
        renamed(&name, NAMES)
    };
    Mapping::new()
        .rename(key)
        .alias("shared.weight", "encoder.embed_tokens.weight")
        .alias("shared.weight", "decoder.embed_tokens.weight")
        .ignore(|key| key.ends_with("EncDecAttention.relative_attention_bias.weight"))
}

/// Hugging Face's Whisper, for a [`Whisper`](crate::models::whisper::Whisper).
pub fn whisper() -> Mapping {
    const NAMES: &[(&str, &str)] = &[
        ("conv1", "model.encoder.conv1"),
        ("conv2", "model.encoder.conv2"),
        ("encoder_positions", "model.encoder.embed_positions"),
        ("encoder", "model.encoder"),
        ("tokens", "model.decoder.embed_tokens"),
        ("decoder_positions", "model.decoder.embed_positions"),
        ("decoder", "model.decoder"),
        ("blocks", "layers"),
        ("norm1", "self_attn_layer_norm"),
        ("attention", "self_attn"),
        ("norm2", "final_layer_norm"),
        ("mlp", ""),
        ("widen", ""),
        ("up", "fc1"),
        ("down", "fc2"),
        ("norm", "layer_norm"),
        ("head", "proj_out"),
    ];
    let key = |name: &str| {
        let name = name
            .replace(".cross.norm.", ".encoder_attn_layer_norm.")
            .replace(".cross.attention.", ".encoder_attn.");
        renamed(&name, NAMES)
    };
    Mapping::new().rename(key).strip_prefix("model.")
}

/// The published checkpoints of a [`Decoder`](crate::models::decoder::Decoder) of this
/// [`family`](crate::models::decoder::Config::family). It passes over the parts that see images or
/// predict further tokens.
#[cfg(feature = "decoder")]
pub fn decoder(family: &str) -> Mapping {
    const EXTRAS: [&str; 4] = ["visual.", "vision_tower.", "multi_modal_projector.", "mtp."];
    let mapping = Mapping::new()
        .strip_prefix("model.")
        .strip_prefix("language_model.")
        .ignore(|key| EXTRAS.iter().any(|start| key.starts_with(start)))
        .ignore(|key| key.ends_with("rotary_emb.inv_freq"));
    let stacked = |mapping: Mapping, path: &str, [gate, up, down]: [&str; 3]| {
        let each = |matrix: &str| format!("{path}.experts.{{}}.{matrix}.weight");
        mapping
            .stack("mlp.experts.gate_up_proj", [&*each(gate), &*each(up)])
            .stack("mlp.experts.down_proj", [&*each(down)])
    };
    match family {
        "granitemoe" => mapping
            .alias("mlp.gate.weight", "block_sparse_moe.router.layer.weight")
            .alias("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight")
            .alias("mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"),
        "mixtral" => stacked(mapping, "block_sparse_moe", ["w1", "w3", "w2"])
            .alias("mlp.gate.weight", "block_sparse_moe.gate.weight"),
        _ => stacked(mapping, "mlp", ["gate_proj", "up_proj", "down_proj"]),
    }
}

/// The [`Lora`](crate::nn::Lora) adapters alone, as PEFT's `adapter_model.safetensors` has them.
pub fn peft_adapters() -> Mapping {
    Mapping::new().only(is_adapter).rename(|name| {
        let name = name.replace(".lora.a", ".lora_A.weight").replace(".lora.b", ".lora_B.weight");
        format!("base_model.model.{name}")
    })
}

/// Everything but the adapters: the checkpoint of the model that they are attached to.
pub fn without_adapters() -> Mapping {
    Mapping::new().only(|name| !is_adapter(name))
}

fn is_adapter(name: &str) -> bool {
    name.ends_with(".lora.a") || name.ends_with(".lora.b")
}
