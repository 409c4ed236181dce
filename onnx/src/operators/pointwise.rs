//! Operators that work element by element.

use std::f64::consts::LN_2;

use tensorweld_ir::{DType, Literal, Tensor};

use crate::Result;
use crate::call::Call;
use crate::known::Number;
use crate::value::Value;

operators! { |call|
    Identity("") => call.value(0)?.clone();
    Cast("to saturate round_mode") => call.tensor(0)?.to_dtype(call.dtype("to", DType::F32)?);
    CastLike("saturate round_mode") => call.tensor(0)?.to_dtype(call.value(1)?.dtype());
    Dropout("ratio seed") => dropout(call)?;

    Abs("") => call.tensor(0)?.abs();
    Acos("") => call.tensor(0)?.acos();
    Acosh("") => in_f32(call, |x| logarithm_for_large(x, (x - 1.0 + ((x - 1.0) * (x + 1.0)).sqrt()).log1p()))?;
    Asin("") => call.tensor(0)?.asin();
    Asinh("") => in_f32(call, asinh)?;
    Atan("") => call.tensor(0)?.atan();
    Atanh("") => in_f32(call, |x| (x.log1p() - (-x).log1p()) * 0.5)?;
    Ceil("") => call.tensor(0)?.ceil();
    Cos("") => call.tensor(0)?.cos();
    Cosh("") => call.tensor(0)?.cosh();
    Erf("") => call.tensor(0)?.erf();
    Exp("") => call.tensor(0)?.exp();
    Floor("") => call.tensor(0)?.floor();
    Log("") => call.tensor(0)?.log();
    Neg("") => -call.tensor(0)?;
    Reciprocal("") => call.tensor(0)?.reciprocal();
    Round("") => call.tensor(0)?.round();
    Sign("") => call.tensor(0)?.sign();
    Sin("") => call.tensor(0)?.sin();
    Sinh("") => call.tensor(0)?.sinh();
    Sqrt("") => call.tensor(0)?.sqrt();
    Tan("") => call.tensor(0)?.tan();

    Celu("alpha") => in_f32(call, |x| (x / call.float("alpha", 1.0)).elu(1.0) * call.float("alpha", 1.0))?;
    Clip("min max") => clip(call)?;
    Elu("alpha") => call.tensor(0)?.elu(call.float("alpha", 1.0));
    Gelu("approximate") => match call.text("approximate", "none") {
        "none" => call.tensor(0)?.gelu(),
        "tanh" => call.tensor(0)?.gelu_tanh(),
        other => refuse!("the approximation `{other}` is not supported"),
    };
    HardSigmoid("alpha beta") => {
        in_f32(call, |x| (x * call.float("alpha", 0.2) + call.float("beta", 0.5)).clamp(0.0, 1.0))?
    };
    HardSwish("") => call.tensor(0)?.hardswish();
    LeakyRelu("alpha") => call.tensor(0)?.leaky_relu(call.float("alpha", 0.01));
    Mish("") => call.tensor(0)?.mish();
    PRelu("") => chain(call, |x, slope| x.lt(0).where_cond(x * slope, x))?;
    Relu("") => call.tensor(0)?.relu();
    Selu("alpha gamma") => {
        in_f32(call, |x| x.elu(call.float("alpha", 1.673_263_2)) * call.float("gamma", 1.050_701))?
    };
    Shrink("bias lambd") => in_f32(call, |x| {
        x.abs().gt(call.float("lambd", 0.5)).where_cond(x - x.sign() * call.float("bias", 0.0), 0.0)
    })?;
    Sigmoid("") => call.tensor(0)?.sigmoid();
    Softplus("") => call.tensor(0)?.softplus();
    Softsign("") => in_f32(call, |x| x / (x.abs() + 1.0))?;
    Swish("alpha") => in_f32(call, |x| x * (x * call.float("alpha", 1.0)).sigmoid())?;
    Tanh("") => call.tensor(0)?.tanh();
    ThresholdedRelu("alpha") => in_f32(call, |x| x.gt(call.float("alpha", 1.0)).where_cond(x, 0.0))?;

    Add | Sum("") => chain(call, |a, b| a + b)?;
    Sub("") => chain(call, |a, b| a - b)?;
    Mul("") => chain(call, |a, b| a * b)?;
    Div("") => chain(call, |a, b| if a.dtype().is_float() { a / b } else { a.trunc_divide(b) })?;
    Mod("fmod") => chain(call, if call.flag("fmod", false) { |a, b| a.fmod(b) } else { |a, b| a % b })?;
    Max("") => chain(call, |a, b| a.maximum(b))?;
    Min("") => chain(call, |a, b| a.minimum(b))?;
    Mean("") => chain(call, |a, b| a + b)?.tensor() / call.node.input.len() as f64;
    Pow("") => power(call)?;

    Equal("") => chain(call, |a, b| a.eq(b))?;
    Greater("") => chain(call, |a, b| a.gt(b))?;
    GreaterOrEqual("") => chain(call, |a, b| a.ge(b))?;
    Less("") => chain(call, |a, b| a.lt(b))?;
    LessOrEqual("") => chain(call, |a, b| a.le(b))?;
    IsNaN("") => call.tensor(0)?.isnan();
    IsInf("detect_negative detect_positive") => {
        let x = call.tensor(0)?;
        let is = |infinity: f64, name| x.eq(if call.flag(name, true) { infinity } else { f64::NAN });
        is(f64::INFINITY, "detect_positive") | is(f64::NEG_INFINITY, "detect_negative")
    };
    Not | BitwiseNot("") => !call.tensor(0)?;
    And | BitwiseAnd("") => chain(call, |a, b| a & b)?;
    Or | BitwiseOr("") => chain(call, |a, b| a | b)?;
    Xor | BitwiseXor("") => chain(call, |a, b| a ^ b)?;
    BitShift("direction") => shift(call)?;
    Where("") => {
        let [chosen, other] = [1, 2].map(|input| call.tensor(input).map(|x| with_room(call, x)));
        call.tensor(0)?.where_cond(chosen?, other?)
    };
}

/// Computes `function` of the first input in f32, and rounds once.
pub fn in_f32(call: &Call, function: impl FnOnce(Tensor) -> Tensor) -> Result<Tensor> {
    let x = call.tensor(0)?;
    Ok(function(x.to_dtype(DType::F32)).to_dtype(x.dtype()))
}

/// Folds `function` over the inputs. A lone number loses its axes meanwhile, so that it does not
/// widen a bf16 operand.
fn chain(call: &Call, function: fn(Tensor, Tensor) -> Tensor) -> Result<Value> {
    let values = call.values(0)?;
    let operands = values.iter().map(|value| match value.known().and_then(|known| known.only()) {
        Some(_) => value.tensor().reshape(()),
        None => with_room(call, value.tensor()),
    });
    let result = Value::from(operands.reduce(function).ok_or("it has no inputs")?);
    let rank = values.iter().map(|value| value.rank()).max().unwrap_or(0);
    result.expand(&vec![1.into(); rank])
}

/// `x`, in f32 if mixed precision has narrowed it and a number that it meets would overflow. Masks
/// are filled with f32's lowest, and a row of those is no row of infinities.
fn with_room(call: &Call, x: Tensor) -> Tensor {
    let overflows = |input| match call.known(input).ok().and_then(|known| known.only()) {
        Some(Number::Float(value)) => {
            value.is_finite() && Literal::Float(value).cast(x.dtype()).as_f32().is_infinite()
        }
        _ => false,
    };
    if (0..call.node.input.len()).any(overflows) { x.to_dtype(DType::F32) } else { x }
}

fn power(call: &Call) -> Result<Value> {
    let (x, exponent) = (call.tensor(0)?, call.value(1)?);
    let result = match exponent.known().and_then(|known| known.only()) {
        Some(number) if x.dtype().is_float() || matches!(number, Number::Int(_)) => {
            x.pow(number.operand())
        }
        _ if x.dtype().is_float() => x.pow(exponent.tensor().to_dtype(DType::F32)),
        _ if exponent.dtype().is_float() => refuse!("an integer to a float power is not supported"),
        _ => integer_power(x, exponent.tensor()),
    };
    Value::from(result.to_dtype(x.dtype())).expand(&exponent.shape())
}

/// By squaring. Only the powers of 0 and ±1 fit in 64 bits for an exponent above 63.
fn integer_power(base: Tensor, exponent: Tensor) -> Tensor {
    let exponent = exponent.to_dtype(DType::I64);
    let is_odd = (exponent & 1).ne(0);
    let small = (exponent.gt(63) | exponent.lt(0)).where_cond(is_odd.where_cond(63, 62), exponent);
    let step = |(product, square): (Tensor, Tensor), bit: i64| {
        ((small & (1 << bit)).ne(0).where_cond(product * square, product), square * square)
    };
    let (product, _) = (0..6).fold((base.ones_like(), base), step);
    (exponent.lt(0) & base.abs().ne(1)).where_cond(0, product)
}

fn clip(call: &Call) -> Result<Tensor> {
    let limit = |name, input| match call.node.find(name) {
        Some(_) => Some(Tensor::full((), call.float(name, 0.0))),
        None => call.optional(input),
    };
    let x = call.tensor(0)?;
    let raised = limit("min", 1).map_or(x, |low| x.clamp_min(low));
    Ok(limit("max", 2).map_or(raised, |high| raised.clamp_max(high)))
}

fn dropout(call: &Call) -> Result<Vec<Tensor>> {
    let is_zero = |input| Ok::<_, String>(call.floats(input)? == [0.0]);
    if call.has(2) && !is_zero(2)? && !(call.has(1) && is_zero(1)?) {
        refuse!("training mode is not supported; export the model after `eval()`");
    }
    let x = call.tensor(0)?;
    Ok(vec![x, x.ones_like().to_dtype(DType::Bool)])
}

fn shift(call: &Call) -> Result<Tensor> {
    let (x, places) = (call.tensor(0)?, call.tensor(1)?);
    if x.dtype() != DType::U8 {
        refuse!("it takes unsigned integers, not {}", x.dtype());
    }
    let factor = integer_power(Tensor::full((), 2), places.minimum(8));
    let shifted = match call.text("direction", "") {
        "LEFT" => x.to_dtype(DType::I64) * factor,
        "RIGHT" => x.to_dtype(DType::I64).trunc_divide(factor),
        other => refuse!("the direction cannot be `{other}`"),
    };
    Ok(shifted.to_dtype(DType::U8))
}

fn asinh(x: Tensor) -> Tensor {
    let sign = x.lt(0).where_cond(-1.0, 1.0);
    let size = x * sign;
    sign * logarithm_for_large(
        size,
        (size + size.square() / ((size.square() + 1.0).sqrt() + 1.0)).log1p(),
    )
}

/// `exact`, or `log(2x)` where the square in `exact` might overflow.
fn logarithm_for_large(x: Tensor, exact: Tensor) -> Tensor {
    const LARGE: f64 = 1e9;
    x.gt(LARGE).where_cond(x.clamp_min(LARGE).log() + LN_2, exact)
}
