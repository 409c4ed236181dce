//! Conversions between floats and 8-bit codes.

use tensorweld_ir::{DType, Tensor};

use crate::Result;
use crate::call::Call;
use crate::value::along;

operators! { |call|
    QuantizeLinear("axis block_size output_dtype saturate") => {
        let usual = call.value(2).map_or(DType::U8, |zero| zero.dtype());
        let dtype = if call.int("output_dtype", 0) == 0 { usual } else { call.dtype("output_dtype", usual)? };
        let (scale, zero) = parameters(call)?;
        codes((call.tensor(0)? / scale).to_dtype(DType::F32).round() + zero, dtype)?
    };
    DequantizeLinear("axis block_size") => {
        let (scale, zero) = parameters(call)?;
        ((call.tensor(0)?.to_dtype(DType::F32) - zero) * scale).to_dtype(scale.dtype())
    };
    DynamicQuantizeLinear("") => {
        let x = call.tensor(0)?.to_dtype(DType::F32);
        let (low, high) = (x.reshape(-1).amin(0).minimum(0), x.reshape(-1).amax(0).maximum(0));
        let scale = high.eq(low).where_cond(1.0, (high - low) / 255.0);
        let zero = codes((-low / scale).round(), DType::U8)?;
        vec![codes((x / scale).round() + zero, DType::U8)?, scale, zero]
    };
}

fn codes(steps: Tensor, dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::U8 => Ok(steps.clamp(0, 255).to_dtype(dtype)),
        DType::I8 => Ok(steps.clamp(-128, 127).to_dtype(dtype)),
        _ => refuse!("codes of {dtype} are not supported"),
    }
}

/// The scale and the f32 zero point, shaped to broadcast with the input.
fn parameters(call: &Call) -> Result<(Tensor, Tensor)> {
    let (x, scale) = (call.tensor(0)?, call.tensor(1)?);
    let zero = call.optional(2).unwrap_or(scale.zeros_like()).to_dtype(DType::F32);
    let spread = |own: Tensor| {
        if own.shape().iter().all(|size| size.known() == Some(1)) {
            return Ok::<_, String>(own.reshape(()));
        }
        let axis = call.axis(1, x.rank())?;
        Ok(match call.int("block_size", 0) {
            0 => along(own, axis, x.rank()),
            block => own.repeat_interleave(block, axis as i64).narrow(
                axis as i64,
                0,
                x.size(axis as i64),
            ),
        })
    };
    Ok((spread(scale)?, spread(zero)?))
}
