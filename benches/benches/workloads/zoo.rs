//! The zoo's networks, each trained by AdamW or run as a server would.

/// Adam's first steps magnify rounding, so later losses say little.
#[cfg(any(feature = "cpu-zoo", feature = "gpu-zoo"))]
const CHECKED_STEPS: usize = 4;

macro_rules! input {
    ($data:ident, [f32; $($size:tt),*], $below:tt) => { $data.f32(&[$($size),*])? };
    ($data:ident, [i64; $($size:tt),*], $below:tt) => { $data.ids(&[$($size),*], $below)? };
}

macro_rules! trained {
    ($($name:ident: $precision:ident, $library:ident::$net:ident $arguments:tt, [$($x:tt)*], [$($y:tt)*], $below:tt;)*) => {
        pub const TRAINED: &[(&str, crate::workloads::Start)] = &[$((stringify!($name), $name::start)),*];

        $(workload!($name if all(), $precision {
            use tensorweld::optim::AdamW;
            use tensorweld_benches::model::trainable;
            use tensorweld_benches::zoo::$library::$net;

            #[init]
            fn init() -> ($net, AdamW) {
                trainable($net::new $arguments)
            }

            #[train]
            fn step(net: &$net, optimizer: &AdamW, x: Tensor![$($x)*], y: Tensor![$($y)*]) -> Tensor {
                let loss = net.loss(x, y).to_dtype(DType::F32);
                optimizer.step(loss.backward(), 3e-4);
                loss
            }
        } |model, data| {
            let (x, y) = (input!(data, [$($x)*], $below), input!(data, [$($y)*], $below));
            Running::training(model, move |model| model.step(&x, &y)).checked_by(super::super::CHECKED_STEPS)
        });)*
    };
}

#[cfg(feature = "cpu-zoo")]
pub mod cpu {
    tensorweld_benches::with_zoo!(cpu, trained);
}

#[cfg(feature = "gpu-zoo")]
pub mod gpu {
    tensorweld_benches::with_zoo!(gpu, trained);
}

/// One token for each sequence, at the last place of its cache.
macro_rules! serve {
    ($name:ident if $built:meta, $dtype:ident, [$layers:tt, $width:tt, $kv_heads:tt, $hidden:tt, $vocab:tt], [$batch:tt, $capacity:tt]) => {
        workload!($name if $built, f32 {
            use tensorweld_benches::zoo::transformers::{Llama, Server};

            #[init]
            fn init() -> Server {
                Server::new(Llama::new($layers, $width, $kv_heads, $hidden, $vocab), DType::$dtype, $batch, $capacity)
            }

            #[forward]
            fn step(server: &Server, ids: Tensor![i64; $batch, 1], position: Tensor![i64]) -> (Tensor, Tensor) {
                server.next(ids, position)
            }
        } |model, data| {
            let (ids, position) = (data.ids(&[$batch, 1], $vocab)?, data.position($capacity - 1)?);
            let step = move |model: &mut compiled::Model| model.step(&ids, &position);
            Running::new(model, step, |(_, logits)| Ok([sample("logits", &logits)?].into()))
        });
    };
}

serve!(serve if feature = "gpu-zoo", BF16, [8, 3072, 8, 8192, 128256], [32, 2048]);
serve!(serve_cpu if feature = "cpu-zoo", F32, [4, 1024, 2, 2816, 32000], [8, 512]);

workload!(nucleus if any(feature = "cpu-zoo", feature = "gpu-zoo"), f32 {
    #[init]
    fn init() -> Param {
        Param::new(Tensor::zeros(128256))
    }

    fn likeliest(bias: &Param, logits: Tensor) -> Tensor {
        (logits * 4.0 + bias.get()).keep_top_p(0.9, 1.0)
    }

    #[forward]
    fn step(bias: &Param, logits: Tensor![f32; 32, 128256]) -> Tensor {
        likeliest(bias, logits).sample(1.0)
    }

    /// A draw cannot be compared with PyTorch's, but how many tokens it is drawn from can.
    #[forward]
    fn candidates(bias: &Param, logits: Tensor![f32; 32, 128256]) -> Tensor {
        likeliest(bias, logits).gt(f64::NEG_INFINITY).to_dtype(DType::F32).sum(1)
    }
} |model, data| {
    let (mut model, logits) = (model, data.f32(&[32, 128256])?);
    let candidates = model.candidates(&logits)?;
    let step = move |model: &mut compiled::Model| model.step(&logits).map(|_| candidates.clone());
    Running::new(model, step, |candidates| Ok([sample("candidates", &candidates)?].into()))
});

/// One small call to four layers of Llama, whose sizes are constants or have generous bounds.
macro_rules! sized {
    ($name:ident, $kind:ident, [$batch:expr, $length:expr], $tokens:tt) => {
        workload!($name if feature = "gpu-zoo", f32 {
            use tensorweld_benches::zoo::transformers::Llama;

            const B: $kind = $batch;
            const T: $kind = $length;

            #[init]
            fn init() -> Llama {
                let llama = Llama::new(4, 2048, 4, 5632, 32000);
                llama.to_dtype(DType::BF16);
                llama
            }

            #[forward]
            fn step(llama: &Llama, ids: Tensor![i64; B, T]) -> (Tensor, Tensor) {
                let hidden = llama.net.hidden(ids);
                (hidden.to_dtype(DType::F32).square().mean_all(), hidden)
            }
        } |model, data| {
            let ids = data.ids(&[1, $tokens], 32000)?;
            let step = move |model: &mut compiled::Model| model.step(&ids);
            Running::new(model, step, |(_, hidden)| Ok([sample("hidden", &hidden)?].into()))
        });
    };
}

sized!(fixed_1, usize, [1, 1], 1);
sized!(fixed_100, usize, [1, 100], 100);
sized!(bounded_1, Dim, [Dim::up_to(64), Dim::up_to(2048)], 1);
sized!(bounded_100, Dim, [Dim::up_to(64), Dim::up_to(2048)], 100);
