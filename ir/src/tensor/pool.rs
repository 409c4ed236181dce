//! Pooling over the last one or two axes.

use super::stencil::Stencil;
use super::window::Window;
use crate::record::{Outcome, attempt, mistake};
use crate::window::{Domain, WindowAxis};
use crate::{DType, Dim, Expr, Shape, Tensor};

impl Tensor {
    /// The largest element of each window of the last axis.
    pub fn max_pool1d(self, size: usize, stride: usize, padding: usize) -> Tensor {
        attempt("max_pool1d", || {
            Ok(self.unsqueeze(-2).max_pool2d((1, size), (1, stride), (0, padding)).squeeze(-2))
        })
    }

    /// The mean of each window of the last axis, counting the padding as zeros.
    pub fn avg_pool1d(self, size: usize, stride: usize, padding: usize) -> Tensor {
        attempt("avg_pool1d", || {
            Ok(self.unsqueeze(-2).avg_pool2d((1, size), (1, stride), (0, padding)).squeeze(-2))
        })
    }

    /// The largest element of each window of the last two axes. The first of a tie gets the
    /// gradient. Each setting is one number or a pair.
    pub fn max_pool2d(
        self,
        size: impl Into<Shape>,
        stride: impl Into<Shape>,
        padding: impl Into<Shape>,
    ) -> Tensor {
        attempt("max_pool2d", || Ok(self.max_pool2d_with(size, stride, padding, 1, false)))
    }

    /// [`max_pool2d`](Self::max_pool2d) with gaps in the window, and with `ceil_mode` a last
    /// window that overhangs the edge.
    pub fn max_pool2d_with(
        self,
        size: impl Into<Shape>,
        stride: impl Into<Shape>,
        padding: impl Into<Shape>,
        dilation: impl Into<Shape>,
        ceil_mode: bool,
    ) -> Tensor {
        attempt("max_pool2d_with", || {
            let windows =
                Window::each(size.into(), stride.into(), padding.into(), dilation.into())?;
            Ok(self.pooled(windows, ceil_mode, Stencil::largest)?.to_dtype(self.dtype()))
        })
    }

    /// The mean of each window of the last two axes, counting the padding as zeros.
    pub fn avg_pool2d(
        self,
        size: impl Into<Shape>,
        stride: impl Into<Shape>,
        padding: impl Into<Shape>,
    ) -> Tensor {
        attempt("avg_pool2d", || Ok(self.avg_pool2d_with(size, stride, padding, false, true)))
    }

    /// [`avg_pool2d`](Self::avg_pool2d) with PyTorch's two further settings.
    pub fn avg_pool2d_with(
        self,
        size: impl Into<Shape>,
        stride: impl Into<Shape>,
        padding: impl Into<Shape>,
        ceil_mode: bool,
        count_include_pad: bool,
    ) -> Tensor {
        attempt("avg_pool2d_with", || {
            let windows = Window::each(size.into(), stride.into(), padding.into(), 1.into())?;
            let dtype = if self.dtype().is_float() { self.dtype() } else { DType::F32 };
            let means = self.pooled(windows, ceil_mode, |stencil, x| {
                let is_even =
                    |axis: &WindowAxis| !ceil_mode && (count_include_pad || axis.padding == 0);
                let (even, uneven): (Vec<_>, Vec<_>) =
                    (1..).zip(&stencil.axes).partition(|(_, axis)| is_even(axis));
                let share = even.iter().map(|(_, axis)| axis.taps as f64).product::<f64>().recip();
                let term = |elements: &[Tensor], _| Ok(elements[0].to_dtype(DType::F32) * share);
                let sums = stencil.sum(&[(Domain::Inputs, x)], Domain::Windows, term)?;
                uneven.into_iter().try_fold(sums, |sums, (number, axis)| {
                    Ok(sums / counted_taps(axis, count_include_pad).along(number, 4)?)
                })
            });
            Ok(means?.to_dtype(dtype))
        })
    }

    /// `pool` of the last two axes, which it is given as `[batch, height, width, channels]`.
    fn pooled(
        self,
        windows: [Window; 2],
        ceil_mode: bool,
        pool: impl FnOnce(&Stencil, Tensor) -> Outcome,
    ) -> Outcome {
        let (shape, first) = (self.sizes()?, self.axis(-2)?);
        if windows.iter().any(|window| 2 * window.padding > window.span()) {
            return Err(mistake("the padding may be at most half of the window"));
        }
        let (batch, channels) = shape[..first].split_at(first.saturating_sub(1));
        let [batch, channels] = [batch, channels].map(Expr::product);
        let axes =
            windows.iter().zip(&shape[first..]).map(|(own, &size)| own.over(size, ceil_mode));
        let stencil = Stencil { batch, axes: axes.collect::<Outcome<_>>()?, channels };
        let x = self.reshaped(&[batch, channels, shape[first], shape[first + 1]]);
        let result =
            [&shape[..first], &[stencil.axes[0].windows, stencil.axes[1].windows]].concat();
        Ok(pool(&stencil, x.movedim(1, -1))?.movedim(-1, 1).reshaped(&result))
    }
}

/// How many of each window's taps lie on the input, or on it and its padding.
fn counted_taps(axis: &WindowAxis, with_padding: bool) -> Tensor {
    let margin = if with_padding { axis.padding } else { 0 };
    let starts = Tensor::arange(axis.windows) * axis.stride - axis.padding;
    (starts + axis.taps).minimum(Dim::from(axis.inputs + margin)) - starts.maximum(-margin)
}
