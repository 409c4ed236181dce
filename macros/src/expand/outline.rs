//! What a binary holds of the ONNX files that its model opened.

use std::path::PathBuf;

use proc_macro2::{Literal, TokenStream};
use quote::{ToTokens, quote};

/// A graph without its weights, for the recording that checks the model against its source.
pub struct Outline {
    path: String,
    bytes: Vec<u8>,
    sources: Vec<PathBuf>,
}

impl Outline {
    /// Those of the files that the evaluator has opened on this thread.
    pub fn take_opened() -> Vec<Outline> {
        #[cfg(feature = "onnx")]
        return (tensorweld_onnx::outline::take_opened().into_iter())
            .map(|own| Outline { path: own.path, bytes: own.outline, sources: own.sources })
            .collect();
        #[cfg(not(feature = "onnx"))]
        Vec::new()
    }
}

impl ToTokens for Outline {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let (path, bytes) = (&self.path, Literal::byte_string(&self.bytes));
        let sources = self.sources.iter().map(|source| source.to_string_lossy());
        tokens.extend(quote! {
            // Makes cargo expand the model again when a file changes. No binary holds these.
            #(const _: &[u8] = ::core::include_bytes!(#sources);)*
            embed::provide_outline(#path, #bytes);
        });
    }
}
