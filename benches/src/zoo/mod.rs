//! Networks as people write them. `peers/zoo_workloads.py` has the same ones in PyTorch.

mod conv_nets;
mod dense_nets;
mod irregular_nets;
mod linear_nets;
mod transformer_nets;
mod varied_nets;

pub use conv_nets::convolutional;
pub use dense_nets::dense;
pub use irregular_nets::irregular;
pub use linear_nets::linear;
pub use transformer_nets::transformers;
pub use varied_nets::varied;

/// Hands `$apply` the training workloads of a kind of device. Each has its precision, its network,
/// the two arguments of that network's `loss`, and the bound of any integers in them.
#[macro_export]
macro_rules! with_zoo {
    (gpu, $apply:ident) => {
        $apply! {
            vit: bf16, transformers::Vit(6), [f32; 128, 3, 224, 224], [i64; 128], 1000;
            vit_tf32: tf32, transformers::Vit(6), [f32; 64, 3, 224, 224], [i64; 64], 1000;
            vit_f32: f32, transformers::Vit(6), [f32; 32, 3, 224, 224], [i64; 32], 1000;
            resnet50: bf16, convolutional::ResNet(50), [f32; 64, 3, 224, 224], [i64; 64], 1000;
            unet: bf16, convolutional::Unet(3), [f32; 32, 3, 64, 64], [f32; 32, 3, 64, 64], 0;
            convnext: bf16, convolutional::ConvNext(3), [f32; 64, 3, 224, 224], [i64; 64], 1000;
            llama: bf16, transformers::Llama(4, 2048, 4, 5632, 32000), [i64; 2, 4096], [i64; 2, 4096], 32000;
            window: bf16, transformers::Masked(Some(512)), [i64; 2, 4096], [i64; 2, 4096], 512;
            packed: bf16, transformers::Masked(None), [i64; 2, 4096], [i64; 2, 4096], 512;
            moe: bf16, irregular::Moe(1024), [f32; 16384, 1024], [f32; 16384, 1024], 0;
            lstm: tf32, irregular::Recurrent(512), [f32; 64, 256, 512], [f32; 64, 256, 512], 0;
            mingru: bf16, irregular::MinGru(1024), [f32; 8, 2048, 1024], [f32; 8, 2048, 1024], 0;
            mamba2: bf16, linear::Mamba(1024), [f32; 8, 2048, 1024], [f32; 8, 2048, 1024], 0;
            delta: bf16, linear::Delta(1024), [f32; 8, 2048, 1024], [f32; 8, 2048, 1024], 0;
            gnn: tf32, irregular::Gnn(128), [f32; 100000, 128], [i64; 2, 1000000], 100000;
            mobile: bf16, varied::Mobile(4), [f32; 128, 3, 192, 192], [i64; 128], 1000;
            resnext: bf16, varied::ResNeXt(32), [f32; 64, 3, 224, 224], [i64; 64], 1000;
            translator: tf32, varied::Translator(48), [f32; 16, 3, 128, 128], [f32; 16, 3, 128, 128], 0;
            mlp_mixer: bf16, varied::MlpMixer(512), [f32; 96, 3, 224, 224], [i64; 96], 1000;
            wave: bf16, varied::Wave(96), [f32; 12, 1, 16000], [f32; 12, 1, 16000], 0;
            volume: bf16, varied::Volume(32), [f32; 8, 1, 48, 64, 64], [i64; 8], 10;
            densenet: bf16, dense::DenseNet(24), [f32; 96, 3, 96, 96], [i64; 96], 200;
            segmenter: tf32, dense::Segmenter(192), [f32; 12, 3, 320, 320], [i64; 12, 320, 320], 21;
            upscaler: f32, dense::Upscaler(64), [f32; 16, 3, 48, 48], [f32; 16, 3, 96, 96], 0;
            tabular: f32, dense::Tabular(300), [f32; 3000, 213], [i64; 3000], 7;
        }
    };
    (cpu, $apply:ident) => {
        $apply! {
            vit: f32, transformers::Vit(6), [f32; 2, 3, 224, 224], [i64; 2], 1000;
            resnet50: f32, convolutional::ResNet(50), [f32; 4, 3, 128, 128], [i64; 4], 1000;
            unet: f32, convolutional::Unet(3), [f32; 1, 3, 64, 64], [f32; 1, 3, 64, 64], 0;
            convnext: f32, convolutional::ConvNext(3), [f32; 2, 3, 224, 224], [i64; 2], 1000;
            llama: f32, transformers::Llama(4, 512, 2, 1408, 8000), [i64; 1, 512], [i64; 1, 512], 8000;
            window: f32, transformers::Masked(Some(512)), [i64; 1, 1024], [i64; 1, 1024], 512;
            packed: f32, transformers::Masked(None), [i64; 1, 1024], [i64; 1, 1024], 512;
            moe: f32, irregular::Moe(256), [f32; 512, 256], [f32; 512, 256], 0;
            lstm: f32, irregular::Recurrent(512), [f32; 4, 256, 512], [f32; 4, 256, 512], 0;
            mingru: f32, irregular::MinGru(1024), [f32; 1, 2048, 1024], [f32; 1, 2048, 1024], 0;
            mamba2: f32, linear::Mamba(512), [f32; 1, 1024, 512], [f32; 1, 1024, 512], 0;
            delta: f32, linear::Delta(512), [f32; 1, 1024, 512], [f32; 1, 1024, 512], 0;
            gnn: f32, irregular::Gnn(128), [f32; 10000, 128], [i64; 2, 100000], 10000;
            mobile: f32, varied::Mobile(4), [f32; 4, 3, 192, 192], [i64; 4], 1000;
        }
    };
}
