//! Attention, its rotary positions and its cache.

#[tensorweld::model]
pub mod attention {
    use tensorweld::prelude::*;

    use crate::library::nn::init::init::uniform;
    use crate::library::nn::linear::linear::Linear;

    /// Attention with its four projections, over `[batch, length, width]`.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct MultiheadAttention {
        /// Makes the queries.
        pub q_proj: Linear,
        /// Makes the keys.
        pub k_proj: Linear,
        /// Makes the values.
        pub v_proj: Linear,
        /// Mixes the heads' results.
        pub out_proj: Linear,
        /// How many heads there are.
        pub heads: usize,
    }

    impl MultiheadAttention {
        /// A layer whose `width` is divided among `heads`. Each projection starts as a [`Linear`]
        /// does, which is not how PyTorch's layer starts: that is [`xavier`](Self::xavier).
        pub fn new(width: usize, heads: usize) -> Self {
            Self::assemble(width, heads, |_| Linear::new(width, width))
        }

        /// Like [`new`](Self::new), but it starts as `torch.nn.MultiheadAttention` does: the first
        /// three projections as one Xavier-uniform matrix, and every bias at zero.
        pub fn xavier(width: usize, heads: usize) -> Self {
            Self::assemble(width, heads, |is_output| {
                let gain = if is_output { 1.0 } else { 1.5 };
                let weight = uniform((width, width), (gain / width as f64).sqrt());
                Linear::from_params(weight, Some(Param::new(Tensor::zeros(width))))
            })
        }

        fn assemble(width: usize, heads: usize, projection: impl Fn(bool) -> Linear) -> Self {
            assert!(
                heads > 0 && width.is_multiple_of(heads),
                "a width of {width} does not divide into {heads} heads"
            );
            let [q_proj, k_proj, v_proj, out_proj] = [false, false, false, true].map(projection);
            Self { q_proj, k_proj, v_proj, out_proj, heads }
        }

        /// Self-attention in which each position sees all.
        pub fn forward(&self, x: Tensor) -> Tensor {
            self.attend(x, x, Tensor::attention)
        }

        /// Self-attention in which each position sees itself and those before.
        pub fn causal(&self, x: Tensor) -> Tensor {
            self.attend(x, x, Tensor::causal_attention)
        }

        /// Attention from `x` to `memory`. `mix` is given the queries, keys and values, as in
        /// `|q, k, v| q.masked_attention(k, v, keep)`.
        pub fn attend(
            &self,
            x: Tensor,
            memory: Tensor,
            mix: impl FnOnce(Tensor, Tensor, Tensor) -> Tensor,
        ) -> Tensor {
            let heads = |layer: &Linear, x| split_heads(layer.forward(x), self.heads);
            let q = heads(&self.q_proj, x);
            let mixed = mix(q, heads(&self.k_proj, memory), heads(&self.v_proj, memory));
            self.out_proj.forward(merge_heads(mixed))
        }
    }

    /// Maps `[batch, length, heads * width]` to `[batch, heads, length, width]`.
    pub fn split_heads(x: Tensor, heads: usize) -> Tensor {
        x.unflatten(-1, (heads, -1)).transpose(1, 2)
    }

    /// Undoes [`split_heads`].
    pub fn merge_heads(x: Tensor) -> Tensor {
        x.transpose(1, 2).flatten(2, 3)
    }

    /// Rotary position embedding for some positions. Make one for each call, for all layers.
    #[derive(Clone, Copy, Debug)]
    #[non_exhaustive]
    pub struct Rope {
        /// The angles' cosines, `[length, width / 2]`.
        pub cos: Tensor,
        /// Their sines.
        pub sin: Tensor,
    }

    impl Rope {
        /// The usual `[width / 2]` frequencies, which fall from 1 towards `1 / base`.
        pub fn frequencies(width: usize, base: f64) -> Tensor {
            assert!(width.is_multiple_of(2), "rotary positions need an even width, not {width}");
            Tensor::full((), base).pow(Tensor::arange(width / 2) * 2.0 / width as f64).reciprocal()
        }

        /// The rotations by `positions`, `[length]`, times each of `frequencies`. For each sequence to
        /// have its own, they are `[batch, 1, length]`.
        pub fn new(positions: Tensor, frequencies: Tensor) -> Self {
            let angles = positions.unsqueeze(-1) * frequencies;
            Self { cos: angles.cos(), sin: angles.sin() }
        }

        /// Rotates `[.., length, width]`, pairing its two halves, as Llama does.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let halves = x.chunk(2, -1);
            Tensor::cat(self.rotate(halves[0], halves[1]), -1).to_dtype(x.dtype())
        }

        /// Rotates `[.., length, width]`, pairing neighbours, as GPT-J does.
        pub fn interleaved(&self, x: Tensor) -> Tensor {
            let pairs = x.unflatten(-1, (-1, 2));
            let rotated = self.rotate(pairs.select(-1, 0), pairs.select(-1, 1));
            Tensor::stack(rotated, -1).flatten(-2, -1).to_dtype(x.dtype())
        }

        fn rotate(&self, a: Tensor, b: Tensor) -> [Tensor; 2] {
            [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        }
    }

    /// The keys and values that one attention layer has seen.
    #[derive(Clone, Copy, Debug)]
    #[non_exhaustive]
    pub struct KvCache {
        /// `[batch, heads, capacity, width]`.
        pub keys: Buffer,
        /// Shaped like the keys.
        pub values: Buffer,
    }

    impl KvCache {
        /// An empty f32 cache of `[batch, heads, capacity, width]`.
        pub fn new(shape: impl Into<Shape>) -> Self {
            let zeros = Tensor::zeros(shape);
            Self { keys: Buffer::new(zeros), values: Buffer::new(zeros) }
        }

        /// Stores the keys and values of the positions from `start`, an integer scalar, and attends
        /// causally to everything so far. Going past the capacity makes the call fail.
        pub fn attend(
            &self,
            start: Tensor,
            queries: Tensor,
            keys: Tensor,
            values: Tensor,
        ) -> Tensor {
            self.keys.set(self.keys.get().write_at(2, start, keys));
            self.values.set(self.values.get().write_at(2, start, values));
            queries.cached_attention(self.keys.get(), self.values.get(), start)
        }

        /// [`attend`](Self::attend) for any batch of sequences that each have their own `start`,
        /// `[batch]`. The cache's first axis counts pages, and a row of `pages`, `[batch, count]`,
        /// lists a sequence's in order. With a page for each sequence, that is its slot.
        pub fn attend_paged(
            &self,
            pages: Tensor,
            start: Tensor,
            queries: Tensor,
            keys: Tensor,
            values: Tensor,
        ) -> Tensor {
            self.keys.set(self.keys.get().write_paged(pages, start, keys));
            self.values.set(self.values.get().write_paged(pages, start, values));
            let scale = 1.0 / (queries.size(-1).bound() as f64).sqrt();
            let (keys, values) = (self.keys.get(), self.values.get());
            queries.paged_attention(keys, values, pages, start, None, |products| products * scale)
        }
    }
}
