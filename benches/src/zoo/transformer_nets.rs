//! Networks that are mostly attention and dense layers.

#[tensorweld::model]
pub mod transformers {
    use tensorweld::models::llama;
    use tensorweld::nn::{
        Conv2d, ConvOptions, Embedding, KvCache, LayerNorm, Linear, merge_heads, normal,
        split_heads,
    };
    use tensorweld::prelude::*;

    pub struct Block {
        pub heads: usize,
        pub norm1: LayerNorm,
        pub qkv: Linear,
        pub proj: Linear,
        pub norm2: LayerNorm,
        pub up: Linear,
        pub down: Linear,
    }

    impl Block {
        pub fn new(width: usize, heads: usize) -> Self {
            Self {
                heads,
                norm1: LayerNorm::new(width),
                qkv: Linear::new(width, 3 * width),
                proj: Linear::new(width, width),
                norm2: LayerNorm::new(width),
                up: Linear::new(width, 4 * width),
                down: Linear::new(4 * width, width),
            }
        }

        pub fn forward(&self, x: Tensor, mix: impl Fn(Tensor, Tensor, Tensor) -> Tensor) -> Tensor {
            let parts = self.qkv.forward(self.norm1.forward(x)).chunk(3, -1);
            let heads = |part: usize| split_heads(parts[part], self.heads);
            let x = x + self.proj.forward(merge_heads(mix(heads(0), heads(1), heads(2))));
            x + self.down.forward(self.up.forward(self.norm2.forward(x)).gelu())
        }
    }

    pub struct Vit {
        pub patch: Conv2d,
        pub class: Param,
        pub positions: Param,
        pub blocks: Vec<Block>,
        pub norm: LayerNorm,
        pub out: Linear,
    }

    impl Vit {
        pub fn new(layers: usize) -> Self {
            Self {
                patch: Conv2d::new(3, 384, 16, ConvOptions { stride: 16, ..Default::default() }),
                class: normal((1, 1, 384), 0.02),
                positions: normal((197, 384), 0.02),
                blocks: (0..layers).map(|_| Block::new(384, 6)).collect(),
                norm: LayerNorm::new(384),
                out: Linear::new(384, 1000),
            }
        }

        pub fn loss(&self, images: Tensor, labels: Tensor) -> Tensor {
            let patches = self.patch.forward(images).flatten(2, 3).transpose(1, 2);
            let class = self.class.get().expand((images.size(0), 1, 384));
            let mut x =
                Tensor::cat([class, patches.to_dtype(DType::F32)], 1) + self.positions.get();
            for block in &self.blocks {
                x = block.forward(x, Tensor::attention);
            }
            self.out.forward(self.norm.forward(x.select(1, 0))).cross_entropy(labels)
        }
    }

    pub struct Llama {
        pub net: llama::Llama,
    }

    impl Llama {
        pub fn new(
            layers: usize,
            width: usize,
            kv_heads: usize,
            hidden: usize,
            vocab: usize,
        ) -> Self {
            let config = llama::Config {
                vocab,
                layers,
                width,
                heads: width / 128,
                kv_heads,
                head_width: 128,
                hidden,
                eps: 1e-5,
                rope_base: 1e4,
                rope_scaling: None,
                tied: true,
            };
            Self { net: llama::Llama::new(config) }
        }

        pub fn loss(&self, ids: Tensor, targets: Tensor) -> Tensor {
            self.net.loss(ids, targets)
        }
    }

    /// A Llama with full caches of noise.
    pub struct Server {
        pub net: llama::Llama,
        pub cache: Vec<KvCache>,
    }

    impl Server {
        pub fn new(llama: Llama, dtype: DType, batch: usize, capacity: usize) -> Self {
            llama.to_dtype(dtype);
            let mut cache = llama.net.cache(batch, capacity);
            let shape = (batch, llama.net.config.kv_heads, capacity, 128);
            for layer in &mut cache {
                layer.keys = Buffer::new(Tensor::randn(shape).to_dtype(dtype));
                layer.values = Buffer::new(Tensor::randn(shape).to_dtype(dtype));
            }
            Self { net: llama.net, cache }
        }

        /// Each sequence's likeliest next token, and the logits.
        pub fn next(&self, ids: Tensor, position: Tensor) -> (Tensor, Tensor) {
            let logits = self.net.logits(self.net.hidden_cached(ids, &self.cache, position));
            (logits.argmax(-1), logits)
        }
    }

    /// Four causal blocks. With no window, an id of 0 begins a new document, which sees no other.
    pub struct Masked {
        pub window: Option<usize>,
        pub tokens: Embedding,
        pub blocks: Vec<Block>,
        pub out: Linear,
    }

    impl Masked {
        pub fn new(window: Option<usize>) -> Self {
            let blocks = (0..4).map(|_| Block::new(768, 12)).collect();
            Self { window, tokens: Embedding::new(512, 768), blocks, out: Linear::new(768, 512) }
        }

        pub fn loss(&self, ids: Tensor, targets: Tensor) -> Tensor {
            let document = ids.eq(0).to_dtype(DType::I32).cumsum(1);
            let place = Tensor::arange(ids.size(1));
            let keep =
                document.unsqueeze(2).eq(document.unsqueeze(1)) & place.unsqueeze(1).ge(place);
            let mut x = self.tokens.forward(ids);
            for block in &self.blocks {
                x = block.forward(x, |q, k, v| match self.window {
                    Some(window) => q.sliding_attention(k, v, window),
                    None => q.masked_attention(k, v, keep.unsqueeze(1)),
                });
            }
            self.out.forward(x).flatten(0, 1).cross_entropy(targets.flatten(0, 1))
        }
    }
}
