//! One source at several sizes, and results that are lists.

use tensorweld::{Array, Builder, Device, ErrorKind, model};
use tensorweld_tests::{Backend, on_each_device};

use crate::models::assert_mentions;
use stack::Size;

on_each_device!(each_variant_has_its_own_shapes_and_lists);

#[model]
pub mod stack {
    use tensorweld::prelude::*;

    const B: Dim = Dim::up_to(4);

    #[derive(Clone, Copy, Debug)]
    pub enum Size {
        Bare,
        Deep,
        #[model(precision = bf16)]
        Rough,
    }

    impl Size {
        pub fn width(self) -> usize {
            if matches!(self, Size::Deep) { 3 } else { 2 }
        }

        pub fn depth(self) -> usize {
            match self {
                Size::Bare => 0,
                Size::Deep => 3,
                Size::Rough => 1,
            }
        }
    }

    /// Each layer doubles its input.
    #[init]
    fn init(size: Size) -> (Vec<Param>, Size) {
        ((0..size.depth()).map(|_| Param::new(Tensor::eye(size.width()) * 2.0)).collect(), size)
    }

    #[forward]
    fn states(layers: &Vec<Param>, size: &Size, x: Tensor![f32; B, size.width()]) -> Vec<Tensor> {
        let (mut all, mut last) = (Vec::new(), x);
        for layer in layers {
            last = last.matmul(layer.get()).to_dtype(DType::F32);
            all.push(last);
        }
        all
    }

    #[forward]
    fn mixed(size: &Size, x: Tensor![f32; B]) -> (Vec<Tensor>, Tensor, Vec<Tensor![f32; B]>) {
        let counts = (1..=size.depth()).map(Tensor::arange).collect();
        (counts, x.gt(1.5).tap("large"), vec![x, x])
    }
}

fn read<T: tensorweld::Element>(list: &[Array<T>]) -> Vec<Vec<T>> {
    list.iter().map(|array| array.to_vec().unwrap()).collect()
}

pub fn check(size: Size, mut model: stack::Model) {
    // bf16 rounds this to one.
    let x = vec![1.001_f32; 2 * size.width()];
    let first = if matches!(size, Size::Rough) { 1.0 } else { x[0] };
    let wanted = (1..=size.depth()).map(|layer| vec![first * (1 << layer) as f32; x.len()]);
    let states = model.states(&x).unwrap();
    assert_eq!(read(&states), Vec::from_iter(wanted), "{size:?}");
    assert!(states.iter().all(|state| state.shape() == [2, size.width()]));
    assert_mentions(model.states([0.0; 5]).unwrap_err(), ErrorKind::Input, &["`x`"]);

    let (counts, large, twice) = model.fork().unwrap().mixed([1.0, 2.0]).unwrap();
    let wanted = (1..=size.depth() as i64).map(|end| Vec::from_iter(0..end));
    assert_eq!(read::<i64>(&counts), Vec::from_iter(wanted));
    assert_eq!(large.to_vec().unwrap(), [false, true]);
    assert_eq!(read(&twice), [[1.0, 2.0]; 2]);
}

/// Each size, with a builder for it.
pub fn builders() -> [(Size, Builder<stack::Model>); 3] {
    [Size::Bare, Size::Deep, Size::Rough].map(|size| (size, stack::Model::builder(size)))
}

fn each_variant_has_its_own_shapes_and_lists(backend: Backend) {
    builders().into_iter().for_each(|(size, builder)| check(size, backend.build(builder)));
}

#[test]
fn one_variant_refuses_the_weights_of_another() {
    let [mut deep, mut rough] =
        [Size::Deep, Size::Rough].map(|size| stack::Model::new(&Device::cpu(), size).unwrap());
    let error = deep.copy_weights_from(&mut rough).unwrap_err();
    assert_mentions(error, ErrorKind::Checkpoint, &["[2, 2]", "[3, 3]"]);
}
