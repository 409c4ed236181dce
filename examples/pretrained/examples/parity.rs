//! The Tensorweld side of `parity.py`: runs the four architectures in bf16 on the weights and inputs
//! in a folder, and leaves their results there as little-endian f32.

use std::path::PathBuf;
use std::process::ExitCode;

use tensorweld::{Array, model, models::mappings};
use tensorweld_pretrained::Result;

macro_rules! in_bf16 {
    ($name:ident: $library:ident::$net:ident, $config:literal,
     |$own:ident, $input:ident: [$($declaration:tt)*]| $result:expr) => {
        #[model(precision = bf16)]
        mod $name {
            use tensorweld::models::$library::{Config, $net};
            use tensorweld::prelude::*;

            #[init]
            fn init() -> $net {
                let net = $net::new(Config::from_json(&Json::parse(include_str!($config))));
                net.to_dtype(DType::BF16);
                net
            }

            #[forward]
            fn run($own: &$net, $input: Tensor![$($declaration)*]) -> Tensor {
                $result.to_dtype(DType::F32)
            }
        }
    };
}

in_bf16!(gpt2: gpt::Gpt, "../configs/gpt2.json", |net, ids: [i64; 2, 64]| net.forward(ids));
in_bf16!(minilm: bert::Bert, "../configs/minilm-l6.json", |net, ids: [i64; 2, 64]| net.embed(ids, ids.gt(0)));
in_bf16!(resnet18: resnet::ResNet, "../configs/resnet18.json", |net, x: [f32; 2, 3, 224, 224]| net.forward(x));

#[model(precision = bf16)]
mod smollm2 {
    use tensorweld::models::llama::{Config, Llama};
    use tensorweld::prelude::*;

    #[init]
    fn init() -> Llama {
        let config = Json::parse(include_str!("../configs/smollm2-135m.json"));
        let mut llama = Llama::new(Config::from_json(&config));
        llama.freeze();
        llama.to_dtype(DType::BF16);
        for block in &mut llama.model.layers {
            block.self_attn.q_proj.add_lora(16, 32.0);
            block.self_attn.v_proj.add_lora(16, 32.0);
        }
        llama
    }

    /// The logits, and the adapters' gradients end to end.
    #[train]
    fn run(llama: &Llama, ids: Tensor![i64; 2, 64]) -> (Tensor, Tensor) {
        let logits = llama.forward(ids);
        let grads = logits.flatten(0, 1).cross_entropy(ids.roll(-1, 1).flatten(0, 1)).backward();
        let each = llama.params().into_iter().map(|param| grads.get(param).unwrap().reshape(-1));
        (logits.to_dtype(DType::F32), Tensor::cat(each, 0))
    }
}

#[derive(clap::Parser)]
struct Options {
    folder: PathBuf,
    device: String,
}

fn run(Options { folder, device }: Options) -> Result<()> {
    let (device, file) = (&tensorweld_pretrained::device(&device)?, |name: &str| folder.join(name));
    let write = |name: &str, array: Array<f32>| -> Result<()> {
        let bytes: Vec<u8> = array.to_vec()?.into_iter().flat_map(f32::to_le_bytes).collect();
        Ok(std::fs::write(file(&format!("{name}.f32")), bytes)?)
    };
    let (ids, images) = (std::fs::read(file("ids.i64"))?, std::fs::read(file("images.f32"))?);
    let ids: Vec<i64> = ids.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect();
    let images: Vec<f32> = images.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();

    let builder = gpt2::Model::builder().checkpoint_with(file("gpt2"), &mappings::gpt2());
    write("gpt2", builder.build(device)?.run(&ids)?)?;
    let builder = minilm::Model::builder().checkpoint_with(file("minilm"), &mappings::bert());
    write("minilm", builder.build(device)?.run(&ids)?)?;
    let builder = resnet18::Model::builder().checkpoint(file("resnet18.safetensors"));
    write("resnet18", builder.build(device)?.run(images)?)?;

    let builder =
        smollm2::Model::builder().checkpoint_with(file("smollm2"), &mappings::without_adapters());
    let mut model = builder.build(device)?;
    model.load_with(file("adapters.safetensors"), &mappings::peft_adapters())?;
    let (logits, gradients) = model.run(&ids)?;
    write("smollm2", logits)?;
    write("lora_gradients", gradients)
}

fn main() -> ExitCode {
    tensorweld_pretrained::run(run)
}
