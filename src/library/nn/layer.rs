//! What layers have in common.

#[tensorweld::model]
pub mod layer {
    use tensorweld::prelude::*;

    /// Something that maps one tensor to another. A `Vec` of layers, boxed if their types differ,
    /// applies them in turn.
    pub trait Layer {
        /// Applies the layer.
        fn forward(&self, x: Tensor) -> Tensor;
    }

    impl<L: Layer> Layer for Vec<L> {
        fn forward(&self, x: Tensor) -> Tensor {
            self.iter().fold(x, |x, layer| layer.forward(x))
        }
    }

    impl<L: Layer + ?Sized> Layer for Box<L> {
        fn forward(&self, x: Tensor) -> Tensor {
            L::forward(self, x)
        }
    }

    /// An elementwise function, as a layer.
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[non_exhaustive]
    pub enum Activation {
        /// [`Tensor::relu`].
        Relu,
        /// [`Tensor::leaky_relu`] with this slope.
        LeakyRelu(f64),
        /// [`Tensor::gelu`].
        Gelu,
        /// [`Tensor::gelu_tanh`].
        GeluTanh,
        /// [`Tensor::silu`].
        Silu,
        /// [`Tensor::tanh`].
        Tanh,
        /// [`Tensor::sigmoid`].
        Sigmoid,
    }

    impl Activation {
        /// Applies the function.
        pub fn forward(&self, x: Tensor) -> Tensor {
            match *self {
                Self::Relu => x.relu(),
                Self::LeakyRelu(slope) => x.leaky_relu(slope),
                Self::Gelu => x.gelu(),
                Self::GeluTanh => x.gelu_tanh(),
                Self::Silu => x.silu(),
                Self::Tanh => x.tanh(),
                Self::Sigmoid => x.sigmoid(),
            }
        }
    }
}

/// The evaluator needs no such `impl`: it finds each type's own `forward`.
macro_rules! layers {
    ($($name:ident)*) => {$(
        impl layer::Layer for crate::nn::$name {
            fn forward(&self, x: tensorweld_ir::Tensor) -> tensorweld_ir::Tensor {
                Self::forward(self, x)
            }
        }
    )*};
}

layers! {
    Activation BatchNorm CausalConv1d Conv1d Conv2d Conv3d ConvTranspose2d Dropout Embedding
    GroupNorm
    Gru LayerNorm Linear Lstm MixtureOfExperts MultiheadAttention Pool2d RmsNorm StackedGru StackedLstm
}
