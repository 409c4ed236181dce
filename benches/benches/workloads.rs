//! Each workload as a compiled model. On the CPU everything is f32 and batches are small.

use tensorweld::Device;
use tensorweld_benches::{Data, Outcome, Workload};

/// Makes the model and its inputs. With the flag, a GPU uses the portable tier.
pub type Start = fn(&Device, bool, &mut Data) -> Outcome<Box<dyn Workload>>;

/// What can run on this kind of device, of what was built.
pub fn available(device: &Device) -> Vec<(&'static str, Start)> {
    let all: &[(bool, &str, Start)] = &[
        #[cfg(feature = "cpu")]
        (true, "head", head::start),
        #[cfg(feature = "cpu")]
        (true, "gpt-mini", gpt_mini_cpu::start),
        #[cfg(feature = "cpu")]
        (true, "mixer", mixer_cpu::start),
        #[cfg(feature = "gpu")]
        (false, "head", head::start),
        #[cfg(feature = "gpu")]
        (false, "gpt-mini", gpt_mini::start),
        #[cfg(feature = "gpu")]
        (false, "gpt2", gpt2::start),
        #[cfg(feature = "gpu")]
        (false, "mixer", mixer::start),
        #[cfg(feature = "untuned")]
        (false, "gpt-deep", gpt_deep::start),
        #[cfg(feature = "untuned")]
        (false, "gpt-odd", gpt_odd::start),
        #[cfg(feature = "untuned")]
        (false, "gpt-gated", gpt_gated::start),
    ];
    let suitable = all.iter().filter(|(on_cpu, ..)| *on_cpu == (*device == Device::cpu()));
    suitable.map(|&(_, name, start)| (name, start)).collect()
}

/// A module with a model and its [`Start`], whose body makes a `Running` of `$model`.
macro_rules! workload {
    ($name:ident if $built:meta, $precision:ident { $($items:tt)* } |$model:ident, $data:ident| $body:block) => {
        #[cfg($built)]
        mod $name {
            use tensorweld_benches::{Data, Outcome, Running, Workload};

            #[tensorweld::model(precision = $precision)]
            mod compiled {
                use tensorweld::prelude::*;
                $($items)*
            }

            pub fn start(device: &tensorweld::Device, portable: bool, $data: &mut Data) -> Outcome<Box<dyn Workload>> {
                let $model = compiled::Model::builder().portable_tier(portable).build(device)?;
                Ok(Box::new($body))
            }
        }
    };
}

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
            Running::mixing(model, move |model| model.step(&x, &gate, &scale, &taps, &upstream))
        });
    };
}

mixer!(mixer_cpu if feature = "cpu", f32, [1, 1024, 1024]);
mixer!(mixer if feature = "gpu", bf16, [8, 2048, 2048]);
