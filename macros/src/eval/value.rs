//! Build-time values.
//!
//! Aggregates are copy-on-write, so moving, copying, cloning and sharing a value are all one cheap
//! `clone`. Only a mutable borrow has to be told apart, and is a [`Place`].

use std::cmp::Ordering;
use std::rc::Rc;
use std::sync::Arc;

use tensorweld_ir::{Buffer, DType, Dim, Grads, Json, Param, Quantization, Tensor};

use super::call::Callable;
use super::iter::Iter;
use super::place::Place;
use super::{Exit, Flow, copies, fail};
use crate::ast::{Adt, IntType, Name};

/// How many copies take as long as comparing or printing one value.
const WALK: usize = 2;

pub enum Value {
    /// An integer, with its type once a suffix, a declaration or inference has told it.
    Int(i128, Option<IntType>),
    Float(f64),
    Bool(bool),
    Str(Name),
    Compound(Kind, Rc<Vec<Value>>),
    Range(Range),
    Ref(Place),
    Iter(Iter),
    Callable(Rc<Callable>),
    Tensor(Tensor),
    Param(Param),
    Buffer(Buffer),
    Grads(Rc<Grads>),
    Dim(Dim),
    DType(DType),
    Json(Rc<Json>),
    Quantization(Quantization),
    #[cfg(feature = "onnx")]
    Onnx(tensorweld_onnx::Onnx),
    /// `Default::default()`, until its type is known.
    Default,
    /// The value of a variable whose initialiser failed. Reading it fails without a new error.
    Failed,
}

impl Clone for Value {
    fn clone(&self) -> Self {
        copies::note(1);
        match self {
            Self::Int(value, ty) => Self::Int(*value, *ty),
            Self::Float(value) => Self::Float(*value),
            Self::Bool(value) => Self::Bool(*value),
            Self::Str(text) => Self::Str(text.clone()),
            Self::Compound(kind, elements) => Self::Compound(kind.clone(), elements.clone()),
            Self::Range(range) => Self::Range(*range),
            Self::Ref(place) => Self::Ref(place.clone()),
            Self::Iter(iter) => Self::Iter(iter.clone()),
            Self::Callable(callable) => Self::Callable(callable.clone()),
            Self::Tensor(tensor) => Self::Tensor(*tensor),
            Self::Param(param) => Self::Param(*param),
            Self::Buffer(buffer) => Self::Buffer(*buffer),
            Self::Grads(grads) => Self::Grads(grads.clone()),
            Self::Dim(dim) => Self::Dim(*dim),
            Self::DType(dtype) => Self::DType(*dtype),
            Self::Json(json) => Self::Json(json.clone()),
            Self::Quantization(quantization) => Self::Quantization(*quantization),
            #[cfg(feature = "onnx")]
            Self::Onnx(network) => Self::Onnx(network.clone()),
            Self::Default => Self::Default,
            Self::Failed => Self::Failed,
        }
    }
}

#[derive(Clone)]
pub enum Kind {
    Tuple,
    /// A `Vec`, an array or a slice.
    List,
    /// `Some` has one element and `None` has none.
    Option,
    /// A struct, or the variant of an enum with this index.
    Adt(Arc<Adt>, usize),
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Adt(a, i), Self::Adt(b, j)) => Arc::ptr_eq(a, b) && i == j,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

impl Kind {
    /// The name of the element at `index`, as field access and checkpoints spell it.
    pub fn field_name(&self, index: usize) -> Name {
        match self {
            Self::Adt(adt, variant) => adt.variants[*variant].fields[index].0.clone(),
            _ => index.to_string().into(),
        }
    }
}

/// A range of integers; `end` is exclusive.
#[derive(Clone, Copy)]
pub struct Range {
    pub start: Option<i128>,
    pub end: Option<i128>,
    pub ty: Option<IntType>,
}

impl Range {
    pub fn contains(self, value: i128) -> bool {
        self.start.is_none_or(|start| start <= value) && self.end.is_none_or(|end| value < end)
    }
}

impl Value {
    pub fn unit() -> Self {
        Self::tuple([])
    }

    pub fn tuple(elements: impl Into<Vec<Self>>) -> Self {
        Self::Compound(Kind::Tuple, Rc::new(elements.into()))
    }

    pub fn list(elements: Vec<Self>) -> Self {
        Self::Compound(Kind::List, Rc::new(elements))
    }

    /// The value behind any number of mutable borrows.
    pub fn load(self) -> Self {
        match self {
            Self::Ref(place) => place.get().load(),
            value => value,
        }
    }

    /// The value as a move or a copy gives it: a `move` closure has variables of its own.
    pub fn by_value(self) -> Self {
        match &self {
            Self::Callable(callable)
                if let Callable::Closure { code, frame, moves: true } = &**callable
                    && !copies::are_too_many() =>
            {
                Callable::Closure { code: code.clone(), frame: frame.clone().moved(), moves: true }
                    .into()
            }
            _ => self,
        }
    }

    /// Whether this is what it was, where `before` is an earlier copy from the same place.
    pub fn is_still(&self, before: &Self) -> bool {
        match (self, before) {
            (Self::Compound(_, a), Self::Compound(_, b)) => Rc::ptr_eq(a, b),
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Tensor(a), Self::Tensor(b)) => a.is_same(*b),
            _ => self.equals(before).unwrap_or(true),
        }
    }

    /// The elements of an aggregate: borrowed mutably if it is, as Rust's patterns and loops do.
    pub fn elements(self) -> Option<(Kind, Vec<Self>)> {
        let Self::Compound(kind, elements) = self.clone().load() else { return None };
        let Self::Ref(place) = self else { return Some((kind, elements.to_vec())) };
        let place = place.follow();
        copies::note(WALK * elements.len());
        Some((kind, (0..elements.len()).map(|at| Self::Ref(place.child(at))).collect()))
    }

    pub fn type_name(&self) -> Name {
        let name = match self {
            Self::Compound(Kind::Adt(adt, _), _) => return adt.name.clone(),
            Self::Ref(place) => return place.get().type_name(),
            Self::Int(..) => "{integer}",
            Self::Float(_) => "f64",
            Self::Bool(_) => "bool",
            Self::Str(_) => "str",
            Self::Compound(Kind::Tuple, _) => "{tuple}",
            Self::Compound(Kind::List, _) => "Vec",
            Self::Compound(Kind::Option, _) => "Option",
            Self::Range(_) => "Range",
            Self::Iter(_) => "Iterator",
            Self::Callable(_) => "{closure}",
            Self::Tensor(_) => "Tensor",
            Self::Param(_) => "Param",
            Self::Buffer(_) => "Buffer",
            Self::Grads(_) => "Grads",
            Self::Dim(_) => "Dim",
            Self::DType(_) => "DType",
            Self::Quantization(_) => "Quantization",
            Self::Json(_) => "Json",
            #[cfg(feature = "onnx")]
            Self::Onnx(_) => "Onnx",
            Self::Default => "Default::default()",
            Self::Failed => "{unknown}",
        };
        name.into()
    }

    /// The error for finding this value where `wanted` is needed.
    pub fn mismatch<T>(&self, wanted: &str) -> Flow<T> {
        let message = format!("expected {wanted}, found `{}`", self.type_name());
        match self {
            Self::Default => fail!("{message}\nhelp: name the type, as in `Config::default()`"),
            _ => fail!("{message}"),
        }
    }

    /// Compares as the derived `PartialOrd` does. Sizes are only equal or not.
    pub fn compare(&self, other: &Self) -> Flow<Option<Ordering>> {
        if copies::are_too_many() {
            return Err(Exit::OutOfFuel);
        }
        copies::note(WALK);
        let same = |equal: bool| equal.then_some(Ordering::Equal);
        Ok(match (self.clone().load(), other.clone().load()) {
            (Self::Int(a, _), Self::Int(b, _)) => Some(a.cmp(&b)),
            (Self::Float(a), Self::Float(b)) => a.partial_cmp(&b),
            (Self::Bool(a), Self::Bool(b)) => Some(a.cmp(&b)),
            (Self::Str(a), Self::Str(b)) => Some(a.cmp(&b)),
            (Self::DType(a), Self::DType(b)) => Some(a.cmp(&b)),
            (Self::Quantization(a), Self::Quantization(b)) => same(a == b),
            (Self::Param(a), Self::Param(b)) => same(a == b),
            (Self::Buffer(a), Self::Buffer(b)) => same(a == b),
            (a @ (Self::Dim(_) | Self::Int(..)), b @ (Self::Dim(_) | Self::Int(..))) => {
                same(a.get::<Dim>()? == b.get::<Dim>()?)
            }
            (Self::Compound(Kind::Adt(_, a), _), Self::Compound(Kind::Adt(_, b), _)) if a != b => {
                Some(a.cmp(&b))
            }
            (Self::Compound(_, a), Self::Compound(_, b)) => {
                for (a, b) in a.iter().zip(b.iter()) {
                    match a.compare(b)? {
                        Some(Ordering::Equal) => {}
                        order => return Ok(order),
                    }
                }
                Some(a.len().cmp(&b.len()))
            }
            (Self::Tensor(_), _) | (_, Self::Tensor(_)) => fail!(
                "a tensor's value is not known while the model builds\n\
                 help: compare elementwise with `eq`, `lt`, `gt` and the like"
            ),
            (a, b) => fail!("cannot compare `{}` with `{}`", a.type_name(), b.type_name()),
        })
    }

    pub fn equals(&self, other: &Self) -> Flow<bool> {
        Ok(self.compare(other)? == Some(Ordering::Equal))
    }

    /// Formats as `Display` does, or as `Debug` does.
    pub fn show(&self, debug: bool) -> String {
        copies::note(WALK);
        match self {
            _ if copies::are_too_many() => String::new(),
            Self::Int(value, _) => value.to_string(),
            Self::Float(value) if debug => format!("{value:?}"),
            Self::Float(value) => value.to_string(),
            Self::Bool(value) => value.to_string(),
            Self::Str(text) if debug => format!("{text:?}"),
            Self::Str(text) => text.to_string(),
            Self::Dim(dim) => dim.to_string(),
            Self::Json(json) if !debug => json.to_string(),
            Self::Tensor(tensor) => format!("{tensor:?}"),
            Self::DType(dtype) if debug => format!("{dtype:?}"),
            Self::DType(dtype) => dtype.to_string(),
            Self::Ref(place) => place.get().show(debug),
            Self::Compound(kind, elements) => {
                let shown: Vec<_> = elements.iter().map(|element| element.show(debug)).collect();
                let list = shown.join(", ");
                match kind {
                    Kind::Tuple if shown.len() == 1 => format!("({list},)"),
                    Kind::Tuple => format!("({list})"),
                    Kind::List => format!("[{list}]"),
                    Kind::Option if shown.is_empty() => "None".to_owned(),
                    Kind::Option => format!("Some({list})"),
                    Kind::Adt(adt, at) if shown.is_empty() => adt.variants[*at].name.to_string(),
                    Kind::Adt(adt, at) if &*kind.field_name(0) == "0" => {
                        format!("{}({list})", adt.variants[*at].name)
                    }
                    Kind::Adt(adt, at) => {
                        let fields = adt.variants[*at].fields.iter().zip(&shown);
                        let fields =
                            Vec::from_iter(fields.map(|((name, _), it)| format!("{name}: {it}")));
                        format!("{} {{ {} }}", adt.variants[*at].name, fields.join(", "))
                    }
                }
            }
            _ => self.type_name().to_string(),
        }
    }
}
