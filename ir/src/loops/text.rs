//! What the printers share: indented lines, and expressions with the brackets that they need.

use std::fmt::{Display, Write};

use crate::BinaryOp;

pub struct Text {
    source: String,
    /// The spaces that each level adds.
    step: usize,
    depth: usize,
}

impl Text {
    pub fn new(step: usize, depth: usize) -> Text {
        Text { source: String::new(), step, depth }
    }

    /// Adds one line, or several.
    pub fn line(&mut self, text: impl Display) {
        for line in text.to_string().split('\n') {
            let indent = if line.is_empty() { 0 } else { self.step * self.depth };
            let _ = writeln!(self.source, "{:indent$}{line}", "");
        }
    }

    /// Adds a heading, and braces around the lines that `fill` adds.
    pub fn braces(&mut self, heading: impl Display, fill: impl FnOnce(&mut Text)) {
        self.braces_then(heading, "", fill);
    }

    /// The same with `ending` after the closing brace.
    pub fn braces_then(
        &mut self,
        heading: impl Display,
        ending: &str,
        fill: impl FnOnce(&mut Text),
    ) {
        self.line(format!("{heading} {{").trim_start_matches(' '));
        self.depth += 1;
        fill(self);
        self.depth -= 1;
        self.line(format_args!("}}{ending}"));
    }

    pub fn finish(self) -> String {
        self.source
    }
}

/// How tightly an expression holds together, in both C and Rust. The first is tightest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binds {
    Atom,
    Prefix,
    Product,
    Sum,
    /// A comparison, or an operation on bits. The languages rank these differently.
    Relation,
    Loosely,
}

/// An expression's text, which gets brackets only where it needs them.
pub struct Phrase {
    text: String,
    binds: Binds,
}

impl Phrase {
    pub fn new(binds: Binds, text: impl Into<String>) -> Phrase {
        Phrase { text: text.into(), binds }
    }

    pub fn atom(text: impl Into<String>) -> Phrase {
        Phrase::new(Binds::Atom, text)
    }

    pub fn number(text: String) -> Phrase {
        Phrase::new(if text.starts_with('-') { Binds::Sum } else { Binds::Atom }, text)
    }

    pub fn call(function: impl Display, arguments: impl IntoIterator<Item = Phrase>) -> Phrase {
        Phrase::atom(format!("{function}({})", Phrase::list(arguments)))
    }

    pub fn list(items: impl IntoIterator<Item = Phrase>) -> String {
        Vec::from_iter(items.into_iter().map(|item| item.text)).join(", ")
    }

    /// Its text where an expression must bind at least so tightly.
    pub fn within(self, binds: Binds) -> String {
        if self.binds <= binds { self.text } else { format!("({})", self.text) }
    }

    pub fn prefixed(self, operator: impl Display) -> Phrase {
        Phrase::new(Binds::Prefix, format!("{operator}{}", self.within(Binds::Atom)))
    }

    pub fn infix(self, operator: &str, right: Phrase) -> Phrase {
        let (binds, left_binds, right_binds) = match operator {
            "*" | "/" | "%" => (Binds::Product, Binds::Product, Binds::Prefix),
            "+" | "-" => (Binds::Sum, Binds::Sum, Binds::Product),
            _ => (Binds::Relation, Binds::Sum, Binds::Sum),
        };
        Phrase::new(
            binds,
            format!("{} {operator} {}", self.within(left_binds), right.within(right_binds)),
        )
    }
}

impl Display for Phrase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl BinaryOp {
    /// The operator that C and Rust both have for it, if they have one.
    pub fn symbol(self) -> Option<&'static str> {
        Some(match self {
            BinaryOp::Add => "+",
            BinaryOp::Sub => "-",
            BinaryOp::Mul => "*",
            BinaryOp::Div => "/",
            BinaryOp::Rem => "%",
            BinaryOp::Eq => "==",
            BinaryOp::Ne => "!=",
            BinaryOp::Lt => "<",
            BinaryOp::Le => "<=",
            BinaryOp::And => "&",
            BinaryOp::Or => "|",
            BinaryOp::Xor => "^",
            BinaryOp::Pow | BinaryOp::Max | BinaryOp::Min => return None,
        })
    }
}
