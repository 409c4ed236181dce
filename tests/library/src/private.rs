#[weld::model]
pub mod gates {
    use weld::prelude::*;

    pub enum Gate {
        Open,
        Scaled(f64),
    }

    impl Gate {
        pub fn apply(&self, x: Tensor) -> Tensor {
            match self {
                Gate::Open => x,
                Gate::Scaled(scale) => squash(x) * *scale,
            }
        }
    }

    pub fn squash(x: Tensor) -> Tensor {
        x.tanh()
    }
}
