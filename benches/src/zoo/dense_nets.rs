//! Networks that join many branches, make an image's every pixel, or read tables.

#[tensorweld::model]
pub mod dense {
    use tensorweld::nn::{BatchNorm, Conv2d, ConvOptions, Linear};
    use tensorweld::prelude::*;

    /// Keeps the image's size but for its stride.
    fn conv(inputs: usize, outputs: usize, size: usize, stride: usize, dilation: usize) -> Conv2d {
        let padding = size / 2 * dilation;
        let options = ConvOptions { stride, padding, dilation, ..Default::default() };
        Conv2d::new(inputs, outputs, size, options)
    }

    /// A batch norm and a ReLU, and then a convolution.
    pub struct Preactivated {
        pub norm: BatchNorm,
        pub conv: Conv2d,
    }

    impl Preactivated {
        fn new(inputs: usize, outputs: usize, size: usize, dilation: usize) -> Self {
            Self { norm: BatchNorm::new(inputs), conv: conv(inputs, outputs, size, 1, dilation) }
        }

        fn forward(&self, x: Tensor) -> Tensor {
            self.conv.forward(self.norm.forward(x).relu())
        }
    }

    pub struct Stage {
        pub layers: Vec<(Preactivated, Preactivated)>,
        pub transition: Preactivated,
    }

    /// Each layer reads all the earlier ones' channels.
    pub struct DenseNet {
        pub stem: Conv2d,
        pub stages: Vec<Stage>,
        pub out: Linear,
    }

    impl DenseNet {
        pub fn new(growth: usize) -> Self {
            let layer = |i: usize| {
                let narrow = Preactivated::new((4 + i) * growth, 4 * growth, 1, 1);
                (narrow, Preactivated::new(4 * growth, growth, 3, 1))
            };
            let stage = |_| Stage {
                layers: (0..4).map(layer).collect(),
                transition: Preactivated::new(8 * growth, 4 * growth, 1, 1),
            };
            let stages = (0..2).map(stage).collect();
            Self { stem: conv(3, 4 * growth, 5, 2, 1), stages, out: Linear::new(4 * growth, 200) }
        }

        pub fn loss(&self, images: Tensor, labels: Tensor) -> Tensor {
            let mut x = self.stem.forward(images);
            for stage in &self.stages {
                for (narrow, wide) in &stage.layers {
                    x = Tensor::cat([x, wide.forward(narrow.forward(x))], 1);
                }
                x = stage.transition.forward(x).avg_pool2d(2, 2, 0);
            }
            self.out.forward(x.mean([2, 3])).cross_entropy(labels)
        }
    }

    /// Labels pixels, by dilated convolutions side by side and bilinear upsampling.
    pub struct Segmenter {
        pub down: Vec<Conv2d>,
        pub branches: Vec<Preactivated>,
        pub join: Preactivated,
        pub out: Preactivated,
    }

    impl Segmenter {
        pub fn new(width: usize) -> Self {
            let steps = [(3, width / 4), (width / 4, width / 2), (width / 2, width)];
            let branch = |by: usize| Preactivated::new(width, width / 2, 3, by);
            Self {
                down: steps.into_iter().map(|(from, to)| conv(from, to, 3, 2, 1)).collect(),
                branches: [1, 4, 8].into_iter().map(branch).collect(),
                join: Preactivated::new(3 * width / 2, width, 1, 1),
                out: Preactivated::new(width, 21, 1, 1),
            }
        }

        pub fn loss(&self, images: Tensor, labels: Tensor) -> Tensor {
            let x = self.down.iter().fold(images, |x, conv| conv.forward(x).relu());
            let joined = Tensor::cat(self.branches.iter().map(|branch| branch.forward(x)), 1);
            let scores = self.out.forward(self.join.forward(joined));
            let scores = scores.upsample_bilinear2d((images.size(2), images.size(3)), false);
            scores.cross_entropy(labels)
        }
    }

    /// Doubles an image's size, by residual blocks and a pixel shuffle.
    pub struct Upscaler {
        pub stem: Conv2d,
        pub blocks: Vec<(Conv2d, Conv2d)>,
        pub spread: Conv2d,
        pub out: Conv2d,
    }

    impl Upscaler {
        pub fn new(width: usize) -> Self {
            let plain = |inputs: usize, outputs: usize| conv(inputs, outputs, 3, 1, 1);
            Self {
                stem: plain(3, width),
                blocks: (0..4).map(|_| (plain(width, width), plain(width, width))).collect(),
                spread: plain(width, 4 * width),
                out: plain(width, 3),
            }
        }

        pub fn loss(&self, images: Tensor, wanted: Tensor) -> Tensor {
            let mut x = self.stem.forward(images);
            for (first, second) in &self.blocks {
                x += second.forward(first.forward(x).relu()) * 0.1;
            }
            let cells = self.spread.forward(x).unflatten(1, (x.size(1), 2, 2));
            let shuffled = cells.permute([0, 1, 4, 2, 5, 3]).flatten(4, 5).flatten(2, 3);
            self.out.forward(shuffled).l1_loss(wanted)
        }
    }

    pub struct Gated {
        pub norm: BatchNorm,
        pub up: Linear,
        pub down: Linear,
    }

    /// Classifies rows of 213 features, by residual blocks of gated linear units.
    pub struct Tabular {
        pub stem: Linear,
        pub blocks: Vec<Gated>,
        pub out: Linear,
    }

    impl Tabular {
        pub fn new(width: usize) -> Self {
            let block = |_| Gated {
                norm: BatchNorm::new(width),
                up: Linear::new(width, 4 * width),
                down: Linear::new(2 * width, width),
            };
            let blocks = (0..5).map(block).collect();
            Self { stem: Linear::new(213, width), blocks, out: Linear::new(width, 7) }
        }

        pub fn loss(&self, rows: Tensor, labels: Tensor) -> Tensor {
            let mut x = self.stem.forward(rows);
            for block in &self.blocks {
                x += block.down.forward(block.up.forward(block.norm.forward(x)).glu(1));
            }
            self.out.forward(x).cross_entropy(labels)
        }
    }
}
