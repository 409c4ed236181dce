//! `impl State` for the module's own types, which finds in them what the evaluator does.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::parse_quote;

use super::mentions;
use crate::syntax::container;

pub fn derive_state(
    name: &syn::Ident,
    generics: &syn::Generics,
    arms: TokenStream,
    krate: &TokenStream,
) -> TokenStream {
    let mut generics = generics.clone();
    for parameter in generics.type_params_mut() {
        parameter.bounds.push(parse_quote!(#krate::prelude::State));
    }
    let (parameters, arguments, bounds) = generics.split_for_impl();
    quote! {
        #[automatically_derived]
        impl #parameters #krate::prelude::State for #name #arguments #bounds {
            fn visit(&self, __visitor: &mut #krate::__private::Visitor) {
                match *self { #arms }
            }
        }
    }
}

/// A match arm that visits each field of a struct or a variant.
pub fn visit_fields(path: TokenStream, fields: &syn::Fields, krate: &TokenStream) -> TokenStream {
    let (mut patterns, mut visits) = (Vec::new(), Vec::new());
    for (index, (member, field)) in fields.members().zip(fields).enumerate() {
        let name = match &member {
            syn::Member::Named(name) => name.unraw().to_string(),
            syn::Member::Unnamed(_) => index.to_string(),
        };
        let binding = format_ident!("__field{index}");
        patterns.push(quote!(#member: ref #binding));
        visits.push(visit_field(&quote!(#name), &field.ty, &quote!(#binding), krate));
    }
    quote!(#path { #(#patterns,)* .. } => { #(#visits)* })
}

/// Visits `value`, a reference to a `ty`, under `name`.
fn visit_field(
    name: &TokenStream,
    ty: &syn::Type,
    value: &TokenStream,
    krate: &TokenStream,
) -> TokenStream {
    if !has_function(ty) {
        return quote!(#krate::__private::Visitor::field(__visitor, #name, #value););
    }
    let inside = visit_around_functions(ty, value, krate);
    quote!(#krate::__private::Visitor::within(__visitor, #name, |__visitor| { #inside });)
}

fn has_function(ty: &syn::Type) -> bool {
    mentions(ty.to_token_stream(), &["fn", "Fn", "FnMut", "FnOnce"])
}

/// No `impl` covers every type of function, so what holds one is taken apart by its spelling.
fn visit_around_functions(ty: &syn::Type, value: &TokenStream, krate: &TokenStream) -> TokenStream {
    let each = |element| {
        let visit = visit_field(&quote!(__index), element, &quote!(__element), krate);
        quote!(for (__index, __element) in #value.iter().enumerate() { #visit })
    };
    match (ty, container(ty)) {
        (syn::Type::Paren(inner), _) => visit_around_functions(&inner.elem, value, krate),
        (syn::Type::Tuple(tuple), _) => (tuple.elems.iter().enumerate())
            .map(|(index, element)| {
                let member = syn::Index::from(index);
                visit_field(&quote!(#index), element, &quote!((&#value.#member)), krate)
            })
            .collect(),
        (syn::Type::Array(array), _) => each(&array.elem),
        (syn::Type::Slice(slice), _) => each(&slice.elem),
        (_, Some((name, element))) if name == "Vec" => each(element),
        (_, Some((name, inner))) if name == "Option" => {
            let visit = visit_around_functions(inner, &quote!(__element), krate);
            quote!(if let ::core::option::Option::Some(__element) = #value { #visit })
        }
        (syn::Type::Reference(pointer), _) => {
            visit_around_functions(&pointer.elem, &quote!((&**#value)), krate)
        }
        (_, Some((name, inner))) if ["Box", "Rc", "Arc"].iter().any(|it| name == it) => {
            visit_around_functions(inner, &quote!((&**#value)), krate)
        }
        _ => quote!({
            #[allow(unused_imports)]
            use #krate::__private::Opaque as _;
            #krate::__private::Perhaps(#value).visit(__visitor);
        }),
    }
}
