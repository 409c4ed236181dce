//! Symbolic integers: sizes, strides and addresses.
//!
//! An [`Expr`] is a polynomial over [`Atom`]s, kept in one canonical form and interned, so equal
//! expressions are the same pointer and the handle is `Copy`.

mod bounds;
mod divide;
mod print;
mod stored;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::{LazyLock, Mutex, PoisonError};

#[cfg(feature = "compiler")]
pub(crate) use divide::gcd;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::mixer::Mixer;

/// A symbolic integer. Division rounds towards negative infinity.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Expr(Repr);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Const(i64),
    Poly(&'static Poly),
}

/// A factor that arithmetic cannot take apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Atom {
    /// A run-time size, from zero to `max`.
    Size {
        name: Name,
        max: i64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        shared: Option<SharedBound>,
    },
    /// A loop variable, from zero to below its extent.
    Var(Var, Expr),
    Div(Expr, Expr),
    Mod(Expr, Expr),
    Min(Expr, Expr),
}

/// A bound on products of sizes that is tighter than their own bounds give, as in `B * T <= 128`.
/// Only a size class has these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SharedBound {
    /// A bit for each product that the size is a factor of.
    pub products: u32,
    /// Distinct sizes that have a bit in common multiply to at most this.
    pub max: i64,
}

/// The variables of a kernel's iteration space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Var {
    Row,
    Col,
    /// Which of a batch of independent problems.
    Batch,
    /// The position in a vector, for a generator that splits `Col`.
    Lane,
    /// An index read from memory: the kernel body's value with this number.
    Value(u32),
    /// Which turn of a plan's loop this is.
    Turn,
    /// How many multiprocessors the GPU has, which is filled in when a plan is loaded.
    Processors,
    /// A stand-in, for a pass that takes an address apart.
    Probe(u32),
}

/// The name of a run-time size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Name(pub &'static str);

/// A coefficient times a sorted product of atoms.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term {
    pub atoms: Vec<Atom>,
    pub coefficient: i64,
}

/// Terms in descending graded order, with facts that are asked for often.
struct Poly {
    terms: Vec<Term>,
    hash: u64,
    range: (i64, i64),
    has_vars: bool,
    divisions: u32,
}

impl Name {
    pub fn new(name: &str) -> Name {
        static NAMES: LazyLock<Mutex<FxHashSet<&str>>> = LazyLock::new(Mutex::default);
        let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        Name(names.get(name).copied().unwrap_or_else(|| {
            let name = &*name.to_owned().leak();
            names.insert(name);
            name
        }))
    }
}

impl Term {
    fn mixed_into(&self, hash: Mixer) -> Mixer {
        let start = hash.word(self.coefficient as u64).count(self.atoms.len());
        self.atoms.iter().fold(start, |hash, atom| match *atom {
            Atom::Size { name, max, .. } => hash.word(0).text(name.0).word(max as u64),
            Atom::Var(var, extent) => {
                let (kind, number) = match var {
                    Var::Row => (0, 0),
                    Var::Col => (1, 0),
                    Var::Batch => (2, 0),
                    Var::Lane => (3, 0),
                    Var::Value(number) => (4, number),
                    Var::Turn => (5, 0),
                    Var::Probe(number) => (6, number),
                    Var::Processors => (7, 0),
                };
                hash.word(1).word(kind << 32 | u64::from(number)).size(extent)
            }
            Atom::Div(a, b) => hash.word(2).size(a).size(b),
            Atom::Mod(a, b) => hash.word(3).size(a).size(b),
            Atom::Min(a, b) => hash.word(4).size(a).size(b),
        })
    }
}

impl Atom {
    fn operands(self) -> Option<[Expr; 2]> {
        match self {
            Atom::Div(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) => Some([a, b]),
            Atom::Size { .. } | Atom::Var(..) => None,
        }
    }

    fn has_vars(self) -> bool {
        matches!(self, Atom::Var(..))
            || self.operands().is_some_and(|[a, b]| a.has_vars() || b.has_vars())
    }

    fn divisions(self) -> u32 {
        self.operands().map_or(0, |[a, b]| 1 + a.divisions() + b.divisions())
    }
}

impl Expr {
    pub const ZERO: Expr = Expr::constant(0);
    pub const ONE: Expr = Expr::constant(1);

    pub const fn constant(value: i64) -> Expr {
        Expr(Repr::Const(value))
    }

    pub fn size(name: &str, max: i64) -> Expr {
        Expr::size_sharing(Name::new(name), max, None)
    }

    pub fn size_sharing(name: Name, max: i64, shared: Option<SharedBound>) -> Expr {
        Expr::atom(Atom::Size { name, max, shared })
    }

    /// A variable in `0..extent`.
    pub fn var(var: Var, extent: Expr) -> Expr {
        if extent == Expr::ONE { Expr::ZERO } else { Expr::atom(Atom::Var(var, extent)) }
    }

    pub fn product(factors: &[Expr]) -> Expr {
        factors.iter().fold(Expr::ONE, |product, &factor| product * factor)
    }

    fn atom(atom: Atom) -> Expr {
        Expr::from_terms(vec![Term { atoms: vec![atom], coefficient: 1 }])
    }

    fn from_terms(mut unsorted: Vec<Term>) -> Expr {
        static POLYS: LazyLock<Mutex<FxHashSet<&Poly>>> = LazyLock::new(Mutex::default);
        unsorted.sort_by(|a, b| (b.atoms.len(), &b.atoms).cmp(&(a.atoms.len(), &a.atoms)));
        let mut terms: Vec<Term> = Vec::with_capacity(unsorted.len());
        for term in unsorted {
            match terms.last_mut() {
                Some(last) if last.atoms == term.atoms => {
                    last.coefficient = last.coefficient.saturating_add(term.coefficient);
                }
                _ => terms.push(term),
            }
        }
        terms.retain(|term| term.coefficient != 0);
        match terms.as_slice() {
            [] => return Expr::ZERO,
            [only] if only.atoms.is_empty() => return Expr::constant(only.coefficient),
            _ => {}
        }
        let hash = terms.iter().fold(Mixer(0), |all, term| term.mixed_into(all)).0;
        let mut poly = Poly { terms, hash, range: (0, 0), has_vars: false, divisions: 0 };
        let polys = || POLYS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = polys().get(&poly) {
            return Expr(Repr::Poly(known));
        }
        // This may make other expressions, so the lock is not held.
        poly.range = bounds::range_of(&poly.terms);
        for &atom in poly.terms.iter().flat_map(|term| &term.atoms) {
            poly.has_vars |= atom.has_vars();
            poly.divisions += atom.divisions();
        }
        let mut polys = polys();
        if let Some(known) = polys.get(&poly) {
            return Expr(Repr::Poly(known));
        }
        let poly = &*Box::leak(Box::new(poly));
        polys.insert(poly);
        Expr(Repr::Poly(poly))
    }

    /// The summands, highest degree first. Zero has none.
    pub fn terms(self) -> Vec<Term> {
        match self.0 {
            Repr::Const(0) => Vec::new(),
            Repr::Const(coefficient) => vec![Term { atoms: Vec::new(), coefficient }],
            Repr::Poly(poly) => poly.terms.clone(),
        }
    }

    pub fn as_const(self) -> Option<i64> {
        match self.0 {
            Repr::Const(value) => Some(value),
            Repr::Poly(_) => None,
        }
    }

    pub(crate) fn portable_hash(self) -> u64 {
        match self.0 {
            Repr::Const(value) => value as u64,
            Repr::Poly(poly) => poly.hash,
        }
    }

    /// The atom that this expression consists of, if it is nothing more.
    pub fn as_atom(self) -> Option<Atom> {
        let Repr::Poly(poly) = self.0 else { return None };
        match poly.terms.as_slice() {
            [Term { atoms, coefficient: 1 }] if atoms.len() == 1 => Some(atoms[0]),
            _ => None,
        }
    }

    pub fn has_vars(self) -> bool {
        matches!(self.0, Repr::Poly(poly) if poly.has_vars)
    }

    /// How many divisions, remainders and minimums evaluating this takes.
    pub fn divisions(self) -> u32 {
        match self.0 {
            Repr::Const(_) => 0,
            Repr::Poly(poly) => poly.divisions,
        }
    }

    /// Calls `visit` with every size and variable that the value depends on.
    pub fn for_each_leaf(self, visit: &mut dyn FnMut(Atom)) {
        let Repr::Poly(poly) = self.0 else { return };
        for &atom in poly.terms.iter().flat_map(|term| &term.atoms) {
            match atom.operands() {
                Some(operands) => operands.iter().for_each(|e| e.for_each_leaf(visit)),
                None => visit(atom),
            }
        }
    }

    /// The sizes that the value depends on, in order of their names.
    pub fn size_names(self) -> Vec<Name> {
        let mut names = Vec::new();
        self.for_each_leaf(&mut |atom| {
            if let Atom::Size { name, .. } = atom {
                names.push(name);
            }
        });
        names.sort_unstable();
        names.dedup();
        names
    }

    pub fn uses(self, var: Var) -> bool {
        let mut found = false;
        self.for_each_leaf(&mut |atom| found |= matches!(atom, Atom::Var(v, _) if v == var));
        found
    }

    /// What it divides `var` by, once for each division or remainder.
    pub fn divisors_of(self, var: Var) -> Vec<Expr> {
        let Repr::Poly(poly) = self.0 else { return Vec::new() };
        let atoms = poly.terms.iter().flat_map(|term| &term.atoms);
        let divisors = atoms.flat_map(|&atom| match atom {
            Atom::Div(a, b) | Atom::Mod(a, b) if a.uses(var) => {
                [vec![b], a.divisors_of(var)].concat()
            }
            Atom::Min(a, b) => [a.divisors_of(var), b.divisors_of(var)].concat(),
            _ => Vec::new(),
        });
        divisors.collect()
    }

    /// Replaces the variables for which `replace` has an answer, and simplifies.
    pub fn substitute(self, replace: &dyn Fn(Var) -> Option<Expr>) -> Expr {
        let (Repr::Poly(poly), true) = (self.0, self.has_vars()) else { return self };
        let factor = |atom: Atom| match atom {
            Atom::Size { .. } => Expr::atom(atom),
            Atom::Var(var, _) => replace(var).unwrap_or_else(|| Expr::atom(atom)),
            Atom::Div(a, b) => a.substitute(replace) / b.substitute(replace),
            Atom::Mod(a, b) => a.substitute(replace) % b.substitute(replace),
            Atom::Min(a, b) => a.substitute(replace).least(b.substitute(replace)),
        };
        let product = |term: &Term| {
            term.atoms.iter().fold(Expr::constant(term.coefficient), |p, &atom| p * factor(atom))
        };
        poly.terms.iter().fold(Expr::ZERO, |sum, term| sum + product(term)).recombine()
    }

    /// Replaces each size, given its name and bound, in an expression that has no variables.
    pub fn substitute_sizes(self, replace: &dyn Fn(Name, i64) -> Expr) -> Expr {
        let inner = |operand: Expr| operand.substitute_sizes(replace);
        let factor = |atom: Atom| match atom {
            Atom::Size { name, max, .. } => replace(name, max),
            Atom::Var(..) => Expr::atom(atom),
            Atom::Div(a, b) => inner(a) / inner(b),
            Atom::Mod(a, b) => inner(a) % inner(b),
            Atom::Min(a, b) => inner(a).least(inner(b)),
        };
        let product = |term: &Term| {
            term.atoms.iter().fold(Expr::constant(term.coefficient), |p, &atom| p * factor(atom))
        };
        self.terms().iter().fold(Expr::ZERO, |sum, term| sum + product(term))
    }

    /// Replaces one variable.
    pub fn with(self, var: Var, value: Expr) -> Expr {
        self.substitute(&|v| (v == var).then_some(value))
    }

    /// The value, given that of each size and variable. Dividing by zero gives zero.
    pub fn eval(self, leaf: &dyn Fn(Atom) -> i64) -> i64 {
        let poly = match self.0 {
            Repr::Const(value) => return value,
            Repr::Poly(poly) => poly,
        };
        let factor = |atom: Atom| match atom {
            Atom::Div(a, b) => a.eval(leaf).checked_div_euclid(b.eval(leaf)).unwrap_or(0),
            Atom::Mod(a, b) => a.eval(leaf).checked_rem_euclid(b.eval(leaf)).unwrap_or(0),
            Atom::Min(a, b) => a.eval(leaf).min(b.eval(leaf)),
            Atom::Size { .. } | Atom::Var(..) => leaf(atom),
        };
        poly.terms.iter().fold(0, |sum: i64, term| {
            let product =
                term.atoms.iter().fold(term.coefficient, |p, &a| p.saturating_mul(factor(a)));
            sum.saturating_add(product)
        })
    }

    /// The value of an expression over sizes alone, given each size by name.
    pub fn eval_sizes(self, size: &dyn Fn(&str) -> i64) -> i64 {
        self.eval(&|atom| if let Atom::Size { name, .. } = atom { size(name.0) } else { 0 })
    }

    /// The value with every size at its bound, or as near as a [`SharedBound`] lets them be at once:
    /// what costs are reckoned with.
    pub fn at_bounds(self) -> i64 {
        self.at_own_bounds().min(self.upper_bound())
    }

    /// The value with every size at its own bound. Unlike [`at_bounds`](Self::at_bounds), this
    /// keeps sums and products: that of `B * T` is that of `B` times that of `T`.
    pub fn at_own_bounds(self) -> i64 {
        self.eval(&|atom| if let Atom::Size { max, .. } = atom { max } else { 0 })
    }

    /// The smaller of the two.
    pub fn least(self, other: Expr) -> Expr {
        if (other - self).is_non_negative() {
            self
        } else if (self - other).is_non_negative() {
            other
        } else {
            Expr::atom(Atom::Min(self.min(other), self.max(other)))
        }
    }

    /// The larger of the two.
    pub fn greatest(self, other: Expr) -> Expr {
        self + other - self.least(other)
    }
}

impl<T: Into<Expr>> Add<T> for Expr {
    type Output = Expr;
    fn add(self, other: T) -> Expr {
        let other = other.into();
        match (self.0, other.0) {
            (Repr::Const(a), Repr::Const(b)) => Expr::constant(a.saturating_add(b)),
            (Repr::Const(0), _) => other,
            (_, Repr::Const(0)) => self,
            _ => Expr::from_terms([self.terms(), other.terms()].concat()),
        }
    }
}

impl<T: Into<Expr>> Mul<T> for Expr {
    type Output = Expr;
    fn mul(self, other: T) -> Expr {
        let other = other.into();
        match (self.0, other.0) {
            (Repr::Const(a), Repr::Const(b)) => return Expr::constant(a.saturating_mul(b)),
            (Repr::Const(1), _) => return other,
            (_, Repr::Const(1)) => return self,
            _ => {}
        }
        let (mut terms, right) = (Vec::new(), other.terms());
        for a in self.terms() {
            for b in &right {
                let mut atoms = [a.atoms.as_slice(), &b.atoms].concat();
                atoms.sort();
                terms
                    .push(Term { atoms, coefficient: a.coefficient.saturating_mul(b.coefficient) });
            }
        }
        Expr::from_terms(terms)
    }
}

impl Neg for Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        self * -1
    }
}

impl<T: Into<Expr>> Sub<T> for Expr {
    type Output = Expr;
    fn sub(self, other: T) -> Expr {
        self + -other.into()
    }
}

impl From<i64> for Expr {
    fn from(value: i64) -> Expr {
        Expr::constant(value)
    }
}

impl From<Term> for Expr {
    fn from(term: Term) -> Expr {
        Expr::from_terms(vec![term])
    }
}

impl PartialEq for Poly {
    fn eq(&self, other: &Poly) -> bool {
        std::ptr::eq(self, other) || (self.hash == other.hash && self.terms == other.terms)
    }
}

impl Eq for Poly {}

impl Hash for Poly {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Ord for Poly {
    fn cmp(&self, other: &Poly) -> Ordering {
        if std::ptr::eq(self, other) { Ordering::Equal } else { self.terms.cmp(&other.terms) }
    }
}

impl PartialOrd for Poly {
    fn partial_cmp(&self, other: &Poly) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
