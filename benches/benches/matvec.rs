//! How near the CPU's products with a vector come to the speed of memory, for each kind of weight.

use std::hint::black_box;
use std::thread;
use std::time::Instant;

use tensorweld::{Device, Result};

/// Even in four bits, the matrix is several times a last-level cache.
const ROWS: usize = 131_072;
const COLS: usize = 2048;

/// Prints the speed of a layer that `$store` has turned into `$bits` bits for each weight.
macro_rules! measure {
    ($name:ident, $bits:literal, |$layer:ident| $store:expr) => {{
        #[tensorweld::model]
        mod $name {
            use tensorweld::nn::Linear;
            use tensorweld::prelude::*;

            #[init]
            fn init() -> Linear {
                let $layer = Linear::without_bias(2048, 131_072);
                $store;
                $layer
            }

            #[forward]
        fn step(layer: &Linear, x: Tensor![f32; 1, 2048]) -> Tensor {
                layer.forward(x).to_dtype(DType::F32)
            }
        }
        let (mut model, x) = ($name::Model::new(&Device::cpu())?, vec![0.5_f32; COLS]);
        report(stringify!($name), $bits, || model.step(&x).map(drop))?;
    }};
}

fn main() -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let words = vec![1_u32; ROWS * COLS];
    report("summing", 32.0, || {
        let sum = |part: &[u32]| black_box(part.iter().fold(0, |a, &b| u32::wrapping_add(a, b)));
        thread::scope(|scope| {
            for part in words.chunks(words.len().div_ceil(threads)) {
                scope.spawn(move || sum(part));
            }
        });
        Ok(())
    })?;
    drop(words);
    measure!(float32, 32.0, |layer| layer.to_dtype(DType::F32));
    measure!(bfloat16, 16.0, |layer| layer.to_dtype(DType::BF16));
    measure!(int8, 8.0, |layer| layer.quantize(Quantization::Int8));
    measure!(int4, 4.5, |layer| layer.quantize(Quantization::Int4));
    Ok(())
}

fn report(name: &str, bits: f64, mut pass: impl FnMut() -> Result<()>) -> Result<()> {
    let mut time = || {
        let start = Instant::now();
        pass().map(|()| start.elapsed().as_secs_f64())
    };
    let mut seconds: Vec<f64> = (0..15).map(|_| time()).collect::<Result<_>>()?;
    seconds.sort_by(f64::total_cmp);
    let (median, bytes) = (seconds[7], (ROWS * COLS) as f64 * bits / 8.0);
    println!("{name:<10}{:>8.2} ms{:>8.1} GB/s", median * 1e3, bytes / median / 1e9);
    Ok(())
}
