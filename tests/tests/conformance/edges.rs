//! Edge cases that need longer rows, or more calls, than the grids of `singular` have.

use tensorweld::model;
use tensorweld_tests::{Backend, assert_close, on_each_device};

on_each_device!(
    zero_factors,
    constant_rows,
    nearest_neighbours,
    largest_logits,
    used_caches,
    short_axes
);

#[model]
mod rows {
    use tensorweld::{nn::BatchNorm, prelude::*};

    const T: Dim = Dim::up_to(256);

    #[init]
    fn init() -> BatchNorm {
        BatchNorm::new(1)
    }

    #[forward]
    fn products(x: Tensor![f32; T]) -> (Tensor, Tensor, Tensor) {
        let product = x.prod(0);
        (product, x.cumprod(0), grad(product, x))
    }

    #[train]
    fn normed(batch: &BatchNorm, x: Tensor![f32; T]) -> Tensor {
        let spread = x.std(0, 1);
        let norms = [
            x.layer_norm(None, None, 1e-5),
            x.reshape((1, 1, T)).group_norm(1, None, None, 1e-5).reshape(T),
            batch.forward(x.unsqueeze(1)).reshape(T),
            spread.expand(T),
            grad(spread, x),
        ];
        Tensor::cat(norms, 0)
    }

    #[forward]
    fn nearest(x: Tensor![f32; 1, 1, 1, 14]) -> (Tensor, Tensor) {
        (x.upsample_nearest2d((1, 46)), x.upsample_nearest2d((1, 14 * 41)))
    }

    #[forward]
    fn top(x: Tensor![f32; T], count: Tensor![i64]) -> Tensor {
        x.keep_top_k(count)
    }

    #[forward]
    fn pooled(x: Tensor![f32; T]) -> Tensor {
        x.reshape((1, 1, T)).avg_pool1d(3, 1, 0).mean(-1)
    }

    #[forward]
    fn causal(x: Tensor![f32; T]) -> Tensor {
        x.reshape((1, T, 1)).causal_conv1d(Tensor::ones((3, 1)))
    }
}

fn short_axes(backend: Backend) {
    let mut model = backend.build(rows::Model::builder());
    assert_eq!(model.pooled([3.0; 3]).unwrap().to_vec().unwrap(), [3.0]);
    for length in 0..3 {
        let x = vec![1.0; length];
        let error = model.pooled(&x).unwrap_err().to_string();
        assert!(error.contains("a window of 3 does not fit"), "{error}");
        assert_eq!(model.causal(&x).unwrap().to_vec().unwrap(), [1.0, 2.0][..length]);
    }
}

fn zero_factors(backend: Backend) {
    let mut model = backend.build(rows::Model::builder());
    for place in [0, 1, 70] {
        let mut x = [2.0_f32; 250];
        x[place] = 0.0;
        let (product, running, slopes) = model.products(x).unwrap();
        assert_eq!(product.item().unwrap(), 0.0);
        let powers = (0..250).map(|n| if n < place { 2.0_f32.powi(n as i32 + 1) } else { 0.0 });
        assert_eq!(running.to_vec().unwrap(), Vec::from_iter(powers));
        let others = (0..250).map(|n| if n == place { f32::INFINITY } else { 0.0 });
        assert_eq!(slopes.to_vec().unwrap(), Vec::from_iter(others));
    }
}

fn constant_rows(backend: Backend) {
    let mut model = backend.build(rows::Model::builder());
    for (value, length) in [(12345.6, 100), (0.1, 7), (-3e7 / 7.0, 255), (1e15, 33)] {
        let got = model.normed(vec![value; length]).unwrap().to_vec().unwrap();
        assert!(got.iter().all(|x| x.abs() < 1e-6), "{length} times {value} gives {got:?}");
    }
}

/// PyTorch's choices, which a division of whole numbers misses by one.
fn nearest_neighbours(backend: Backend) {
    let mut model = backend.build(rows::Model::builder());
    let (some, many) = model.nearest(Vec::from_iter((0..14).map(|n| n as f32))).unwrap();
    assert_eq!(some.to_vec().unwrap()[22..25], [6.0, 6.0, 7.0]);
    assert_eq!(many.to_vec().unwrap()[40..43], [0.0, 0.0, 1.0]);
}

fn largest_logits(backend: Backend) {
    let mut model = backend.build(rows::Model::builder());
    let descending: [&[f32]; 4] = [
        &[2e4, 3.0, 2.0],
        &[f32::INFINITY, f32::MAX / 2.0, 1e20, 1.0001, 1.0, -1e9, f32::MIN, f32::NEG_INFINITY],
        &[3e-20, 2e-20, 1e-20],
        &[-5.0, -5.00001, -7e4, -7.0001e4],
    ];
    for logits in descending {
        for count in -1..=logits.len() as i64 + 1 {
            let mut wanted = logits.to_vec();
            wanted
                .iter_mut()
                .skip(if count > 0 { count as usize } else { usize::MAX })
                .for_each(|logit| *logit = f32::NEG_INFINITY);
            assert_eq!(model.top(logits, count).unwrap().to_vec().unwrap(), wanted, "top {count}");
        }
    }
}

macro_rules! caches {
    ($($name:ident: $precision:ident, $dtype:ident, $width:literal;)*) => {
        $(#[model(precision = $precision)]
        mod $name {
            use tensorweld::{nn::KvCache, prelude::*};

            const T: Dim = Dim::up_to(80);

            #[init]
            fn init() -> KvCache {
                let cache = KvCache::new((1, 1, 80, $width));
                cache.to_dtype(DType::$dtype);
                cache
            }

            #[forward]
            fn prompt(cache: &KvCache, x: Tensor![f32; 1, 1, T, $width]) -> Tensor {
                cache.attend(Tensor::full((), 0), x, x, x).to_dtype(DType::F32)
            }

            #[forward]
            fn token(cache: &KvCache, x: Tensor![f32; 1, 1, 1, $width], at: Tensor![i64]) -> Tensor {
                cache.attend(at, x, x, x).to_dtype(DType::F32)
            }
        })*

        /// A new sequence does not see what an earlier one has left in the slots beyond it.
        fn used_caches(backend: Backend) {$(
            let mut model = backend.build($name::Model::builder());
            model.prompt([f32::NAN; 80 * $width]).unwrap();
            let prompt = model.prompt([0.5; 3 * $width]).unwrap().to_vec().unwrap();
            assert_close(stringify!($name), &prompt, &[0.5; 3 * $width], 1e-2);
            let token = model.token([0.5; $width], 3).unwrap().to_vec().unwrap();
            assert_close(stringify!($name), &token, &[0.5; $width], 1e-2);
        )*}
    };
}

caches! {
    exact: f32, F32, 64;
    rounded: tf32, F32, 8;
    halved: bf16, BF16, 64;
    halved_odd: bf16, BF16, 6;
}
