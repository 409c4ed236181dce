//! Strided slices and sliding windows. They are views, so a kernel reads them in place.

use crate::graph::Op;
use crate::record::{Outcome, attempt, emit, mistake, require};
use crate::window::WindowAxis;
use crate::{Dim, Expr, Shape, Tensor};

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub size: i64,
    pub stride: i64,
    pub padding: i64,
    pub dilation: i64,
}

impl Window {
    /// A window for each of `N` axes, from settings that give one number or `N`.
    pub fn each<const N: usize>(
        size: Shape,
        stride: Shape,
        padding: Shape,
        dilation: Shape,
    ) -> Outcome<[Window; N]> {
        let size = per_axis::<N>("window size", size, 1)?;
        let stride = per_axis::<N>("stride", stride, 1)?;
        let padding = per_axis::<N>("padding", padding, 0)?;
        let dilation = per_axis::<N>("dilation", dilation, 1)?;
        Ok(std::array::from_fn(|at| Window {
            size: size[at],
            stride: stride[at],
            padding: padding[at],
            dilation: dilation[at],
        }))
    }

    /// Its geometry over an axis of `inputs`. With `ceil_mode` a last window may overhang the edge.
    pub fn over(self, inputs: Expr, ceil_mode: bool) -> Outcome<WindowAxis> {
        let Window { size, stride, padding, dilation } = self;
        let mut padded = inputs + 2 * padding;
        if ceil_mode {
            // The last window must begin before the padding after the input does.
            padded = padded + (stride - 1).min(self.span() - padding - 1).max(0);
        }
        Ok(WindowAxis {
            inputs,
            windows: self.count(padded)?,
            taps: size,
            stride,
            dilation,
            padding,
        })
    }

    /// From its first element to its last.
    pub fn span(self) -> i64 {
        self.dilation * (self.size - 1) + 1
    }

    /// How many fit in an axis that has been padded to `length`.
    pub fn count(self, length: Expr) -> Outcome<Expr> {
        // Where the padding alone is one short of a window, as a causal convolution's is, only an
        // empty input has no window, and its result is empty too.
        let is_padded = length.as_const().is_none() && (length + 1 - self.span()).is_non_negative();
        require(length - self.span() + i64::from(is_padded), || {
            format!("a window of {} does not fit in an axis of {length}", self.span())
        })?;
        Ok((length - self.span() + self.stride) / self.stride)
    }
}

/// A constant of at least `least` for each of `N` axes.
pub(super) fn per_axis<const N: usize>(name: &str, given: Shape, least: i64) -> Outcome<[i64; N]> {
    /// Keeps products of these settings from overflowing.
    const MOST: i64 = 1 << 24;
    let in_range = |size: &Expr| size.as_const().filter(|size| (least..=MOST).contains(size));
    let numbers: Option<Vec<i64>> = given.0.iter().map(in_range).collect();
    match numbers.as_deref() {
        Some(&[one]) => Ok([one; N]),
        Some(each) if each.len() == N => Ok(std::array::from_fn(|at| each[at])),
        _ => Err(mistake(format!("the {name} cannot be {:?}", given.0))
            .help(format!("give a constant from {least} to {MOST}, or one for each spatial axis"))),
    }
}

impl Tensor {
    /// Every `step`th slice along `axis` from `start` to before `end`: `x[start:end:step]`.
    /// A negative bound counts from the end.
    pub fn slice(
        self,
        axis: i64,
        start: impl Into<Dim>,
        end: impl Into<Dim>,
        step: usize,
    ) -> Tensor {
        let bounds = [start.into().expr(), end.into().expr()];
        attempt("slice", || {
            let (shape, at) = (self.sizes()?, self.axis(axis)?);
            let [step] = per_axis("step", step.into(), 1)?;
            let [start, end] = bounds.map(|n| if n.range().1 < 0 { n + shape[at] } else { n });
            for slack in [start, end - start, shape[at] - end] {
                require(slack, || {
                    format!("axis {axis} of {shape:?} has no range {}..{}", bounds[0], bounds[1])
                })?;
            }
            self.strided(at, start, (end - start).div_ceil(step), step)
        })
    }

    /// The windows of `size` elements that start every `step` along `axis`. That axis then counts
    /// the windows, and a new last one runs through each.
    pub fn unfold(self, axis: i64, size: usize, step: usize) -> Tensor {
        attempt("unfold", || {
            let [window] = Window::each(size.into(), step.into(), 0.into(), 1.into())?;
            self.windows(self.axis(axis)?, window)
        })
    }

    /// `count` slices, `step` apart, the last of which is within the axis.
    pub(super) fn strided(self, axis: usize, start: Expr, count: Expr, step: i64) -> Outcome {
        if step == 1 {
            return Ok(self.sliced(axis, start, count));
        }
        let mut shape = self.sizes()?;
        let fits = (shape[axis] - start - count * step).is_non_negative();
        let whole = if fits { self } else { self.pad(axis as i64, 0, step, 0) };
        shape.splice(axis..=axis, [count, step.into()]);
        let steps = whole.sliced(axis, start, count * step).reshaped(&shape);
        shape.remove(axis + 1);
        Ok(steps.sliced(axis + 1, Expr::ZERO, Expr::ONE).reshaped(&shape))
    }

    /// [`unfold`](Self::unfold) of an axis that is already padded.
    pub(super) fn windows(self, axis: usize, window: Window) -> Outcome {
        let (mut shape, at) = (self.sizes()?, axis as i64);
        let (length, Window { size, stride, dilation, .. }) = (shape[axis], window);
        let count = window.count(length)?;
        if size == 1 {
            return Ok(self.strided(axis, Expr::ZERO, count, stride)?.unsqueeze(-1));
        }
        if size == stride && dilation == 1 {
            shape.splice(axis..=axis, [count, size.into()]);
            let tiles = self.sliced(axis, Expr::ZERO, count * size).reshaped(&shape);
            return Ok(tiles.movedim(at + 1, -1));
        }
        let dtype = self.dtype();
        shape.splice(axis..=axis, [count, size.into()]);
        Ok(emit(Op::Unfold { axis, stride, dilation }, &[self], dtype, &shape).movedim(at + 1, -1))
    }

    /// [`Op::Unfold`] of `sizes` from views whose gradients are known.
    pub(crate) fn windows_by_copies(
        self,
        axis: usize,
        sizes: &[Expr],
        stride: i64,
        dilation: i64,
    ) -> Outcome {
        let (mut shape, at) = (self.sizes()?, axis as i64);
        let (length, count, size) = (shape[axis], sizes[axis], sizes[axis + 1]);
        // Copies laid end to end and cut into longer rows begin one tap later in each row.
        shape.insert(axis, size);
        let copies = self.unsqueeze(at).broadcast(&shape).flatten(at, at + 1);
        shape[axis + 1] = length + dilation;
        let rows = copies.pad(at, 0, Dim::from(size * dilation), 0).reshaped(&shape);
        Ok(rows.strided(axis + 1, Expr::ZERO, count, stride)?.transpose(at, at + 1))
    }
}
