#[tensorweld::model]
mod not_an_enum {
    #[init]
    fn init(_width: usize) {}

    #[forward]
    fn run() {}
}

#[tensorweld::model]
mod with_fields {
    pub enum Size {
        Wide(usize),
    }

    #[init]
    fn init(_size: Size) {}

    #[forward]
    fn run() {}
}

#[tensorweld::model]
mod one_is_wrong {
    use tensorweld::prelude::*;

    pub enum Size {
        Small,
        Large,
    }

    #[init]
    fn init(size: Size) -> Param {
        Param::new(Tensor::zeros(if matches!(size, Size::Small) { 4 } else { 8 }))
    }

    #[forward]
    fn run(bias: &Param, x: Tensor![f32; 4]) -> Tensor {
        x + bias.get()
    }
}

#[tensorweld::model]
mod types_differ {
    use tensorweld::prelude::*;

    pub enum Size {
        Small,
        #[model(precision = bf16)]
        Large,
    }

    #[init]
    fn init(_size: Size) {}

    #[forward]
    fn run(x: Tensor![f32; 4, 4]) -> Tensor {
        x.matmul(x)
    }
}

#[tensorweld::model]
mod host_only {
    use tensorweld::prelude::*;

    #[forward]
    fn two_types(x: Tensor![f32; 4]) -> Vec<Tensor> {
        vec![x, x.argmax(0)]
    }

    #[forward]
    fn reads(x: Tensor![f32]) -> Tensor {
        x * x.item::<f64>()
    }

    #[forward]
    fn makes() -> Tensor {
        Tensor::from_slice(&[1.0, 2.0], 2)
    }
}

fn main() {
    let _ = one_is_wrong::Model::builder(one_is_wrong::Size::Large);
}
