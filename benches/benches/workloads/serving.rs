//! The workloads of published models: fine-tuning, decoding, embedding and classifying.

macro_rules! lora {
    ($name:ident if $built:meta, $precision:ident, $dtype:ident, [$batch:tt, $length:tt]) => {
        workload!($name if $built, $precision {
            use tensorweld::models::llama::Llama;
            use tensorweld::optim::AdamW;
            use tensorweld_benches::model::{descend, trainable};
            use tensorweld_benches::serving::adapted;

            #[init]
            fn init() -> (Llama, AdamW) {
                trainable(adapted(DType::$dtype))
            }

            #[train]
            fn step(
                net: &Llama,
                optimizer: &AdamW,
                ids: Tensor![i64; $batch, $length],
                targets: Tensor![i64; $batch, $length],
            ) -> Tensor {
                descend(net.loss(ids, targets), optimizer)
            }
        } |model, data| {
            let mut ids = || data.ids(&[$batch, $length], serving::SMOL_135M.vocab);
            let (ids, targets) = (ids()?, ids()?);
            Running::training(model, move |model| model.step(&ids, &targets))
        });
    };
}

lora!(lora_cpu if feature = "cpu-serving", f32, F32, [1, 128]);
lora!(lora if feature = "gpu-serving", bf16, BF16, [4, 512]);

/// `$declared` is the length in the model, and `$length` that which it is called with.
macro_rules! decode {
    (
        $name:ident if $built:meta, $config:ident, $dtype:ident,
        [$batch:tt, $length:tt as $declared:ident] at $start:tt of $capacity:tt $(, $quantization:ident)?
    ) => {
        workload!($name if $built, f32 {
            use tensorweld_benches::serving::{$config, $declared, Decoder};

            #[init]
            fn init() -> Decoder {
                Decoder::new($config, DType::$dtype, $batch, $capacity)
                    $(.quantized(Quantization::$quantization))?
            }

            #[forward]
            fn step(decoder: &Decoder, ids: Tensor![i64; $batch, $declared], start: Tensor![i64]) -> (Tensor, Tensor) {
                decoder.next(ids, start)
            }
        } |model, data| {
            let mut ids = data.ids(&[$batch, $length], serving::$config.vocab)?;
            let start = data.position($start)?;
            let step = move |model: &mut compiled::Model| {
                let (next, logits) = model.step(&ids, &start)?;
                if next.shape() == ids.shape() {
                    ids = next.clone();
                }
                Ok((next, logits))
            };
            Running::new(model, step, |(next, logits)| {
                let all = logits.to_vec()?;
                let rows = all.chunks(serving::$config.vocab).zip(next.to_vec()?);
                let chosen = rows.map(|(row, token)| Into::<f32>::into(row[token as usize])).collect();
                Ok([sample("logits", &logits)?, ("chosen".to_owned(), chosen)].into())
            })
        });
    };
}

decode!(decode_cpu if feature = "cpu-serving", SMOL_135M, F32, [1, 1 as ONE] at 512 of 1024);
decode!(decode_135m if feature = "gpu-serving", SMOL_135M, BF16, [1, 1 as ONE] at 512 of 1024);
decode!(decode_1b if feature = "gpu-serving", LLAMA_1B, BF16, [1, 1 as ONE] at 512 of 1024);
decode!(decode_int8 if feature = "extras", LLAMA_1B, BF16, [1, 1 as ONE] at 512 of 1024, Int8);
decode!(decode_int4 if feature = "extras", LLAMA_1B, BF16, [1, 1 as ONE] at 512 of 1024, Int4);
decode!(decode_batch if feature = "extras", SMOL_135M, BF16, [8, 1 as ONE] at 512 of 1024);
decode!(decode_far if feature = "extras", SMOL_135M, BF16, [1, 1 as ONE] at 4000 of 4096);
decode!(prefill if feature = "extras", SMOL_135M, BF16, [1, 512 as PROMPT] at 0 of 1024);

macro_rules! encoder {
    ($name:ident if $built:meta, $dtype:ident, $batch:tt) => {
        workload!($name if $built, f32 {
            use tensorweld::models::bert::Bert;
            use tensorweld_benches::serving::{MINILM, stored_as};

            #[init]
            fn init() -> Bert {
                stored_as(DType::$dtype, Bert::new(MINILM))
            }

            #[forward]
            fn step(net: &Bert, ids: Tensor![i64; $batch, 128], keep: Tensor![bool; $batch, 128]) -> Tensor {
                net.embed(ids, keep)
            }
        } |model, data| {
            let ids = data.ids(&[$batch, 128], serving::MINILM.vocab)?;
            let keep = data.unpadded([$batch, 128])?;
            let step = move |model: &mut compiled::Model| model.step(&ids, &keep);
            Running::new(model, step, |embeddings| Ok([sample("embeddings", &embeddings)?].into()))
        });
    };
}

encoder!(encoder_cpu if feature = "cpu-serving", F32, 8);
encoder!(encoder if feature = "gpu-serving", BF16, 32);

/// Images have their channels last, as the peers' do.
macro_rules! resnet {
    ($name:ident if $built:meta, $element:ident, $dtype:ident, $batch:tt) => {
        workload!($name if $built, f32 {
            use tensorweld::models::resnet::ResNet;
            use tensorweld_benches::serving::resnet18;

            #[init]
            fn init() -> ResNet {
                resnet18(DType::$dtype)
            }

            #[forward]
            fn step(net: &ResNet, images: Tensor![$element; $batch, 224, 224, 3]) -> Tensor {
                net.forward(images.permute([0, 3, 1, 2]))
            }
        } |model, data| {
            let images = data.$element(&[$batch, 224, 224, 3])?;
            let step = move |model: &mut compiled::Model| model.step(&images);
            Running::new(model, step, |logits| Ok([sample("logits", &logits)?].into()))
        });
    };
}

resnet!(resnet_cpu if feature = "cpu-serving", f32, F32, 2);
resnet!(resnet if feature = "gpu-serving", bf16, BF16, 32);
