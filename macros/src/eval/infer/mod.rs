//! Type inference, for the places where a type decides what Rust does: the width of an integer, the
//! target of `into` or `collect`, and whether a method is a trait's or the type's own.
//!
//! rustc checks the module anyway, so this reports nothing. What it does not understand is
//! [`Ty::Unknown`], and there the evaluator goes by the values alone. A function is inferred when it
//! is first called.

mod calls;
mod declared;
mod expr;
mod pattern;
mod signatures;
mod ty;

use std::collections::HashMap;

use super::resolve::{Resolver, Via};
use crate::ast::{Code, Const, Function, Loc, Name, Operator};
use declared::Scope;
pub use ty::Ty;
use ty::{Literal, Table};

/// What has been inferred, by each expression's [`Loc`].
#[derive(Default)]
pub struct Types {
    types: Vec<Option<Ty>>,
    dispatch: HashMap<Loc, Via>,
}

impl Types {
    pub fn of(&self, loc: Loc) -> &Ty {
        self.types.get(loc.0 as usize).and_then(Option::as_ref).unwrap_or(&Ty::Unknown)
    }

    /// How the method or the `Type::name` at `loc` is found.
    pub fn via(&self, loc: Loc) -> Via {
        self.dispatch.get(&loc).cloned().unwrap_or(Via::Type)
    }

    pub fn infer_function(&mut self, resolver: &Resolver, function: &Function) {
        self.infer_once(resolver, function.code.body.loc, |inference| {
            inference.scope = inference.abstract_scope(&function.context, &function.generics);
            let parameters = inference.parameters(function, &inference.scope.clone(), false);
            let output = inference.declared(&function.code.output);
            inference.code(&function.code, &parameters, output);
        });
    }

    pub fn infer_constant(&mut self, resolver: &Resolver, constant: &Const) {
        self.infer_once(resolver, constant.value.loc, |inference| {
            inference.scope = inference.abstract_scope(&constant.context, &[]);
            let declared = inference.declared(&constant.ty);
            inference.expect(&constant.value, &declared);
        });
    }

    fn infer_once(&mut self, resolver: &Resolver, body: Loc, infer: impl FnOnce(&mut Inference)) {
        /// Enough for `Option<(Vec<f64>, String)>` as the target of a `collect`.
        const DEPTH: usize = 4;
        if self.types.get(body.0 as usize).is_some_and(Option::is_some) {
            return;
        }
        let mut inference = Inference::new(resolver);
        infer(&mut inference);
        inference.solve();
        for Relation { left, right, result, .. } in std::mem::take(&mut inference.pending) {
            [left, right, result].iter().for_each(|ty| inference.table.lose(ty));
        }
        for (Loc(loc), ty) in &inference.found {
            self.types.resize(self.types.len().max(*loc as usize + 1), None);
            self.types[*loc as usize] = Some(inference.table.settled(ty, DEPTH));
        }
        self.dispatch.extend(inference.dispatch);
    }
}

/// What holds among types that may not be known yet.
struct Relation {
    kind: RelationKind,
    left: Ty,
    right: Ty,
    result: Ty,
}

#[derive(Clone, Copy)]
enum RelationKind {
    Operator(Operator),
    /// Items of type `right` are collected into a `left`.
    Collect,
    /// Items of type `right` are added or multiplied into a `left`.
    Total,
}

struct Inference<'r> {
    resolver: &'r Resolver<'r>,
    table: Table,
    scope: Scope,
    /// Innermost last.
    locals: Vec<(Name, Ty)>,
    /// What `return` gives.
    output: Ty,
    /// What a `break` gives, for each loop or labelled block around here, and whether it is a loop.
    exits: Vec<(Option<Name>, Ty, bool)>,
    pending: Vec<Relation>,
    found: Vec<(Loc, Ty)>,
    dispatch: Vec<(Loc, Via)>,
}

impl<'r> Inference<'r> {
    fn new(resolver: &'r Resolver<'r>) -> Self {
        Self {
            resolver,
            table: Table::default(),
            scope: Scope::default(),
            locals: Vec::new(),
            output: Ty::Unknown,
            exits: Vec::new(),
            pending: Vec::new(),
            found: Vec::new(),
            dispatch: Vec::new(),
        }
    }

    /// The body of a function or a closure.
    fn code(&mut self, code: &Code, parameters: &[Ty], output: Ty) {
        let (outer, locals) = (std::mem::replace(&mut self.output, output), self.locals.len());
        for ((pattern, _), ty) in code.parameters.iter().zip(parameters) {
            self.pattern(pattern, ty);
        }
        self.expect(&code.body, &self.output.clone());
        self.locals.truncate(locals);
        self.output = outer;
    }

    /// The result of a relation, which is decided as soon as enough is known.
    fn relate(&mut self, kind: RelationKind, left: Ty, right: Ty) -> Ty {
        let result = self.table.fresh();
        let relation = Relation { kind, left, right, result: result.clone() };
        if !self.decide(&relation) {
            self.pending.push(relation);
        }
        result
    }

    /// The type's constructor, after deciding all that can be decided by now.
    fn known(&mut self, ty: &Ty) -> Ty {
        if self.table.is_open(ty) {
            self.solve();
        }
        self.table.head(ty)
    }

    fn solve(&mut self) {
        loop {
            let mut waiting = std::mem::take(&mut self.pending);
            let before = waiting.len();
            waiting.retain(|relation| !self.decide(relation));
            let is_stuck = waiting.len() == before;
            self.pending.append(&mut waiting);
            if is_stuck {
                return;
            }
        }
    }

    /// Whether enough was known.
    fn decide(&mut self, Relation { kind, left, right, result }: &Relation) -> bool {
        if self.table.is_open(left) {
            return false;
        }
        let is_number = self.table.number(left) != Literal::None;
        let decided = match (*kind, self.table.head(left)) {
            (RelationKind::Operator(operator), _) => match self.operator(operator, left, right) {
                Some(decided) => decided,
                None => return false,
            },
            (RelationKind::Total, _) if is_number => self.same(left, right),
            (RelationKind::Collect, Ty::Named("Vec", item)) => self.same(&item[0], right),
            (RelationKind::Collect, Ty::Named(name @ ("Option" | "Tuple"), targets)) => {
                let items = Vec::from_iter(targets.iter().map(|_| self.table.fresh()));
                self.table.unify(right, &Ty::named(name, items.clone()));
                for (target, item) in targets.iter().zip(items) {
                    self.relate(RelationKind::Collect, target.clone(), item);
                }
                Ty::Unknown
            }
            _ => self.unknown([left, right]),
        };
        self.table.unify(result, &decided);
        true
    }

    fn same(&mut self, a: &Ty, b: &Ty) -> Ty {
        self.table.unify(a, b);
        a.clone()
    }

    /// The result of something that is not understood, and may have constrained these.
    fn unknown<'t>(&mut self, involved: impl IntoIterator<Item = &'t Ty>) -> Ty {
        involved.into_iter().for_each(|ty| self.table.lose(ty));
        Ty::Unknown
    }
}
