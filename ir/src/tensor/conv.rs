//! Convolutions: matrix products over sliding windows, or stencils where each channel has its
//! own filter.

use super::matmul::product_dtype;
use super::patches::Convolution;
use super::stencil::Stencil;
use super::window::{Window, per_axis};
use crate::record::{Outcome, attempt, mistake, require};
use crate::window::Domain;
use crate::{DType, Dim, Expr, Shape, Tensor};

/// The most taps that are written out one by one.
const MOST_SHIFTS: i64 = 64;

impl Tensor {
    /// Convolves `[batch, inputs, length]` with a weight `[outputs, inputs / groups, taps]`.
    pub fn conv1d(
        self,
        weight: Tensor,
        bias: Option<Tensor>,
        stride: usize,
        padding: usize,
        dilation: usize,
        groups: usize,
    ) -> Tensor {
        let settings = [stride, padding, dilation].map(Shape::from);
        attempt("conv1d", || self.convolved::<1>(weight, bias, settings, groups))
    }

    /// Convolves `[batch, inputs, height, width]` with a weight `[outputs, inputs / groups, rows,
    /// columns]`. The stride, padding and dilation are each one number or a pair.
    pub fn conv2d(
        self,
        weight: Tensor,
        bias: Option<Tensor>,
        stride: impl Into<Shape>,
        padding: impl Into<Shape>,
        dilation: impl Into<Shape>,
        groups: usize,
    ) -> Tensor {
        let settings = [stride.into(), padding.into(), dilation.into()];
        attempt("conv2d", || self.convolved::<2>(weight, bias, settings, groups))
    }

    /// Convolves `[batch, inputs, depth, height, width]` with a weight `[outputs, inputs / groups,
    /// planes, rows, columns]`. The stride, padding and dilation are each one number or three.
    pub fn conv3d(
        self,
        weight: Tensor,
        bias: Option<Tensor>,
        stride: impl Into<Shape>,
        padding: impl Into<Shape>,
        dilation: impl Into<Shape>,
        groups: usize,
    ) -> Tensor {
        let settings = [stride.into(), padding.into(), dilation.into()];
        attempt("conv3d", || self.convolved::<3>(weight, bias, settings, groups))
    }

    /// The transpose of [`conv1d`](Self::conv1d), with a weight `[inputs, outputs / groups, taps]`.
    pub fn conv_transpose1d(
        self,
        weight: Tensor,
        bias: Option<Tensor>,
        stride: usize,
        padding: usize,
        output_padding: usize,
        groups: usize,
    ) -> Tensor {
        let settings = [stride, padding, output_padding].map(Shape::from);
        attempt("conv_transpose1d", || self.spread::<1>(weight, bias, settings, groups))
    }

    /// The transpose of [`conv2d`](Self::conv2d), with a weight `[inputs, outputs / groups, rows,
    /// columns]`.
    pub fn conv_transpose2d(
        self,
        weight: Tensor,
        bias: Option<Tensor>,
        stride: impl Into<Shape>,
        padding: impl Into<Shape>,
        output_padding: impl Into<Shape>,
        groups: usize,
    ) -> Tensor {
        let settings = [stride.into(), padding.into(), output_padding.into()];
        attempt("conv_transpose2d", || self.spread::<2>(weight, bias, settings, groups))
    }

    /// Filters each channel of `[.., length, channels]` over the positions so far, with `taps`
    /// `[count, channels]`. The last tap is the current position's.
    pub fn causal_conv1d(self, taps: Tensor) -> Tensor {
        self.in_f32("causal_conv1d", |x| {
            let (shape, filter) = (x.sizes()?, taps.sizes()?);
            let count = match (&shape[..], &filter[..]) {
                ([.., _, channels], [count, own]) if channels == own => count.as_const(),
                _ => None,
            };
            let Some(count @ 1..=MOST_SHIFTS) = count else {
                return Err(mistake(format!("the input is {shape:?} but the taps are {filter:?}"))
                    .help(format!("[.., length, channels] takes [1 to {MOST_SHIFTS}, channels]")));
            };
            let (padded, axis) = (x.pad(-2, count - 1, 0, 0.0), shape.len() - 2);
            let term =
                |tap: i64| padded.sliced(axis, tap.into(), shape[axis]) * taps.select(0, tap);
            Ok((1..count).fold(term(0), |sum, tap| sum + term(tap)))
        })
    }

    fn convolved<const N: usize>(
        self,
        weight: Tensor,
        bias: Option<Tensor>,
        [stride, padding, dilation]: [Shape; 3],
        groups: usize,
    ) -> Outcome {
        let (shape, filter, groups) = (self.sizes()?, weight.sizes()?, Dim::from(groups).expr());
        check_ranks::<N>(&shape, &filter)?;
        let Some(outputs) = filter[0].exact_div(groups).filter(|_| filter[1] * groups == shape[1])
        else {
            return Err(mismatch(&shape, &filter, groups).help(
                "a weight is [outputs, inputs / groups, ..], and the groups divide the outputs",
            ));
        };
        let windows = Window::each::<N>(filter[2..].to_vec().into(), stride, padding, dilation)?;
        let dtype = product_dtype(&[self, weight])?;
        let (x, weight) = (self.to_dtype(dtype), weight.to_dtype(dtype));
        let is_depthwise = filter[1] == Expr::ONE && outputs == Expr::ONE;
        let result = if is_depthwise {
            x.depthwise(weight, &windows)?
        } else {
            Convolution { windows, groups }.apply(x, weight)?
        };
        Ok(result.channel_affine(None, bias)?.to_dtype(dtype))
    }

    /// The f32 convolution of each channel with its own filter.
    fn depthwise(self, weight: Tensor, windows: &[Window]) -> Outcome {
        let shape = self.sizes()?;
        let axes = windows.iter().zip(&shape[2..]).map(|(window, &size)| window.over(size, false));
        let stencil =
            Stencil { batch: shape[0], axes: axes.collect::<Outcome<_>>()?, channels: shape[1] };
        let operands =
            [(Domain::Inputs, self.movedim(1, -1)), (Domain::Taps, weight.movedim(0, -1))];
        let term =
            |own: &[Tensor], _| Ok(own[0].to_dtype(DType::F32) * own[1].to_dtype(DType::F32));
        Ok(stencil.sum(&operands, Domain::Windows, term)?.movedim(-1, 1))
    }

    /// A transposed convolution: the gradient of an ordinary one's input.
    fn spread<const N: usize>(
        self,
        weight: Tensor,
        bias: Option<Tensor>,
        [stride, padding, extra]: [Shape; 3],
        groups: usize,
    ) -> Outcome {
        let (shape, filter, count) = (self.sizes()?, weight.sizes()?, Dim::from(groups).expr());
        check_ranks::<N>(&shape, &filter)?;
        if filter[0] != shape[1] || filter[0].exact_div(count).is_none() {
            return Err(mismatch(&shape, &filter, count).help(
                "a weight is [inputs, outputs / groups, ..], and the groups divide the inputs",
            ));
        }
        let windows = Window::each::<N>(filter[2..].to_vec().into(), stride, padding, 1.into())?;
        let extra = per_axis::<N>("output padding", extra, 0)?;
        let mut lengths = [Expr::ZERO; N];
        for (axis, (window, extra)) in windows.into_iter().zip(extra).enumerate() {
            if extra >= window.stride {
                return Err(mistake("the output padding must be less than the stride"));
            }
            let given = shape[axis + 2];
            lengths[axis] = (given - 1) * window.stride + window.size - 2 * window.padding + extra;
            require(lengths[axis], || {
                format!("a padding of {} leaves nothing of an axis of {given}", window.padding)
            })?;
        }
        let dtype = product_dtype(&[self, weight])?;
        let (x, weight) = (self.to_dtype(dtype), weight.to_dtype(dtype));
        let result = Convolution { windows, groups: count }.transposed(x, weight, lengths)?;
        Ok(result.channel_affine(None, bias)?.to_dtype(dtype))
    }
}

fn check_ranks<const N: usize>(shape: &[Expr], filter: &[Expr]) -> Outcome<()> {
    if shape.len() != N + 2 || filter.len() != N + 2 {
        return Err(mistake(format!("the input is {shape:?} and the weight is {filter:?}"))
            .help(format!("each needs {} axes, and the input's first is the batch", N + 2)));
    }
    Ok(())
}

fn mismatch(shape: &[Expr], filter: &[Expr], groups: Expr) -> crate::record::Problem {
    mistake(format!("the input is {shape:?} but the weight is {filter:?}, with groups = {groups}"))
}
