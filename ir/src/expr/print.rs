//! Expressions as text, for people and for code generators.

use std::fmt;

use super::{Atom, Expr};

impl Expr {
    /// A sum of products in the syntax that C and Rust share. `atom` must give text that binds
    /// at least as tightly as a product.
    pub fn render(self, atom: &dyn Fn(Atom) -> String) -> String {
        let mut terms = self.terms();
        terms.sort_by_key(|term| {
            (term.coefficient < 0, term.atoms.is_empty(), -term.coefficient.abs())
        });
        let mut text = String::new();
        for term in terms {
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
