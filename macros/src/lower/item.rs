//! Items.

use std::collections::HashMap;
use std::sync::Arc;

use quote::ToTokens;

use super::ty::where_bounds;
use super::{Lowering, name};
use crate::ast::{
    Adt, Alias, Bound, Code, Const, Context, ExprKind, Function, Generic, Impl, Import, Item,
    Module, Name, Pattern, Trait, Type, Variant,
};
use crate::link::Unit;
use crate::syntax::{self, Imports, Source};

impl Lowering<'_> {
    pub(super) fn module(&mut self, unit: &Unit) -> Module {
        let mut module = Module::default();
        for item in syntax::items(&unit.syntax) {
            match item {
                syn::Item::Use(_) => {}
                syn::Item::Impl(item) => module.impls.push(self.impl_block(item)),
                _ => {
                    let Some((name, lowered)) = self.item(item) else { continue };
                    module.public.extend(is_public(item).then(|| name.clone()));
                    module.items.insert(name, lowered);
                }
            }
        }
        module.items.extend(self.hoisted.drain(..));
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
            syn::Item::Fn(f) => return Some(self.function(&self.free(), &f.sig, Some(&f.block))),
            syn::Item::Const(c) => {
                return Some(constant_item(self.constant(
                    &self.free(),
                    &c.ident,
                    &c.ty,
                    Some(&c.expr),
                )));
            }
            syn::Item::Struct(item) => return Some(self.structure(item)),
            syn::Item::Enum(item) => return Some(self.enumeration(item)),
            syn::Item::Trait(item) => return Some(self.trait_definition(item)),
            syn::Item::Type(alias) => {
                let generics = alias.generics.type_params();
                let generics = generics.map(|it| Generic { name: name(&it.ident), bounds: vec![] });
                let (generics, ty) = (generics.collect(), self.ty(&alias.ty));
                let lowered = Alias { module: self.module, generics, ty };
                return Some((name(&alias.ident), Item::Alias(Arc::new(lowered))));
            }
            syn::Item::Mod(_) => ("a module", "make it a `#[model]` library beside this one"),
            syn::Item::Static(_) => ("a `static`", "use a `const`, or a `Buffer` for state"),
            syn::Item::Macro(_) => ("this macro", "write a function"),
            _ => ("this kind of item", "move it out of the module"),
        };
        self.refuse(item, what, help);
        None
    }

    /// The context of an item that is in no `impl` and no trait.
    fn free(&self) -> Arc<Context> {
        Arc::new(Context { module: self.module, generics: Vec::new(), this: Type::Unknown })
    }

    fn function(
        &mut self,
        context: &Arc<Context>,
        signature: &syn::Signature,
        body: Option<&syn::Block>,
    ) -> (Name, Item) {
        let generics = self.generics(&signature.generics);
        let parameters = signature.inputs.iter().map(|input| match input {
            syn::FnArg::Receiver(receiver) => {
                (Pattern::Name("self".into(), self.loc(receiver.self_token.span)), Type::Unknown)
            }
            syn::FnArg::Typed(input) => (self.pattern(&input.pat), self.ty(&input.ty)),
        });
        let code = Code {
            parameters: parameters.collect(),
            output: self.return_type(&signature.output).unwrap_or(Type::Unknown),
            body: match body {
                Some(body) => self.block(body, None),
                None => self.at(signature.ident.span(), ExprKind::Invalid),
            },
        };
        let mutates_self = signature.receiver().is_some_and(|receiver| {
            matches!(&*receiver.ty, syn::Type::Reference(borrow) if borrow.mutability.is_some())
        });
        let function = Function {
            name: name(&signature.ident),
            context: context.clone(),
            generics,
            takes_self: signature.receiver().is_some(),
            mutates_self,
            code,
        };
        (function.name.clone(), Item::Function(Arc::new(function)))
    }

    fn constant(
        &mut self,
        context: &Arc<Context>,
        ident: &syn::Ident,
        ty: &syn::Type,
        value: Option<&syn::Expr>,
    ) -> Const {
        let ty = self.ty(ty);
        let value = match value {
            Some(value) => self.expr(value),
            None => self.at(ident.span(), ExprKind::Invalid),
        };
        Const { name: name(ident), context: context.clone(), is_local: false, ty, value }
    }

    /// Brings a block's constants into scope. They are items, so they count from the block's start
    /// and a pattern compares with them.
    pub(super) fn hoist(&mut self, block: &syn::Block) {
        let constants = block.stmts.iter().filter_map(|statement| match statement {
            syn::Stmt::Item(syn::Item::Const(item)) => Some(item),
            _ => None,
        });
        let (outer, start) =
            (self.local_constants.len(), self.loc(block.brace_token.span.open()).0);
        for written in constants.clone().map(|item| name(&item.ident)) {
            self.local_constants.push((written.clone(), format!("{written}#{start}").into()));
        }
        for (at, item) in (outer..).zip(constants) {
            let constant = self.constant(&self.free(), &item.ident, &item.ty, Some(&item.expr));
            let constant = Item::Const(Arc::new(Const { is_local: true, ..constant }));
            self.hoisted.push((self.local_constants[at].1.clone(), constant));
        }
    }

    fn structure(&mut self, item: &syn::ItemStruct) -> (Name, Item) {
        let generics = self.generics(&item.generics);
        let variants = vec![self.variant(&item.ident, &item.fields)];
        self.adt(
            &item.ident,
            generics,
            variants,
            item.attrs.iter().any(derives_default).then_some(0),
        )
    }

    fn enumeration(&mut self, item: &syn::ItemEnum) -> (Name, Item) {
        let generics = self.generics(&item.generics);
        for (_, discriminant) in item.variants.iter().filter_map(|v| v.discriminant.as_ref()) {
            self.refuse(discriminant, "a discriminant", "get the number with a `match`");
        }
        let variants = item.variants.iter().map(|v| self.variant(&v.ident, &v.fields)).collect();
        let is_default = |v: &syn::Variant| v.attrs.iter().any(|a| a.path().is_ident("default"));
        self.adt(&item.ident, generics, variants, item.variants.iter().position(is_default))
    }

    fn adt(
        &self,
        ident: &syn::Ident,
        generics: Vec<Generic>,
        variants: Vec<Variant>,
        default: Option<usize>,
    ) -> (Name, Item) {
        let adt = Adt { name: name(ident), module: self.module, generics, variants, default };
        (name(ident), Item::Adt(Arc::new(adt)))
    }

    fn variant(&mut self, ident: &syn::Ident, fields: &syn::Fields) -> Variant {
        let fields = fields.members().zip(fields);
        let fields = fields.map(|(member, field)| (super::member(&member), self.ty(&field.ty)));
        Variant { name: name(ident), fields: fields.collect() }
    }

    fn trait_definition(&mut self, item: &syn::ItemTrait) -> (Name, Item) {
        let bounds = vec![Bound { path: self.ident_path(&item.ident) }];
        let context = Arc::new(Context {
            module: self.module,
            generics: self.generics(&item.generics),
            this: Type::Bounded { bounds, is_dyn: false },
        });
        let (mut defaults, mut required) = (HashMap::new(), HashMap::new());
        for item in &item.items {
            let (has_default, lowered) = match item {
                syn::TraitItem::Fn(f) => {
                    let body = f.default.as_ref();
                    // No value passes through a declaration.
                    let lowered = match body {
                        Some(_) => self.function(&context, &f.sig, body),
                        None => self.leniently(|this| this.function(&context, &f.sig, body)),
                    };
                    (body.is_some(), lowered)
                }
                syn::TraitItem::Const(c) => {
                    let value = c.default.as_ref().map(|(_, value)| value);
                    (
                        value.is_some(),
                        constant_item(self.constant(&context, &c.ident, &c.ty, value)),
                    )
                }
                _ => continue,
            };
            if has_default { &mut defaults } else { &mut required }.extend([lowered]);
        }
        let supertraits = item.supertraits.iter().chain(where_bounds(&item.generics, "Self"));
        let supertraits = self.bounds(supertraits);
        let generics = self.leniently(|this| this.generics(&item.generics));
        let lowered = Trait { module: self.module, generics, supertraits, defaults, required };
        (name(&item.ident), Item::Trait(Arc::new(lowered)))
    }

    fn impl_block(&mut self, block: &syn::ItemImpl) -> Impl {
        let (generics, this) = (self.generics(&block.generics), self.ty(&block.self_ty));
        let context = Arc::new(Context { module: self.module, generics, this });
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
                syn::ImplItem::Fn(f) => {
                    items.extend([self.function(&context, &f.sig, Some(&f.block))])
                }
                syn::ImplItem::Const(c) => {
                    items.extend([constant_item(self.constant(
                        &context,
                        &c.ident,
                        &c.ty,
                        Some(&c.expr),
                    ))]);
                }
                syn::ImplItem::Type(_) => {}
                _ => self.refuse(item, "this kind of item", "write a function"),
            }
        }
        let is_target = |p: &syn::TypeParam| syntax::is_named(&block.self_ty, &p.ident.to_string());
        Impl {
            context,
            is_blanket: block.generics.type_params().any(is_target),
            implements: block.trait_.as_ref().map(|(_, path, _)| self.path(path)),
            items,
        }
    }
}

fn constant_item(constant: Const) -> (Name, Item) {
    (constant.name.clone(), Item::Const(Arc::new(constant)))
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
