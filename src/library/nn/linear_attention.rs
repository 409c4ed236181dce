//! Layers that attend through a state of fixed size.

#[tensorweld::model]
#[allow(non_snake_case)]
pub mod linear_attention {
    use tensorweld::prelude::*;

    use crate::library::nn::attention::attention::{merge_heads, split_heads};
    use crate::library::nn::conv::conv::{Conv1d, ConvOptions};
    use crate::library::nn::linear::linear::Linear;
    use crate::library::nn::norm::norm::RmsNorm;

    /// Mamba-2's mixer, over `[batch, length, width]`, under transformers' names.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Mamba2 {
        /// Makes the gate, the values, the keys, the queries and the time steps.
        pub in_proj: Linear,
        /// Filters each channel of the values, keys and queries over the last four positions.
        pub conv1d: Conv1d,
        /// Added to the time steps before their softplus, `[heads]`.
        pub dt_bias: Param,
        /// The logarithm of the decay in a unit of time, `[heads]`.
        pub A_log: Param,
        /// How much of the values goes around the state, `[heads]`.
        pub D: Param,
        /// Of all the heads' gated results together.
        pub norm: RmsNorm,
        /// Mixes the heads' results.
        pub out_proj: Linear,
        /// Into how many groups the heads divide, each with its own keys and queries.
        pub groups: usize,
    }

    impl Mamba2 {
        /// A layer whose `heads` each have values of `head_width` and keys of `state_width`.
        pub fn new(
            width: usize,
            heads: usize,
            head_width: usize,
            state_width: usize,
            groups: usize,
        ) -> Self {
            let (inner, keys) = (heads * head_width, all_keys(heads, groups, state_width));
            Self {
                in_proj: Linear::without_bias(width, 2 * inner + 2 * keys + heads),
                conv1d: filters(inner + 2 * keys, true),
                dt_bias: time_steps(heads),
                A_log: Param::new((Tensor::arange(heads) + 1).to_dtype(DType::F32).log()),
                D: Param::new(Tensor::ones(heads)),
                norm: RmsNorm::new(inner).eps(1e-5),
                out_proj: Linear::without_bias(inner, width),
                groups,
            }
        }

        /// Keeps the shape. Each position sees itself and those before.
        pub fn forward(&self, x: Tensor) -> Tensor {
            self.run(x, None).0
        }

        /// [`forward`](Self::forward) from a state, with the last one too. One position is a step of decoding.
        pub fn resume(&self, x: Tensor, state: (Tensor, Tensor)) -> (Tensor, (Tensor, Tensor)) {
            self.run(x, Some(state))
        }

        /// The state before the first position: the convolution's last inputs, and each head's matrix.
        pub fn blank(&self, batch: impl Into<Dim>) -> (Tensor, Tensor) {
            let [heads, inner, keys] = self.sizes();
            blank(&self.conv1d, batch.into(), [heads, inner / heads, keys / self.groups])
        }

        /// The heads, and the widths of all values and of all keys.
        fn sizes(&self) -> [usize; 3] {
            let [heads, inner, filtered] =
                [self.D, self.norm.weight, self.conv1d.weight].map(length);
            [heads, inner, (filtered - inner) / 2]
        }

        fn run(&self, x: Tensor, state: Option<(Tensor, Tensor)>) -> (Tensor, (Tensor, Tensor)) {
            let [heads, inner, keys] = self.sizes();
            let projected = self.in_proj.forward(x).split([inner, inner + 2 * keys, heads], -1);
            let (filtered, recent) = filter(&self.conv1d, projected[1], state.map(|own| own.0));
            let parts = filtered.split([inner, keys, keys], -1);
            let [k, q] = [1, 2]
                .map(|part| split_heads(parts[part], self.groups).to_dtype(projected[1].dtype()));
            let values = split_heads(parts[0], heads);
            let (steps, log_decays) = decays(projected[2], self.dt_bias, self.A_log);
            let v = (values * steps.unsqueeze(-1)).to_dtype(q.dtype());
            let (mixed, last) = q.linear_attention(k, v, log_decays, None, state.map(|own| own.1));
            let mixed = merge_heads(mixed + values * self.D.get().reshape((heads, 1, 1)));
            let normed = self.norm.forward(mixed * projected[0].to_dtype(DType::F32).silu());
            (self.out_proj.forward(normed.to_dtype(x.dtype())), (recent, last))
        }
    }

    /// The gated delta rule, over `[batch, length, width]`, under the names that transformers has for Qwen3.5.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct GatedDeltaNet {
        /// Makes the queries, keys and values.
        pub in_proj_qkv: Linear,
        /// Makes the results' gate.
        pub in_proj_z: Linear,
        /// Makes the rates at which the state is corrected.
        pub in_proj_b: Linear,
        /// Makes the time steps.
        pub in_proj_a: Linear,
        /// Filters each channel of the queries, keys and values over the last four positions.
        pub conv1d: Conv1d,
        /// Added to the time steps before their softplus, `[heads]`.
        pub dt_bias: Param,
        /// The logarithm of the decay in a unit of time, `[heads]`.
        pub A_log: Param,
        /// Of each head's results.
        pub norm: RmsNorm,
        /// Mixes the heads' results.
        pub out_proj: Linear,
        /// Into how many groups the heads divide, each with its own keys and queries.
        pub groups: usize,
    }

    impl GatedDeltaNet {
        /// A layer whose `heads` each have values of `head_width` and keys of `key_width`.
        pub fn new(
            width: usize,
            heads: usize,
            head_width: usize,
            key_width: usize,
            groups: usize,
        ) -> Self {
            let (inner, keys) = (heads * head_width, all_keys(heads, groups, key_width));
            Self {
                in_proj_qkv: Linear::without_bias(width, 2 * keys + inner),
                in_proj_z: Linear::without_bias(width, inner),
                in_proj_b: Linear::without_bias(width, heads),
                in_proj_a: Linear::without_bias(width, heads),
                conv1d: filters(2 * keys + inner, false),
                dt_bias: time_steps(heads),
                A_log: Param::new((Tensor::rand(heads) * 15.99 + 0.01).log()),
                norm: RmsNorm::new(head_width).eps(1e-6),
                out_proj: Linear::without_bias(inner, width),
                groups,
            }
        }

        /// Keeps the shape. Each position sees itself and those before.
        pub fn forward(&self, x: Tensor) -> Tensor {
            self.run(x, None).0
        }

        /// [`forward`](Self::forward) from a state, with the last one too. One position is a step of decoding.
        pub fn resume(&self, x: Tensor, state: (Tensor, Tensor)) -> (Tensor, (Tensor, Tensor)) {
            self.run(x, Some(state))
        }

        /// The state before the first position: the convolution's last inputs, and each head's matrix.
        pub fn blank(&self, batch: impl Into<Dim>) -> (Tensor, Tensor) {
            let [heads, inner, keys] = self.sizes();
            blank(&self.conv1d, batch.into(), [heads, inner / heads, keys / self.groups])
        }

        /// The heads, and the widths of all values and of all keys.
        fn sizes(&self) -> [usize; 3] {
            let [heads, each, filtered] =
                [self.A_log, self.norm.weight, self.conv1d.weight].map(length);
            [heads, heads * each, (filtered - heads * each) / 2]
        }

        fn run(&self, x: Tensor, state: Option<(Tensor, Tensor)>) -> (Tensor, (Tensor, Tensor)) {
            let ([heads, inner, keys], projected) = (self.sizes(), self.in_proj_qkv.forward(x));
            let (filtered, recent) = filter(&self.conv1d, projected, state.map(|own| own.0));
            let parts = filtered.split([keys, keys, inner], -1);
            let unit = |part: usize, scale: f64| {
                let own = split_heads(parts[part], self.groups);
                (own * ((own.square().sum_keepdim(-1) + 1e-6).rsqrt() * scale))
                    .to_dtype(projected.dtype())
            };
            let (q, k) = (unit(0, ((keys / self.groups) as f64).sqrt().recip()), unit(1, 1.0));
            let v = split_heads(parts[2], heads).to_dtype(projected.dtype());
            let log_decays = decays(self.in_proj_a.forward(x), self.dt_bias, self.A_log).1;
            let rates = self.in_proj_b.forward(x).to_dtype(DType::F32).sigmoid().t();
            let (mixed, last) =
                q.linear_attention(k, v, log_decays, Some(rates), state.map(|own| own.1));
            let normed =
                self.norm.forward(mixed.transpose(1, 2).to_dtype(DType::F32)).flatten(2, 3);
            let gated = normed * self.in_proj_z.forward(x).to_dtype(DType::F32).silu();
            (self.out_proj.forward(gated.to_dtype(x.dtype())), (recent, last))
        }
    }

    fn length(param: Param) -> usize {
        param.shape()[0].bound()
    }

    fn all_keys(heads: usize, groups: usize, width: usize) -> usize {
        assert!(
            heads > 0 && groups > 0 && heads.is_multiple_of(groups),
            "{heads} heads do not divide into {groups} groups"
        );
        groups * width
    }

    fn filters(channels: usize, bias: bool) -> Conv1d {
        Conv1d::new(
            channels,
            channels,
            4,
            ConvOptions { groups: channels, bias, ..Default::default() },
        )
    }

    /// Biases whose softplus is log-uniform from 0.001 to 0.1.
    fn time_steps(heads: usize) -> Param {
        let steps = (Tensor::rand(heads) * 100_f64.ln()).exp() * 0.001;
        Param::new(steps.expm1().log())
    }

    /// The time steps and the log-decays, `[batch, heads, length]`.
    fn decays(projected: Tensor, bias: Param, log_speeds: Param) -> (Tensor, Tensor) {
        let steps = (projected.to_dtype(DType::F32) + bias.get()).softplus();
        (steps.t(), (steps * -log_speeds.get().to_dtype(DType::F32).exp()).t())
    }

    fn blank(layer: &Conv1d, batch: Dim, matrices: [usize; 3]) -> (Tensor, Tensor) {
        let shape = layer.weight.shape();
        let [heads, rows, cols] = matrices;
        (Tensor::zeros((batch, shape[2] - 1, shape[0])), Tensor::zeros((batch, heads, rows, cols)))
    }

    /// The f32 SiLU of the causal convolution of `x` after `recent`, and the inputs that the next call needs.
    fn filter(layer: &Conv1d, x: Tensor, recent: Option<Tensor>) -> (Tensor, Tensor) {
        assert!(x.rank() == 3, "the input must be [batch, length, width]");
        let (taps, dtype) = (layer.weight.get().squeeze(1).t(), x.dtype());
        let x = x.to_dtype(DType::F32);
        let (reach, length) = (taps.size(0).bound() - 1, x.size(1));
        let joined = match recent {
            Some(recent) => {
                let (given, wanted) = (recent.shape(), vec![x.size(0), reach.into(), x.size(2)]);
                assert!(given == wanted, "the convolution's state is {given:?}, not {wanted:?}");
                Tensor::cat([recent.to_dtype(DType::F32), x], 1)
            }
            None => x.pad(1, reach, 0, 0.0),
        };
        let term = |tap: usize| joined.narrow(1, tap, length) * taps.select(0, tap);
        let sum = (1..=reach).fold(term(0), |sum, tap| sum + term(tap));
        // It is stored for the gradient, so it is rounded as a convolution's result is.
        let sum = layer.bias.map_or(sum, |bias| sum + bias.get()).to_dtype(dtype);
        (sum.to_dtype(DType::F32).silu(), joined.narrow(1, length, reach))
    }
}
