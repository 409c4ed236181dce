//! The functions that the host calls: `#[init]`, `#[forward]` and `#[train]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Ident, Token, Type};
use tensorweld_ir::DType;

use super::{container, is_named, last_name, ungroup};
use crate::error::{Errors, with_help};

/// The associated functions of every `Model`. Other built-ins come through `Deref`, so an entry
/// point may share their names.
const RESERVED: [&str; 2] = ["new", "builder"];

pub struct Interface {
    pub init: Option<Init>,
    pub entries: Vec<Entry>,
    /// Whether no function has a role, not even a faulty one.
    pub is_library: bool,
}

pub struct Init {
    pub name: Ident,
    pub returns_tuple: bool,
    /// The type of each group of state, as it is spelt: the weights, then the rest.
    pub groups: Vec<String>,
    /// The values of its argument, if it has one. The model is compiled once for each. `None` if its
    /// arguments have been refused.
    pub variants: Option<Vec<Variant>>,
}

/// One value of the enum that `#[init]` takes.
pub struct Variant {
    pub owner: Ident,
    pub name: Ident,
    /// The arguments of a `#[model(..)]` on it, which override the module's.
    pub options: TokenStream,
}

impl ToTokens for Variant {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Variant { owner, name, .. } = self;
        tokens.extend(quote!(#owner::#name));
    }
}

impl std::fmt::Display for Variant {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}::{}", self.owner, self.name)
    }
}

pub struct Entry {
    pub name: Ident,
    pub docs: Vec<syn::Attribute>,
    pub training: bool,
    pub arguments: Vec<Argument>,
    pub returns_tuple: bool,
    /// The elements of that tuple, or else the whole result.
    pub parts: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Tensor,
    /// A `Vec` of tensors.
    List,
}

pub enum Argument {
    /// A borrow of the group of state with this index. The shapes of later inputs may use its name.
    State(usize, Option<Ident>),
    Input(Ident, TensorType),
    /// Neither, which has been reported.
    Invalid(Ident),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Init,
    Forward,
    Train,
}

impl Role {
    pub fn of(attribute: &syn::Attribute) -> Option<Self> {
        match attribute.path().get_ident()?.to_string().as_str() {
            "init" => Some(Self::Init),
            "forward" => Some(Self::Forward),
            "train" => Some(Self::Train),
            _ => None,
        }
    }
}

impl Interface {
    pub fn parse(module: &syn::ItemMod, errors: &mut Errors) -> Self {
        let functions = super::items(module).iter().filter_map(|item| match item {
            syn::Item::Fn(function) => Some((role(function, errors)?, function)),
            _ => None,
        });
        let (inits, entries): (Vec<_>, Vec<_>) = functions.partition(|f| f.0 == Role::Init);

        for (_, extra) in inits.iter().skip(1) {
            errors.on(&extra.sig.ident, "a model has only one `#[init]` function");
        }
        let init = inits.first().map(|(_, function)| Init::parse(&function.sig, module, errors));
        if let Some(init) = &init
            && entries.is_empty()
        {
            let help = "mark a function `#[forward]` or `#[train]`";
            errors.on(&init.name, with_help("this model has no entry point", help));
        }
        let groups = init.as_ref().map_or(&[][..], |init| &init.groups);
        let is_library = init.is_none() && entries.is_empty();
        let entries =
            entries.iter().filter_map(|(role, item)| Entry::parse(item, *role, groups, errors));
        let entries = entries.collect();
        for item in super::items(module) {
            if let syn::Item::Struct(syn::ItemStruct { ident, .. })
            | syn::Item::Enum(syn::ItemEnum { ident, .. }) = item
                && ident == "Model"
                && !is_library
            {
                let message = "`#[model]` defines a type called `Model` in this module";
                errors.on(ident, with_help(message, "rename this one, say to `Net`"));
            }
        }
        Self { init, entries, is_library }
    }

    /// What the model is compiled for: each variant, or `None` alone.
    pub fn builds(&self) -> Vec<Option<&Variant>> {
        let variants = Vec::from_iter(self.variants().iter().map(Some));
        if variants.is_empty() { vec![None] } else { variants }
    }

    /// The enum that `#[init]` takes.
    pub fn choice(&self) -> Option<&Ident> {
        Some(&self.variants().first()?.owner)
    }

    fn variants(&self) -> &[Variant] {
        self.init.as_ref().and_then(|init| init.variants.as_deref()).unwrap_or_default()
    }
}

fn role(function: &syn::ItemFn, errors: &mut Errors) -> Option<Role> {
    let mut roles = function.attrs.iter().filter_map(|attr| Some((Role::of(attr)?, attr)));
    let (role, attribute) = roles.next()?;
    if !matches!(attribute.meta, syn::Meta::Path(_)) {
        errors.on(attribute, "this attribute takes no arguments");
    }
    if let Some((_, extra)) = roles.next() {
        errors.on(extra, "a function is only one of `#[init]`, `#[forward]` and `#[train]`");
    }
    if !function.sig.generics.params.is_empty() {
        errors.on(&function.sig.generics, "a function that the host calls cannot be generic");
    }
    Some(role)
}

fn spelling(ty: &Type) -> String {
    ungroup(ty).to_token_stream().to_string().replace(' ', "")
}

impl Init {
    fn parse(signature: &syn::Signature, module: &syn::ItemMod, errors: &mut Errors) -> Self {
        let variants = variants(signature, module).map_err(|error| errors.push(error));
        let (returns_tuple, types) = match &signature.output {
            syn::ReturnType::Default => (true, Vec::new()),
            syn::ReturnType::Type(_, ty) => match ungroup(ty) {
                Type::Tuple(tuple) => (true, tuple.elems.iter().cloned().collect()),
                ty => (false, vec![ty.clone()]),
            },
        };
        let groups: Vec<_> = types.iter().map(spelling).collect();
        for (index, (ty, name)) in types.iter().zip(&groups).enumerate() {
            if groups[..index].contains(name) {
                let message = format!("`#[init]` returns two values of type `{name}`");
                let help = "entry points borrow state by type; put both in a struct";
                errors.on(ty, with_help(message, help));
            }
        }
        Self { name: signature.ident.clone(), returns_tuple, groups, variants: variants.ok() }
    }
}

fn variants(init: &syn::Signature, module: &syn::ItemMod) -> syn::Result<Vec<Variant>> {
    let taken = match Vec::from_iter(&init.inputs)[..] {
        [] => return Ok(Vec::new()),
        [syn::FnArg::Typed(only)] => super::items(module).iter().find_map(|item| match item {
            syn::Item::Enum(own) if own.ident == spelling(&only.ty) => Some(own),
            _ => None,
        }),
        _ => None,
    };
    let Some(taken) = taken.filter(|own| !own.variants.is_empty()) else {
        let message = "`#[init]` takes nothing, or one enum of this module";
        let help =
            "size the model with constants, or list its sizes as `pub enum Size { Small, Large }`";
        return Err(syn::Error::new_spanned(&init.inputs, with_help(message, help)));
    };
    let variant = |own: &syn::Variant| {
        if !matches!(own.fields, syn::Fields::Unit) {
            let message = "the model is compiled for each variant, so a variant cannot have fields";
            let help = "give the enum a method that returns the numbers";
            return Err(syn::Error::new_spanned(&own.fields, with_help(message, help)));
        }
        let mut options = TokenStream::new();
        for attribute in own.attrs.iter().filter(|attribute| is_model(attribute)) {
            options.extend(attribute.meta.require_list()?.tokens.clone());
        }
        Ok(Variant { owner: taken.ident.clone(), name: own.ident.clone(), options })
    };
    taken.variants.iter().map(variant).collect()
}

/// Whether it is `#[model(..)]`, with or without a path.
pub fn is_model(attribute: &syn::Attribute) -> bool {
    last_name(attribute.path()) == "model"
}

impl Entry {
    fn parse(
        function: &syn::ItemFn,
        role: Role,
        groups: &[String],
        errors: &mut Errors,
    ) -> Option<Self> {
        let name = function.sig.ident.clone();
        if RESERVED.iter().any(|reserved| name == reserved) {
            let message = format!("`Model::{name}` already exists");
            errors.on(&name, with_help(message, "rename this entry point"));
            return None;
        }
        let arguments = function.sig.inputs.iter().enumerate().map(|(index, input)| {
            Argument::parse(input, groups).unwrap_or_else(|error| {
                errors.push(error);
                Argument::Invalid(quote::format_ident!("argument{index}"))
            })
        });
        let arguments = arguments.collect();
        let (returns_tuple, parts) =
            result(&function.sig.output).map_err(|error| errors.push(error)).ok()?;
        Some(Self {
            name,
            docs: function.attrs.iter().filter(|a| a.path().is_ident("doc")).cloned().collect(),
            training: role == Role::Train,
            arguments,
            returns_tuple,
            parts,
        })
    }
}

/// Whether an entry point returns a tuple, and the parts of what it returns.
fn result(output: &syn::ReturnType) -> syn::Result<(bool, Vec<Part>)> {
    let syn::ReturnType::Type(_, ty) = output else { return Ok((true, Vec::new())) };
    let (is_tuple, elements) = match ungroup(ty) {
        Type::Tuple(tuple) => (true, tuple.elems.iter().collect()),
        ty => (false, vec![ty]),
    };
    let is_tensor = |ty| is_named(ty, "Tensor") || TensorType::of(ty).is_some();
    let part = |ty| match container(ungroup(ty)) {
        _ if is_tensor(ty) => Ok(Part::Tensor),
        Some((name, element)) if name == "Vec" && is_tensor(element) => Ok(Part::List),
        _ => {
            let message =
                "an entry point returns a `Tensor`, a `Vec<Tensor>`, a tuple of those, or nothing";
            Err(syn::Error::new_spanned(ty, message))
        }
    };
    Ok((is_tuple, elements.into_iter().map(part).collect::<Result<_, _>>()?))
}

impl Argument {
    fn parse(input: &syn::FnArg, groups: &[String]) -> syn::Result<Self> {
        let syn::FnArg::Typed(input) = input else {
            return Err(syn::Error::new_spanned(input, "an entry point has no `self`"));
        };
        let fail = |message: &str, help: &str| {
            syn::Error::new_spanned(&input.ty, with_help(message, help))
        };
        if let Some(tensor) = TensorType::of(&input.ty) {
            let syn::Pat::Ident(pattern) = &*input.pat else {
                return Err(syn::Error::new_spanned(&input.pat, "an input needs a name"));
            };
            return Ok(Self::Input(pattern.ident.clone(), tensor?));
        }
        let Type::Reference(borrow) = ungroup(&input.ty) else {
            return Err(fail(
                "an entry point takes borrowed state and tensors of declared shape",
                "write `Tensor![f32; B, 64]` for an input, `Tensor![f32]` for a scalar, \
                 or `&Net` for state",
            ));
        };
        if borrow.mutability.is_some() {
            let help = "a `Param` or `Buffer` changes with `set`, which needs only `&`";
            return Err(fail("state cannot be borrowed mutably", help));
        }
        let wanted = spelling(&borrow.elem);
        let name = match &*input.pat {
            syn::Pat::Ident(pattern) => Some(pattern.ident.clone()),
            _ => None,
        };
        let group = groups.iter().position(|ty| *ty == wanted);
        group.map(|group| Self::State(group, name)).ok_or_else(|| {
            let known: Vec<_> = groups.iter().map(|ty| format!("`{ty}`")).collect();
            let help = match known.as_slice() {
                [] => "create it in an `#[init]` function".to_owned(),
                known => format!("`#[init]` returns {}", known.join(", ")),
            };
            fail(&format!("the model has no state of type `{wanted}`"), &help)
        })
    }
}

/// `Tensor![f32; B, 64]`.
pub struct TensorType {
    pub dtype: DType,
    pub dims: Vec<syn::Expr>,
}

impl TensorType {
    /// Parses `ty` if it is a use of the `Tensor!` macro.
    pub fn of(ty: &Type) -> Option<syn::Result<Self>> {
        match ungroup(ty) {
            Type::Macro(ty) if last_name(&ty.mac.path) == "Tensor" => Some(ty.mac.parse_body()),
            _ => None,
        }
    }
}

impl Parse for TensorType {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let name: Ident = input.parse()?;
        let dtype = match name.to_string().as_str() {
            "f32" => DType::F32,
            "bf16" => DType::BF16,
            "f16" => DType::F16,
            "i64" => DType::I64,
            "i32" => DType::I32,
            "i8" => DType::I8,
            "u8" => DType::U8,
            "bool" => DType::Bool,
            _ => {
                let message = format!("`{name}` is not an element type");
                let help = "write one of f32, bf16, f16, i64, i32, i8, u8 and bool";
                return Err(syn::Error::new(name.span(), with_help(message, help)));
            }
        };
        if !input.is_empty() {
            input.parse::<Token![;]>()?;
        }
        let dims = Punctuated::<syn::Expr, Token![,]>::parse_terminated(input)?;
        Ok(Self { dtype, dims: dims.into_iter().collect() })
    }
}
