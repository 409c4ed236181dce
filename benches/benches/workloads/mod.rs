//! Each workload as a compiled model. On the CPU everything is f32 and batches are small.

// A build may leave out every workload of a kind.
#![allow(unused_macros)]

use tensorweld::Device;
use tensorweld_benches::{Data, Outcome, Workload};

/// Makes the model and its inputs. With the flag, a GPU uses the portable tier.
pub type Start = fn(&Device, bool, &mut Data) -> Outcome<Box<dyn Workload>>;

/// What can run on this kind of device, of what was built.
pub fn available(device: &Device) -> Vec<(&'static str, Start)> {
    macro_rules! table {
        ($($feature:literal: $($name:literal => $module:ident::$workload:ident),*;)*) => {
            &[$($(#[cfg(feature = $feature)] ($feature, $name, $module::$workload::start),)*)*]
        };
    }
    let all: &[(&str, &str, Start)] = table! {
        "cpu": "head" => training::head, "gpt-mini" => training::gpt_mini_cpu,
            "mixer" => training::mixer_cpu;
        "gpu": "head" => training::head, "gpt-mini" => training::gpt_mini, "gpt2" => training::gpt2,
            "mixer" => training::mixer;
        "cpu-serving": "lora" => serving::lora_cpu, "decode-135m" => serving::decode_cpu,
            "encoder" => serving::encoder_cpu, "resnet18" => serving::resnet_cpu;
        "gpu-serving": "lora" => serving::lora, "decode-135m" => serving::decode_135m,
            "decode-1b" => serving::decode_1b, "encoder" => serving::encoder,
            "resnet18" => serving::resnet;
        "cpu-zoo": "serve" => zoo::serve_cpu, "nucleus" => zoo::nucleus;
        "gpu-zoo": "serve" => zoo::serve, "nucleus" => zoo::nucleus, "fixed_1" => zoo::fixed_1,
            "fixed_100" => zoo::fixed_100, "bounded_1" => zoo::bounded_1, "bounded_100" => zoo::bounded_100;
        "untuned": "gpt-deep" => training::gpt_deep, "gpt-odd" => training::gpt_odd,
            "gpt-gated" => training::gpt_gated;
        "extras": "prefill" => serving::prefill, "decode-batch" => serving::decode_batch,
            "decode-far" => serving::decode_far, "decode-int8" => serving::decode_int8,
            "decode-int4" => serving::decode_int4;
    };
    let trained: &[(&str, &[(&str, Start)])] = &[
        #[cfg(feature = "cpu-zoo")]
        ("cpu", zoo::cpu::TRAINED),
        #[cfg(feature = "gpu-zoo")]
        ("gpu", zoo::gpu::TRAINED),
    ];
    let trained = trained
        .iter()
        .flat_map(|&(set, all)| all.iter().map(move |&(name, start)| (set, name, start)));
    let suits = |set: &str| set.starts_with("cpu") == (*device == Device::cpu());
    all.iter()
        .copied()
        .chain(trained)
        .filter(|(set, ..)| suits(set))
        .map(|(_, name, start)| (name, start))
        .collect()
}

/// A module with a model and its [`Start`], whose body makes a `Running` of `$model`.
macro_rules! workload {
    ($name:ident if $built:meta, $precision:ident { $($items:tt)* } |$model:ident, $data:ident| $body:block) => {
        #[cfg($built)]
        pub mod $name {
            use tensorweld_benches::*;

            #[tensorweld::model(precision = $precision)]
            pub mod compiled {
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

pub mod serving;
mod training;
mod zoo;
