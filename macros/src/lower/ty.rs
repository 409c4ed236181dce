//! Types.

use proc_macro2::Span;

use super::Lowering;
use crate::ast::{IntType, TensorType, Type};
use crate::syntax;

impl Lowering<'_> {
    pub(super) fn ty(&mut self, ty: &syn::Type) -> Type {
        match syntax::ungroup(ty) {
            syn::Type::Reference(borrow) => self.ty(&borrow.elem),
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
            Some(syn::PathArguments::AngleBracketed(arguments)) => self.type_argument(arguments),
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

    /// Without inference, nothing says which operations on a literal are to round to `f32`.
    pub(super) fn refuse_number(&mut self, syntax: impl quote::ToTokens) {
        let help = "build-time numbers are `f64` or integers of up to 64 bits; \
                    a tensor operation converts them to its own element type";
        self.refuse(syntax, "a number of this type", help);
    }

    pub(super) fn type_argument(&mut self, list: &syn::AngleBracketedGenericArguments) -> Type {
        match list.args.first() {
            Some(syn::GenericArgument::Type(ty)) => self.ty(ty),
            _ => Type::Unknown,
        }
    }

    pub(super) fn return_type(&mut self, output: &syn::ReturnType) -> Type {
        match output {
            syn::ReturnType::Default => Type::Unknown,
            syn::ReturnType::Type(_, ty) => self.ty(ty),
        }
    }

    pub(super) fn tensor_type(&mut self, ty: &syntax::TensorType, span: Span) -> TensorType {
        TensorType { dtype: ty.dtype, dims: self.exprs(&ty.dims), loc: self.loc(span) }
    }
}
