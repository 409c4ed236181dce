//! Qwen3-8B's shape on a GPU, with random four-bit weights.

mod bench;
#[allow(dead_code)]
mod shape;

use shape::qwen3;

tensorweld_serve::network!(net, cuda, qwen3::{four_bits, LIMITS});

fn main() -> tensorweld_serve::Result<()> {
    bench::main(net::Model::new)
}
