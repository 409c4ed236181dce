//! Everything that the macro emits. Nothing here can fail.

mod model;
mod program;
mod record;
mod rust;

pub use model::{failed_model, model};
pub use record::record_function;
pub use rust::rust;

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};

use crate::syntax::Entry;

/// A variable for each tensor that an entry point returns.
fn output_names(entry: &Entry) -> Vec<syn::Ident> {
    (0..entry.tuple_length.unwrap_or(1)).map(|index| format_ident!("__output{index}")).collect()
}

/// Arranges one type, pattern or value per output as the entry point does: alone or in a tuple.
fn pack(entry: &Entry, outputs: &[impl ToTokens]) -> TokenStream {
    match entry.tuple_length {
        Some(_) => quote!((#(#outputs,)*)),
        None => quote!(#(#outputs)*),
    }
}
