//! Iterator adaptors and consumers.

use std::cmp::Ordering;

use crate::ast::Operator;
use crate::eval::infer::Ty;
use crate::eval::iter::Iter;
use crate::eval::value::{Range, Value};
use crate::eval::{Evaluator, Flow, fail};

impl Evaluator<'_> {
    /// Calls a predicate.
    pub(super) fn holds(&mut self, test: &Value, item: Value) -> Flow<bool> {
        self.call(test, vec![item])?.get()
    }
}

table!(RANGE for Range, |evaluator, range| {
    contains(value: i128);
    is_empty() => range.start.zip(range.end).is_some_and(|(start, end)| start >= end);
    len() => Iter::counting(range)?.collect(evaluator)?.len();
});

table!(ITERATOR for Iter, |evaluator, items| {
    into_iter() => items;
    by_ref() => items;
    copied() => map_natively(items, Value::load);
    cloned() => map_natively(items, Value::load);
    enumerate() => {
        let mut indices = 0_usize..;
        map_natively(items, move |item| (indices.next().unwrap_or_default(), item).into())
    };
    map(map: Value) => Iter::calling(move |evaluator| {
        items.next(evaluator)?.map(|item| evaluator.call(&map, vec![item])).transpose()
    });
    filter(test: Value) => Iter::calling(move |evaluator| find(&items, evaluator, &test));
    filter_map(map: Value) => Iter::calling(move |evaluator| find_map(&items, evaluator, &map));
    flat_map(map: Value) => items.flatten(Some(map));
    flatten() => items.flatten(None);
    rev() => items.rev(evaluator)?;
    zip(others: Iter) => Iter::adapting(&[&items.clone(), &others.clone()], move |evaluator| {
        let Some(item) = items.next(evaluator)? else { return Ok(None) };
        Ok(others.next(evaluator)?.map(|other| (item, other).into()))
    });
    chain(others: Iter) => Iter::adapting(&[&items.clone(), &others.clone()], move |evaluator| {
        items.next(evaluator)?.map_or_else(|| others.next(evaluator), |item| Ok(Some(item)))
    });
    take(count: usize) => {
        let mut turns = 0..count;
        Iter::adapting(&[&items.clone()], move |evaluator| {
            turns.next().map_or(Ok(None), |_| items.next(evaluator))
        })
    };
    skip(count: usize) => stride(items, count, 0);
    step_by(step: usize) => match step.checked_sub(1) {
        Some(between) => stride(items, 0, between),
        None => fail!("a step must not be zero"),
    };
    cycle() => Iter::over(items.replayable(evaluator, "cycle")?.into_iter().cycle());
    skip_while(test: Value) => {
        let mut skipping = true;
        Iter::calling(move |evaluator| items.find_map(evaluator, |evaluator, item| {
            skipping = skipping && evaluator.holds(&test, item.clone())?;
            Ok((!skipping).then_some(item))
        }))
    };
    take_while(test: Value) => {
        let mut going = true;
        Iter::calling(move |evaluator| {
            let Some(item) = going.then(|| items.next(evaluator)).transpose()?.flatten() else {
                return Ok(None);
            };
            going = evaluator.holds(&test, item.clone())?;
            Ok(going.then_some(item))
        })
    };

    next() => items.next(evaluator)?;
    nth(index: usize) => items.nth(evaluator, index)?;
    last() => items.collect(evaluator)?.pop();
    count() => items.collect(evaluator)?.len();
    collect() => evaluator.collect(&items, &evaluator.result_type.clone())?;
    unzip() => evaluator.unzip(&items, &sides(evaluator))?;
    partition(test: Value) => {
        let (types, mut parts) = (sides(evaluator), [vec![], vec![]]);
        while let Some(item) = items.next(evaluator)? {
            parts[usize::from(!evaluator.holds(&test, item.clone())?)].push(item);
        }
        evaluator.collect_each(parts, &types)?
    };
    for_each(body: Value) =>
        items.fold(evaluator, (), |evaluator, (), item| evaluator.call(&body, vec![item]).map(drop))?;
    fold(start: Value, add: Value) =>
        items.fold(evaluator, start, |evaluator, total, item| evaluator.call(&add, vec![total, item]))?;
    reduce(add: Value) =>
        items.reduce(evaluator, |evaluator, total, item| evaluator.call(&add, vec![total, item]))?;
    sum() => evaluator.total(&items, Operator::Add, &evaluator.result_type.clone())?;
    product() => evaluator.total(&items, Operator::Mul, &evaluator.result_type.clone())?;
    min() => items.reduce(evaluator, |_, a, b| Ok(if is_greater(&a, &b)? { b } else { a }))?;
    max() => items.reduce(evaluator, |_, a, b| Ok(if is_greater(&a, &b)? { a } else { b }))?;
    find(test: Value) => find(&items, evaluator, &test)?;
    find_map(map: Value) => find_map(&items, evaluator, &map)?;
    any(test: Value) => position(&items, evaluator, &test, true)?.is_some();
    all(test: Value) => position(&items, evaluator, &test, false)?.is_none();
    position(test: Value) => position(&items, evaluator, &test, true)?;
});

table!(FREE in Iter, |evaluator| {
    empty() => Iter::over([]);
    once(item: Value) => Iter::over([item]);
    repeat(item: Value) => Iter::over(std::iter::repeat(item));
    repeat_n(item: Value, count: usize) => Iter::over(std::iter::repeat_n(item, count));
    repeat_with(make: Value) => Iter::calling(move |evaluator| evaluator.call(&make, vec![]).map(Some));
});

fn map_natively(items: Iter, mut map: impl FnMut(Value) -> Value + 'static) -> Iter {
    Iter::adapting(&[&items.clone()], move |evaluator| Ok(items.next(evaluator)?.map(&mut map)))
}

/// Skips `first` items before the first that it yields, and `between` before each other.
fn stride(items: Iter, mut first: usize, between: usize) -> Iter {
    Iter::adapting(&[&items.clone()], move |evaluator| {
        items.nth(evaluator, std::mem::replace(&mut first, between))
    })
}

fn find(items: &Iter, evaluator: &mut Evaluator, test: &Value) -> Flow<Option<Value>> {
    items.find_map(evaluator, |evaluator, item| {
        Ok(evaluator.holds(test, item.clone())?.then_some(item))
    })
}

fn find_map(items: &Iter, evaluator: &mut Evaluator, map: &Value) -> Flow<Option<Value>> {
    items.find_map(evaluator, |evaluator, item| evaluator.call(map, vec![item])?.get())
}

/// The index of the first item for which `test` gives `wanted`.
fn position(
    items: &Iter,
    evaluator: &mut Evaluator,
    test: &Value,
    wanted: bool,
) -> Flow<Option<usize>> {
    let mut indices = 0..;
    items.find_map(evaluator, |evaluator, item| {
        let found = evaluator.holds(test, item)? == wanted;
        Ok(indices.next().filter(|_| found))
    })
}

/// The types of the two collections that the method being called gives.
fn sides(evaluator: &Evaluator) -> Vec<Ty> {
    evaluator.result_type.arguments("Tuple").map_or_else(|| vec![Ty::Unknown; 2], <[Ty]>::to_vec)
}

fn is_greater(a: &Value, b: &Value) -> Flow<bool> {
    Ok(a.compare(b)? == Some(Ordering::Greater))
}
