//! Adds a PEFT adapter to a model's weights, so that it costs nothing for each token.

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tensorweld::Instance;
use tensorweld_pretrained::{Result, Source};

/// The settings that say where the factors are or how they were trained, and not what they mean.
const DESCRIPTIVE: [&str; 19] = [
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
];

/// The adapter's alpha, if its factors are simply added to the published weights.
pub fn alpha(config: &Value) -> Result<f64> {
    for (key, value) in config.as_object().into_iter().flatten() {
        let plain = match key.as_str() {
            _ if DESCRIPTIVE.contains(&key.as_str()) => continue,
            "peft_type" => vec![json!("LORA")],
            "bias" => vec![json!("none"), json!("all"), json!("lora_only")],
            // The others, such as PiSSA and OLoRA, also change the weights that they start from.
            "init_lora_weights" => vec![
                json!(true),
                json!(false),
                json!("gaussian"),
                json!("eva"),
                json!("orthogonal"),
            ],
            _ => vec![json!(null), json!(false), json!([]), json!({})],
        };
        if !plain.contains(value) {
            return Err(format!("`{key}` is {value}, so this is not a plain LoRA adapter").into());
        }
    }
    Ok(config["lora_alpha"].as_f64().ok_or("`lora_alpha` is not a number")?)
}

pub fn merge<M>(model: &mut Instance<M>, adapter: &Source) -> Result<()> {
    let alpha = alpha(&adapter.json("adapter_config.json")?)
        .map_err(|error| format!("`{}`: {error}", adapter.name()))?;
    let path = adapter.file("adapter_model.safetensors")?;
    let blame = |error: &dyn std::fmt::Display| format!("{}: {error}", path.display());
    let bytes = std::fs::read(&path).map_err(|error| blame(&error))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|error| blame(&error))?;

    let is_paired = |key: &str| {
        key.contains(".lora_B.") && file.tensor(&key.replace("lora_B", "lora_A")).is_ok()
    };
    for key in file.names().into_iter().filter(|key| !is_paired(key)) {
        if key.contains(".lm_head.") {
            return Err(blame(
                &"`lm_head` cannot be merged, since the embedding shares its weight",
            )
            .into());
        }
        let layer = key
            .strip_prefix("base_model.model.")
            .and_then(|key| key.strip_suffix(".lora_A.weight"));
        let name = format!(
            "{}.weight",
            layer.ok_or_else(|| blame(&format!("`{key}` is no LoRA factor")))?
        );
        let ([rank, inputs], a) = matrix(&file, key).map_err(|error| blame(&error))?;
        let ([outputs, inner], b) =
            matrix(&file, &key.replace("lora_A", "lora_B")).map_err(|error| blame(&error))?;
        let weight = model.get::<f32>(&name)?;
        if weight.shape() != [outputs, inputs] || inner != rank || rank == 0 {
            return Err(blame(&format!(
                "the factors for `{name}` do not make a {:?}",
                weight.shape()
            ))
            .into());
        }
        let (mut values, scale) = (weight.to_vec()?, (alpha / rank as f64) as f32);
        for (row, factors) in values.chunks_mut(inputs).zip(b.chunks(rank)) {
            for (factor, direction) in factors.iter().zip(a.chunks(inputs)) {
                row.iter_mut().zip(direction).for_each(|(value, x)| *value += scale * factor * x);
            }
        }
        model.set::<f32>(&name, values)?;
    }
    Ok(())
}

fn matrix(file: &SafeTensors, key: &str) -> Result<([usize; 2], Vec<f32>)> {
    let tensor = file.tensor(key)?;
    let halves = tensor.data().as_chunks().0.iter().copied();
    let values = match tensor.dtype() {
        Dtype::F32 => tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        Dtype::BF16 => halves.map(|bytes| tensorweld::bf16::from_le_bytes(bytes).into()).collect(),
        Dtype::F16 => halves.map(|bytes| tensorweld::f16::from_le_bytes(bytes).into()).collect(),
        other => return Err(format!("`{key}` is {other:?}").into()),
    };
    Ok((tensor.shape().try_into().map_err(|_| format!("`{key}` is not a matrix"))?, values))
}
