//! Reading a checkpoint: all of it is checked before any of it is used.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::tensor::TensorView;

use super::files::{self, Stored};
use super::quantize::{Made, quantized};
use super::{Contents, Mapping, Member, VERSION, convert, failure};
use crate::engine::Engine;
use crate::{Error, ErrorKind, Result};

/// The file's tensors by stripped key, each with its key as written.
type Tensors<'a> = BTreeMap<String, (String, TensorView<'a>)>;

pub(crate) fn load(
    engine: &mut dyn Engine,
    path: &Path,
    contents: Contents,
    mapping: &Mapping,
) -> Result<()> {
    let failed = |why| failure("load", path, why);
    let members = contents.members(engine.schema(), mapping).map_err(failed)?;
    let shards = files::open(path).map_err(failed)?;
    take(engine, files::read(&shards).map_err(failed)?, members, contents, mapping, &failed)
}

/// Gives `to` the weights of `from`.
pub(crate) fn copy(from: &mut dyn Engine, to: &mut dyn Engine) -> Result<()> {
    let failed = |why| {
        Error::new(ErrorKind::Checkpoint, format!("cannot load the other model's weights: {why}"))
    };
    let (contents, mapping) = (Contents::Weights, &Mapping::new());
    let sources = contents.members(from.schema(), mapping).map_err(failed)?;
    let read = sources.iter().map(|source| from.read(source.state));
    let bytes = read.collect::<Result<Vec<_>>>()?;
    let mut stored = Stored::default();
    for (Member { keys, dtype, shape, .. }, bytes) in sources.iter().zip(&bytes) {
        let view = TensorView::new(convert::stored(*dtype), shape.clone(), bytes);
        stored.tensors.insert(keys[0].clone(), view.map_err(|error| failed(error.to_string()))?);
    }
    let members = contents.members(to.schema(), mapping).map_err(failed)?;
    take(to, stored, members, contents, mapping, &failed)
}

/// Writes the members from the stored tensors, if all of them fit.
fn take(
    engine: &mut dyn Engine,
    Stored { tensors, state_version }: Stored,
    mut members: Vec<Member>,
    contents: Contents,
    mapping: &Mapping,
    failed: &dyn Fn(String) -> Error,
) -> Result<()> {
    let schema = engine.schema().clone();
    let holds_more = holds_more(state_version.as_deref(), contents).map_err(failed)?;

    let made = quantized(&tensors, &mut members, &schema, mapping).map_err(failed)?;
    let mut tensors: BTreeMap<String, TensorView> = tensors;
    for Made { key, dtype, shape, bytes } in &made {
        let view = TensorView::new(convert::stored(*dtype), shape.clone(), bytes);
        tensors.insert(key.clone(), view.map_err(|error| failed(error.to_string()))?);
    }

    // A weight that the mapping leaves out is no surprise in the file.
    let states = contents.states(&schema).into_iter().map(|state| &schema.states[state]);
    let known: Vec<String> = states.flat_map(super::names).map(|name| mapping.key(name)).collect();
    let allowed = |key: &str| {
        holds_more || mapping.ignores(key) || known.iter().any(|k| mapping.stripped(k) == key)
    };
    let sources = assign(tensors, &members, mapping, &allowed).map_err(failed)?;

    let states: Vec<usize> = members.iter().map(|member| member.state).collect();
    engine.write(&states, &|place| {
        let (source, member) = (&sources[place], &members[place]);
        let bytes = convert::apply(source.dtype(), member.dtype, source.data());
        if member.transposed { convert::transpose(&bytes, source.shape()).into() } else { bytes }
    })
}

/// Whether the file has other state beside the weights that are wanted from it.
fn holds_more(version: Option<&str>, contents: Contents) -> Result<bool, String> {
    match (version, contents) {
        (None, Contents::Everything) => {
            Err("it was not written by `save_state`; `load` reads weights alone".to_owned())
        }
        (None | Some(VERSION), _) => Ok(version.is_some() && contents == Contents::Weights),
        (Some(other), _) => {
            Err(format!("its state has format version {other}, but this release reads {VERSION}"))
        }
    }
}

/// The tensor for each member, or a list of everything that does not fit.
fn assign<'a>(
    stored: BTreeMap<String, TensorView<'a>>,
    members: &[Member],
    mapping: &Mapping,
    allowed: &dyn Fn(&str) -> bool,
) -> Result<Vec<TensorView<'a>>, String> {
    let (mut tensors, mut problems) = (Tensors::new(), Vec::new());
    for (key, tensor) in stored {
        let stripped = mapping.stripped(&key);
        if let Some((other, _)) = tensors.insert(stripped.to_owned(), (key.clone(), tensor)) {
            problems.push(format!("ambiguous: `{other}` and `{key}` both stand for `{stripped}`"));
        }
    }

    let (mut sources, mut missing) = (Vec::new(), Vec::new());
    for member in members {
        let mut found = member.keys.iter().filter_map(|key| tensors.remove(mapping.stripped(key)));
        let Some((key, source)) = found.next() else {
            missing.push(member);
            continue;
        };
        problems.extend(misfit(member, &key, &source));
        for (alias, _) in found.filter(|(_, other)| *other != source) {
            problems.push(format!(
                "not tied: `{key}` and `{alias}` are one tensor in the model but differ in the file"
            ));
        }
        sources.push(source);
    }

    tensors.retain(|key, _| !allowed(key));
    for Member { keys, shape, .. } in missing {
        let hint = nearest(&keys[0], &tensors).map(|key| format!(" (the file has `{key}`)"));
        problems.push(format!("missing: `{}` {shape:?}{}", keys[0], hint.unwrap_or_default()));
    }
    problems.extend(
        tensors.values().map(|(key, tensor)| format!("unexpected: `{key}` {:?}", tensor.shape())),
    );
    if problems.is_empty() {
        Ok(sources)
    } else {
        Err(format!("it does not fit the model\n  {}", problems.join("\n  ")))
    }
}

fn misfit(member: &Member, key: &str, source: &TensorView) -> Option<String> {
    let (given, wanted) = (source.shape(), &member.shape);
    if given == wanted {
        let why = convert::check(source.dtype(), member.dtype, source.data()).err()?;
        return Some(format!("wrong type: `{key}` {why}"));
    }
    let is_transpose = given.len() == 2 && given.iter().rev().eq(wanted);
    let hint = if is_transpose { "; see `Mapping::transpose`" } else { "" };
    Some(format!("misshapen: `{key}` is {given:?} in the file, where {wanted:?} is needed{hint}"))
}

/// The unexpected key that was most likely meant: one with a prefix more or less, or a similar one.
fn nearest<'t>(wanted: &str, unexpected: &'t Tensors) -> Option<&'t str> {
    let closeness = |key: &str| {
        let (short, long) = if key.len() < wanted.len() { (key, wanted) } else { (wanted, key) };
        let is_prefixed = long.strip_suffix(short).is_some_and(|prefix| prefix.ends_with('.'));
        strsim::normalized_levenshtein(short, long) + f64::from(is_prefixed)
    };
    let scored = unexpected.iter().map(|(stripped, (key, _))| (closeness(stripped), key.as_str()));
    scored.filter(|&(score, _)| score > 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key)| key)
}
