//! Other kinds of convolutional and dense networks.

#[tensorweld::model]
pub mod varied {
    use tensorweld::nn::{
        BatchNorm, Conv1d, Conv2d, ConvOptions, ConvTranspose2d, GroupNorm, LayerNorm, Linear,
        kaiming_uniform,
    };
    use tensorweld::prelude::*;

    /// A convolution that keeps the image's size but for its stride, and a batch norm.
    pub struct Unit {
        pub conv: Conv2d,
        pub norm: BatchNorm,
    }

    impl Unit {
        fn new(inputs: usize, outputs: usize, size: usize, stride: usize, groups: usize) -> Self {
            let options =
                ConvOptions { stride, padding: size / 2, dilation: 1, groups, bias: false };
            Self {
                conv: Conv2d::new(inputs, outputs, size, options),
                norm: BatchNorm::new(outputs),
            }
        }

        fn forward(&self, x: Tensor) -> Tensor {
            self.norm.forward(self.conv.forward(x))
        }
    }

    /// An inverted residual with squeeze-and-excitation.
    pub struct Excited {
        pub expand: Unit,
        pub depthwise: Unit,
        pub squeeze: Linear,
        pub excite: Linear,
        pub project: Unit,
        pub is_residual: bool,
    }

    pub struct Mobile {
        pub stem: Unit,
        pub blocks: Vec<Excited>,
        pub out: Linear,
    }

    impl Mobile {
        pub fn new(expansion: usize) -> Self {
            let (mut blocks, mut inputs) = (Vec::new(), 16);
            for (outputs, size, stride) in
                [(24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (80, 3, 2), (112, 3, 1)]
            {
                let wide = expansion * inputs;
                blocks.push(Excited {
                    expand: Unit::new(inputs, wide, 1, 1, 1),
                    depthwise: Unit::new(wide, wide, size, stride, wide),
                    squeeze: Linear::new(wide, inputs),
                    excite: Linear::new(inputs, wide),
                    project: Unit::new(wide, outputs, 1, 1, 1),
                    is_residual: inputs == outputs,
                });
                inputs = outputs;
            }
            Self { stem: Unit::new(3, 16, 3, 2, 1), blocks, out: Linear::new(inputs, 1000) }
        }

        pub fn loss(&self, images: Tensor, labels: Tensor) -> Tensor {
            let mut x = self.stem.forward(images).hardswish();
            for block in &self.blocks {
                let h = block.depthwise.forward(block.expand.forward(x).hardswish()).hardswish();
                let gate = block.excite.forward(block.squeeze.forward(h.mean([2, 3])).relu());
                let h = block.project.forward(h * gate.sigmoid().unsqueeze(2).unsqueeze(3));
                x = if block.is_residual { x + h } else { h };
            }
            self.out.forward(x.mean([2, 3])).cross_entropy(labels)
        }
    }

    pub struct Bottleneck {
        pub reduce: Unit,
        pub grouped: Unit,
        pub restore: Unit,
        pub skip: Unit,
    }

    pub struct ResNeXt {
        pub stem: Unit,
        pub blocks: Vec<Bottleneck>,
        pub out: Linear,
    }

    impl ResNeXt {
        pub fn new(groups: usize) -> Self {
            let block = |(inputs, width, stride): (usize, usize, usize)| Bottleneck {
                reduce: Unit::new(inputs, width, 1, 1, 1),
                grouped: Unit::new(width, width, 3, stride, groups),
                restore: Unit::new(width, 2 * width, 1, 1, 1),
                skip: Unit::new(inputs, 2 * width, 1, stride, 1),
            };
            let blocks = [(64, 128, 1), (256, 256, 2), (512, 512, 2), (1024, 1024, 2)];
            let blocks = blocks.into_iter().map(block).collect();
            Self { stem: Unit::new(3, 64, 7, 2, 1), blocks, out: Linear::new(2048, 1000) }
        }

        pub fn loss(&self, images: Tensor, labels: Tensor) -> Tensor {
            let mut x = self.stem.forward(images).relu().max_pool2d(3, 2, 1);
            for block in &self.blocks {
                let h = block.grouped.forward(block.reduce.forward(x).relu()).relu();
                x = (block.restore.forward(h) + block.skip.forward(x)).relu();
            }
            self.out.forward(x.mean([2, 3])).cross_entropy(labels)
        }
    }

    /// From images to images, with reflection padding, instance norms and transposed convolutions.
    pub struct Translator {
        pub stem: Conv2d,
        pub down: Vec<Conv2d>,
        pub blocks: Vec<Conv2d>,
        pub up: Vec<ConvTranspose2d>,
        pub out: Conv2d,
    }

    fn instance_norm(x: Tensor) -> Tensor {
        x.group_norm(x.size(1).bound(), None, None, 1e-5)
    }

    fn mirrored(x: Tensor, by: usize) -> Tensor {
        x.pad_reflect(2, by, by).pad_reflect(3, by, by)
    }

    impl Translator {
        pub fn new(width: usize) -> Self {
            let plain = ConvOptions { bias: false, ..Default::default() };
            let strided = ConvOptions { stride: 2, padding: 1, ..plain };
            let widths = [width, 2 * width];
            Self {
                stem: Conv2d::new(3, width, 7, plain),
                down: widths.iter().map(|&n| Conv2d::new(n, 2 * n, 3, strided)).collect(),
                blocks: (0..3).map(|_| Conv2d::new(4 * width, 4 * width, 3, plain)).collect(),
                up: widths
                    .iter()
                    .rev()
                    .map(|&n| ConvTranspose2d::new(2 * n, n, 4, strided))
                    .collect(),
                out: Conv2d::new(width, 3, 7, plain),
            }
        }

        pub fn loss(&self, images: Tensor, wanted: Tensor) -> Tensor {
            let mut x = instance_norm(self.stem.forward(mirrored(images, 3))).relu();
            for conv in &self.down {
                x = instance_norm(conv.forward(x)).relu();
            }
            for conv in &self.blocks {
                x += instance_norm(conv.forward(mirrored(x, 1))).relu();
            }
            for conv in &self.up {
                x = instance_norm(conv.forward(x)).relu();
            }
            self.out.forward(mirrored(x, 3)).tanh().mse_loss(wanted)
        }
    }

    pub struct Mlp {
        pub norm: LayerNorm,
        pub up: Linear,
        pub down: Linear,
    }

    impl Mlp {
        fn new(normed: usize, width: usize, hidden: usize) -> Self {
            let (up, down) = (Linear::new(width, hidden), Linear::new(hidden, width));
            Self { norm: LayerNorm::new(normed), up, down }
        }

        fn forward(&self, x: Tensor) -> Tensor {
            self.down.forward(self.up.forward(x).gelu())
        }
    }

    /// MLPs across an image's 196 patches and across their channels, in turn.
    pub struct MlpMixer {
        pub patch: Conv2d,
        pub blocks: Vec<(Mlp, Mlp)>,
        pub out: Linear,
    }

    impl MlpMixer {
        pub fn new(width: usize) -> Self {
            let block = |_| (Mlp::new(width, 196, width / 2), Mlp::new(width, width, 4 * width));
            Self {
                patch: Conv2d::new(3, width, 16, ConvOptions { stride: 16, ..Default::default() }),
                blocks: (0..4).map(block).collect(),
                out: Linear::new(width, 1000),
            }
        }

        pub fn loss(&self, images: Tensor, labels: Tensor) -> Tensor {
            let mut x = self.patch.forward(images).flatten(2, 3).transpose(1, 2);
            for (patches, channels) in &self.blocks {
                x += patches.forward(patches.norm.forward(x).transpose(1, 2)).transpose(1, 2);
                x += channels.forward(channels.norm.forward(x));
            }
            self.out.forward(x.mean(1)).cross_entropy(labels)
        }
    }

    /// Gated, dilated convolutions of sound.
    pub struct Wave {
        pub stem: Conv1d,
        pub blocks: Vec<(Conv1d, Conv1d)>,
        pub out: Conv1d,
    }

    impl Wave {
        pub fn new(width: usize) -> Self {
            let dilated = |inputs: usize, outputs: usize, by: usize| {
                let options = ConvOptions { padding: by, dilation: by, ..Default::default() };
                Conv1d::new(inputs, outputs, 3, options)
            };
            let block = |by: usize| {
                (
                    dilated(width, 2 * width, by),
                    Conv1d::new(width, width, 1, ConvOptions::default()),
                )
            };
            let blocks = [1, 3, 9, 27, 81, 243].into_iter().map(block).collect();
            Self { stem: dilated(1, width, 1), blocks, out: dilated(width, 1, 1) }
        }

        pub fn loss(&self, sound: Tensor, wanted: Tensor) -> Tensor {
            let mut x = self.stem.forward(sound);
            for (dilated, mix) in &self.blocks {
                let halves = dilated.forward(x).chunk(2, 1);
                x += mix.forward(halves[0].tanh() * halves[1].sigmoid());
            }
            self.out.forward(x).mse_loss(wanted)
        }
    }

    /// Classifies volumes. Every other convolution halves them.
    pub struct Volume {
        pub blocks: Vec<(Param, GroupNorm)>,
        pub out: Linear,
    }

    impl Volume {
        pub fn new(width: usize) -> Self {
            let widths = [1, width, 2 * width, 2 * width, 4 * width, 4 * width];
            let block = |i: usize| {
                let (inputs, outputs) = (widths[i], widths[i + 1]);
                (kaiming_uniform([outputs, inputs, 3, 3, 3]), GroupNorm::new(8, outputs))
            };
            Self { blocks: (0..5).map(block).collect(), out: Linear::new(4 * width, 10) }
        }

        pub fn loss(&self, mut x: Tensor, labels: Tensor) -> Tensor {
            for (i, (filters, norm)) in self.blocks.iter().enumerate() {
                x = norm.forward(x.conv3d(filters.get(), None, 1 + i % 2, 1, 1, 1)).leaky_relu(0.1);
            }
            self.out.forward(x.mean([2, 3, 4])).cross_entropy(labels)
        }
    }
}
