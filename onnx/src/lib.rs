//! Imports ONNX models. Use it through the `onnx` feature of the `tensorweld` crate.
//!
//! A [`file`] is cut down to its [`outline`]: the graph without the weights' values. An [`Onnx`]
//! holds an outline and a parameter for each weight. Each call runs the nodes in a `scope`, which
//! lowers them to `Tensor` operations (`operators`, `patterns`), or computes them on the spot if
//! they only do arithmetic on `sizes`.

/// Returns an error with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(format!($($message)*))
    };
}

mod call;
mod elements;
pub mod file;
mod known;
mod network;
mod operators;
pub mod outline;
mod patterns;
pub mod proto;
mod scope;
mod sizes;
mod value;
pub mod weights;

pub use network::Onnx;

/// An error is a message for the user.
pub type Result<T> = std::result::Result<T, String>;
