//! The places that hold values, which are what a mutable borrow refers to.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::value::{Kind, Value};
use super::{Flow, fail};

/// A variable or a temporary, or an element or a sub-slice some levels inside one.
#[derive(Clone)]
pub struct Place {
    root: Rc<RefCell<Value>>,
    path: Vec<usize>,
    /// The elements of the list at `path`, if this is a sub-slice of it.
    window: Option<Range<usize>>,
}

impl Place {
    pub fn new(value: Value) -> Self {
        Self { root: Rc::new(RefCell::new(value)), path: Vec::new(), window: None }
    }

    pub fn child(&self, index: usize) -> Self {
        let mut child = self.clone();
        child.path.push(child.window.take().map_or(index, |window| window.start + index));
        child
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        let offset = self.window.as_ref().map_or(0, |window| window.start);
        Self { window: Some(offset + range.start..offset + range.end), ..self }
    }

    pub fn is_slice(&self) -> bool {
        self.window.is_some()
    }

    /// The place that this one finally refers to.
    pub fn follow(self) -> Self {
        match self.whole() {
            Value::Ref(target) => target.follow(),
            _ => self,
        }
    }

    /// The place that `value` goes into: a borrow replaces a borrow, and not what that refers to.
    pub fn slot_for(self, value: &Value) -> Self {
        if matches!(value, Value::Ref(_)) { self } else { self.follow() }
    }

    /// The length of the list that is here, if one is.
    pub fn length(&self) -> Option<usize> {
        let Value::Compound(Kind::List, all) = self.whole() else { return None };
        Some(self.window.as_ref().map_or(all.len(), Range::len))
    }

    pub fn get(&self) -> Value {
        match (self.whole(), self.window.clone()) {
            (value, None) => value,
            (Value::Compound(_, all), Some(window)) if window.end <= all.len() => {
                Value::list(all[window].to_vec())
            }
            _ => Value::Failed,
        }
    }

    /// A path can dangle only in a program that the borrow checker is about to reject.
    fn whole(&self) -> Value {
        let root = self.root.borrow();
        let found = self.path.iter().try_fold(&*root, |value, index| match value {
            Value::Compound(_, elements) => elements.get(*index),
            _ => None,
        });
        found.cloned().unwrap_or(Value::Failed)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Value) -> Flow<T>) -> Flow<T> {
        let part = self.window.clone().map(|window| (window, self.get()));
        let mut root = self.root.borrow_mut();
        let found = self.path.iter().try_fold(&mut *root, |value, index| match value {
            Value::Compound(_, elements) => Rc::make_mut(elements).get_mut(*index),
            _ => None,
        });
        match (found, part) {
            (Some(value), None) => change(value),
            (Some(Value::Compound(_, all)), Some((window, mut part)))
                if window.end <= all.len() =>
            {
                let result = change(&mut part)?;
                let Value::Compound(_, part) = part else { return part.mismatch("a slice") };
                Rc::make_mut(all).splice(window, Rc::unwrap_or_clone(part));
                Ok(result)
            }
            _ => fail!("this borrow outlives what it refers to"),
        }
    }

    pub fn replace(&self, value: Value) -> Flow<Value> {
        self.update(|old| Ok(std::mem::replace(old, value)))
    }
}
