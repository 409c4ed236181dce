//! The weights and inputs that our workloads draw, so that the results can be compared.

use std::f32::consts::TAU;

use burn::module::Param;
use burn::nn::Linear;
use burn::tensor::{Bool, DType, Device, Int, Tensor, TensorData};

/// The stream of `tensorweld_ir::scalar::uniform`, which is SplitMix64.
fn uniforms(key: i64, stream: u64, count: usize) -> impl Iterator<Item = f32> {
    let mix = |word: u64| {
        let word = (word ^ (word >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let word = (word ^ (word >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        word ^ (word >> 31)
    };
    let origin = mix(mix(key as u64).wrapping_add(stream));
    let bits = move |at: u64| mix(origin.wrapping_add(at.wrapping_mul(0x9E37_79B9_7F4A_7C15)));
    (0..count as u64).map(move |at| (bits(at) >> 40) as f32 / (1 << 24) as f32)
}

/// From this stream and the next.
fn normals(key: i64, stream: u64, count: usize) -> impl Iterator<Item = f32> {
    let pairs = uniforms(key, stream, count).zip(uniforms(key, stream + 1, count));
    pairs.map(|(u, v)| (-2.0 * (1.0 - u).ln()).sqrt() * (TAU * v).cos())
}

/// Draws as a model's `#[init]` does, and then as `Data` does. The order of the calls matters.
pub struct Data {
    device: Device,
    dtype: DType,
    streams: u64,
    inputs: i64,
}

impl Data {
    pub fn new(device: &Device, dtype: DType) -> Data {
        Data { device: device.clone(), dtype, streams: 0, inputs: 0 }
    }

    pub fn tensor<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
        Tensor::from_data(TensorData::new(values, shape), (&self.device, self.dtype))
    }

    pub fn indices<const D: usize>(&self, values: Vec<i32>, shape: [usize; D]) -> Tensor<D, Int> {
        Tensor::from_data(TensorData::new(values, shape), &self.device)
    }

    pub fn filled(&self, value: f32, width: usize) -> Param<Tensor<1>> {
        Param::from_tensor(self.tensor(vec![value; width], [width]))
    }

    fn draw_normal(&mut self, count: usize, deviation: f32) -> impl Iterator<Item = f32> + use<> {
        self.streams += 2;
        normals(0, self.streams - 1, count).map(move |x| x * deviation)
    }

    fn draw_uniform(&mut self, count: usize, bound: f32) -> impl Iterator<Item = f32> + use<> {
        self.streams += 1;
        uniforms(0, self.streams, count).map(move |u| u * (2.0 * bound) - bound)
    }

    pub fn normal<const D: usize>(&mut self, shape: [usize; D], deviation: f32) -> Tensor<D> {
        let values = self.draw_normal(shape.iter().product(), deviation).collect();
        self.tensor(values, shape)
    }

    /// Several of `Linear::new` with one input, joined into one layer in burn's usual layout.
    pub fn linear(&mut self, inputs: usize, parts: &[usize]) -> Linear {
        let (bound, outputs) = ((inputs as f32).sqrt().recip(), parts.iter().sum());
        let (mut rows, mut bias) = (Vec::new(), Vec::new());
        for &part in parts {
            rows.extend(self.draw_uniform(part * inputs, bound));
            bias.extend(self.draw_uniform(part, bound));
        }
        let turned = (0..rows.len()).map(|at| rows[at % outputs * inputs + at / outputs]);
        Linear {
            weight: Param::from_tensor(self.tensor(turned.collect(), [inputs, outputs])),
            bias: Some(Param::from_tensor(self.tensor(bias, [outputs]))),
        }
    }

    /// The same for Llama's layers, stored as burn's `LinearLayout::Col` has them.
    pub fn projection(&mut self, inputs: usize, parts: &[usize]) -> Linear {
        let rows = parts.iter().flat_map(|part| self.draw_normal(part * inputs, 0.02)).collect();
        let weight = self.tensor(rows, [parts.iter().sum(), inputs]).transpose();
        Linear { weight: Param::from_tensor(weight), bias: None }
    }

    fn next_input(&mut self) -> i64 {
        self.inputs += 1;
        self.inputs - 1
    }

    pub fn input(&mut self, [rows, cols]: [usize; 2]) -> Tensor<2> {
        let values = normals(self.next_input(), 0, rows * cols).collect();
        self.tensor(values, [rows, cols])
    }

    pub fn ids(&mut self, [rows, cols]: [usize; 2], vocab: usize) -> Tensor<2, Int> {
        let draws = uniforms(self.next_input(), 0, rows * cols);
        self.indices(draws.map(|u| (f64::from(u) * vocab as f64) as i32).collect(), [rows, cols])
    }

    /// True where `Data::unpadded` is false.
    pub fn padding(&self, [rows, length]: [usize; 2]) -> Tensor<2, Bool> {
        let counts = uniforms(-1, 0, rows).map(|u| (u * (length / 4 + 1) as f32) as usize);
        let flags = counts.flat_map(|count| (0..length).map(move |at| at + count >= length));
        Tensor::from_data(TensorData::new(flags.collect(), [rows, length]), &self.device)
    }
}
