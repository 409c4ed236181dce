//! Sums, extremes and sorts along axes.

use tensorweld_ir::{DType, Expr, Tensor};

use crate::Result;
use crate::call::{Call, exactly, fixed, resolve};
use crate::value::shape_of;

const REDUCTION: &str = "axes keepdims noop_with_empty_axes";

operators! { |call|
    ReduceSum(REDUCTION) => reduce(call, |x, axes| x.sum_keepdim(axes))?;
    ReduceMean(REDUCTION) => reduce(call, mean)?;
    ReduceMax(REDUCTION) => reduce(call, |x, axes| extreme(x, axes, true))?;
    ReduceMin(REDUCTION) => reduce(call, |x, axes| extreme(x, axes, false))?;
    ReduceProd(REDUCTION) => reduce(call, |x, axes| axes.into_iter().fold(x, |x, axis| x.prod(axis).unsqueeze(axis)))?;
    ReduceL1(REDUCTION) => reduce(call, |x, axes| x.abs().sum_keepdim(axes))?;
    ReduceL2(REDUCTION) => reduce(call, |x, axes| x.norm_keepdim(axes))?;
    ReduceSumSquare(REDUCTION) => reduce(call, |x, axes| x.square().sum_keepdim(axes))?;
    ReduceLogSum(REDUCTION) => reduce(call, |x, axes| x.sum_keepdim(axes).log())?;
    ReduceLogSumExp(REDUCTION) => reduce(call, |x, axes| x.logsumexp_keepdim(axes))?;
    ArgMax("axis keepdims select_last_index") => position(call, Tensor::argmax)?;
    ArgMin("axis keepdims select_last_index") => position(call, Tensor::argmin)?;
    CumSum("exclusive reverse") => cumsum(call)?;
    TopK("axis k largest sorted") => top_k(call)?;
}

/// `function` keeps the axes that it reduces.
fn reduce(call: &Call, function: fn(Tensor, Vec<i64>) -> Tensor) -> Result<Tensor> {
    let (x, shape) = (call.tensor(0)?, call.value(0)?.shape());
    let mut axes = call.axes_from(1, shape.len())?.unwrap_or_default();
    if axes.is_empty() && !call.flag("noop_with_empty_axes", false) {
        axes = (0..shape.len()).collect();
    }
    let result = function(x, axes.iter().map(|&axis| axis as i64).collect()).to_dtype(x.dtype());
    let kept =
        shape.iter().enumerate().filter(|(axis, _)| !axes.contains(axis)).map(|(_, &size)| size);
    Ok(if call.flag("keepdims", true) { result } else { result.reshape(Vec::from_iter(kept)) })
}

fn mean(x: Tensor, axes: Vec<i64>) -> Tensor {
    if x.dtype().is_float() {
        return x.mean_keepdim(axes);
    }
    x.sum_keepdim(axes.clone()).trunc_divide(x.ones_like().sum_keepdim(axes))
}

/// The largest or the smallest element. That of no elements is the type's other end.
fn extreme(x: Tensor, axes: Vec<i64>, is_largest: bool) -> Tensor {
    let [lowest, highest] = match x.dtype() {
        DType::Bool => [0.0, 1.0],
        DType::U8 => [0.0, u8::MAX.into()],
        DType::I8 => [i8::MIN.into(), i8::MAX.into()],
        DType::I32 => [i32::MIN.into(), i32::MAX.into()],
        _ => [f64::NEG_INFINITY, f64::INFINITY],
    };
    let empty = axes.iter().filter(|&&axis| x.size(axis).known() == Some(0));
    let x = empty.fold(x, |x, &axis| x.pad(axis, 0, 1, if is_largest { lowest } else { highest }));
    if is_largest { x.amax_keepdim(axes) } else { x.amin_keepdim(axes) }
}

fn position(call: &Call, first: fn(Tensor, i64) -> Tensor) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axis = call.axis(0, x.rank())? as i64;
    let position = match call.flag("select_last_index", false) {
        true => -first(x.flip(axis), axis) + (x.size(axis) - 1),
        false => first(x, axis),
    };
    Ok(if call.flag("keepdims", true) { position.unsqueeze(axis) } else { position })
}

fn cumsum(call: &Call) -> Result<Tensor> {
    let (x, [axis]) = (call.tensor(0)?, exactly(call.integers(1)?)?);
    let axis = resolve(axis, x.rank())? as i64;
    let turned = |x: Tensor| if call.flag("reverse", false) { x.flip(axis) } else { x };
    let shift = i64::from(call.flag("exclusive", false));
    let terms = turned(x).pad(axis, shift, 0, 0).narrow(axis, 0, x.size(axis));
    Ok(turned(terms.cumsum(axis)).to_dtype(x.dtype()))
}

fn top_k(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor(0)?;
    let axis = call.axis(-1, shape_of(x).len())? as i64;
    let [count]: [Expr; 1] =
        if call.has(1) { exactly(call.sizes(1)?)? } else { [call.int("k", 1).into()] };
    let is_largest = call.flag("largest", true);
    if let (true, Ok(count @ 1..)) = (is_largest, fixed(count)) {
        let (values, positions) = x.topk(count as usize, axis);
        return Ok(vec![values, positions]);
    }
    let (values, positions) = x.sort(axis, is_largest);
    Ok(vec![values.narrow(axis, 0, count), positions.narrow(axis, 0, count)])
}
