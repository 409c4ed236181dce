//! Trains a classifier of three spirals in a web page: on WebGPU where the browser has an adapter,
//! and otherwise on the CPU.
//!
//! ```sh
//! rustup target add wasm32-unknown-unknown
//! scripts/browser         # builds the page and serves it at http://127.0.0.1:8000
//! scripts/browser test    # checks it in headless Chromium, with WebGPU and without
//! ```
//!
//! A page must never wait, so two things differ from any other program: the device comes from
//! `Device::auto_async().await`, and results from `array.download()?.await`.

use std::f32::consts::TAU;

use tensorweld::{Array, Device, model};
use wasm_bindgen::prelude::*;

#[model]
mod spirals {
    use tensorweld::{nn::Linear, optim::AdamW, prelude::*};

    const B: Dim = Dim::up_to(4096);

    struct Net {
        first: Linear,
        second: Linear,
        out: Linear,
    }

    impl Net {
        fn forward(&self, x: Tensor) -> Tensor {
            self.out.forward(self.second.forward(self.first.forward(x).gelu()).gelu())
        }
    }

    #[init]
    fn init() -> (Net, AdamW) {
        let net =
            Net { first: Linear::new(2, 32), second: Linear::new(32, 32), out: Linear::new(32, 3) };
        let optimizer = AdamW::new(net.params());
        (net, optimizer)
    }

    #[forward]
    fn predict(net: &Net, x: Tensor![f32; B, 2]) -> Tensor {
        net.forward(x).softmax(-1)
    }

    #[train]
    fn learn(net: &Net, optimizer: &AdamW, x: Tensor![f32; B, 2], y: Tensor![i64; B]) -> Tensor {
        let loss = net.forward(x).cross_entropy(y);
        optimizer.step(loss.backward(), 5e-3);
        loss
    }
}

const CLASSES: usize = 3;
const POINTS: usize = 300;

/// A model and its data, as the page's script sees them.
#[wasm_bindgen]
pub struct Trainer {
    model: spirals::Model,
    points: Array<f32>,
    labels: Array<i64>,
}

#[wasm_bindgen]
impl Trainer {
    /// The seed decides the data and the first weights, which are the same on every device.
    pub async fn create(seed: u32) -> Result<Trainer, JsError> {
        let device = Device::auto_async().await?;
        let labels = Vec::from_iter((0..POINTS).map(|point| (point % CLASSES) as i64));
        let mut random = fastrand::Rng::with_seed(seed.into());
        let points = Vec::from_iter(labels.iter().flat_map(|&arm| point_on(arm, &mut random)));
        Ok(Trainer {
            model: spirals::Model::builder().seed(seed.into()).build(&device)?,
            points: Array::new(&device, (&points, [POINTS, 2]))?,
            labels: Array::new(&device, &labels)?,
        })
    }

    /// `wgpu:0` or `cpu`.
    pub fn device(&self) -> String {
        self.model.device().to_string()
    }

    /// Each point's x and y. The points belong to the classes in turn.
    pub async fn points(&self) -> Result<Vec<f32>, JsError> {
        Ok(self.points.download()?.await?)
    }

    /// Queues the steps, at least one, and gives the last one's loss.
    pub async fn train(&mut self, steps: u32) -> Result<f32, JsError> {
        for _ in 1..steps {
            self.model.learn(&self.points, &self.labels)?;
        }
        Ok(self.model.learn(&self.points, &self.labels)?.download()?.await?[0])
    }

    /// Trains on one point. A label that is no class is an error, and changes no weight.
    pub async fn teach(&mut self, x: f32, y: f32, label: i32) -> Result<f32, JsError> {
        Ok(self.model.learn([x, y], [i64::from(label)])?.download()?.await?[0])
    }

    /// Each class's probability at each of the points.
    pub async fn predict(&mut self, points: Vec<f32>) -> Result<Vec<f32>, JsError> {
        Ok(self.model.predict(&points)?.download()?.await?)
    }
}

/// A random point near one arm of the spiral, within 3 of the centre.
fn point_on(arm: i64, random: &mut fastrand::Rng) -> [f32; 2] {
    let radius = 0.2 + 2.7 * random.f32();
    let turns = arm as f32 / CLASSES as f32 + 0.4 * radius + 0.16 * random.f32();
    [radius * (TAU * turns).cos(), radius * (TAU * turns).sin()]
}
