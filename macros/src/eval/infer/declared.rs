//! Types as they are written, and the type parameters in scope.

use std::rc::Rc;
use std::sync::Arc;

use super::Inference;
use super::ty::{Bounds, Ty};
use crate::ast::{
    Adt, Bound, Context, Function, Generic, IntType, Item, ModuleId, Name, Path, Type,
};
use crate::eval::resolve::Definition;

/// The built-in types whose arguments do not matter. The collections are here to be refused.
const PLAIN: [&str; 18] = [
    "bool",
    "str",
    "f32",
    "Tensor",
    "Param",
    "Buffer",
    "Grads",
    "Dim",
    "DType",
    "Json",
    "Onnx",
    "Quantization",
    "HashSet",
    "BTreeSet",
    "HashMap",
    "BTreeMap",
    "BinaryHeap",
    "Result",
];

/// Bounds that every number meets, and so leave a literal its default type.
const NEUTRAL: [&str; 7] =
    ["Clone", "Copy", "Debug", "Default", "PartialEq", "PartialOrd", "Sized"];

/// How deep aliases and supertraits may nest, which only a cycle exceeds.
const MAX_DEPTH: usize = 16;

/// What names mean in a type.
#[derive(Clone)]
pub(super) struct Scope {
    pub module: ModuleId,
    /// The type parameters, and `Self`.
    pub parameters: Vec<(Name, Ty)>,
    depth: usize,
}

impl Default for Scope {
    fn default() -> Self {
        Self::of(ModuleId::ROOT, &[], &[])
    }
}

impl Scope {
    pub fn of(module: ModuleId, generics: &[Generic], arguments: &[Ty]) -> Self {
        let arguments = arguments.iter().cloned().chain(std::iter::repeat(Ty::Unknown));
        let parameters = generics.iter().map(|it| it.name.clone()).zip(arguments).collect();
        Self { module, parameters, depth: 0 }
    }

    pub fn get(&self, name: &str) -> Option<&Ty> {
        self.parameters.iter().rfind(|(own, _)| **own == *name).map(|(_, ty)| ty)
    }

    fn within(&self, inner: Scope) -> Scope {
        Scope { depth: self.depth + 1, ..inner }
    }
}

impl Inference<'_> {
    /// The scope inside an item, where a type parameter is known only by its bounds.
    pub(super) fn abstract_scope(&mut self, context: &Context, own: &[Generic]) -> Scope {
        let mut scope = Scope::of(context.module, &[], &[]);
        let generics = || context.generics.iter().chain(own);
        // A bound may name a later parameter, as in `<F: Fn(T), T>`, so go round twice.
        scope.parameters.extend(generics().map(|it| (it.name.clone(), Ty::Unknown)));
        for _ in 0..2 {
            for (at, generic) in generics().enumerate() {
                scope.parameters[at].1 = self.bounded(&generic.bounds, &scope);
            }
            self.bind_self(context, &mut scope);
        }
        scope
    }

    /// The scope of one use of an item, with a new variable for each type parameter.
    pub(super) fn fresh_scope(&mut self, context: &Context, own: &[Generic]) -> Scope {
        let mut scope = Scope::of(context.module, &[], &[]);
        let generics = || context.generics.iter().chain(own);
        scope.parameters.extend(generics().map(|it| (it.name.clone(), self.table.fresh())));
        self.bind_self(context, &mut scope);
        for (generic, (_, var)) in generics().zip(&scope.parameters) {
            let is_neutral = |bound: &Bound| NEUTRAL.contains(&bound.name());
            match self.bounded(&generic.bounds, &scope) {
                shaped @ Ty::Named(..) => self.table.unify(var, &shaped),
                Ty::Abstract(bounds) if !generic.bounds.iter().all(is_neutral) => {
                    let arguments = bounds.traits.iter().flat_map(|(_, arguments)| &**arguments);
                    self.unknown(arguments.chain([var, &bounds.into]));
                }
                _ => {}
            }
        }
        scope
    }

    fn bind_self(&mut self, context: &Context, scope: &mut Scope) {
        let this = self.declared_in(&context.this, scope, false);
        scope.parameters.push(("Self".into(), this));
    }

    /// The types of a function's parameters, as its body or as a caller sees them.
    pub(super) fn parameters(
        &mut self,
        function: &Function,
        scope: &Scope,
        is_call: bool,
    ) -> Vec<Ty> {
        let declared =
            function.code.parameters.iter().map(|(_, ty)| self.declared_in(ty, scope, is_call));
        let mut types = Vec::from_iter(declared);
        if function.takes_self {
            types[0] = scope.get("Self").cloned().unwrap_or(Ty::Unknown);
        }
        types
    }

    /// The types of a variant's fields.
    pub(super) fn fields(
        &mut self,
        adt: &Arc<Adt>,
        variant: usize,
        arguments: &Rc<[Ty]>,
    ) -> Vec<Ty> {
        let mut scope = Scope::of(adt.module, &adt.generics, arguments);
        scope.parameters.push(("Self".into(), Ty::Adt(adt.clone(), arguments.clone())));
        adt.variants[variant]
            .fields
            .iter()
            .map(|(_, ty)| self.declared_in(ty, &scope, false))
            .collect()
    }

    /// A type that is written in the function being inferred.
    pub(super) fn declared(&mut self, ty: &Type) -> Ty {
        let scope = std::mem::take(&mut self.scope);
        let declared = self.declared_in(ty, &scope, false);
        self.scope = scope;
        declared
    }

    /// To a caller, the `impl Trait` of a parameter is whatever it passes.
    pub(super) fn declared_in(&mut self, ty: &Type, scope: &Scope, is_call: bool) -> Ty {
        let mut around = |name, parts: &[Type]| {
            Ty::named(name, parts.iter().map(|part| self.declared_in(part, scope, is_call)))
        };
        match ty {
            Type::Int(ty) => Ty::Int(*ty),
            Type::Float => Ty::plain("f64"),
            Type::List(item) | Type::Array(item) => around("Vec", std::slice::from_ref(item)),
            Type::Option(item) => around("Option", std::slice::from_ref(item)),
            Type::Tuple(parts) => around("Tuple", parts),
            Type::Tensor(_) => Ty::plain("Tensor"),
            Type::Reference { to, .. } => self.declared_in(to, scope, is_call),
            Type::Named(path) => {
                self.named(&path.segments, path.arguments_of(path.segments.len()), scope)
            }
            Type::Bounded { bounds, is_dyn } => match self.bounded(bounds, scope) {
                Ty::Abstract(bounds) if is_call && !is_dyn => self.unknown([&bounds.into]),
                ty => ty,
            },
            Type::Inferred => self.table.fresh(),
            Type::Unknown => Ty::Unknown,
        }
    }

    /// The type that the first `length` segments of a path in the function's body name.
    pub(super) fn named_by(&mut self, path: &Path, length: usize) -> Ty {
        self.named(&path.segments[..length], path.arguments_of(length), &self.scope.clone())
    }

    fn named(&mut self, path: &[Name], written: &[Type], scope: &Scope) -> Ty {
        if let Some(parameter) = path.first().and_then(|first| scope.get(first)) {
            return if path.len() == 1 { parameter.clone() } else { Ty::Unknown };
        }
        let definition = self.resolver.path_or_alias(scope.module, path);
        let mut arguments = |count: usize| -> Rc<[Ty]> {
            let argument =
                |at| self.declared_in(written.get(at).unwrap_or(&Type::Inferred), scope, false);
            (0..count).map(argument).collect()
        };
        match definition {
            Ok(Definition::Item(Item::Adt(adt))) => {
                Ty::Adt(adt.clone(), arguments(adt.generics.len()))
            }
            Ok(Definition::Item(Item::Alias(alias))) if scope.depth < MAX_DEPTH => {
                let inner =
                    Scope::of(alias.module, &alias.generics, &arguments(alias.generics.len()));
                self.declared_in(&alias.ty, &scope.within(inner), false)
            }
            Ok(Definition::BuiltIn(path)) => match path.last().map_or("", |name| &**name) {
                "Vec" | "VecDeque" | "LinkedList" => Ty::Named("Vec", arguments(1)),
                "Option" => Ty::Named("Option", arguments(1)),
                "Range" | "RangeInclusive" | "RangeFrom" => Ty::Named("Range", arguments(1)),
                "Box" | "Rc" | "Arc" => arguments(1)[0].clone(),
                "String" => Ty::plain("str"),
                "f64" => Ty::plain("f64"),
                name if let Some(ty) = IntType::named(name) => Ty::Int(ty),
                name => {
                    PLAIN.into_iter().find(|plain| *plain == name).map_or(Ty::Unknown, Ty::plain)
                }
            },
            _ => Ty::Unknown,
        }
    }

    /// A function or an iterator if the bounds say so, and otherwise an abstract type.
    fn bounded(&mut self, bounds: &[Bound], scope: &Scope) -> Ty {
        let (mut traits, mut targets) = (Vec::new(), Vec::new());
        for bound in bounds {
            let written = bound.path.arguments_of(bound.path.segments.len()).iter();
            let arguments: Rc<[Ty]> =
                written.map(|ty| self.declared_in(ty, scope, false)).collect();
            match (self.resolver.path_or_alias(scope.module, &bound.path.segments), bound.name()) {
                (Ok(Definition::Item(Item::Trait(own))), _) => {
                    let inner = scope.within(Scope::of(own.module, &own.generics, &arguments));
                    if scope.depth < MAX_DEPTH
                        && let Ty::Abstract(inherited) = self.bounded(&own.supertraits, &inner)
                    {
                        traits.extend_from_slice(&inherited.traits);
                    }
                    traits.push((own, arguments));
                }
                (_, "Fn" | "FnMut" | "FnOnce") if !arguments.is_empty() => {
                    return Ty::Named("Fn", arguments);
                }
                (_, "Iterator" | "IntoIterator" | "ExactSizeIterator" | "DoubleEndedIterator") => {
                    return Ty::named("Iter", [arguments.first().cloned().unwrap_or(Ty::Unknown)]);
                }
                (_, "Into") => targets.extend(arguments.first().cloned()),
                _ => _ = self.unknown(&*arguments),
            }
        }
        let into = targets.pop().filter(|_| targets.is_empty()).unwrap_or(Ty::Unknown);
        Ty::Abstract(Rc::new(Bounds { traits, into }))
    }
}
