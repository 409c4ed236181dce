//! Inferred types, and their unification.

use std::rc::Rc;
use std::sync::Arc;

use crate::ast::{Adt, IntType, Trait};
use crate::eval::resolve::Owner;

/// A type without its references and boxes.
#[derive(Clone)]
pub enum Ty {
    Unknown,
    Var(usize),
    Int(IntType),
    /// A built-in type with its arguments. `Vec` is also an array or a slice, `Iter` is any
    /// iterator, `Tuple` has its elements, and `Fn` has its parameters and then its result.
    Named(&'static str, Rc<[Ty]>),
    Adt(Arc<Adt>, Rc<[Ty]>),
    /// A type that is known only by its bounds: a parameter, an `impl Trait` or a `dyn Trait`.
    Abstract(Rc<Bounds>),
}

pub struct Bounds {
    /// The model's own traits, with their supertraits and the arguments of each.
    pub traits: Vec<(Arc<Trait>, Rc<[Ty]>)>,
    /// The `T` of `Into<T>`.
    pub into: Ty,
}

impl Ty {
    pub fn named(name: &'static str, arguments: impl IntoIterator<Item = Ty>) -> Ty {
        Ty::Named(name, arguments.into_iter().collect())
    }

    pub fn plain(name: &'static str) -> Ty {
        IntType::named(name).map_or_else(|| Ty::named(name, []), Ty::Int)
    }

    pub fn owner(&self) -> Option<Owner> {
        let name = match self {
            Ty::Adt(adt, _) => return Some(Owner::Adt(adt.clone())),
            Ty::Int(_) => "{integer}",
            Ty::Named("Iter", _) => "Iterator",
            Ty::Named("Tuple", _) => "{tuple}",
            Ty::Named(name, _) => name,
            _ => return None,
        };
        Some(Owner::BuiltIn(name.into()))
    }

    /// The arguments, if this is the built-in type `name`.
    pub fn arguments(&self, name: &str) -> Option<&[Ty]> {
        match self {
            Ty::Named(own, arguments) if *own == name => Some(arguments),
            _ => None,
        }
    }
}

/// What the literal that made a variable says about it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Literal {
    None,
    Integer,
    Float,
}

#[derive(Clone)]
enum Var {
    /// `is_lost` once it has met something that is not understood, and may have a type from that.
    Free {
        literal: Literal,
        is_lost: bool,
    },
    Bound(Ty),
}

/// The variables of one function.
#[derive(Default)]
pub struct Table(Vec<Var>);

impl Table {
    pub fn fresh(&mut self) -> Ty {
        self.literal(Literal::None)
    }

    pub fn literal(&mut self, literal: Literal) -> Ty {
        self.0.push(Var::Free { literal, is_lost: false });
        Ty::Var(self.0.len() - 1)
    }

    /// The type, as far as its outermost constructor.
    pub fn head(&self, ty: &Ty) -> Ty {
        let mut ty = ty;
        while let Ty::Var(var) = ty
            && let Var::Bound(bound) = &self.0[*var]
        {
            ty = bound;
        }
        ty.clone()
    }

    /// Whether the type is some integer or some float.
    pub fn number(&self, ty: &Ty) -> Literal {
        match self.head(ty) {
            Ty::Int(_) => Literal::Integer,
            Ty::Named("f64" | "f32", _) => Literal::Float,
            Ty::Var(var) if let Var::Free { literal, .. } = self.0[var] => literal,
            _ => Literal::None,
        }
    }

    /// Whether nothing at all is known about the type yet.
    pub fn is_open(&self, ty: &Ty) -> bool {
        matches!(self.head(ty), Ty::Var(_)) && self.number(ty) == Literal::None
    }

    /// Gives up on the defaults of the type's variables. They can still be bound.
    pub fn lose(&mut self, ty: &Ty) {
        match self.head(ty) {
            Ty::Var(var) if let Var::Free { is_lost, .. } = &mut self.0[var] => *is_lost = true,
            Ty::Named(_, parts) | Ty::Adt(_, parts) => {
                parts.iter().for_each(|part| self.lose(part))
            }
            _ => {}
        }
    }

    /// Makes two types one. rustc has the last word, so a mismatch is taken for a coercion.
    pub fn unify(&mut self, a: &Ty, b: &Ty) {
        let is_sequence = |name: &str| matches!(name, "Vec" | "Option" | "Range" | "Iter");
        match (self.head(a), self.head(b)) {
            (Ty::Var(a), Ty::Var(b)) if a == b => {}
            (Ty::Var(var), other) | (other, Ty::Var(var)) if self.bind(var, &other) => {}
            (Ty::Named(a, left), Ty::Named(b, right))
                if left.len() == right.len()
                    && (a == b
                        || (is_sequence(a) && is_sequence(b) && (a == "Iter" || b == "Iter"))) =>
            {
                left.iter().zip(&*right).for_each(|(a, b)| self.unify(a, b));
            }
            (Ty::Adt(a, left), Ty::Adt(b, right)) if Arc::ptr_eq(&a, &b) => {
                left.iter().zip(&*right).for_each(|(a, b)| self.unify(a, b));
            }
            (a, b) => [a, b].iter().for_each(|ty| self.lose(ty)),
        }
    }

    fn bind(&mut self, var: usize, to: &Ty) -> bool {
        let Var::Free { literal, is_lost } = self.0[var] else { return false };
        let fits = literal == Literal::None || literal == self.number(to);
        if !fits || matches!(to, Ty::Unknown) || self.size(to, var) > LARGEST {
            return false;
        }
        self.0[var] = Var::Bound(to.clone());
        if is_lost {
            self.lose(to);
        }
        true
    }

    /// How many constructors the type has, counted only up to the limit. A type with `var` in it
    /// would be endless.
    fn size(&self, ty: &Ty, var: usize) -> usize {
        let (mut pending, mut size) = (vec![ty.clone()], 0);
        while let Some(ty) = pending.pop().filter(|_| size <= LARGEST) {
            size += 1;
            match self.head(&ty) {
                Ty::Var(own) if own == var => return usize::MAX,
                Ty::Named(_, parts) | Ty::Adt(_, parts) => pending.extend_from_slice(&parts),
                _ => {}
            }
        }
        size
    }

    /// The type without variables, down to `depth`. As in Rust, a literal that nothing has
    /// constrained is an `i32` or an `f64`.
    pub fn settled(&self, ty: &Ty, depth: usize) -> Ty {
        let all = |parts: &[Ty]| parts.iter().map(|part| self.settled(part, depth - 1)).collect();
        match self.head(ty) {
            _ if depth == 0 => Ty::Unknown,
            Ty::Var(var) => match self.0[var] {
                Var::Free { literal: Literal::Integer, is_lost: false } => Ty::plain("i32"),
                Var::Free { literal: Literal::Float, .. } => Ty::plain("f64"),
                _ => Ty::Unknown,
            },
            Ty::Named(name, parts) if !parts.is_empty() => Ty::Named(name, all(&parts)),
            Ty::Adt(adt, parts) if !parts.is_empty() => Ty::Adt(adt, all(&parts)),
            other => other,
        }
    }
}

/// A type can double with each line, as in `let b = (a, a)`. One larger than this is not followed.
const LARGEST: usize = 256;
