//! Iterators. They are lazy, as Rust's are, because the order of effects is the order of the graph.

use std::cell::RefCell;
use std::rc::Rc;

use super::value::{Range, Value};
use super::{Evaluator, Flow, fail};

type Step = dyn FnMut(&mut Evaluator) -> Flow<Option<Value>>;

#[derive(Clone)]
pub struct Iter {
    step: Rc<RefCell<Step>>,
    /// Whether advancing runs the model's code, so that the order in which it happens shows.
    has_effects: bool,
}

impl Iter {
    /// An iterator that calls a closure of the model.
    pub fn calling(step: impl FnMut(&mut Evaluator) -> Flow<Option<Value>> + 'static) -> Self {
        Self { step: Rc::new(RefCell::new(step)), has_effects: true }
    }

    /// An iterator that only rearranges what `sources` yield.
    pub fn adapting(
        sources: &[&Self],
        step: impl FnMut(&mut Evaluator) -> Flow<Option<Value>> + 'static,
    ) -> Self {
        Self { has_effects: sources.iter().any(|source| source.has_effects), ..Self::calling(step) }
    }

    pub fn over(values: impl IntoIterator<Item = Value, IntoIter: 'static>) -> Self {
        let mut values = values.into_iter();
        Self::adapting(&[], move |_| Ok(values.next()))
    }

    pub fn counting(range: Range) -> Flow<Self> {
        let Some(start) = range.start else { fail!("cannot iterate over a range with no start") };
        let values = start..range.end.unwrap_or(i128::MAX);
        Ok(Self::over(values.map(move |value| Value::Int(value, range.ty))))
    }

    pub fn next(&self, evaluator: &mut Evaluator) -> Flow<Option<Value>> {
        evaluator.spend(1)?;
        match self.step.try_borrow_mut() {
            Ok(mut step) => step(evaluator),
            Err(_) => fail!("this iterator is advanced from inside itself"),
        }
    }

    pub fn nth(&self, evaluator: &mut Evaluator, skipped: usize) -> Flow<Option<Value>> {
        for _ in 0..skipped {
            if self.next(evaluator)?.is_none() {
                return Ok(None);
            }
        }
        self.next(evaluator)
    }

    pub fn find_map<T>(
        &self,
        evaluator: &mut Evaluator,
        mut test: impl FnMut(&mut Evaluator, Value) -> Flow<Option<T>>,
    ) -> Flow<Option<T>> {
        while let Some(item) = self.next(evaluator)? {
            if let Some(found) = test(evaluator, item)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    pub fn fold<T>(
        &self,
        evaluator: &mut Evaluator,
        mut total: T,
        mut add: impl FnMut(&mut Evaluator, T, Value) -> Flow<T>,
    ) -> Flow<T> {
        while let Some(item) = self.next(evaluator)? {
            total = add(evaluator, total, item)?;
        }
        Ok(total)
    }

    pub fn reduce(
        &self,
        evaluator: &mut Evaluator,
        add: impl FnMut(&mut Evaluator, Value, Value) -> Flow<Value>,
    ) -> Flow<Option<Value>> {
        self.next(evaluator)?.map(|first| self.fold(evaluator, first, add)).transpose()
    }

    pub fn collect(&self, evaluator: &mut Evaluator) -> Flow<Vec<Value>> {
        self.fold(evaluator, Vec::new(), |_, mut items, item| {
            items.push(item);
            Ok(items)
        })
    }

    pub fn rev(&self, evaluator: &mut Evaluator) -> Flow<Self> {
        Ok(Self::over(self.replayable(evaluator, "rev")?.into_iter().rev()))
    }

    /// The items, for an adaptor that would run the model's closures in another order or again.
    pub fn replayable(&self, evaluator: &mut Evaluator, adaptor: &str) -> Flow<Vec<Value>> {
        if self.has_effects {
            fail!(
                "a model cannot call `{adaptor}` on an iterator that calls a closure\n\
                 help: call it before `map` or `filter`, or `collect` first"
            );
        }
        self.collect(evaluator)
    }

    /// Yields the items of each item, after passing it to `map` if there is one.
    pub fn flatten(self, map: Option<Value>) -> Self {
        let has_effects = self.has_effects || map.is_some();
        let mut inner = Self::over([]);
        let flat = Self::calling(move |evaluator| {
            loop {
                if let Some(item) = inner.next(evaluator)? {
                    return Ok(Some(item));
                }
                let Some(mut items) = self.next(evaluator)? else { return Ok(None) };
                if let Some(map) = &map {
                    items = evaluator.call(map, vec![items])?;
                }
                inner = items.get()?;
            }
        });
        Self { has_effects, ..flat }
    }
}
