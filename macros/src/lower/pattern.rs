//! Patterns.

use syn::Pat;

use super::{Lowering, member, name};
use crate::ast::{Pattern, Type};

impl Lowering<'_> {
    pub(super) fn pattern(&mut self, pattern: &Pat) -> Pattern {
        match pattern {
            Pat::Wild(_) => Pattern::Wild,
            Pat::Rest(_) => Pattern::Rest(None),
            Pat::Paren(inner) => self.pattern(&inner.pat),
            Pat::Ident(binding) => self.binding(binding),
            Pat::Lit(literal) => Pattern::Constant(self.expr(&literal.clone().into())),
            Pat::Path(path) => Pattern::Constant(self.expr(&path.clone().into())),
            Pat::Range(range) => Pattern::Range(self.expr(&range.clone().into())),
            Pat::Reference(inner) => Pattern::Deref(Box::new(self.pattern(&inner.pat))),
            Pat::Or(or) => Pattern::Or(self.patterns(&or.cases)),
            Pat::Tuple(tuple) => Pattern::Tuple(self.patterns(&tuple.elems)),
            Pat::Slice(slice) => Pattern::Slice(self.patterns(&slice.elems)),
            Pat::TupleStruct(tuple) => {
                Pattern::TupleStruct(self.path(&tuple.path), self.patterns(&tuple.elems))
            }
            Pat::Struct(record) => {
                let path = self.path(&record.path);
                let fields =
                    record.fields.iter().map(|f| (member(&f.member), self.pattern(&f.pat)));
                Pattern::Struct(path, fields.collect())
            }
            _ => {
                self.refuse(pattern, "this kind of pattern", "bind a name and test it with `if`");
                Pattern::Invalid
            }
        }
    }

    /// A pattern that may be followed by its type, as in a `let` or a closure.
    pub(super) fn typed_pattern(&mut self, pattern: &Pat) -> (Pattern, Type) {
        match pattern {
            Pat::Type(typed) => (self.pattern(&typed.pat), self.ty(&typed.ty)),
            _ => (self.pattern(pattern), Type::Inferred),
        }
    }

    fn patterns<'p>(&mut self, patterns: impl IntoIterator<Item = &'p Pat>) -> Vec<Pattern> {
        patterns.into_iter().map(|pattern| self.pattern(pattern)).collect()
    }

    fn binding(&mut self, binding: &syn::PatIdent) -> Pattern {
        if binding.by_ref.is_some() && binding.mutability.is_some() {
            self.refuse(binding, "`ref mut`", "match on `&mut value` instead");
        }
        let name = name(&binding.ident);
        match binding.subpat.as_ref().map(|(_, pattern)| self.pattern(pattern)) {
            None => Pattern::Name(self.value_name(name), self.loc(binding.ident.span())),
            Some(Pattern::Rest(_)) => Pattern::Rest(Some(name)),
            Some(pattern) => Pattern::Both(name, Box::new(pattern)),
        }
    }
}
