//! Times training steps of several lengths, locally and through a server on loopback.
//!
//! ```text
//! cargo run --release --features remote --example remote_overhead
//! ```

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use tensorweld::remote::{Client, Server};
use tensorweld::{Device, Result, model};

const ROUNDS: usize = 21;
const STEPS_PER_ROUND: usize = 40;
/// Longer steps than this many microseconds are not tried.
const LONG_STEP: f64 = 2000.0;

#[model]
mod network {
    use tensorweld::{nn::Linear, optim::AdamW, prelude::*};

    const B: Dim = Dim::up_to(1 << 20);

    #[init]
    fn init() -> (Vec<Linear>, AdamW) {
        let layers = vec![Linear::new(1, 256), Linear::new(256, 256), Linear::new(256, 1)];
        let optimizer = AdamW::new(layers.params());
        (layers, optimizer)
    }

    #[train]
    fn learn(
        layers: &Vec<Linear>,
        optimizer: &AdamW,
        x: Tensor![f32; B, 1],
        lr: Tensor![f32],
    ) -> Tensor {
        let loss = layers.iter().fold(x, |x, layer| layer.forward(x).tanh()).mse_loss(x.sin());
        optimizer.step(loss.backward(), lr);
        loss
    }
}

fn main() -> Result<()> {
    let device = Device::auto()?;
    let token = format!("{:x}", RandomState::new().hash_one(()));
    let serving =
        Server::new(network::Model::builder(), &device).address("0").token(&token).start()?;
    let remote = Client::new(&format!("remote://{}", serving.address())).token(&token).connect()?;
    let mut models = [network::Model::new(&device)?, network::Model::new(&remote)?];

    println!("{device:?}\n   rows  loss read  local µs  remote µs   extra");
    for rows in (7..=20).map(|power| 1 << power) {
        let x: Vec<f32> = (0..rows).map(|row| (row as f32).cos()).collect();
        let mut step = 0.0;
        for period in [1, 10] {
            // The two take turns, so that both meet the same noise.
            let mut rounds = Vec::new();
            for _ in 0..ROUNDS {
                let [local, served] = models.each_mut().map(|model| round(model, &x, period));
                let ((local, wanted), (served, loss)) = (local?, served?);
                assert_eq!(loss.to_bits(), wanted.to_bits());
                rounds.push([local, served, 100.0 * (served / local - 1.0)]);
            }
            let [local, served, extra] = [0, 1, 2].map(|column| {
                rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
                rounds[ROUNDS / 2][column]
            });
            println!("{rows:>7}   every {period:<2} {local:>9.0} {served:>10.0} {extra:>6.1}%");
            step = local;
        }
        if step > LONG_STEP {
            break;
        }
    }
    Ok(())
}

/// The microseconds for a step when the loss is read every `period` steps, and the last loss.
fn round(model: &mut network::Model, x: &[f32], period: usize) -> Result<(f64, f32)> {
    let (start, mut last) = (Instant::now(), 0.0);
    for step in 1..=STEPS_PER_ROUND {
        let loss = model.learn(x, 1e-4)?;
        if step % period == 0 {
            last = loss.item()?;
        }
    }
    Ok((start.elapsed().as_secs_f64() * 1e6 / STEPS_PER_ROUND as f64, last))
}
