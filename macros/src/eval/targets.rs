//! What an inferred type decides: the target of `into`, `collect`, `sum` and `default`, and the
//! width of a number. Where the type is unknown, the value waits for a declared one.

use std::rc::Rc;

use tensorweld_ir::{Dim, Grads, Tensor};

use super::infer::Ty;
use super::iter::Iter;
use super::resolve::{Owner, Via};
use super::value::{Kind, Value};
use super::{Evaluator, Flow, fail, library};
use crate::ast::{Item, Loc, Operator, Type};

impl Evaluator<'_> {
    /// Gives the value of the expression at `loc` what its type adds.
    pub(super) fn settle(&mut self, value: Value, loc: Loc) -> Flow<Value> {
        Ok(match (value, self.types.of(loc)) {
            // The 128 of `-128` fits only once it is negated.
            (Value::Int(value, None), Ty::Int(ty)) if ty.wrap(value) == value => {
                Value::Int(value, Some(*ty))
            }
            (Value::Float(value), Ty::Named("f32", _)) => Value::Float((value as f32).into()),
            (Value::Default, ty) => self.default_for(&ty.clone())?,
            (value, _) => value,
        })
    }

    fn default_for(&mut self, ty: &Ty) -> Flow<Value> {
        Ok(match ty {
            Ty::Int(ty) => Value::Int(0, Some(*ty)),
            Ty::Adt(adt, _) => self.default_of_adt(adt)?,
            Ty::Named("f64" | "f32", _) => Value::Float(0.0),
            Ty::Named("bool", _) => Value::Bool(false),
            Ty::Named("str", _) => Value::Str("".into()),
            Ty::Named("Option", _) => None::<Value>.into(),
            Ty::Named("Grads", _) => Grads::default().into(),
            Ty::Named("Tuple", parts) => Value::tuple(
                parts.iter().map(|part| self.default_for(part)).collect::<Flow<Vec<_>>>()?,
            ),
            // A list may be an array, of a length that only its declaration has.
            _ => Value::Default,
        })
    }

    /// `value.into()`.
    pub(super) fn convert(&mut self, value: Value, target: &Ty) -> Flow<Value> {
        if let Some(owner) = target.owner()
            && let Some(converted) = self.convert_by_impl(&value, &owner)?
        {
            return Ok(converted);
        }
        let is_option = |ty: &Ty| ty.arguments("Option").is_some();
        Ok(match (value, target) {
            (value @ Value::Compound(Kind::Option, _), Ty::Named("Option", item))
                if !is_option(&item[0]) =>
            {
                value
            }
            (value @ Value::Compound(Kind::Option, _), Ty::Named("Option", _)) => {
                return cannot_convert(&value);
            }
            (value, Ty::Named("Option", _)) => Some(value).into(),
            (value @ (Value::Int(..) | Value::Bool(_)), Ty::Int(ty)) => {
                value.cast(&Type::Int(*ty))?
            }
            (Value::Bool(value), Ty::Named("f64", _)) => Value::Float(value.into()),
            (value @ Value::Int(..), Ty::Named("f64", _)) => value.cast(&Type::Float)?,
            (value @ Value::Int(..), Ty::Named("Dim", _)) => value.get::<Dim>()?.into(),
            (Value::Compound(Kind::Tuple, parts), Ty::Named("Vec", _)) => {
                Value::Compound(Kind::List, parts)
            }
            (Value::Compound(Kind::List, parts), Ty::Named("Tuple", _)) => {
                Value::Compound(Kind::Tuple, parts)
            }
            (value, _) if target.owner() == Some(Owner::of(&value)) => value,
            (value @ Value::Compound(Kind::Adt(..), _), _) | (value, Ty::Adt(..)) => {
                return cannot_convert(&value);
            }
            (_, Ty::Named(name, _)) if is_absent(name) => return absent(name),
            (Value::Int(value, _), _) => Value::Int(value, None),
            (value, _) => value,
        })
    }

    /// `Target::from(value)`, where the model has an `impl` of `From` for the target.
    pub(super) fn convert_to(&mut self, value: Value, target: &Owner) -> Flow<Value> {
        match (self.convert_by_impl(&value, target)?, target) {
            (Some(converted), _) => Ok(converted),
            (None, Owner::BuiltIn(name))
                if let Some((_, from)) = library::functions(name).find(|row| row.0 == "from") =>
            {
                from(self, vec![value])
            }
            _ if Owner::of(&value) == *target => Ok(value),
            _ => fail!("no `impl` converts `{}` into `{}`", value.type_name(), target.name()),
        }
    }

    fn convert_by_impl(&mut self, value: &Value, target: &Owner) -> Flow<Option<Value>> {
        let Some(Item::Function(from)) = self.resolver.conversion(target, value)?.cloned() else {
            return Ok(None);
        };
        self.apply(&from, Some(target.clone()), vec![value.clone()]).map(Some)
    }

    pub(super) fn collect(&mut self, items: &Iter, target: &Ty) -> Flow<Value> {
        Ok(match target {
            Ty::Adt(..) => self.consume_by_impl(items, target, "from_iter")?,
            Ty::Named("Tuple", targets) if !targets.is_empty() => self.unzip(items, targets)?,
            Ty::Named("Tuple", _) => items.collect(self).map(drop)?.into(),
            Ty::Named("Option", target) => {
                let mut present = Vec::new();
                while let Some(item) = items.next(self)? {
                    let Some(item) = item.get()? else { return Ok(None::<Value>.into()) };
                    present.push(item);
                }
                Some(self.collect(&Iter::over(present), &target[0])?).into()
            }
            Ty::Named("str", _) => {
                let text = String::from_iter(items.collect(self)?.iter().map(|it| it.show(false)));
                self.spend(text.len()).map(|()| text)?.into()
            }
            Ty::Named("Grads", _) => {
                Value::Grads(Value::list(items.collect(self)?).get::<Rc<Grads>>()?)
            }
            Ty::Named(name, _) if is_absent(name) => return absent(name),
            _ => items.collect(self)?.into(),
        })
    }

    /// Collects each element of the items, which are tuples, into a collection of its own.
    pub(super) fn unzip(&mut self, items: &Iter, targets: &[Ty]) -> Flow<Value> {
        let mut columns = vec![Vec::new(); targets.len()];
        while let Some(item) = items.next(self)? {
            columns.iter_mut().zip(item.get::<Vec<Value>>()?).for_each(|(all, it)| all.push(it));
        }
        self.collect_each(columns, targets)
    }

    pub(super) fn collect_each(
        &mut self,
        lists: impl IntoIterator<Item = Vec<Value>>,
        targets: &[Ty],
    ) -> Flow<Value> {
        let each =
            lists.into_iter().zip(targets).map(|(list, ty)| self.collect(&Iter::over(list), ty));
        each.collect::<Flow<Vec<_>>>().map(Value::tuple)
    }

    /// A sum or a product.
    pub(super) fn total(&mut self, items: &Iter, operator: Operator, target: &Ty) -> Flow<Value> {
        let is_sum = operator == Operator::Add;
        if let Ty::Adt(..) = target {
            return self.consume_by_impl(items, target, if is_sum { "sum" } else { "product" });
        }
        let total = items.reduce(self, |this, a, b| this.binary(operator, a, b))?;
        Ok(match (total, target) {
            (Some(total), _) => total.load(),
            (None, Ty::Named("Tensor", _)) => std::iter::empty().sum::<Tensor>().into(),
            (None, Ty::Named("f64", _)) => Value::Float(if is_sum { -0.0 } else { 1.0 }),
            (None, _) => Value::Int((!is_sum).into(), None),
        })
    }

    /// Passes the items to the model's `impl` of `FromIterator`, `Sum` or `Product`.
    fn consume_by_impl(&mut self, items: &Iter, target: &Ty, name: &str) -> Flow<Value> {
        if let Some(owner) = target.owner()
            && let Some(Item::Function(function)) =
                self.resolver.member(&owner, name, &Via::Standard, &[])?.cloned()
        {
            return self.apply(&function, Some(owner), vec![items.clone().into()]);
        }
        fail!("no `impl` in this model or its libraries gives this type a `{name}`")
    }
}

fn cannot_convert<T>(value: &Value) -> Flow<T> {
    fail!(
        "a model cannot tell what this `{}` converts into\nhelp: write `Target::from(..)`",
        value.type_name()
    )
}

/// Whether this is a type of the standard library for which the evaluator has no values.
fn is_absent(name: &str) -> bool {
    matches!(name, "HashSet" | "BTreeSet" | "HashMap" | "BTreeMap" | "BinaryHeap" | "Result")
}

fn absent<T>(name: &str) -> Flow<T> {
    fail!("a model cannot contain a `{name}`\nhelp: use a `Vec` or an `Option`")
}
