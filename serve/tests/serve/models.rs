//! The compiled networks, and what transformers gives.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use tensorweld_serve::{Program, network, split_network};

#[tensorweld::model]
pub mod tiny {
    use tensorweld::{models::decoder::Config, prelude::*};
    use tensorweld_serve::step::Limits;

    pub const CHAT: &str = include_str!("../model/config.json");
    pub const HYBRID: &str = include_str!("../families/qwen3_5/config.json");

    /// Too few pages for all of its sequences.
    pub const TIGHT: Limits =
        Limits { dtype: DType::F32, sequences: 6, context: 384, chunk: 48, positions: 640 };
    pub const SHORT: Limits =
        Limits { dtype: DType::F32, sequences: 3, context: 128, chunk: 32, positions: 256 };

    pub fn chat() -> Config {
        Config::from_json(&Json::parse(CHAT))
    }

    pub fn hybrid() -> Config {
        Config::from_json(&Json::parse(HYBRID))
    }
}

network!(chat, cpu, tiny::{chat, TIGHT});
network!(hybrid_on_cpu, cpu, tiny::{hybrid, SHORT});
network!(hybrid_on_gpu, cuda, tiny::{hybrid, SHORT});
split_network!(hybrid_on_both, tiny::{hybrid, SHORT});

pub fn chat_program() -> Program {
    Program::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/model"), tiny::CHAT)
        .on_cpu::<chat::Model>()
}

pub fn hybrid_program() -> Program {
    Program::new("", tiny::HYBRID)
        .on_cpu::<hybrid_on_cpu::Model>()
        .on_gpu::<hybrid_on_gpu::Model>()
        .on_both::<hybrid_on_both::Model>()
}

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

/// A prompt, and the chat model's greedy answer in transformers.
#[derive(Deserialize)]
pub struct Reference {
    pub prompt: Option<String>,
    pub ids: Vec<u32>,
    pub answer: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub text: String,
}

pub fn references() -> Vec<Reference> {
    serde_json::from_str(include_str!("../model.json")).unwrap()
}

/// The value of one of Prometheus's series.
pub fn metric(all: &str, name: &str) -> u64 {
    let line = all.lines().find_map(|line| line.strip_prefix(&format!("tensorweld_{name} ")));
    line.unwrap_or_else(|| panic!("there is no {name} in\n{all}")).parse().unwrap()
}

/// Waits for something that another thread or process is about to do.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let happens = (0..12_000).any(|_| {
        holds() || {
            std::thread::sleep(std::time::Duration::from_millis(5));
            false
        }
    });
    assert!(happens, "it has not happened in a minute");
}
