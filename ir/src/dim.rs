//! Sizes, shapes and axes as models write them.

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

use crate::Expr;

/// The size of an axis: a constant, or an expression over bounded run-time sizes.
#[derive(Clone, Copy)]
pub struct Dim(Repr);

#[derive(Clone, Copy)]
enum Repr {
    Declared { name: &'static str, max: i64 },
    Expr(Expr),
}

impl Dim {
    /// A size that each call chooses, from zero to `max`. Declare it as a constant of the model:
    /// `const B: Dim = Dim::up_to(256);`.
    pub const fn up_to(max: usize) -> Dim {
        Dim(Repr::Declared { name: "_", max: max as i64 })
    }

    /// Names a size from [`Dim::up_to`]. `#[model]` does so after the constant.
    #[doc(hidden)]
    pub const fn named(self, name: &'static str) -> Dim {
        match self.0 {
            Repr::Declared { name: old, max } if matches!(old.as_bytes(), b"_") => {
                Dim(Repr::Declared { name, max })
            }
            _ => self,
        }
    }

    /// The smaller of the two sizes.
    pub fn min(self, other: impl Into<Dim>) -> Dim {
        self.expr().least(other.into().expr()).into()
    }

    /// The larger of the two sizes.
    pub fn max(self, other: impl Into<Dim>) -> Dim {
        self.expr().greatest(other.into().expr()).into()
    }

    /// The size, if it is the same on every call.
    pub fn known(self) -> Option<usize> {
        self.expr().as_const().and_then(|size| usize::try_from(size).ok())
    }

    /// The largest that the size can be.
    pub fn bound(self) -> usize {
        usize::try_from(self.expr().range().1).unwrap_or(0)
    }

    #[doc(hidden)]
    pub fn expr(self) -> Expr {
        match self.0 {
            Repr::Declared { name, max } => Expr::size(name, max),
            Repr::Expr(expr) => expr,
        }
    }
}

#[doc(hidden)]
impl From<Expr> for Dim {
    fn from(expr: Expr) -> Dim {
        Dim(Repr::Expr(expr))
    }
}

macro_rules! dim_from {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Dim {
            fn from(size: $integer) -> Dim {
                Expr::constant(i64::try_from(i128::try_from(size).unwrap_or(i128::MAX)).unwrap_or(i64::MAX)).into()
            }
        }
    )*};
}

dim_from!(i32, i64, usize);

macro_rules! dim_operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: Into<Dim>> $operator<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.expr().$method(other.into().expr()).into()
            }
        }

        impl $operator<Dim> for i64 {
            type Output = Dim;
            fn $method(self, other: Dim) -> Dim {
                Dim::from(self).$method(other)
            }
        }
    )*};
}

dim_operators!(Add add, Sub sub, Mul mul, Div div);

/// Sizes are equal when they are on every call.
impl PartialEq for Dim {
    fn eq(&self, other: &Dim) -> bool {
        self.expr() == other.expr()
    }
}

impl Eq for Dim {}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.expr().fmt(f)
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A list of sizes, made from a tuple, array or `Vec` of them, or from one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape(pub(crate) Vec<Expr>);

impl<T: Into<Dim>> From<T> for Shape {
    fn from(size: T) -> Shape {
        Shape(vec![size.into().expr()])
    }
}

impl<T: Into<Dim>> From<Vec<T>> for Shape {
    fn from(sizes: Vec<T>) -> Shape {
        Shape(sizes.into_iter().map(|size| size.into().expr()).collect())
    }
}

impl<T: Into<Dim>, const N: usize> From<[T; N]> for Shape {
    fn from(sizes: [T; N]) -> Shape {
        Vec::from(sizes).into()
    }
}

macro_rules! shape_from_tuples {
    ($(($($size:ident: $type:ident),*))*) => {$(
        impl<$($type: Into<Dim>),*> From<($($type,)*)> for Shape {
            fn from(($($size,)*): ($($type,)*)) -> Shape {
                Shape(vec![$($size.into().expr()),*])
            }
        }
    )*};
}

shape_from_tuples! {
    () (a: A) (a: A, b: B) (a: A, b: B, c: C) (a: A, b: B, c: C, d: D)
    (a: A, b: B, c: C, d: D, e: E) (a: A, b: B, c: C, d: D, e: E, f: F)
}

/// One axis, or an array or `Vec` of them. A negative axis counts from the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axes(pub(crate) Vec<i64>);

impl From<i64> for Axes {
    fn from(axis: i64) -> Axes {
        Axes(vec![axis])
    }
}

impl From<Vec<i64>> for Axes {
    fn from(axes: Vec<i64>) -> Axes {
        Axes(axes)
    }
}

impl<const N: usize> From<[i64; N]> for Axes {
    fn from(axes: [i64; N]) -> Axes {
        Axes(axes.into())
    }
}
