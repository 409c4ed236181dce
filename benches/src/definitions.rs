//! The networks and their steps, as `peers/torch_workloads.py` has them.

#[tensorweld::model]
pub mod definitions {
    use tensorweld::models::gpt::Config;
    pub use tensorweld::models::gpt::Gpt;
    use tensorweld::nn::{Embedding, Linear, RmsNorm, merge_heads, normal, split_heads};
    use tensorweld::optim::AdamW;
    use tensorweld::prelude::*;

    const LEARNING_RATE: f64 = 3e-4;

    pub const GPT_MINI: Config =
        Config { vocab: 128, context: 256, layers: 6, heads: 6, width: 384, dropout: 0.0 };
    pub const GPT2: Config =
        Config { vocab: 50304, context: 1024, layers: 12, heads: 12, width: 768, dropout: 0.0 };

    // Shapes that nothing was tuned for.
    pub const GPT_DEEP: Config =
        Config { vocab: 8192, context: 512, layers: 10, heads: 8, width: 512, dropout: 0.0 };
    pub const GPT_ODD: Config =
        Config { vocab: 50257, context: 1000, layers: 4, heads: 10, width: 640, dropout: 0.0 };
    pub const GPT_GATED: Config =
        Config { vocab: 32000, context: 512, layers: 6, heads: 5, width: 640, dropout: 0.0 };

    pub fn trainable<Net: State>(net: Net) -> (Net, AdamW) {
        let optimizer = AdamW::new(net.params());
        (net, optimizer)
    }

    pub struct Head {
        pub first: Linear,
        pub second: Linear,
        pub out: Linear,
    }

    pub fn head() -> Head {
        Head {
            first: Linear::new(768, 256),
            second: Linear::new(256, 256),
            out: Linear::new(256, 1),
        }
    }

    pub fn head_step(head: &Head, optimizer: &AdamW, x: Tensor, y: Tensor) -> Tensor {
        let hidden = head.second.forward(head.first.forward(x).gelu()).gelu();
        let loss = head.out.forward(hidden).mse_loss(y);
        optimizer.step(loss.backward(), LEARNING_RATE);
        loss
    }

    pub fn gpt(config: Config) -> Gpt {
        Gpt::new(config)
    }

    pub fn gpt_step(gpt: &Gpt, optimizer: &AdamW, ids: Tensor, targets: Tensor) -> Tensor {
        descend(gpt.loss(ids, targets), optimizer)
    }

    pub fn descend(loss: Tensor, optimizer: &AdamW) -> Tensor {
        optimizer.step(loss.backward().clip_norm(1.0), LEARNING_RATE);
        loss
    }

    /// A GPT with RMS norms, a gated MLP and no biases.
    pub struct Gated {
        pub heads: usize,
        pub tokens: Embedding,
        pub positions: Embedding,
        pub blocks: Vec<GatedBlock>,
        pub norm: RmsNorm,
    }

    pub struct GatedBlock {
        pub norm1: RmsNorm,
        pub norm2: RmsNorm,
        pub qkv: Linear,
        pub proj: Linear,
        pub gate_up: Linear,
        pub down: Linear,
    }

    pub fn gated(config: Config) -> Gated {
        let width = config.width;
        let norm = || RmsNorm::new(width).eps(1e-5);
        let table = |rows: usize| Embedding::from_param(normal((rows, width), 0.02));
        let block = |_| GatedBlock {
            norm1: norm(),
            norm2: norm(),
            qkv: Linear::without_bias(width, 3 * width),
            proj: Linear::without_bias(width, width),
            gate_up: Linear::without_bias(width, 6 * width),
            down: Linear::without_bias(3 * width, width),
        };
        Gated {
            heads: config.heads,
            tokens: table(config.vocab),
            positions: table(config.context),
            blocks: (0..config.layers).map(block).collect(),
            norm: norm(),
        }
    }

    pub fn gated_step(net: &Gated, optimizer: &AdamW, ids: Tensor, targets: Tensor) -> Tensor {
        let mut x = net.tokens.forward(ids) + net.positions.weight.get();
        for block in &net.blocks {
            let parts = block.qkv.forward(block.norm1.forward(x)).chunk(3, -1);
            let heads = |part: usize| split_heads(parts[part], net.heads);
            x += block.proj.forward(merge_heads(heads(0).causal_attention(heads(1), heads(2))));
            let halves = block.gate_up.forward(block.norm2.forward(x)).chunk(2, -1);
            x += block.down.forward(halves[0].silu() * halves[1]);
        }
        let logits = net.norm.forward(x).linear(net.tokens.weight.get(), None);
        descend(logits.flatten(0, 1).cross_entropy(targets.flatten(0, 1)), optimizer)
    }

    /// RMS norm, causal depthwise convolution, SiLU, gate and residual: the output, and the
    /// gradients of the first four arguments when the output's is `upstream`.
    pub fn mixer(
        x: Tensor,
        gate: Tensor,
        scale: Tensor,
        taps: Tensor,
        upstream: Tensor,
    ) -> (Tensor, Tensor, Tensor, Tensor, Tensor) {
        let normed = x.to_dtype(DType::F32).rms_norm(Some(scale), 1e-5).pad(1, 3, 0, 0.0);
        let tap = |i: usize| normed.narrow(1, i, x.size(1)) * taps.select(0, i);
        let mixed = tap(0) + tap(1) + tap(2) + tap(3);
        let out = (x + mixed.silu() * gate).to_dtype(x.dtype());
        let (dx, d_gate, d_scale, d_taps) =
            grad((out * upstream).sum_all(), (x, gate, scale, taps));
        (out, dx, d_gate, d_scale, d_taps)
    }
}
