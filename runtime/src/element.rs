//! The Rust types of tensor elements.

use std::fmt::Debug;

use half::{bf16, f16};
use tensorweld_ir::DType;

use crate::Result;
use crate::memory::host_vec;

/// A type that tensors are made of: `f32`, `bf16`, `f16`, `i64`, `i32`, `i8`, `u8` or `bool`.
pub trait Element: Plain + Copy + Debug + Default + PartialEq + Send + Sync + 'static {}

/// Seals [`Element`]. Its implementors have no padding.
pub trait Plain: Sized {
    #[doc(hidden)]
    const DTYPE: DType;

    #[doc(hidden)]
    fn decode(bytes: &[u8]) -> Result<Vec<Self>>;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident = $decode:expr;)*) => {$(
        impl Element for $type {}

        impl Plain for $type {
            const DTYPE: DType = DType::$dtype;

            fn decode(bytes: &[u8]) -> Result<Vec<Self>> {
                let mut values = host_vec(bytes.len() / size_of::<Self>())?;
                values.extend(bytes.as_chunks().0.iter().copied().map($decode));
                Ok(values)
            }
        }
    )*};
}

elements! {
    f32: F32 = f32::from_ne_bytes;
    bf16: BF16 = bf16::from_ne_bytes;
    f16: F16 = f16::from_ne_bytes;
    i64: I64 = i64::from_ne_bytes;
    i32: I32 = i32::from_ne_bytes;
    i8: I8 = i8::from_ne_bytes;
    u8: U8 = u8::from_ne_bytes;
    bool: Bool = |[byte]: [u8; 1]| byte != 0;
}

pub(crate) fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: elements have no padding, so every byte of the slice is initialised.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
