//! Several tensors that an operation treats alike.

use crate::Tensor;

/// A [`Tensor`], or a tuple, array, `Vec` or `Option` of such.
pub trait Tensors: Clone {
    /// Replaces each tensor, in order.
    #[doc(hidden)]
    fn map_tensors(self, map: &mut dyn FnMut(Tensor) -> Tensor) -> Self;
}

impl Tensors for Tensor {
    fn map_tensors(self, map: &mut dyn FnMut(Tensor) -> Tensor) -> Self {
        map(self)
    }
}

impl Tensors for () {
    fn map_tensors(self, _: &mut dyn FnMut(Tensor) -> Tensor) {}
}

impl<T: Tensors> Tensors for Option<T> {
    fn map_tensors(self, map: &mut dyn FnMut(Tensor) -> Tensor) -> Self {
        self.map(|part| part.map_tensors(map))
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn map_tensors(self, map: &mut dyn FnMut(Tensor) -> Tensor) -> Self {
        self.into_iter().map(|part| part.map_tensors(map)).collect()
    }
}

impl<T: Tensors, const N: usize> Tensors for [T; N] {
    fn map_tensors(self, map: &mut dyn FnMut(Tensor) -> Tensor) -> Self {
        self.map(|part| part.map_tensors(map))
    }
}

macro_rules! tuples {
    ($(($($index:tt $type:ident)+))*) => {$(
        impl<$($type: Tensors),+> Tensors for ($($type,)+) {
            fn map_tensors(self, map: &mut dyn FnMut(Tensor) -> Tensor) -> Self {
                ($(self.$index.map_tensors(map),)+)
            }
        }
    )*};
}

tuples! {
    (0 A) (0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D) (0 A 1 B 2 C 3 D 4 E) (0 A 1 B 2 C 3 D 4 E 5 F)
}

pub(crate) fn flattened(group: &impl Tensors) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    group.clone().map_tensors(&mut |tensor| {
        tensors.push(tensor);
        tensor
    });
    tensors
}

/// `group` with `tensors` in place of its own, and poison once they run out.
pub(crate) fn refilled<T: Tensors>(group: T, tensors: impl IntoIterator<Item = Tensor>) -> T {
    let mut tensors = tensors.into_iter();
    group.map_tensors(&mut |_| tensors.next().unwrap_or(Tensor::POISON))
}
