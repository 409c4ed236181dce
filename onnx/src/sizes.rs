//! Arithmetic on known values, which turns an exporter's computed shapes into run-time sizes.

use tensorweld_ir::{BinaryOp, DType, Expr, Literal, Tensor, UnaryOp};

use crate::Result;
use crate::call::Call;
use crate::known::{Known, Number};
use crate::value::broadcast;

/// The result of a pointwise node whose operands are known, if it can be worked out.
pub fn fold(call: &Call) -> Option<Known> {
    if call.operator() == "Clip" {
        return clip(call);
    }
    let values = call.values(0).ok()?;
    let first = values.first()?.known()?;
    let cast_to = |dtype| map(first, dtype, |x| cast(x, dtype));
    if call.operator() == "CastLike" {
        return cast_to(values.get(1)?.dtype());
    }
    let operands = values.iter().map(|value| value.known()).collect::<Option<Vec<_>>>()?;
    let unary = |op: UnaryOp| map(first, first.dtype, |x| unary(op, x, first.dtype));
    let zip = |dtype, element: &dyn Fn(&[Number]) -> Option<Number>| {
        let shape = broadcast(&Vec::from_iter(values.iter().map(|value| value.shape()))).ok()?;
        Known::from_fn(dtype, &shape, |position| {
            element(&operands.iter().map(|own| own.at(position)).collect::<Option<Vec<_>>>()?)
        })
    };
    let is_uniform = operands.iter().all(|own| own.dtype == first.dtype);
    let chain = |op: BinaryOp| {
        let step = |a, &b: &Number| binary(op, a, b, first.dtype);
        zip(first.dtype, &|all| all[1..].iter().try_fold(all[0], step)).filter(|_| is_uniform)
    };
    let compare = |op: BinaryOp, [left, right]: [usize; 2]| {
        let element = |all: &[Number]| binary(op, *all.get(left)?, *all.get(right)?, DType::Bool);
        zip(DType::Bool, &element).filter(|_| is_uniform)
    };
    let is_float = first.dtype.is_float();
    match call.operator() {
        "Cast" => cast_to(call.dtype("to", first.dtype).ok()?),
        "Neg" => unary(UnaryOp::Neg),
        "Abs" => unary(UnaryOp::Abs),
        "Not" if !is_float => unary(UnaryOp::Not),
        "Sqrt" if is_float => unary(UnaryOp::Sqrt),
        "Floor" => unary(UnaryOp::Floor),
        "Ceil" => unary(UnaryOp::Ceil),
        "Reciprocal" if is_float => {
            map(first, first.dtype, |x| binary(BinaryOp::Div, Number::Float(1.0), x, first.dtype))
        }
        "Add" => chain(BinaryOp::Add),
        "Sub" => chain(BinaryOp::Sub),
        "Mul" => chain(BinaryOp::Mul),
        "Div" => chain(BinaryOp::Div),
        "Pow" if is_float => chain(BinaryOp::Pow),
        "Max" => chain(BinaryOp::Max),
        "Min" => chain(BinaryOp::Min),
        "And" if !is_float => chain(BinaryOp::And),
        "Or" if !is_float => chain(BinaryOp::Or),
        "Mod" if !call.flag("fmod", false) => zip(first.dtype, &|all| {
            let (a, b) = (all[0].size()?, all.get(1)?.size()?);
            if a.as_const().is_some() && b.as_const() > Some(0) {
                return Some(Number::Int(a % b));
            }
            // A roll's shift may be negative, which a size may not.
            let a = if a.is_non_negative() { a } else { a + b };
            let a = demanding(Some(a).filter(|&a| is_positive(a + 1) && is_positive(b))?);
            Some(Number::Int(if is_positive(b - a) { a } else { a % (demanding(b - 1) + 1) }))
        }),
        "Equal" => compare(BinaryOp::Eq, [0, 1]),
        "Less" => compare(BinaryOp::Lt, [0, 1]),
        "LessOrEqual" => compare(BinaryOp::Le, [0, 1]),
        "Greater" => compare(BinaryOp::Lt, [1, 0]),
        "GreaterOrEqual" => compare(BinaryOp::Le, [1, 0]),
        "Where" if operands.get(1)?.dtype == operands.get(2)?.dtype => {
            zip(operands[1].dtype, &|all| {
                Some(all[if all[0].literal()?.as_i64() != 0 { 1 } else { 2 }])
            })
        }
        "ReduceProd" if first.shape.len() == 1 && !call.flag("noop_with_empty_axes", false) => {
            let product = Number::Int(Expr::product(&first.sizes()?));
            let shape = if call.flag("keepdims", true) { vec![1] } else { Vec::new() };
            (first.dtype == DType::I64)
                .then(|| Known { shape, ..Known::scalar(DType::I64, product) })
        }
        _ => None,
    }
}

fn clip(call: &Call) -> Option<Known> {
    let limits = [(1, "min", BinaryOp::Max), (2, "max", BinaryOp::Min)];
    limits.into_iter().try_fold(call.known(0).ok()?.clone(), |known, (input, name, op)| {
        let limit = match call.node.find(name) {
            Some(_) => Number::Float(call.float(name, 0.0) as f32),
            None if call.has(input) => call.known(input).ok()?.only()?,
            None => return Some(known),
        };
        map(&known, known.dtype, |x| binary(op, x, limit, known.dtype))
    })
}

fn map(known: &Known, dtype: DType, element: impl Fn(Number) -> Option<Number>) -> Option<Known> {
    let elements = known.elements.iter().map(|&x| element(x)).collect::<Option<_>>()?;
    Some(Known { dtype, shape: known.shape.clone(), elements })
}

fn cast(x: Number, dtype: DType) -> Option<Number> {
    match x.literal() {
        Some(literal) => Some(literal.cast(dtype).into()),
        None => holding(x.size()?, dtype),
    }
}

/// A size as an element of this type, if it fits on every call.
fn holding(size: Expr, dtype: DType) -> Option<Number> {
    let (low, high) = size.range();
    let fits = |bound| Literal::Int(bound).cast(dtype) == Literal::Int(bound);
    (fits(low) && fits(high)).then_some(Number::Int(size))
}

fn unary(op: UnaryOp, x: Number, dtype: DType) -> Option<Number> {
    match (x.literal(), op) {
        (Some(literal), _) => Some(op.apply(literal, dtype).cast(dtype).into()),
        (None, UnaryOp::Neg) => holding(-x.size()?, dtype),
        (None, UnaryOp::Abs) => holding(x.size()?.greatest(-x.size()?), dtype),
        _ => None,
    }
}

/// `dtype` is the result's.
fn binary(op: BinaryOp, a: Number, b: Number, dtype: DType) -> Option<Number> {
    if let (Some(a), Some(b)) = (a.literal(), b.literal()) {
        return Some(op.apply(a, b, dtype).cast(dtype).into());
    }
    let (a, b) = (a.size()?, b.size()?);
    let decided =
        |is_true: bool, is_false: bool| (is_true != is_false).then_some(i64::from(is_true).into());
    let (is_less, is_greater) = ((b - a - 1).is_non_negative(), (a - b - 1).is_non_negative());
    let size = match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        // ONNX rounds towards zero, and sizes round down.
        BinaryOp::Div => match a.exact_div(b) {
            Some(quotient) => quotient,
            None if is_positive(b) && is_positive(a + 1) => demanding(a) / b,
            None => return None,
        },
        BinaryOp::Max => a.greatest(b),
        BinaryOp::Min => a.least(b),
        BinaryOp::Eq => decided(a == b, is_less || is_greater)?,
        BinaryOp::Lt => decided(is_less, (a - b).is_non_negative())?,
        BinaryOp::Le => decided((b - a).is_non_negative(), is_greater)?,
        _ => return None,
    };
    holding(size, dtype)
}

/// Whether it is positive on every call in which no run-time size is zero, as exporters assume.
pub fn is_positive(size: Expr) -> bool {
    let shifted = |name: tensorweld_ir::Name, max: i64| Expr::size(name.0, (max - 1).max(0)) + 1;
    (size.substitute_sizes(&shifted) - 1).is_non_negative()
}

/// Has each call fail in which `size` is negative.
fn demanding(size: Expr) -> Expr {
    Tensor::arange(size);
    size
}

/// The smaller of the two. It is one of them if only a size of zero could make it the other, so
/// that `x[:, :1]` has an axis of one. Such calls then fail.
fn lesser(a: Expr, b: Expr) -> Expr {
    match a.least(b) {
        least if least == a || least == b => least,
        _ if is_positive(b - a + 1) => b - demanding(b - a),
        _ if is_positive(a - b + 1) => a - demanding(a - b),
        least => least,
    }
}

/// A slice's bounds within an axis of `length`, as Python clamps them. With `is_reversed` they count
/// along the reversed axis.
pub fn slice_bounds(given: [Expr; 2], length: Expr, is_reversed: bool) -> Result<[Expr; 2]> {
    let clamped = |bound: Expr| {
        let far = length.upper_bound().saturating_add(1);
        let bound = bound.as_const().map_or(bound, |bound| bound.clamp(-far, far).into());
        let turn = i64::from(is_reversed);
        let position = if is_positive(bound + 1) {
            lesser(demanding(bound) + turn, length)
        } else if is_positive(-bound) {
            length - lesser(demanding(-bound - 1) + 1 - turn, length)
        } else {
            refuse!(
                "the bound {bound} counts from the start on some calls, and from the end on others"
            );
        };
        Ok(if is_reversed { length - position } else { position })
    };
    let (start, end) = (clamped(given[0])?, clamped(given[1])?);
    Ok([lesser(start, end), end])
}
