//! The short-time Fourier transform, as a product of frames with sinusoids.

use std::f64::consts::TAU;

use super::window::Window;
use crate::record::{Outcome, mistake, try_attempt};
use crate::{DType, Dim, Tensor};

/// The longest frame, whose sinusoids take 256 MiB.
const MOST_SAMPLES: usize = 8192;

impl Tensor {
    /// The real and imaginary parts of the spectra of a signal `[.., length]`, each f32
    /// `[.., size / 2 + 1, frames]`, as `torch.stft` gives them. It is exact f32 in any precision.
    ///
    /// A frame has `size` samples, at most 8,192, and one starts every `hop`. Each is multiplied by
    /// `window`, which has zeros added at both ends if it is shorter. With `center`, the signal is
    /// first extended at both ends by `size / 2` samples of its mirror image.
    pub fn stft(
        self,
        size: usize,
        hop: usize,
        window: Option<Tensor>,
        center: bool,
    ) -> (Tensor, Tensor) {
        let parts = try_attempt("stft", || {
            let ((dtype, _), axis) = (self.layout()?, self.axis(-1)?);
            if !dtype.is_float() {
                return Err(
                    mistake(format!("needs floats, not {dtype}")).help("convert with `to_dtype`")
                );
            }
            if !(1..=MOST_SAMPLES).contains(&size) {
                return Err(mistake(format!(
                    "a frame has 1 to {MOST_SAMPLES} samples, not {size}"
                )));
            }
            let [framing] = Window::each(size.into(), hop.into(), 0.into(), 1.into())?;
            let taper = centered(window.unwrap_or(Tensor::ones(size)), size)?;
            let signal = if center { self.pad_reflect(-1, size / 2, size / 2) } else { self };
            let frames = signal.to_dtype(DType::F32).windows(axis, framing)?;
            let spectra = frames.product_in((sinusoids(size)? * taper).t(), false)?.t();
            let bins = size / 2 + 1;
            Ok((spectra.narrow(-2, 0, bins), spectra.narrow(-2, bins, bins)))
        });
        parts.unwrap_or((Tensor::POISON, Tensor::POISON))
    }
}

/// `window` in the middle of `size` zeros.
fn centered(window: Tensor, size: usize) -> Outcome {
    let shape = window.sizes()?;
    let length = if let [length] = shape[..] { Dim::from(length).known() } else { None };
    let Some(spare) = length.and_then(|length| size.checked_sub(length)) else {
        return Err(mistake(format!("the window is {shape:?} but a frame has {size} samples"))
            .help("a window has one axis, of a constant length that is at most a frame's"));
    };
    Ok(window.to_dtype(DType::F32).pad(0, spare / 2, spare - spare / 2, 0.0))
}

/// A row for each frequency's cosine, and then one for each negated sine.
fn sinusoids(size: usize) -> Outcome {
    // One period is computed here and looked up, since f32 would round large angles badly.
    let angles = (0..size).map(|step| -TAU * step as f64 / size as f64);
    let period = Tensor::from_values(angles.clone().map(f64::cos).chain(angles.map(f64::sin)));
    let steps =
        (Tensor::arange(size / 2 + 1).unsqueeze(1) * Tensor::arange(size)).fmod(size as i64);
    let places = Tensor::arange(2).reshape((2, 1, 1)) * size as i64 + steps;
    Ok(period.taken(0, places.reshape(-1))?.reshape((-1, size)))
}
