#[tensorweld::model(precision = f64)]
mod signatures {
    use tensorweld::{nn::Linear, prelude::*};

    #[init]
    fn init() -> (Linear, Linear) {
        (Linear::new(2, 2), Linear::new(2, 2))
    }

    #[forward]
    fn undeclared(_x: Tensor, _steps: usize) {}

    #[forward]
    fn wrong_state(_net: &mut Linear, _cache: &Buffer) {}

    #[forward]
    fn wrong_element(_x: Tensor![f64; 3]) {}

    #[forward]
    fn wrong_result() -> f64 {
        1.0
    }

    #[forward]
    fn new() {}
}

#[tensorweld::model]
mod no_entry_point {
    #[init]
    fn init() {}
}

#[tensorweld::model]
fn not_a_module() {}

fn main() {}
