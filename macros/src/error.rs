//! Build errors, collected so that one build reports all of them.

use std::fmt::Display;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};

/// The errors found so far, in the order they were found.
#[derive(Default)]
pub struct Errors(Vec<syn::Error>);

impl Errors {
    pub fn push(&mut self, error: syn::Error) {
        self.0.push(error);
    }

    /// Reports an error at one token.
    pub fn at(&mut self, span: Span, message: impl Display) {
        self.push(syn::Error::new(span, message));
    }

    /// Reports an error that underlines a whole piece of syntax.
    pub fn on(&mut self, syntax: impl ToTokens, message: impl Display) {
        self.push(syn::Error::new_spanned(syntax, message));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_vec(self) -> Vec<syn::Error> {
        self.0
    }
}

/// An item that makes rustc warn at `span`. Stable Rust gives a macro no way but a deprecation.
pub fn warning(span: Span, message: &str) -> TokenStream {
    let usage = quote_spanned!(span=> tensorweld_warning);
    quote! {
        const _: () = {
            #[deprecated = #message]
            #[allow(non_upper_case_globals)]
            const #usage: () = ();
            #usage
        };
    }
}

/// Appends advice to a message, the way rustc lays it out.
pub fn with_help(message: impl Display, help: impl Display) -> String {
    format!("{message}\nhelp: {help}")
}

/// Appends "did you mean" to a message if one of `known` is a plausible spelling of `name`.
pub fn with_suggestion<'a>(
    message: String,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    let tolerance = name.len().div_ceil(3);
    let nearest = known.into_iter().map(|known| (strsim::osa_distance(name, known), known)).min();
    match nearest {
        Some((distance, known)) if distance <= tolerance => {
            with_help(message, format_args!("did you mean `{known}`?"))
        }
        _ => message,
    }
}
