//! Reading and writing at positions that are themselves tensors.

use tensorweld_ir::{DType, Dim, Expr, Tensor};

use crate::Result;
use crate::call::{Call, exactly, resolve};
use crate::value::{along, shape_of, wrapped};

operators! { |call|
    Gather("axis") => call.value(0)?.take(call.axis(0, call.value(0)?.rank())?, call.value(1)?);
    GatherElements("axis") => {
        let (x, axis, indices) = elements(call)?;
        let others = (0..x.rank() as i64).filter(|&other| other != axis);
        others.fold(x, |x, other| x.narrow(other, 0, indices.size(other))).gather(axis, indices)
    };
    GatherND("batch_dims") => gather_nd(call)?;
    Scatter | ScatterElements("axis reduction") => scatter_elements(call)?;
    ScatterND("reduction") => scatter_nd(call)?;
    TensorScatter("axis mode") => tensor_scatter(call)?;
    OneHot("axis") => {
        let ([classes], values) = (exactly(call.floats(1)?)?, call.tensor(2)?);
        let labels = wrapped(call.tensor(0)?.to_dtype(DType::I64), (classes as i64).into());
        let is_hot = labels.unsqueeze(-1).eq(Tensor::arange(classes as i64)).movedim(-1, call.int("axis", -1));
        is_hot.where_cond(values.select(0, 1), values.select(0, 0))
    };
    ReverseSequence("batch_axis time_axis") => {
        let (x, rank) = (call.tensor(0)?, call.value(0)?.rank());
        let time = resolve(call.int("time_axis", 0), rank)?;
        let lengths = along(call.tensor(1)?, resolve(call.int("batch_axis", 1), rank)?, rank);
        let steps = along(Tensor::arange(x.size(time as i64)), time, rank);
        x.gather(time as i64, steps.lt(lengths).where_cond(lengths - 1 - steps, steps).expand(x.shape()))
    };
}

/// The data, the axis and the indices of an operator that has an index for each element.
fn elements(call: &Call) -> Result<(Tensor, i64, Tensor)> {
    let x = call.tensor(0)?;
    let axis = call.axis(0, x.rank())? as i64;
    Ok((x, axis, wrapped(call.tensor(1)?, x.size(axis).expr())))
}

/// The row-major positions in `sizes` of the coordinates along the last axis of `indices`. One that
/// is out of range gives -1, which fails the call.
fn flat_positions(indices: Tensor, sizes: &[Expr]) -> Tensor {
    let (mut flat, mut is_inside) =
        (Tensor::full((), 0), Tensor::full((), 1).to_dtype(DType::Bool));
    for (at, &size) in sizes.iter().enumerate() {
        let (index, size) = (wrapped(indices.select(-1, at), size), Dim::from(size));
        (flat, is_inside) = (flat * size + index, is_inside & index.ge(0) & index.lt(size));
    }
    is_inside.where_cond(flat, -1)
}

/// Cuts a shape into the `batch` first axes, those that `indices` has coordinates for, and the rest.
fn indexed(shape: &[Expr], batch: usize, indices: Tensor) -> Result<[&[Expr]; 3]> {
    let end = indices.size(-1).known().filter(|&depth| depth > 0).map(|depth| batch + depth);
    match end.filter(|&end| end <= shape.len() && batch < indices.rank()) {
        Some(end) => Ok([&shape[..batch], &shape[batch..end], &shape[end..]]),
        None => refuse!("the indices {:?} are no coordinates in {shape:?}", indices.shape()),
    }
}

fn gather_nd(call: &Call) -> Result<Tensor> {
    let (x, indices) = (call.tensor(0)?, call.tensor(1)?);
    let (shape, batch) = (shape_of(x), resolve(call.int("batch_dims", 0), x.rank())?);
    let parts = indexed(&shape, batch, indices)?;
    let [outer, slots, inner] = parts.map(Expr::product);
    let positions = flat_positions(indices, parts[1]);
    let count = Expr::product(shape_of(positions).get(batch..).unwrap_or_default());
    let lines = positions.reshape((outer, count, 1)).expand((outer, count, inner));
    Ok(x.reshape((outer, slots, inner))
        .gather(1, lines)
        .reshape([&shape_of(positions), parts[2]].concat()))
}

fn scatter(call: &Call, x: Tensor, axis: i64, indices: Tensor, updates: Tensor) -> Result<Tensor> {
    Ok(match call.text("reduction", "none") {
        "none" => x.scatter(axis, indices, updates),
        "add" => x.scatter_add(axis, indices, updates),
        "max" => x.maximum(x.scatter_max(axis, indices, updates)),
        "min" => x.minimum(-(-x).scatter_max(axis, indices, -updates)),
        other => refuse!("the reduction `{other}` is not supported"),
    })
}

fn scatter_elements(call: &Call) -> Result<Tensor> {
    let (mut x, axis, indices) = elements(call)?;
    // Along the other axes, the indices may cover only the start.
    let mut untouched = Vec::new();
    for other in (0..x.rank() as i64).filter(|&other| other != axis) {
        let covered = indices.size(other);
        untouched.push((other, x.narrow(other, covered, x.size(other) - covered)));
        x = x.narrow(other, 0, covered);
    }
    let written = scatter(call, x, axis, indices, call.tensor(2)?)?;
    Ok(untouched.into_iter().rfold(written, |x, (other, rest)| Tensor::cat([x, rest], other)))
}

fn scatter_nd(call: &Call) -> Result<Tensor> {
    let (x, indices) = (call.tensor(0)?, call.tensor(1)?);
    let shape = shape_of(x);
    let parts = indexed(&shape, 0, indices)?;
    let [_, slots, inner] = parts.map(Expr::product);
    let positions = flat_positions(indices, parts[1]).reshape(-1).unsqueeze(1);
    let updates = call.tensor(2)?.reshape((positions.size(0), inner));
    let lines = positions.expand(updates.shape());
    Ok(scatter(call, x.reshape((slots, inner)), 0, lines, updates)?.reshape(shape))
}

fn tensor_scatter(call: &Call) -> Result<Tensor> {
    let (cache, updates) = (call.tensor(0)?, call.tensor(1)?);
    let (rank, axis) = (cache.rank(), call.axis(-2, cache.rank())?);
    let steps = along(Tensor::arange(updates.size(axis as i64)), axis, rank);
    let positions = call.optional(2).map_or(steps, |starts| along(starts, 0, rank) + steps);
    let positions = match call.text("mode", "linear") {
        "linear" => positions,
        "circular" => positions % cache.size(axis as i64),
        other => refuse!("the mode `{other}` is not supported"),
    };
    Ok(cache.scatter(axis as i64, positions.expand(updates.shape()), updates))
}
