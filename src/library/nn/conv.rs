//! Convolutions and pooling.

#[tensorweld::model]
pub mod conv {
    use tensorweld::prelude::*;

    use crate::library::nn::init::init::fan_in_uniform;

    /// The settings of a convolution, the same along each axis. The default is PyTorch's:
    /// `ConvOptions { padding: 1, ..Default::default() }` changes one.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct ConvOptions {
        /// How far the window moves.
        pub stride: usize,
        /// How many zeros are added at both ends.
        pub padding: usize,
        /// How far apart the window's taps are.
        pub dilation: usize,
        /// Into how many independent sets the channels are divided.
        pub groups: usize,
        /// Whether there is a bias.
        pub bias: bool,
    }

    impl Default for ConvOptions {
        fn default() -> Self {
            Self { stride: 1, padding: 0, dilation: 1, groups: 1, bias: true }
        }
    }

    impl ConvOptions {
        /// A weight `[rows, columns / groups, ..window]`, and a bias for `outputs` channels.
        fn start(
            self,
            (rows, columns): (usize, usize),
            window: &[usize],
            outputs: usize,
        ) -> (Param, Option<Param>) {
            let groups = self.groups;
            assert!(
                groups > 0 && rows.is_multiple_of(groups) && columns.is_multiple_of(groups),
                "{columns} and {rows} channels do not divide into {groups} groups"
            );
            let shape = [&[rows, columns / groups], window].concat();
            let fan_in: usize = shape[1..].iter().product();
            (fan_in_uniform(shape, fan_in), self.bias.then(|| fan_in_uniform(outputs, fan_in)))
        }
    }

    /// A convolution over `[batch, channels, length]`.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Conv1d {
        /// `[outputs, inputs / groups, taps]`.
        pub weight: Param,
        /// `[outputs]`.
        pub bias: Option<Param>,
        /// Its settings.
        pub options: ConvOptions,
    }

    impl Conv1d {
        /// A layer with a window of `size` taps.
        pub fn new(inputs: usize, outputs: usize, size: usize, options: ConvOptions) -> Self {
            let (weight, bias) = options.start((outputs, inputs), &[size], outputs);
            Self { weight, bias, options }
        }

        /// Maps `[batch, inputs, length]` to `[batch, outputs, new length]`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let ConvOptions { stride, padding, dilation, groups, .. } = self.options;
            x.conv1d(
                self.weight.get(),
                self.bias.map(Param::get),
                stride,
                padding,
                dilation,
                groups,
            )
        }
    }

    /// A filter for each channel of a sequence `[.., length, channels]` that sees only the past.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct CausalConv1d {
        /// `[channels, 1, taps]`, as in PyTorch's depthwise `Conv1d`.
        pub weight: Param,
        /// `[channels]`.
        pub bias: Param,
    }

    impl CausalConv1d {
        /// A layer that sees the last `size` positions.
        pub fn new(channels: usize, size: usize) -> Self {
            let weight = fan_in_uniform((channels, 1, size), size);
            Self { weight, bias: fan_in_uniform(channels, size) }
        }

        /// Keeps the shape.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let taps = self.weight.get().squeeze(1).t();
            (x.to_dtype(DType::F32).causal_conv1d(taps) + self.bias.get()).to_dtype(x.dtype())
        }
    }

    /// A convolution over `[batch, channels, height, width]`.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Conv2d {
        /// `[outputs, inputs / groups, size, size]`.
        pub weight: Param,
        /// `[outputs]`.
        pub bias: Option<Param>,
        /// Its settings.
        pub options: ConvOptions,
    }

    impl Conv2d {
        /// A layer with a square window.
        pub fn new(inputs: usize, outputs: usize, size: usize, options: ConvOptions) -> Self {
            let (weight, bias) = options.start((outputs, inputs), &[size, size], outputs);
            Self { weight, bias, options }
        }

        /// Maps `inputs` channels to `outputs`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let ConvOptions { stride, padding, dilation, groups, .. } = self.options;
            x.conv2d(
                self.weight.get(),
                self.bias.map(Param::get),
                stride,
                padding,
                dilation,
                groups,
            )
        }
    }

    /// A convolution over `[batch, channels, depth, height, width]`.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct Conv3d {
        /// `[outputs, inputs / groups, size, size, size]`.
        pub weight: Param,
        /// `[outputs]`.
        pub bias: Option<Param>,
        /// Its settings.
        pub options: ConvOptions,
    }

    impl Conv3d {
        /// A layer with a cubic window.
        pub fn new(inputs: usize, outputs: usize, size: usize, options: ConvOptions) -> Self {
            let (weight, bias) = options.start((outputs, inputs), &[size; 3], outputs);
            Self { weight, bias, options }
        }

        /// Maps `inputs` channels to `outputs`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let ConvOptions { stride, padding, dilation, groups, .. } = self.options;
            let bias = self.bias.map(Param::get);
            x.conv3d(self.weight.get(), bias, stride, padding, dilation, groups)
        }
    }

    /// The transpose of a [`Conv2d`], which enlarges an image by its stride.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct ConvTranspose2d {
        /// `[inputs, outputs / groups, size, size]`.
        pub weight: Param,
        /// `[outputs]`.
        pub bias: Option<Param>,
        /// Its settings.
        pub options: ConvOptions,
    }

    impl ConvTranspose2d {
        /// A layer with a square window and no dilation.
        pub fn new(inputs: usize, outputs: usize, size: usize, options: ConvOptions) -> Self {
            assert!(options.dilation == 1, "a transposed convolution has no dilation");
            let (weight, bias) = options.start((inputs, outputs), &[size, size], outputs);
            Self { weight, bias, options }
        }

        /// Maps `inputs` channels to `outputs`.
        pub fn forward(&self, x: Tensor) -> Tensor {
            let ConvOptions { stride, padding, groups, .. } = self.options;
            x.conv_transpose2d(
                self.weight.get(),
                self.bias.map(Param::get),
                stride,
                padding,
                0,
                groups,
            )
        }
    }

    /// Pooling of `[.., height, width]`, as a layer.
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[non_exhaustive]
    pub enum Pool2d {
        /// The largest element of each square tile of this size.
        Max(usize),
        /// The mean of each square tile of this size.
        Average(usize),
        /// The mean of the whole image, without its two axes.
        Global,
    }

    impl Pool2d {
        /// Pools the last two axes.
        pub fn forward(&self, x: Tensor) -> Tensor {
            match *self {
                Self::Max(size) => x.max_pool2d(size, size, 0),
                Self::Average(size) => x.avg_pool2d(size, size, 0),
                Self::Global => x.mean([-2, -1]),
            }
        }
    }
}
