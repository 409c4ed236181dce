//! Adds a PEFT adapter to a model's weights, so that it costs nothing for each token.

use safetensors::{Dtype, SafeTensors};
use tensorweld::Instance;
use tensorweld_pretrained::{Result, Source};

pub fn merge<M>(model: &mut Instance<M>, adapter: &Source) -> Result<()> {
    let config = adapter.json("adapter_config.json")?;
    let is_plain = ["use_rslora", "use_dora"].iter().all(|key| config[key] != true)
        && config["alpha_pattern"].as_object().is_none_or(|alphas| alphas.is_empty());
    let Some(alpha) = config["lora_alpha"].as_f64().filter(|_| is_plain) else {
        return Err(format!("`{}` is not a plain LoRA adapter", adapter.name()).into());
    };
    let path = adapter.file("adapter_model.safetensors")?;
    let blame = |error: &dyn std::fmt::Display| format!("{}: {error}", path.display());
    let bytes = std::fs::read(&path).map_err(|error| blame(&error))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|error| blame(&error))?;

    for key in file.names().into_iter().filter(|key| !key.ends_with(".lora_B.weight")) {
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
