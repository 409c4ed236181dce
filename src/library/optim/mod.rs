mod adam;
mod averages;
mod groups;
mod momentum;
mod schedule;

/// Optimizers, with PyTorch's defaults.
///
/// An optimizer is state that `#[init]` returns after the weights. Its `step` ignores gradients of
/// parameters that are not its own, so several can share one backward pass. To clip gradients,
/// call [`Grads::clip_norm`](crate::prelude::Grads::clip_norm) first.
///
/// ```
/// #[tensorweld::model]
/// mod regression {
///     use tensorweld::optim::{AdamW, Schedule};
///     use tensorweld::{nn::Linear, prelude::*};
///
///     #[init]
///     fn init() -> (Linear, AdamW) {
///         let net = Linear::new(4, 1);
///         let decayed = AdamW::new([net.weight]).weight_decay(0.1);
///         let optimizer = decayed.group(net.bias).weight_decay(0.0);
///         (net, optimizer)
///     }
///
///     #[train]
///     fn learn(net: &Linear, optimizer: &AdamW, x: Tensor![f32; 8, 4], y: Tensor![f32; 8, 1]) {
///         let lr = Schedule::cosine(1e-2, 1e-3, 1000).warmup(10).at(optimizer.steps.get());
///         optimizer.step(net.forward(x).mse_loss(y).backward().clip_norm(1.0), lr);
///     }
/// }
/// # fn main() {}
/// ```
#[tensorweld::model]
pub mod optim {
    pub use super::adam::adam::*;
    pub use super::averages::averages::*;
    pub use super::groups::groups::{Group, Groups};
    pub use super::momentum::momentum::*;
    pub use super::schedule::schedule::*;
}
