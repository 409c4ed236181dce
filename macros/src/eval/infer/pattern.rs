//! The types of the variables that a pattern binds.

use super::{Inference, Ty};
use crate::ast::{Item, Name, Path, Pattern};
use crate::eval::resolve::Definition;

impl Inference<'_> {
    pub(super) fn pattern(&mut self, pattern: &Pattern, ty: &Ty) {
        match pattern {
            Pattern::Wild | Pattern::Rest(None) | Pattern::Invalid => {}
            Pattern::Name(name, _) if self.resolver.is_constant(self.scope.module, name) => {
                let constant = self.global(&Path::of(name.clone(), crate::ast::Loc(0)));
                self.table.unify(&constant, ty);
            }
            Pattern::Name(name, _) | Pattern::Rest(Some(name)) => self.define(name, ty),
            Pattern::Both(name, inner) => {
                self.define(name, ty);
                self.pattern(inner, ty);
            }
            Pattern::Constant(constant) => self.expect(constant, ty),
            Pattern::Range(range) => self.expect(range, &Ty::named("Range", [ty.clone()])),
            Pattern::Deref(inner) => self.pattern(inner, ty),
            Pattern::Or(cases) => self.alternatives(cases, ty),
            Pattern::Tuple(patterns) => {
                let has_rest = patterns.iter().any(|it| matches!(it, Pattern::Rest(_)));
                if !has_rest {
                    let tuple = Ty::named("Tuple", patterns.iter().map(|_| self.table.fresh()));
                    self.table.unify(&tuple, ty);
                }
                match self.known(ty) {
                    Ty::Named("Tuple", elements) => self.sequence(patterns, &elements),
                    _ => {
                        self.table.lose(ty);
                        self.sequence(patterns, &[]);
                    }
                }
            }
            Pattern::Slice(patterns) => {
                let item = self.table.fresh();
                self.table.unify(&Ty::named("Vec", [item.clone()]), ty);
                for pattern in patterns {
                    self.pattern(
                        pattern,
                        if matches!(pattern, Pattern::Rest(_)) { ty } else { &item },
                    );
                }
            }
            Pattern::TupleStruct(path, patterns) => {
                let (_, fields) = self.variant(path, ty);
                self.sequence(patterns, &Vec::from_iter(fields.into_iter().map(|(_, ty)| ty)));
            }
            Pattern::Struct(path, patterns) => {
                let (_, fields) = self.variant(path, ty);
                for (name, pattern) in patterns {
                    let field = fields.iter().find(|(own, _)| own == name);
                    self.pattern(pattern, field.map_or(&Ty::Unknown, |(_, ty)| ty));
                }
            }
        }
    }

    fn define(&mut self, name: &Name, ty: &Ty) {
        self.locals.push((name.clone(), ty.clone()));
    }

    /// Every case binds the same variables.
    fn alternatives(&mut self, cases: &[Pattern], ty: &Ty) {
        let outer = self.locals.len();
        cases.iter().for_each(|case| self.pattern(case, ty));
        for (name, ty) in &self.locals[outer..] {
            let first = self.locals[outer..].iter().find(|(own, _)| own == name);
            first.inspect(|(_, first)| self.table.unify(first, ty));
        }
    }

    /// The patterns after a `..` count from the end.
    fn sequence(&mut self, patterns: &[Pattern], types: &[Ty]) {
        let rest = patterns.iter().position(|pattern| matches!(pattern, Pattern::Rest(_)));
        for (at, pattern) in patterns.iter().enumerate() {
            let is_after = rest.is_some_and(|rest| at > rest);
            let at = if is_after { (types.len() + at).wrapping_sub(patterns.len()) } else { at };
            self.pattern(pattern, types.get(at).unwrap_or(&Ty::Unknown));
        }
    }

    /// The type of the struct or variant that `path` names, which is `expected`, and its fields.
    pub(super) fn variant(&mut self, path: &Path, expected: &Ty) -> (Ty, Vec<(Name, Ty)>) {
        let length = path.segments.len();
        let (ty, variant) = match self.resolve(path) {
            Some(Definition::Item(Item::Adt(_))) => (self.named_by(path, length), 0),
            Some(Definition::Variant(adt, variant)) => (self.instance(&adt, path), variant),
            Some(Definition::BuiltIn(path)) if path.ends_with(&["Some".into()]) => {
                (Ty::named("Option", [self.table.fresh()]), 0)
            }
            _ => (Ty::Unknown, 0),
        };
        self.table.unify(&ty, expected);
        let fields = match self.table.head(&ty) {
            Ty::Adt(adt, arguments) if variant < adt.variants.len() => {
                let names = adt.variants[variant].fields.iter().map(|(name, _)| name.clone());
                names.zip(self.fields(&adt, variant, &arguments)).collect()
            }
            Ty::Named("Option", item) => vec![("0".into(), item[0].clone())],
            _ => Vec::new(),
        };
        (ty, fields)
    }
}
