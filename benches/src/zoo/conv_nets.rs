//! Networks of convolutions.

#[tensorweld::model]
pub mod convolutional {
    use tensorweld::models::resnet;
    use tensorweld::nn::{Conv2d, ConvOptions, GroupNorm, LayerNorm, Linear};
    use tensorweld::prelude::*;

    fn conv(inputs: usize, outputs: usize, size: usize, stride: usize, padding: usize) -> Conv2d {
        Conv2d::new(inputs, outputs, size, ConvOptions { stride, padding, ..Default::default() })
    }

    pub struct ResNet {
        pub net: resnet::ResNet,
    }

    impl ResNet {
        pub fn new(depth: usize) -> Self {
            Self { net: resnet::ResNet::new(resnet::Config::standard(depth, 1000)) }
        }

        pub fn loss(&self, images: Tensor, labels: Tensor) -> Tensor {
            self.net.forward(images).cross_entropy(labels)
        }
    }

    pub struct Residual {
        pub norm1: GroupNorm,
        pub conv1: Conv2d,
        pub norm2: GroupNorm,
        pub conv2: Conv2d,
        pub skip: Conv2d,
    }

    impl Residual {
        fn new(inputs: usize, outputs: usize) -> Self {
            Self {
                norm1: GroupNorm::new(32, inputs),
                conv1: conv(inputs, outputs, 3, 1, 1),
                norm2: GroupNorm::new(32, outputs),
                conv2: conv(outputs, outputs, 3, 1, 1),
                skip: conv(inputs, outputs, 1, 1, 0),
            }
        }

        fn forward(&self, x: Tensor) -> Tensor {
            let h = self.conv1.forward(self.norm1.forward(x).silu());
            self.conv2.forward(self.norm2.forward(h).silu()) + self.skip.forward(x)
        }
    }

    pub struct Unet {
        pub stem: Conv2d,
        pub fine: Residual,
        pub down: Conv2d,
        pub coarse: Residual,
        pub joined: Residual,
        pub out: Conv2d,
    }

    impl Unet {
        pub fn new(channels: usize) -> Self {
            Self {
                stem: conv(channels, 128, 3, 1, 1),
                fine: Residual::new(128, 128),
                down: conv(128, 128, 3, 2, 1),
                coarse: Residual::new(128, 256),
                joined: Residual::new(384, 128),
                out: conv(128, channels, 3, 1, 1),
            }
        }

        pub fn loss(&self, images: Tensor, noise: Tensor) -> Tensor {
            let fine = self.fine.forward(self.stem.forward(images));
            let coarse = self.coarse.forward(self.down.forward(fine)).upsample_nearest2d((64, 64));
            self.out.forward(self.joined.forward(Tensor::cat([coarse, fine], 1))).mse_loss(noise)
        }
    }

    pub struct Inverted {
        pub depthwise: Conv2d,
        pub norm: LayerNorm,
        pub up: Linear,
        pub down: Linear,
    }

    pub struct ConvNext {
        pub stem: Conv2d,
        pub blocks: Vec<Inverted>,
        pub out: Linear,
    }

    impl ConvNext {
        pub fn new(blocks: usize) -> Self {
            let options = ConvOptions { padding: 3, groups: 96, ..Default::default() };
            let block = |_| Inverted {
                depthwise: Conv2d::new(96, 96, 7, options),
                norm: LayerNorm::new(96),
                up: Linear::new(96, 384),
                down: Linear::new(384, 96),
            };
            let blocks = (0..blocks).map(block).collect();
            Self { stem: conv(3, 96, 4, 4, 0), blocks, out: Linear::new(96, 1000) }
        }

        pub fn loss(&self, images: Tensor, labels: Tensor) -> Tensor {
            let mut x = self.stem.forward(images);
            for block in &self.blocks {
                let h = block.norm.forward(block.depthwise.forward(x).movedim(1, -1));
                x += block.down.forward(block.up.forward(h).gelu()).movedim(-1, 1);
            }
            self.out.forward(x.mean([2, 3])).cross_entropy(labels)
        }
    }
}
