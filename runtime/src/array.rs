//! Tensors that the host holds.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::fault::Verdict;
use crate::memory::Buffer;
use crate::{Device, Element, Error, Input, Result};

/// An immutable tensor on a device.
///
/// An entry point returns one without waiting for the device; reading it waits. Passing it to an
/// entry point copies nothing, and neither does cloning it.
#[derive(Clone)]
pub struct Array<T> {
    pub(crate) untyped: Untyped,
    element: PhantomData<T>,
}

/// An array before generated code has named its element type.
#[derive(Clone)]
pub struct Untyped {
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) shape: Arc<[usize]>,
    pub(crate) device: Device,
    /// For a result, whether the call that made it met a bad index.
    pub(crate) verdict: Option<Verdict>,
}

impl<T: Element> Array<T> {
    /// Copies `values` to `device`. Without a shape they form one axis.
    pub fn new(device: &Device, values: impl Input<T>) -> Result<Array<T>> {
        let argument = values.argument();
        argument.check_length()?;
        let flat = [argument.length];
        Ok(Untyped::upload(device, &argument.bytes()?, argument.shape.unwrap_or(&flat))?.typed())
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.untyped.shape
    }

    /// Waits for the elements and returns them in row-major order.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        Ok(T::decode(&self.untyped.read()?))
    }

    /// Waits for the only element and returns it.
    pub fn item(&self) -> Result<T> {
        match self.shape() {
            shape if shape.iter().all(|&size| size == 1) => Ok(self.to_vec()?[0]),
            shape => Err(Error::input(format!(
                "`item` needs exactly one element, but the shape is {shape:?}; use `to_vec`"
            ))),
        }
    }
}

impl Untyped {
    pub(crate) fn upload(device: &Device, bytes: &[u8], shape: &[usize]) -> Result<Untyped> {
        let buffer = device.backend().memory().recycled(bytes.len())?;
        buffer.write(bytes)?;
        Ok(Untyped {
            buffer: Arc::new(buffer),
            shape: shape.into(),
            device: device.clone(),
            verdict: None,
        })
    }

    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        self.verdict.as_ref().map_or(Ok(()), Verdict::wait)?;
        self.buffer.read()
    }

    pub fn typed<T: Element>(self) -> Array<T> {
        Array { untyped: self, element: PhantomData }
    }
}

/// Shows no elements, so that it never waits.
impl<T: Element> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Array<{}>{:?} on {}", T::DTYPE, self.shape(), self.untyped.device)
    }
}
