//! Items.

use std::collections::HashMap;
use std::sync::Arc;

use quote::ToTokens;

use super::{Lowering, name};
use crate::ast::{
    Adt, Code, Const, Function, Impl, Import, Item, Module, Name, Pattern, Trait, Type, Variant,
};
use crate::link::Unit;
use crate::syntax::{self, Imports, Source};

impl Lowering<'_> {
    pub(super) fn module(&mut self, unit: &Unit) -> Module {
        let mut module = Module::default();
        for item in syntax::items(&unit.syntax) {
            match item {
                syn::Item::Use(item) => self.attributes(&item.attrs),
                syn::Item::Impl(item) => module.impls.push(self.impl_block(item)),
                _ => {
                    let Some((name, lowered)) = self.item(item) else { continue };
                    module.public.extend(is_public(item).then(|| name.clone()));
                    module.items.insert(name, lowered);
                }
            }
        }
        let imports = Imports::parse(&unit.syntax, self.errors).names;
        module.imports = imports.iter().map(|import| self.import(import, unit)).collect();
        module
    }

    fn import(&self, import: &syntax::Import, unit: &Unit) -> Import {
        Import {
            alias: import.alias.as_ref().map(name),
            module: match import.source {
                Source::Library(index) => unit.imports.get(index).copied(),
                Source::Local => Some(self.module),
                Source::BuiltIn => None,
            },
            path: import.path.iter().map(name).collect(),
            public: import.public,
        }
    }

    fn item(&mut self, item: &syn::Item) -> Option<(Name, Item)> {
        let (what, help) = match item {
            syn::Item::Fn(f) => return Some(self.function(&f.attrs, &f.sig, &f.block)),
            syn::Item::Const(c) => return Some(self.constant(&c.attrs, &c.ident, &c.ty, &c.expr)),
            syn::Item::Struct(item) => return Some(self.structure(item)),
            syn::Item::Enum(item) => return Some(self.enumeration(item)),
            syn::Item::Trait(item) => return Some(self.trait_definition(item)),
            syn::Item::Type(alias) => {
                self.attributes(&alias.attrs);
                let ty = Arc::new(self.ty(&alias.ty));
                return Some((name(&alias.ident), Item::Alias(self.module, ty)));
            }
            syn::Item::Mod(_) => ("a module", "make it a `#[model]` library beside this one"),
            syn::Item::Static(_) => ("a `static`", "use a `const`, or a `Buffer` for state"),
            syn::Item::Macro(_) => ("this macro", "write a function"),
            _ => ("this kind of item", "move it out of the module"),
        };
        self.refuse(item, what, help);
        None
    }

    fn function(
        &mut self,
        attributes: &[syn::Attribute],
        signature: &syn::Signature,
        body: &syn::Block,
    ) -> (Name, Item) {
        self.attributes(attributes);
        self.generics(&signature.generics);
        let parameters = signature.inputs.iter().map(|input| match input {
            syn::FnArg::Receiver(receiver) => {
                (Pattern::Name("self".into(), self.loc(receiver.self_token.span)), Type::Unknown)
            }
            syn::FnArg::Typed(input) => (self.pattern(&input.pat), self.ty(&input.ty)),
        });
        let code = Code {
            parameters: parameters.collect(),
            output: self.return_type(&signature.output),
            body: self.block(body, None),
        };
        let mutates_self = signature.receiver().is_some_and(|receiver| {
            matches!(&*receiver.ty, syn::Type::Reference(borrow) if borrow.mutability.is_some())
        });
        let name = name(&signature.ident);
        let function = Function { name: name.clone(), module: self.module, mutates_self, code };
        (name, Item::Function(Arc::new(function)))
    }

    fn generics(&mut self, generics: &syn::Generics) {
        for parameter in generics.const_params() {
            let help = "pass the value as an argument, or keep it in a field";
            self.refuse(parameter, "a const parameter", help);
        }
    }

    fn constant(
        &mut self,
        attributes: &[syn::Attribute],
        ident: &syn::Ident,
        ty: &syn::Type,
        value: &syn::Expr,
    ) -> (Name, Item) {
        self.attributes(attributes);
        let (ty, value) = (self.ty(ty), self.expr(value));
        let constant = Const { name: name(ident), module: self.module, ty, value };
        (name(ident), Item::Const(Arc::new(constant)))
    }

    fn structure(&mut self, item: &syn::ItemStruct) -> (Name, Item) {
        self.generics(&item.generics);
        let variants = vec![self.variant(&item.attrs, &item.ident, &item.fields)];
        self.adt(&item.ident, variants, item.attrs.iter().any(derives_default).then_some(0))
    }

    fn enumeration(&mut self, item: &syn::ItemEnum) -> (Name, Item) {
        self.attributes(&item.attrs);
        self.generics(&item.generics);
        for (_, discriminant) in item.variants.iter().filter_map(|v| v.discriminant.as_ref()) {
            self.refuse(discriminant, "a discriminant", "get the number with a `match`");
        }
        let variants = item.variants.iter().map(|v| self.variant(&v.attrs, &v.ident, &v.fields));
        let variants = variants.collect();
        let is_default = |v: &syn::Variant| v.attrs.iter().any(|a| a.path().is_ident("default"));
        self.adt(&item.ident, variants, item.variants.iter().position(is_default))
    }

    fn adt(
        &self,
        ident: &syn::Ident,
        variants: Vec<Variant>,
        default: Option<usize>,
    ) -> (Name, Item) {
        let adt = Adt { name: name(ident), module: self.module, variants, default };
        (name(ident), Item::Adt(Arc::new(adt)))
    }

    fn variant(
        &mut self,
        attributes: &[syn::Attribute],
        ident: &syn::Ident,
        fields: &syn::Fields,
    ) -> Variant {
        self.attributes(attributes);
        let fields = fields.members().zip(fields).map(|(member, field)| {
            self.attributes(&field.attrs);
            (super::member(&member), self.ty(&field.ty))
        });
        Variant { name: name(ident), fields: fields.collect() }
    }

    fn trait_definition(&mut self, item: &syn::ItemTrait) -> (Name, Item) {
        self.attributes(&item.attrs);
        self.generics(&item.generics);
        let defaults = item.items.iter().filter_map(|item| match item {
            syn::TraitItem::Fn(f) => Some(self.function(&f.attrs, &f.sig, f.default.as_ref()?)),
            syn::TraitItem::Const(c) => {
                Some(self.constant(&c.attrs, &c.ident, &c.ty, &c.default.as_ref()?.1))
            }
            _ => None,
        });
        (name(&item.ident), Item::Trait(Arc::new(Trait { defaults: defaults.collect() })))
    }

    fn impl_block(&mut self, block: &syn::ItemImpl) -> Impl {
        self.attributes(&block.attrs);
        self.generics(&block.generics);
        if let Some((_, path, _)) = &block.trait_
            && ["Drop", "Deref", "Clone", "PartialEq", "PartialOrd", "Ord"]
                .contains(&syntax::last_name(path).as_str())
        {
            // Rust calls these implicitly, in places that only type checking can find.
            let help = "derive it if possible, or write an ordinary method";
            self.refuse(path, "an `impl` of this trait", help);
        }
        let mut items = HashMap::new();
        for item in &block.items {
            match item {
                syn::ImplItem::Fn(f) => items.extend([self.function(&f.attrs, &f.sig, &f.block)]),
                syn::ImplItem::Const(c) => {
                    items.extend([self.constant(&c.attrs, &c.ident, &c.ty, &c.expr)]);
                }
                syn::ImplItem::Type(_) => {}
                _ => self.refuse(item, "this kind of item", "write a function"),
            }
        }
        let is_target = |p: &syn::TypeParam| syntax::is_named(&block.self_ty, &p.ident.to_string());
        Impl {
            target: (!block.generics.type_params().any(is_target)).then(|| self.ty(&block.self_ty)),
            implements: block.trait_.as_ref().map(|(_, path, _)| self.path(path)),
            items,
        }
    }
}

fn is_public(item: &syn::Item) -> bool {
    use syn::Item::{Const, Enum, Fn, Struct, Trait, Type};
    let (Const(syn::ItemConst { vis, .. })
    | Enum(syn::ItemEnum { vis, .. })
    | Fn(syn::ItemFn { vis, .. })
    | Struct(syn::ItemStruct { vis, .. })
    | Trait(syn::ItemTrait { vis, .. })
    | Type(syn::ItemType { vis, .. })) = item
    else {
        return false;
    };
    !matches!(vis, syn::Visibility::Inherited)
}

fn derives_default(attribute: &syn::Attribute) -> bool {
    let syn::Meta::List(list) = &attribute.meta else { return false };
    list.path.is_ident("derive")
        && list.tokens.to_token_stream().into_iter().any(|token| token.to_string() == "Default")
}
