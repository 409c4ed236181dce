//! Where in the model a kernel comes from: its layers, the user's lines, and then a library's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use tensorweld_ir::plan::{Plan, Routine};
use tensorweld_ir::{Role, Schema};

use super::Summary;

/// An optimizer's kernel has every layer.
const MOST_LAYERS: usize = 3;
const MOST_LIBRARY_LINES: usize = 3;

#[derive(Default)]
pub(super) struct Origin<'a> {
    pub layers: BTreeSet<&'a str>,
    pub sites: BTreeSet<&'a str>,
}

/// The paths of the layers whose weights a step is given, such as `blocks.3.up`.
pub(super) fn layers<'a>(
    step: &Summary,
    schema: &'a Schema,
    plan: &'a Plan<Summary>,
) -> Vec<&'a str> {
    let stored =
        step.states.iter().flat_map(|state| match state.checked_sub(schema.states.len()) {
            Some(derived) => &plan.sources[derived],
            None => std::slice::from_ref(state),
        });
    let weights = stored.map(|&state| &schema.states[state]).filter(|s| s.role == Role::Group(0));
    weights.filter_map(|weight| Some(weight.tensor.name.rsplit_once('.')?.0)).collect()
}

pub(super) fn sites<'a>(step: &Summary, schema: &'a Schema) -> impl Iterator<Item = &'a str> {
    step.cost.sites.iter().filter_map(|&site| schema.sites.get(site as usize).map(String::as_str))
}

/// A line for each place where the compiler fell back on something much slower.
pub(super) fn cliffs(routine: &Routine<Summary>, schema: &Schema) -> Vec<String> {
    let lines = routine.cliffs.iter().map(|cliff| {
        let site = schema.sites.get(cliff.site as usize).map_or("an unknown line", String::as_str);
        format!("slow: at {site}, {}", cliff.message)
    });
    let mut lines = Vec::from_iter(lines);
    lines.sort_unstable();
    lines.dedup();
    lines
}

/// The files and lines of a site such as `main.rs:9 (in linear.rs:63)`: the user's, then a library's.
fn places(site: &str) -> impl Iterator<Item = (&str, usize)> {
    site.split(" (in ").filter_map(|place| {
        let (file, line) = place.trim_end_matches(')').rsplit_once(':')?;
        Some((file, line.parse().ok()?))
    })
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// `3`, `3-7`, or `*` for numbers with gaps.
fn span(numbers: &BTreeSet<usize>) -> String {
    match numbers.first().zip(numbers.last()) {
        Some((first, last)) if first == last => first.to_string(),
        Some((first, last)) if last - first + 1 == numbers.len() => format!("{first}-{last}"),
        _ => "*".into(),
    }
}

impl Origin<'_> {
    /// Layers that differ only in their numbers are one, as in `blocks.0-11.up`.
    fn folded_layers(&self) -> Vec<String> {
        let mut alike: BTreeMap<Vec<Option<&str>>, Vec<&str>> = BTreeMap::new();
        for layer in &self.layers {
            let names = layer.split('.').map(|part| part.parse::<usize>().is_err().then_some(part));
            alike.entry(names.collect()).or_default().push(layer);
        }
        let fold = |(names, layers): (&Vec<Option<&str>>, &Vec<&str>)| {
            let numbers = |depth| {
                layers
                    .iter()
                    .filter_map(|layer| layer.split('.').nth(depth)?.parse().ok())
                    .collect()
            };
            let parts = names.iter().enumerate();
            let parts =
                parts.map(|(depth, name)| name.map_or_else(|| span(&numbers(depth)), Into::into));
            Vec::from_iter(parts).join(".")
        };
        alike.iter().map(fold).collect()
    }

    /// The user's files and lines at depth 0, and libraries' at depth 1.
    pub fn places(&self, depth: usize) -> Vec<(&str, usize)> {
        let mut own = Vec::from_iter(self.sites.iter().filter_map(|site| places(site).nth(depth)));
        own.sort_unstable();
        own.dedup();
        own
    }

    fn lines(&self, depth: usize) -> Vec<String> {
        let own = self.places(depth).into_iter();
        own.map(|(file, line)| format!("{}:{line}", file_name(file))).collect()
    }
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.folded_layers()[..] {
            [] => {}
            few if few.len() <= MOST_LAYERS => write!(f, "{} ", few.join(", "))?,
            many => write!(f, "{} and {} more ", many[0], many.len() - 1)?,
        }
        write!(f, "at {}", self.lines(0).join(" "))?;
        match &self.lines(1)[..] {
            [] => Ok(()),
            few if few.len() <= MOST_LIBRARY_LINES => write!(f, " (in {})", few.join(" ")),
            many => write!(f, " (in {} …)", many[..MOST_LIBRARY_LINES].join(" ")),
        }
    }
}
