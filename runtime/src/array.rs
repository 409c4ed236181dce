//! Tensors that the host holds.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;

use tensorweld_ir::DType;

use crate::backend::Mark;
use crate::fault::Verdict;
use crate::memory::Buffer;
use crate::{Device, Element, Error, Input, Result};
#[cfg(feature = "remote")]
use crate::{device::Place, remote::RemoteArray};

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
    pub(crate) storage: Storage,
    pub(crate) shape: Arc<[usize]>,
    pub(crate) device: Device,
}

#[derive(Clone)]
pub(crate) enum Storage {
    Local {
        buffer: Arc<Buffer>,
        /// For a result, whether the call that made it met a bad index.
        verdict: Option<Verdict>,
    },
    #[cfg(feature = "remote")]
    Remote(Arc<RemoteArray>),
}

impl<T: Element> Array<T> {
    /// Copies `values` to `device`. Without a shape they form one axis.
    pub fn new(device: &Device, values: impl Input<T>) -> Result<Array<T>> {
        let argument = values.argument();
        argument.check_length()?;
        let flat = [argument.length];
        let shape = argument.shape.unwrap_or(&flat);
        Ok(Untyped::upload(device, T::DTYPE, &argument.bytes()?, shape)?.typed())
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.untyped.shape
    }

    /// Waits for the elements and returns them in row-major order.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        T::decode(&self.untyped.read()?)
    }

    /// Promises the elements without waiting. Where [`to_vec`](Self::to_vec) waits for every call
    /// so far, reading the promise waits only for those that were queued before it was made.
    pub fn download(&self) -> Result<Download<T>> {
        let mark = match &self.untyped.storage {
            Storage::Local { buffer, .. } => buffer.mark()?,
            #[cfg(feature = "remote")]
            Storage::Remote(_) => None,
        };
        Ok(Download { array: self.clone(), mark })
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

/// An array's elements on their way to the host, from [`Array::download`].
///
/// It may be awaited, which is the one way to read from a GPU in a browser. Anywhere else that blocks.
pub struct Download<T> {
    array: Array<T>,
    mark: Option<Box<dyn Mark>>,
}

impl<T: Element> Download<T> {
    /// Waits for the elements and returns them in row-major order.
    pub fn wait(self) -> Result<Vec<T>> {
        match (&self.array.untyped.storage, self.mark.as_deref()) {
            (Storage::Local { buffer, verdict }, Some(mark)) => {
                verdict.as_ref().map_or(Ok(()), |verdict| verdict.wait_until(mark))?;
                T::decode(&buffer.read_after(mark)?)
            }
            _ => self.array.to_vec(),
        }
    }
}

impl<T: Element> IntoFuture for Download<T> {
    type Output = Result<Vec<T>>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            match &self.array.untyped.storage {
                Storage::Local { buffer, verdict } if let Some(bytes) = buffer.fetch()? => {
                    if let Some(verdict) = verdict {
                        verdict.arrival().await?;
                    }
                    T::decode(&bytes.await?)
                }
                _ => self.wait(),
            }
        })
    }
}

impl<T: Element> fmt::Debug for Download<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Download").field(&self.array).finish()
    }
}

impl Untyped {
    #[cfg_attr(not(feature = "remote"), expect(unused_variables))]
    pub(crate) fn upload(
        device: &Device,
        dtype: DType,
        bytes: &[u8],
        shape: &[usize],
    ) -> Result<Untyped> {
        let array = |storage| Untyped { storage, shape: shape.into(), device: device.clone() };
        #[cfg(feature = "remote")]
        if let Place::Remote(connection) = &device.0 {
            let held = RemoteArray::new(connection, dtype, shape, bytes);
            return Ok(array(Storage::Remote(Arc::new(held))));
        }
        let buffer = device.backend()?.memory().recycled(bytes.len())?;
        buffer.write(bytes)?;
        Ok(array(Storage::Local { buffer: Arc::new(buffer), verdict: None }))
    }

    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        match &self.storage {
            Storage::Local { buffer, verdict } => {
                verdict.as_ref().map_or(Ok(()), Verdict::wait)?;
                buffer.read()
            }
            #[cfg(feature = "remote")]
            Storage::Remote(held) => held.read(),
        }
    }

    /// The error for passing this as the input `name` of a model on another device.
    pub(crate) fn misplaced(&self, name: &str, wanted: &Device) -> Error {
        let is_namesake = self.device.to_string() == wanted.to_string();
        let other = if is_namesake { "another connection to " } else { "" };
        Error::input(format!(
            "`{name}` is on {} but the model is on {other}{wanted}; copy it with `Array::new`",
            self.device
        ))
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
