//! Operators that only rearrange elements.

use tensorweld_ir::{Dim, Expr, Tensor};

use crate::Result;
use crate::call::{Call, fixed, resolve};
use crate::sizes::slice_bounds;
use crate::value::{Value, shape_of};

operators! { |call|
    Reshape("allowzero") => reshape(call)?;
    Flatten("axis") => {
        let (x, rank) = (call.value(0)?, call.value(0)?.rank());
        let axis = if call.int("axis", 1) == rank as i64 { rank } else { call.axis(1, rank)? };
        x.reshape(&[Expr::product(&x.shape()[..axis]), Expr::product(&x.shape()[axis..])])
    };
    Squeeze("axes") => squeeze(call)?;
    Unsqueeze("axes") => unsqueeze(call)?;
    Transpose("perm") => transpose(call)?;
    Expand("") => call.value(0)?.expand(&call.sizes(1)?)?;
    Tile("") => call.tensor(0)?.repeat(call.sizes(1)?);
    Concat("axis") => Value::cat(&call.values(0)?, call.axis(1, call.value(0)?.rank())?);
    Slice("starts ends axes") => slice(call)?;
    Split("axis split num_outputs") => split(call)?;
    Pad("mode pads value") => pad(call)?;
    CenterCropPad("axes") => center_crop_pad(call)?;
    Trilu("upper") => {
        let x = call.tensor(0)?;
        let diagonals = Tensor::arange(x.size(-1)) - Tensor::arange(x.size(-2)).unsqueeze(1);
        let edge = call.optional(1).map_or(Tensor::full((), 0), |edge| edge.reshape(()));
        x.masked_fill(if call.flag("upper", true) { diagonals.lt(edge) } else { diagonals.gt(edge) }, 0)
    };
    DepthToSpace("blocksize mode") => {
        let (x, side) = (call.tensor(0)?, call.count("blocksize", 0)?);
        let blocks = match call.text("mode", "DCR") {
            "DCR" => x.unflatten(1, (side, side, -1)).permute([0, 3, 4, 1, 5, 2]),
            "CRD" => x.unflatten(1, (-1, side, side)).permute([0, 1, 4, 2, 5, 3]),
            other => refuse!("the mode `{other}` is not supported"),
        };
        blocks.flatten(4, 5).flatten(2, 3)
    };
    SpaceToDepth("blocksize") => {
        let (x, side) = (call.tensor(0)?, call.count("blocksize", 0)?);
        x.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute([0, 3, 5, 1, 2, 4]).flatten(1, 3)
    };
}

fn reshape(call: &Call) -> Result<Value> {
    let (x, mut shape) = (call.value(0)?, call.sizes(1)?);
    if !call.flag("allowzero", false) {
        shape
            .iter_mut()
            .zip(x.shape())
            .filter(|(size, _)| **size == Expr::ZERO)
            .for_each(|(size, own)| *size = own);
    }
    Ok(x.reshape(&shape))
}

fn squeeze(call: &Call) -> Result<Value> {
    let (x, shape) = (call.value(0)?, call.value(0)?.shape());
    let axes = match call.axes_from(1, shape.len())? {
        Some(axes) => axes,
        None if shape.iter().any(|size| size.as_const().is_none()) => {
            refuse!("without axes, the rank of its result would depend on the sizes of {shape:?}")
        }
        None => (0..shape.len()).filter(|&axis| shape[axis] == Expr::ONE).collect(),
    };
    let kept = shape.iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    Ok(x.reshape(&Vec::from_iter(kept.map(|(_, &size)| size))))
}

fn unsqueeze(call: &Call) -> Result<Value> {
    let (x, mut shape) = (call.value(0)?, call.value(0)?.shape());
    let added = call.sizes_from("axes", 1)?.ok_or("it has no axes")?.len();
    let mut axes = call.axes_from(1, shape.len() + added)?.unwrap_or_default();
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, Expr::ONE));
    Ok(x.reshape(&shape))
}

fn transpose(call: &Call) -> Result<Value> {
    let (x, rank) = (call.value(0)?, call.value(0)?.rank());
    let order: Vec<usize> = match call.list("perm") {
        Some(order) => order.iter().map(|&axis| resolve(axis, rank)).collect::<Result<_>>()?,
        None => (0..rank).rev().collect(),
    };
    if order.len() != rank || (0..rank).any(|axis| !order.contains(&axis)) {
        refuse!("{order:?} does not name each of {rank} axes");
    }
    Ok(x.permute(&order))
}

fn slice(call: &Call) -> Result<Value> {
    let (mut x, shape) = (call.value(0)?.clone(), call.value(0)?.shape());
    let starts = call.sizes_from("starts", 1)?.ok_or("it has no starts")?;
    let ends = call.sizes_from("ends", 2)?.ok_or("it has no ends")?;
    let axes =
        call.axes_from(3, shape.len())?.unwrap_or((0..shape.len()).take(starts.len()).collect());
    let steps = if call.has(4) { call.integers(4)? } else { vec![1; starts.len()] };
    if [ends.len(), axes.len(), steps.len()] != [starts.len(); 3] || steps.contains(&0) {
        refuse!("it needs a start, an end and a step other than zero for each axis");
    }
    for (((axis, start), end), step) in axes.into_iter().zip(starts).zip(ends).zip(steps) {
        let [start, end] = slice_bounds([start, end], shape[axis], step < 0)?;
        let stride = step.saturating_abs().min(shape[axis].upper_bound().max(1));
        x = if step < 0 { x.flip(axis) } else { x }.slice(axis, start, end, stride);
    }
    Ok(x)
}

fn split(call: &Call) -> Result<Vec<Value>> {
    let (x, shape) = (call.value(0)?, call.value(0)?.shape());
    let (axis, count) = (call.axis(0, shape.len())?, call.node.output.len().max(1) as i64);
    let lengths = call.sizes_from("split", 1)?.unwrap_or_else(|| {
        let each = shape[axis].div_ceil(count);
        (1..=count)
            .map(|part| if part < count { each } else { shape[axis] - each * (count - 1) })
            .collect()
    });
    let mut end = Expr::ZERO;
    let parts = Vec::from_iter(lengths.iter().map(|&length| {
        end = end + length;
        x.slice(axis, end - length, end, 1)
    }));
    if end != shape[axis] {
        refuse!("the parts {lengths:?} do not add up to axis {axis} of {shape:?}");
    }
    Ok(parts)
}

fn pad(call: &Call) -> Result<Tensor> {
    let (mut x, pads) = (call.tensor(0)?, call.sizes_from("pads", 1)?.ok_or("it has no pads")?);
    let axes = call.axes_from(3, x.rank())?.unwrap_or((0..x.rank()).collect());
    if pads.len() != 2 * axes.len() {
        refuse!("the pads {pads:?} are not two for each of {} axes", axes.len());
    }
    let fill =
        call.optional(2).map_or(Tensor::full((), call.float("value", 0.0)), |own| own.reshape(()));
    for ((&axis, &before), &after) in axes.iter().zip(&pads).zip(&pads[axes.len()..]) {
        if [before, after] == [Expr::ZERO; 2] {
            continue;
        }
        let (axis, mode) = (axis as i64, call.text("mode", "constant"));
        let [before, after] = [before, after].map(Dim::from);
        if mode == "constant" {
            x = x.pad(axis, before, after, fill);
            continue;
        }
        // What a negative pad removes is not there to be copied.
        x = x.pad(axis, before.min(0), after.min(0), 0);
        let (length, before, after) = (x.size(axis), before.max(0), after.max(0));
        let positions = Tensor::arange(before + length + after) - before;
        let sources = match mode {
            "edge" => positions.clamp(0, length - 1),
            "wrap" => positions % length,
            "reflect" => {
                -(positions % ((length - 1) * 2).max(1) - (length - 1)).abs() + (length - 1)
            }
            other => refuse!("the mode `{other}` is not supported"),
        };
        x = x.index_select(axis, sources);
    }
    Ok(x)
}

fn center_crop_pad(call: &Call) -> Result<Tensor> {
    let (x, wanted) = (call.tensor(0)?, call.integers(1)?);
    let (shape, axes) =
        (shape_of(x), call.axes_from(2, x.rank())?.unwrap_or((0..x.rank()).collect()));
    axes.into_iter().zip(wanted).try_fold(x, |x, (axis, length)| {
        let change = length.saturating_sub(fixed(shape[axis])?);
        Ok(x.pad(axis as i64, change / 2, change - change / 2, 0))
    })
}
