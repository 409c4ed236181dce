mod attention;
mod conv;
mod experts;
mod init;
mod layer;
mod linear;
mod linear_attention;
mod norm;
mod recurrent;

/// Layers, with PyTorch's parameter names, shapes and initial values.
///
/// Losses and activations are methods of [`Tensor`](struct@crate::prelude::Tensor).
///
/// ```
/// #[tensorweld::model]
/// mod classifier {
///     use tensorweld::nn::{Activation, Layer, Linear};
///     use tensorweld::prelude::*;
///
///     type Net = Vec<Box<dyn Layer>>;
///
///     #[init]
///     fn init() -> Net {
///         vec![Box::new(Linear::new(4, 8)), Box::new(Activation::Relu), Box::new(Linear::new(8, 3))]
///     }
///
///     #[forward]
///     fn classify(net: &Net, x: Tensor![f32; 4]) -> Tensor {
///         net.forward(x).softmax(-1)
///     }
/// }
/// # fn main() {}
/// ```
#[tensorweld::model]
pub mod nn {
    pub use super::attention::attention::*;
    pub use super::conv::conv::*;
    pub use super::experts::experts::*;
    pub use super::init::init::{
        kaiming_normal, kaiming_uniform, normal, uniform, xavier_normal, xavier_uniform,
    };
    pub use super::layer::layer::*;
    pub use super::linear::linear::*;
    pub use super::linear_attention::linear_attention::*;
    pub use super::norm::norm::*;
    pub use super::recurrent::recurrent::*;
}
