//! Pooling over the last one or two axes.

use super::window::Window;
use crate::record::{Outcome, attempt, mistake};
use crate::{DType, Expr, Shape, Tensor};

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
            let lowest = f64::NEG_INFINITY;
            let x = if self.dtype().is_float() { self } else { self.to_dtype(DType::I64) };
            let patches = x.patches(windows, ceil_mode, [lowest; 2])?;
            // A batch of images usually comes from a convolution, with its channels last.
            let largest = match patches.sizes()?.len() {
                5 => patches.movedim(1, -1).max(3).0.movedim(-1, 1),
                _ => patches.max(-1).0,
            };
            Ok(largest.to_dtype(self.dtype()))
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
        self.in_f32("avg_pool2d_with", |x| {
            let windows = Window::each(size.into(), stride.into(), padding.into(), 1.into())?;
            let patches = x.patches(windows, ceil_mode, [0.0; 2])?;
            if count_include_pad && !ceil_mode {
                return Ok(patches.mean(-1));
            }
            let fills = [f64::from(u8::from(count_include_pad)), 0.0];
            let counted =
                Tensor::ones((x.size(-2), x.size(-1))).patches(windows, ceil_mode, fills)?;
            Ok(patches.sum(-1) / counted.sum(-1))
        })
    }

    /// The windows of the last two axes, each along a new last axis. The padding, and what
    /// overhangs it, are filled with the two values given.
    fn patches(self, windows: [Window; 2], ceil_mode: bool, fills: [f64; 2]) -> Outcome {
        let (shape, mut x) = (self.sizes()?, self);
        for (axis, window) in (self.axis(-2)?..).zip(windows) {
            let padding = window.padding;
            if 2 * padding > window.span() {
                return Err(mistake("the padding may be at most half of the window"));
            }
            x = x.pad(axis as i64, padding, padding, fills[0]);
        }
        for (axis, window) in (self.axis(-2)?..).zip(windows) {
            let Window { padding, stride, .. } = window;
            if ceil_mode {
                // The last window must begin before the padding after the input does.
                let beyond = shape[axis] + 2 * padding - window.span();
                let last = beyond.div_ceil(stride).least((shape[axis] + padding - 1) / stride);
                x = x.pad(axis as i64, 0, (last * stride - beyond).greatest(Expr::ZERO), fills[1]);
            }
            x = x.windows(axis, window)?;
        }
        Ok(x.flatten(-2, -1))
    }
}
