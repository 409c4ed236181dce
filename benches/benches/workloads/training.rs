//! The training workloads.

workload!(head if any(feature = "cpu", feature = "gpu"), tf32 {
    use tensorweld::optim::AdamW;
    use tensorweld_benches::model::{Head, head, head_step, trainable};

    #[init]
    fn init() -> (Head, AdamW) {
        trainable(head())
    }

    #[train]
    fn step(net: &Head, optimizer: &AdamW, x: Tensor![f32; 64, 768], y: Tensor![f32; 64, 1]) -> Tensor {
        head_step(net, optimizer, x, y)
    }
} |model, data| {
    let (x, y) = (data.f32(&[64, 768])?, data.f32(&[64, 1])?);
    Running::training(model, move |model| model.step(&x, &y))
});

macro_rules! language_model {
    ($name:ident if $built:meta, $precision:ident, $net:ident, $new:ident($config:ident), $step:ident, $batch:tt) => {
        workload!($name if $built, $precision {
            use tensorweld::optim::AdamW;
            use tensorweld_benches::model::{$config, $net, $new, $step, trainable};

            const T: usize = $config.context;

            #[init]
            fn init() -> ($net, AdamW) {
                trainable($new($config))
            }

            #[train]
            fn step(net: &$net, optimizer: &AdamW, ids: Tensor![i64; $batch, T], targets: Tensor![i64; $batch, T]) -> Tensor {
                $step(net, optimizer, ids, targets)
            }
        } |model, data| {
            let config = tensorweld_benches::model::$config;
            let mut ids = || data.ids(&[$batch, config.context], config.vocab);
            let (ids, targets) = (ids()?, ids()?);
            Running::training(model, move |model| model.step(&ids, &targets))
        });
    };
}

language_model!(gpt_mini_cpu if feature = "cpu", f32, Gpt, gpt(GPT_MINI), gpt_step, 2);
language_model!(gpt_mini if feature = "gpu", bf16, Gpt, gpt(GPT_MINI), gpt_step, 64);
language_model!(gpt2 if feature = "gpu", bf16, Gpt, gpt(GPT2), gpt_step, 16);
language_model!(gpt_deep if feature = "untuned", bf16, Gpt, gpt(GPT_DEEP), gpt_step, 24);
language_model!(gpt_odd if feature = "untuned", bf16, Gpt, gpt(GPT_ODD), gpt_step, 13);
language_model!(gpt_gated if feature = "untuned", bf16, Gated, gated(GPT_GATED), gated_step, 20);

macro_rules! mixer {
    ($name:ident if $built:meta, $dtype:ident, [$batch:tt, $length:tt, $width:tt]) => {
        workload!($name if $built, f32 {
            use tensorweld_benches::model::mixer;

            #[forward]
            fn step(
                x: Tensor![$dtype; $batch, $length, $width],
                gate: Tensor![$dtype; $batch, $length, $width],
                scale: Tensor![f32; $width],
                taps: Tensor![f32; 4, $width],
                upstream: Tensor![$dtype; $batch, $length, $width],
            ) -> (Tensor, Tensor, Tensor, Tensor, Tensor) {
                mixer(x, gate, scale, taps, upstream)
            }
        } |model, data| {
            let shape = [$batch, $length, $width];
            let (x, gate) = (data.$dtype(&shape)?, data.$dtype(&shape)?);
            let (scale, taps) = (data.f32(&[$width])?, data.f32(&[4, $width])?);
            let upstream = data.$dtype(&shape)?;
            let step = move |model: &mut compiled::Model| model.step(&x, &gate, &scale, &taps, &upstream);
            Running::new(model, step, |(out, dx, d_gate, d_scale, d_taps)| {
                let large = [sample("out", &out)?, sample("dx", &dx)?, sample("d_gate", &d_gate)?];
                let small = [sample("d_scale", &d_scale)?, sample("d_taps", &d_taps)?];
                Ok(large.into_iter().chain(small).collect())
            })
        });
    };
}

mixer!(mixer_cpu if feature = "cpu", f32, [1, 1024, 1024]);
mixer!(mixer if feature = "gpu", bf16, [8, 2048, 2048]);
