use tensorweld::{Device, model};

#[model]
mod digits {
    use tensorweld::{nn::Linear, optim::AdamW, prelude::*};

    const B: Dim = Dim::up_to(256);

    struct Net {
        hidden: Linear,
        out: Linear,
    }

    impl Net {
        fn forward(&self, x: Tensor) -> Tensor {
            self.out.forward(self.hidden.forward(x).gelu())
        }
    }

    #[init]
    fn init() -> (Net, AdamW) {
        let net = Net { hidden: Linear::new(64, 128), out: Linear::new(128, 10) };
        let optimizer = AdamW::new(net.params()).weight_decay(0.01);
        (net, optimizer)
    }

    #[forward]
    fn predict(net: &Net, x: Tensor![f32; B, 64]) -> Tensor {
        net.forward(x).argmax(-1)
    }

    #[train]
    fn learn(
        net: &Net,
        optimizer: &AdamW,
        x: Tensor![f32; B, 64],
        y: Tensor![i64; B],
        lr: Tensor![f32],
    ) -> Tensor {
        let loss = net.forward(x).cross_entropy(y);
        optimizer.step(loss.backward().clip_norm(1.0), lr);
        loss
    }
}

fn main() -> tensorweld::Result<()> {
    let y: Vec<i64> = (0..32).map(|row| row % 10).collect();
    let x: Vec<f32> = (0..32 * 64).map(|i| f32::from(i % 64 == i / 64 % 10)).collect();

    let mut model = digits::Model::new(&Device::auto()?)?;
    for _ in 0..200 {
        model.learn(&x, &y, 1e-2)?;
    }
    println!("loss {}", model.learn(&x, &y, 1e-2)?.item()?);
    model.save("digits.safetensors")?;

    let mut copy = digits::Model::new(&Device::cpu())?;
    copy.load("digits.safetensors")?;
    assert_eq!(copy.predict(&x)?.to_vec()?, y);
    Ok(())
}
