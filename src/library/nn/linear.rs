//! Linear layers, embeddings and dropout.

#[tensorweld::model]
pub mod linear {
    use tensorweld::prelude::*;

    use crate::library::nn::init::init::fan_in_uniform;

    /// `x × weightᵀ + bias` over the last axis.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Linear {
        /// `[outputs, inputs]`.
        pub weight: Param,
        /// `[outputs]`.
        pub bias: Option<Param>,
        /// The adapter that [`add_lora`](Self::add_lora) attaches.
        pub lora: Option<Lora>,
    }

    /// A low-rank change to a [`Linear`]'s weight: `scale * b × a`.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Lora {
        /// `[rank, inputs]`.
        pub a: Param,
        /// `[outputs, rank]`.
        pub b: Param,
        /// `alpha / rank`.
        pub scale: f64,
    }

    impl Linear {
        /// A layer whose weight and bias start uniform within `±1 / sqrt(inputs)`.
        pub fn new(inputs: usize, outputs: usize) -> Self {
            let weight = fan_in_uniform((outputs, inputs), inputs);
            Self::from_params(weight, Some(fan_in_uniform(outputs, inputs)))
        }

        /// Like [`new`](Self::new), with no bias.
        pub fn without_bias(inputs: usize, outputs: usize) -> Self {
            Self::from_params(fan_in_uniform((outputs, inputs), inputs), None)
        }

        /// A layer over given parameters, which may be shared with others.
        pub fn from_params(weight: Param, bias: Option<Param>) -> Self {
            Self { weight, bias, lora: None }
        }

        /// Attaches a trainable f32 adapter that at first changes nothing. Freeze the model before.
        pub fn add_lora(&mut self, rank: usize, alpha: f64) {
            assert!(rank > 0, "an adapter needs a rank of at least 1");
            let shape = self.weight.shape();
            self.lora = Some(Lora {
                a: fan_in_uniform((rank, shape[1]), shape[1].bound()),
                b: Param::new(Tensor::zeros((shape[0], rank))),
                scale: alpha / rank as f64,
            });
        }

        /// Maps `[.., inputs]` to `[.., outputs]`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let bias = self.bias.map(Param::get);
            let Some(Lora { a, b, scale }) = &self.lora else {
                return x.linear(self.weight.get(), bias);
            };
            // A plain sum of two products runs as one.
            let base = x.linear(self.weight.get(), None);
            let [a, b] = [a, b].map(|factor| factor.get().to_dtype(base.dtype()));
            let y = base + (x.linear(a, None) * *scale).linear(b, None);
            bias.map_or(y, |bias| (y + bias).to_dtype(y.dtype()))
        }
    }

    /// A table with a vector for each id.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Embedding {
        /// `[ids, width]`.
        pub weight: Param,
    }

    impl Embedding {
        /// A table that starts standard normal.
        pub fn new(ids: usize, width: usize) -> Self {
            Self::from_param(Param::new(Tensor::randn((ids, width))))
        }

        /// A table over a given parameter, which may be shared with other layers.
        pub fn from_param(weight: Param) -> Self {
            Self { weight }
        }

        /// Maps integers `[..]` to `[.., width]`. An id outside the table makes the call fail.
        pub fn forward(&self, ids: Tensor) -> Tensor {
            self.weight.get().embedding(ids)
        }
    }

    /// [`Tensor::dropout`] as a layer.
    #[derive(Clone, Copy, Debug)]
    #[non_exhaustive]
    pub struct Dropout {
        /// The probability that an element is zeroed.
        pub p: f64,
    }

    impl Dropout {
        /// A layer that zeroes each element with probability `p`.
        pub fn new(p: f64) -> Self {
            Self { p }
        }

        /// Drops elements in a `#[train]` entry point, and changes nothing elsewhere.
        pub fn forward(&self, x: Tensor) -> Tensor {
            x.dropout(self.p)
        }
    }
}
