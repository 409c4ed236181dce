//! Convolutions and their transposes.

use tensorweld_ir::{Dim, Expr, Tensor};

use super::windows::{Window, each};
use crate::Result;
use crate::call::{Call, fixed};
use crate::value::{along, shape_of};

operators! { |call|
    Conv("auto_pad dilations group kernel_shape pads strides") => convolve(call)?;
    ConvTranspose("auto_pad dilations group kernel_shape output_padding output_shape pads strides") => {
        transposed(call)?
    };
    Col2Im("dilations pads strides") => fold_columns(call)?;
}

fn taps(weight: Tensor) -> Result<Vec<i64>> {
    shape_of(weight).into_iter().skip(2).map(fixed).collect()
}

fn convolve(call: &Call) -> Result<Tensor> {
    let (x, weight, bias) = (call.tensor(0)?, call.tensor(1)?, call.optional(2));
    let windows = Window::sliding(call, &shape_of(x), &taps(weight)?)?;
    slide(x, weight, bias, &windows, call.count("group", 1)? as usize)
}

fn slide(
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    windows: &[Window],
    groups: usize,
) -> Result<Tensor> {
    let uneven = windows.iter().filter(|window| window.even_padding().is_none());
    let x = uneven.fold(x, |x, window| window.pad(x, 0.0));
    let (stride, dilation) = (each(windows, |own| own.stride), each(windows, |own| own.dilation));
    let padding = each(windows, |own| own.even_padding().unwrap_or(0));
    Ok(match windows.len() {
        1 => x.conv1d(
            weight,
            bias,
            stride[0] as usize,
            padding[0] as usize,
            dilation[0] as usize,
            groups,
        ),
        2 => x.conv2d(weight, bias, stride, padding, dilation, groups),
        3 => x.conv3d(weight, bias, stride, padding, dilation, groups),
        more => refuse!("{more} spatial axes are not supported"),
    })
}

/// Puts `step - 1` zeros between neighbours along `axis`.
fn spread(x: Tensor, axis: i64, step: i64) -> Tensor {
    x.unsqueeze(axis + 1).pad(axis + 1, 0, step - 1, 0).flatten(axis, axis + 1).pad(
        axis,
        0,
        1 - step,
        0,
    )
}

fn transposed(call: &Call) -> Result<Tensor> {
    let (x, weight) = (call.tensor(0)?, call.tensor(1)?);
    let mut windows = Window::each(call, &shape_of(x), &taps(weight)?)?;
    let extra = call.settings("output_padding", windows.len(), 0)?;
    let (auto_pad, wanted) = (call.text("auto_pad", "NOTSET"), call.list("output_shape"));
    for (at, (window, extra)) in windows.iter_mut().zip(extra).enumerate() {
        let full = (window.length - 1) * window.stride + window.span() + extra;
        let length = match wanted {
            Some(wanted) if wanted.len() + 2 == x.rank() => Some(wanted[at].into()),
            Some(wanted) => refuse!("the output shape {wanted:?} is not that of the spatial axes"),
            None => auto_pad.starts_with("SAME").then(|| window.length * window.stride),
        };
        if let Some(length) = length {
            *window =
                window.sharing((full - length).greatest(Expr::ZERO), auto_pad == "SAME_UPPER");
            window.after = full - length - window.before;
        }
        window.after = window.after - extra;
    }
    let result = spread_out(x, weight, &windows, call.count("group", 1)?)?;
    Ok(call
        .optional(2)
        .map_or(result, |bias| (result + along(bias, 1, x.rank())).to_dtype(result.dtype())))
}

/// A transposed convolution, less each window's padding.
fn spread_out(x: Tensor, weight: Tensor, windows: &[Window], groups: i64) -> Result<Tensor> {
    let weight = windows.iter().fold(weight, |weight, own| spread(weight, own.axis, own.dilation));
    let stride = each(windows, |own| own.stride);
    let full = match windows.len() {
        1 => x.conv_transpose1d(weight, None, stride[0] as usize, 0, 0, groups as usize),
        2 => x.conv_transpose2d(weight, None, stride, 0, 0, groups as usize),
        _ => {
            let x = windows.iter().fold(x, |x, own| spread(x, own.axis, own.stride));
            let weight = weight.flip(each(windows, |own| own.axis));
            let weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1);
            let plain = |own: &Window| {
                let margin = (own.span() - 1).into();
                Window { stride: 1, dilation: 1, before: margin, after: margin, ..*own }
            };
            slide(x, weight, None, &Vec::from_iter(windows.iter().map(plain)), groups as usize)?
        }
    };
    Ok(windows.iter().fold(full, |full, own| full.pad(own.axis, -own.before, -own.after, 0)))
}

/// Adds each column's elements to the places in the image that they came from.
fn fold_columns(call: &Call) -> Result<Tensor> {
    let (columns, image, taps) = (call.tensor(0)?, call.sizes(1)?, call.integers(2)?);
    let windows = Window::each(call, &[&[Expr::ONE; 2], &image[..]].concat(), &taps)?;
    // The position in the padded image of each tap of each window.
    let (mut positions, mut padded) = (Tensor::full((1, 1), 0), Vec::new());
    for own in &windows {
        let length = own.length + own.before + own.after;
        let starts = Tensor::arange((length - own.span()) / own.stride + 1) * own.stride;
        let places = (Tensor::arange(own.taps) * own.dilation).unsqueeze(1) + starts;
        let earlier = (positions * Dim::from(length)).unsqueeze(1).unsqueeze(3);
        positions = (earlier + places.unsqueeze(1)).flatten(2, 3).flatten(0, 1);
        padded.push(length);
    }
    let rows = columns.unflatten(1, (-1, positions.size(0))).flatten(2, 3);
    let blank =
        Tensor::zeros((rows.size(0), rows.size(1), Expr::product(&padded))).to_dtype(rows.dtype());
    let sums = blank.index_add(2, positions.reshape(-1), rows).unflatten(2, padded);
    Ok(windows.iter().fold(sums, |sums, own| sums.pad(own.axis, -own.before, -own.after, 0)))
}
