#[tensorweld::model]
mod net {
    use tensorweld::{nn::Linear, prelude::*};

    const B: Dim = Dim::up_to(32);
    const T: Dim = Dim::up_to(8);

    #[init]
    fn init() -> Linear {
        Linear::new(64, 10)
    }

    #[forward]
    fn inside_a_library(net: &Linear, x: Tensor![f32; B, 60]) -> Tensor {
        net.forward(x).relu().sum_all()
    }

    #[forward]
    fn independent_mistakes(x: Tensor![f32; B, 6], y: Tensor![f32; T, 6]) -> (Tensor, Tensor) {
        let sum = x + y;
        let product = x.matmul(y);
        let _ = x.reshape((B, 4));
        let _ = x.sum(2);
        let _ = x.narrow(1, 4, 3);
        let _ = x.chunk(4, 1);
        let _ = Tensor::cat([x, y], 1);
        let _ = x.mse_loss(y);
        let _ = Tensor::zeros((0, 3)).amax(0);
        (sum.exp() * product, product)
    }

    #[forward]
    fn declared(x: Tensor![f32; B, 6]) -> Tensor![f32; B, 3] {
        x.t()
    }

    #[forward]
    fn size_of_no_argument(x: Tensor![f32; B]) -> Tensor {
        x.sum(0) + Tensor::arange(T)
    }
}

// Code that uses a faulty model adds no errors of its own.
fn main() -> tensorweld::Result<()> {
    let mut model = net::Model::new(&tensorweld::Device::cpu())?;
    let (sum, product) = model.independent_mistakes([0.0; 6], [0.0; 6])?;
    let labels: Vec<i64> = sum.to_vec()?;
    println!("{labels:?} {}", model.declared(&product)?.item()?);
    Ok(())
}
