//! Conversions between values and the Rust types that the tables are written in.

use std::rc::Rc;

use tensorweld_ir::{
    Axes, Buffer, DType, Dim, Grads, Json, Operand, Param, Quantization, Shape, Tensor,
};

use crate::ast::{IntType, Name};
use crate::eval::iter::Iter;
use crate::eval::place::Place;
use crate::eval::value::{Kind, Range, Value};
use crate::eval::{Flow, fail};

pub trait FromValue: Sized {
    fn from_value(value: Value) -> Flow<Self>;
}

impl Value {
    pub fn get<T: FromValue>(self) -> Flow<T> {
        T::from_value(self)
    }
}

macro_rules! variants {
    ($($variant:ident($ty:ty): $wanted:literal,)*) => {$(
        impl FromValue for $ty {
            fn from_value(value: Value) -> Flow<Self> {
                match value.load() {
                    Value::$variant(inner) => Ok(inner),
                    other => other.mismatch($wanted),
                }
            }
        }
    )*};
}

variants! {
    Bool(bool): "a `bool`",
    Str(Name): "a string",
    Range(Range): "a range",
    Param(Param): "a `Param`",
    Buffer(Buffer): "a `Buffer`",
    DType(DType): "a `DType`",
    Quantization(Quantization): "a `Quantization`",
    Json(Rc<Json>): "`Json`",
}

macro_rules! wrap {
    ($($variant:ident($ty:ty)),*) => {$(
        impl From<$ty> for Value {
            fn from(inner: $ty) -> Self {
                Self::$variant(inner.into())
            }
        }
    )*};
}

wrap!(
    Bool(bool),
    Float(f64),
    Str(String),
    Iter(Iter),
    Ref(Place),
    Json(Json),
    Quantization(Quantization)
);
wrap!(Tensor(Tensor), Param(Param), Buffer(Buffer), Grads(Grads), Dim(Dim), DType(DType));

macro_rules! integers {
    ($($ty:ident)*) => {$(
        impl FromValue for $ty {
            fn from_value(value: Value) -> Flow<Self> {
                let value: i128 = value.get()?;
                match value.try_into() {
                    Ok(value) => Ok(value),
                    Err(_) => fail!("{value} does not fit in {}", stringify!($ty)),
                }
            }
        }

        impl From<$ty> for Value {
            fn from(value: $ty) -> Self {
                Self::Int(value as i128, IntType::named(stringify!($ty)))
            }
        }
    )*};
}

integers!(i32 u32 i64 usize);

impl FromValue for i128 {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Int(value, _) => Ok(value),
            other => other.mismatch("an integer"),
        }
    }
}

impl FromValue for f64 {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Float(value) => Ok(value),
            // rustc accepts an integer here only through `into`.
            Value::Int(value, _) => Ok(value as f64),
            other => other.mismatch("an `f64`"),
        }
    }
}

impl FromValue for Tensor {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Tensor(tensor) => Ok(tensor),
            state @ (Value::Param(_) | Value::Buffer(_)) => {
                fail!(
                    "expected a `Tensor`, found `{}`\nhelp: read it with `get()`",
                    state.type_name()
                )
            }
            other => other.mismatch("a `Tensor`"),
        }
    }
}

impl FromValue for Dim {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Dim(dim) => Ok(dim),
            size @ Value::Int(..) => size.get::<i64>().map(Dim::from),
            other => other.mismatch("a size"),
        }
    }
}

impl FromValue for Shape {
    fn from_value(value: Value) -> Flow<Self> {
        one_or_many::<Dim>(value).map(Self::from)
    }
}

impl FromValue for Axes {
    fn from_value(value: Value) -> Flow<Self> {
        one_or_many::<i64>(value).map(Self::from)
    }
}

fn one_or_many<T: FromValue>(value: Value) -> Flow<Vec<T>> {
    match value.load() {
        many @ Value::Compound(..) => many.get(),
        one => Ok(vec![one.get()?]),
    }
}

impl FromValue for Operand {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Float(value) => Ok(value.into()),
            Value::Dim(size) => Ok(size.into()),
            value @ Value::Int(..) => value.get::<i64>().map(Self::from),
            value => value.get::<Tensor>().map(Self::from),
        }
    }
}

impl FromValue for Rc<Grads> {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Grads(grads) => Ok(grads),
            // The result of `collect`.
            pairs @ Value::Compound(Kind::List, _) => {
                Ok(Rc::new(pairs.get::<Vec<(Param, Tensor)>>()?.into_iter().collect()))
            }
            other => other.mismatch("`Grads`"),
        }
    }
}

/// Anything that a `for` loop accepts.
impl FromValue for Iter {
    fn from_value(value: Value) -> Flow<Self> {
        match (value.clone().load(), value) {
            (Value::Iter(iter), _) => Ok(iter),
            (Value::Range(range), Value::Ref(variable)) => {
                // The variable is the iterator, and must remember how far it has got.
                let iter = Self::counting(range)?;
                variable.follow().replace(iter.clone().into()).map(|_| iter)
            }
            (Value::Range(range), _) => Self::counting(range),
            (Value::Compound(Kind::List | Kind::Option, _), value) => {
                Ok(Self::over(value.elements().map(|(_, items)| items).unwrap_or_default()))
            }
            (Value::Grads(grads), _) => Ok(super::tensors::pairs(&grads)),
            (other, _) => other.mismatch("something to iterate over"),
        }
    }
}

impl FromValue for Value {
    fn from_value(value: Value) -> Flow<Self> {
        Ok(value)
    }
}

/// What a mutable borrow refers to.
impl FromValue for Place {
    fn from_value(value: Value) -> Flow<Self> {
        match value {
            Value::Ref(place) => Ok(place),
            other => other.mismatch("a mutable borrow"),
        }
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Compound(Kind::Option, inner) => {
                inner.first().cloned().map(Value::get).transpose()
            }
            other => other.mismatch("an `Option`"),
        }
    }
}

/// The elements of a list or a tuple.
impl<T: FromValue> FromValue for Vec<T> {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Compound(Kind::List | Kind::Tuple, elements) => {
                elements.iter().cloned().map(Value::get).collect()
            }
            other => other.mismatch("a list"),
        }
    }
}

impl<A: FromValue, B: FromValue> FromValue for (A, B) {
    fn from_value(value: Value) -> Flow<Self> {
        match <[Value; 2]>::try_from(value.clone().get::<Vec<Value>>()?) {
            Ok([a, b]) => Ok((a.get()?, b.get()?)),
            Err(_) => value.mismatch("a pair"),
        }
    }
}

impl From<()> for Value {
    fn from((): ()) -> Self {
        Self::unit()
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(option: Option<T>) -> Self {
        Self::Compound(Kind::Option, Rc::new(option.into_iter().map(T::into).collect()))
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(elements: Vec<T>) -> Self {
        Self::list(elements.into_iter().map(T::into).collect())
    }
}

impl<A: Into<Value>, B: Into<Value>> From<(A, B)> for Value {
    fn from((a, b): (A, B)) -> Self {
        Self::tuple([a.into(), b.into()])
    }
}
