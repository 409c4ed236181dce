//! Serves one language model. `cargo run --release -- --help` lists the commands.

use std::process::ExitCode;

use tensorweld_serve::{Program, network, split_network};

/// What is compiled. Change it and build again.
#[tensorweld::model]
mod llm {
    use tensorweld::{models::decoder::Config, prelude::*};
    use tensorweld_serve::step::Limits;

    /// The model's own settings. Weights that come with others are refused.
    pub const SETTINGS: &str = include_str!("../config.json");

    /// Up to `sequences` requests decode together, each with up to `context` tokens in its prompt and its
    /// answer. Prompts are read `chunk` tokens at a time. All share a cache of `positions` tokens, of
    /// 128 bytes each.
    pub const GPU: Limits =
        Limits { dtype: DType::BF16, sequences: 64, context: 512, chunk: 512, positions: 32768 };

    /// Here a position takes 256 bytes.
    pub const CPU: Limits =
        Limits { dtype: DType::F32, sequences: 32, context: 512, chunk: 256, positions: 16384 };

    pub fn config() -> Config {
        let mut config = Config::from_json(&Json::parse(SETTINGS));
        config.quantization = Some(Quantization::Q4_K);
        config
    }
}

// Each is compiled on its own. Remove one, here and in `main`, for a faster build.
network!(on_cpu, cpu, llm::{config, CPU});
network!(on_gpu, cuda, llm::{config, GPU});
split_network!(on_both, llm::{config, GPU});

/// Where the weights are, unless `--model` says.
const MODEL: &str = "serve/tests/model";

fn main() -> ExitCode {
    Program::new(MODEL, llm::SETTINGS)
        .on_cpu::<on_cpu::Model>()
        .on_gpu::<on_gpu::Model>()
        .on_both::<on_both::Model>()
        .main(std::env::args_os())
}
