//! Other crates' tensors as arguments, and results as theirs.

#[cfg(feature = "candle")]
mod candle;
#[cfg(feature = "ndarray")]
mod ndarray;
