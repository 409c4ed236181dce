//! Stacks of linear attention.

#[tensorweld::model]
pub mod linear {
    use tensorweld::nn::{GatedDeltaNet, Mamba2, RmsNorm};
    use tensorweld::prelude::*;

    /// Two blocks of Mamba-2, in its usual proportions.
    pub struct Mamba {
        pub layers: Vec<(RmsNorm, Mamba2)>,
    }

    impl Mamba {
        pub fn new(width: usize) -> Self {
            let layer =
                |_| (RmsNorm::new(width).eps(1e-5), Mamba2::new(width, width / 32, 64, 128, 1));
            Self { layers: (0..2).map(layer).collect() }
        }

        pub fn loss(&self, x: Tensor, y: Tensor) -> Tensor {
            self.layers
                .iter()
                .fold(x, |x, (norm, mixer)| x + mixer.forward(norm.forward(x)))
                .mse_loss(y)
        }
    }

    /// Two blocks of the gated delta rule, with heads of 128 that are together twice the width.
    pub struct Delta {
        pub layers: Vec<(RmsNorm, GatedDeltaNet)>,
    }

    impl Delta {
        pub fn new(width: usize) -> Self {
            let heads = width / 64;
            let layer = |_| {
                (RmsNorm::new(width).eps(1e-5), GatedDeltaNet::new(width, heads, 128, 128, heads))
            };
            Self { layers: (0..2).map(layer).collect() }
        }

        pub fn loss(&self, x: Tensor, y: Tensor) -> Tensor {
            self.layers
                .iter()
                .fold(x, |x, (norm, mixer)| x + mixer.forward(norm.forward(x)))
                .mse_loss(y)
        }
    }
}
