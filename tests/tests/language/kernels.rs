//! A user's own CUDA kernel.

use tensorweld::model;
use tensorweld_tests::{Backend, on_each_device};

on_each_device!(a_gpu_runs_the_kernel_and_the_cpu_its_fallback);

#[model]
mod cubes {
    use tensorweld::prelude::*;

    const N: Dim = Dim::up_to(1000);
    /// Its second result, unlike the fallback's, tells that it ran.
    const SOURCE: &str = "
        __device__ void run(const float* x, const float* scale, float* y, long long* ran, long long n) {
          long long i = blockIdx.x * 128ll + threadIdx.x;
          if (i < n) y[i] = x[i] * x[i] * x[i] * *scale, ran[i] = 1;
        }";

    #[init]
    fn init() -> Param {
        Param::new(Tensor::full((), 2.0))
    }

    #[forward]
    fn run(scale: &Param, x: Tensor![f32; N]) -> (Tensor, Tensor, Tensor, Tensor) {
        let (y, ran) =
            cuda_kernel(SOURCE, ((N + 127) / 128, 128), N, (x + 1.0, scale.get()), |(x, scale)| {
                (x * x * x * scale, Tensor::full(N, 0))
            });
        let (slopes, scale_slope) = grad(y.sum_all(), (x, scale.get()));
        (y + 0.5, ran.sum_all(), slopes, scale_slope)
    }
}

fn a_gpu_runs_the_kernel_and_the_cpu_its_fallback(backend: Backend) {
    let mut model = backend.build(cubes::Model::builder());
    for length in [300, 1, 0] {
        let x: Vec<f32> = (0..length).map(|at| (at % 5) as f32).collect();
        let (y, ran, slopes, scale_slope) = model.run(&x).unwrap();
        let each =
            |function: fn(f32) -> f32| x.iter().map(|x| function(x + 1.0)).collect::<Vec<_>>();
        assert_eq!(y.to_vec().unwrap(), each(|x| 2.0 * x * x * x + 0.5));
        assert_eq!(
            ran.item().unwrap(),
            if backend == Backend::Cpu || backend.is_wgpu() { 0 } else { length }
        );
        assert_eq!(slopes.to_vec().unwrap(), each(|x| 6.0 * x * x));
        assert_eq!(scale_slope.item().unwrap(), each(|x| x * x * x).iter().sum::<f32>());
    }
}
