//! What happens where a value meets a declared type.
//!
//! Declarations check `Tensor![..]` shapes. Where inference did not reach, they also finish what
//! `into`, `collect` and `default` began, and give integers their range.

use std::rc::Rc;
use std::sync::Arc;

use tensorweld_ir::{Dim, Grads};

use super::resolve::{Owner, Via};
use super::value::{Kind, Value};
use super::{Evaluator, Flow, Frame, fail};
use crate::ast::{Adt, Item, TensorType, Type};

impl Evaluator<'_> {
    pub(super) fn coerce(&mut self, value: Value, ty: &Type) -> Flow<Value> {
        Ok(match (value, ty) {
            (value, Type::Reference { to, mutable: false }) => self.coerce(value.load(), to)?,
            (value, Type::Bounded { .. } | Type::Inferred | Type::Unknown)
            | (value @ Value::Ref(_), _) => value,
            (value, Type::Reference { to, .. }) => self.coerce(value, to)?,
            (Value::Default, _) => self.default_of(ty)?,
            (Value::Int(value, _), Type::Int(ty)) => Value::int(Some(value), Some(*ty))?,
            (value @ Value::Bool(_), Type::Int(_)) | (value @ Value::Int(..), Type::Float) => {
                value.cast(ty)?
            }
            (Value::Tensor(tensor), Type::Tensor(declared)) => {
                let dims = self.dims(declared)?;
                self.stamp();
                super::library::check_tensor(tensor, declared.dtype, &dims)?;
                Value::Tensor(tensor)
            }
            (Value::Compound(Kind::Tuple, elements), Type::Tuple(types))
                if elements.len() == types.len() =>
            {
                Value::Compound(Kind::Tuple, self.coerce_each(&elements, types)?)
            }
            (Value::Compound(kind @ Kind::List, elements), Type::List(ty) | Type::Array(ty))
            | (Value::Compound(kind @ Kind::Option, elements), Type::Option(ty)) => {
                Value::Compound(kind, self.coerce_each(&elements, std::iter::repeat(&**ty))?)
            }
            (value, Type::Option(_)) => return value.mismatch("`Some(..)` or `None`"),
            (value @ (Value::Int(..) | Value::Compound(Kind::List, _)), Type::Named(_)) => {
                match self.owner(ty) {
                    Owner::BuiltIn(name) if &*name == "Dim" => value.get::<Dim>()?.into(),
                    Owner::BuiltIn(name) if &*name == "Grads" => {
                        Value::Grads(value.get::<Rc<Grads>>()?)
                    }
                    Owner::BuiltIn(_) => value,
                    Owner::Adt(adt) => return value.mismatch(&format!("`{}`", adt.name)),
                }
            }
            (value, _) => value,
        })
    }

    fn coerce_each<'t>(
        &mut self,
        values: &[Value],
        types: impl IntoIterator<Item = &'t Type>,
    ) -> Flow<Rc<Vec<Value>>> {
        self.spend(values.len())?;
        let coerced = values.iter().zip(types).map(|(value, ty)| self.coerce(value.clone(), ty));
        coerced.collect::<Flow<_>>().map(Rc::new)
    }

    pub(super) fn dims(&mut self, ty: &TensorType) -> Flow<Vec<Dim>> {
        let dims = ty.dims.iter().map(|dim| {
            let value = self.eval(dim)?.get();
            self.locate(value, dim.loc)
        });
        dims.collect()
    }

    fn owner(&self, ty: &Type) -> Owner {
        self.resolver.owner(self.frame.module, self.frame.this.as_ref(), ty)
    }

    /// Builds a struct or a variant from the values of its fields.
    pub(super) fn instantiate(
        &mut self,
        adt: &Arc<Adt>,
        variant: usize,
        values: Vec<Value>,
    ) -> Flow<Value> {
        let declared = &adt.variants[variant];
        if values.len() != declared.fields.len() {
            fail!("wrong number of fields for `{}`", declared.name);
        }
        let frame =
            Frame { module: adt.module, this: Some(Owner::Adt(adt.clone())), locals: vec![] };
        let types = declared.fields.iter().map(|(_, ty)| ty);
        let fields = self.enter(frame, |this| this.coerce_each(&values, types))?;
        Ok(Value::Compound(Kind::Adt(adt.clone(), variant), fields))
    }

    pub(super) fn default_of_adt(&mut self, adt: &Arc<Adt>) -> Flow<Value> {
        let owner = Owner::Adt(adt.clone());
        if let Some(Item::Function(function)) =
            self.resolver.member(&owner, "default", &Via::Standard, &[])?.cloned()
        {
            return self.apply(&function, Some(owner), Vec::new());
        }
        let Some(variant) = adt.default else { fail!("`{}` has no default", adt.name) };
        self.instantiate(adt, variant, vec![Value::Default; adt.variants[variant].fields.len()])
    }

    fn default_of(&mut self, ty: &Type) -> Flow<Value> {
        Ok(match ty {
            Type::Int(ty) => Value::Int(0, Some(*ty)),
            Type::Float => Value::Float(0.0),
            Type::List(_) => Value::list(Vec::new()),
            Type::Array(_) => fail!("a model cannot default an array\nhelp: write its elements"),
            Type::Option(_) => None::<Value>.into(),
            Type::Tuple(types) => {
                self.coerce(Value::tuple(vec![Value::Default; types.len()]), ty)?
            }
            _ => match self.owner(ty) {
                Owner::Adt(adt) => self.default_of_adt(&adt)?,
                Owner::BuiltIn(name) if &*name == "bool" => Value::Bool(false),
                Owner::BuiltIn(name) if &*name == "str" => Value::Str("".into()),
                Owner::BuiltIn(name) => fail!("a model cannot tell the default of `{name}`"),
            },
        })
    }
}
