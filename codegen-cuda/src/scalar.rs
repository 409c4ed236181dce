//! Scalar operations as C expressions. Narrow floats are held as `float`, narrow integers as `int`.

use tensorweld_ir::kernel::{Kernel, Scalar, ValueId};
use tensorweld_ir::{BinaryOp, DType, Literal, UnaryOp};

pub fn stored_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::BF16 => "bf16",
        DType::F16 => "f16",
        DType::I64 => "i64",
        DType::I32 => "int",
        DType::I8 => "i8",
        _ => "u8",
    }
}

pub fn held_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::I64 => "i64",
        _ if dtype.is_float() => "float",
        _ => "int",
    }
}

pub fn literal(literal: Literal) -> String {
    match literal {
        Literal::Float(x) if x.is_finite() => format!("({x:?}f)"),
        Literal::Float(x) => format!("__uint_as_float({:#X}u)", x.to_bits()),
        Literal::Int(i64::MIN) => "(i64)(1ull << 63)".into(),
        Literal::Int(x) => format!("({x}ll)"),
    }
}

pub fn unary(op: UnaryOp, x: &str, dtype: DType) -> String {
    if !dtype.is_float() {
        return match op {
            UnaryOp::Not if dtype == DType::Bool => format!("!{x}"),
            UnaryOp::Not => wrapped(format!("~{x}"), dtype),
            UnaryOp::Neg => wrapped(format!("0 - (u64){x}"), dtype),
            UnaryOp::Abs => wrapped(format!("{x} < 0 ? 0 - (u64){x} : (u64){x}"), dtype),
            _ => x.into(),
        };
    }
    let function = match op {
        UnaryOp::Neg => "-",
        UnaryOp::Not => "",
        UnaryOp::Abs => "fabsf",
        UnaryOp::Exp => "exponential",
        UnaryOp::Log => "logf",
        UnaryOp::Log1p => "log1pf",
        UnaryOp::Sqrt => "sqrtf",
        UnaryOp::Rsqrt => "rsqrtf",
        UnaryOp::Sin => "sinf",
        UnaryOp::Cos => "cosf",
        UnaryOp::Tanh => "tanhf",
        UnaryOp::Sigmoid => "sigmoid",
        UnaryOp::Erf => "erff",
        UnaryOp::Floor => "floorf",
        UnaryOp::Ceil => "ceilf",
        UnaryOp::Round => "rintf",
        UnaryOp::Trunc => "truncf",
    };
    format!("{function}({x})")
}

/// Whether the value is only ever scaled and added to a constant no smaller than the scale, as in
/// GELU, so that its digits below one's do not count.
pub fn is_swamped(kernel: &Kernel, id: ValueId) -> bool {
    let size = |id: ValueId| match kernel.body[id as usize].op {
        Scalar::Const(literal) => literal.as_f32().abs(),
        _ => f32::NAN,
    };
    let mut users = kernel.body.iter().filter(|value| value.op.operands().contains(&id));
    kernel.stores.iter().all(|store| store.value() != id)
        && users.all(|user| match user.op {
            Scalar::MulAdd(a, b, c) => size(c) >= size(if a == id { b } else { a }),
            Scalar::Binary(BinaryOp::Add, a, b) => size(if a == id { b } else { a }) >= 1.0,
            _ => false,
        })
}

/// `dtype` is the operands'.
pub fn binary(op: BinaryOp, a: &str, b: &str, dtype: DType) -> String {
    let infix = |symbol: &str| format!("{a} {symbol} {b}");
    let call = |function: &str| format!("{function}({a}, {b})");
    let arithmetic = |symbol: &str| match dtype.is_float() {
        true => infix(symbol),
        false => wrapped(format!("(u64){a} {symbol} (u64){b}"), dtype),
    };
    match op {
        BinaryOp::Add => arithmetic("+"),
        BinaryOp::Sub => arithmetic("-"),
        BinaryOp::Mul => arithmetic("*"),
        BinaryOp::Div if dtype.is_float() => infix("/"),
        BinaryOp::Rem if dtype.is_float() => call("fmodf"),
        BinaryOp::Div => wrapped(call("divided"), dtype),
        BinaryOp::Rem => wrapped(call("left_over"), dtype),
        BinaryOp::Pow => call("powf"),
        BinaryOp::Max => call("Max::of"),
        BinaryOp::Min => call("Min::of"),
        BinaryOp::Eq => infix("=="),
        BinaryOp::Ne => infix("!="),
        BinaryOp::Lt => infix("<"),
        BinaryOp::Le => infix("<="),
        BinaryOp::And => infix("&"),
        BinaryOp::Or => infix("|"),
        BinaryOp::Xor => infix("^"),
    }
}

/// A narrow float still has to be rounded afterwards.
pub fn cast(x: &str, from: DType, to: DType) -> String {
    match to {
        DType::Bool => format!("{x} != 0"),
        _ if to.is_float() => format!("(float){x}"),
        _ if from.is_float() => wrapped(format!("to_integer({x})"), to),
        _ => wrapped(x.into(), to),
    }
}

fn wrapped(integer: String, dtype: DType) -> String {
    format!("({})({integer})", stored_type(dtype))
}
