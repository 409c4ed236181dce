//! Finds what a path or a method name refers to.

use std::collections::HashMap;
use std::sync::Arc;

use super::value::{Kind, Value};
use super::{Flow, fail};
use crate::ast::{Adt, Import, Item, ModuleId, Name, Program, Type};

/// How many imports and aliases a name may pass through, which only a cycle exceeds.
const MAX_HOPS: usize = 16;

pub enum Definition {
    Item(Item),
    /// An item of an `impl` for this type.
    Associated(Item, Owner),
    Variant(Arc<Adt>, usize),
    /// `Type::name` where no `impl` has that name: something derived, or a mistake.
    Derived(Arc<Adt>, Name),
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
    item: Item,
}

impl Member {
    fn belongs_to(&self, owner: &Owner) -> bool {
        self.owner.as_ref().is_none_or(|own| own == owner)
    }
}

pub struct Resolver<'p> {
    program: &'p Program,
    /// The items of every `impl`, by name.
    members: HashMap<Name, Vec<Member>>,
}

impl<'p> Resolver<'p> {
    pub fn new(program: &'p Program) -> Self {
        let mut resolver = Self { program, members: HashMap::new() };
        let mut members = HashMap::<_, Vec<_>>::new();
        for (index, module) in program.modules.iter().enumerate() {
            for block in &module.impls {
                let id = ModuleId(index);
                let owner = block.target.as_ref().map(|ty| resolver.owner(id, None, ty));
                let precedence = match (&owner, &block.implements) {
                    (None, _) => Precedence::Blanket,
                    (_, Some(_)) => Precedence::Trait,
                    (_, None) => Precedence::Inherent,
                };
                let implemented = block.implements.as_ref();
                let mut items = match implemented.map(|t| resolver.path(id, None, &t.segments)) {
                    Some(Ok(Definition::Item(Item::Trait(t)))) => t.defaults.clone(),
                    _ => HashMap::new(),
                };
                items.extend(block.items.clone());
                for (name, item) in items {
                    let member = Member { owner: owner.clone(), precedence, item };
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
            _ => self.path_from(module, path, 0),
        }
    }

    pub fn owner(&self, module: ModuleId, this: Option<&Owner>, ty: &Type) -> Owner {
        let name = match ty {
            Type::Named(path) => match self.path(module, this, &path.segments) {
                Ok(Definition::Item(Item::Adt(adt))) => return Owner::Adt(adt),
                Ok(Definition::BuiltIn(path)) => return Owner::BuiltIn(last(&path)),
                _ => return Owner::BuiltIn(last(&path.segments)),
            },
            _ => built_in_name(ty),
        };
        Owner::BuiltIn(name.into())
    }

    /// The item called `name` in an `impl` for `owner`.
    pub fn member(&self, owner: &Owner, name: &str) -> Flow<Option<&Item>> {
        let Some(members) = self.members.get(name) else { return Ok(None) };
        let candidates = || members.iter().filter(|member| member.belongs_to(owner));
        let Some(best) = candidates().min_by_key(|member| member.precedence) else {
            return Ok(None);
        };
        if candidates().filter(|member| member.precedence == best.precedence).count() > 1 {
            fail!(
                "more than one `impl` gives `{}` a `{name}`, and choosing needs type inference\n\
                 help: give them different names",
                owner.name()
            );
        }
        Ok(Some(&best.item))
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
        match scope.items.get(name).filter(|_| !public_only || scope.public.contains(name)) {
            Some(Item::Alias(module, ty)) => {
                return Ok(Some(match &**ty {
                    Type::Named(path) => self.path_from(*module, &path.segments, hops + 1)?,
                    ty => Definition::BuiltIn(vec![built_in_name(ty).into()]),
                }));
            }
            Some(item) => return Ok(Some(Definition::Item(item.clone()))),
            None => {}
        }
        let imports = || scope.imports.iter().filter(|import| import.public || !public_only);
        if let Some(import) = imports().find(|import| import.alias.as_ref() == Some(name)) {
            return self.import(import, hops + 1).map(Some);
        }
        for glob in imports().filter(|import| import.alias.is_none()) {
            // In `use Kind::*`, `Kind` is not itself among the names imported.
            if glob.module == Some(module) && glob.path.first() == Some(name) {
                continue;
            }
            let found = match self.import(glob, hops + 1)? {
                Definition::Module(library) => self.lookup(library, name, true, hops + 1)?,
                Definition::Item(Item::Adt(adt)) => variant(&adt, name),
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

    fn descend(&self, start: Definition, path: &[Name], hops: usize) -> Flow<Definition> {
        let [name, rest @ ..] = path else { return Ok(start) };
        let associated = |owner: Owner| -> Flow<_> {
            let item = self.member(&owner, name)?.cloned();
            Ok(item.map(|item| Definition::Associated(item, owner)))
        };
        let next = match start {
            Definition::Module(module) => return self.path_from(module, path, hops + 1),
            Definition::Item(Item::Adt(adt)) => match variant(&adt, name) {
                Some(variant) => variant,
                None => associated(Owner::Adt(adt.clone()))?
                    .unwrap_or_else(|| Definition::Derived(adt, name.clone())),
            },
            Definition::BuiltIn(prefix) => associated(Owner::BuiltIn(last(&prefix)))?
                .unwrap_or_else(|| Definition::BuiltIn([prefix, vec![name.clone()]].concat())),
            Definition::Item(Item::Trait(_)) => {
                Definition::BuiltIn(vec!["{trait}".into(), name.clone()])
            }
            _ => fail!("finding `{name}` needs type inference\nhelp: name a concrete type"),
        };
        self.descend(next, rest, hops)
    }
}

fn variant(adt: &Arc<Adt>, name: &Name) -> Option<Definition> {
    let index = adt.variants.iter().position(|variant| variant.name == *name)?;
    Some(Definition::Variant(adt.clone(), index))
}

fn last(path: &[Name]) -> Name {
    path.last().cloned().unwrap_or_default()
}

/// The [`Value::type_name`] of the values of a type that is not named by a path.
fn built_in_name(ty: &Type) -> &'static str {
    match ty {
        Type::Int(_) => "{integer}",
        Type::Float => "f64",
        Type::List(_) | Type::Array(_) => "Vec",
        Type::Option(_) => "Option",
        Type::Tuple(_) => "{tuple}",
        Type::Tensor(_) => "Tensor",
        Type::Named(_) | Type::Unknown => "{unknown}",
    }
}
