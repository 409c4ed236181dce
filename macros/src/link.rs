//! Brings the source of imported libraries to the module that uses them.
//!
//! A macro sees only its own tokens. So every library exports a `macro_rules!` macro that appends
//! the library's source to its input and passes that on to the next macro of a list. `#[model]`
//! starts a chain through its imports, whose last link is the `compile!` procedural macro.
//! With `SOURCE` for `__model_library::source`:
//!
//! ```text
//! nn::SOURCE! { [(optim::SOURCE) (compile)] (options) { mod net { .. } } }
//! optim::SOURCE! { [(compile)] (options) { mod net { .. } } { nn } }
//! compile! { [] (options) { mod net { .. } } { nn } { optim } }
//! ```
//!
//! What a library appends is a *bundle*: everything that it imports, directly or not, and then
//! itself. No path has to mean the same in two crates, and a private library can be imported
//! through a public one.

use std::hash::{DefaultHasher, Hash, Hasher};

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;

use crate::ast::ModuleId;
use crate::lower::text_of;
use crate::syntax::Imports;

/// Starts the chain for `module`.
pub fn request(options: &TokenStream, module: &syn::ItemMod, imports: &Imports) -> TokenStream {
    let krate = &imports.krate;
    let compile = quote!(#krate::__private::compile);
    let exports = imports.libraries.iter().map(|path| {
        // If this is no library, rustc's complaint points at the user's `use`.
        let span = path.clone().into_iter().last().span();
        quote_spanned!(span=> #path::__model_library::source)
    });
    let mut links = exports.chain([compile]);
    let first = links.next();
    quote!(#first! { [#((#links))*] (#options) { #module } })
}

/// A module with the source of every library that it needs: the input of `compile!`.
pub struct Linked {
    pub options: TokenStream,
    pub root: Unit,
    /// The library at index `i` is `ModuleId(i + 1)`.
    pub libraries: Vec<Unit>,
    /// The identity of each library, which tells whether two paths lead to the same one.
    identities: Vec<u64>,
}

pub struct Unit {
    pub syntax: syn::ItemMod,
    /// The module that each of [`Imports::libraries`] turned out to be.
    pub imports: Vec<ModuleId>,
}

impl Parse for Linked {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        input.parse::<Group>()?;
        let options = input.parse::<Group>()?.stream();
        let root = Unit { syntax: syn::parse2(input.parse::<Group>()?.stream())?, imports: vec![] };
        let mut linked = Self { options, root, libraries: Vec::new(), identities: Vec::new() };
        while !input.is_empty() {
            let bundle;
            syn::braced!(bundle in input);
            let mut last = None;
            while !bundle.is_empty() {
                last = Some(linked.parse_library(&bundle)?);
            }
            linked.root.imports.extend(last);
        }
        Ok(linked)
    }
}

impl Linked {
    /// Parses `identity [identities of imports] { source }`.
    fn parse_library(&mut self, input: ParseStream) -> syn::Result<ModuleId> {
        let identity = input.parse::<syn::LitInt>()?.base10_parse()?;
        let (list, mut imports);
        syn::bracketed!(list in input);
        imports = Vec::new();
        while !list.is_empty() {
            imports.extend(self.find(list.parse::<syn::LitInt>()?.base10_parse()?));
        }
        let source = input.parse::<Group>()?.stream();
        if let Some(known) = self.find(identity) {
            return Ok(known);
        }
        self.libraries.push(Unit { syntax: syn::parse2(source)?, imports });
        self.identities.push(identity);
        Ok(ModuleId(self.libraries.len()))
    }

    fn find(&self, identity: u64) -> Option<ModuleId> {
        self.identities.iter().position(|known| *known == identity).map(|at| ModuleId(at + 1))
    }

    fn identities_of(&self, unit: &Unit) -> Vec<u64> {
        unit.imports.iter().map(|module| self.identities[module.0 - 1]).collect()
    }

    /// Defines the macro through which other modules import the root.
    pub fn export(&self) -> TokenStream {
        let name = self.root.syntax.ident.span().unwrap();
        let mut hasher = DefaultHasher::new();
        std::env::var_os("CARGO_CRATE_NAME").hash(&mut hasher);
        (name.file(), name.line(), name.column(), self.identities_of(&self.root)).hash(&mut hasher);
        self.root.syntax.to_token_stream().to_string().hash(&mut hasher);
        let identity = hasher.finish();

        let units = self.libraries.iter().zip(&self.identities).chain([(&self.root, &identity)]);
        let bundle = units.map(|(unit, identity)| {
            let imports = self.identities_of(unit);
            let source = exported(unit.syntax.to_token_stream());
            quote!(#identity [#(#imports)*] { #source })
        });
        // Exported macros share one namespace per crate.
        let unique = format_ident!("__model_library_{identity:016x}");
        quote! {
            // A macro with this name would clash with those that globs import; a module does not.
            #[doc(hidden)]
            pub mod __model_library {
                #[doc(hidden)]
                #[macro_export]
                #[allow(non_local_definitions, clippy::crate_in_macro_def)]
                macro_rules! #unique {
                    ([($($next:tt)*) $($later:tt)*] $($input:tt)*) => {
                        $($next)*! { [$($later)*] $($input)* { #(#bundle)* } }
                    };
                }
                #[doc(hidden)]
                #[allow(unused_imports)]
                pub use #unique as source;
            }
        }
    }
}

/// Drops documentation, which every importer would otherwise parse again, and expands `env!` and
/// `include_str!`, which mean something else in another crate.
fn exported(tokens: TokenStream) -> TokenStream {
    let mut kept: Vec<TokenTree> = Vec::new();
    for token in tokens {
        let TokenTree::Group(group) = token else {
            kept.push(token);
            continue;
        };
        let is_doc = group.delimiter() == Delimiter::Bracket
            && matches!(kept.last(), Some(TokenTree::Punct(hash)) if hash.as_char() == '#')
            && group.stream().into_iter().next().is_some_and(|first| first.to_string() == "doc");
        if is_doc {
            kept.pop();
        } else if let [.., TokenTree::Ident(name), bang] = kept.as_slice()
            && (name == "env" || name == "include_str")
            && let Ok(text) = syn::parse2(quote!(#name #bang #group)).and_then(|it| text_of(&it))
        {
            let span = name.span();
            kept.truncate(kept.len() - 2);
            kept.extend(quote_spanned!(span=> concat!(#text)));
        } else {
            let mut stripped = Group::new(group.delimiter(), exported(group.stream()));
            stripped.set_span(group.span());
            kept.push(stripped.into());
        }
    }
    kept.into_iter().collect()
}
