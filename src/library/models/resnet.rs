/// Residual networks for images, with the weight names of torchvision and timm.
#[tensorweld::model]
pub mod resnet {
    use tensorweld::nn::{BatchNorm, Conv2d, ConvOptions, Linear};
    use tensorweld::prelude::*;

    use crate::library::models::settings::settings::{require, require_number};

    /// The size of a [`ResNet`].
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Config {
        /// How many blocks each of the four stages has.
        pub depths: [usize; 4],
        /// Whether a block has three convolutions, the middle one narrow, rather than two.
        pub bottleneck: bool,
        /// How many classes there are.
        pub classes: usize,
    }

    impl Config {
        /// ResNet-18, 34, 50, 101 or 152.
        pub fn standard(layers: usize, classes: usize) -> Self {
            let depths = match layers {
                18 => [2, 2, 2, 2],
                34 | 50 => [3, 4, 6, 3],
                101 => [3, 4, 23, 3],
                152 => [3, 8, 36, 3],
                _ => panic!("a ResNet has 18, 34, 50, 101 or 152 layers, not {layers}"),
            };
            Self { depths, bottleneck: layers >= 50, classes }
        }

        /// The size that a timm `config.json` names. A change to the plain architecture fails the
        /// build. How images are prepared, the `pretrained_cfg`, is left to the caller.
        pub fn from_json(json: &Json) -> Self {
            let name = json.at("architecture").string();
            let layers = [18, 34, 50, 101, 152].into_iter().find(|n| name == format!("resnet{n}"));
            let Some(layers) = layers else { panic!("`{name}` is not a plain ResNet") };
            require(json, "global_pool", &[r#""avg""#]);
            if let Some(arguments) = json.get("model_args") {
                for key in arguments.keys() {
                    match key.as_str() {
                        "in_chans" => require_number(&arguments, &key, 3.0),
                        "output_stride" => require_number(&arguments, &key, 32.0),
                        "global_pool" => require(&arguments, &key, &[r#""avg""#]),
                        "num_classes" | "zero_init_last" => {}
                        _ => assert!(
                            key.starts_with("drop_"),
                            "`model_args` sets `{key}`, which a plain ResNet lacks"
                        ),
                    }
                }
            }
            Self::standard(layers, json.at("num_classes").usize())
        }
    }

    /// The network.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct ResNet {
        /// The first convolution.
        pub conv1: Conv2d,
        /// Its norm.
        pub bn1: BatchNorm,
        /// The first stage.
        pub layer1: Vec<Block>,
        /// The second, at half the resolution.
        pub layer2: Vec<Block>,
        /// The third, at a quarter.
        pub layer3: Vec<Block>,
        /// The fourth, at an eighth.
        pub layer4: Vec<Block>,
        /// Maps features to logits.
        pub fc: Linear,
    }

    /// Convolutions whose result is added to their input.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Block {
        /// The first convolution.
        pub conv1: Conv2d,
        /// Its norm.
        pub bn1: BatchNorm,
        /// The second.
        pub conv2: Conv2d,
        /// Its norm.
        pub bn2: BatchNorm,
        /// A bottleneck's third.
        pub conv3: Option<Conv2d>,
        /// Its norm.
        pub bn3: Option<BatchNorm>,
        /// Brings the input to the result's shape, where they differ.
        pub downsample: Option<(Conv2d, BatchNorm)>,
    }

    fn conv(inputs: usize, outputs: usize, size: usize, stride: usize) -> Conv2d {
        let options = ConvOptions { stride, padding: size / 2, bias: false, ..Default::default() };
        Conv2d::new(inputs, outputs, size, options)
    }

    impl ResNet {
        /// A network with random weights.
        pub fn new(config: Config) -> Self {
            let mut channels = 64;
            let [layer1, layer2, layer3, layer4] = [0, 1, 2, 3].map(|stage: usize| {
                let mut blocks = Vec::new();
                for place in 0..config.depths[stage] {
                    let stride = if stage > 0 && place == 0 { 2 } else { 1 };
                    let outputs = if config.bottleneck { 256 << stage } else { 64 << stage };
                    blocks.push(Block::new(channels, 64 << stage, outputs, stride));
                    channels = outputs;
                }
                blocks
            });
            let (conv1, bn1) = (conv(3, 64, 7, 2), BatchNorm::new(64));
            Self {
                conv1,
                bn1,
                layer1,
                layer2,
                layer3,
                layer4,
                fc: Linear::new(channels, config.classes),
            }
        }

        /// Maps images `[batch, 3, height, width]` to pooled features `[batch, channels]`.
        pub fn features(&self, images: Tensor) -> Tensor {
            let x = self.bn1.forward(self.conv1.forward(images)).relu().max_pool2d(3, 2, 1);
            let blocks =
                [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
            blocks.fold(x, |x, block| block.forward(x)).mean([2, 3])
        }

        /// Maps images `[batch, 3, height, width]` to logits `[batch, classes]`.
        pub fn forward(&self, images: Tensor) -> Tensor {
            self.fc.forward(self.features(images))
        }
    }

    impl Block {
        fn new(inputs: usize, width: usize, outputs: usize, stride: usize) -> Self {
            let is_bottleneck = width != outputs;
            let (conv1, conv2) = match is_bottleneck {
                true => (conv(inputs, width, 1, 1), conv(width, width, 3, stride)),
                false => (conv(inputs, width, 3, stride), conv(width, width, 3, 1)),
            };
            let changes_shape = stride != 1 || inputs != outputs;
            Self {
                conv1,
                bn1: BatchNorm::new(width),
                conv2,
                bn2: BatchNorm::new(width),
                conv3: is_bottleneck.then(|| conv(width, outputs, 1, 1)),
                bn3: is_bottleneck.then(|| BatchNorm::new(outputs)),
                downsample: changes_shape
                    .then(|| (conv(inputs, outputs, 1, stride), BatchNorm::new(outputs))),
            }
        }

        /// Applies the block to `[batch, channels, height, width]`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let mut y = self.bn1.forward(self.conv1.forward(x)).relu();
            y = self.bn2.forward(self.conv2.forward(y));
            if let (Some(conv), Some(norm)) = (&self.conv3, &self.bn3) {
                y = norm.forward(conv.forward(y.relu()));
            }
            let skipped =
                self.downsample.as_ref().map_or(x, |(conv, norm)| norm.forward(conv.forward(x)));
            (y + skipped).relu()
        }
    }
}
