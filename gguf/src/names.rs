//! Undoing what llama.cpp's converter did to each weight's name, order and values.

use std::collections::BTreeMap;

use crate::family::{Delta, Family};
use crate::weight::{Turn, Weight};
use crate::{Error, Gguf, Result};

type Weights = BTreeMap<String, Weight>;

/// They are settings to transformers.
const ROTARY: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"];

impl Gguf {
    /// The weights, under transformers' names.
    #[doc(hidden)]
    pub fn weights(&self) -> Result<Weights> {
        Family::of(self)?.weights()
    }
}

impl Family<'_> {
    pub(crate) fn weights(&self) -> Result<Weights> {
        let (mut layers, mut all) = (vec![Weights::new(); self.layers], Weights::new());
        let predicted = self.layers..self.needed("block_count", crate::Metadata::size)?;
        for (name, stored) in self.gguf.tensors.iter().filter(|own| !ROTARY.contains(&&own.0[..])) {
            let weight = || Weight::new(name, stored.clone());
            let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
            let in_layer = in_layer.and_then(|(layer, rest)| Some((layer.parse().ok()?, rest)));
            let (weights, name) = match (&name[..], in_layer) {
                ("token_embd.weight", _) => (&mut all, "model.embed_tokens.weight"),
                ("output_norm.weight", _) => (&mut all, "model.norm.weight"),
                ("output.weight", _) => (&mut all, "lm_head.weight"),
                (_, Some((layer, rest))) if layer < self.layers => (&mut layers[layer], rest),
                (_, Some((layer, _))) if predicted.contains(&layer) => continue,
                _ => return Err(self.unknown(name)),
            };
            weights.insert(name.to_owned(), weight()?);
        }
        for (layer, mut weights) in layers.into_iter().enumerate() {
            let misfit = |name: &str| {
                Error(format!("the shape of `blk.{layer}.{name}` does not fit its settings"))
            };
            self.regroup(&mut weights).map_err(|name| misfit(&name))?;
            for (name, weight) in weights {
                let renamed = self
                    .renamed(&name)
                    .ok_or_else(|| self.unknown(&format!("blk.{layer}.{name}")))?;
                let weight = self.restored(&name, weight).ok_or_else(|| misfit(&name))?;
                all.insert(format!("model.layers.{layer}.{renamed}"), weight);
            }
        }
        if self.is_gemma() || self.delta.is_some() {
            let has_one_added =
                |name: &str| name.ends_with("norm.weight") && !name.contains("linear_attn");
            for (_, weight) in all.iter_mut().filter(|own| has_one_added(own.0)) {
                weight.undo = Some(|scale| scale - 1.0);
            }
        }
        Ok(all)
    }

    fn unknown(&self, name: &str) -> Error {
        Error(format!(
            "it has `{name:.100}`, which is no weight of a `{}` model here",
            self.architecture
        ))
    }

    /// Splits and joins a layer's tensors as transformers has them. The error names one that does not fit.
    fn regroup(&self, weights: &mut Weights) -> Result<(), String> {
        let [queries, keys] =
            [self.heads, self.kv_heads].map(|heads| heads.saturating_mul(self.head_width));
        let is_recurrent = weights.contains_key("ssm_a");
        if let Some(delta) = self.delta.filter(|_| is_recurrent) {
            split(
                weights,
                "attn_qkv_gate",
                &[("attn_qkv", delta.channels()), ("attn_gate", delta.values())],
            )?;
            split(
                weights,
                "ssm_beta_alpha",
                &[("ssm_beta", delta.heads), ("ssm_alpha", delta.heads)],
            )?;
        } else if self.architecture != "phi3" {
            let queries = queries.saturating_mul(if self.delta.is_some() { 2 } else { 1 });
            split(weights, "attn_qkv", &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)])?;
        }
        ["ffn_gate", "ffn_up", "ffn_down"]
            .into_iter()
            .try_for_each(|matrix| stack(weights, matrix))?;
        let (gate, up) = ("ffn_gate_exps.weight", "ffn_up_exps.weight");
        match [gate, up].map(|name| weights.remove(name)) {
            [None, None] => {}
            [Some(gate), Some(up)] if gate.shape == up.shape && gate.shape.len() == 3 => {
                let [experts, rows, cols] = [0, 1, 2].map(|axis| gate.shape[axis]);
                let halves = (0..experts).flat_map(|at| {
                    [&gate, &up].map(|own| own.pick(Some(at * rows..(at + 1) * rows)))
                });
                weights.insert(
                    "ffn_gate_up_exps.weight".into(),
                    Weight::join(halves, vec![experts, 2 * rows, cols]),
                );
            }
            _ => return Err(up.into()),
        }
        Ok(())
    }

    fn renamed(&self, name: &str) -> Option<String> {
        let (stem, suffix) = name.split_at(name.find('.').unwrap_or(name.len()));
        let is_phi = self.architecture == "phi3";
        let module = match (stem, suffix) {
            ("ssm_a", "") => return Some("linear_attn.A_log".into()),
            ("ssm_dt", ".bias") => return Some("linear_attn.dt_bias".into()),
            ("ffn_gate_up_exps", ".weight") => return Some("mlp.experts.gate_up_proj".into()),
            ("ffn_down_exps", ".weight") => return Some("mlp.experts.down_proj".into()),
            _ if suffix != ".weight" && suffix != ".bias" => return None,
            _ => match stem {
                "attn_norm" => "input_layernorm",
                "attn_q" => "self_attn.q_proj",
                "attn_k" => "self_attn.k_proj",
                "attn_v" => "self_attn.v_proj",
                "attn_qkv" if is_phi => "self_attn.qkv_proj",
                "attn_q_norm" => "self_attn.q_norm",
                "attn_k_norm" => "self_attn.k_norm",
                "attn_output" => "self_attn.o_proj",
                "attn_qkv" => "linear_attn.in_proj_qkv",
                "attn_gate" => "linear_attn.in_proj_z",
                "ssm_beta" => "linear_attn.in_proj_b",
                "ssm_alpha" => "linear_attn.in_proj_a",
                "ssm_conv1d" => "linear_attn.conv1d",
                "ssm_norm" => "linear_attn.norm",
                "ssm_out" => "linear_attn.out_proj",
                "ffn_norm" if self.is_gemma() => "pre_feedforward_layernorm",
                "ffn_norm" | "post_attention_norm" => "post_attention_layernorm",
                "post_ffw_norm" => "post_feedforward_layernorm",
                "ffn_gate" => "mlp.gate_proj",
                "ffn_up" if is_phi => "mlp.gate_up_proj",
                "ffn_up" => "mlp.up_proj",
                "ffn_down" => "mlp.down_proj",
                "ffn_gate_inp" => "mlp.gate",
                "ffn_gate_inp_shexp" => "mlp.shared_expert_gate",
                "ffn_gate_shexp" => "mlp.shared_expert.gate_proj",
                "ffn_up_shexp" => "mlp.shared_expert.up_proj",
                "ffn_down_shexp" => "mlp.shared_expert.down_proj",
                _ => return None,
            },
        };
        Some(format!("{module}{suffix}"))
    }

    /// The weight with transformers' shape, order and values, if it fits the settings.
    fn restored(&self, name: &str, mut weight: Weight) -> Option<Weight> {
        let stem = name.split('.').next()?;
        let pairs_neighbours =
            ["llama", "smollm3", "granite", "granitemoe"].contains(&self.architecture);
        match stem {
            // transformers turns each element of a head's first half with one of its second.
            "attn_q" | "attn_k" if pairs_neighbours => {
                let rows = self.head_width;
                (rows.is_multiple_of(2) && weight.rows().is_multiple_of(rows)).then_some(())?;
                weight.turn = Some(Turn { rows, outer: rows / 2, inner: 2 });
            }
            "ffn_gate_inp_shexp" if weight.shape.len() == 1 => weight.shape.insert(0, 1),
            _ => {}
        }
        match self.delta {
            Some(delta) => delta.restored(stem, weight),
            None => Some(weight),
        }
    }
}

impl Delta {
    fn values(self) -> usize {
        self.heads * self.head_width
    }

    fn channels(self) -> usize {
        self.groups.saturating_mul(self.key_width).saturating_mul(2).saturating_add(self.values())
    }

    /// GGUF has each group's first head of values, then each one's second, and so on. transformers
    /// has a group's heads together.
    fn restored(self, stem: &str, mut weight: Weight) -> Option<Weight> {
        let each = self.heads / self.groups;
        let (rows, width) = match stem {
            "attn_qkv" | "ssm_conv1d" => (self.channels(), self.head_width),
            "attn_gate" => (self.values(), self.head_width),
            "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt" => (self.heads, 1),
            "ssm_out" if each > 1 => {
                weight.turn = Some(Turn { rows: 1, outer: each, inner: self.groups });
                return (weight.cols == self.values()).then_some(weight);
            }
            _ => return Some(weight),
        };
        (weight.rows() == rows && weight.shape[0] == rows).then_some(())?;
        let first = rows - self.heads * width;
        let starts =
            (0..self.heads).map(|at| first + (at % each * self.groups + at / each) * width);
        let mut weight =
            weight.pick(Some(0..first).into_iter().chain(starts.map(|start| start..start + width)));
        match stem {
            "ssm_conv1d" => weight.shape.insert(1, 1),
            "ssm_a" => weight.undo = Some(|negated| (-negated).ln()),
            _ => {}
        }
        Some(weight)
    }
}

/// Cuts a weight and its bias into `parts` of so many rows.
fn split(weights: &mut Weights, whole: &str, parts: &[(&str, usize)]) -> Result<(), String> {
    for suffix in [".weight", ".bias"] {
        let Some((name, weight)) = weights.remove_entry(&format!("{whole}{suffix}")) else {
            continue;
        };
        let total = parts.iter().fold(0, |total: usize, part| total.saturating_add(part.1));
        if weight.rows() != total || weight.shape[0] != total {
            return Err(name);
        }
        let mut start = 0;
        for (part, rows) in parts {
            weights.insert(format!("{part}{suffix}"), weight.pick(Some(start..start + rows)));
            start += rows;
        }
    }
    Ok(())
}

/// Early files have a tensor for each expert.
fn stack(weights: &mut Weights, matrix: &str) -> Result<(), String> {
    let experts = Vec::from_iter(
        (0..).map_while(|at| weights.remove_entry(&format!("{matrix}.{at}.weight"))),
    );
    let Some((_, first)) = experts.first() else { return Ok(()) };
    if let Some((name, _)) =
        experts.iter().find(|(_, own)| own.shape != first.shape || own.shape.len() != 2)
    {
        return Err(name.clone());
    }
    let shape = [&[experts.len()], &first.shape[..]].concat();
    weights.insert(
        format!("{matrix}_exps.weight"),
        Weight::join(experts.into_iter().map(|own| own.1), shape),
    );
    Ok(())
}
