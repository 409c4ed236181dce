//! The `#[model]` attribute of Tensorweld. Use it through the `tensorweld` crate.
//!
//! Expansion has two halves, because a macro has to ask for the source of the libraries that a
//! module imports (`link`):
//!
//! 1. `#[model]` emits the module again as plain Rust (`expand::rust`), and the request.
//! 2. `compile!` receives the answer, lowers it (`lower`), evaluates it into a graph (`eval`),
//!    compiles that (`backend`) and emits the `Model` type (`expand::model`).

mod ast;
mod backend;
mod driver;
mod error;
mod eval;
mod expand;
mod link;
mod lower;
mod syntax;
#[cfg(test)]
mod tests;

use proc_macro::TokenStream;

/// Compiles a module of tensor code into a `Model` type, or exports it as a library.
#[proc_macro_attribute]
pub fn model(options: TokenStream, module: TokenStream) -> TokenStream {
    driver::model(options.into(), module.into()).into()
}

#[doc(hidden)]
#[proc_macro]
pub fn compile(input: TokenStream) -> TokenStream {
    driver::compile(input.into()).into()
}
