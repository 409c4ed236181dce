//! Everything that the macro emits. Nothing here can fail.

mod model;
mod outline;
mod program;
mod record;
mod rust;
mod state;

pub use model::{element_types, failed_model, model};
pub use outline::Outline;
pub use program::Compiled;
pub use record::record_function;
pub use rust::rust;

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};

use crate::syntax::Entry;

/// A variable for each part of what an entry point returns.
fn output_names(entry: &Entry) -> Vec<syn::Ident> {
    (0..entry.parts.len()).map(|index| format_ident!("__output{index}")).collect()
}

/// Arranges one type, pattern or value per output as the entry point does: alone or in a tuple.
fn pack(entry: &Entry, outputs: &[impl ToTokens]) -> TokenStream {
    if entry.returns_tuple { quote!((#(#outputs,)*)) } else { quote!(#(#outputs)*) }
}

/// Whether one of `names` is among the tokens, at any depth.
fn mentions(tokens: TokenStream, names: &[&str]) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(name) => names.iter().any(|known| name == known),
        TokenTree::Group(group) => mentions(group.stream(), names),
        _ => false,
    })
}
