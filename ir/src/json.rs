//! A model's configuration, read while the model builds.

use serde_json::Value;

use crate::record::{mistake, try_attempt};

/// A part of a JSON document. A missing key or a value of the wrong kind is a build error.
///
/// `Json::parse(include_str!("config.json")).at("hidden_size").usize()` sizes a model from a file.
#[derive(Clone, Debug)]
pub struct Json {
    value: Value,
    /// The keys that lead here, for errors.
    path: String,
}

impl Json {
    /// The whole document, which may begin with a byte-order mark.
    pub fn parse(text: &str) -> Json {
        let value = try_attempt("Json::parse", || {
            serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|error| mistake(error.to_string()))
        });
        Json { value: value.unwrap_or_default(), path: String::new() }
    }

    /// The value of `key` in this object, unless it is absent or `null`.
    pub fn get(&self, key: &str) -> Option<Json> {
        let value = self.value.get(key).filter(|value| !value.is_null())?;
        Some(self.child(key, value.clone()))
    }

    /// The value of `key` in this object, which must have one.
    pub fn at(&self, key: &str) -> Json {
        let missing = self.child(key, Value::Null);
        let problem = || mistake(format!("`{}` is missing", missing.path));
        try_attempt("Json", || self.get(key).ok_or_else(problem)).unwrap_or(missing)
    }

    /// The elements of this array.
    pub fn items(&self) -> Vec<Json> {
        let items = self.read("an array", |value| value.as_array().cloned());
        (0..).zip(items).map(|(at, item)| self.child(at, item)).collect()
    }

    /// This whole number.
    pub fn usize(&self) -> usize {
        self.read("a whole number", |value| value.as_u64()?.try_into().ok())
    }

    /// This number.
    pub fn f64(&self) -> f64 {
        self.read("a number", Value::as_f64)
    }

    /// This `true` or `false`.
    pub fn bool(&self) -> bool {
        self.read("true or false", Value::as_bool)
    }

    /// This string.
    pub fn string(&self) -> String {
        self.read("a string", |value| value.as_str().map(str::to_owned))
    }

    fn child(&self, key: impl std::fmt::Display, value: Value) -> Json {
        let dot = if self.path.is_empty() { "" } else { "." };
        Json { value, path: format!("{}{dot}{key}", self.path) }
    }

    fn read<T: Default>(&self, wanted: &str, read: impl FnOnce(&Value) -> Option<T>) -> T {
        let problem = || mistake(format!("`{}` is {}, not {wanted}", self.path, self.value));
        try_attempt("Json", || read(&self.value).ok_or_else(problem)).unwrap_or_default()
    }
}
