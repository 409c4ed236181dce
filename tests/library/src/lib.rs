//! A model library for tests to import from another crate.

mod private;

#[weld::model]
pub mod blocks {
    use weld::{nn::Linear, prelude::*};

    pub use crate::private::gates::{Gate, squash};

    pub const WIDTH: usize = 4;

    pub fn config() -> Json {
        Json::parse(include_str!("config.json"))
    }

    pub struct Residual {
        pub inner: Linear,
        pub gate: Gate,
    }

    impl Residual {
        pub fn new(gate: Gate) -> Self {
            Self { inner: Linear::new(WIDTH, WIDTH), gate }
        }

        pub fn forward(&self, x: Tensor) -> Tensor {
            x + self.gate.apply(self.inner.forward(x))
        }
    }
}
