//! The loop form's types and expressions.

use std::ops::{Add, Div, Mul, Rem, Sub};
use std::rc::Rc;

use crate::{Atom, BinaryOp, DType, Expr, Literal, UnaryOp, Var};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// A coordinate, a count or an offset.
    Index,
    /// A scalar in a register. Every float is an f32 there.
    Value(DType),
    /// This many neighbouring elements as they lie in memory.
    Vector(DType, i64),
    Pointer(DType),
    /// Something that only a skeleton understands.
    Opaque,
}

impl Type {
    pub const BOOL: Type = Type::Value(DType::Bool);
    pub const F32: Type = Type::Value(DType::F32);

    /// The type of a register that holds such an element.
    pub fn holding(dtype: DType) -> Type {
        Type::Value(if dtype.is_float() { DType::F32 } else { dtype })
    }
}

/// A variable, or part of one that is an array.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub name: Rc<str>,
    /// Of an element.
    pub ty: Type,
    /// The lengths of the whole array.
    pub lengths: Vec<Term>,
    pub subscripts: Vec<Term>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub ty: Type,
    pub kind: Rc<Kind>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// Of a vector, only zeros.
    Literal(Literal),
    /// A run-time size of the call.
    Size(&'static str, i64),
    Immediate(usize),
    /// A name that the skeleton defines, such as a thread's number.
    Given(Rc<str>),
    Read(Place),
    Unary(UnaryOp, Term),
    /// Indices that are divided are not negative, and dividing one by zero gives zero.
    Binary(BinaryOp, Term, Term),
    /// `Div` or `Rem` of an index that may be negative, rounding down.
    Floored(BinaryOp, Term, Term),
    /// An unsigned value, by an index.
    ShiftRight(Term, Term),
    MulAdd(Term, Term, Term),
    Select(Term, Term, Term),
    Cast(Term),
    /// An f32 rounded to a 16-bit type.
    Round(DType, Term),
    /// Whether every condition holds.
    All(Vec<Term>),
    /// A pointer this many elements on.
    Offset(Term, Term),
    /// Zero, without touching memory, where the guard fails.
    Load {
        address: Term,
        guard: Option<Term>,
    },
    /// One element of a vector.
    Lane(Term, Term),
    /// The vector of an array's values.
    Pack(Place),
    /// A function of the skeleton's.
    Call(Rc<str>, Vec<Term>),
}

impl Place {
    pub fn new(name: impl AsRef<str>, ty: Type) -> Place {
        Place::array(name, ty, [])
    }

    pub fn index(name: impl AsRef<str>) -> Place {
        Place::new(name, Type::Index)
    }

    pub fn array(
        name: impl AsRef<str>,
        ty: Type,
        lengths: impl IntoIterator<Item = Term>,
    ) -> Place {
        let lengths = lengths.into_iter().collect();
        Place { name: name.as_ref().into(), ty, lengths, subscripts: Vec::new() }
    }

    pub fn at(&self, subscript: impl Into<Term>) -> Place {
        let mut part = self.clone();
        part.subscripts.push(subscript.into());
        part
    }

    pub fn flag(name: impl AsRef<str>) -> Place {
        Place::new(name, Type::BOOL)
    }

    pub fn is_array(&self) -> bool {
        self.subscripts.len() < self.lengths.len()
    }

    pub fn get(&self) -> Term {
        Term::new(if self.is_array() { Type::Opaque } else { self.ty }, Kind::Read(self.clone()))
    }
}

impl Term {
    pub fn new(ty: Type, kind: Kind) -> Term {
        Term { ty, kind: Rc::new(kind) }
    }

    pub fn literal(value: Literal, dtype: DType) -> Term {
        Term::new(Type::holding(dtype), Kind::Literal(value.cast(dtype)))
    }

    pub fn zero(ty: Type) -> Term {
        let zero = if ty == Type::F32 { Literal::Float(0.0) } else { Literal::Int(0) };
        Term::new(ty, Kind::Literal(zero))
    }

    pub fn given(name: impl AsRef<str>, ty: Type) -> Term {
        Term::new(ty, Kind::Given(name.as_ref().into()))
    }

    pub fn call(
        function: impl AsRef<str>,
        arguments: impl IntoIterator<Item = Term>,
        ty: Type,
    ) -> Term {
        Term::new(ty, Kind::Call(function.as_ref().into(), arguments.into_iter().collect()))
    }

    /// A variable that holds an index.
    pub fn named(name: impl AsRef<str>) -> Term {
        Place::index(name).get()
    }

    /// The index that `e` computes, given a term for each of its variables.
    pub fn index(e: Expr, variable: &dyn Fn(Var) -> Term) -> Term {
        let divided = |op, a: Expr, b: Expr| {
            let (dividend, divisor) = (Term::index(a, variable), Term::index(b, variable));
            let kind = if a.is_non_negative() { Kind::Binary } else { Kind::Floored };
            Term::new(Type::Index, kind(op, dividend, divisor))
        };
        let factor = |&atom: &Atom| match atom {
            Atom::Size { name, max, .. } => Term::new(Type::Index, Kind::Size(name.0, max)),
            Atom::Var(var, _) => variable(var),
            Atom::Div(a, b) => divided(BinaryOp::Div, a, b),
            Atom::Mod(a, b) => divided(BinaryOp::Rem, a, b),
            Atom::Min(a, b) => Term::index(a, variable).min(Term::index(b, variable)),
        };
        e.terms_in_reading_order().into_iter().fold(Term::from(0), |sum, term| {
            let product = term.atoms.iter().map(factor).fold(Term::from(1), Mul::mul);
            if term.coefficient < 0 && sum.as_const() != Some(0) {
                sum - product * -term.coefficient
            } else {
                sum + product * term.coefficient
            }
        })
    }

    pub fn as_const(&self) -> Option<i64> {
        match *self.kind {
            Kind::Literal(Literal::Int(value)) if self.ty == Type::Index => Some(value),
            _ => None,
        }
    }

    pub fn binary(self, op: BinaryOp, other: impl Into<Term>) -> Term {
        use BinaryOp::{Add, Div, Mul, Rem, Sub};
        let other = other.into();
        match (op, self.as_const(), other.as_const()) {
            (Add, Some(a), Some(b)) => a.saturating_add(b).into(),
            (Sub, Some(a), Some(b)) => a.saturating_sub(b).into(),
            (Mul, Some(a), Some(b)) => a.saturating_mul(b).into(),
            (Add, Some(0), _) | (Mul, Some(1), _) => other,
            (Add | Sub, _, Some(0)) | (Mul | Div, _, Some(1)) => self,
            (Mul, Some(0), _) | (Mul, _, Some(0)) | (Rem, _, Some(1)) => 0.into(),
            _ => {
                let ty = if op.is_comparison() { Type::BOOL } else { self.ty };
                Term::new(ty, Kind::Binary(op, self, other))
            }
        }
    }

    pub fn lt(self, other: impl Into<Term>) -> Term {
        self.binary(BinaryOp::Lt, other)
    }

    pub fn le(self, other: impl Into<Term>) -> Term {
        self.binary(BinaryOp::Le, other)
    }

    pub fn equals(self, other: impl Into<Term>) -> Term {
        self.binary(BinaryOp::Eq, other)
    }

    pub fn min(self, other: impl Into<Term>) -> Term {
        self.binary(BinaryOp::Min, other)
    }

    pub fn max(self, other: impl Into<Term>) -> Term {
        self.binary(BinaryOp::Max, other)
    }

    pub fn is_non_negative(self) -> Term {
        Term::from(0).le(self)
    }

    pub fn negated(self) -> Term {
        Term::new(Type::BOOL, Kind::Unary(UnaryOp::Not, self))
    }

    pub fn all(conditions: impl IntoIterator<Item = Term>) -> Term {
        let flattened = conditions.into_iter().flat_map(|condition| match &*condition.kind {
            Kind::All(inner) => inner.clone(),
            _ => vec![condition],
        });
        Term::new(Type::BOOL, Kind::All(flattened.collect()))
    }

    pub fn is_always_true(&self) -> bool {
        matches!(&*self.kind, Kind::All(conditions) if conditions.is_empty())
    }

    pub fn select(self, yes: impl Into<Term>, no: impl Into<Term>) -> Term {
        let yes = yes.into();
        Term::new(yes.ty, Kind::Select(self, yes, no.into()))
    }

    pub fn mul_add(self, factor: Term, addend: Term) -> Term {
        Term::new(Type::F32, Kind::MulAdd(self, factor, addend))
    }

    pub fn cast(self, ty: Type) -> Term {
        Term::new(ty, Kind::Cast(self))
    }

    pub fn rounded(self, dtype: DType) -> Term {
        Term::new(Type::F32, Kind::Round(dtype, self))
    }

    pub fn offset(self, elements: impl Into<Term>) -> Term {
        match elements.into() {
            zero if zero.as_const() == Some(0) => self,
            elements => Term::new(self.ty, Kind::Offset(self, elements)),
        }
    }

    pub fn load(self) -> Term {
        self.load_if(Term::all([]))
    }

    pub fn load_if(self, guard: Term) -> Term {
        let guard = (!guard.is_always_true()).then_some(guard);
        Term::new(self.element_type(), Kind::Load { address: self, guard })
    }

    pub fn lane(self, lane: impl Into<Term>) -> Term {
        Term::new(self.element_type(), Kind::Lane(self, lane.into()))
    }

    pub fn pack(lanes: &Place, dtype: DType, count: i64) -> Term {
        Term::new(Type::Vector(dtype, count), Kind::Pack(lanes.clone()))
    }

    /// The type of what is loaded from a pointer or taken from a vector.
    pub fn element_type(&self) -> Type {
        match self.ty {
            Type::Pointer(dtype) | Type::Vector(dtype, _) => Type::holding(dtype),
            _ => Type::Opaque,
        }
    }
}

impl From<i64> for Term {
    fn from(value: i64) -> Term {
        Term::new(Type::Index, Kind::Literal(Literal::Int(value)))
    }
}

/// For an expression over sizes, and perhaps the variable `batch`.
impl From<Expr> for Term {
    fn from(size: Expr) -> Term {
        Term::index(size, &|_| Term::named("batch"))
    }
}

impl From<&Place> for Term {
    fn from(place: &Place) -> Term {
        place.get()
    }
}

impl From<&Term> for Term {
    fn from(term: &Term) -> Term {
        term.clone()
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident),*) => {$(
        impl<T: Into<Term>> $name<T> for Term {
            type Output = Term;
            fn $method(self, other: T) -> Term {
                self.binary(BinaryOp::$name, other)
            }
        }

        impl<T: Into<Term>> $name<T> for &Term {
            type Output = Term;
            fn $method(self, other: T) -> Term {
                self.clone().binary(BinaryOp::$name, other)
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div, Rem rem);
