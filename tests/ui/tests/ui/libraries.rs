mod plain {
    pub struct Thing;
}

#[tensorweld::model]
mod not_a_library {
    use super::plain::Thing;

    #[forward]
    fn run() {
        let _ = Thing;
    }
}

#[tensorweld::model]
mod across_crates {
    use tensorweld::prelude::*;
    use tensorweld_test_library::blocks::{Gate, Residual, config};

    #[init]
    fn init() -> Residual {
        Residual::new(Gate::Open)
    }

    #[forward]
    fn too_wide(net: &Residual, x: Tensor![f32; 5]) -> Tensor {
        net.forward(x)
    }

    #[forward]
    fn configured() {
        let _ = config().at("name").at("size");
        let _ = config().at("scales").usize();
        let _ = Json::parse("{");
    }
}

fn main() {}
