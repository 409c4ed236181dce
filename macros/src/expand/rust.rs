//! The user's module as plain Rust, which rustc checks and editors understand.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse_quote;

use super::mentions;
use super::state::{derive_state, visit_fields};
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
    for item in items.iter_mut().filter(|item| mentions(item.to_token_stream(), &PRINTS)) {
        *item = syn::Item::Verbatim(hush(item.to_token_stream(), krate));
    }
    items.push(syn::Item::Verbatim(quote!(#derived #additions)));
    // `#[model] mod layers;` is not stable Rust, so `layers.rs` has to say `mod layers { .. }`.
    quote!(#[allow(clippy::module_inception)] #module)
}

/// Keeps `println!` and its like silent while the runtime checks the model. They print in the build.
fn hush(tokens: TokenStream, krate: &TokenStream) -> TokenStream {
    let is_punct = |token: &TokenTree, c| matches!(token, TokenTree::Punct(p) if p.as_char() == c);
    let mut done: Vec<TokenTree> = Vec::new();
    for token in tokens {
        let TokenTree::Group(group) = token else {
            done.push(token);
            continue;
        };
        let inner = hush(group.stream(), krate);
        match done.as_slice() {
            [.., TokenTree::Ident(name), bang]
                if is_punct(bang, '!') && PRINTS.iter().any(|print| name == print) =>
            {
                let name = name.clone();
                done.truncate(done.len() - 2);
                // The `std::` or `::std::` before it.
                while let [.., first, second] = done.as_slice()
                    && is_punct(first, ':')
                    && is_punct(second, ':')
                {
                    done.truncate(done.len() - 2);
                    done.pop_if(|last| matches!(last, TokenTree::Ident(it) if it == "std"));
                }
                done.extend(quote!(#krate::__print!(#name, #inner)));
            }
            _ => {
                let mut hushed = Group::new(group.delimiter(), inner);
                hushed.set_span(group.span());
                done.push(hushed.into());
            }
        }
    }
    done.into_iter().collect()
}

const PRINTS: [&str; 4] = ["print", "println", "eprint", "eprintln"];
