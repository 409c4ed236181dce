//! Recurrent layers.

#[tensorweld::model]
pub mod recurrent {
    use tensorweld::prelude::*;

    use crate::library::nn::init::init::fan_in_uniform;

    /// The weights of a recurrent layer, with its gates side by side in PyTorch's order.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Gates {
        /// For the input, `[gates * width, inputs]`.
        pub weight_ih: Param,
        /// For the hidden state, `[gates * width, width]`.
        pub weight_hh: Param,
        /// `[gates * width]`.
        pub bias_ih: Param,
        /// `[gates * width]`.
        pub bias_hh: Param,
    }

    impl Gates {
        fn new(gates: usize, inputs: usize, width: usize) -> Self {
            Self {
                weight_ih: fan_in_uniform((gates * width, inputs), width),
                weight_hh: fan_in_uniform((gates * width, width), width),
                bias_ih: fan_in_uniform(gates * width, width),
                bias_hh: fan_in_uniform(gates * width, width),
            }
        }

        /// The inputs' share of the gates, for all positions at once, with the positions first.
        fn of_inputs(&self, x: Tensor) -> Tensor {
            x.movedim(-2, 0).linear(self.weight_ih.get(), Some(self.bias_ih.get()))
        }

        fn of_hidden(&self, hidden: Tensor) -> Tensor {
            hidden.linear(self.weight_hh.get(), Some(self.bias_hh.get()))
        }

        /// A hidden state of zeros for each sequence of `x`.
        fn blank(&self, x: Tensor) -> Tensor {
            let mut shape = x.shape();
            assert!(shape.len() >= 2, "a sequence is [.., length, inputs], not {shape:?}");
            shape.truncate(shape.len() - 2);
            shape.push(self.weight_hh.shape()[1]);
            Tensor::zeros(shape)
        }
    }

    /// A layer of long short-term memory, over a length that may be a run-time size.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Lstm {
        /// The input, forget, cell and output gates.
        pub gates: Gates,
    }

    impl Lstm {
        /// A layer whose hidden state and cell have `width` elements.
        pub fn new(inputs: usize, width: usize) -> Self {
            Self { gates: Gates::new(4, inputs, width) }
        }

        /// Maps `[.., length, inputs]` to the hidden states `[.., length, width]`, from zeros.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let blank = self.gates.blank(x);
            self.resume(x, (blank, blank)).0
        }

        /// [`forward`](Self::forward) from a hidden state and a cell, with the last such pair too.
        pub fn resume(&self, x: Tensor, state: (Tensor, Tensor)) -> (Tensor, (Tensor, Tensor)) {
            let (last, all) = scan(state, self.gates.of_inputs(x), |(hidden, cell), given| {
                let gates = (given + self.gates.of_hidden(hidden)).chunk(4, -1);
                let cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
                let hidden = gates[3].sigmoid() * cell.tanh();
                ((hidden, cell), hidden)
            });
            (all.movedim(0, -2), last)
        }
    }

    /// A layer of gated recurrent units, over a length that may be a run-time size.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Gru {
        /// The reset, update and new gates.
        pub gates: Gates,
    }

    impl Gru {
        /// A layer whose hidden state has `width` elements.
        pub fn new(inputs: usize, width: usize) -> Self {
            Self { gates: Gates::new(3, inputs, width) }
        }

        /// Maps `[.., length, inputs]` to the hidden states `[.., length, width]`, from zeros.
        pub fn forward(&self, x: Tensor) -> Tensor {
            self.resume(x, self.gates.blank(x)).0
        }

        /// [`forward`](Self::forward) from a hidden state, with the last one too.
        pub fn resume(&self, x: Tensor, hidden: Tensor) -> (Tensor, Tensor) {
            let (last, all) = scan(hidden, self.gates.of_inputs(x), |hidden, given| {
                let (given, own) = (given.chunk(3, -1), self.gates.of_hidden(hidden).chunk(3, -1));
                let new = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh();
                let hidden = new + (given[1] + own[1]).sigmoid() * (hidden - new);
                (hidden, hidden)
            });
            (all.movedim(0, -2), last)
        }
    }
}
