//! The library's Llama, BERT and ResNet, as `peers/serving_workloads.py` has them.

#[tensorweld::model]
pub mod serving {
    use tensorweld::models::{bert, llama, resnet};
    use tensorweld::nn::KvCache;
    use tensorweld::prelude::*;

    pub const SMOL_135M: llama::Config = llama::Config {
        vocab: 49152,
        layers: 30,
        width: 576,
        heads: 9,
        kv_heads: 3,
        head_width: 64,
        hidden: 1536,
        eps: 1e-5,
        rope_base: 1e5,
        rope_scaling: None,
        tied: true,
    };
    pub const LLAMA_1B: llama::Config = llama::Config {
        vocab: 128256,
        layers: 16,
        width: 2048,
        heads: 32,
        kv_heads: 8,
        hidden: 8192,
        ..SMOL_135M
    };
    pub const MINILM: bert::Config = bert::Config {
        vocab: 30522,
        context: 128,
        segments: 2,
        layers: 6,
        heads: 12,
        width: 384,
        hidden: 1536,
        eps: 1e-5,
        dropout: 0.0,
    };

    // How many ids a decoder is given at once.
    pub const ONE: usize = 1;
    pub const PROMPT: Dim = Dim::up_to(1024);

    pub fn stored_as<Net: State>(dtype: DType, net: Net) -> Net {
        net.to_dtype(dtype);
        net
    }

    /// A frozen SmolLM2 with adapters of rank 16 on its queries and values.
    pub fn adapted(dtype: DType) -> llama::Llama {
        let mut net = stored_as(dtype, llama::Llama::new(SMOL_135M));
        net.freeze();
        for block in &mut net.model.layers {
            block.self_attn.q_proj.add_lora(16, 32.0);
            block.self_attn.v_proj.add_lora(16, 32.0);
        }
        net
    }

    /// A network whose cache is full of noise, in place of a prompt.
    pub struct Decoder {
        pub net: llama::Llama,
        pub cache: Vec<KvCache>,
    }

    impl Decoder {
        pub fn new(config: llama::Config, dtype: DType, batch: usize, capacity: usize) -> Self {
            let noise = || {
                Buffer::new(
                    Tensor::randn((batch, config.kv_heads, capacity, config.head_width))
                        .to_dtype(dtype),
                )
            };
            let net = stored_as(dtype, llama::Llama::new(config));
            let mut cache = net.cache(batch, capacity);
            for layer in &mut cache {
                layer.keys = noise();
                layer.values = noise();
            }
            Self { net, cache }
        }

        pub fn quantized(self, quantization: Quantization) -> Self {
            self.net.quantize(quantization);
            self
        }

        /// The greedy choice of the token after `ids`, and its logits.
        pub fn next(&self, ids: Tensor, start: Tensor) -> (Tensor, Tensor) {
            let hidden = self.net.hidden_cached(ids, &self.cache, start);
            let logits = self.net.logits(hidden.narrow(1, ids.size(1) - 1, 1));
            (logits.argmax(-1), logits)
        }
    }

    pub fn resnet18(dtype: DType) -> resnet::ResNet {
        stored_as(dtype, resnet::ResNet::new(resnet::Config::standard(18, 1000)))
    }
}
