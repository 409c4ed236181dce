//! Pooling. `Tensor`'s own pools take what PyTorch can say; the rest is done an axis at a time.

use tensorweld_ir::{DType, Expr, Tensor};

use super::pointwise::in_f32;
use super::windows::{Window, each};
use crate::Result;
use crate::call::Call;
use crate::value::{along, shape_of};

/// The most taps along an axis that are written out one by one.
const MOST_TAPS: i64 = 256;

operators! { |call|
    MaxPool("auto_pad ceil_mode dilations kernel_shape pads storage_order strides") => max_pool(call)?;
    AveragePool("auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides") => average_pool(call)?;
    LpPool("auto_pad ceil_mode dilations kernel_shape p pads strides") => {
        let (x, power) = (call.tensor(0)?, call.count("p", 2)? as f64);
        let terms = x.to_dtype(DType::F32).abs().pow(power);
        let sums = windows(call)?.into_iter().try_fold(terms, |x, own| sum(call, own.pad(x, 0.0), own))?;
        sums.pow(power.recip()).to_dtype(x.dtype())
    };
    GlobalAveragePool("") => in_f32(call, |x| x.mean_keepdim(spatial_axes(x)))?;
    GlobalMaxPool("") => in_f32(call, |x| x.amax_keepdim(spatial_axes(x)))?;
}

fn spatial_axes(x: Tensor) -> Vec<i64> {
    (2..x.rank() as i64).collect()
}

fn windows(call: &Call) -> Result<Vec<Window>> {
    Window::sliding(call, &call.value(0)?.shape(), call.list("kernel_shape").unwrap_or_default())
}

/// Automatic padding fixes the number of windows.
fn is_ceiled(call: &Call) -> bool {
    call.flag("ceil_mode", false) && call.text("auto_pad", "NOTSET") == "NOTSET"
}

/// `pool` of an image, given its windows' sizes, strides, padding and dilation, if PyTorch has such
/// a pool.
fn as_image(
    x: Tensor,
    windows: &[Window],
    pool: impl FnOnce(Tensor, [Vec<i64>; 4]) -> Tensor,
) -> Option<Tensor> {
    if !windows
        .iter()
        .all(|own| own.even_padding().is_some_and(|padding| 2 * padding <= own.span()))
    {
        return None;
    }
    let settings = |windows: &[Window]| {
        let padding = each(windows, |own| own.even_padding().unwrap_or(0));
        [
            each(windows, |own| own.taps),
            each(windows, |own| own.stride),
            padding,
            each(windows, |own| own.dilation),
        ]
    };
    match *windows {
        [_, _] => Some(pool(x, settings(windows))),
        [line] => {
            let (before, after) = (Expr::ZERO, Expr::ZERO);
            let single = Window { taps: 1, stride: 1, dilation: 1, before, after, ..line };
            Some(pool(x.unsqueeze(2), settings(&[single, line])).squeeze(2))
        }
        _ => None,
    }
}

/// Combines the taps of each window along an axis that has been padded. A last window that
/// overhangs it reads `neutral` there.
fn slide(
    call: &Call,
    x: Tensor,
    window: Window,
    neutral: f64,
    combine: fn(Tensor, Tensor) -> Tensor,
) -> Result<Tensor> {
    let Window { axis, length, taps, stride, dilation, before, after } = window;
    if taps > MOST_TAPS {
        refuse!("with these settings, a window may have at most {MOST_TAPS} taps along an axis");
    }
    let room = length + before + after - window.span();
    // The last window must begin before the padding after the input does.
    let last = if is_ceiled(call) {
        room.div_ceil(stride).least((length + before - 1) / stride)
    } else {
        room / stride
    };
    let x = x.pad(axis, 0, (last * stride - room).greatest(Expr::ZERO), neutral);
    let tap = |tap: i64| {
        x.slice(axis, tap * dilation, last * stride + tap * dilation + 1, stride as usize)
    };
    Ok((1..taps).map(tap).fold(tap(0), combine))
}

fn sum(call: &Call, x: Tensor, window: Window) -> Result<Tensor> {
    slide(call, x, window, 0.0, |a, b| a + b)
}

fn max_pool(call: &Call) -> Result<Tensor> {
    let (x, windows) = (call.tensor(0)?, windows(call)?);
    // Bytes are exact as floats, which have a lowest value for the padding.
    let wide = if x.dtype().is_float() { x } else { x.to_dtype(DType::F32) };
    let pool = |x: Tensor, [taps, stride, padding, dilation]: [Vec<i64>; 4]| {
        x.max_pool2d_with(taps, stride, padding, dilation, is_ceiled(call))
    };
    let largest = |x, own: &Window| {
        slide(call, own.pad(x, f64::NEG_INFINITY), *own, f64::NEG_INFINITY, |a, b| a.maximum(b))
    };
    let pooled = as_image(wide, &windows, pool)
        .map_or_else(|| windows.iter().try_fold(wide, largest), Ok)?;
    Ok(pooled.to_dtype(x.dtype()))
}

fn average_pool(call: &Call) -> Result<Tensor> {
    let (x, windows, counts_padding) =
        (call.tensor(0)?, windows(call)?, call.flag("count_include_pad", false));
    let pool = |x: Tensor, [taps, stride, padding, _]: [Vec<i64>; 4]| {
        x.avg_pool2d_with(taps, stride, padding, is_ceiled(call), counts_padding)
    };
    if windows.iter().all(|own| own.dilation == 1)
        && let Some(pooled) = as_image(x, &windows, pool)
    {
        return Ok(pooled);
    }
    let rank = shape_of(x).len();
    let mean = |x: Tensor, own: Window| {
        let line = Window { axis: 0, ..own };
        let counts = sum(call, line.pad(Tensor::ones(own.length), counts_padding.into()), line)?;
        Ok::<_, String>(sum(call, own.pad(x, 0.0), own)? / along(counts, own.axis as usize, rank))
    };
    Ok(windows.into_iter().try_fold(x.to_dtype(DType::F32), mean)?.to_dtype(x.dtype()))
}
