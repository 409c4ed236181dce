//! Mixtures of experts.

#[tensorweld::model]
pub mod experts {
    use tensorweld::prelude::*;

    use crate::library::nn::init::init::fan_in_uniform;
    use crate::library::nn::linear::linear::Linear;

    /// Groups tokens by the experts that they chose, for products with each expert's own matrix.
    ///
    /// The groups are made on the device, with room for any routing. Each is padded with rows of zeros
    /// to whole blocks, so what comes between two products must keep those rows finite.
    #[derive(Clone, Copy, Debug)]
    pub struct Routing {
        experts: usize,
        /// `[blocks]`.
        owners: Tensor,
        /// `[blocks, rows]`.
        choices: Tensor,
        /// `[tokens, choices]`.
        rows: Tensor,
    }

    impl Routing {
        /// For integers `[tokens, choices]`. One that is not below `experts` makes the call fail.
        pub fn new(chosen: Tensor, experts: usize) -> Self {
            let routes = chosen.routes(experts);
            Self { experts, owners: routes[0], choices: routes[1], rows: routes[2] }
        }

        /// Maps `[tokens, width]` to `[blocks, rows, width]`: a copy of each token for each of its choices.
        pub fn dispatch(&self, x: Tensor) -> Tensor {
            let (shape, tokens) = (x.shape(), self.rows.size(0));
            assert!(
                shape.len() == 2 && shape[0] == tokens,
                "`dispatch` takes [{tokens:?}, width], not {shape:?}"
            );
            let copies = x.unsqueeze(1).expand((self.rows.size(0), self.rows.size(1), x.size(1)));
            let moved = copies
                .flatten(0, 1)
                .moved_rows(self.choices.flatten(0, 1), self.rows.flatten(0, 1));
            moved.reshape((self.choices.size(0), self.choices.size(1), x.size(1)))
        }

        /// Multiplies each of `[blocks, rows, inputs]` by its expert's matrix of `[experts, inputs, outputs]`.
        /// The matrices of experts that no token chose are not read.
        pub fn matmul(&self, x: Tensor, matrices: Tensor) -> Tensor {
            let count = matrices.size(0).bound();
            assert!(
                count == self.experts,
                "there are {} experts, but {count} matrices",
                self.experts
            );
            x.routed_matmul(matrices, self.owners)
        }

        /// Maps `[blocks, rows, width]` back to `[tokens, width]`: the sum of each token's rows, times its
        /// `gates`, which are `[tokens, choices]`.
        pub fn combine(&self, x: Tensor, gates: Tensor) -> Tensor {
            let (shape, blocks) = (x.shape(), self.choices.shape());
            assert!(
                shape.len() == 3 && shape[0] == blocks[0] && shape[1] == blocks[1],
                "`combine` takes a row for each of {blocks:?} that `dispatch` made, not {shape:?}"
            );
            let (given, chosen) = (gates.shape(), self.rows.shape());
            assert!(given == chosen, "the gates are {given:?}, but the choices are {chosen:?}");
            let moved =
                x.flatten(0, 1).moved_rows(self.rows.flatten(0, 1), self.choices.flatten(0, 1));
            (moved.reshape((self.rows.size(0), self.rows.size(1), x.size(2))) * gates.unsqueeze(-1))
                .sum(1)
        }
    }

    /// Gated feed-forward layers with stacked weights, under transformers' names.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Experts {
        /// `[experts, 2 * hidden, width]`: the gate's rows, and then those of what it gates.
        pub gate_up_proj: Param,
        /// `[experts, width, hidden]`.
        pub down_proj: Param,
    }

    impl Experts {
        fn new(count: usize, width: usize, hidden: usize) -> Self {
            Self {
                gate_up_proj: fan_in_uniform((count, 2 * hidden, width), width),
                down_proj: fan_in_uniform((count, width, hidden), hidden),
            }
        }

        fn forward(&self, x: Tensor, matmul: impl Fn(Tensor, Tensor) -> Tensor) -> Tensor {
            let halves = matmul(x, self.gate_up_proj.get().t()).chunk(2, -1);
            matmul(halves[0].silu() * halves[1], self.down_proj.get().t())
        }
    }

    /// Sends each token through the few experts that a router scores highest, as Mixtral does. No token is dropped.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct MixtureOfExperts {
        /// The router.
        pub gate: Linear,
        /// The experts that it chooses among.
        pub experts: Experts,
        /// One that every token goes through, if [`with_shared`](Self::with_shared) added it.
        pub shared_experts: Option<Experts>,
        /// How many experts each token uses.
        pub top_k: usize,
        /// Whether a token's gates are scaled to add up to one. At first they are.
        pub normalizes: bool,
    }

    impl MixtureOfExperts {
        /// `experts` SwiGLU layers from `width` through `hidden`, which start as [`Linear`]s do.
        pub fn new(width: usize, hidden: usize, experts: usize, top_k: usize) -> Self {
            assert!(
                0 < top_k && top_k <= experts,
                "a token cannot use {top_k} of {experts} experts"
            );
            Self {
                gate: Linear::without_bias(width, experts),
                experts: Experts::new(experts, width, hidden),
                shared_experts: None,
                top_k,
                normalizes: true,
            }
        }

        /// Adds an expert for all tokens. Several are the same as one with the sum of their `hidden` widths.
        pub fn with_shared(self, hidden: usize) -> Self {
            let width = self.gate.weight.shape()[1].bound();
            Self { shared_experts: Some(Experts::new(1, width, hidden)), ..self }
        }

        /// Maps `[.., width]` to the same shape.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let tokens = x.reshape((-1, x.size(-1)));
            let (probabilities, chosen) = self.choose(tokens);
            let mut gates = probabilities.gather(1, chosen);
            if self.normalizes {
                gates = gates / gates.sum_keepdim(1);
            }
            let routing = Routing::new(chosen, probabilities.size(1).bound());
            let rows =
                self.experts.forward(routing.dispatch(tokens), |x, own| routing.matmul(x, own));
            let mut mixed = routing.combine(rows, gates);
            if let Some(shared) = &self.shared_experts {
                mixed += shared.forward(tokens, |x, own| x.matmul(own.squeeze(0)));
            }
            mixed.to_dtype(rows.dtype()).reshape(x.shape())
        }

        /// The Switch Transformer's loss for the same input, as transformers has it: `top_k` if the experts
        /// are used evenly, and more if not. It shares its routing with [`forward`](Self::forward).
        pub fn balancing_loss(&self, x: Tensor) -> Tensor {
            let (probabilities, chosen) = self.choose(x.reshape((-1, x.size(-1))));
            let experts = probabilities.size(1);
            let shares = chosen.one_hot(experts).to_dtype(DType::F32).sum(1).mean(0);
            (shares * probabilities.mean(0)).sum_all() * experts
        }

        fn choose(&self, tokens: Tensor) -> (Tensor, Tensor) {
            let scores = self.gate.forward(tokens).to_dtype(DType::F32);
            (scores.softmax(-1), scores.topk(self.top_k, -1).1)
        }
    }
}
