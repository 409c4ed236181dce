//! What is known about an expression's value.

use super::{Atom, Expr, Repr, SharedBound, Term};

pub(super) fn range_of(terms: &[Term]) -> (i64, i64) {
    terms.iter().fold((0, 0), |sum: (i64, i64), term| {
        let start = (term.coefficient, term.coefficient);
        let own = term.atoms.iter().filter(|&&atom| sharing(atom).is_none());
        let factors = own.map(|&atom| atom_range(atom)).chain(shared_ranges(&term.atoms));
        let (low, high) = factors.fold(start, |(a, b), (c, d)| {
            let corners = [(a, c), (a, d), (b, c), (b, d)].map(|(x, y)| x.saturating_mul(y));
            corners.iter().fold((i64::MAX, i64::MIN), |(low, high), &x| (low.min(x), high.max(x)))
        });
        (sum.0.saturating_add(low), sum.1.saturating_add(high))
    })
}

/// The size's own bound and the one that it shares, if it shares one.
fn sharing(atom: Atom) -> Option<(i64, SharedBound)> {
    if let Atom::Size { max, shared, .. } = atom { Some((max, shared?)) } else { None }
}

/// Gathers the sorted factors that share bounds into products of distinct sizes, and gives each
/// product's range. So `B * T * T` is bounded as `B * T` times `T`.
fn shared_ranges(atoms: &[Atom]) -> impl Iterator<Item = (i64, i64)> {
    struct Product {
        last: Atom,
        bits: u32,
        max: i64,
    }
    let mut products: Vec<Product> = Vec::new();
    for (atom, (max, shared)) in atoms.iter().filter_map(|&atom| Some((atom, sharing(atom)?))) {
        match products.iter_mut().find(|own| own.last != atom && own.bits & shared.products != 0) {
            Some(own) => {
                let max = own.max.saturating_mul(max).min(shared.max);
                *own = Product { last: atom, bits: own.bits & shared.products, max };
            }
            None => products.push(Product { last: atom, bits: shared.products, max }),
        }
    }
    products.into_iter().map(|product| (0, product.max))
}

fn atom_range(atom: Atom) -> (i64, i64) {
    match atom {
        Atom::Size { max, .. } => (0, max),
        Atom::Var(_, extent) | Atom::Mod(_, extent) => (0, (extent.range().1 - 1).max(0)),
        Atom::Div(a, divisor) => match (a.range(), divisor.as_const()) {
            ((low, high), Some(d)) if d > 0 => (low.div_euclid(d), high.div_euclid(d)),
            ((0.., high), _) if a.has_vars() && a.divisions() == 0 => {
                // As for a position's outermost coordinate, when the inner axes have run-time sizes.
                let count = a.ceiling().and_then(|most| (most + 1).exact_div(divisor));
                (0, count.map_or(high, |count| high.min(count.range().1 - 1).max(0)))
            }
            ((low, high), _) => (low.min(0), high.max(0)),
        },
        Atom::Min(a, b) => (a.range().0.min(b.range().0), a.range().1.min(b.range().1)),
    }
}

impl Expr {
    /// Inclusive bounds on the value, not always tight.
    pub fn range(self) -> (i64, i64) {
        match self.0 {
            Repr::Const(value) => (value, value),
            Repr::Poly(poly) => poly.range,
        }
    }

    /// What the value never exceeds. [`at_bounds`](Self::at_bounds) may be less, as for `T - P`.
    pub fn upper_bound(self) -> i64 {
        self.range().1
    }

    /// Whether the value is provably at least zero.
    pub fn is_non_negative(self) -> bool {
        self.range().0 >= 0
            || (self.has_vars() && (-self).ceiling().is_some_and(|most| most.range().1 <= 0))
    }

    /// Whether the value provably lies in `0..limit`.
    pub fn is_within(self, limit: Expr) -> bool {
        self.is_non_negative() && (limit - 1 - self).is_non_negative()
    }

    /// An upper bound in terms of sizes alone.
    fn ceiling(self) -> Option<Expr> {
        let mut sum = Expr::ZERO;
        for (atoms, coefficient) in self.by_variables() {
            if atoms.is_empty() {
                sum = sum + coefficient;
            } else if atoms.iter().any(|&atom| !Self::atom_is_non_negative(atom)) {
                return None;
            } else if coefficient.range().1 > 0 {
                // A coefficient such as `T - 1` is a stride, and so not negative where it is used.
                if coefficient.terms()[0].coefficient < 0 {
                    return None;
                }
                let mut product = coefficient;
                for &atom in &atoms {
                    product = product * Self::atom_ceiling(atom)?;
                }
                sum = sum + product;
            }
        }
        Some(sum)
    }

    fn atom_is_non_negative(atom: Atom) -> bool {
        atom_range(atom).0 >= 0 || matches!(atom, Atom::Div(a, _) if a.is_non_negative())
    }

    fn atom_ceiling(atom: Atom) -> Option<Expr> {
        match atom {
            Atom::Size { .. } => Some(Expr::atom(atom)),
            Atom::Var(_, extent) | Atom::Mod(_, extent) => Some(extent - 1),
            Atom::Div(a, divisor) => {
                let most = a.ceiling()?;
                Some(
                    (most + 1).exact_div(divisor).map_or_else(|| most / divisor, |count| count - 1),
                )
            }
            Atom::Min(a, b) => if a.has_vars() { b } else { a }.ceiling(),
        }
    }
}
