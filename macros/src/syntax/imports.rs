//! Finds the libraries that a module's `use` items name.
//!
//! A macro cannot ask rustc what a path refers to, so the split between library and item follows
//! Rust's naming conventions: a capitalised segment is an item, and a final lowercase one is a
//! module only if the code uses it as one (`nn::Linear`).

use std::collections::HashSet;

use proc_macro2::{Spacing, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{Ident, UseTree};

use crate::error::{Errors, with_help};

pub struct Imports {
    /// The path of the `tensorweld` crate, which the user may have renamed.
    pub krate: TokenStream,
    /// The path of each imported library, once.
    pub libraries: Vec<TokenStream>,
    pub names: Vec<Import>,
}

/// One leaf of a `use` tree.
pub struct Import {
    /// The name brought into scope; `None` for a glob.
    pub alias: Option<Ident>,
    pub source: Source,
    /// The rest of the path, inside the source.
    pub path: Vec<Ident>,
    pub public: bool,
}

#[derive(Clone, Copy)]
pub enum Source {
    /// An index into [`Imports::libraries`].
    Library(usize),
    /// The module itself, as in `use Activation::*`.
    Local,
    /// The prelude or the standard library, which the evaluator implements itself.
    BuiltIn,
}

struct Leaf {
    leading_colon: Option<syn::Token![::]>,
    path: Vec<Ident>,
    alias: Option<Ident>,
    public: bool,
}

impl Imports {
    pub fn parse(module: &syn::ItemMod, errors: &mut Errors) -> Self {
        let mut leaves = Vec::new();
        for item in super::items(module) {
            if let syn::Item::Use(item) = item {
                flatten(item, &item.tree, Vec::new(), &mut leaves);
            }
        }
        let mut qualifiers = HashSet::new();
        find_qualifiers(module.to_token_stream(), &mut qualifiers);

        let mut imports = Self { krate: quote!(::tensorweld), libraries: vec![], names: vec![] };
        // `tensorweld::onnx` is built in, under whatever name the prelude's import gives the crate.
        let krate = leaves.iter().find(|leaf| {
            leaf.path.get(1).is_some_and(|own| own == "prelude") && leaf.path[0] != "std"
        });
        let krate = krate.map_or("tensorweld".to_owned(), |leaf| leaf.path[0].to_string());
        for leaf in leaves {
            if let [first, second, ..] = &leaf.path[..]
                && *first == krate
                && second == "onnx"
            {
                if cfg!(not(feature = "onnx")) {
                    let help = "add `features = [\"onnx\"]` to `tensorweld` in Cargo.toml";
                    errors.on(second, with_help("importing ONNX is an optional feature", help));
                }
                let Leaf { path, alias, public, .. } = leaf;
                imports.names.push(Import { alias, source: Source::BuiltIn, path, public });
                continue;
            }
            imports.add(leaf, &qualifiers, errors);
        }
        imports
    }

    fn add(&mut self, leaf: Leaf, qualifiers: &HashSet<String>, errors: &mut Errors) {
        let Leaf { leading_colon, mut path, alias, public } = leaf;
        if let Some(prelude) = path.iter().position(|segment| segment == "prelude")
            && path[0] != "std"
        {
            let krate = &path[..prelude];
            self.krate = quote!(#leading_colon #(#krate)::*);
            let path = path.split_off(prelude + 1);
            return self.names.push(Import { alias, source: Source::BuiltIn, path, public });
        }

        let is_module = alias.as_ref().is_none_or(|name| qualifiers.contains(&name.to_string()));
        let modules = path
            .iter()
            .position(is_capitalised)
            .unwrap_or_else(|| if is_module { path.len() } else { path.len().saturating_sub(1) });
        let library = &path[..modules];
        let source = match library {
            [] => Source::Local,
            [only] if only == "self" => Source::Local,
            [first, ..] if first == "std" || first == "core" => Source::BuiltIn,
            [.., last] if last == "super" || last == "crate" => {
                let message = "a model can import only from other `#[model]` modules";
                let help = "move the item into this module, or into a `#[model]` module of its own";
                errors.on(quote!(#(#path)*), with_help(message, help));
                Source::BuiltIn
            }
            _ => Source::Library(self.intern(quote!(#leading_colon #(#library)::*))),
        };
        if !matches!(source, Source::BuiltIn) {
            path.drain(..modules);
        }
        self.names.push(Import { alias, source, path, public });
    }

    fn intern(&mut self, library: TokenStream) -> usize {
        let text = library.to_string();
        self.libraries.iter().position(|known| known.to_string() == text).unwrap_or_else(|| {
            self.libraries.push(library);
            self.libraries.len() - 1
        })
    }
}

fn is_capitalised(name: &Ident) -> bool {
    name.to_string().starts_with(char::is_uppercase)
}

fn flatten(item: &syn::ItemUse, tree: &UseTree, mut path: Vec<Ident>, leaves: &mut Vec<Leaf>) {
    let (name, rename) = match tree {
        UseTree::Path(step) => {
            path.push(step.ident.clone());
            return flatten(item, &step.tree, path, leaves);
        }
        UseTree::Group(group) => {
            return group.items.iter().for_each(|tree| flatten(item, tree, path.clone(), leaves));
        }
        UseTree::Glob(_) => (None, None),
        UseTree::Name(leaf) => (Some(&leaf.ident), None),
        UseTree::Rename(leaf) => (Some(&leaf.ident), Some(&leaf.rename)),
    };
    path.extend(name.filter(|name| *name != "self").cloned());
    let alias = rename.or(name.and(path.last())).cloned();
    if !path.is_empty() {
        let public = !matches!(item.vis, syn::Visibility::Inherited);
        leaves.push(Leaf { leading_colon: item.leading_colon, path, alias, public });
    }
}

/// Collects every name that begins a path: the `nn` of `nn::Linear`.
fn find_qualifiers(tokens: TokenStream, found: &mut HashSet<String>) {
    let is_colons = |token: Option<&TokenTree>| matches!(token, Some(TokenTree::Punct(p)) if p.as_char() == ':' && p.spacing() == Spacing::Joint);
    let tokens: Vec<_> = tokens.into_iter().collect();
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => find_qualifiers(group.stream(), found),
            TokenTree::Ident(name) if is_colons(tokens.get(at + 1)) => {
                let continues_path = is_colons(at.checked_sub(2).map(|before| &tokens[before]));
                let is_turbofish =
                    matches!(tokens.get(at + 3), Some(TokenTree::Punct(p)) if p.as_char() == '<');
                if !continues_path && !is_turbofish {
                    found.insert(name.to_string());
                }
            }
            _ => {}
        }
    }
}
