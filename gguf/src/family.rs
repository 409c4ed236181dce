//! The architectures that can be read, and the sizes that a file gives its own.

use crate::metadata::Metadata;
use crate::{Error, Gguf, Result};

/// Each one's name in GGUF, and its `model_type`.
const FAMILIES: [(&str, &str); 13] = [
    ("gemma2", "gemma2"),
    ("gemma3", "gemma3_text"),
    ("granite", "granite"),
    ("granitemoe", "granitemoe"),
    ("llama", "llama"),
    ("phi3", "phi3"),
    ("qwen2", "qwen2"),
    ("qwen2moe", "qwen2_moe"),
    ("qwen3", "qwen3"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("qwen3moe", "qwen3_moe"),
    ("smollm3", "smollm3"),
];

/// No size is zero.
pub(crate) struct Family<'a> {
    pub gguf: &'a Gguf,
    pub architecture: &'a str,
    pub model_type: &'static str,
    /// Without those that predict further tokens.
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    pub delta: Option<Delta>,
}

/// The sizes of the layers with the gated delta rule.
#[derive(Clone, Copy)]
pub(crate) struct Delta {
    /// The keys' heads, each of which serves as many of the values'.
    pub groups: usize,
    pub heads: usize,
    pub key_width: usize,
    pub head_width: usize,
}

impl<'a> Family<'a> {
    pub fn of(gguf: &'a Gguf) -> Result<Family<'a>> {
        let architecture = gguf.metadata.needed("general.architecture", Metadata::text)?;
        let Some(&(_, model_type)) = FAMILIES.iter().find(|own| own.0 == architecture) else {
            let known = FAMILIES.map(|own| own.0).join(", ");
            return Err(Error(format!(
                "its architecture is `{architecture:.100}`, but only these are read: {known}"
            )));
        };
        if let Some(other) = gguf.metadata.text("general.type")?.filter(|&own| own != "model") {
            return Err(Error(format!("its `general.type` is `{other:.100}`, not `model`")));
        }
        let size = |key: &str| gguf.metadata.size(&format!("{architecture}.{key}"));
        let positive = |key: &str, usual: Option<usize>| match size(key)?.or(usual) {
            Some(0) => Err(Error(format!("its `{architecture}.{key}` is 0"))),
            size => size.ok_or_else(|| Error(format!("it lacks `{architecture}.{key}`"))),
        };
        let (width, heads) =
            (positive("embedding_length", None)?, positive("attention.head_count", None)?);
        let head_width = positive("attention.key_length", Some(width / heads))?;
        if positive("attention.value_length", Some(head_width))? != head_width {
            return Err(Error("its heads' keys and values differ in width".into()));
        }
        let layers = positive("block_count", None)?
            .saturating_sub(size("nextn_predict_layers")?.unwrap_or(0));
        if layers == 0
            || !gguf.tensors.contains_key(&format!("blk.{}.attn_norm.weight", layers - 1))
            || layers > gguf.tensors.len()
        {
            return Err(Error(format!("it does not have the weights of {layers} layers")));
        }
        let delta = architecture.starts_with("qwen35").then(|| {
            let (groups, heads) =
                (positive("ssm.group_count", None)?, positive("ssm.time_step_rank", None)?);
            let (key_width, inner) =
                (positive("ssm.state_size", None)?, positive("ssm.inner_size", None)?);
            match heads.is_multiple_of(groups) && inner.is_multiple_of(heads) {
                true => Ok(Delta { groups, heads, key_width, head_width: inner / heads }),
                false => Err(Error(format!(
                    "{inner} values do not make {heads} heads in {groups} groups"
                ))),
            }
        });
        let is_mixtral = architecture == "llama" && size("expert_count")?.unwrap_or(0) > 0;
        Ok(Family {
            gguf,
            architecture,
            model_type: if is_mixtral { "mixtral" } else { model_type },
            layers,
            width,
            heads,
            kv_heads: positive("attention.head_count_kv", Some(heads))?,
            head_width,
            delta: delta.transpose()?,
        })
    }

    /// One of the keys that start with the architecture's name.
    pub fn get<T>(
        &self,
        key: &str,
        get: impl FnOnce(&'a Metadata, &str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        get(&self.gguf.metadata, &format!("{}.{key}", self.architecture))
    }

    pub fn needed<T>(
        &self,
        key: &str,
        get: impl FnOnce(&'a Metadata, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        self.gguf.metadata.needed(&format!("{}.{key}", self.architecture), get)
    }

    pub fn is_gemma(&self) -> bool {
        self.architecture.starts_with("gemma")
    }
}
