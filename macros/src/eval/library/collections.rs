//! Lists, options, strings, and what every value can do.

use std::rc::Rc;

use super::convert::FromValue;
use crate::ast::Name;
use crate::eval::iter::Iter;
use crate::eval::place::Place;
use crate::eval::value::Value;
use crate::eval::{Flow, copies, fail};

/// A list or an option, which is a list of at most one.
struct Elements {
    /// The receiver as written, which may itself hold a mutable borrow.
    receiver: Place,
}

impl FromValue for Elements {
    fn from_value(value: Value) -> Flow<Self> {
        match value {
            Value::Ref(receiver) => Ok(Self { receiver }),
            value => Ok(Self { receiver: Place::new(value) }),
        }
    }
}

impl Elements {
    fn all(&self) -> Rc<Vec<Value>> {
        match self.receiver.get().load() {
            Value::Compound(_, elements) => elements,
            _ => Rc::default(),
        }
    }

    fn len(&self) -> usize {
        self.all().len()
    }

    fn at(&self, index: usize) -> Option<Value> {
        self.all().get(index).cloned()
    }

    fn borrow_at(&self, index: usize) -> Option<Place> {
        (index < self.len()).then(|| self.receiver.clone().follow().child(index))
    }

    fn borrow_all(&self) -> Iter {
        let list = self.receiver.clone().follow();
        Iter::over((0..self.len()).map(move |at| Value::Ref(list.child(at))))
    }

    fn change<T>(&self, change: impl FnOnce(&mut Vec<Value>) -> T) -> Flow<T> {
        self.receiver.clone().follow().update(|value| match value {
            Value::Compound(_, elements) => Ok(change(Rc::make_mut(elements))),
            other => other.mismatch("a list"),
        })
    }

    /// A change that moves every element.
    fn shift<T>(&self, change: impl FnOnce(&mut Vec<Value>) -> T) -> Flow<T> {
        copies::note(self.len());
        self.change(change)
    }

    /// Checks that `index` is below the length plus `slack`.
    fn check(&self, index: usize, slack: usize) -> Flow<()> {
        if index >= self.len() + slack {
            fail!("index {index} is out of bounds for a length of {}", self.len());
        }
        Ok(())
    }

    /// Runs of `size` elements, or of what is left, that start at each of `starts`.
    fn pieces(&self, size: usize, starts: impl Iterator<Item = usize> + 'static) -> Flow<Iter> {
        if size == 0 {
            fail!("the size of a piece must not be zero");
        }
        let all = self.all();
        Ok(Iter::over(
            starts.map(move |at| Value::list(all[at..].iter().take(size).cloned().collect())),
        ))
    }

    fn unwrap(&self, message: &str) -> Flow<Value> {
        self.at(0).ok_or_else(|| message.to_owned().into())
    }
}

table!(LIST for Elements, |evaluator, list| {
    len();
    is_empty() => list.len() == 0;
    get(index: usize) => list.at(index);
    get_mut(index: usize) => list.borrow_at(index);
    first() => list.at(0);
    first_mut() => list.borrow_at(0);
    last() => list.at(list.len().wrapping_sub(1));
    last_mut() => list.borrow_at(list.len().wrapping_sub(1));
    contains(wanted: Value) => Iter::over(list.all().to_vec())
        .find_map(evaluator, |_, item| Ok(item.equals(&wanted)?.then_some(())))?
        .is_some();
    to_vec() => list.all().to_vec();
    as_slice() => list.all().to_vec();
    concat() => Iter::over(list.all().to_vec()).flatten(None).collect(evaluator)?;
    split_at(at: usize) => {
        list.check(at, 1)?;
        (list.all()[..at].to_vec(), list.all()[at..].to_vec())
    };
    split_first() => list.all().split_first().map(|(one, rest)| (one.clone(), rest.to_vec()));
    split_last() => list.all().split_last().map(|(one, rest)| (one.clone(), rest.to_vec()));
    map(map: Value) => list.all()
        .iter()
        .map(|item| evaluator.call(&map, vec![item.clone()]))
        .collect::<Flow<Vec<_>>>()?;

    iter() => Iter::over(list.all().to_vec());
    iter_mut() => list.borrow_all();
    into_iter() => list.receiver.get().get::<Iter>()?;
    chunks(size: usize) => list.pieces(size, (0..list.len()).step_by(size.max(1)))?;
    windows(size: usize) => list.pieces(size, 0..(list.len() + 1).saturating_sub(size))?;

    push(item: Value) => list.change(|all| all.push(item))?;
    pop() => list.change(Vec::pop)?;
    insert(at: usize, item: Value) => list.check(at, 1).and_then(|()| list.shift(|all| all.insert(at, item)))?;
    remove(at: usize) => list.check(at, 0).and_then(|()| list.shift(|all| all.remove(at)))?;
    swap(a: usize, b: usize) => list.check(a.max(b), 0).and_then(|()| list.change(|all| all.swap(a, b)))?;
    reverse() => list.shift(|all| all.reverse())?;
    truncate(length: usize) => list.change(|all| all.truncate(length))?;
    append(other: Elements) => other.change(std::mem::take).and_then(|items| list.change(|all| all.extend(items)))?;
    split_off(at: usize) => list.check(at, 1).and_then(|()| list.change(|all| all.split_off(at)))?;
    resize(length: usize, item: Value) => evaluator.spend(length).and_then(|()| list.change(|all| all.resize(length, item)))?;
    retain(test: Value) => {
        let mut kept = Vec::new();
        for item in list.all().iter() {
            kept.extend(evaluator.holds(&test, item.clone())?.then(|| item.clone()));
        }
        list.change(|all| *all = kept)?
    };
    clear() => list.change(Vec::clear)?;
    extend(items: Iter) => items.collect(evaluator).and_then(|items| list.change(|all| all.extend(items)))?;
    extend_from_slice(items: Vec<Value>) => list.change(|all| all.extend(items))?;
});

table!(OPTION for Elements, |evaluator, option| {
    is_some() => option.len() == 1;
    is_none() => option.len() == 0;
    unwrap() => option.unwrap("called `unwrap` on `None`")?;
    expect(message: Name) => option.unwrap(&message)?;
    unwrap_or(default: Value) => option.at(0).unwrap_or(default);
    unwrap_or_else(make: Value) => option.at(0).map_or_else(|| evaluator.call(&make, vec![]), Ok)?;
    map(map: Value) => option.at(0).map(|item| evaluator.call(&map, vec![item])).transpose()?;
    map_or(default: Value, map: Value) =>
        option.at(0).map_or(Ok(default), |item| evaluator.call(&map, vec![item]))?;
    map_or_else(make: Value, map: Value) => match option.at(0) {
        Some(item) => evaluator.call(&map, vec![item])?,
        None => evaluator.call(&make, vec![])?,
    };
    and_then(map: Value) =>
        option.at(0).map_or(Ok(None::<Value>.into()), |item| evaluator.call(&map, vec![item]))?;
    is_some_and(test: Value) => option.at(0).map_or(Ok(false), |item| evaluator.holds(&test, item))?;
    is_none_or(test: Value) => option.at(0).map_or(Ok(true), |item| evaluator.holds(&test, item))?;
    filter(test: Value) => match option.at(0) {
        Some(item) => evaluator.holds(&test, item.clone())?.then_some(item),
        None => None,
    };
    or(other: Option<Value>) => option.at(0).or(other);
    zip(other: Option<Value>) => option.at(0).zip(other);
    as_ref() => option.at(0);
    as_deref() => option.at(0);
    as_mut() => option.borrow_at(0);
    copied() => option.at(0).map(Value::load);
    cloned() => option.at(0).map(Value::load);
    take() => option.change(Vec::pop)?;
    replace(item: Value) => option.change(|all| std::mem::replace(all, vec![item]).pop())?;
    iter() => Iter::over(option.at(0));
    iter_mut() => option.borrow_all();
    into_iter() => option.receiver.get().get::<Iter>()?;
});

table!(STR for Name, |evaluator, text| {
    len();
    is_empty();
    as_str() => text.to_string();
    contains(part: Name) => text.contains(&*part);
    starts_with(part: Name) => text.starts_with(&*part);
    ends_with(part: Name) => text.ends_with(&*part);
});

table!(ANY for Value, |evaluator, value| {
    clone() => duplicate(value)?;
    to_owned() => duplicate(value)?;
    to_string() => value.show(false);
    as_ref() => value.load();
    into() => evaluator.convert(value.load(), &evaluator.result_type.clone())?;
});

fn duplicate(value: Value) -> Flow<Value> {
    match value.load() {
        Value::Iter(_) => fail!("a model cannot clone an iterator\nhelp: `collect` it first"),
        value => Ok(value.by_value()),
    }
}

table!(FREE in Value, |evaluator| {
    Some(value: Value) => Some(value);
    default() => Value::Default;
    drop(value: Value) => ();
    replace(place: Place, value: Value) => place.slot_for(&value).replace(value)?;
    swap(a: Place, b: Place) => {
        let (a, b) = (a.clone().slot_for(&b.get()), b.slot_for(&a.get()));
        b.replace(a.replace(b.get())?).map(drop)?
    };
});

table!(NEW_LIST in Vec<Value>, |evaluator| {
    new();
    with_capacity(capacity: usize) => Vec::<Value>::new();
    from(items: Vec<Value>) => items;
    from_iter(items: Iter) => items.collect(evaluator)?;
});

table!(NEW_STRING in String, |evaluator| {
    new();
    from(text: Name) => text.to_string();
});

table!(NEW_BOX in Value, |evaluator| {
    new(value: Value) => value;
});
