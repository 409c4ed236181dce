//! What can be passed for a tensor.

use std::borrow::Cow;

use half::{bf16, f16};
use tensorweld_ir::DType;

use crate::array::{Array, Untyped};
use crate::element::{Element, bytes_of};
use crate::{Error, Result};

/// What an entry point accepts for a tensor of `T`:
///
/// - a scalar;
/// - a slice, array or `Vec` in row-major order, from whose length one unknown size is inferred;
/// - a pair of one of those and its shape, such as `(&tokens, [batch, length])`;
/// - an [`Array`], which does not leave its device;
/// - with the `candle` or `ndarray` feature, a reference to that crate's tensor.
///
/// Where `T` is `i64`, host values may also be `u32` or `i32`. The trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed as a tensor of `{T}`",
    note = "pass a scalar, slice or `Vec` of `{T}`, a `(slice, shape)` pair, or an `Array<{T}>`"
)]
pub trait Input<T: Element>: Sealed<T> {}

impl<T: Element, I: Sealed<T>> Input<T> for I {}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed as a tensor of `{T}`",
    note = "pass a scalar, slice or `Vec` of `{T}`, a `(slice, shape)` pair, or an `Array<{T}>`"
)]
pub trait Sealed<T> {
    #[doc(hidden)]
    fn argument(&self) -> Argument<'_>;
}

/// An input, with its type erased.
pub struct Argument<'a> {
    pub(crate) data: Data<'a>,
    /// The number of elements.
    pub(crate) length: usize,
    pub(crate) shape: Option<&'a [usize]>,
}

pub(crate) enum Data<'a> {
    Host(&'a [u8]),
    Copied(Box<dyn Copied>),
    /// Another library's tensor that cannot be used, and why.
    #[cfg(feature = "candle")]
    Refused(String),
    Device(&'a Untyped),
}

/// Elements that had to be converted or put in order.
pub(crate) trait Copied {
    fn bytes(&self) -> &[u8];
}

impl<T: Element> Copied for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytes_of(self)
    }
}

fn widened<V: Copy + Into<i64>>(values: &[V]) -> Data<'static> {
    Data::Copied(Box::new(values.iter().map(|&value| value.into()).collect::<Vec<i64>>()))
}

/// A host value that can stand for a `T`.
pub trait Value<T>: Sized {
    fn flat(values: &[Self]) -> Argument<'_>;
}

/// Host values in a row.
pub trait Values<T> {
    fn flat(&self) -> Argument<'_>;
}

impl Argument<'_> {
    /// Empty for an argument that is on a device.
    pub(crate) fn host_bytes(&self) -> &[u8] {
        match &self.data {
            Data::Host(bytes) => bytes,
            Data::Copied(values) => values.bytes(),
            _ => &[],
        }
    }

    /// The bytes, wherever they are.
    pub(crate) fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        match self.data {
            Data::Device(array) => array.read().map(Cow::Owned),
            _ => Ok(Cow::Borrowed(self.host_bytes())),
        }
    }

    /// Checks that the shape, if there is one, covers exactly the data.
    pub(crate) fn check_length(&self) -> Result<()> {
        #[cfg(feature = "candle")]
        if let Data::Refused(why) = &self.data {
            return Err(Error::input(why.clone()));
        }
        match self.shape {
            Some(shape) if element_count(shape) != Some(self.length) => Err(Error::input(format!(
                "{} elements were given with the shape {shape:?}",
                self.length
            ))),
            _ => Ok(()),
        }
    }
}

fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}

pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> usize {
    element_count(shape).unwrap_or(usize::MAX).saturating_mul(dtype.size())
}

macro_rules! values {
    ($($host:ty => $element:ty: |$values:ident| $data:expr;)*) => {$(
        impl Value<$element> for $host {
            fn flat($values: &[Self]) -> Argument<'_> {
                Argument { data: $data, length: $values.len(), shape: None }
            }
        }

        impl Sealed<$element> for $host {
            fn argument(&self) -> Argument<'_> {
                <$host as Value<$element>>::flat(std::slice::from_ref(self))
            }
        }
    )*};
    ($($element:ty),*) => {
        values!($($element => $element: |values| Data::Host(bytes_of(values));)*);
    };
}

values!(f32, bf16, f16, i64, i32, i8, u8, bool);
values! {
    u32 => i64: |values| widened(values);
    i32 => i64: |values| widened(values);
}

macro_rules! sequences {
    ($($sequence:ty $(where $length:ident)?),*) => {$(
        impl<T, V: Value<T> $(, const $length: usize)?> Values<T> for $sequence {
            fn flat(&self) -> Argument<'_> {
                V::flat(&self[..])
            }
        }

        impl<T, V: Value<T> $(, const $length: usize)?> Sealed<T> for $sequence {
            fn argument(&self) -> Argument<'_> {
                V::flat(&self[..])
            }
        }
    )*};
}

sequences!(&[V], Vec<V>, &Vec<V>, [V; N] where N, &[V; N] where N);

impl<T, V: Values<T>, S: AsRef<[usize]>> Sealed<T> for (V, S) {
    fn argument(&self) -> Argument<'_> {
        Argument { shape: Some(self.1.as_ref()), ..self.0.flat() }
    }
}

impl<T: Element> Sealed<T> for Array<T> {
    fn argument(&self) -> Argument<'_> {
        let shape = self.shape();
        Argument {
            data: Data::Device(&self.untyped),
            length: shape.iter().product(),
            shape: Some(shape),
        }
    }
}

impl<T: Element> Sealed<T> for &Array<T> {
    fn argument(&self) -> Argument<'_> {
        Array::argument(self)
    }
}
