//! Lets the `Tensor` API take groups of tensors, and call the model's closures.

use std::rc::Rc;

use tensorweld_ir::{Tensor, Tensors};

use super::convert::FromValue;
use crate::eval::value::{Kind, Value};
use crate::eval::{Evaluator, Exit, Flow};

/// A tensor, or tuples, lists and options of them.
#[derive(Clone)]
pub struct Group(Value);

const POISON: Group = Group(Value::Tensor(Tensor::POISON));

impl FromValue for Group {
    fn from_value(value: Value) -> Flow<Self> {
        match value.load() {
            Value::Compound(kind @ (Kind::Tuple | Kind::List | Kind::Option), parts) => {
                let parts = parts.iter().map(|part| Ok(part.clone().get::<Self>()?.0));
                Ok(Self(Value::Compound(kind, Rc::new(parts.collect::<Flow<_>>()?))))
            }
            other => Ok(Self(other.get::<Tensor>()?.into())),
        }
    }
}

impl From<Group> for Value {
    fn from(group: Group) -> Self {
        group.0
    }
}

impl Tensors for Group {
    fn map_tensors(self, map: &mut dyn FnMut(Tensor) -> Tensor) -> Self {
        Self(match self.0 {
            Value::Tensor(tensor) => map(tensor).into(),
            Value::Compound(kind, parts) => {
                let parts = parts.iter().map(|part| Self(part.clone()).map_tensors(map).0);
                Value::Compound(kind, Rc::new(parts.collect()))
            }
            other => other,
        })
    }
}

/// Calls closures for an operation that cannot be told of their errors.
pub struct Callback<'e, 'p> {
    evaluator: &'e mut Evaluator<'p>,
    exit: Option<Exit>,
}

impl Callback<'_, '_> {
    /// The closure's result, or poison if it failed.
    pub fn call(&mut self, closure: &Value, arguments: Vec<Value>) -> Group {
        self.attempt(closure, arguments).unwrap_or(POISON)
    }

    pub fn call_for_tensor(&mut self, closure: &Value, argument: Tensor) -> Tensor {
        self.attempt(closure, vec![argument.into()]).unwrap_or(Tensor::POISON)
    }

    pub fn call_for_pair(&mut self, closure: &Value, arguments: Vec<Value>) -> (Group, Group) {
        self.attempt(closure, arguments).unwrap_or((POISON, POISON))
    }

    pub fn run(&mut self, closure: &Value) {
        self.attempt::<Value>(closure, Vec::new());
    }

    fn attempt<T: FromValue>(&mut self, closure: &Value, arguments: Vec<Value>) -> Option<T> {
        let result = self.evaluator.call(closure, arguments).and_then(Value::get);
        self.evaluator.stamp();
        result.map_err(|exit| self.exit = Some(exit)).ok()
    }
}

impl Evaluator<'_> {
    pub(super) fn calling_back<T>(
        &mut self,
        operation: impl FnOnce(&mut Callback) -> T,
    ) -> Flow<T> {
        let mut callback = Callback { evaluator: self, exit: None };
        let result = operation(&mut callback);
        callback.exit.map_or(Ok(result), Err)
    }
}
