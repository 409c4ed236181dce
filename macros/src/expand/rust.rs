//! The user's module as plain Rust, which rustc checks and editors understand.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::parse_quote;

use crate::syntax::{Role, is_named};

/// `module` without the macro's own attributes, with what it derives, and with `additions`.
pub fn rust(mut module: syn::ItemMod, krate: &TokenStream, additions: TokenStream) -> TokenStream {
    let mut derived = TokenStream::new();
    let (_, items) = module.content.get_or_insert_default();
    for item in items.iter_mut() {
        match item {
            syn::Item::Fn(function) if function.attrs.iter().any(|a| Role::of(a).is_some()) => {
                function.attrs.retain(|attribute| Role::of(attribute).is_none());
                // Its arguments are the model's inputs, and its state by the exact type.
                let lints =
                    quote!(clippy::too_many_arguments, clippy::ptr_arg, clippy::borrowed_box);
                function.attrs.push(parse_quote!(#[allow(#lints)]));
            }
            syn::Item::Const(constant) if is_named(&constant.ty, "Dim") => {
                let (value, name) = (&constant.expr, constant.ident.to_string());
                *constant.expr = parse_quote!(#krate::prelude::Dim::named(#value, #name));
            }
            syn::Item::Struct(item) => {
                let arm = visit_fields(quote!(Self), &item.fields, krate);
                derived.extend(derive_state(&item.ident, &item.generics, arm, krate));
            }
            syn::Item::Enum(item) => {
                let arms = item.variants.iter().map(|variant| {
                    let name = &variant.ident;
                    visit_fields(quote!(Self::#name), &variant.fields, krate)
                });
                derived.extend(derive_state(&item.ident, &item.generics, arms.collect(), krate));
            }
            // So that the state inside a `Box<dyn Trait>` can be found.
            syn::Item::Trait(item) => item.supertraits.push(parse_quote!(#krate::prelude::State)),
            _ => {}
        }
    }
    items.push(syn::Item::Verbatim(quote!(#derived #additions)));
    // `#[model] mod layers;` is not stable Rust, so `layers.rs` has to say `mod layers { .. }`.
    quote!(#[allow(clippy::module_inception)] #module)
}

fn derive_state(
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
fn visit_fields(path: TokenStream, fields: &syn::Fields, krate: &TokenStream) -> TokenStream {
    let (mut patterns, mut visits) = (Vec::new(), Vec::new());
    for (index, (member, field)) in fields.members().zip(fields).enumerate() {
        if is_function(field.ty.to_token_stream()) {
            continue;
        }
        let name = match &member {
            syn::Member::Named(name) => name.unraw().to_string(),
            syn::Member::Unnamed(_) => index.to_string(),
        };
        let binding = format_ident!("__field{index}");
        patterns.push(quote!(#member: ref #binding));
        visits.push(quote!(#krate::__private::Visitor::field(__visitor, #name, #binding);));
    }
    quote!(#path { #(#patterns,)* .. } => { #(#visits)* })
}

/// Whether a type is or holds a function, inside which no state can be found.
fn is_function(ty: TokenStream) -> bool {
    ty.into_iter().any(|token| match token {
        TokenTree::Ident(name) => ["fn", "Fn", "FnMut", "FnOnce"].iter().any(|f| name == f),
        TokenTree::Group(group) => is_function(group.stream()),
        _ => false,
    })
}
