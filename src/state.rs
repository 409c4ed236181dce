//! Finds the parameters and buffers inside a model's values.

use std::collections::HashSet;
use std::fmt::Display;

use tensorweld_ir::record::state_name;
use tensorweld_ir::{Buffer, DType, Dim, Grads, Json, Param, Quantization, Slot, Tensor};

/// A value that may hold [`Param`]s and [`Buffer`]s.
///
/// `#[model]` implements this for every struct and enum in its module.
pub trait State {
    #[doc(hidden)]
    fn visit(&self, visitor: &mut Visitor);

    /// The parameters that are not frozen, in field order, a tied one only once.
    fn params(&self) -> Vec<Param> {
        let mut seen = HashSet::new();
        let params = members(self).filter_map(|(_, member)| match member {
            Member::Param(param) => Some(param),
            Member::Buffer(_) => None,
        });
        params.filter(|param| !param.is_frozen() && seen.insert(*param)).collect()
    }

    /// Excludes every parameter from training. Only in `#[init]`.
    fn freeze(&self) {
        for param in self.params() {
            param.freeze();
        }
    }

    /// [Quantises](Param::quantize) every parameter that is a matrix, and warns of those with
    /// more axes, which stay as they are. On one parameter, or a pointer to one, it is
    /// [`Param::quantize`], which also takes a stack. Only in `#[init]`.
    fn quantize(&self, quantization: Quantization) {
        for (_, member) in members(self) {
            if let Member::Param(param) = member {
                param.quantize_if_matrix(quantization);
            }
        }
    }

    /// Stores every floating-point parameter and buffer as `dtype`. Only in `#[init]`.
    fn to_dtype(&self, dtype: DType) {
        for (_, member) in members(self) {
            match member {
                Member::Param(param) => _ = param.to_dtype(dtype),
                Member::Buffer(buffer) => _ = buffer.to_dtype(dtype),
            }
        }
    }
}

enum Member {
    Param(Param),
    Buffer(Buffer),
}

/// Everything inside `state`, with its field path.
fn members(state: &(impl State + ?Sized)) -> impl Iterator<Item = (String, Member)> {
    let mut visitor = Visitor { path: Vec::new(), found: Vec::new() };
    state.visit(&mut visitor);
    visitor.found.into_iter()
}

/// Names what is inside the element of `#[init]`'s result at index `group`.
pub fn named_slots(group: usize, type_name: &str, state: &impl State) -> Vec<(String, Slot)> {
    let slot = |member| match member {
        Member::Param(param) => param.slot(),
        Member::Buffer(buffer) => buffer.slot(),
    };
    members(state).map(|(path, it)| (state_name(group, type_name, &path), slot(it))).collect()
}

/// A walk through a value's fields.
pub struct Visitor {
    path: Vec<String>,
    found: Vec<(String, Member)>,
}

impl Visitor {
    /// Walks through the field called `name`.
    pub fn field(&mut self, name: impl Display, state: &(impl State + ?Sized)) {
        self.within(name, |visitor| state.visit(visitor));
    }

    /// Has `walk` go through the field called `name`.
    pub fn within(&mut self, name: impl Display, walk: impl FnOnce(&mut Visitor)) {
        self.path.push(name.to_string());
        walk(self);
        self.path.pop();
    }
}

/// A value whose type has a function in it. If that type is no [`State`], a call of `visit` falls
/// to [`Opaque`].
pub struct Perhaps<'a, T: ?Sized>(pub &'a T);

impl<T: State + ?Sized> Perhaps<'_, T> {
    /// Walks through the value.
    pub fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

/// A function, inside which no state can be found.
pub trait Opaque {
    /// Finds nothing.
    fn visit(&self, _: &mut Visitor) {}
}

impl<T: ?Sized> Opaque for Perhaps<'_, T> {}

impl State for Param {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.found.push((visitor.path.join("."), Member::Param(*self)));
    }

    // For a `&Param` rustc finds this method before the type's own, which the evaluator calls.
    fn quantize(&self, quantization: Quantization) {
        Param::quantize(*self, quantization);
    }
}

impl State for Buffer {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.found.push((visitor.path.join("."), Member::Buffer(*self)));
    }
}

#[cfg(feature = "onnx")]
impl State for crate::onnx::Onnx {
    fn visit(&self, visitor: &mut Visitor) {
        self.named_params().iter().for_each(|(name, param)| visitor.field(name, param));
        self.named_buffers().for_each(|(name, buffer)| visitor.field(name, buffer));
    }
}

macro_rules! stateless {
    ($($ty:ty),*) => {$(
        impl State for $ty {
            fn visit(&self, _: &mut Visitor) {}
        }
    )*};
}

stateless!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, f32, f64, bool, str, String, ());
stateless!(Tensor, Dim, DType, Grads, Json, Quantization);

impl<T> State for std::ops::Range<T> {
    fn visit(&self, _: &mut Visitor) {}
}

/// So that a type of the model's own may have a function as its parameter.
macro_rules! functions {
    ($(($($argument:ident),*))*) => {$(
        impl<R, $($argument),*> State for fn($($argument),*) -> R {
            fn visit(&self, _: &mut Visitor) {}
        }

        impl<R, $($argument),*> State for dyn Fn($($argument),*) -> R + '_ {
            fn visit(&self, _: &mut Visitor) {}
        }
    )*};
}

functions!(()(A)(A, B)(A, B, C));

macro_rules! pointers {
    ($($ty:ty),*) => {$(
        impl<T: State + ?Sized> State for $ty {
            fn visit(&self, visitor: &mut Visitor) {
                T::visit(self, visitor);
            }

            fn quantize(&self, quantization: Quantization) {
                T::quantize(self, quantization);
            }
        }
    )*};
}

pointers!(&T, &mut T, Box<T>, std::rc::Rc<T>, std::sync::Arc<T>);

impl<T: State> State for Option<T> {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().for_each(|inner| inner.visit(visitor));
    }
}

impl<T: State> State for [T] {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().enumerate().for_each(|(index, element)| visitor.field(index, element));
    }
}

impl<T: State> State for Vec<T> {
    fn visit(&self, visitor: &mut Visitor) {
        self.as_slice().visit(visitor);
    }
}

impl<T: State, const N: usize> State for [T; N] {
    fn visit(&self, visitor: &mut Visitor) {
        self.as_slice().visit(visitor);
    }
}

macro_rules! tuples {
    ($(($($index:tt $ty:ident),*))*) => {$(
        impl<$($ty: State),*> State for ($($ty,)*) {
            fn visit(&self, visitor: &mut Visitor) {
                $(visitor.field($index, &self.$index);)*
            }
        }
    )*};
}

tuples! {
    (0 A)
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}
