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

        /// The inputs' share of the gates, for all positions at once.
        fn of_inputs(&self, x: Tensor) -> Tensor {
            x.linear(self.weight_ih.get(), Some(self.bias_ih.get()))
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

        /// The next hidden state and cell.
        fn lstm_step(&self, state: &[Tensor], given: Tensor) -> Vec<Tensor> {
            let gates = (given + self.of_hidden(state[0])).chunk(4, -1);
            let cell = gates[1].sigmoid() * state[1] + gates[0].sigmoid() * gates[2].tanh();
            vec![gates[3].sigmoid() * cell.tanh(), cell]
        }

        /// The next hidden state.
        fn gru_step(&self, state: &[Tensor], given: Tensor) -> Vec<Tensor> {
            let (given, own) = (given.chunk(3, -1), self.of_hidden(state[0]).chunk(3, -1));
            let new = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh();
            vec![new + (given[1] + own[1]).sigmoid() * (state[0] - new)]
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
            let given = self.gates.of_inputs(x.movedim(-2, 0));
            let (last, all) = scan(state, given, |(hidden, cell), given| {
                let next = self.gates.lstm_step(&[hidden, cell], given);
                ((next[0], next[1]), next[0])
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
            let given = self.gates.of_inputs(x.movedim(-2, 0));
            let (last, all) = scan(hidden, given, |hidden, given| {
                let hidden = self.gates.gru_step(&[hidden], given)[0];
                (hidden, hidden)
            });
            (all.movedim(0, -2), last)
        }
    }

    /// Several [`Lstm`] layers, in one direction or both, as `torch.nn.LSTM` has them.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct StackedLstm {
        /// For each layer, the forward direction and then perhaps the reverse one.
        pub layers: Vec<Vec<Lstm>>,
        /// The probability that training drops an element between two layers.
        pub dropout: f64,
    }

    impl StackedLstm {
        /// Layers whose results have `width` elements for each direction.
        pub fn new(inputs: usize, width: usize, layers: usize, bidirectional: bool) -> Self {
            let layers = stack(inputs, width, layers, bidirectional, Lstm::new);
            Self { layers, dropout: 0.0 }
        }

        /// The same with dropout between its layers.
        pub fn dropout(self, dropout: f64) -> Self {
            Self { dropout, ..self }
        }

        /// Maps `[.., length, inputs]` to the last layer's hidden states, from zeros.
        pub fn forward(&self, x: Tensor) -> Tensor {
            self.resume(x, None, None).0
        }

        /// [`forward`](Self::forward) from hidden states and cells, with the last such pair too. Each
        /// is `[layers * directions, .., width]`.
        ///
        /// `lengths` has an integer for each sequence. What lies beyond that is ignored and gives
        /// zeros, as with PyTorch's packed sequences.
        pub fn resume(
            &self,
            x: Tensor,
            state: Option<(Tensor, Tensor)>,
            lengths: Option<Tensor>,
        ) -> (Tensor, (Tensor, Tensor)) {
            let gates =
                self.layers.iter().map(|layer| layer.iter().map(|own| &own.gates).collect());
            let run = Run { layers: gates.collect(), parts: 2, dropout: self.dropout };
            let (all, last) = run.over(
                x,
                state.map(|(hidden, cell)| vec![hidden, cell]),
                lengths,
                Gates::lstm_step,
            );
            (all, (last[0], last[1]))
        }
    }

    /// Several [`Gru`] layers, in one direction or both, as `torch.nn.GRU` has them.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct StackedGru {
        /// For each layer, the forward direction and then perhaps the reverse one.
        pub layers: Vec<Vec<Gru>>,
        /// The probability that training drops an element between two layers.
        pub dropout: f64,
    }

    impl StackedGru {
        /// Layers whose results have `width` elements for each direction.
        pub fn new(inputs: usize, width: usize, layers: usize, bidirectional: bool) -> Self {
            let layers = stack(inputs, width, layers, bidirectional, Gru::new);
            Self { layers, dropout: 0.0 }
        }

        /// The same with dropout between its layers.
        pub fn dropout(self, dropout: f64) -> Self {
            Self { dropout, ..self }
        }

        /// Maps `[.., length, inputs]` to the last layer's hidden states, from zeros.
        pub fn forward(&self, x: Tensor) -> Tensor {
            self.resume(x, None, None).0
        }

        /// [`StackedLstm::resume`] for a state that has no cells.
        pub fn resume(
            &self,
            x: Tensor,
            state: Option<Tensor>,
            lengths: Option<Tensor>,
        ) -> (Tensor, Tensor) {
            let gates =
                self.layers.iter().map(|layer| layer.iter().map(|own| &own.gates).collect());
            let run = Run { layers: gates.collect(), parts: 1, dropout: self.dropout };
            let (all, last) =
                run.over(x, state.map(|hidden| vec![hidden]), lengths, Gates::gru_step);
            (all, last[0])
        }
    }

    fn stack<L>(
        inputs: usize,
        width: usize,
        layers: usize,
        bidirectional: bool,
        new: impl Fn(usize, usize) -> L,
    ) -> Vec<Vec<L>> {
        assert!(layers > 0, "a stack of recurrent layers needs at least one");
        let directions = if bidirectional { 2 } else { 1 };
        let layer = |number: usize| {
            let inputs = if number == 0 { inputs } else { directions * width };
            (0..directions).map(|_| new(inputs, width)).collect()
        };
        (0..layers).map(layer).collect()
    }

    /// What stacks of either kind do.
    struct Run<'a> {
        layers: Vec<Vec<&'a Gates>>,
        /// How many tensors a state has.
        parts: usize,
        dropout: f64,
    }

    impl Run<'_> {
        fn over(
            &self,
            x: Tensor,
            first: Option<Vec<Tensor>>,
            lengths: Option<Tensor>,
            step: impl Fn(&Gates, &[Tensor], Tensor) -> Vec<Tensor>,
        ) -> (Tensor, Vec<Tensor>) {
            let blank = self.layers[0][0].blank(x);
            let count: usize = self.layers.iter().map(|layer| layer.len()).sum();
            let shape = [vec![Dim::from(count)], blank.shape()].concat();
            for given in first.iter().flatten().map(|part| part.shape()) {
                assert!(given == shape, "these layers' state is {shape:?}, not {given:?}");
            }
            let is_real = lengths.map(|lengths| is_within(lengths, x));
            let masked = |x: Tensor| is_real.map_or(x, |is_real| is_real.where_cond(x, 0.0));
            let (mut x, mut last) = (masked(x.movedim(-2, 0)), Vec::<Vec<Tensor>>::new());
            for layer in &self.layers {
                let state = |direction: usize| match &first {
                    Some(parts) => {
                        parts.iter().map(|part| part.select(0, last.len() + direction)).collect()
                    }
                    None => vec![blank; self.parts],
                };
                let states = (0..layer.len()).map(state).collect();
                let inputs = if last.is_empty() { x } else { x.dropout(self.dropout) };
                let (states, all) = directions(layer, inputs, states, is_real, &step);
                last.extend(states);
                x = masked(all);
            }
            let stacked = |part: usize| Tensor::stack(last.iter().map(|state| state[part]), 0);
            (x.movedim(0, -2), (0..self.parts).map(stacked).collect())
        }
    }

    /// Whether each position is part of its sequence, as `[length, .., 1]`.
    fn is_within(lengths: Tensor, x: Tensor) -> Tensor {
        let (given, mut shape) = (lengths.shape(), x.shape());
        shape.truncate(shape.len() - 2);
        assert!(given == shape, "the lengths of these sequences are {shape:?}, not {given:?}");
        let lengths = lengths.reshape(-1).checked_lengths(x.size(-2));
        let is_within = Tensor::arange(x.size(-2)).unsqueeze(1).lt(lengths);
        is_within.reshape([vec![x.size(-2)], shape, vec![Dim::from(1)]].concat())
    }

    /// One layer's last states and results, with the positions first. Its directions share a loop, and
    /// so their launches.
    fn directions(
        layer: &[&Gates],
        x: Tensor,
        states: Vec<Vec<Tensor>>,
        is_real: Option<Tensor>,
        step: &impl Fn(&Gates, &[Tensor], Tensor) -> Vec<Tensor>,
    ) -> (Vec<Vec<Tensor>>, Tensor) {
        let turned = |direction: usize, x: Tensor| if direction == 0 { x } else { x.flip(0) };
        let mut sequences = Vec::new();
        for (direction, gates) in layer.iter().enumerate() {
            let mut own = vec![gates.of_inputs(turned(direction, x))];
            own.extend(is_real.map(|is_real| turned(direction, is_real)));
            sequences.push(own);
        }
        let (last, all) = scan(states, sequences, |mut states, slices: Vec<Vec<Tensor>>| {
            for (direction, gates) in layer.iter().enumerate() {
                let (state, given) = (&states[direction], &slices[direction]);
                let mut next = step(gates, state, given[0]);
                if let Some(is_real) = given.get(1) {
                    next = (0..next.len()).map(|i| is_real.where_cond(next[i], state[i])).collect();
                }
                states[direction] = next;
            }
            let hidden: Vec<Tensor> = states.iter().map(|state| state[0]).collect();
            (states, hidden)
        });
        (last, Tensor::cat((0..all.len()).map(|direction| turned(direction, all[direction])), -1))
    }
}
