//! The types of functions and methods, and of their calls.

use std::sync::Arc;

use super::Inference;
use super::declared::Scope;
use super::signatures;
use super::ty::{Literal, Ty};
use crate::ast::{Adt, Expr, ExprKind, Function, Item, Loc, Path, Trait, Type};
use crate::eval::library;
use crate::eval::resolve::{Definition, Owner, Via};
use crate::eval::value::Value;

impl Inference<'_> {
    pub(super) fn resolve(&self, path: &Path) -> Option<Definition> {
        let this = self.scope.get("Self").and_then(|this| self.owner(this));
        self.resolver.path(self.scope.module, this.as_ref(), &path.segments).ok()
    }

    /// The type of a path that is not a variable.
    pub(super) fn global(&mut self, path: &Path) -> Ty {
        let length = path.segments.len();
        let turbofish = path.arguments_of(length);
        if let [owner, name] = path.segments.as_slice()
            && let Some(this @ Ty::Abstract(_)) = self.scope.get(owner).cloned()
        {
            self.note_dispatch(path.loc, &this, name);
            return self.method(&this, name, turbofish);
        }
        match self.resolve(path) {
            Some(Definition::Item(Item::Adt(adt))) if adt.variants.len() == 1 => {
                let ty = self.named_by(path, length);
                self.constructor(ty, 0)
            }
            Some(Definition::Variant(adt, variant)) => {
                let ty = self.instance(&adt, path);
                self.constructor(ty, variant)
            }
            Some(Definition::Item(item)) => self.item(&item, None, turbofish),
            Some(Definition::Associated(item, _)) => {
                let this = self.named_by(path, length - 1);
                self.item(&item, Some(&this), turbofish)
            }
            Some(Definition::Derived(_, name)) if &*name == "default" => {
                Ty::named("Fn", [self.named_by(path, length - 1)])
            }
            Some(Definition::Conversion(_)) => {
                Ty::named("Fn", [Ty::Unknown, self.named_by(path, length - 1)])
            }
            Some(Definition::OfTrait(own, name)) => {
                own.item(&name).map_or(Ty::Unknown, |item| self.item(item, None, turbofish))
            }
            Some(Definition::BuiltIn(segments)) => self.built_in(&segments, path),
            _ => Ty::Unknown,
        }
    }

    /// The enum that a variant's path names.
    pub(super) fn instance(&mut self, adt: &Arc<Adt>, path: &Path) -> Ty {
        let ty = Ty::Adt(adt.clone(), adt.generics.iter().map(|_| self.table.fresh()).collect());
        self.heed_owner(&ty, path);
        ty
    }

    /// Takes from `Owner::<T>::name` what it says about `owner`.
    fn heed_owner(&mut self, owner: &Ty, path: &Path) {
        if let length @ 1.. = path.segments.len() - 1 {
            let written = self.named_by(path, length);
            self.table.unify(owner, &written);
        }
        if !path.arguments_of(path.segments.len()).is_empty() {
            self.table.lose(owner);
        }
    }

    fn constructor(&mut self, ty: Ty, variant: usize) -> Ty {
        let Ty::Adt(adt, arguments) = self.table.head(&ty) else { return Ty::Unknown };
        let fields = self.fields(&adt, variant, &arguments);
        if fields.is_empty() { ty } else { Ty::named("Fn", fields.into_iter().chain([ty])) }
    }

    fn item(&mut self, item: &Item, this: Option<&Ty>, turbofish: &[Type]) -> Ty {
        let (context, generics) = match item {
            Item::Function(function) => (&function.context, &function.generics[..]),
            Item::Const(constant) => (&constant.context, &[][..]),
            _ => return Ty::Unknown,
        };
        let mut scope = self.fresh_scope(context, generics);
        for (generic, written) in generics.iter().zip(turbofish) {
            let written = self.declared(written);
            self.table.unify(scope.get(&generic.name).unwrap_or(&Ty::Unknown), &written);
        }
        match (scope.get("Self").cloned(), this) {
            // A trait's item is used with some type that implements it.
            (Some(Ty::Abstract(_)), _) => {
                let this = this.cloned().unwrap_or_else(|| self.table.fresh());
                self.unknown(scope.parameters.iter().map(|(_, ty)| ty).chain([&this]));
                scope.parameters.push(("Self".into(), this));
            }
            (Some(own), Some(this)) => self.table.unify(&own, this),
            _ => {}
        }
        match item {
            Item::Function(function) => self.signature(function, &scope),
            Item::Const(constant) => self.declared_in(&constant.ty, &scope, false),
            _ => Ty::Unknown,
        }
    }

    fn signature(&mut self, function: &Function, scope: &Scope) -> Ty {
        let parameters = self.parameters(function, scope, true);
        let output = self.declared_in(&function.code.output, scope, false);
        Ty::named("Fn", parameters.into_iter().chain([output]))
    }

    fn built_in(&mut self, segments: &[crate::ast::Name], path: &Path) -> Ty {
        let (owner, name) = library::split(segments);
        let ty = match library::constant(segments) {
            Some(Value::Int(_, Some(ty))) => return Ty::Int(ty),
            Some(Value::Float(_)) if library::is_f32(segments) => return Ty::plain("f32"),
            Some(Value::Float(_)) => return Ty::plain("f64"),
            Some(Value::DType(_)) => return Ty::plain("DType"),
            Some(Value::Compound(..)) => Ty::named("Option", [self.table.fresh()]),
            Some(_) => return Ty::Unknown,
            None => self.parsed(signatures::function(owner, name)),
        };
        if !path.arguments.is_empty() || path.segments.len() > 1 {
            // A function makes its owner, and a method takes it.
            let parts = ty.arguments("Fn").unwrap_or(std::slice::from_ref(&ty));
            let is_method = library::methods(owner).any(|(known, _)| *known == name);
            let own = if is_method { parts.first() } else { parts.last() };
            if owner.starts_with(char::is_uppercase) && owner != "Default"
                || library::is_number(owner)
            {
                self.heed_owner(own.unwrap_or(&Ty::Unknown), path);
            } else if !path.arguments.is_empty() {
                self.table.lose(&ty);
            }
        }
        ty
    }

    fn owner(&self, ty: &Ty) -> Option<Owner> {
        match self.table.number(ty) {
            Literal::Integer => Some(Owner::BuiltIn("{integer}".into())),
            Literal::Float => Some(Owner::BuiltIn("f64".into())),
            Literal::None => self.table.head(ty).owner(),
        }
    }

    /// Notes that the method at `loc` is a trait's, if only the receiver's bounds are known.
    pub(super) fn note_dispatch(&mut self, loc: Loc, receiver: &Ty, name: &str) {
        if let Ty::Abstract(bounds) = self.known(receiver) {
            let declaring = bounds.traits.iter().find(|(own, _)| own.item(name).is_some());
            self.dispatch
                .push((loc, declaring.map_or(Via::Standard, |(own, _)| Via::Trait(own.clone()))));
        }
    }

    /// The type of a method, as a function whose first parameter is the receiver.
    pub(super) fn method(&mut self, receiver: &Ty, name: &str, turbofish: &[Type]) -> Ty {
        let head = self.known(receiver);
        if let Ty::Abstract(bounds) = &head {
            let declares = |(own, _): &(Arc<Trait>, _)| own.item(name).cloned();
            return match bounds.traits.iter().find_map(declares) {
                Some(item) => self.item(&item, Some(receiver), turbofish),
                None if name == "into" => Ty::named("Fn", [head.clone(), bounds.into.clone()]),
                None => self.parsed(signatures::method("", name)),
            };
        }
        let Some(owner) = self.owner(&head) else { return Ty::Unknown };
        match self.resolver.member(&owner, name, &Via::Type, &[]) {
            Ok(Some(item)) => {
                // An integer's type may follow from the one `impl` that there is.
                self.item(item, Some(receiver), turbofish)
            }
            Ok(None) => {
                let table = if let Owner::BuiltIn(name) = &owner { name } else { "" };
                let method = self.parsed(signatures::method(table, name));
                match (method.arguments("Fn").and_then(<[Ty]>::last), turbofish) {
                    (_, []) => {}
                    (Some(result), [written]) if matches!(name, "collect" | "sum" | "product") => {
                        let written = self.declared(written);
                        self.table.unify(result, &written);
                    }
                    _ => self.table.lose(&method),
                }
                method
            }
            Err(_) => Ty::Unknown,
        }
    }

    pub(super) fn call(
        &mut self,
        callee: &Ty,
        receiver: Option<&Ty>,
        arguments: &[Expr],
        expected: &Ty,
    ) -> Ty {
        let count = usize::from(receiver.is_some()) + arguments.len();
        let mut parts = match self.known(callee) {
            Ty::Named("Fn", parts) if parts.len() == count + 1 => parts.to_vec(),
            // The tensor API takes many types for most of its arguments.
            Ty::Named("Variadic", result) => [&vec![Ty::Unknown; count], &*result].concat(),
            _ => vec![self.unknown([callee]); count + 1],
        };
        let result = parts.remove(count);
        receiver.inspect(|receiver| self.table.unify(&parts.remove(0), receiver));
        // `Box::new(..)` and `Some(..)` pass on what is expected of them.
        self.table.unify(&result, expected);
        // Closures come last, when the other arguments have told their parameters' types.
        for is_late in [false, true] {
            for (argument, ty) in arguments.iter().zip(&parts) {
                if matches!(argument.kind, ExprKind::Closure { .. }) == is_late {
                    self.expect(argument, ty);
                }
            }
        }
        result
    }
}
