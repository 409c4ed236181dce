//! f32 products are as accurate as f32 arithmetic, however a device computes them.

use tensorweld::prelude::{Dim, grad};
use tensorweld_ir::{DType, Literal, Precision};
use tensorweld_tests::{Backend, Cases, Recorded, Value, program};

const SIDE: usize = 1536;
/// The rows and columns that are worked out here.
const SAMPLED: usize = 48;

/// `a × bᵀ`, with each operand stored either way round.
fn products(backend: Backend, precision: Precision, a: &[f32], b: &[f32]) -> Vec<Vec<f32>> {
    let (depth, mut cases) = (a.len() / SIDE, Cases::new(precision));
    cases.add("products", |inputs| {
        let [a, b, a_turned, b_turned] =
            [(SIDE, depth), (SIDE, depth), (depth, SIDE), (depth, SIDE)]
                .map(|shape| inputs.floats(shape));
        [
            a.matmul(b.t()),
            a.matmul(b_turned),
            a_turned.t().matmul(b.t()),
            a_turned.t().matmul(b_turned),
        ]
    });
    let module = cases.module();
    let value = |elements: &[f32], is_turned: bool| {
        let place = |at: usize| if is_turned { at % SIDE * depth + at / SIDE } else { at };
        let shape = if is_turned { vec![depth, SIDE] } else { vec![SIDE, depth] };
        Value {
            dtype: DType::F32,
            shape,
            elements: (0..elements.len()).map(|at| Literal::Float(elements[place(at)])).collect(),
        }
    };
    let inputs = [value(a, false), value(b, false), value(a, true), value(b, true)];
    let results = backend
        .build(Recorded::builder(program(&module, backend)))
        .call(&module.schema, 0, &inputs)
        .unwrap();
    results.iter().map(|result| result.elements.iter().map(|x| x.as_f32()).collect()).collect()
}

/// The errors against f64 of the sampled results: of each of ours, and then of a plain f32 loop.
fn errors(precision: Precision, depth: usize, mean: f32) -> (Vec<Vec<f64>>, Vec<f64>) {
    let mut rng = fastrand::Rng::with_seed(1);
    let [a, b] = [(); 2]
        .map(|()| Vec::from_iter((0..SIDE * depth).map(|_| (rng.f64() * 2.0 - 1.0) as f32 + mean)));
    let places = || (0..SAMPLED * SAMPLED).map(|at| (at / SAMPLED * 31, at % SAMPLED * 29));
    let pairs = |(i, j): (usize, usize)| a[i * depth..][..depth].iter().zip(&b[j * depth..]);
    let error = |at, got: f32| {
        f64::from(got) - pairs(at).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum::<f64>()
    };
    let ours = products(Backend::Gpu, precision, &a, &b);
    let ours =
        ours.iter().map(|all| places().map(|(i, j)| error((i, j), all[i * SIDE + j])).collect());
    (
        ours.collect(),
        places()
            .map(|at| error(at, pairs(at).fold(0.0, |sum, (x, y)| x.mul_add(*y, sum))))
            .collect(),
    )
}

fn root_mean_square(values: &[f64]) -> f64 {
    (values.iter().map(|x| x * x).sum::<f64>() / values.len() as f64).sqrt()
}

#[test]
#[ignore = "needs a GPU"]
fn f32_on_a_gpu_is_no_less_accurate_than_a_plain_loop() {
    for (depth, mean) in [(128, 0.0), (128, 1.0), (389, 0.0), (2048, 0.0), (2048, 1.0)] {
        let (ours, plain) = errors(Precision::F32, depth, mean);
        let (ours, plain) = (
            Vec::from_iter(ours.iter().map(|own| root_mean_square(own))),
            root_mean_square(&plain),
        );
        println!("depth {depth}, mean {mean}: {ours:?} against {plain}");
        assert!(
            ours.iter().all(|&own| own <= plain),
            "at a depth of {depth}, with a mean of {mean}"
        );
    }
}

/// Tensor cores would truncate, which shrinks every product.
#[test]
#[ignore = "needs a GPU"]
fn tf32_on_a_gpu_rounds_to_nearest() {
    let relative_bias =
        |errors: &Vec<f64>| errors.iter().sum::<f64>() / errors.len() as f64 / 512.0;
    let biases = Vec::from_iter(errors(Precision::Tf32, 512, 1.0).0.iter().map(relative_bias));
    assert!(biases.iter().all(|bias| bias.abs() < 5e-5), "{biases:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn f32_on_a_gpu_keeps_infinities_and_nan() {
    const DEPTH: usize = 256;
    let (mut a, mut b) = (vec![0.0; SIDE * DEPTH], vec![0.0; SIDE * DEPTH]);
    let left =
        [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, 1.0, f32::from_bits(0x7F80_0001)];
    let right = [1.0, -0.3, 0.0, 0.5, f32::INFINITY];
    left.iter().enumerate().for_each(|(row, &x)| a[row * DEPTH + 70] = x);
    right.iter().enumerate().for_each(|(row, &y)| b[row * DEPTH + 70] = y);
    for all in products(Backend::Gpu, Precision::F32, &a, &b) {
        for (at, (x, y)) in (0..left.len() * right.len())
            .map(|at| (at / right.len(), at % right.len()))
            .map(|(i, j)| (i * SIDE + j, (left[i], right[j])))
        {
            let (got, wanted) = (all[at], x * y);
            let agrees = got == wanted
                || (got.is_nan() && wanted.is_nan())
                || (got / wanted - 1.0).abs() < 1e-6;
            assert!(agrees, "{x} * {y} is {got}");
        }
    }
}

/// Only products too large for the interpreter leave the portable kernel.
#[test]
#[ignore = "needs a GPU"]
fn large_float_products_agree_on_both_gpu_tiers() {
    for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::Tf32, 1e-3)] {
        let mut cases = Cases::new(precision);
        cases.add("linear", |inputs| {
            let x = inputs.floats((Dim::up_to(1301).named("B"), 261));
            let weight = inputs.floats((523, 261));
            let y = x.linear(weight, None);
            let (dx, dw) = grad(y.square().sum_all(), (x, weight));
            [y, dx, dw]
        });
        cases.add("batched", |inputs| {
            let [a, b] = [(); 2].map(|()| inputs.floats((24, 197, 132)));
            [a.matmul(b.t()), a.t().matmul(b)]
        });
        cases.add("convolution", |inputs| {
            let (x, filter) = (inputs.floats((6, 36, 29, 31)), inputs.floats((72, 36, 3, 3)));
            let y = x.conv2d(filter, None, 1, 1, 1, 1);
            let (dx, dw) = grad(y.square().sum_all(), (x, filter));
            [y, dx, dw]
        });
        let module = cases.module();
        let mut models = [Backend::Gpu, Backend::GpuPortable]
            .map(|backend| backend.build(Recorded::builder(program(&module, backend))));
        let mut rng = fastrand::Rng::with_seed(1);
        for (entry, rows) in [(0, 1301), (0, 77), (0, 0), (1, 0), (2, 0)] {
            let signature = &module.schema.entries[entry];
            let inputs = Vec::from_iter(signature.inputs.iter().map(|spec| {
                let sizes = spec.shape.iter().map(|size| size.as_const().unwrap_or(rows) as usize);
                let shape = Vec::from_iter(sizes);
                let elements = (0..shape.iter().product()).map(|_| Literal::Float(rng.f32() - 0.5));
                Value { dtype: DType::F32, elements: elements.collect(), shape }
            }));
            let [ours, portable] =
                models.each_mut().map(|model| model.call(&module.schema, entry, &inputs).unwrap());
            for (ours, portable) in ours.iter().zip(&portable) {
                let pairs = || ours.elements.iter().zip(&portable.elements);
                let largest = pairs().map(|(_, y)| y.as_f32().abs()).fold(0.0, f32::max);
                assert!(
                    pairs().all(|(x, y)| (x.as_f32() - y.as_f32()).abs() <= tolerance * largest),
                    "{} in {precision:?}, for {:?}",
                    signature.name,
                    ours.shape
                );
            }
        }
    }
}
