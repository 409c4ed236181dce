//! A model's configuration, read while the model builds.

use std::fmt;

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
    /// The whole document. It may begin with a byte-order mark, and hold Python's `NaN` and
    /// `Infinity`, which are neither numbers nor strings.
    pub fn parse(text: &str) -> Json {
        let value = try_attempt("Json::parse", || {
            serde_json::from_str(&tag_non_finite(text.trim_start_matches('\u{feff}')))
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

    /// The keys of this object, with those whose value is `null`.
    pub fn keys(&self) -> Vec<String> {
        self.read("an object", |value| Some(value.as_object()?.keys().cloned().collect()))
    }

    /// The elements of this array.
    pub fn items(&self) -> Vec<Json> {
        let items = self.read("an array", |value| value.as_array().cloned());
        (0..).zip(items).map(|(at, item)| self.child(at, item)).collect()
    }

    /// This whole number, which may be written as `128.0`.
    pub fn usize(&self) -> usize {
        let is_exact = |x: &f64| x.fract() == 0.0 && (0.0..=(1_u64 << 53) as f64).contains(x);
        self.read("a whole number", |value| {
            value
                .as_u64()
                .or_else(|| Some(value.as_f64().filter(is_exact)? as u64))?
                .try_into()
                .ok()
        })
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

    fn child(&self, key: impl fmt::Display, value: Value) -> Json {
        let dot = if self.path.is_empty() { "" } else { "." };
        Json { value, path: format!("{}{dot}{key}", self.path) }
    }

    fn read<T: Default>(&self, wanted: &str, read: impl FnOnce(&Value) -> Option<T>) -> T {
        let name =
            if self.path.is_empty() { "the document".into() } else { format!("`{}`", self.path) };
        let problem = || mistake(format!("{name} is {self}, not {wanted}"));
        try_attempt("Json", || read(&self.value).ok_or_else(problem)).unwrap_or_default()
    }
}

/// Shows it as strict JSON, on one line.
impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.value.fmt(f)
    }
}

/// Rewrites each number that JSON lacks as transformers does: `{"__float__": "NaN"}`.
fn tag_non_finite(text: &str) -> String {
    let (mut strict, mut rest, mut is_quoted) = (String::new(), text, false);
    while let Some(next) = rest.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| rest.starts_with(word));
        if let Some(word) = word.filter(|_| !is_quoted) {
            strict += &format!(r#"{{"__float__": "{word}"}}"#);
            rest = &rest[word.len()..];
            continue;
        }
        let is_escape = rest.starts_with(r"\\") || rest.starts_with(r#"\""#);
        let (taken, after) = rest.split_at(if is_escape { 2 } else { next.len_utf8() });
        is_quoted ^= next == '"';
        strict += taken;
        rest = after;
    }
    strict
}
