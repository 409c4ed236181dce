//! Division and remainder, simplified with known ranges so that views cost no arithmetic.

use std::ops::{Div, Rem};

use super::{Atom, Expr, Term};

impl Expr {
    /// The terms gathered by their variable factors, each with its coefficient over sizes.
    pub(super) fn by_variables(self) -> Vec<(Vec<Atom>, Expr)> {
        let mut groups: Vec<(Vec<Atom>, Expr)> = Vec::new();
        for Term { atoms, coefficient } in self.terms() {
            let (variables, sizes): (Vec<_>, Vec<_>) =
                atoms.into_iter().partition(|a| a.has_vars());
            let coefficient = if sizes.is_empty() {
                Expr::constant(coefficient)
            } else {
                Term { atoms: sizes, coefficient }.into()
            };
            match groups.iter_mut().find(|(known, _)| *known == variables) {
                Some((_, sum)) => *sum = *sum + coefficient,
                None => groups.push((variables, coefficient)),
            }
        }
        groups
    }

    /// The quotient, if `divisor` divides this as a polynomial.
    pub fn exact_div(self, divisor: impl Into<Expr>) -> Option<Expr> {
        let divisor = divisor.into();
        if let (Some(a), Some(b)) = (self.as_const(), divisor.as_const()) {
            return (a.checked_rem(b)? == 0).then(|| Expr::constant(a / b));
        }
        let lead = divisor.terms().into_iter().next()?;
        let (mut quotient, mut rest) = (Expr::ZERO, self);
        while let Some(Term { mut atoms, coefficient }) = rest.terms().into_iter().next() {
            for atom in &lead.atoms {
                atoms.remove(atoms.iter().position(|a| a == atom)?);
            }
            if coefficient % lead.coefficient != 0 {
                return None;
            }
            let step = Expr::from(Term { atoms, coefficient: coefficient / lead.coefficient });
            (quotient, rest) = (quotient + step, rest - step * divisor);
        }
        Some(quotient)
    }

    pub fn is_multiple_of(self, factor: i64) -> bool {
        self.terms().iter().all(|term| term.coefficient % factor == 0)
    }

    pub fn div_ceil(self, divisor: impl Into<Expr>) -> Expr {
        let divisor = divisor.into();
        self.exact_div(divisor).unwrap_or_else(|| (self + divisor - 1) / divisor)
    }

    /// `(q, r)` with `self == q * divisor + r`, where `q` takes every part that divides exactly.
    fn split(self, divisor: Expr) -> (Expr, Expr) {
        let mut quotient = Expr::ZERO;
        for (atoms, coefficient) in self.by_variables() {
            let termwise = || {
                let parts = coefficient
                    .terms()
                    .into_iter()
                    .filter_map(|t| Expr::from(t).exact_div(divisor));
                parts.fold(Expr::ZERO, |sum, part| sum + part)
            };
            let part = coefficient.exact_div(divisor).unwrap_or_else(termwise);
            quotient = quotient + part * Term { atoms, coefficient: 1 };
        }
        let rest = self - quotient * divisor;
        // Whole multiples that every value of the rest contains move over too.
        match divisor.as_const() {
            Some(d) if d > 0 => {
                let whole = rest.range().0.div_euclid(d);
                (quotient + whole, rest - whole * d)
            }
            _ => (quotient, rest),
        }
    }

    /// `(factor, high, low)` with `self == factor * high + low`, where `factor` is a proper factor
    /// of `divisor` and `low` is in `0..factor`.
    fn factored(self, divisor: Expr) -> Option<(Expr, Expr, Expr)> {
        let content = |e: Expr| e.terms().iter().fold(0, |g, term| gcd(g, term.coefficient));
        let mut factors = Vec::new();
        for (_, coefficient) in self.by_variables() {
            if coefficient.range().1 > 0 && divisor.exact_div(coefficient).is_some() {
                factors.push(coefficient);
            }
            factors.push(gcd(content(coefficient), content(divisor)).into());
        }
        factors.retain(|&factor| factor != Expr::ONE && factor != divisor && factor != Expr::ZERO);
        factors.sort_by_key(|factor| (-factor.at_bounds(), *factor));
        factors.dedup();
        factors.into_iter().find_map(|factor| {
            let (high, low) = self.split(factor);
            low.is_within(factor).then_some((factor, high, low))
        })
    }

    /// Folds `c * d * (x / d) + c * (x % d)` back into `c * x`.
    pub fn recombine(mut self) -> Expr {
        while self.divisions() > 0 {
            let simpler = self.by_variables().into_iter().find_map(|(atoms, scale)| {
                let [atom @ Atom::Mod(x, d)] = atoms[..] else { return None };
                let folded = self + scale * (x - Expr::atom(atom) - d * (x / d));
                (folded.divisions() < self.divisions() - (x / d).divisions().min(1))
                    .then_some(folded)
            });
            let Some(simpler) = simpler else { break };
            self = simpler;
        }
        self
    }

    /// The coordinates of this row-major position in `shape`.
    pub fn unflatten(self, shape: &[Expr]) -> Vec<Expr> {
        let mut coordinates = vec![Expr::ZERO; shape.len()];
        let outermost = shape.iter().position(|&size| size != Expr::ONE).unwrap_or(shape.len());
        let mut rest = self;
        for axis in (outermost..shape.len()).rev() {
            coordinates[axis] = if axis == outermost { rest } else { rest % shape[axis] };
            if axis > outermost {
                rest = rest / shape[axis];
            }
        }
        coordinates
    }

    /// The row-major position of `coordinates` in `shape`.
    pub fn flatten(coordinates: &[Expr], shape: &[Expr]) -> Expr {
        coordinates
            .iter()
            .zip(shape)
            .fold(Expr::ZERO, |flat, (&at, &size)| flat * size + at)
            .recombine()
    }
}

impl<T: Into<Expr>> Div<T> for Expr {
    type Output = Expr;
    fn div(self, divisor: T) -> Expr {
        let divisor = divisor.into();
        match (self.as_const(), divisor.as_const()) {
            (_, Some(1)) => return self,
            (Some(0), _) | (_, Some(0)) => return Expr::ZERO,
            (Some(a), Some(d)) => return Expr::constant(a.div_euclid(d)),
            _ => {}
        }
        let (whole, rest) = self.split(divisor);
        if rest == Expr::ZERO || rest.is_within(divisor) {
            return whole;
        }
        if let Some((factor, high, _)) = rest.factored(divisor)
            && let Some(smaller) = divisor.exact_div(factor)
        {
            return whole + high / smaller;
        }
        match rest.as_atom() {
            Some(Atom::Div(x, inner)) => whole + x / (inner * divisor),
            Some(Atom::Mod(x, m)) if let Some(count) = m.exact_div(divisor) => {
                whole + x / divisor % count
            }
            _ => whole + Expr::atom(Atom::Div(rest, divisor)),
        }
    }
}

impl<T: Into<Expr>> Rem<T> for Expr {
    type Output = Expr;
    fn rem(self, divisor: T) -> Expr {
        let divisor = divisor.into();
        match (self.as_const(), divisor.as_const()) {
            (Some(0), _) | (_, Some(0 | 1)) => return Expr::ZERO,
            (Some(a), Some(d)) => return Expr::constant(a.rem_euclid(d)),
            _ => {}
        }
        let (_, rest) = self.split(divisor);
        if rest == Expr::ZERO || rest.is_within(divisor) {
            return rest;
        }
        if let Some((factor, high, low)) = rest.factored(divisor)
            && let Some(smaller) = divisor.exact_div(factor)
        {
            return factor * (high % smaller) + low;
        }
        match rest.as_atom() {
            Some(Atom::Mod(x, m)) if m.exact_div(divisor).is_some() => x % divisor,
            _ => Expr::atom(Atom::Mod(rest, divisor)),
        }
    }
}

pub(crate) fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { gcd(b, a % b) }
}
