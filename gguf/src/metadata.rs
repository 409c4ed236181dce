//! A file's keys and values. A value of the wrong type is an error, and a missing one is `None`.

use std::collections::BTreeMap;

use crate::{Error, Result};

/// Flags are numbers too.
pub(crate) enum Value {
    Number(f64),
    Text(String),
    Numbers(Vec<f32>),
    Texts(Vec<String>),
}

#[derive(Default)]
pub(crate) struct Metadata(pub BTreeMap<String, Value>);

impl Metadata {
    fn get<'a, T>(
        &'a self,
        key: &str,
        wanted: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = || Error(format!("its `{key}` is not {wanted}"));
        self.0.get(key).map(|value| convert(value).ok_or_else(wrong)).transpose()
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a finite number", |value| match *value {
            Value::Number(number) if (number as f32).is_finite() => Some(decimal(number as f32)),
            _ => None,
        })
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "a whole number", |value| match *value {
            Value::Number(number) if f64::from(number as u32) == number => Some(number as usize),
            _ => None,
        })
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        Ok(self.size(key)?.map(|flag| flag != 0))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "text", |value| match value {
            Value::Text(text) => Some(&text[..]),
            _ => None,
        })
    }

    pub fn numbers(&self, key: &str) -> Result<Option<&[f32]>> {
        self.get(key, "a list of numbers", |value| match value {
            Value::Numbers(numbers) => Some(&numbers[..]),
            _ => None,
        })
    }

    pub fn texts(&self, key: &str) -> Result<Option<&[String]>> {
        self.get(key, "a list of texts", |value| match value {
            Value::Texts(texts) => Some(&texts[..]),
            _ => None,
        })
    }

    /// What one of the other methods gives, for a key that must be there.
    pub fn needed<'a, T>(
        &'a self,
        key: &str,
        get: impl FnOnce(&'a Metadata, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        get(self, key)?.ok_or_else(|| Error(format!("it lacks `{key}`")))
    }
}

/// The short decimal that an f32 was made from, such as 1e-5.
pub(crate) fn decimal(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}
