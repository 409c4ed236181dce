/// What the entry points of a served model are made of.
#[tensorweld::model]
pub mod step {
    use tensorweld::models::decoder::{Config, Decoder, LayerCache, PAGE};
    use tensorweld::prelude::*;

    /// The most alternatives to a token that a request may ask for.
    pub const MOST_ALTERNATIVES: usize = 20;
    /// The most tokens that a request may bias.
    pub const MOST_BIASES: usize = 1024;

    /// What a model is compiled for, on one kind of device.
    #[derive(Clone, Copy, Debug)]
    pub struct Limits {
        /// The type of the arithmetic and of the cache.
        pub dtype: DType,
        /// How many sequences are decoded together. Further ones wait.
        pub sequences: usize,
        /// The most tokens in a prompt and its answer together.
        pub context: usize,
        /// The most tokens of a prompt that are read between two steps of decoding.
        pub chunk: usize,
        /// How many positions the cache holds, for all sequences.
        pub positions: usize,
    }

    impl Limits {
        /// How many pages the cache has.
        pub fn pages(self) -> usize {
            self.positions.div_ceil(PAGE)
        }

        /// How many pages the longest sequence has.
        pub fn table(self) -> usize {
            self.context.div_ceil(PAGE)
        }

        /// A bound on how many logits one step biases or penalises.
        #[doc(hidden)]
        pub const fn nudges(self) -> usize {
            (self.sequences * (self.context + MOST_BIASES)).next_power_of_two()
        }

        fn check(self, config: &Config) {
            let Self { sequences, context, chunk, positions, .. } = self;
            let longest = config.context;
            assert!(
                sequences > 0 && chunk > 0 && context > 1,
                "{self:?} leaves no room for a token"
            );
            assert!(
                context <= longest,
                "`context` is {context}, but the model is for at most {longest} tokens"
            );
            assert!(
                chunk <= context,
                "`chunk` is {chunk}, which is more than the `context` of {context}"
            );
            assert!(
                context <= positions,
                "`positions` is {positions}, which is less than the `context` of {context}"
            );
        }
    }

    /// All that a model keeps of its sequences.
    #[doc(hidden)]
    pub struct Cache {
        pub layers: Vec<LayerCache>,
        /// Each slot's newest token, which the next step reads without the host. `[slots, 1, 1, 1]`.
        tokens: Buffer,
    }

    impl Cache {
        pub fn new(net: &Decoder, limits: Limits) -> Self {
            limits.check(&net.config);
            let tokens = Tensor::zeros((limits.sequences, 1, 1, 1)).to_dtype(DType::I64);
            Self {
                layers: net.cache(limits.pages(), limits.sequences),
                tokens: Buffer::new(tokens),
            }
        }

        /// `[batch, 1]`.
        pub fn newest(&self, slots: Tensor) -> Tensor {
            self.tokens.get().index_select(0, slots).reshape((slots.size(0), 1))
        }

        /// Draws each slot's next token, and keeps it.
        pub fn draw(
            &self,
            logits: Tensor,
            slots: Tensor,
            keys: Tensor,
            temperatures: Tensor,
        ) -> Tensor {
            let tokens =
                (logits + noise(keys, logits.size(1)) * temperatures.unsqueeze(1)).argmax(1);
            let parts = tokens.reshape((slots.size(0), 1, 1, 1));
            self.tokens.set(self.tokens.get().write_paged(
                slots.unsqueeze(1),
                slots.zeros_like(),
                parts,
            ));
            tokens
        }
    }

    /// Gumbel noise, `[batch, vocab]`, that is a hash of a row's two i32 `keys` and the token's id.
    fn noise(keys: Tensor, vocab: Dim) -> Tensor {
        const LOW_BITS: i64 = 0x7fff_ffff;
        let folded = |x: Tensor, divisor: i64| x ^ (x & LOW_BITS).trunc_divide(divisor);
        let (ids, keys) = (Tensor::arange(vocab).to_dtype(DType::I32), keys.chunk(2, 1));
        let bits = folded((ids + keys[0]) * 0x2c1b_3c6d, 0x1_0000);
        let bits = folded((bits ^ keys[1]) * 0x7feb_352d, 0x8000) * 0x297a_2d39;
        // The fine steps near zero become the rare, large noise that lets unlikely tokens win.
        let uniform = ((bits & LOW_BITS).to_dtype(DType::F32) + 0.5) * 0.5_f64.powi(31);
        -(-(-uniform.clamp_max(1.0 - 0.5_f64.powi(24))).log1p()).log()
    }

    /// The log-probability of each token and then of the likeliest, and the ids of those.
    #[doc(hidden)]
    pub fn scores(logits: Tensor, tokens: Tensor) -> (Tensor, Tensor) {
        let (best, ids) = logits.topk(MOST_ALTERNATIVES.min(logits.size(1).bound()), 1);
        let chosen = Tensor::cat([logits.gather(1, tokens.unsqueeze(1)), best], 1);
        (chosen - logits.logsumexp_keepdim(1), ids)
    }
}
