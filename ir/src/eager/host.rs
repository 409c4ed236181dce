//! Moves values between Rust and tensors.

use std::fmt;
use std::rc::Rc;

use crate::graph::Op;
use crate::interpret::Value;
use crate::record::{aside, attempt, emit, mistake, try_attempt};
use crate::{DType, Dim, Expr, Literal, Shape, Tensor};

/// What a tensor outside a model is made from and read as: `f32`, `f64`, `i64`, `i32`, `i8`, `u8` or
/// `bool`. An `f64` is held as an f32. The trait is sealed.
pub trait Scalar: Sealed {}

pub trait Sealed: Copy + Default {
    const DTYPE: DType;
    fn literal(self) -> Literal;
    fn of(literal: Literal) -> Self;
}

macro_rules! scalars {
    ($($type:ty: $dtype:ident, $kind:ident, $read:expr;)*) => {$(
        impl Scalar for $type {}

        impl Sealed for $type {
            const DTYPE: DType = DType::$dtype;

            fn literal(self) -> Literal {
                Literal::$kind(self as _)
            }

            fn of(literal: Literal) -> Self {
                $read(literal.cast(Self::DTYPE))
            }
        }
    )*};
}

scalars! {
    f32: F32, Float, Literal::as_f32;
    f64: F32, Float, |own: Literal| own.as_f32().into();
    i64: I64, Int, Literal::as_i64;
    i32: I32, Int, |own: Literal| own.as_i64() as i32;
    i8: I8, Int, |own: Literal| own.as_i64() as i8;
    u8: U8, Int, |own: Literal| own.as_i64() as u8;
    bool: Bool, Int, |own: Literal| own.as_i64() != 0;
}

impl Tensor {
    /// A tensor of these elements, in row-major order. Only outside a model.
    pub fn from_slice<T: Scalar>(values: &[T], shape: impl Into<Shape>) -> Tensor {
        table(values.iter().map(|value| value.literal()).collect(), T::DTYPE, &shape.into().0)
    }

    /// Its elements in row-major order, converted as by [`to_dtype`](Self::to_dtype). Only outside
    /// a model.
    pub fn to_vec<T: Scalar>(self) -> Vec<T> {
        self.read("to_vec").iter().flat_map(|value| &value.elements).map(|&x| T::of(x)).collect()
    }

    /// Its only element, converted as by [`to_dtype`](Self::to_dtype). Only outside a model.
    pub fn item<T: Scalar>(self) -> T {
        try_attempt("item", || match self.sizes()? {
            shape if Expr::product(&shape) == Expr::ONE => Ok(()),
            shape => Err(mistake(format!("needs exactly one element, but the shape is {shape:?}"))
                .help("use `to_vec`")),
        });
        self.to_vec().pop().unwrap_or_default()
    }

    fn read(self, operation: &'static str) -> Option<Rc<Value>> {
        try_attempt(operation, || self.id().and_then(|id| aside(|recorder| recorder.value(id))))
    }

    /// Writes the first elements, where it has any to show.
    pub(crate) fn preview(self, dtype: DType, f: &mut fmt::Formatter) -> fmt::Result {
        const MOST_SHOWN: usize = 32;
        let Ok(value) = aside(|recorder| recorder.value(self.node as usize)) else { return Ok(()) };
        f.write_str(" = [")?;
        for (place, &element) in value.elements.iter().enumerate().take(MOST_SHOWN) {
            f.write_str(if place == 0 { "" } else { ", " })?;
            match element {
                Literal::Float(own) => fmt::Debug::fmt(&own, f)?,
                Literal::Int(own) if dtype == DType::Bool => write!(f, "{}", own != 0)?,
                Literal::Int(own) => write!(f, "{own}")?,
            }
        }
        f.write_str(if value.elements.len() > MOST_SHOWN { ", ..]" } else { "]" })
    }
}

fn table(values: Vec<Literal>, dtype: DType, shape: &[Expr]) -> Tensor {
    attempt("from_slice", || {
        crate::tensor::check_sizes(shape)?;
        let count = Dim::from(values.len()).expr();
        let tensor = emit(Op::Table(values.into()), &[], dtype, shape);
        match tensor.id().map(|_| Expr::product(shape))? == count {
            true => Ok(tensor),
            false => Err(mistake(format!("{count} elements were given with the shape {shape:?}"))),
        }
    })
}
