//! Operators that make a tensor from attributes or from sizes.

use std::f64::consts::TAU;

use tensorweld_ir::{DType, Dim, Expr, Tensor};

use crate::Result;
use crate::call::{Call, exactly, fixed};
use crate::known::{Known, Number};
use crate::sizes::{is_positive, slice_bounds};
use crate::value::Value;

operators! { |call|
    Constant("value value_float value_floats value_int value_ints") => constant(call)?;
    ConstantOfShape("value") => {
        let value = call.node.find("value").and_then(|own| own.t.as_ref()).map(Known::read).transpose()?;
        let value = value.unwrap_or(Known::scalar(DType::F32, Number::Float(0.0)));
        Value::from(value).reshape(&[]).expand(&call.sizes(0)?)?
    };
    Shape("start end") => {
        let shape = call.value(0)?.shape();
        let given = [call.int("start", 0), call.int("end", i64::MAX)].map(Expr::from);
        let [start, end] = slice_bounds(given, (shape.len() as i64).into(), false)?;
        let part = &shape[fixed(start)? as usize..fixed(end)? as usize];
        Known::list(DType::I64, part.iter().map(|&size| Number::Int(size)))
    };
    Size("") => Known::scalar(DType::I64, Number::Int(Expr::product(&call.value(0)?.shape())));
    Range("") => range(call)?;
    HannWindow("output_datatype periodic") => cosine_window(call, [0.5, 0.5, 0.0])?;
    HammingWindow("output_datatype periodic") => cosine_window(call, [25.0 / 46.0, 21.0 / 46.0, 0.0])?;
    BlackmanWindow("output_datatype periodic") => cosine_window(call, [0.42, 0.5, 0.08])?;
    EyeLike("dtype k") => {
        let x = call.value(0)?;
        let [rows, columns] = exactly(x.shape())?.map(Tensor::arange);
        (columns - rows.unsqueeze(1)).eq(call.int("k", 0)).to_dtype(call.dtype("dtype", x.dtype())?)
    };
}

fn constant(call: &Call) -> Result<Value> {
    let [attribute] = &call.node.attribute[..] else { refuse!("it needs one value") };
    let known = match (attribute.name.as_str(), &attribute.t) {
        ("value", Some(tensor)) if tensor.is_external => {
            return call.scope.value(call.node.output.first().map_or("", String::as_str)).cloned();
        }
        ("value", Some(tensor)) => Known::read(tensor)?,
        ("value_float", _) => Known::scalar(DType::F32, Number::Float(attribute.f.unwrap_or(0.0))),
        ("value_int", _) => Known::scalar(DType::I64, Number::Int(attribute.i.into())),
        ("value_floats", _) => {
            Known::list(DType::F32, attribute.floats.iter().map(|&x| Number::Float(x)))
        }
        ("value_ints", _) => {
            Known::list(DType::I64, attribute.ints.iter().map(|&x| Number::Int(x.into())))
        }
        _ => refuse!("its value is no tensor"),
    };
    Ok(known.into())
}

fn cosine_window(call: &Call, [constant, first, second]: [f64; 3]) -> Result<Tensor> {
    let [length] = exactly(call.sizes(0)?)?.map(Dim::from);
    let angles = Tensor::arange(length) * TAU / (length - i64::from(!call.flag("periodic", true)));
    let window = constant - angles.cos() * first + (angles * 2.0).cos() * second;
    Ok(window.to_dtype(call.dtype("output_datatype", DType::F32)?))
}

fn range(call: &Call) -> Result<Value> {
    let dtype = call.value(0)?.dtype();
    if dtype.is_float() {
        let number = |input| call.floats(input).and_then(exactly).map(|[only]: [f64; 1]| only);
        let (start, end, step) = (number(0)?, number(1)?, number(2)?);
        let count = ((end - start) / step).ceil().max(0.0) as i64;
        return Ok((Tensor::arange(count) * step + start).to_dtype(dtype).into());
    }
    let size = |input| call.sizes(input).and_then(exactly).map(|[only]: [Expr; 1]| only);
    let (start, end, step) = (size(0)?, size(1)?, fixed(size(2)?)?);
    if step == 0 {
        refuse!("its step is zero");
    }
    let span = (end - start) * step.signum();
    let span = if is_positive(span + 1) { span } else { span.greatest(Expr::ZERO) };
    let count = span.div_ceil(step.saturating_abs());
    let known = Known::from_fn(dtype, &[count], |at| {
        Some(Number::Int(start + Expr::from(step) * at[0] as i64))
    });
    Ok(known.map_or_else(
        || (Tensor::arange(count) * step + Dim::from(start)).to_dtype(dtype).into(),
        Value::from,
    ))
}
