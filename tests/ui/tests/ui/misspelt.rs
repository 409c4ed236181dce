#[tensorweld::model]
mod net {
    use tensorweld::{nn::Linear, prelude::*};

    #[init]
    fn init() -> Linear {
        Linear::new(2, 2)
    }

    #[forward]
    fn run(net: &Linear, x: Tensor![f32; 2]) -> Tensor {
        net.forward(x).sofmax(0)
    }
}

fn main() {}
