use ndarray::{ArrayBase, Dimension, IxDyn};

use crate::element::bytes_of;
use crate::input::{Argument, Data, Sealed};
use crate::{Array, Element, Error, Result};

impl<T: Element, S: ndarray::Data<Elem = T>, D: Dimension> Sealed<T> for &ArrayBase<S, D> {
    fn argument(&self) -> Argument<'_> {
        let data = match self.as_slice() {
            Some(in_order) => Data::Host(bytes_of(in_order)),
            None => Data::Copied(Box::new(self.iter().copied().collect::<Vec<T>>())),
        };
        Argument { data, length: self.len(), shape: Some(self.shape()) }
    }
}

/// Waits for the elements. It fails if `D` is another number of axes.
impl<T: Element, D: Dimension> TryFrom<&Array<T>> for ndarray::Array<T, D> {
    type Error = Error;

    fn try_from(array: &Array<T>) -> Result<Self> {
        ndarray::Array::from_shape_vec(IxDyn(array.shape()), array.to_vec()?)
            .and_then(|any_rank| any_rank.into_dimensionality())
            .map_err(|_| Error::input(format!("{array:?} has another number of axes")))
    }
}
