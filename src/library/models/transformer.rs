/// The blocks that ViT, T5 and Whisper are made of, and a decoder's cache.
#[tensorweld::model]
pub mod transformer {
    use tensorweld::nn::{
        Activation, Dropout, KvCache, Layer, Linear, MultiheadAttention, merge_heads, split_heads,
    };
    use tensorweld::prelude::*;

    /// An encoder or a decoder, whose norms are `N`s.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Stack<N> {
        /// Applied to the input, and to each branch before it is added.
        pub dropout: Dropout,
        /// The layers, first to last.
        pub blocks: Vec<Block<N>>,
        /// The norm after them.
        pub norm: N,
    }

    /// Self-attention, a decoder's cross-attention and a feed-forward network, each after a norm.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Block<N> {
        /// The norm before self-attention.
        pub norm1: N,
        /// The self-attention.
        pub attention: MultiheadAttention,
        /// Only a decoder has it.
        pub cross: Option<Cross<N>>,
        /// The norm before the feed-forward network.
        pub norm2: N,
        /// The feed-forward network.
        pub mlp: FeedForward,
    }

    /// Attention to the encoder's result.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Cross<N> {
        /// The norm before it.
        pub norm: N,
        /// Its projections.
        pub attention: MultiheadAttention,
    }

    /// A feed-forward network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct FeedForward {
        /// Widens.
        pub widen: Widen,
        /// The function in the middle.
        pub activation: Activation,
        /// Applied after it.
        pub dropout: Dropout,
        /// Narrows again.
        pub down: Linear,
    }

    /// The first half of a [`FeedForward`].
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub enum Widen {
        /// `activation(up(x))`.
        Plain {
            /// Makes what is activated.
            up: Linear,
        },
        /// `activation(gate(x)) * value(x)`.
        Gated {
            /// Makes the gates.
            gate: Linear,
            /// Makes what they let through.
            value: Linear,
        },
    }

    /// What a decoder keeps from one call to the next.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Cache {
        /// Each block's keys and values of the tokens so far.
        pub past: Vec<KvCache>,
        /// Each block's keys and values of the encoder's result.
        pub memory: Vec<KvCache>,
        /// Which of the latter are not padding, `[batch, positions]`, if any can be.
        pub keep: Option<Buffer>,
    }

    impl FeedForward {
        /// With biases, and without gates or dropout.
        pub(crate) fn plain(width: usize, hidden: usize, activation: Activation) -> Self {
            Self {
                widen: Widen::Plain { up: Linear::new(width, hidden) },
                activation,
                dropout: Dropout::new(0.0),
                down: Linear::new(hidden, width),
            }
        }

        fn forward(&self, x: Tensor) -> Tensor {
            let wide = match &self.widen {
                Widen::Plain { up } => self.activation.forward(up.forward(x)),
                Widen::Gated { gate, value } => {
                    self.activation.forward(gate.forward(x)) * value.forward(x)
                }
            };
            self.down.forward(self.dropout.forward(wide))
        }
    }

    impl<N: Layer> Stack<N> {
        /// Runs an encoder. `mix` is given the queries, keys and values.
        pub(crate) fn encode(
            &self,
            x: Tensor,
            mix: impl Fn(Tensor, Tensor, Tensor) -> Tensor,
        ) -> Tensor {
            self.run(x, &[], |_, q, k, v| mix(q, k, v), Tensor::attention)
        }

        /// Runs a decoder over `memory`, each block's keys and values of the encoder's result.
        /// `mix` is self-attention in the block with that number, and `recall` is cross-attention.
        pub(crate) fn run(
            &self,
            x: Tensor,
            memory: &[(Tensor, Tensor)],
            mix: impl Fn(usize, Tensor, Tensor, Tensor) -> Tensor,
            recall: impl Fn(Tensor, Tensor, Tensor) -> Tensor,
        ) -> Tensor {
            let mut x = self.dropout.forward(x);
            for (layer, block) in self.blocks.iter().enumerate() {
                let h = block.norm1.forward(x);
                let mixed = block.attention.attend(h, h, |q, k, v| mix(layer, q, k, v));
                x += self.dropout.forward(mixed);
                if let Some(Cross { norm, attention }) = &block.cross {
                    let q = split_heads(attention.q_proj.forward(norm.forward(x)), attention.heads);
                    let recalled = merge_heads(recall(q, memory[layer].0, memory[layer].1));
                    x += self.dropout.forward(attention.out_proj.forward(recalled));
                }
                x += self.dropout.forward(block.mlp.forward(block.norm2.forward(x)));
            }
            self.norm.forward(x)
        }

        /// Each block's keys and values of the encoder's result.
        pub(crate) fn memory(&self, encoded: Tensor) -> Vec<(Tensor, Tensor)> {
            let project = |block: &Block<N>| {
                let attention =
                    &block.cross.as_ref().expect("a decoder's block has `cross`").attention;
                let heads = |layer: &Linear| split_heads(layer.forward(encoded), attention.heads);
                (heads(&attention.k_proj), heads(&attention.v_proj))
            };
            self.blocks.iter().map(project).collect()
        }

        /// An empty cache for `capacity` tokens and `sources` positions of the encoder's result.
        pub(crate) fn cache(&self, batch: usize, sources: usize, capacity: usize) -> Cache {
            let caches = |positions: usize| -> Vec<KvCache> {
                let cache = |block: &Block<N>| {
                    let (heads, weight) = (block.attention.heads, block.attention.k_proj.weight);
                    let cache = KvCache::new((batch, heads, positions, weight.shape()[0] / heads));
                    cache.to_dtype(weight.dtype());
                    cache
                };
                self.blocks.iter().map(cache).collect()
            };
            Cache { past: caches(capacity), memory: caches(sources), keep: None }
        }
    }

    impl Cache {
        /// Replaces each block's keys and values of the encoder's result, which may be shorter.
        pub(crate) fn remember(&self, memory: Vec<(Tensor, Tensor)>) {
            for (cache, (keys, values)) in self.memory.iter().zip(memory) {
                let (length, room) = (keys.size(2), cache.keys.shape()[2]);
                assert!(
                    length.bound() <= room.bound(),
                    "the encoder's result has up to {} positions, but the cache has room for {room}",
                    length.bound()
                );
                for (buffer, new) in [(cache.keys, keys), (cache.values, values)] {
                    buffer.set(new.pad(2, 0, room - length, 0.0).to_dtype(buffer.dtype()));
                }
            }
        }

        /// What [`remember`](Self::remember) was last given.
        pub(crate) fn remembered(&self) -> Vec<(Tensor, Tensor)> {
            self.memory.iter().map(|cache| (cache.keys.get(), cache.values.get())).collect()
        }
    }
}
