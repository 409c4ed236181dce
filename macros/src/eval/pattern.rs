//! Pattern matching.

use super::expr::field_index;
use super::place::Place;
use super::resolve::Definition;
use super::value::{Kind, Value};
use super::{Evaluator, Exit, Flow, fail};
use crate::ast::{Item, Name, Path, Pattern};

impl Evaluator<'_> {
    /// Binds a pattern that must match.
    pub(super) fn destructure(&mut self, pattern: &Pattern, value: Value) -> Flow<()> {
        if !self.bind(pattern, value.clone())? {
            fail!("the pattern does not match {}", value.show(true));
        }
        Ok(())
    }

    /// Whether `value` matches. The variables bound stay in the frame even if it does not.
    pub(super) fn bind(&mut self, pattern: &Pattern, value: Value) -> Flow<bool> {
        match pattern {
            Pattern::Wild | Pattern::Rest(_) => Ok(true),
            Pattern::Name(name, loc) => {
                if self.resolver.is_constant(self.frame.module, name) {
                    return self.global(&Path::of(name.clone(), *loc))?.equals(&value);
                }
                self.define(name, value);
                Ok(true)
            }
            Pattern::Both(name, pattern) => {
                self.define(name, value.clone());
                self.bind(pattern, value)
            }
            Pattern::Constant(constant) => self.eval(constant)?.equals(&value),
            Pattern::Range(range) => match self.eval(range)? {
                Value::Range(range) => Ok(range.contains(value.get()?)),
                other => other.mismatch("a range"),
            },
            Pattern::Deref(pattern) => self.bind(pattern, value.load()),
            Pattern::Or(cases) => {
                let outer = self.frame.locals.len();
                for case in cases {
                    if self.bind(case, value.clone())? {
                        return Ok(true);
                    }
                    self.frame.locals.truncate(outer);
                }
                Ok(false)
            }
            Pattern::Tuple(patterns) | Pattern::Slice(patterns) => {
                self.bind_sequence(None, patterns, value)
            }
            Pattern::TupleStruct(path, patterns) => self.bind_sequence(Some(path), patterns, value),
            Pattern::Struct(path, fields) => {
                let Some((kind, elements)) = self.open(Some(path), value)? else {
                    return Ok(false);
                };
                for (name, pattern) in fields {
                    let element = &elements[field_index(&kind, elements.len(), name)?];
                    if !self.bind(pattern, element.clone())? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Pattern::Invalid => Err(Exit::Reported),
        }
    }

    /// Gives every variable of a pattern the same value.
    pub(super) fn bind_all(&mut self, pattern: &Pattern, value: &Value) {
        match pattern {
            Pattern::Name(name, _) | Pattern::Rest(Some(name)) => self.define(name, value.clone()),
            Pattern::Both(name, pattern) => {
                self.define(name, value.clone());
                self.bind_all(pattern, value);
            }
            Pattern::Deref(pattern) => self.bind_all(pattern, value),
            Pattern::Or(patterns)
            | Pattern::Tuple(patterns)
            | Pattern::Slice(patterns)
            | Pattern::TupleStruct(_, patterns) => {
                patterns.iter().for_each(|pattern| self.bind_all(pattern, value));
            }
            Pattern::Struct(_, fields) => fields.iter().for_each(|(_, p)| self.bind_all(p, value)),
            _ => {}
        }
    }

    fn define(&mut self, name: &Name, value: Value) {
        self.frame.locals.push((name.clone(), Place::new(value)));
    }

    /// The elements of `value`, if it is the struct or variant that `path` names.
    fn open(&mut self, path: Option<&Path>, value: Value) -> Flow<Option<(Kind, Vec<Value>)>> {
        let Some((kind, elements)) = value.clone().elements() else {
            return value.mismatch("a struct, an enum, a tuple or a list");
        };
        let Some(path) = path else { return Ok(Some((kind, elements))) };
        let matches = match self.resolve(path)? {
            Definition::Item(Item::Adt(adt)) => kind == Kind::Adt(adt, 0),
            Definition::Variant(adt, index) => kind == Kind::Adt(adt, index),
            Definition::BuiltIn(path) if path.ends_with(&["Some".into()]) => {
                kind == Kind::Option && !elements.is_empty()
            }
            _ => fail!("cannot find the pattern `{path}` in this model or its libraries"),
        };
        Ok(matches.then_some((kind, elements)))
    }

    fn bind_sequence(
        &mut self,
        path: Option<&Path>,
        patterns: &[Pattern],
        value: Value,
    ) -> Flow<bool> {
        let Some((_, mut elements)) = self.open(path, value.clone())? else { return Ok(false) };
        if let Some(at) = patterns.iter().position(|pattern| matches!(pattern, Pattern::Rest(_))) {
            let Some(extra) = (elements.len() + 1).checked_sub(patterns.len()) else {
                return Ok(false);
            };
            let rest = Value::list(elements.splice(at..at + extra, [Value::unit()]).collect());
            let rest = match value {
                Value::Ref(list) => Value::Ref(list.follow().slice(at..at + extra)),
                _ => rest,
            };
            self.bind_all(&patterns[at], &rest);
        }
        if patterns.len() != elements.len() {
            return Ok(false);
        }
        for (pattern, element) in patterns.iter().zip(elements) {
            if !self.bind(pattern, element)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
