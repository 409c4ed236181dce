use candle_core::{DType, Device, Tensor, WithDType};

use crate::input::{Argument, Data, Sealed};
use crate::{Array, Element, Error, Result};

/// The elements come through the host. Token ids may be u32, as candle's usually are.
impl<T: Element + WithDType> Sealed<T> for &Tensor {
    fn argument(&self) -> Argument<'_> {
        let read = || match (self.dtype(), <T as WithDType>::DTYPE) {
            (DType::U32, DType::I64) => self.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<T>(),
            _ => self.flatten_all()?.to_vec1::<T>(),
        };
        let data = match read() {
            Ok(values) => Data::Copied(Box::new(values)),
            Err(error) => Data::Refused(format!("candle's tensor cannot be used: {error}")),
        };
        Argument { data, length: self.elem_count(), shape: Some(self.dims()) }
    }
}

/// Waits for the elements, and puts them on candle's CPU.
impl<T: Element + WithDType> TryFrom<&Array<T>> for Tensor {
    type Error = Error;

    fn try_from(array: &Array<T>) -> Result<Tensor> {
        Tensor::from_vec(array.to_vec()?, array.shape(), &Device::Cpu)
            .map_err(|error| Error::input(format!("candle cannot hold {array:?}: {error}")))
    }
}
