//! The evaluator on models that no one meant to write.

mod calls;
mod differential;
mod mutations;
mod refusals;
mod runaways;

use std::ops::Range;

use tensorweld_ir::{Module, Precision};

use crate::driver::isolated;
use crate::error::Errors;
use crate::link::Linked;
use crate::syntax::Interface;
use crate::{eval, lower};

/// The graphs of a module without imports, or its errors. Panics if the compiler does.
fn evaluate(source: &str) -> Result<Module, Vec<String>> {
    let linked: Linked =
        syn::parse_str(&format!("[] () {{ {source} }}")).map_err(|e| vec![e.to_string()])?;
    let mut errors = Errors::default();
    let interface = Interface::parse(&linked.root.syntax, &mut errors);
    let (program, _) = lower::program(&linked, &interface, &mut errors);
    let outcome = isolated(|| eval::record(&program, Precision::F32, 0));
    let mut messages: Vec<String> = errors.into_vec().iter().map(ToString::to_string).collect();
    match outcome.unwrap_or_else(|panic| panic!("{panic}\n{source}")) {
        Ok((module, ..)) if messages.is_empty() => return Ok(module),
        Ok(_) => {}
        Err(problems) => messages.extend(problems.into_iter().map(|problem| problem.message)),
    }
    assert!(!messages.is_empty(), "this failed without an error:\n{source}");
    Err(messages)
}

/// `0..usual`, or those of `TENSORWELD_SEEDS=first..end` for a longer search.
fn seeds(usual: u64) -> Range<u64> {
    std::env::var("TENSORWELD_SEEDS").map_or(0..usual, |setting| {
        let (first, end) = setting.split_once("..").expect("a range, such as 100..200");
        first.parse().unwrap()..end.parse().unwrap()
    })
}
