//! How published checkpoints name and lay out the weights of these models, for
//! [`Builder::checkpoint_with`](crate::Builder::checkpoint_with) and its kin. Llama and ResNet need
//! no mapping.

use crate::Mapping;

/// Renames each part of a name, between its dots, that `table` lists.
fn renaming(table: &'static [(&str, &str)]) -> Mapping {
    Mapping::new().rename(move |name| {
        let keys = name
            .split('.')
            .map(|part| table.iter().find(|row| row.0 == part).map_or(part, |row| row.1));
        keys.collect::<Vec<_>>().join(".")
    })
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
