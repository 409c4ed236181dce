//! What a `#[model]` module declares: its options, its imports and its entry points.

mod imports;
mod interface;
mod options;

pub use imports::{Import, Imports, Source};
pub use interface::{Argument, Entry, Interface, Part, Role, TensorType, Variant, is_model};
pub use options::{Only, Options};

/// The items of a module, none if its body is in another file.
pub fn items(module: &syn::ItemMod) -> &[syn::Item] {
    module.content.as_ref().map_or(&[], |(_, items)| items)
}

/// Whether `ty` is spelt `name`, with or without a path before it.
pub fn is_named(ty: &syn::Type, name: &str) -> bool {
    matches!(ungroup(ty), syn::Type::Path(ty) if last_name(&ty.path) == name)
}

/// The last segment of a path.
pub fn last_name(path: &syn::Path) -> String {
    path.segments.last().map(|segment| segment.ident.to_string()).unwrap_or_default()
}

/// Looks through parentheses, and the invisible ones that `macro_rules!` leaves.
pub fn ungroup(ty: &syn::Type) -> &syn::Type {
    match ty {
        syn::Type::Group(group) => ungroup(&group.elem),
        syn::Type::Paren(paren) => ungroup(&paren.elem),
        _ => ty,
    }
}

/// The name and the one argument of a type such as `Vec<T>`.
pub fn container(ty: &syn::Type) -> Option<(&syn::Ident, &syn::Type)> {
    let syn::Type::Path(path) = ty else { return None };
    let last = path.path.segments.last()?;
    let syn::PathArguments::AngleBracketed(arguments) = &last.arguments else { return None };
    match arguments.args.first()? {
        syn::GenericArgument::Type(argument) => Some((&last.ident, argument)),
        _ => None,
    }
}
