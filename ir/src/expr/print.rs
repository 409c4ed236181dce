//! Expressions as text.

use std::fmt;

use super::{Atom, Expr, Term};

impl Expr {
    /// The summands as one would write them: large strides first, and what is subtracted last.
    pub fn terms_in_reading_order(self) -> Vec<Term> {
        let mut terms = self.terms();
        terms.sort_by_key(|term| {
            (term.coefficient < 0, term.atoms.is_empty(), -term.coefficient.abs())
        });
        terms
    }

    /// A sum of products. `atom` must give text that binds at least as tightly as a product.
    fn render(self, atom: &dyn Fn(Atom) -> String) -> String {
        let mut text = String::new();
        for term in self.terms_in_reading_order() {
            text += match (text.is_empty(), term.coefficient < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let mut factors: Vec<String> = term.atoms.iter().map(|&a| atom(a)).collect();
            if factors.is_empty() || term.coefficient.abs() != 1 {
                factors.push(term.coefficient.unsigned_abs().to_string());
            }
            text += &factors.join(" * ");
        }
        if text.is_empty() { "0".to_owned() } else { text }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let operand = |e: Expr| {
            if e.as_const().is_some() || e.as_atom().is_some() {
                e.to_string()
            } else {
                format!("({e})")
            }
        };
        f.write_str(&self.render(&|atom| match atom {
            Atom::Size { name, .. } => name.0.to_owned(),
            Atom::Var(var, _) => format!("{var:?}").to_lowercase(),
            Atom::Div(a, b) => format!("({} / {})", operand(a), operand(b)),
            Atom::Mod(a, b) => format!("({} % {})", operand(a), operand(b)),
            Atom::Min(a, b) => format!("min({a}, {b})"),
        }))
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
