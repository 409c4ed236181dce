//! The user's module as plain Rust, which rustc checks and editors understand.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::Parser;
use syn::parse_quote;
use syn::punctuated::Punctuated;

use super::mentions;
use super::state::{derive_state, visit_fields};
use crate::syntax::{Role, is_model, is_named};

/// `module` without the macro's own attributes, with what it derives, and with `additions`.
/// `choice` is the enum that `#[init]` takes.
pub fn rust(
    mut module: syn::ItemMod,
    choice: Option<&syn::Ident>,
    krate: &TokenStream,
    additions: TokenStream,
) -> TokenStream {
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
                allow_use_in_shapes(&mut function.sig);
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
                for variant in item.variants.iter_mut().filter(|_| choice == Some(&item.ident)) {
                    variant.attrs.retain(|attribute| !is_model(attribute));
                }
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
    for item in items.iter_mut().filter(|item| mentions(item.to_token_stream(), &["powi"])) {
        *item = syn::Item::Verbatim(hide_exponents(item.to_token_stream()));
    }
    items.push(syn::Item::Verbatim(quote!(#derived #additions)));
    // `#[model] mod layers;` is not stable Rust, so `layers.rs` has to say `mod layers { .. }`.
    quote!(#[allow(clippy::module_inception)] #module)
}

/// rustc does not see inside `Tensor![..]`, and would call an argument that is used only there unused.
fn allow_use_in_shapes(signature: &mut syn::Signature) {
    let mut later = TokenStream::new();
    for input in signature.inputs.iter_mut().rev() {
        let syn::FnArg::Typed(input) = input else { continue };
        if mentions(later.clone(), &[&input.pat.to_token_stream().to_string()]) {
            input.attrs.push(parse_quote!(#[allow(unused_variables)]));
        }
        input.ty.to_tokens(&mut later);
    }
}

/// Keeps `println!` and its like silent while the runtime checks the model. They print in the build.
fn hush(tokens: TokenStream, krate: &TokenStream) -> TokenStream {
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
            _ => done.push(refilled(&group, inner)),
        }
    }
    done.into_iter().collect()
}

const PRINTS: [&str; 4] = ["print", "println", "eprint", "eprintln"];

/// An optimiser that knows the exponent of `powi` rounds otherwise than the call that the evaluator
/// makes, and a size that is cut from the result could then differ by one.
fn hide_exponents(tokens: TokenStream) -> TokenStream {
    let mut done: Vec<TokenTree> = Vec::new();
    for token in tokens {
        let TokenTree::Group(group) = token else {
            done.push(token);
            continue;
        };
        let mut inner = hide_exponents(group.stream());
        if let [.., before, TokenTree::Ident(name)] = done.as_slice()
            && name == "powi"
            && (is_punct(before, '.') || is_punct(before, ':'))
            && let Ok(mut arguments) =
                Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated.parse2(inner.clone())
            && let Some(exponent) = arguments.last_mut()
        {
            *exponent = parse_quote!(::core::hint::black_box(#exponent));
            inner = arguments.into_token_stream();
        }
        done.push(refilled(&group, inner));
    }
    done.into_iter().collect()
}

fn is_punct(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}

fn refilled(group: &Group, tokens: TokenStream) -> TokenTree {
    let mut refilled = Group::new(group.delimiter(), tokens);
    refilled.set_span(group.span());
    refilled.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_optimiser_sees_the_exponent_of_powi() {
        let hidden = hide_exponents(quote!(
            fn powi(n: i32) {
                vec![x.powi(n), f64::powi(x, 3)]
            }
        ));
        let wanted = quote!(
            fn powi(n: i32) {
                vec![x.powi(::core::hint::black_box(n)), f64::powi(x, ::core::hint::black_box(3))]
            }
        );
        assert_eq!(hidden.to_string(), wanted.to_string());
    }
}
