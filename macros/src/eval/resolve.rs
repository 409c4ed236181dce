//! Finds what a path or a method name refers to.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::value::{Kind, Value};
use super::{Flow, fail, library};
use crate::ast::{Adt, Function, Import, IntType, Item, ModuleId, Name, Program, Trait, Type};

/// How many imports and aliases a name may pass through, which only a cycle exceeds.
const MAX_HOPS: usize = 16;

pub enum Definition {
    Item(Item),
    /// An item of an `impl` for this type.
    Associated(Item, Owner),
    Variant(Arc<Adt>, usize),
    /// `Type::name` where no `impl` has that name: something derived, or a mistake.
    Derived(Arc<Adt>, Name),
    /// `Type::from`, where the argument chooses the `impl`.
    Conversion(Owner),
    /// `Trait::name`, where the receiver chooses the `impl`.
    OfTrait(Arc<Trait>, Name),
    Module(ModuleId),
    /// A path that no model module defines, left to the evaluator's own tables.
    BuiltIn(Vec<Name>),
}

/// A type, as finely as a value can tell it.
#[derive(Clone)]
pub enum Owner {
    Adt(Arc<Adt>),
    BuiltIn(Name),
}

impl Owner {
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Compound(Kind::Adt(adt, _), _) => Self::Adt(adt.clone()),
            _ => Self::BuiltIn(value.type_name()),
        }
    }

    /// The owner of the values of the built-in type that is spelt `name`.
    fn built_in(name: Name) -> Self {
        Self::BuiltIn(match &*name {
            "String" => "str".into(),
            _ if IntType::named(&name).is_some() => "{integer}".into(),
            _ => name,
        })
    }

    pub fn name(&self) -> &Name {
        match self {
            Self::Adt(adt) => &adt.name,
            Self::BuiltIn(name) => name,
        }
    }

    fn definition(&self) -> Definition {
        match self {
            Self::Adt(adt) => Definition::Item(Item::Adt(adt.clone())),
            Self::BuiltIn(name) => Definition::BuiltIn(vec![name.clone()]),
        }
    }
}

impl PartialEq for Owner {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Adt(a), Self::Adt(b)) => Arc::ptr_eq(a, b),
            (Self::BuiltIn(a), Self::BuiltIn(b)) => a == b,
            _ => false,
        }
    }
}

/// How much of a receiver's type the caller sees, which decides among methods of one name.
#[derive(Clone)]
pub enum Via {
    /// All of it, so its own methods come first.
    Type,
    /// Only that it has this trait of the model.
    Trait(Arc<Trait>),
    /// Only that it has some trait that is not the model's, as an operator does.
    Standard,
}

/// The kinds of `impl`, in order of precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Inherent,
    Trait,
    Blanket,
}

struct Member {
    /// `None` in a blanket `impl`.
    owner: Option<Owner>,
    precedence: Precedence,
    /// The trait, if it is one of the model's.
    implements: Option<Arc<Trait>>,
    item: Item,
}

impl Member {
    fn belongs_to(&self, owner: &Owner) -> bool {
        self.owner.as_ref().is_none_or(|own| own == owner)
    }

    fn is_seen(&self, via: &Via) -> bool {
        match (via, &self.implements) {
            (Via::Type, _) => true,
            (Via::Trait(wanted), own) => own.as_ref().is_some_and(|own| Arc::ptr_eq(own, wanted)),
            (Via::Standard, own) => own.is_none() && self.precedence != Precedence::Inherent,
        }
    }
}

pub struct Resolver<'p> {
    program: &'p Program,
    /// The items of every `impl`, by name.
    members: HashMap<Name, Vec<Member>>,
    /// The name of every item and import, so that most bindings need no search.
    globals: HashSet<&'p str>,
}

impl<'p> Resolver<'p> {
    pub fn new(program: &'p Program) -> Self {
        let globals = program.modules.iter().flat_map(|module| {
            let aliases = module.imports.iter().filter_map(|import| import.alias.as_deref());
            let values = module.items.iter().filter(|(_, item)| !matches!(item, Item::Function(_)));
            let variants = module.items.values().flat_map(|item| match item {
                Item::Adt(adt) => &adt.variants[..],
                _ => &[],
            });
            values.map(|(name, _)| &**name).chain(aliases).chain(variants.map(|it| &*it.name))
        });
        let mut resolver = Self { program, members: HashMap::new(), globals: globals.collect() };
        let mut members = HashMap::<_, Vec<_>>::new();
        for (index, module) in program.modules.iter().enumerate() {
            for block in &module.impls {
                let id = ModuleId(index);
                let owner =
                    (!block.is_blanket).then(|| resolver.owner(id, None, &block.context.this));
                let precedence = match (&owner, &block.implements) {
                    (None, _) => Precedence::Blanket,
                    (_, Some(_)) => Precedence::Trait,
                    (_, None) => Precedence::Inherent,
                };
                let implemented = block.implements.as_ref();
                let implements = match implemented.map(|t| resolver.path(id, None, &t.segments)) {
                    Some(Ok(Definition::Item(Item::Trait(own)))) => Some(own),
                    _ => None,
                };
                let mut items =
                    implements.as_ref().map(|it| it.defaults.clone()).unwrap_or_default();
                items.extend(block.items.clone());
                for (name, item) in items {
                    let (owner, implements) = (owner.clone(), implements.clone());
                    let member = Member { owner, precedence, implements, item };
                    members.entry(name).or_default().push(member);
                }
            }
        }
        resolver.members = members;
        resolver
    }

    /// Resolves a path written in `module`, inside an `impl` for `this`.
    pub fn path(&self, module: ModuleId, this: Option<&Owner>, path: &[Name]) -> Flow<Definition> {
        match (path, this) {
            ([first, rest @ ..], Some(this)) if &**first == "Self" => {
                self.descend(this.definition(), rest, 0)
            }
            _ => self.unalias(self.path_or_alias(module, path)?, 0),
        }
    }

    /// As [`Self::path`], but an alias at the end stays one.
    pub fn path_or_alias(&self, module: ModuleId, path: &[Name]) -> Flow<Definition> {
        self.path_from(module, path, 0)
    }

    /// Whether a pattern that is just this name compares, and binds nothing.
    pub fn is_constant(&self, module: ModuleId, name: &Name) -> bool {
        if !name.starts_with(char::is_uppercase) && !self.globals.contains(&**name) {
            return false;
        }
        match self.path(module, None, std::slice::from_ref(name)) {
            Ok(Definition::Item(Item::Const(_))) => true,
            Ok(Definition::Item(Item::Adt(adt))) => {
                matches!(&adt.variants[..], [only] if only.name == adt.name && only.fields.is_empty())
            }
            Ok(Definition::Variant(..)) => true,
            Ok(Definition::BuiltIn(path)) => library::constant(&path).is_some(),
            _ => false,
        }
    }

    pub fn owner(&self, module: ModuleId, this: Option<&Owner>, ty: &Type) -> Owner {
        match ty {
            Type::Reference { to, .. } => self.owner(module, this, to),
            Type::Named(path) => match self.path(module, this, &path.segments) {
                Ok(Definition::Item(Item::Adt(adt))) => Owner::Adt(adt),
                Ok(Definition::BuiltIn(path)) => Owner::built_in(last(&path)),
                _ => Owner::built_in(last(&path.segments)),
            },
            _ => Owner::built_in(built_in_name(ty).into()),
        }
    }

    /// The item called `name` in an `impl` for `owner`, unless a built-in one comes first. If there
    /// are several, the arguments of the call choose, with the receiver as the first.
    pub fn member(
        &self,
        owner: &Owner,
        name: &str,
        via: &Via,
        arguments: &[Value],
    ) -> Flow<Option<&Item>> {
        let Some(members) = self.members.get(name) else { return Ok(None) };
        let mut candidates = Vec::from_iter(members.iter().filter(|it| it.belongs_to(owner)));
        let is_built_in =
            matches!(owner, Owner::BuiltIn(ty) if library::methods(ty).any(|row| row.0 == name));
        let is_common = || library::common_methods().any(|row| row.0 == name);
        match via {
            Via::Trait(_) | Via::Standard if candidates.iter().any(|it| it.is_seen(via)) => {
                candidates.retain(|member| member.is_seen(via));
            }
            Via::Standard if is_common() => return Ok(None),
            _ if is_built_in => return Ok(None),
            _ => {}
        }
        let best = candidates.iter().map(|member| member.precedence).min();
        candidates.retain(|member| Some(member.precedence) == best);
        if candidates.len() > 1 && candidates.iter().any(|it| self.accepts(it, arguments)) {
            candidates.retain(|member| self.accepts(member, arguments));
        }
        only(&candidates, owner, name)
    }

    /// The `from` of the model's `impl From<..> for target` that takes `value`.
    pub fn conversion(&self, target: &Owner, value: &Value) -> Flow<Option<&Item>> {
        let members = self.members.get("from").into_iter().flatten();
        let candidates = members.filter(|member| {
            member.belongs_to(target)
                && member.is_seen(&Via::Standard)
                && self.accepts(member, std::slice::from_ref(value))
        });
        only(&Vec::from_iter(candidates), target, "from")
    }

    fn accepts(&self, member: &Member, arguments: &[Value]) -> bool {
        let Item::Function(function) = &member.item else { return true };
        let declared = function.code.parameters.iter().map(|(_, ty)| ty);
        let declared = declared.enumerate().map(|(at, ty)| match at {
            0 if function.takes_self => &function.context.this,
            _ => ty,
        });
        declared
            .zip(arguments)
            .all(|(ty, value)| self.fits(function, member.owner.as_ref(), ty, value))
    }

    /// Whether a value may have a type that `function` declares.
    fn fits(&self, function: &Function, this: Option<&Owner>, ty: &Type, value: &Value) -> bool {
        let fit = |ty: &Type, value: &Value| self.fits(function, this, ty, value);
        let mut generics = function.generics.iter().chain(&function.context.generics);
        match (ty, value.clone().load()) {
            (Type::Bounded { .. } | Type::Inferred | Type::Unknown, _) | (_, Value::Default) => {
                true
            }
            (Type::Named(path), _) if generics.any(|it| it.name == path.segments[0]) => true,
            (Type::Reference { to, .. }, value) => fit(to, &value),
            (Type::Int(declared), Value::Int(_, Some(own))) => *declared == own,
            (Type::Tuple(types), Value::Compound(Kind::Tuple, parts)) => {
                types.len() == parts.len() && types.iter().zip(&*parts).all(|(ty, it)| fit(ty, it))
            }
            (Type::List(item) | Type::Array(item), Value::Compound(Kind::List, items))
            | (Type::Option(item), Value::Compound(Kind::Option, items)) => {
                items.first().is_none_or(|first| fit(item, first))
            }
            (_, value) => self.owner(function.context.module, this, ty) == Owner::of(&value),
        }
    }

    pub fn member_names(&self, owner: &Owner) -> impl Iterator<Item = &str> {
        let members = self.members.iter();
        members.filter(|(_, all)| all.iter().any(|m| m.belongs_to(owner))).map(|(name, _)| &**name)
    }

    fn path_from(&self, module: ModuleId, path: &[Name], hops: usize) -> Flow<Definition> {
        let [first, rest @ ..] = path else { return Ok(Definition::Module(module)) };
        if &**first == "self" {
            return self.path_from(module, rest, hops);
        }
        let start = self.lookup(module, first, false, hops)?;
        self.descend(start.unwrap_or_else(|| Definition::BuiltIn(vec![first.clone()])), rest, hops)
    }

    fn lookup(
        &self,
        module: ModuleId,
        name: &Name,
        public_only: bool,
        hops: usize,
    ) -> Flow<Option<Definition>> {
        if hops > MAX_HOPS {
            fail!("`{name}` is defined in terms of itself");
        }
        let scope = &self.program.modules[module.0];
        if let Some(item) = scope.items.get(name)
            && (!public_only || scope.public.contains(name))
        {
            return Ok(Some(Definition::Item(item.clone())));
        }
        let imports = || scope.imports.iter().filter(|import| import.public || !public_only);
        if let Some(import) = imports().find(|import| import.alias.as_ref() == Some(name)) {
            return self.import(import, hops + 1).map(Some);
        }
        let globs = || imports().filter(|import| import.alias.is_none());
        // In `use Kind::*`, `Kind` is not itself among the variants that are imported.
        let is_local = |glob: &Import| glob.module == Some(module);
        let is_enum = globs().any(|glob| is_local(glob) && glob.path.first() == Some(name));
        for glob in globs().filter(|glob| !(is_enum && is_local(glob))) {
            let found = match self.import(glob, hops + 1)? {
                Definition::Module(library) => self.lookup(library, name, true, hops + 1)?,
                Definition::Item(Item::Adt(adt)) => variant(&adt, name),
                Definition::BuiltIn(mut path) => {
                    path.push(name.clone());
                    library::constant(&path).map(|_| Definition::BuiltIn(path))
                }
                _ => None,
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn import(&self, import: &Import, hops: usize) -> Flow<Definition> {
        match import.module {
            Some(module) => self.path_from(module, &import.path, hops),
            None => Ok(Definition::BuiltIn(import.path.clone())),
        }
    }

    fn unalias(&self, definition: Definition, hops: usize) -> Flow<Definition> {
        let Definition::Item(Item::Alias(alias)) = &definition else { return Ok(definition) };
        match &alias.ty {
            Type::Named(path) => {
                self.unalias(self.path_from(alias.module, &path.segments, hops + 1)?, hops + 1)
            }
            ty => Ok(Definition::BuiltIn(vec![built_in_name(ty).into()])),
        }
    }

    fn descend(&self, start: Definition, path: &[Name], hops: usize) -> Flow<Definition> {
        let [name, rest @ ..] = path else { return Ok(start) };
        let associated = |owner: Owner| -> Flow<_> {
            let mut own =
                self.members.get(name).into_iter().flatten().filter(|it| it.belongs_to(&owner));
            if &**name == "from"
                && own.clone().count() > 0
                && own.all(|it| it.is_seen(&Via::Standard))
            {
                return Ok(Some(Definition::Conversion(owner)));
            }
            let item = self.member(&owner, name, &Via::Type, &[])?.cloned();
            Ok(item.map(|item| Definition::Associated(item, owner)))
        };
        let next = match self.unalias(start, hops)? {
            Definition::Module(module) => return self.path_from(module, path, hops + 1),
            Definition::Item(Item::Adt(adt)) => match variant(&adt, name) {
                Some(variant) => variant,
                None => associated(Owner::Adt(adt.clone()))?
                    .unwrap_or_else(|| Definition::Derived(adt, name.clone())),
            },
            Definition::BuiltIn(prefix) => associated(Owner::built_in(last(&prefix)))?
                .unwrap_or_else(|| Definition::BuiltIn([prefix, vec![name.clone()]].concat())),
            Definition::Item(Item::Trait(own)) => Definition::OfTrait(own, name.clone()),
            _ => fail!("a model cannot tell which `{name}` this is\nhelp: name a concrete type"),
        };
        self.descend(next, rest, hops)
    }
}

fn only<'m>(candidates: &[&'m Member], owner: &Owner, name: &str) -> Flow<Option<&'m Item>> {
    if candidates.len() > 1 {
        fail!(
            "more than one `impl` gives `{}` a `{name}`, and a model cannot tell which this is\n\
             help: give them different names",
            owner.name()
        );
    }
    Ok(candidates.first().map(|member| &member.item))
}

fn variant(adt: &Arc<Adt>, name: &Name) -> Option<Definition> {
    let index = adt.variants.iter().position(|variant| variant.name == *name)?;
    Some(Definition::Variant(adt.clone(), index))
}

fn last(path: &[Name]) -> Name {
    path.last().cloned().unwrap_or_default()
}

/// The name of a type that is not named by a path.
fn built_in_name(ty: &Type) -> &'static str {
    match ty {
        Type::Int(ty) => ty.name,
        Type::Float => "f64",
        Type::List(_) | Type::Array(_) => "Vec",
        Type::Option(_) => "Option",
        Type::Tuple(_) => "{tuple}",
        Type::Tensor(_) => "Tensor",
        Type::Reference { to, .. } => built_in_name(to),
        Type::Named(_) | Type::Bounded { .. } | Type::Inferred | Type::Unknown => "{unknown}",
    }
}
