//! Rust expressions for index arithmetic and for a body's values.
//!
//! Value `n` is the variable `v{n}`, binding `n` is the pointer `b{n}`, and run-time size `n` is
//! `s{n}`. A value of any floating type is held as an f32.

use tensorweld_ir::kernel::{Guard, Kernel, Scalar, ValueId};
use tensorweld_ir::{Atom, BinaryOp, DType, Expr, Literal, Schema, UnaryOp, Var};

use crate::direct::is_adjacent;

pub fn index(schema: &Schema, expr: Expr) -> String {
    let index = |expr| index(schema, expr);
    let divide = |a: Expr, b: Expr, operator, function| match b.as_const() {
        Some(b @ 1..) if a.is_non_negative() => {
            format!("((({}) as u64 {operator} {b}) as i64)", index(a))
        }
        _ => format!("{function}({}, {})", index(a), index(b)),
    };
    if let Some(value) = expr.as_const() {
        return format!("{value}_i64");
    }
    expr.render(&|atom| match atom {
        Atom::Size { name, .. } => {
            let number = schema.sizes.iter().position(|size| size.name == name.0);
            format!("s{}", number.expect("the schema lists every size"))
        }
        Atom::Var(Var::Value(id), _) => format!("v{id}"),
        Atom::Var(var, _) => format!("{var:?}").to_lowercase(),
        Atom::Div(a, b) => divide(a, b, '/', "floor_div"),
        Atom::Mod(a, b) => divide(a, b, '%', "floor_mod"),
        Atom::Min(a, b) => format!("i64::min({}, {})", index(a), index(b)),
    })
}

pub fn holds(schema: &Schema, guard: &Guard) -> String {
    let tests: Vec<_> = guard.iter().map(|&e| format!("({} >= 0)", index(schema, e))).collect();
    if tests.is_empty() { "true".to_owned() } else { tests.join(" & ") }
}

/// The place of a buffer's element.
pub fn element(buffer: usize, offset: &str) -> String {
    format!("*b{buffer}.offset(({offset}) as isize)")
}

pub fn variable_type(dtype: DType) -> String {
    if dtype.is_float() { "f32".to_owned() } else { dtype.to_string() }
}

pub fn memory_type(dtype: DType) -> String {
    match dtype {
        DType::BF16 | DType::F16 => "u16".to_owned(),
        DType::Bool => "u8".to_owned(),
        _ => dtype.to_string(),
    }
}

pub fn to_memory(dtype: DType, value: &str) -> String {
    match dtype {
        DType::BF16 | DType::F16 => format!("to_{dtype}({value})"),
        DType::Bool => format!("{value} as u8"),
        _ => value.to_owned(),
    }
}

pub fn from_memory(dtype: DType, stored: &str) -> String {
    match dtype {
        DType::BF16 | DType::F16 => format!("from_{dtype}({stored})"),
        DType::Bool => format!("{stored} != 0"),
        _ => stored.to_owned(),
    }
}

pub fn literal(value: Literal, dtype: DType) -> String {
    match value.cast(dtype) {
        Literal::Int(x) if dtype == DType::Bool => (x != 0).to_string(),
        Literal::Int(x) => format!("{x}_{dtype}"),
        Literal::Float(x) if x.is_finite() => format!("{x:?}_f32"),
        Literal::Float(x) if x.is_nan() => "f32::NAN".to_owned(),
        Literal::Float(x) => format!("f32::{}INFINITY", if x < 0.0 { "NEG_" } else { "" }),
    }
}

/// A value in terms of its operands. The skeleton supplies accumulators and reductions.
pub fn value(schema: &Schema, kernel: &Kernel, id: ValueId) -> String {
    let dtype = kernel.body[id as usize].dtype;
    let dtype_of = |id: ValueId| kernel.body[id as usize].dtype;
    let holds = |guard| holds(schema, guard);
    let rounded = |exact: String| match dtype {
        DType::BF16 | DType::F16 => from_memory(dtype, &to_memory(dtype, &exact)),
        _ => exact,
    };
    match kernel.body[id as usize].op {
        Scalar::Const(value) => literal(value, dtype),
        Scalar::Immediate(number) => format!("call.immediates[{number}]"),
        Scalar::Index(expr) => index(schema, expr),
        Scalar::Holds(ref guard) => holds(guard),
        Scalar::Load { buffer, offset, ref guard } => {
            let load = from_memory(dtype, &element(buffer, &index(schema, offset)));
            let zero = literal(Literal::Int(0), dtype);
            let start = offset.with(Var::Lane, Expr::ZERO);
            let is_whole_run = is_adjacent(offset)
                && guard.iter().all(|bound| !bound.uses(Var::Lane))
                && kernel.body[id as usize].op.operands().is_empty();
            if guard.is_empty() {
                load
            } else if is_whole_run {
                // Choosing where to load from leaves no branch or mask in the loop.
                let run = format!(
                    "b{buffer}.wrapping_offset(({} + first) as isize)",
                    index(schema, start)
                );
                from_memory(
                    dtype,
                    &format!("*or_zeros({}, {run}).offset(i as isize)", holds(guard)),
                )
            } else {
                format!("if {} {{ {load} }} else {{ {zero} }}", holds(guard))
            }
        }
        Scalar::Position { index: a, extent } => {
            format!("v{a}.min({}).max(0)", index(schema, extent - 1))
        }
        Scalar::Unary(op, a) => rounded(unary(op, dtype, &format!("v{a}"))),
        Scalar::Binary(op, a, b) => {
            rounded(binary(op, dtype_of(a), &format!("v{a}"), &format!("v{b}")))
        }
        Scalar::MulAdd(a, b, c) => rounded(format!("mul_add::<FMA>(v{a}, v{b}, v{c})")),
        Scalar::Select(condition, a, b) => format!("if v{condition} {{ v{a} }} else {{ v{b} }}"),
        Scalar::Cast(a) => rounded(cast(dtype_of(a), dtype, &format!("v{a}"))),
        Scalar::Random(key, stream, counter) => format!("uniform(v{key}, v{stream}, v{counter})"),
        Scalar::Accumulator(_) => "*accumulator.offset(i as isize)".to_owned(),
        Scalar::RowReduce(..) => format!("total{id}.get(i)"),
        Scalar::Shifted(..) => unreachable!("this target has no window of rows"),
    }
}

/// About how many simple operations a value takes.
pub fn cost(op: &Scalar) -> i64 {
    use UnaryOp::{Cos, Erf, Exp, Log, Log1p, Rsqrt, Sigmoid, Sin, Sqrt, Tanh};
    match op {
        Scalar::Const(_) | Scalar::Immediate(_) => 0,
        Scalar::Unary(Sin | Cos, _) | Scalar::Binary(BinaryOp::Pow, ..) => 50,
        Scalar::Unary(Exp | Log | Log1p | Tanh | Sigmoid | Erf, _) | Scalar::Random(..) => 20,
        Scalar::Unary(Sqrt | Rsqrt, _) | Scalar::Binary(BinaryOp::Div | BinaryOp::Rem, ..) => 5,
        _ => 1,
    }
}

fn cast(from: DType, to: DType, x: &str) -> String {
    match (from, to) {
        _ if variable_type(from) == variable_type(to) => x.to_owned(),
        (_, DType::Bool) => format!("{x} != {}", literal(Literal::Int(0), from)),
        (DType::Bool, _) => format!("{x} as u8 as {}", variable_type(to)),
        _ if from.is_float() => format!("{x} as i64 as {to}"),
        _ => format!("{x} as {}", variable_type(to)),
    }
}

fn unary(op: UnaryOp, dtype: DType, x: &str) -> String {
    let method = |name| format!("{x}.{name}()");
    let function = |name| format!("{name}::<FMA>({x})");
    match op {
        UnaryOp::Not => format!("!{x}"),
        UnaryOp::Neg if dtype.is_float() => format!("-{x}"),
        UnaryOp::Neg if dtype != DType::Bool => method("wrapping_neg"),
        UnaryOp::Abs if matches!(dtype, DType::I8 | DType::I32 | DType::I64) => {
            method("wrapping_abs")
        }
        _ if !dtype.is_float() => x.to_owned(),
        UnaryOp::Neg | UnaryOp::Abs => method("abs"),
        UnaryOp::Exp => function("exp"),
        UnaryOp::Log => function("log"),
        UnaryOp::Log1p => function("log1p"),
        UnaryOp::Tanh => function("tanh"),
        UnaryOp::Sigmoid => function("sigmoid"),
        UnaryOp::Erf => function("erf"),
        UnaryOp::Sqrt => method("sqrt"),
        UnaryOp::Rsqrt => method("sqrt().recip"),
        UnaryOp::Sin => function("sin"),
        UnaryOp::Cos => function("cos"),
        UnaryOp::Floor => method("floor"),
        UnaryOp::Ceil => method("ceil"),
        UnaryOp::Round => method("round_ties_even"),
        UnaryOp::Trunc => method("trunc"),
    }
}

/// `dtype` is the operands'.
pub fn binary(op: BinaryOp, dtype: DType, a: &str, b: &str) -> String {
    let infix = |operator| format!("{a} {operator} {b}");
    let method = |name| format!("{}::{name}({a}, {b})", variable_type(dtype));
    let unless_zero = |name| format!("if {b} == 0 {{ 0 }} else {{ {} }}", method(name));
    let either = |float: String, integer: String| if dtype.is_float() { float } else { integer };
    match op {
        BinaryOp::Add => either(infix("+"), method("wrapping_add")),
        BinaryOp::Sub => either(infix("-"), method("wrapping_sub")),
        BinaryOp::Mul => either(infix("*"), method("wrapping_mul")),
        BinaryOp::Div => either(infix("/"), unless_zero("wrapping_div")),
        BinaryOp::Rem => either(infix("%"), unless_zero("wrapping_rem")),
        BinaryOp::Pow => format!("pow::<FMA>({a}, {b})"),
        BinaryOp::Max => either(format!("maximum({a}, {b})"), method("max")),
        BinaryOp::Min => either(format!("minimum({a}, {b})"), method("min")),
        BinaryOp::Eq => infix("=="),
        BinaryOp::Ne => infix("!="),
        BinaryOp::Lt => infix("<"),
        BinaryOp::Le => infix("<="),
        BinaryOp::And => infix("&"),
        BinaryOp::Or => infix("|"),
        BinaryOp::Xor => infix("^"),
    }
}
