//! The functions and methods that the evaluator implements itself: the `Tensor` API, which it
//! forwards to `tensorweld_ir`, and a part of the standard library.

/// Defines a table of methods, or without `for` a receiver, of functions.
///
/// A row `name(argument: Type);` forwards to the real method or function of that name. A row
/// `name(argument: Type) => expression;` computes its result from the names between the bars.
macro_rules! table {
    ($table:ident for $receiver:ty, |$evaluator:ident, $this:ident| {
        $($name:ident($($argument:ident: $ty:ty),*) $(=> $body:expr)?;)*
    }) => {
        pub(super) const $table: $crate::eval::library::Table = &[$(
            table!(@row $evaluator $name($this: $receiver $(, $argument: $ty)*)
                table!(@first $($body,)? $this.$name($($argument),*)))
        ),*];
    };
    ($table:ident in $owner:ty, |$evaluator:ident| {
        $($name:ident($($argument:ident: $ty:ty),*) $(=> $body:expr)?;)*
    }) => {
        pub(super) const $table: $crate::eval::library::Table = &[$(
            table!(@row $evaluator $name($($argument: $ty),*)
                table!(@first $($body,)? <$owner>::$name($($argument),*)))
        ),*];
    };
    (@first $first:expr $(, $second:expr)?) => { $first };
    (@row $evaluator:ident $name:ident($($argument:ident: $ty:ty),*) $body:expr) => {
        (stringify!($name), |#[allow(unused_variables)] $evaluator, arguments| {
            let Ok([$($argument),*]) = <[Value; _]>::try_from(arguments) else {
                $crate::eval::fail!("wrong number of arguments for `{}`", stringify!($name));
            };
            $(#[allow(unused_variables)] let $argument: $ty = $argument.get()?;)*
            Ok(Value::from($body))
        })
    };
}

mod callback;
mod collections;
mod convert;
mod iterators;
mod numbers;
#[cfg(feature = "onnx")]
mod onnx;
mod tensors;

pub use tensors::check_tensor;

use tensorweld_ir::Quantization;

use super::value::Value;
use super::{Evaluator, Flow};
use crate::ast::{IntType, Name};

/// A built-in function. A method's first argument is a mutable borrow of its receiver.
pub type Native = fn(&mut Evaluator, Vec<Value>) -> Flow<Value>;
type Row = (&'static str, Native);
type Table = &'static [Row];

/// The methods of the values whose [`Value::type_name`] is `owner`.
pub fn methods(owner: &str) -> impl Iterator<Item = &'static Row> {
    let tables: &[Table] = match owner {
        "Tensor" => &[tensors::TENSOR],
        "Param" => &[tensors::PARAM],
        "Buffer" => &[tensors::BUFFER],
        "Grads" => &[tensors::GRADS],
        "Dim" => &[tensors::DIM],
        "Json" => &[tensors::JSON],
        "DType" => &[tensors::DTYPE],
        #[cfg(feature = "onnx")]
        "Onnx" => &[onnx::ONNX],
        "f64" => &[numbers::FLOAT],
        "bool" => &[numbers::BOOL],
        "str" | "String" => &[collections::STR],
        "Vec" => &[collections::LIST],
        "Option" => &[collections::OPTION],
        "Range" => &[iterators::RANGE, iterators::ITERATOR],
        "Iterator" => &[iterators::ITERATOR],
        _ if is_number(owner) => &[numbers::INT],
        _ => &[],
    };
    tables.iter().copied().flatten()
}

/// The methods of every value, which a model's own `impl` overrides.
pub fn common_methods() -> impl Iterator<Item = &'static Row> {
    collections::ANY.iter().chain(tensors::STATE)
}

/// The functions that are called as `owner::name`, or with an empty `owner` as `name`.
pub fn functions(owner: &str) -> impl Iterator<Item = &'static Row> {
    let tables: &[Table] = match owner {
        "" => &[tensors::FREE, collections::FREE, iterators::FREE],
        "tensorweld" => &[tensors::FREE],
        "Tensor" => &[tensors::NEW_TENSOR],
        "Param" => &[tensors::NEW_PARAM],
        "Buffer" => &[tensors::NEW_BUFFER],
        "Dim" => &[tensors::NEW_DIM],
        "Json" => &[tensors::NEW_JSON],
        "Grads" => &[tensors::NEW_GRADS],
        #[cfg(feature = "onnx")]
        "Onnx" => &[onnx::NEW_ONNX],
        "Vec" => &[collections::NEW_LIST],
        "str" | "String" => &[collections::NEW_STRING],
        "Box" | "Rc" | "Arc" => &[collections::NEW_BOX],
        "Option" | "Default" | "mem" => &[collections::FREE],
        "iter" => &[iterators::FREE],
        "f64" => &[numbers::NEW_FLOAT],
        _ if is_number(owner) => &[numbers::NEW_INT],
        _ => &[],
    };
    tables.iter().copied().flatten()
}

/// The owner and the name of a built-in path.
pub fn split(path: &[Name]) -> (&str, &str) {
    match path {
        [.., owner, name] => (owner, name),
        [name] => ("", name),
        [] => ("", ""),
    }
}

pub fn is_number(owner: &str) -> bool {
    matches!(owner, "{integer}" | "f64") || IntType::named(owner).is_some()
}

/// Whether this is one of `f32::consts`.
pub fn is_f32(path: &[Name]) -> bool {
    matches!(path, [.., ty, _, _] if &**ty == "f32")
}

pub fn constant(path: &[Name]) -> Option<Value> {
    match split(path) {
        ("" | "Option", "None") => Some(None::<Value>.into()),
        ("Quantization", name) => Quantization::named(name).map(Value::from),
        ("DType", name) => tensors::dtype(name),
        (owner, name) => numbers::constant(owner, name).map(|value| match value {
            Value::Float(value) if is_f32(path) => Value::Float((value as f32).into()),
            value => value,
        }),
    }
}
