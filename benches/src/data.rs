//! A workload's inputs: the same on every run and every device.

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tensorweld::{Array, Device, Element, Input, bf16};
use tensorweld_ir::scalar::uniform;

use crate::Outcome;

/// Makes inputs on a device, and remembers them for a peer.
pub struct Data {
    device: Device,
    made: Vec<Made>,
}

struct Made {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Data {
    pub fn new(device: &Device) -> Data {
        Data { device: device.clone(), made: Vec::new() }
    }

    pub fn f32(&mut self, shape: &[usize]) -> Outcome<Array<f32>> {
        self.make(shape, Dtype::F32, |_, u| normal(u), f32::to_le_bytes)
    }

    pub fn bf16(&mut self, shape: &[usize]) -> Outcome<Array<bf16>> {
        self.make(shape, Dtype::BF16, |_, u| bf16::from_f32(normal(u)), bf16::to_le_bytes)
    }

    pub fn ids(&mut self, shape: &[usize], vocab: usize) -> Outcome<Array<i64>> {
        self.make(
            shape,
            Dtype::I64,
            |_, [u, _]| (f64::from(u) * vocab as f64) as i64,
            i64::to_le_bytes,
        )
    }

    pub fn position(&mut self, position: i64) -> Outcome<Array<i64>> {
        self.make(&[], Dtype::I64, |_, _| position, i64::to_le_bytes)
    }

    /// For each row, true up to a length of between three quarters and all of it.
    pub fn unpadded(&mut self, [rows, length]: [usize; 2]) -> Outcome<Array<bool>> {
        let is_kept = |i: usize, _| {
            let padding = uniform(-1, 0, (i / length) as i64) * (length / 4 + 1) as f32;
            i % length + (padding as usize) < length
        };
        self.make(&[rows, length], Dtype::BOOL, is_kept, |kept| [u8::from(kept)])
    }

    /// `draw` is given an element's place and two uniform numbers.
    fn make<T: Element, const N: usize>(
        &mut self,
        shape: &[usize],
        dtype: Dtype,
        draw: impl Fn(usize, [f32; 2]) -> T,
        encode: impl Fn(T) -> [u8; N],
    ) -> Outcome<Array<T>>
    where
        for<'a> (&'a [T], &'a [usize]): Input<T>,
    {
        let (key, count) = (self.made.len() as i64, shape.iter().product::<usize>() as i64);
        let values: Vec<T> = (0..count)
            .map(|i| draw(i as usize, [uniform(key, 0, i), uniform(key, 1, i)]))
            .collect();
        let bytes = values.iter().flat_map(|&value| encode(value)).collect();
        self.made.push(Made { dtype, shape: shape.to_vec(), bytes });
        Ok(Array::new(&self.device, (&values[..], shape))?)
    }

    /// Writes a safetensors file whose keys number the inputs.
    pub fn save(&self, path: &Path) -> Outcome<()> {
        let mut tensors = Vec::new();
        for (number, Made { dtype, shape, bytes }) in self.made.iter().enumerate() {
            let view = TensorView::new(*dtype, shape.clone(), bytes).map_err(|e| e.to_string())?;
            tensors.push((number.to_string(), view));
        }
        Ok(std::fs::write(path, safetensors::serialize(tensors, None).map_err(|e| e.to_string())?)?)
    }
}

/// The Box-Muller transform.
fn normal([u, v]: [f32; 2]) -> f32 {
    (-2.0 * (1.0 - u).ln()).sqrt() * (std::f32::consts::TAU * v).cos()
}
