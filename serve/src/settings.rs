//! Holds a model's settings to those that a program was compiled for. Loading checks the weights'
//! shapes, but cannot see a setting such as the rotary base.

use std::collections::BTreeSet;

use serde_json::Value;
use tensorweld::models::decoder::Config;
use tensorweld::models::read_config;
use tensorweld::prelude::Json;

use crate::Result;

/// `given` and `built` are the texts of two `config.json`s, the first of them `model`'s.
pub fn check(model: &str, given: &str, built: &str) -> Result<()> {
    let wanted = meaning(built)?;
    if meaning(given).map_err(|error| format!("`{model}`: {error}"))? == wanted {
        return Ok(());
    }
    let (given, built) = (strict(given)?, strict(built)?);
    // Many keys, such as the version of transformers, make no difference.
    let matters = |path: &&Vec<&str>| {
        let mut changed = built.clone();
        *path.iter().fold(&mut changed, |json, key| &mut json[key]) = at(&given, path).clone();
        !meaning(&changed.to_string()).is_ok_and(|own| own == wanted)
    };
    let mut paths = differences(&given, &built);
    // A key that one of them lacks may only have another name there.
    paths.sort_by_key(|path| at(&given, path).is_null() || at(&built, path).is_null());
    let path = paths.iter().find(matters).or(paths.first()).cloned().unwrap_or_default();
    let [found, compiled] = [&given, &built].map(|json| match at(json, &path) {
        Value::Null => "not set".to_owned(),
        value => format!("{:.80}", value.to_string()),
    });
    Err(format!(
        "`{}` is {found} in `{model}`, but was {compiled} when this program was compiled; \
         make a program for that model with `tensorweld new`",
        path.join(".")
    )
    .into())
}

/// Equal for settings that make the same network.
fn meaning(text: &str) -> tensorweld::Result<String> {
    read_config(text, |json| format!("{:?}", Config::from_json(json)))
}

/// Python writes numbers such as `Infinity`, which JSON lacks.
pub fn strict(text: &str) -> Result<Value> {
    Ok(serde_json::from_str(&read_config(text, Json::to_string)?)?)
}

fn at<'a>(json: &'a Value, path: &[&str]) -> &'a Value {
    path.iter().fold(json, |json, key| &json[key])
}

/// The keys that lead to each value in which the two differ.
fn differences<'a>(one: &'a Value, other: &'a Value) -> Vec<Vec<&'a str>> {
    let (Value::Object(ones), Value::Object(others)) = (one, other) else {
        return Vec::from_iter((one != other).then(Vec::new));
    };
    let within = |key: &'a String| {
        let paths = differences(&one[key], &other[key]).into_iter();
        paths.map(move |rest| [vec![key.as_str()], rest].concat())
    };
    BTreeSet::from_iter(ones.keys().chain(others.keys())).into_iter().flat_map(within).collect()
}
