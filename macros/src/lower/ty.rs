//! Types, and their parameters and bounds.

use proc_macro2::Span;

use super::{Lowering, name};
use crate::ast::{Bound, Generic, IntType, Path, TensorType, Type};
use crate::syntax;

impl Lowering<'_> {
    pub(super) fn ty(&mut self, ty: &syn::Type) -> Type {
        match syntax::ungroup(ty) {
            syn::Type::Reference(borrow) => Type::Reference {
                to: Box::new(self.ty(&borrow.elem)),
                mutable: borrow.mutability.is_some(),
            },
            syn::Type::ImplTrait(ty) => {
                Type::Bounded { bounds: self.bounds(&ty.bounds), is_dyn: false }
            }
            syn::Type::TraitObject(ty) => {
                Type::Bounded { bounds: self.bounds(&ty.bounds), is_dyn: true }
            }
            syn::Type::BareFn(pointer) => {
                let mut path = Path::of("Fn".into(), self.loc(pointer.fn_token.span));
                let inputs = pointer.inputs.iter().map(|input| &input.ty);
                path.arguments.push((1, self.signature(inputs, &pointer.output)));
                Type::Bounded { bounds: vec![Bound { path }], is_dyn: true }
            }
            syn::Type::Infer(_) => Type::Inferred,
            syn::Type::Array(array) => Type::Array(Box::new(self.ty(&array.elem))),
            syn::Type::Slice(slice) => Type::List(Box::new(self.ty(&slice.elem))),
            syn::Type::Tuple(tuple) => {
                Type::Tuple(tuple.elems.iter().map(|e| self.ty(e)).collect())
            }
            syn::Type::Path(ty) if ty.qself.is_none() => self.named_type(&ty.path),
            syn::Type::Macro(invocation) => match syntax::TensorType::of(ty) {
                Some(Ok(tensor)) => {
                    Type::Tensor(self.tensor_type(&tensor, invocation.mac.delimiter.span().join()))
                }
                Some(Err(error)) => {
                    self.errors.push(error);
                    Type::Unknown
                }
                None => Type::Unknown,
            },
            _ => Type::Unknown,
        }
    }

    fn named_type(&mut self, path: &syn::Path) -> Type {
        let mut argument = || match path.segments.last().map(|last| &last.arguments) {
            Some(syn::PathArguments::AngleBracketed(list))
                if let Some(syn::GenericArgument::Type(ty)) = list.args.first() =>
            {
                self.ty(ty)
            }
            _ => Type::Unknown,
        };
        match syntax::last_name(path).as_str() {
            "Box" | "Rc" | "Arc" => argument(),
            "Vec" => Type::List(Box::new(argument())),
            "Option" => Type::Option(Box::new(argument())),
            "f64" => Type::Float,
            "f32" | "i128" | "u128" => {
                self.refuse_number(path);
                Type::Unknown
            }
            name => IntType::named(name).map_or_else(|| Type::Named(self.path(path)), Type::Int),
        }
    }

    /// The evaluator computes in `f64`, and in integers that `i128` holds with room to spare.
    pub(super) fn refuse_number(&mut self, syntax: impl quote::ToTokens) {
        let help = "build-time numbers are `f64` or integers of up to 64 bits; \
                    a tensor operation converts them to its own element type";
        self.refuse(syntax, "a number of this type", help);
    }

    /// Lowers types that only guide inference, and so may be any that rustc accepts.
    pub(super) fn leniently<T>(&mut self, lower: impl FnOnce(&mut Self) -> T) -> T {
        let errors = std::mem::take(self.errors);
        let lowered = lower(self);
        *self.errors = errors;
        lowered
    }

    pub(super) fn arguments(&mut self, arguments: &syn::PathArguments) -> Vec<Type> {
        match arguments {
            syn::PathArguments::None => Vec::new(),
            syn::PathArguments::Parenthesized(list) => self.signature(&list.inputs, &list.output),
            syn::PathArguments::AngleBracketed(list) => self.leniently(|this| this.turbofish(list)),
        }
    }

    pub(super) fn turbofish(&mut self, list: &syn::AngleBracketedGenericArguments) -> Vec<Type> {
        let types = list.args.iter().filter_map(|argument| match argument {
            syn::GenericArgument::Type(ty) => Some(self.ty(ty)),
            syn::GenericArgument::AssocType(it) if it.ident == "Item" => Some(self.ty(&it.ty)),
            _ => None,
        });
        types.collect()
    }

    fn signature<'t>(
        &mut self,
        inputs: impl IntoIterator<Item = &'t syn::Type>,
        output: &syn::ReturnType,
    ) -> Vec<Type> {
        self.leniently(|this| {
            let mut types = Vec::from_iter(inputs.into_iter().map(|input| this.ty(input)));
            types.push(this.return_type(output).unwrap_or(Type::Unknown));
            types
        })
    }

    pub(super) fn bounds<'b>(
        &mut self,
        bounds: impl IntoIterator<Item = &'b syn::TypeParamBound>,
    ) -> Vec<Bound> {
        let traits = bounds.into_iter().filter_map(|bound| match bound {
            syn::TypeParamBound::Trait(bound) => Some(Bound { path: self.path(&bound.path) }),
            _ => None,
        });
        traits.collect()
    }

    pub(super) fn generics(&mut self, generics: &syn::Generics) -> Vec<Generic> {
        for parameter in generics.const_params() {
            let help = "pass the value as an argument, or keep it in a field";
            self.refuse(parameter, "a const parameter", help);
        }
        let lower = |parameter: &syn::TypeParam| {
            let name = name(&parameter.ident);
            let bounds = parameter.bounds.iter().chain(where_bounds(generics, &name));
            Generic { bounds: self.bounds(bounds), name }
        };
        generics.type_params().map(lower).collect()
    }

    pub(super) fn return_type(&mut self, output: &syn::ReturnType) -> Option<Type> {
        match output {
            syn::ReturnType::Default => None,
            syn::ReturnType::Type(_, ty) => Some(self.ty(ty)),
        }
    }

    pub(super) fn tensor_type(&mut self, ty: &syntax::TensorType, span: Span) -> TensorType {
        TensorType { dtype: ty.dtype, dims: self.exprs(&ty.dims), loc: self.loc(span) }
    }
}

/// The bounds that a `where` clause puts on the type called `name`.
pub(super) fn where_bounds<'g>(
    generics: &'g syn::Generics,
    name: &str,
) -> Vec<&'g syn::TypeParamBound> {
    let predicates = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
    let bounds = predicates.filter_map(|predicate| match predicate {
        syn::WherePredicate::Type(it) if syntax::is_named(&it.bounded_ty, name) => Some(&it.bounds),
        _ => None,
    });
    bounds.flatten().collect()
}
