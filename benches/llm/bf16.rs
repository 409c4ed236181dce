//! Qwen3-8B's shape on a GPU, with random bf16 weights.

mod bench;
#[allow(dead_code)]
mod shape;

use shape::qwen3;

tensorweld_serve::network!(net, cuda, qwen3::{plain, LIMITS});

fn main() -> tensorweld_serve::Result<()> {
    bench::main(net::Model::new)
}
